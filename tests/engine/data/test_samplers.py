"""Any sampler or stream resumes to the samples and the draws of an unbroken run, and in silence."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.engine.data.samplers import SAMPLERS
from tests.support import StopAt, seed
from trainbus import Checkpoints, Engine, Repeat


def fit(data, folder, stop=None, then=lambda batch: None, **limit):
    seen, saver = [], Checkpoints(folder, every=None)

    def step(batch):
        seen.append((batch.tolist(), float(torch.rand(())), random.random()))
        then(batch)

    seed(stop or 0 if saver.latest() else 0)
    trainer = Engine(step, state={"model": torch.nn.ReLU()}).attach(saver, StopAt(stop))
    trainer.fit(data, resume=saver.latest(), **(limit or {"epochs": 3}))
    return seen


@pytest.mark.parametrize(
    "workers", [(0,) * 5, pytest.param((1, 2, 1, 3, 2), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_sampler_resumes_exactly(kind, workers, tmp_path):
    def loader(count):
        return DataLoader(range(20), batch_sampler=SAMPLERS[kind](), num_workers=count)

    stops = zip(workers, (2, 5, 8, 10, None), strict=True)
    broken = [each for count, stop in stops for each in fit(loader(count), tmp_path / "a", stop)]
    assert len(broken) == 15 and broken == fit(loader(workers[0]), tmp_path / "b")


@pytest.mark.filterwarnings("ignore:.*the use of loader workers")
@pytest.mark.parametrize("workers", [(0, 1, 0), (1, 0, 1)])
def test_an_epoch_keeps_its_order_when_workers_come_or_go(workers, tmp_path):
    loaders = [DataLoader(range(20), 2, True, num_workers=count) for count in workers]
    parts = [
        fit(x, tmp_path, stop, epochs=1) for x, stop in zip(loaders, (3, 6, None), strict=True)
    ]
    assert sorted(index for part in parts for batch, *_ in part for index in batch) == [*range(20)]


class Prioritised:
    """Follows what the steps tell it."""

    def __init__(self):
        self.weights = torch.ones(20)

    def __iter__(self):
        return (self.weights.multinomial(4).tolist() for _ in range(150))

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


@pytest.mark.parametrize("workers", [(0, 0, 0), (1, 2, 1)])
def test_a_sampler_that_follows_the_run_resumes_exactly(workers, tmp_path):
    def batches(name, count, stop=None):
        sampler = Prioritised()
        loader = DataLoader(range(20), batch_sampler=sampler, num_workers=count)
        return fit(loader, tmp_path / name, stop, lambda x: sampler.weights[x[0]].add_(9), epochs=1)

    stops = zip(workers, (40, 100, None), strict=True)
    broken = [each for count, stop in stops for each in batches("a", count, stop)]
    assert broken == batches("b", workers[1])


class ShuffleBuffer(IterableDataset):
    def __iter__(self):
        held = []
        for row in range(24):
            held.append(row + torch.rand(()))
            if len(held) > 6:
                yield held.pop(random.randrange(len(held)))
        yield from held


@pytest.mark.parametrize("wrap", [lambda loader: loader, Repeat])
def test_a_stream_that_shares_the_random_streams_with_the_step_resumes_exactly(wrap, tmp_path):
    def batches(name, stop=None):
        return fit(wrap(DataLoader(ShuffleBuffer(), 4)), tmp_path / name, stop, steps=16)

    assert [each for stop in (3, 6, 10, None) for each in batches("a", stop)] == batches("b")
