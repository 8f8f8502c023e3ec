"""Trials, and steps that make their own updates."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from tests.support import At, Kill, Once, StopAt, assert_same, job, kill, seed, state_of
from tests.system.test_journal import DATA, folder, rate
from trainbus import Checkpoints, Engine, Every, Rollback, Schedule
from trainbus.engine.run.config import FitConfig
from trainbus.engine.run.trial import trial_of


def trial(run, steps, **options):
    fit = FitConfig(run.data, None, steps, run.evals, Every(epochs=1), **options)
    return trial_of(run.trainer._config, fit)


def files_in(path):
    return {each: each.is_file() and each.read_bytes() for each in path.rglob("*")}


def everything(run):
    gradients = [each.grad for each in run.model.parameters()]
    modes = [each.training for each in run.model.modules()]
    return copy.deepcopy([state_of(run), gradients, modes, torch.get_rng_state()])


@pytest.mark.parametrize("fails", [False, True])
def test_a_trial_puts_everything_back_and_writes_nothing(fails, tmp_path):
    def build(name):
        run, files = job(ema=0.5), folder(tmp_path / name)
        run.trainer.attach(files, Schedule(lambda step: 1 / (1 + step))).fit(run.data, steps=3)
        return run, files

    run, files = build("a")
    before, written = everything(run), files_in(tmp_path)
    extra = Once(at2=rate(4)), At(7 if fails else None, kill)
    run.trainer.attach(*extra)
    with pytest.raises(Kill) if fails else contextlib.nullcontext(), trial(run, 8) as steps:
        result, end = steps.run()
        assert result.step == end["step"] == 8
    assert_same(everything(run), before)
    assert files_in(tmp_path) == written
    run.trainer.detach(*extra).fit(run.data, steps=8, resume=files.latest())
    twin, twins = build("b")
    twin.trainer.fit(twin.data, steps=8, resume=twins.latest())
    assert_same(files.latest().load()["state"], twins.latest().load()["state"])


@pytest.mark.parametrize("from_its_file", [False, True])
def test_a_trial_from_a_file_obeys_that_runs_journal(from_its_file, tmp_path):
    def real(name, *extra):
        run, files = job(), folder(tmp_path / name)
        run.trainer.attach(files, *extra).fit(run.data, steps=10, evals=run.evals)
        return state_of(run)

    steered, plain = real("a", Once(at5=rate(0.5, True), at8=Rollback(7, 8))), real("b")
    run, written = job(start=1), files_in(tmp_path)
    run.trainer.attach(files := folder(tmp_path / "a"))
    start = files.latest().read(files.path / "checkpoints/step-00000004.pt")
    with trial(run, 10) as steps:
        steps.run(start.load(), start.path if from_its_file else None)
        assert_same(state_of(run), steered if from_its_file else plain)
    assert files_in(tmp_path) == written


def test_a_rollback_ends_a_trial(tmp_path):
    run = job()
    run.trainer.attach(folder(tmp_path / "run"), Once(at3=Rollback(2, 3)))
    with trial(run, 8) as steps:
        result, _ = steps.run()
    assert (result.step, result.reason) == (3, "step 2 would be rolled back")
    assert not files_in(tmp_path)


class Summing:
    """Makes one update from the sum of the gradients of several batches."""

    accumulate = 5

    def __init__(self):
        seed(0)
        self.model, self.taken = nn.Sequential(nn.Dropout(0.2), nn.Linear(3, 1)), 0
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)

    def loss(self, batch):
        return self.model(batch).square().mean()

    def __call__(self, batch):
        (loss := self.loss(batch)).backward()
        self.taken += 1
        return loss

    def finish_window(self):
        taken, self.taken = self.taken, 0
        if taken:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return {"batches": float(taken)}

    def parts_to_save(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def user_function(self):
        return self.loss


@pytest.mark.parametrize("inside", [False, True], ids=["as the step", "inside the step"])
def test_a_stepper_of_ones_own_is_counted_scheduled_saved_and_resumed(inside, tmp_path):
    by_hand = Summing()
    for step, window in enumerate([DATA[:5], DATA[5:10], DATA[10:]] * 2):
        by_hand.optimizer.param_groups[0]["lr"] = 0.1 * 0.5**step
        for batch in window:
            by_hand(batch)
        by_hand.finish_window()
    for stop in (2, 3, None):
        own, saver = Summing(), Checkpoints(tmp_path)
        trainer = Engine(own.__call__, state={"main": own}) if inside else Engine(own)
        trainer.attach(saver, StopAt(stop), Schedule(lambda step: 0.5**step))
        trainer.fit(DATA, epochs=2, dry_run=True)
        result = trainer.fit(DATA, epochs=2, resume=saver.latest())
    assert (result.step, result.metrics["train/batches"]) == (6, 4)
    assert_same(own.model.state_dict(), by_hand.model.state_dict())
