"""Every rank runs `rank_cases.py FOLDER`, and asserts."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tests.engine.data.samplers import SAMPLERS
from tests.support import StopAt, assert_same, seed
from trainbus import (
    Backprop,
    Checkpoints,
    Draws,
    Engine,
    Eval,
    Repeat,
    ResumeWarning,
    distribute,
    split,
)
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.ranks.groups import join


def fit(data, folder, stop=None, **options):
    seed(0)
    model, saver = distribute(nn.Linear(3, 1)), Checkpoints(folder)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = Engine(Backprop(model, optimizer, lambda x: model(x).square().mean(), accumulate=2))
    result = trainer.attach(saver, StopAt(stop)).fit(
        split(data), epochs=2, resume=saver.latest(), **options
    )
    return result.step, model.state_dict()


def draws(folder):
    seen = []

    def draw():
        seen.append(batch := torch.randn(2, 3))
        return batch

    whole = fit(Draws(draw, 7), folder / "whole")
    sums = [each.sum().item() for own in Collectives().gather(seen) for each in own]
    assert (whole[0], len(set(sums))) == (4, 14)
    fit(Draws(draw, 7), folder / "broken", 3)
    assert_same(fit(Draws(draw, 7), folder / "broken"), whole)
    assert Engine(float).evaluate({"a": Eval(split(Draws(lambda: 2, 1)), float)}) == {"a/loss": 2}


class Claims:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter([[n] for n in range(9)])


def lengths(folder):
    seed(0)
    rows = torch.randn(9, 3)
    right = fit(DataLoader(rows), folder / "right")
    for length in (1, 5, 9, 14):
        steps, state = fit(DataLoader(rows, batch_sampler=Claims(length)), folder / str(length))
        assert steps == right[0] == 6
        torch.testing.assert_close(
            state, right[1], **({"rtol": 0, "atol": 0} if length == 9 else {})
        )


def workers(folder):
    def run(name, stop=None):
        rows = torch.arange(27.0).view(9, 3) / 27
        loader = DataLoader(rows, shuffle=True, num_workers=1, collate_fn=jitter)
        return fit(loader, folder / name, stop)

    def jitter(rows):
        return torch.stack(rows) + torch.rand(())

    for stop in (2, 3):
        run("broken", stop)
    assert_same(run("broken"), run("whole"))


def samples_of(data, folder, stops, **limit):
    """What all ranks trained on, in attempts that end at those steps."""
    seen = []
    for stop in stops:
        seed(0)
        model, saver = distribute(nn.Linear(1, 1)), Checkpoints(folder)

        def loss(batch, model=model):
            seen.append(batch.tolist())
            return model(batch.float()[:, None] + torch.rand(())).mean()

        trainer = Engine(Backprop(model, torch.optim.SGD(model.parameters(), 0.001), loss))
        trainer.attach(saver, StopAt(stop)).fit(split(data()), resume=saver.latest(), **limit)
    return Collectives().gather(seen)


def samplers(folder):
    for name, kind in SAMPLERS.items():
        if name != "torchdata":  # It is a DistributedSampler.

            def data(kind=kind):
                return DataLoader(range(20), batch_sampler=kind())

            whole = samples_of(data, folder / name, [None], epochs=2)
            assert samples_of(data, folder / f"{name}2", [1, 3, 4, None], epochs=2) == whole


class Shuffled:
    def __iter__(self):
        return iter(torch.randperm(8).view(8, 1))


def shuffled_stream(folder):
    seen = samples_of(lambda: Repeat(Shuffled()), folder, [3, 5, None], steps=8)
    for first in (0, 4):
        assert sorted(x for own in seen for (x,) in own[first : first + 4]) == [*range(8)]


def half_distributed(folder):
    def train(wrap, data):
        model = wrap(nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return Engine(Backprop(model, optimizer, lambda x: model(x).mean())).fit(data, epochs=1)

    rows = torch.arange(8.0)[:, None]
    with pytest.raises(ValueError, match=r"distribute\(model\)"):
        train(lambda model: model, split(DataLoader(rows, 2)))
    for data in (DataLoader(rows, 2, True), list(rows.split(2)), iter(rows.split(2))):
        with pytest.raises(ValueError, match=r"split\(data\)"):
            train(distribute, data)
    own = rows[Collectives().rank :: 2]
    for data in (DataLoader(own, 2, True), DataLoader(rows, 2, sampler=DistributedSampler(rows))):
        assert train(distribute, data).step == 2


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows[torch.randperm(len(self.rows))])


class Total:
    """A metric object that knows nothing of ranks."""

    def reset(self):
        self.total = 0

    def update(self, values):
        self.total += values.sum()

    def compute(self):
        return self.total


def validation(folder):
    rank, wrong = Collectives().rank, torch.tensor([0.0] * 6 + [1.0])
    torch.manual_seed(rank)
    trainer = Engine(state={"model": distribute(nn.Linear(1, 1))})
    whole = [DataLoader(wrong, 2), DataLoader(wrong, 2, True), DataLoader(Rows(wrong), 2)]
    shares = [DataLoader(wrong[rank::2], 1), DataLoader(Rows(wrong[rank::2]), 2)]
    sampled = [DataLoader(wrong, 2, sampler=DistributedSampler(wrong, drop_last=x)) for x in (0, 1)]

    def step(batch):
        return {"wrong": batch, "total": batch, "records": [{} for _ in batch]}

    for data in (*whole, *shares, *sampled, list(wrong.split(2))):
        val = Eval(data, step, lambda records: {"n": len(records)}, metrics={"total": Total()})
        scores = trainer.evaluate({"val": val})
        assert (scores["val/n"], scores["val/wrong"]) == (7, pytest.approx(1 / 7))
        assert data not in whole or scores["val/total"] == 1
    assert trainer.predict(DataLoader(range(5), 2), lambda batch: batch) == [*range(5)]


def own_loop(folder):
    loader, orders = split(DataLoader(range(9), 2, shuffle=True)), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        own = [batch.tolist() for batch in loader]
        assert len(own) == len(loader) and loader.batch_size == 2
        orders.append([x for each in Collectives().gather(own) for batch in each for x in batch])
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]) == [*range(9)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("error", ResumeWarning)
    join()
    for case in (
        draws,
        lengths,
        workers,
        samplers,
        shuffled_stream,
        half_distributed,
        validation,
        own_loop,
    ):
        case(Path(sys.argv[1], case.__name__))
    print("passed", flush=True)
