import copy

import pytest
import schedulefree
import torch
from torch import nn

from tests.support import Rows, StopAt, assert_resumes, assert_same, job, state_of
from trainbus import (
    Backprop,
    Checkpoints,
    Engine,
    Eval,
    Every,
    Monitor,
    ScaleLR,
    StopOnNonFinite,
    ValEnd,
)
from trainbus.sinks import cli


def two_optimizers(run):
    matrices = [p for p in run.model.parameters() if p.ndim == 2]
    others = [p for p in run.model.parameters() if p.ndim < 2]
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.01)]


def test_several_optimizers_share_one_pass_and_one_clip():
    plain, norms = job(), []
    optimizers = two_optimizers(plain)
    for batch in plain.data:
        plain.model.zero_grad()
        plain.loss(batch).backward()
        norms.append(nn.utils.clip_grad_norm_(plain.model.parameters(), 0.5).item())
        for each in optimizers:
            each.step()
    ours, log = job(), Rows(every=Every(steps=1))
    step = Backprop(ours.model, two_optimizers(ours), ours.loss, clip_norm=0.5)
    Engine(step).attach(log).fit(ours.data, epochs=1)
    assert_same(ours.model.state_dict(), plain.model.state_dict())
    assert [row["train/grad_norm"] for row in log.of("iter_end")] == norms
    assert (log.rows[0]["lr/optimizer"], log.rows[0]["lr/optimizer_2"]) == (0.02, 0.01)


def test_several_optimizers_and_an_average_resume_exactly(tmp_path):
    def build():
        run = job()
        both = two_optimizers(run)
        run.trainer = Engine(Backprop(run.model, both, run.loss, ema=0.9, precision="fp16"))
        run.trainer.bus.run_start.connect(lambda event: ScaleLR(0.5, both[1]))
        return run

    assert_resumes(build, tmp_path)


def test_a_parameter_in_two_optimizers_is_refused():
    run = job()
    with pytest.raises(ValueError, match="in two of the optimizers"):
        Backprop(run.model, [run.optimizer, *two_optimizers(run)], run.loss)


def test_each_backprop_of_a_custom_step_reports_its_norm_and_returns_its_loss():
    runs = {"d": job(), "g": job()}
    steps = {k: Backprop(r.model, r.optimizer, r.loss, clip_norm=1) for k, r in runs.items()}
    trainer = Engine(lambda batch: steps["d"](batch) + steps["g"](batch), state=steps)
    metrics = trainer.fit(runs["d"].data, steps=1).metrics
    assert metrics.keys() == {"train/loss", "train/d_grad_norm", "train/g_grad_norm"}


def test_the_norm_is_the_one_before_any_clipping():
    norms = [
        (run := job(clip_norm=1e-3, **more))
        .trainer.fit(run.data, steps=1)
        .metrics["train/grad_norm"]
        for more in ({}, {"clip_value": 1e-6})
    ]
    assert norms[0] == norms[1] > 1


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "options", [{}, {"clip_norm": 1}, {"clip_value": 1}, {"precision": "bf16"}]
)
def test_a_skipped_step_changes_no_weight_moment_or_average(poison, options, tmp_path):
    def train(folder, poisoned):
        run, log = job(skip_nonfinite=True, ema=0.5, **options), Rows(every=Every(steps=1))
        run.model[2].eval()
        data = list(run.data)[:4]
        data[2:2] = [(data[0][0] * poison, data[0][1])] * poisoned
        run.trainer.attach(log, saver := Checkpoints(tmp_path / folder)).fit(data, epochs=1)
        state = saver.latest().load()["state"]
        del state["model"]["1.num_batches_tracked"]
        return state, [row["train/skipped"] for row in log.of("iter_end")]

    state, skipped = train("b", poisoned=True)
    assert skipped == [0, 0, 1, 0, 0]
    assert_same(state, train("a", poisoned=False)[0])


