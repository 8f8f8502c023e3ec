"""Every rank runs `rank_cases.py FOLDER`, and asserts."""

import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support import StopAt, assert_same, seed
from trainbus import Backprop, Checkpoints, Draws, Engine, Eval, ResumeWarning, distribute, split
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


def prefetch(folder):
    def run(name, stop=None):
        rows = torch.arange(27.0).view(9, 3) / 27
        loader = DataLoader(rows, shuffle=True, num_workers=1, collate_fn=jitter)
        return fit(loader, folder / name, stop, prefetch=True)

    def jitter(rows):
        return torch.stack(rows) + torch.rand(())

    for stop in (2, 3):
        run("broken", stop)
    assert_same(run("broken"), run("whole"))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("error", ResumeWarning)
    join()
    for case in (draws, lengths, prefetch):
        case(Path(sys.argv[1], case.__name__))
    print("passed", flush=True)
