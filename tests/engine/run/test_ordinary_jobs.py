"""Small things that ordinary jobs ask for: the position, other optimizers, seeded validation."""

import random

import numpy as np
import pytest
import torch
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

from tests.listening import assert_said, listening
from tests.support import At, Once, StopAt, assert_same, job, read_log, state_of
from trainbus import (
    Backprop,
    Checkpoints,
    Engine,
    EpochEnd,
    Eval,
    Every,
    Image,
    IterEnd,
    Monitor,
    ResumeWarning,
    Rollback,
    RunFolder,
    RunStart,
    Save,
    TorchScheduler,
    ValEnd,
    WarmupCosine,
)


def noting_its_position(seen, **options):
    run = job()

    def loss(batch):
        seen.append((run.trainer.step, run.trainer.epoch))
        return run.loss(batch)

    run.trainer = Engine(Backprop(run.model, run.optimizer, loss, **options))
    return run


def test_the_step_and_the_epoch_are_right_inside_the_loss_and_after_a_resume(tmp_path):
    seen, starts = [], []
    for stop in (1, 2, None):
        run, saver = noting_its_position(seen, accumulate=3), Checkpoints(tmp_path)
        trainer = run.trainer.attach(saver, StopAt(stop))
        assert (trainer.step, trainer.epoch) == (0, 0)
        trainer.on(RunStart)(lambda event, trainer=trainer: starts.append(trainer.step))
        trainer.fit(run.data, epochs=2, resume=saver.latest())
    assert seen == [(step, 1 + step // 2) for step in range(4) for _ in range(3)]
    assert starts == [0, 1, 2] and (trainer.step, trainer.epoch) == (4, 2)
    trainer.fit(run.data, epochs=2, dry_run=True)
    assert (trainer.step, trainer.epoch) == (4, 2)


def test_a_roll_back_takes_the_step_and_the_epoch_back(tmp_path):
    run = noting_its_position(seen := [])
    run.trainer.attach(Checkpoints(tmp_path, every=Every(steps=4)), Once(at7=Rollback(5, 5)))
    run.trainer.fit(run.data, steps=8)
    assert seen[6:] == [(6, 2), (4, 1), (5, 2), (6, 2), (7, 2)]


@pytest.mark.parametrize("accumulate", [1, 3, 4])
def test_without_weighing_the_bits_are_those_of_dividing_by_accumulate(accumulate):
    plain = job()
    for number, batch in enumerate(plain.data, 1):
        (plain.loss(batch) / accumulate).backward()
        if number % accumulate == 0 or number == len(plain.data):
            plain.optimizer.step()
            plain.optimizer.zero_grad()
    run = job(accumulate=accumulate, weigh_batches=False)
    run.trainer.fit(run.data, epochs=1)
    assert_same(state_of(run), state_of(plain))


def one_group(kind, **options):
    return lambda model: kind(model.parameters(), 0.01, **options)


def by_shape(model):
    groups = [[p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1)]
    return Adam([{"params": group} for group in groups], 0.01)


def by_layer(model):
    return Adam([{"params": model[3].parameters()}, {"params": model[:3].parameters()}], 0.01)


def head_only(model):
    model[:3].requires_grad_(False)
    return Adam(model[3].parameters(), 0.01)


def stage(folder, optimizer_for, epochs, schedule=None, stop=None, **options):
    run = job()
    run.rates = []
    run.optimizer = optimizer_for(run.model)
    run.folder = RunFolder(folder, progress=False, report=False, best=Monitor("val/loss", "min"))
    run.trainer = Engine(Backprop(run.model, run.optimizer, run.loss))
    run.trainer.attach(run.folder, StopAt(stop), *([schedule(run.optimizer)] if schedule else []))
    run.trainer.on(IterEnd)(lambda event: run.rates.append(max(event.rates.values())))
    run.trainer.fit(run.data, epochs=epochs, evals=run.evals, resume=run.folder.latest(), **options)
    return run


def updates_by_name(run):
    return {k: int(run.optimizer.state[v]["step"]) for k, v in run.model.named_parameters()}


@pytest.mark.parametrize(
    ("first", "then"),
    [(one_group(Adam), by_shape), (by_shape, by_layer)],
)
def test_other_groups_keep_each_parameters_moments(first, then, tmp_path):
    stage(tmp_path / "a", first, 2, stop=4)
    with pytest.raises((ValueError, ResumeWarning), match=r"apply_changes=True|other groups"):
        stage(tmp_path / "a", then, 2)
    stage(tmp_path / "a", then, 2, stop=8, apply_changes=True)
    regrouped = stage(tmp_path / "a", then, 2)
    assert_same(regrouped.model.state_dict(), stage(tmp_path / "b", first, 2).model.state_dict())


def test_parameters_that_join_start_afresh_and_are_trained(tmp_path):
    stage(tmp_path, head_only, 1)
    run = stage(tmp_path, by_layer, 2, apply_changes=True)
    assert updates_by_name(run) == {k: 12 if k[0] == "3" else 6 for k in updates_by_name(run)}


def test_parameters_that_leave_stay_as_they_were(tmp_path):
    first = stage(tmp_path, one_group(Adam), 1)
    with listening() as said:
        second = stage(tmp_path, head_only, 2, apply_changes=True)
    assert torch.equal(second.model[0].weight, first.model[0].weight)
    assert int(second.optimizer.state[second.model[3].weight]["step"]) == 12
    assert not [each for each in said if "no optimizer" in each]


SCHEDULES = {
    "torch": (
        lambda each: TorchScheduler(StepLR(each, 1, 0.5), Every(epochs=1)),
        [1] * 6 + [0.5] * 6,
    ),
    "cosine": (
        lambda _: WarmupCosine(total_epochs=3),
        [(1 + np.cos(np.pi * done / 18)) / 2 for done in range(6, 18)],
    ),
}


@pytest.mark.parametrize(("first", "schedule"), [(SGD, "torch"), (Adam, "cosine")])
def test_another_kind_of_optimizer_starts_afresh_and_the_run_goes_on(first, schedule, tmp_path):
    (build, factors), then = SCHEDULES[schedule], lambda model: AdamW(model.parameters(), 0.002)
    for name in "ab":
        stage(tmp_path / name, one_group(first), 1, build)
    whole = stage(tmp_path / "a", then, 3, build, apply_changes=True)
    assert set(updates_by_name(whole).values()) == {12} and whole.trainer.step == 18
    assert whole.rates == pytest.approx([0.002 * each for each in factors])
    rows = read_log(tmp_path / "a/log.jsonl")
    assert {row["step"] for row in rows if "val/loss" in row} == {6, 12, 18}

    for stop, apply_changes in ((8, True), (None, False)):
        resumed = stage(tmp_path / "b", then, 3, build, stop, apply_changes=apply_changes)
    assert_same(state_of(resumed), state_of(whole))


def test_a_roll_back_to_before_the_new_optimizers_first_save_keeps_that_optimizer(tmp_path):
    stage(tmp_path, one_group(SGD), 1)
    run = stage(tmp_path, by_shape, 2, lambda _: Once(at8=Rollback(8, 8)), apply_changes=True)
    assert set(updates_by_name(run).values()) == {5}


@pytest.mark.parametrize("as_path", [str, lambda path: path], ids=["str", "Path"])
def test_a_run_lists_its_checkpoints_and_resumes_from_the_path_of_any(as_path, tmp_path):
    run, folder = job(), RunFolder(tmp_path / "a", keep=None, progress=False, report=False)
    assert folder.checkpoints() == []
    run.trainer.attach(folder).fit(run.data, epochs=3)
    found = folder.checkpoints()
    assert [each.step for each in found] == [6, 12, 18] and found[-1] == folder.latest()
    again = job(start=1)
    again.trainer.attach(RunFolder(tmp_path / "b", progress=False, report=False))
    again.trainer.fit(again.data, epochs=3, resume=as_path(found[0].path))
    assert_same(state_of(again), state_of(run))


def test_a_damaged_checkpoint_is_left_out_and_a_wrong_path_is_refused(tmp_path):
    run, saver = job(), Checkpoints(tmp_path, keep=None)
    run.trainer.attach(saver).fit(run.data, epochs=2)
    saver.checkpoints()[0].path.write_bytes(b"half")
    with pytest.warns(UserWarning, match="left out"):
        assert [each.step for each in saver.checkpoints()] == [12]
    with pytest.raises(IsADirectoryError, match="latest"):
        run.trainer.fit(run.data, epochs=3, resume=tmp_path)
    with pytest.raises(FileNotFoundError):
        run.trainer.fit(run.data, epochs=3, resume=tmp_path / "none.pt")


def draws(batch):
    return {"torch": batch[0].mean() + torch.rand(()), "rest": random.random() + np.random.rand()}


def test_a_seeded_validation_draws_the_same_each_time_and_changes_no_bit_of_training():
    plain = job()
    plain.trainer.fit(plain.data, epochs=2)
    run, found = job(), []
    data = run.evals["val"].data
    evals = {"a": Eval(data, draws, seed=0), "b": Eval(data, draws, seed=1), "c": Eval(data, draws)}
    run.trainer.on(ValEnd)(lambda event: found.append(dict(event.metrics)))
    run.trainer.fit(run.data, epochs=2, evals=evals)
    found.append(run.trainer.evaluate(evals))
    for name in ("torch", "rest"):
        assert [len({each[f"{split}/{name}"] for each in found}) for split in "ab"] == [1, 1]
        assert found[0][f"a/{name}"] != found[0][f"b/{name}"]
        assert found[0][f"c/{name}"] != found[1][f"c/{name}"]
    assert_same(state_of(run), state_of(plain))
    with pytest.raises(ValueError, match="isolate"):
        Eval(data, draws, seed=0, isolate=False)


def test_unwritten_records_reach_the_score_and_no_file(tmp_path):
    def split(**options):
        step = lambda batch: [{"vector": row} for row in batch]  # noqa: E731
        return Eval([torch.ones(3, 8)] * 2, step, score=lambda x: {"n": len(x)}, **options)

    run, evals = job(), {"kept": split(), "dropped": split(write_records=False)}
    run.trainer.attach(RunFolder(tmp_path, progress=False, report=False))
    result = run.trainer.fit(run.data, epochs=1, evals=evals)
    assert result.metrics["dropped/n"] == result.metrics["kept/n"] == 6
    assert [path.name[:4] for path in tmp_path.glob("predictions/*")] == ["kept"]


def test_the_first_batchs_image_and_text_are_logged_beside_the_numbers(tmp_path):
    def step(level):
        return {"loss": level, "picture": Image(torch.full((4, 4), level)), "words": f"at {level}"}

    run, evals = job(), {"val": Eval([1.0, 0.0], step)}
    found = run.trainer.evaluate(evals)
    assert found == {"val/loss": 0.5} and found.media["val/words"] == "at 1.0"
    assert found.media["val/picture"].to_array().min() == 255
    run.trainer.attach(RunFolder(tmp_path, progress=False, report=False))
    run.trainer.fit(run.data, epochs=2, evals=evals)
    assert len(list(tmp_path.rglob("*.png"))) == 2


@pytest.mark.parametrize("ema", [None, 0.5])
def test_evaluating_shows_the_model_that_validation_scores_and_changes_no_bit(ema):
    plain = job(ema=ema)
    plain.trainer.fit(plain.data, epochs=2)
    run, probe, seen = job(ema=ema), torch.ones(2, 40), []
    evals = {"val": Eval([probe], lambda batch: {"sum": run.model(batch).sum()})}

    def look(event=None):
        with run.trainer.evaluating():
            torch.rand(3), random.random(), np.random.rand()
            output = run.model(probe).sum()
            assert not (output.requires_grad or run.model.training)
            assert run.trainer.evaluate(evals) == {"val/sum": pytest.approx(output.item())}
        seen.append(output.item())

    run.trainer.attach(At(3, look)).on(EpochEnd)(look)
    result = run.trainer.fit(run.data, epochs=2, evals=evals)
    look()
    assert seen[-2:] == pytest.approx([result.metrics["val/sum"]] * 2)
    assert_same(state_of(run), state_of(plain))


def test_evaluating_puts_everything_back_after_an_error():
    run = job(ema=0.5)
    run.trainer.fit(run.data, steps=3)
    run.model.train()[1].eval()
    weight, stream = run.model[0].weight.clone(), torch.get_rng_state()
    with pytest.raises(ZeroDivisionError), run.trainer.evaluating():
        torch.rand(1), 1 / 0
    assert [each.training for each in run.model] == [True, False, True, True]
    assert_same((run.model[0].weight, torch.get_rng_state()), (weight, stream))
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize(
    ("step", "record"),
    [
        (lambda x: x * 2, lambda n: 2 * n),
        (lambda x: (x + 1, x * 2), lambda n: (n + 1, 2 * n)),
        (lambda x: (x + 1, x.tolist()), lambda n: (n + 1, n)),
        (lambda x: {"a": x.numpy(), "b": x * 2}, lambda n: {"a": n, "b": 2 * n}),
        (lambda x: tuple(f"{n}" for n in x.tolist()), str),
    ],
    ids=["tensor", "two tensors", "tensor and list", "dict", "tuple of text"],
)
def test_predict_gives_one_record_for_each_sample(step, record, batch_size):
    assert Engine().predict(DataLoader(range(5), batch_size), step) == list(map(record, range(5)))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.sum(),
        lambda x: x.repeat(2),
        lambda x: x[:1],
        lambda x: (x, x[:2]),
        lambda x: [x, x],
    ],
)
def test_predict_fails_when_it_cannot_tell_the_samples_apart(step):
    with pytest.raises((TypeError, ValueError), match="predict's step"):
        Engine().predict(DataLoader(range(6), 3), step)


def test_predict_takes_a_list_of_batches_whose_samples_lie_along_the_second_axis():
    assert len(Engine().predict([torch.ones(7, 3)] * 2, lambda x: x.sum(0))) == 6


@pytest.mark.parametrize(("every", "once"), [(Every(steps=4), {}), (None, {"at2": Save()})])
def test_with_whole_epochs_a_save_waits_for_the_epochs_end(every, once, tmp_path):
    run, saver = job(), Checkpoints(tmp_path, every=every, keep=None)
    run.trainer.attach(saver, Once(**once)).fit(run.data, epochs=2, whole_epochs=True)
    assert [each.step for each in saver.checkpoints()] == [6, 12]


def test_with_whole_epochs_a_best_in_mid_epoch_is_saved_and_named_once(tmp_path):
    run, saver = job(), Checkpoints(tmp_path, best=Monitor("val/step", "max"), keep=None)
    evals = {"val": Eval([0], lambda _: {"step": run.trainer.step}, every=Every(steps=2))}
    with listening() as said:
        run.trainer.attach(saver).fit(run.data, epochs=1, evals=evals, whole_epochs=True)
    assert_said(said, "Step 2 is saved for its validation")
    assert [each.step for each in saver.checkpoints()] == [2, 4, 6]
