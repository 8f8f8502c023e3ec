"""A roll-back or a fork meets what a resume meets: nothing remembers a later step."""

import itertools
import random
import shutil
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.support import At, Kill, Once, Rows, StopAt, assert_same, kill, read_log
from tests.system.test_journal import DATA, fit, folder, poisoned, trainer_for, without
from trainbus import (
    Backprop,
    CsvLog,
    EarlyStopping,
    Engine,
    Eval,
    Every,
    JsonlLog,
    Monitor,
    ResumeWarning,
    Rollback,
    RollBackOnSpike,
    RunStart,
    SinkError,
    Stop,
)
from trainbus.sinks.checkpoints.store import Store

SCORE = Monitor("val/score", "max")


def test_a_best_average_is_not_replaced_by_that_of_undone_steps(tmp_path):
    run, scored = folder(tmp_path, best=SCORE), []
    trainer, model = trainer_for(run, RollBackOnSpike(), ema=0.5)

    def score(_):
        scored.append(model.weight.detach().clone())
        return {"score": 1 / len(scored)}

    trainer.fit(poisoned(8), epochs=1, evals={"val": Eval([0], score)}, eval_every=Every(steps=4))
    run.best().load_into(model)
    assert run.best().step == 4 and torch.equal(model.weight, scored[0])


@pytest.mark.filterwarnings("ignore:.*is new, and starts afresh")
def test_subscribers_that_joined_on_a_resume_forget_the_undone_steps(tmp_path):
    def ends(path, data):
        fit(path, steps=4, data=data)
        run, tracker = folder(path, save_every=None), Rows(every=Every(steps=3))
        logs = JsonlLog(path / "new.jsonl", every=Every(steps=3)), CsvLog(path / "new.csv")
        stopper = EarlyStopping(Monitor("val/size", "min"), patience=3)
        trainer, model = trainer_for(run, RollBackOnSpike(), stopper, tracker, *logs)
        evals = {"val": Eval([0], lambda _: {"size": model.weight.norm()})}
        result = trainer.fit(
            data, steps=11, evals=evals, eval_every=Every(steps=1), resume=run.latest()
        )
        files = [log.path.read_text() for log in logs]
        return [result.step, result.reason, result.best, tracker.rows, files]

    assert ends(tmp_path / "a", poisoned(9)) == ends(tmp_path / "b", [*without(9), DATA[0]])


def counting(path, count, *extra, ema=None, **options):
    """Its loss depends on `count`, which is in `state` only if it has a name there."""
    run, state = folder(path), {"count": count} if options.pop("saved", True) else {}
    _, model = trainer_for()

    def loss(x):
        count["steps"] += 1
        return model(x).square().mean() / count["steps"]

    step = Backprop(model, torch.optim.SGD(model.parameters(), 0.1), loss, ema=ema)
    trainer = Engine(step, state=state).attach(run, *extra)
    trainer.fit(options.pop("data", DATA), resume=run.latest(), **options)
    return run.latest().load()["state"]


@pytest.mark.parametrize("first", [5, 4], ids=["to the edit", "to before it"])
def test_entries_of_state_that_joined_on_a_resume_start_afresh_again(first, tmp_path):
    def ends(path, *extra, data=DATA):
        counting(path, {"steps": 0}, RollBackOnSpike(), saved=False, steps=4)
        options = {"ema": 0.5, "steps": 8, "apply_changes": True, "data": data}
        return counting(path, {"steps": 0}, RollBackOnSpike(skip=7 - first), *extra, **options)

    healed = ends(tmp_path / "a", data=poisoned(6))
    assert healed["count"] == {"steps": 4}
    assert_same(healed, ends(tmp_path / "b", data=[*without(5, 6), *DATA[:2]]))


@pytest.mark.parametrize("saved", [True, False])
def test_a_rollback_warns_only_if_the_redone_steps_differ(saved, tmp_path):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", ResumeWarning)
        counting(tmp_path, {"steps": 0}, Once(at7=Rollback(7, 7)), saved=saved, steps=8)
    words = [str(each.message) for each in said if each.category is ResumeWarning]
    assert len(words) == (not saved)
    assert all("roll-back to step 4 first differs at step 5" in each for each in words)


class Shuffled:
    def __init__(self, items):
        self.items, self.passes = items, 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(self.items, len(self.items)))


class ReadOnce(IterableDataset):
    def __init__(self, items):
        self.items = iter(items)

    def __iter__(self):
        return self.items


