""" "Finished" means trained, scored and saved, and anything less ends with another reason."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.listening import assert_said, listening
from tests.support import At, Noisy, StopAt, assert_same, job, read_log, state_of
from trainbus import (
    Backprop,
    Change,
    Checkpoints,
    EarlyStopping,
    Engine,
    EpochEnd,
    Eval,
    Every,
    IterEnd,
    Log,
    Monitor,
    Plateau,
    RollBackOnSpike,
    RunEnd,
    RunFolder,
    ValEnd,
    Validate,
)
from trainbus.sinks.reports.summary import summarise

LOSS, SCORE = Monitor("val/loss", "min"), Monitor("val/score", "max")
DATA = list(torch.randn(10, 8, 4, generator=torch.Generator().manual_seed(0)))


def linear(model=None, scale=lambda step: 1, **options):
    torch.manual_seed(0)
    model = model or nn.Linear(4, 1)

    def loss(batch):
        return model(batch * scale(trainer.step + 1)).float().square().mean()

    trainer = Engine(Backprop(model, torch.optim.Adam(model.parameters(), 0.01), loss, **options))
    return trainer, model


def folder(path, **options):
    return RunFolder(path, progress=False, report=False, **options)


def steps_in(run):
    return [each.step for each in run.checkpoints()]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_weights_that_are_not_finite_stop_the_run_and_cost_no_checkpoint(value, tmp_path):
    (trainer, model), run = linear(), folder(tmp_path, save_every=Every(steps=2))
    trainer.attach(run, At(6, lambda: model.bias.data.fill_(value)))
    for _ in range(2):  # The second fit finds the ruined weights in the model.
        result = trainer.fit(DATA, epochs=5, resume=run.latest())
        assert result.reason.startswith("diverged: model.") and result.step <= 7
        assert (steps_in(run), summarise(tmp_path).status) == ([2, 4], "diverged")


def test_a_ruined_weight_that_no_loss_shows_is_found_at_a_save(tmp_path):
    trainer, model = linear(nn.Sequential(nn.Linear(4, 1)))
    model.unused = nn.Parameter(torch.ones(1))
    run = folder(tmp_path)
    trainer.attach(run, At(15, lambda: model.unused.data.fill_(math.nan)))
    result = trainer.fit(DATA, epochs=500)
    assert "model.unused is not finite" in result.reason
    assert (result.step < 100, steps_in(run)) == (True, [10])


def test_a_guard_rolls_back_and_the_run_finishes(tmp_path):
    data = [*DATA[:4], DATA[4] * math.nan, *DATA[5:]]
    trainer, model = linear()
    trainer.attach(folder(tmp_path), RollBackOnSpike(threshold=math.inf))
    evals = {"val": Eval(DATA[:1], lambda x: model(x).mean())}
    result = trainer.fit(data, epochs=1, evals=evals, eval_every=Every(steps=1))
    assert (result.reason, result.step) == ("finished", 9)


def test_a_model_that_is_nan_earns_no_best(tmp_path):
    trainer, _ = linear(scale=lambda step: math.nan if step == 20 else 1)
    run, evals = folder(tmp_path, best=SCORE), {"val": Eval([0], lambda _: {"score": trainer.step})}
    result = trainer.attach(run).fit(DATA, epochs=4, evals=evals)
    shown = summarise(tmp_path).bests["val/score"]["step"]
    assert (result.best["val/score"].step, run.best().step, shown) == (10, 10, 10)


def test_a_best_by_a_training_mean_is_reported_only_if_it_was_saved(tmp_path):
    trainer, model = linear()
    run = folder(tmp_path, best=Monitor("train/loss", "min"))
    trainer.attach(run, At(20, lambda: model.bias.data.fill_(math.nan)))
    result = trainer.fit(DATA, epochs=2)
    shown = summarise(tmp_path).bests["train/loss"]["step"]
    assert (result.best["train/loss"].step, run.best().step, shown) == (10, 10, 10)


class Masks(nn.Linear):
    """It forbids an entry of a learned table by -inf, and caches a mask at its first batch."""

    def __init__(self):
        super().__init__(4, 2)
        self.table = nn.Parameter(torch.tensor([0.0, -math.inf]))
        self.register_buffer("mask", torch.zeros(2))

    def forward(self, x):
        self.mask = torch.tensor([0, -math.inf])
        return (super().forward(x) + self.table + self.mask).logsumexp(1)


def test_infinity_on_purpose_is_saved_in_silence(tmp_path):
    run = folder(tmp_path)
    with listening() as said:
        result = linear(Masks())[0].attach(run).fit(DATA, epochs=4)
    assert (result.reason, steps_in(run), said) == ("finished", [30, 40], [])


def test_an_infinite_moment_is_saved_beside_the_last_sound_checkpoint(tmp_path):
    with listening() as said:
        for epochs in (4, 6):
            trainer, _ = linear(scale=lambda step: 1e12 if step == 15 else 1)
            run = folder(tmp_path)
            result = trainer.attach(run).fit(DATA, epochs=epochs, resume=run.latest())
    assert (result.reason, steps_in(run)) == ("finished", [10, 50, 60])
    assert_said(said, "exp_avg_sq is not finite at step 20")


def test_an_fp16_overflow_leaves_the_norm_statistics_finite():
    network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    trainer, model = linear(network, lambda step: 1e6 if step == 5 else 1, precision="fp16")
    trainer.fit(DATA, epochs=1)
    assert all(each.isfinite().all() for each in model.buffers())


@pytest.mark.parametrize("how", [{"precision": "fp16"}, {"skip_nonfinite": True}], ids=str)
@pytest.mark.parametrize(("first", "epochs", "last"), [(1, 3, 30), (1, 50, 100), (21, 50, 120)])
def test_a_long_stretch_of_skipped_updates_is_divergence(how, first, epochs, last, tmp_path):
    trainer, _ = linear(scale=lambda step: math.inf if step >= first else 1, **how)
    run = folder(tmp_path)
    result = trainer.attach(run).fit(DATA, epochs=epochs)
    assert result.reason.startswith("diverged") and "were skipped" in result.reason
    assert (result.step, run.latest().step, summarise(tmp_path).status) == (last, last, "diverged")


def test_a_loss_scale_of_ones_own_that_collapses_is_divergence(tmp_path):
    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        scaler.scale(model(batch * math.inf).mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    trainer = Engine(step, state={"model": model, "optimizer": optimizer, "scaler": scaler})
    assert "were skipped" in trainer.attach(folder(tmp_path)).fit(DATA, epochs=50).reason
    assert scaler.get_scale() == 2**16


class Halving:
    """Steers the run by each validation, in every way that a handler can."""

    def __init__(self, run):
        self.run, self.heard = run, []

    def on_val_end(self, event):
        self.heard.append(event.step)
        self.run.optimizer.param_groups[0]["eps"] *= 100
        return Change("lr", "lower", {"factor": 1 / (len(self.heard) + torch.rand(()).item())})

    def state_dict(self):
        return {"heard": self.heard}

    def load_state_dict(self, state):
        self.heard = state["heard"]


@pytest.mark.parametrize("limit", [{"steps": 3}, {"steps": 9}, {"epochs": 1}], ids=str)
def test_the_last_step_is_scored_and_a_continued_run_keeps_its_course(limit, tmp_path):
    def fit(name, **limit):
        run, files = job(), folder(tmp_path / name, best=SCORE)
        halving, flat = Halving(run), Monitor("val/flat", "min")

        def score(batch):
            return {"loss": run.loss(batch), "score": run.trainer.step, "flat": 1}

        evals = {"val": Eval(run.evals["val"].data, score, isolate=False)}
        deciders = EarlyStopping(flat, patience=4), Plateau(flat, factor=0.5, patience=1)
        run.trainer.attach(files, halving, *deciders)
        options = {"evals": evals, "eval_every": Every(steps=4), "resume": files.latest()}
        return run.trainer.fit(run.data, **limit, **options), state_of(run), halving.heard, files

    first, _, heard, files = fit("continued", **limit)
    assert first.step == heard[-1] == first.best["val/score"].step == files.best(SCORE).step
    rows = read_log(tmp_path / "continued/log.jsonl")
    assert [row["step"] for row in rows if row["event"] == "val_end"] == heard
    assert fit("continued", **limit)[0].best == first.best
    continued, unbroken = fit("continued", steps=40), fit("unbroken", steps=40)
    assert_same(continued[1:3], unbroken[1:3])
    assert (continued[0].step, continued[0].reason) == (20, unbroken[0].reason)


def test_a_run_that_is_paused_at_its_limit_is_scored_when_it_resumes(tmp_path):
    results = []
    for stop in (3, None):
        run, saver = job(), Checkpoints(tmp_path, best=LOSS)
        run.trainer.attach(saver).bus.val_batch.connect(StopAt(stop).on_iter_end)
        results.append(run.trainer.fit(run.data, steps=3, evals=run.evals, resume=saver.latest()))
    assert [(each.reason, len(each.best)) for each in results] == [("test", 0), ("finished", 1)]


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_best_of_a_monitor_that_stops_the_run_is_kept(weights_only, tmp_path):
    trainer, _ = linear()
    run = folder(tmp_path, save_every=None, best_weights_only=weights_only)
    evals = {"val": Eval([0], lambda _: {"score": -abs(trainer.step - 20)})}
    result = trainer.attach(run, EarlyStopping(SCORE)).fit(DATA, epochs=20, evals=evals)
    assert (result.step, result.best["val/score"].step, run.best().step) == (50, 20, 20)


def test_best_needs_no_name_beside_another_monitor_that_stops_the_run(tmp_path):
    trainer, _ = linear()
    evals = {"val": Eval([0], lambda _: {"score": -trainer.step, "loss": -trainer.step})}
    trainer.attach(folder(tmp_path, best=SCORE), EarlyStopping(LOSS))
    trainer.fit(DATA, epochs=3, evals=evals)
    assert (RunFolder(tmp_path).best().step, RunFolder(tmp_path).best(LOSS).step) == (10, 30)


@pytest.mark.parametrize(
    ("values", "told"), [([math.nan], 1), ([math.nan] * 5, 1), ([math.nan, 1, math.nan], 0)]
)
def test_a_monitor_that_is_never_finite_is_named_once(values, told, tmp_path):
    trainer, _ = linear()
    evals = {"val": Eval([0], lambda _: {"score": values[trainer.epoch - 1]})}
    trainer.attach(folder(tmp_path, best=SCORE), Plateau(SCORE, factor=0.5, patience=9))
    with listening() as said:
        trainer.fit(DATA, epochs=len(values), evals=evals)
    assert_said(said, *["val/score has not been finite once"] * told)


@pytest.mark.parametrize(
    ("data", "best", "last"),
    [(DATA[:2], 10, 40), ([*DATA[1].split(2), *DATA[0].split(4)], 10, 40), (DATA[2:4], 30, 60)],
    ids=["the same", "in other batches", "other"],
)
def test_a_fork_with_other_validation_data_starts_its_bests_afresh(data, best, last, tmp_path):
    def fit(name, data, epochs, start=None):
        (trainer, _), run = linear(), folder(tmp_path / name, best=SCORE)
        evals = {"val": Eval(data, lambda _: {"score": -trainer.step})}
        trainer.attach(run, EarlyStopping(SCORE))
        return run, trainer.fit(DATA, epochs=epochs, evals=evals, resume=start)

    fork, result = fit("fork", data, 20, fit("parent", DATA[:2], 2)[0].latest())
    shown = summarise(fork.path).bests["val/score"]["step"]
    assert (fork.best().step, result.best["val/score"].step, shown) == (best, best, best)
    assert result.step == last


def test_validate_at_an_epochs_end_validates_that_step():
    run, steps = job(), []
    run.trainer.on(EpochEnd)(lambda event: Validate())
    run.trainer.on(ValEnd)(lambda event: steps.append(event.step))
    options = {"evals": run.evals, "eval_every": None, "eval_first": True, "start_at": (100, 2)}
    run.trainer.fit(run.data, epochs=4, **options)
    assert steps == [100, 106, 112]


def test_a_log_that_comes_too_late_is_refused_with_its_values():
    trainer, _ = linear()
    trainer.on(RunEnd)(lambda event: Log({"test/acc": 0.9}))
    with pytest.raises(TypeError, match="'test/acc': 0.9.*add_scores"):
        trainer.fit(DATA, epochs=1)


@pytest.mark.parametrize("kind", [IterEnd, ValEnd, EpochEnd])
def test_a_handler_does_not_leave_the_model_in_eval_mode(kind):
    plain = job()
    plain.model[1].eval()
    plain.trainer.fit(plain.data, epochs=2, evals=plain.evals)
    run = job()
    run.model[1].eval()
    run.trainer.on(kind)(lambda event: run.model.eval() and None)
    run.trainer.fit(run.data, epochs=2, evals=run.evals)
    assert_same(state_of(run), state_of(plain))


@pytest.mark.parametrize("switches_back", [False, True])
def test_a_split_in_train_mode_leaves_no_trace(switches_back):
    def fit(with_losses):
        run = job()

        def in_train_mode(batch):
            run.model.train()
            loss = run.loss(batch)
            run.model.train(not switches_back)
            return loss

        evals = {"losses": Eval(DataLoader(Noisy(8), 4), in_train_mode)} if with_losses else {}
        result = run.trainer.fit(run.data, epochs=2, evals=evals | run.evals)
        return state_of(run), result.metrics["val/loss"]

    assert_same(fit(True), fit(False))


def test_an_average_that_is_mostly_the_starting_weights_is_named():
    with listening() as said:
        linear(ema=0.9)[0].fit(DATA, epochs=5)
        linear(ema=0.999)[0].fit(DATA, epochs=5)
    assert_said(said, "ema=0.999, validation scores an average that will still be 95%")