def test_an_fp16_overflow_skips_every_optimizer_and_stops_nothing():
    model = nn.Linear(2, 1)
    both = [torch.optim.Adam([each]) for each in model.parameters()]

    def loss(k):
        return model(torch.full((2,), k)).float().sum() / 100

    step = Backprop(model, both, loss, precision="fp16", clip_norm=1)
    result = Engine(step).attach(StopOnNonFinite()).fit([1.0, 1e3, 1.0], epochs=1)
    assert result.reason == "finished"
    assert [each.state[p]["step"] for each, p in zip(both, model.parameters(), strict=True)] == [
        2,
        2,
    ]


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_average_is_scored_saved_and_exported_and_training_is_untouched(weights_only, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    plain, wanted = job(), {}
    average = copy.deepcopy(plain.model)
    for epoch in (1, 2):
        for batch in plain.data:
            plain.optimizer.zero_grad()
            plain.loss(batch).backward()
            plain.optimizer.step()
            for own, live in zip(average.parameters(), plain.model.parameters(), strict=True):
                own.data.lerp_(live.data, 1 - 0.8)
        wanted[6 * epoch] = copy.deepcopy(
            plain.model.state_dict() | dict(average.named_parameters())
        )

    run, scored = job(ema=0.8), {}
    saver = Checkpoints(tmp_path, best=Monitor("val/loss", "max"), best_weights_only=weights_only)

    def score(batch):
        scored["now"] = copy.deepcopy(run.model.state_dict())
        return run.loss(batch)

    run.trainer.attach(saver).on(ValEnd)(
        lambda event: scored.update({event.step: scored.pop("now")})
    )
    run.trainer.fit(run.data, epochs=2, evals={"val": Eval(run.evals["val"].data, score)})
    assert_same(state_of(run), state_of(plain))
    assert_same(scored, wanted)
    saver.best().load_into(fresh := job().model)
    assert cli.main(["export", str(tmp_path)]) == 0
    for weights in (fresh.state_dict(), safetensors.load_file(tmp_path / "model.safetensors")):
        assert_same(weights, wanted[saver.best().step])


@pytest.mark.parametrize("kind", ["ema", "schedule-free"])
def test_the_best_weights_are_scored_once_they_are_loaded_after_fit(kind, tmp_path):
    run = job()
    if kind == "ema":
        step = Backprop(run.model, run.optimizer, run.loss, ema=0.9)
    else:
        optimizer = schedulefree.AdamWScheduleFree(run.model.parameters(), lr=0.1)
        step = Backprop(run.model, optimizer, run.loss)
    saver = Checkpoints(tmp_path, best=Monitor("val/loss", "max"))  # So that it is not the last.
    trainer, evals = Engine(step).attach(saver), {"val": Eval(list(run.data), run.loss)}
    result = trainer.fit(run.data, epochs=3, evals=evals)
    last, best = result.metrics["val/loss"], result.best["val/loss"].value
    assert best > last * 1.001
    for _ in range(2):
        assert trainer.evaluate(evals)["val/loss"] == pytest.approx(last, rel=1e-5)
    saver.best().load_into(run.model)
    for _ in range(2):
        assert trainer.evaluate(evals)["val/loss"] == best


def test_trainings_weights_come_back_when_validation_raises():
    run = job(ema=0.9)
    run.trainer.fit(run.data, epochs=1)
    before = copy.deepcopy(state_of(run))
    with pytest.raises(ZeroDivisionError):
        run.trainer.evaluate({"val": Eval([0], lambda n: 1 / n)})
    assert_same(state_of(run), before)


def test_wrapping_a_backprop_or_unwrapping_it_does_not_stop_a_resume(tmp_path):
    def fit(folder, stop, name):
        run, saver = job(), Checkpoints(tmp_path / folder)
        step = Backprop(run.model, run.optimizer, run.loss, accumulate=2, ema=0.9, precision="fp16")
        trainer = Engine(lambda batch: step(batch), state={name: step}) if name else Engine(step)
        trainer.attach(saver, StopAt(stop)).fit(run.data, epochs=3, resume=saver.latest())
        return state_of(run)

    for folder, names in (("b", (None, "main", "other")), ("c", ("main", None, None))):
        for stop, name in zip((2, 4, None), names, strict=True):
            resumed = fit(folder, stop, name)
        assert_same(resumed, fit(f"whole {folder}", None, None))
