import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from tests.support import Noisy, StopAt, assert_resumes, assert_same, job, state_of
from trainbus import (
    Backprop,
    Checkpoints,
    Engine,
    Eval,
    Every,
    ResumeWarning,
)


class Stream(IterableDataset):
    def __iter__(self):
        data = Noisy()
        order = list(range(len(data)))
        random.shuffle(order)
        return ((data.x[i], data.y[i]) for i in order)


class OwnGenerator(Noisy):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(3)

    def __getitem__(self, index):
        return self.x[index] + self.rng.random(), self.y[index]


class Cursor:
    """A loader with its own state, which stays at the end until it is iterated again."""

    def __init__(self):
        data = Noisy()
        self.batches, self.place = list(zip(data.x.split(4), data.y.split(4), strict=True)), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        while self.place < len(self):
            self.place += 1
            yield self.batches[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def stateful_loader(**options):
    torchdata = pytest.importorskip("torchdata.stateful_dataloader")
    return torchdata.StatefulDataLoader(Noisy(), 4, shuffle=True, **options)


LOADERS = {
    "no workers": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "workers": lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(
        Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "generator": lambda: DataLoader(Noisy(), 4, True, num_workers=1, generator=torch.Generator()),
    "weighted": lambda: DataLoader(Noisy(), 4, sampler=WeightedRandomSampler(range(1, 23), 22)),
    "unbatched": lambda: DataLoader(Cursor().batches, None, shuffle=True, num_workers=1),
    "dataset generator": lambda: DataLoader(OwnGenerator(), 4, shuffle=True),
    "dataset generator, workers": lambda: DataLoader(OwnGenerator(), 4, num_workers=2),
    "iterable": lambda: DataLoader(Stream(), 4),
    "iterable, workers": lambda: DataLoader(Stream(), 8, num_workers=2),
    "list": lambda: Cursor().batches,
    "own state": Cursor,
    "torchdata": stateful_loader,
}


def fit(make, folder, *extra, start=0, epochs=3, **options):
    torch.manual_seed(start)
    run, saver = job(start=start, data=make(), **options), Checkpoints(folder)
    run.trainer.attach(saver, *extra).fit(
        run.data, epochs=epochs, evals=run.evals, resume=saver.latest()
    )
    return state_of(run)


@pytest.mark.parametrize("kind", LOADERS)
def test_loaders_resume_to_the_same_bits(kind, tmp_path):
    for start, stop in enumerate([2, 6, 7, 9, 12, None]):
        resumed = fit(LOADERS[kind], tmp_path / "b", StopAt(stop), start=start)
    assert_same(resumed, fit(LOADERS[kind], tmp_path / "a"))


def test_the_number_of_workers_does_not_matter(tmp_path):
    states = [
        fit(lambda n=n: DataLoader(Noisy(), 4, True, num_workers=n), tmp_path / str(n))
        for n in (1, 2)
    ]
    assert_same(*states)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_of_the_skipped_samples_only_the_first_batch_is_loaded(workers, tmp_path):
    def make(trace=None):
        return DataLoader(Noisy(2000, trace), 2, shuffle=True, num_workers=workers)

    unbroken = fit(make, tmp_path / "a", epochs=1)
    fit(make, tmp_path / "b", StopAt(900), epochs=1)
    assert_same(fit(lambda: make(tmp_path / "trace"), tmp_path / "b", start=1, epochs=1), unbroken)
    loaded = (tmp_path / "trace").read_text().split()
    assert len(set(loaded)) == 200 + 2 and len(loaded) == 200 + 2 * (3 if workers else 2)


class Unseeded:
    def __iter__(self):
        x = torch.tensor(np.random.default_rng().random((4, 4, 40)), dtype=torch.float32)
        return zip(x, torch.zeros(4, 4).long(), strict=True)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (Unseeded, "reading the data again"),
        (lambda: stateful_loader(num_workers=1), "random streams of its workers"),
    ],
)
def test_one_warning_says_why_a_resume_is_inexact(make, words, tmp_path):
    fit(make, tmp_path, StopAt(2))
    with pytest.warns(ResumeWarning, match=words) as caught:
        fit(make, tmp_path, epochs=1)
    assert sum(each.category is ResumeWarning for each in caught) == 1


def test_another_batch_size_goes_on_from_the_same_share_of_the_epoch(tmp_path):
    fit(lambda: DataLoader(Noisy(24), 4), tmp_path, StopAt(3))
    with pytest.warns(ResumeWarning):
        fit(lambda: DataLoader(Noisy(24, tmp_path / "trace"), 2), tmp_path, epochs=1)
    assert (tmp_path / "trace").read_text().split() == [str(n) for n in range(12, 24)]


class Counting:
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 22

    def __iter__(self):
        self.passes += 1
        yield from random.Random(self.passes).sample(range(22), 22)


class Saved(Counting):
    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


def test_a_samplers_own_state_is_saved_or_missed_aloud(tmp_path):
    assert_resumes(lambda: job(data=DataLoader(Noisy(), 4, sampler=Saved())), tmp_path / "s")
    with pytest.raises(ResumeWarning, match="epoch 2 now begins with another batch"):
        assert_resumes(lambda: job(data=DataLoader(Noisy(), 4, sampler=Counting())), tmp_path, [12])


def test_a_step_may_pop_from_its_batch(tmp_path):
    def build():
        run = job()
        run.data = [{"x": x, "y": y} for x, y in run.data]
        run.data = type("Fresh", (), {"__iter__": lambda _, d=run.data: map(dict, d)})()
        run.trainer = Engine(
            Backprop(run.model, run.optimizer, lambda b: run.loss((b["x"], b.pop("y"))))
        )
        return run

    assert_resumes(build, tmp_path)


def test_validation_leaves_a_shared_datasets_epoch_alone():
    class Data(list):
        def set_epoch(self, epoch):
            self.epoch = epoch

    data, seen = Data([1, 2]), []
    Engine(lambda batch: seen.append(data.epoch)).fit(
        data, epochs=2, evals={"val": Eval(data, float)}, eval_every=Every(steps=1)
    )
    assert seen == [0, 0, 1, 1]
