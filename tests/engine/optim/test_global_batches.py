"""`global_batches` in one process. tests/system/test_any_ranks.py has it on several."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from tests.engine.data.test_loader_state import RampedData
from tests.support import Noisy, StopAt, assert_resumes, assert_same, job, seed, state_of
from trainbus import Backprop, Checkpoints, Engine, ResumeWarning
from trainbus.engine.data.turns import Turns


def linear(model=None, **options):
    seed(0)
    model = model or nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return Backprop(model, optimizer, lambda x: model(x).square().mean(), **options)


@given(st.integers(1, 5), st.integers(0, 4), st.integers(0, 20), st.integers(0, 30))
def test_the_ranks_take_each_batch_once_and_in_turn(world, spare, start, total):
    window = world + spare
    ranks = [Turns(rank, world, window, start=start % window) for rank in range(world)]
    shares = [[each.number(own) for own in range(each.count(total))] for each in ranks]
    taken, shares = [], [iter(each) for each in shares]
    while len(taken) < total:
        turn = shares[: ranks[0].width(len(taken))]
        taken += itertools.chain(*(itertools.islice(each, 1) for each in turn))
    assert taken == list(range(total))


def test_without_random_draws_it_has_the_bits_of_accumulate():
    data = list(torch.randn(9, 4, 3))
    steps = linear(accumulate=3), linear(global_batches=3)
    for step in steps:
        assert Engine(step).fit(data, epochs=2).step == 6
    assert_same(*(step.model.state_dict() for step in steps))


def test_buffers_follow_the_first_batch_of_each_update():
    step = linear(nn.BatchNorm1d(3, momentum=1.0), global_batches=2)
    data = list(torch.randn(4, 5, 3))
    Engine(step).fit(data, epochs=1)
    torch.testing.assert_close(step.model.running_mean, data[2].mean(0))
    assert step.model.num_batches_tracked == 2


def test_each_batch_draws_its_own_numbers_whatever_the_step_before_drew():
    def draws(extra):
        step, found = linear(global_batches=2), []

        def own_step(batch):
            found.append(float(torch.rand(())))
            torch.rand(extra)
            return step(batch)

        Engine(own_step, state={"main": step}).fit(list(torch.ones(3, 4, 3)), epochs=2)
        return found

    assert draws(1) == draws(9) and len(set(draws(1))) == 6


def test_workers_change_no_bit():
    runs = []
    for workers in (0, 2):
        runs.append(run := job(global_batches=2, loader={"num_workers": workers}))
        run.trainer.fit(run.data, epochs=2)
    assert_same(*map(state_of, runs))


def test_it_resumes_exactly(tmp_path):
    assert_resumes(lambda: job(global_batches=4), tmp_path, stops=(1, 2, 3))


def test_a_dry_run_changes_nothing():
    runs = job(global_batches=4), job(global_batches=4)
    for run, dry in zip(runs, (True, False), strict=True):
        seed(0)
        if dry:
            run.trainer.fit(run.data, epochs=2, evals=run.evals, dry_run=True)
        run.trainer.fit(run.data, epochs=2, evals=run.evals)
    assert_same(*map(state_of, runs))


@pytest.mark.parametrize("order", [(None, 3), (3, None)], ids=["begun", "dropped"])
def test_it_can_be_begun_or_dropped_in_mid_epoch(tmp_path, order):
    trace, saver = tmp_path / "trace", Checkpoints(tmp_path / "run")
    first, second = (
        job(global_batches=n, data=DataLoader(Noisy(40, trace), 4, shuffle=True)) for n in order
    )
    first.trainer.attach(saver, StopAt(2)).fit(first.data, epochs=1)
    with pytest.warns(ResumeWarning, match="global_batches is .*, so an update had .* samples"):
        second.trainer.fit(second.data, epochs=1, resume=saver.latest())
    assert sorted(map(int, trace.read_text().split())) == list(range(40))


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (nn.Sequential(nn.SyncBatchNorm(3)), {}, "0 is a SyncBatchNorm"),
        (nn.Sequential(nn.Embedding(3, 3, sparse=True)), {}, "0 is sparse"),
        (None, {"accumulate": 2}, "takes the place of accumulate"),
        (None, {"global_batches": 0}, "global_batches"),
    ],
)
def test_what_depends_on_the_ranks_is_refused(model, options, words):
    with pytest.raises(ValueError, match=words):
        linear(model, **{"global_batches": 2, **options})


def test_its_number_is_fixed_and_it_stands_alone():
    step = linear(global_batches=2)
    with pytest.raises(ValueError, match="cannot be changed"):
        step.accumulate = 3
    with pytest.raises(ValueError, match="takes one Backprop"):
        Engine(step, state={"other": linear(global_batches=2)})


class OwnGenerator(Noisy):
    def __init__(self):
        super().__init__()
        self.random = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.x[index] + self.random.random(), self.y[index]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_whose_state_changes_is_named_before_the_first_step(workers):
    run = job(global_batches=2, data=DataLoader(RampedData(), 4, num_workers=workers))
    with pytest.raises(UserWarning, match="dataset changes as samples are loaded"):
        run.trainer.fit(run.data, epochs=1)
    assert run.trainer.step == 0


def test_a_datasets_own_generator_is_seeded_for_each_batch():
    runs = [
        job(global_batches=2, data=DataLoader(OwnGenerator(), 4, num_workers=n)) for n in (0, 2)
    ]
    for run in runs:
        torch.manual_seed(0)
        run.trainer.fit(run.data, epochs=2)
    assert_same(*map(state_of, runs))
