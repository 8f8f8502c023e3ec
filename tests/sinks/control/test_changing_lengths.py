"""Schedules when the length of an epoch changes, in a run or across a resume."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader

from tests.listening import assert_said, listening
from tests.support import Once, StopAt
from trainbus import (
    Backprop,
    Checkpoints,
    Engine,
    EpochEnd,
    EpochStart,
    Every,
    IterEnd,
    Rollback,
    Schedule,
    TorchScheduler,
    WarmupCosine,
)

SAMPLES = 24


class Job:
    """Its base rate is 1. `fit` returns the rate of each step."""

    def __init__(self, *subscribers, batch_size=2, accumulate=1, folder=None):
        model, self.rates = nn.Linear(1, 1), []
        self.loader = DataLoader(torch.zeros(SAMPLES, 1), batch_size)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        self.step = Backprop(model, optimizer, lambda x: model(x).mean(), accumulate=accumulate)
        self.saver = folder and Checkpoints(folder, every=None)
        self.trainer = Engine(self.step).attach(*subscribers, *filter(None, [self.saver]))
        self.trainer.on(IterEnd)(lambda event: self.rates.extend(event.rates.values()))

    def ramp(self, **accumulate_at):
        """`ramp(epoch2=4)` sets `accumulate` at that epoch's start, `step7=4` after that step."""
        for kind, name in ((EpochStart, "epoch"), (IterEnd, "step")):

            def set_it(event, name=name):
                if value := accumulate_at.get(f"{name}{getattr(event, name)}"):
                    self.step.accumulate = value

            set_it.__name__ = set_it.__qualname__ = f"at_{name}"
            self.trainer.on(kind)(set_it)
        return self

    def fit(self, **options):
        resume = self.saver.latest() if self.saver else None
        with listening() as self.said:
            self.result = self.trainer.fit(self.loader, resume=resume, **{"epochs": 4, **options})
        return self.rates


def cosine(sizes, epochs=4, warmup=1):
    """The rates of steps that take these numbers of samples, by the share of the data done."""
    done = [each / SAMPLES for each in itertools.accumulate([0, *sizes[:-1]])]
    return pytest.approx(
        [
            x / warmup
            if x < warmup
            else (1 + math.cos(math.pi * (x - warmup) / (epochs - warmup))) / 2
            for x in done
        ]
    )


def schedule():
    return WarmupCosine(warmup_epochs=1)


@pytest.mark.parametrize("stop", [None, 5])
def test_a_run_whose_length_stays_has_exactly_the_rates_of_its_step_numbers(stop, tmp_path):
    rates = Job(schedule(), StopAt(stop), folder=tmp_path).fit()
    rates += Job(schedule(), folder=tmp_path).fit()
    falling = [0.5 * (1 + math.cos(math.pi * done / 36)) for done in range(1, 36)]
    assert rates == [done / 12 for done in range(13)] + falling