@pytest.mark.parametrize("build", [Shuffled, lambda items: DataLoader(ReadOnce(items), None)])
def test_data_that_cannot_go_back_is_warned_of(build, tmp_path):
    trainer, _ = trainer_for(folder(tmp_path, save_every=None), RollBackOnSpike())
    with pytest.warns(ResumeWarning):
        trainer.fit(build(poisoned(7)), epochs=1)


def test_rows_of_steps_that_a_killed_rollback_left_are_not_compared(tmp_path):
    trainer, _ = trainer_for(folder(tmp_path), RollBackOnSpike(skip=2))
    trainer.on(RunStart)(lambda event: (event.rolled_back and kill()) or None)
    with pytest.raises(Kill):
        trainer.fit(poisoned(8), epochs=1)
    fit(tmp_path, RollBackOnSpike(skip=2), StopAt(5), data=poisoned(8))
    healed = fit(tmp_path, RollBackOnSpike(skip=2), data=poisoned(8))
    assert_same(healed, fit(tmp_path / "twin", data=without(7, 8)))


@pytest.mark.parametrize("killed", [False, True])
def test_a_rollback_does_not_undo_a_reopening(killed, tmp_path, monkeypatch):
    data = poisoned(7)
    fit(tmp_path, RollBackOnSpike(skip=4), Once(at5=Stop("enough")), data=data)
    if killed:  # The save that would hold the reopening never lands.
        with monkeypatch.context() as patch, pytest.raises(SinkError):
            patch.setattr(Store, "commit", lambda *_: kill())
            fit(tmp_path, RollBackOnSpike(skip=4), data=data, reopen=True, steps=6)
    healed = fit(tmp_path, RollBackOnSpike(skip=4), data=data, reopen=True)
    assert_same(healed, fit(tmp_path / "twin", data=without(6, 7)))


def scored(path, steps, scores, start=None, *extra):
    run, scores = folder(path, best=SCORE, keep=1), itertools.chain(scores, itertools.repeat(0.1))
    trainer, _ = trainer_for(run, *extra)
    evals = {"val": Eval([0], lambda _: {"score": next(scores)})}
    options = {"evals": evals, "eval_every": Every(steps=2), "resume": run.latest() or start}
    return run, trainer.fit(DATA, steps=steps, **options)


def test_a_fork_that_dies_before_it_has_copied_the_best_still_gets_it(tmp_path, monkeypatch):
    parent, _ = scored(tmp_path / "parent", 6, [0.9])
    with monkeypatch.context() as patch, pytest.raises(Kill):
        patch.setattr(Store, "copy_from", lambda *_: kill())
        scored(tmp_path / "fork", 7, [], parent.latest(), At(7, kill))
    fork, result = scored(tmp_path / "fork", 10, [0.5])
    shutil.rmtree(parent.path)
    assert fork.best().step == result.best["val/score"].step == 2


def test_a_fork_finds_a_parent_whose_checkpoints_are_a_link(tmp_path):
    for name in ("parent", "scratch/job"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "parent/checkpoints").symlink_to(tmp_path / "scratch/job")
    parent, _ = scored(tmp_path / "parent", 6, [0.9])
    fork, _ = scored(tmp_path / "fork", 10, [0.5], parent.latest())
    assert fork.best().step == 2 and read_log(fork.path / "log.jsonl")[0]["step"] == 1


def test_a_new_folder_begun_from_a_checkpoints_contents_is_a_fork(tmp_path):
    fit(tmp_path / "parent", steps=4)
    trainer, _ = trainer_for(folder(tmp_path / "fork"))
    starts = []
    trainer.on(RunStart)(starts.append)
    trainer.fit(DATA, steps=6, resume=folder(tmp_path / "parent").latest().load())
    assert [(entry.kind, entry.step) for entry in starts[0].journal] == [("fork", 4)]


def test_a_fork_on_the_same_engine_saves_the_average_of_its_own_step(tmp_path):
    parent = folder(tmp_path / "parent")
    trainer, model = trainer_for(parent, ema=0.5)
    options = {"evals": {"val": Eval([0], lambda _: 1.0)}, "eval_every": Every(steps=4)}
    trainer.fit(DATA, steps=8, **options)
    early = parent.latest().read(parent.path / "checkpoints/step-00000004.pt")
    fork = folder(tmp_path / "fork")
    trainer.detach(parent).attach(fork).fit(DATA, steps=4, resume=early, **options)
    early.load_into(model)
    fork.latest().load_into(other := nn.Linear(3, 1))
    assert_same(other.state_dict(), model.state_dict())