@pytest.mark.parametrize("stop", [6, 12])
@pytest.mark.parametrize("now", [{"batch_size": 1}, {"batch_size": 6}, {"accumulate": 3}], ids=str)
def test_the_curve_goes_on_after_a_resume_with_another_update_size(now, stop, tmp_path):
    rates = Job(schedule(), StopAt(stop), folder=tmp_path).fit()
    rates += (second := Job(schedule(), folder=tmp_path, **now)).fit()
    size = now.get("batch_size", 2) * now.get("accumulate", 1)
    assert rates == cosine([2] * stop + [size] * ((4 * SAMPLES - 2 * stop) // size))
    assert not [each for each in second.said if "schedule" in each or "rate" in each]


def test_the_curve_goes_on_through_several_changes_and_back(tmp_path):
    rates = []
    for batch_size, stop in ((2, 6), (4, 12), (4, 14), (4, 15), (1, 21), (2, None)):
        rates += Job(schedule(), StopAt(stop), batch_size=batch_size, folder=tmp_path).fit()
    assert rates == cosine([2] * 6 + [4] * 9 + [1] * 6 + [2] * 21)


def test_a_change_that_cuts_through_a_batch_still_ends_near_zero(tmp_path):
    rates = Job(WarmupCosine(), StopAt(7), folder=tmp_path).fit()
    rates += Job(WarmupCosine(), batch_size=5, folder=tmp_path).fit()
    assert rates == sorted(rates, reverse=True) and 0 < rates[-1] < 0.03


def test_the_curve_follows_a_dataset_that_grows_at_each_epoch():
    job, rows = Job(schedule()), []
    job.loader = DataLoader(rows, 2)
    job.trainer.on(EpochStart)(lambda event: rows.extend(torch.zeros(4, 1)))
    rows.extend(torch.zeros(4, 1))
    assert job.fit() == cosine([SAMPLES / n for n in (4, 6, 8, 10) for _ in range(n)])
    assert_said(job.said)


RAMPS = {
    "by epoch": ({"epoch2": 2, "epoch4": 4}, [2] * 12 + [4] * 12 + [8] * 3),
    "in mid-epoch": ({"step6": 3, "step14": 2}, [2] * 6 + [6] * 8 + [4] * 9),
    "from the start": ({"epoch1": 2}, [4] * 24),
}


@pytest.mark.parametrize("ramp", RAMPS)
@pytest.mark.parametrize("stop", [12, 14])
def test_the_curve_follows_accumulate_as_a_handler_sets_it_also_across_a_resume(
    stop, ramp, tmp_path
):
    changes, sizes = RAMPS[ramp]
    jobs = [Job(schedule(), StopAt(at), folder=tmp_path).ramp(**changes) for at in (stop, None)]
    assert jobs[0].fit() + jobs[1].fit() == cosine(sizes)
    assert_said(jobs[0].said + jobs[1].said)


def test_a_roll_back_takes_accumulate_back_too(tmp_path):
    saver = Checkpoints(tmp_path, every=Every(steps=6))
    rates = Job(schedule(), saver, Once(at10=Rollback(10, 10))).ramp(step8=2).fit()
    assert rates[10:14] == rates[6:10]


def test_a_dry_run_leaves_accumulate_as_it_was():
    job = Job().ramp(step1=3)
    job.fit(dry_run=True)
    assert job.step.accumulate == 1


def test_accumulate_cannot_be_set_inside_a_step_or_to_zero():
    model = nn.Linear(1, 1)

    def loss(batch):
        step.accumulate = 2

    step = Backprop(model, torch.optim.SGD(model.parameters(), 1.0), loss)
    with pytest.raises(ValueError, match="accumulate"):
        step.accumulate = 0
    with pytest.raises(RuntimeError, match="inside a step"):
        Engine(step).fit([0], epochs=1)


@pytest.mark.parametrize(
    ("batch_size", "steps", "last"), [(4, 40, 30), (4, 1000, 30), (4, 20, 20), (1, 60, 60)]
)
def test_with_two_limits_the_curve_ends_at_the_one_that_comes_first(
    batch_size, steps, last, tmp_path
):
    rates = Job(WarmupCosine(), StopAt(12), folder=tmp_path).fit(steps=steps)
    rates += Job(WarmupCosine(), batch_size=batch_size, folder=tmp_path).fit(steps=steps)
    drops = [before - after for before, after in itertools.pairwise(rates)]
    assert len(rates) == last and min(drops) > 0 and max(drops) < 0.1 and 0 < rates[-1] < 0.01


def test_a_run_that_is_limited_in_steps_keeps_its_rates_with_another_batch_size(tmp_path):
    limit = {"epochs": None, "steps": 30}
    rates = Job(schedule(), StopAt(6), folder=tmp_path).fit(**limit)
    rates += Job(schedule(), batch_size=4, folder=tmp_path).fit(**limit)
    assert rates == Job(schedule()).fit(**limit)


@pytest.mark.parametrize("kind", ["Schedule", "CosineAnnealingLR"])
def test_a_schedule_that_counts_steps_is_told_once_that_the_length_has_changed(kind):
    for changes, phrases in (({}, []), ({"epoch2": 2}, [f"the schedule of {kind} counts steps"])):
        job = Job().ramp(**changes)
        job.trainer.attach(
            Schedule(lambda done: 1 - done / 48)
            if kind == "Schedule"
            else TorchScheduler(CosineAnnealingLR(job.step.optimizer, 48), Every(steps=1))
        )
        job.fit()
        assert_said(job.said, *phrases)


def test_data_that_claims_another_length_than_it_has_is_named_once():
    class Boastful(list):
        def __len__(self):
            return 12

    job = Job(WarmupCosine())
    job.loader = Boastful(torch.zeros(6, 2, 1))
    job.fit()
    assert_said(job.said, "promised 12 steps by the end of epoch 1, and the run has made 6")


class LikeTimms:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, epoch, metric=None):
        self.optimizer.param_groups[0]["lr"] = 0.5**epoch


def test_a_scheduler_that_must_be_told_the_epoch_is_refused_and_the_remedy_resumes(tmp_path):
    rates = []
    for stop in (12, 30, None):
        job = Job(StopAt(stop), folder=tmp_path)
        scheduler = LikeTimms(job.step.optimizer)
        with pytest.raises(TypeError, match=r"LikeTimms.step needs an argument.*on\(EpochEnd\)"):
            TorchScheduler(scheduler, Every(epochs=1))
        job.trainer.on(EpochEnd)(lambda event, scheduler=scheduler: scheduler.step(event.epoch))
        rates += job.fit()
        assert_said(job.said)
    assert rates == [0.5**epoch for epoch in range(4) for _ in range(12)]
