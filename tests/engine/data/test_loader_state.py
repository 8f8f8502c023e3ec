"""State anywhere in a loader: a resume is exact and quiet, or names the cause."""

import functools
import itertools
import logging
import random
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate

from tests.support import At, Noisy, StopAt, assert_resumes, assert_same, job, state_of
from trainbus import Checkpoints, Engine, Eval, ResumeWarning
from trainbus.engine.data.search import search
from trainbus.engine.runtime.checksums import checksum

SOURCE = Noisy(24)
GLOBAL = np.random.default_rng(0)
KEPT = {"num_workers": 1, "persistent_workers": True}


class Shifted(Dataset):
    """Adds `shift()` to each sample."""

    def __init__(self, shift=float):
        self.shift = shift

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return SOURCE.x[index] + self.shift(), SOURCE.y[index]


def loader(shift, **options):
    return DataLoader(Shifted(shift), 4, shuffle=True, **options)


def collating(shift, **options):
    def collate(samples):
        x, y = default_collate(samples)
        return x + shift(), y

    return DataLoader(Shifted(), 4, collate_fn=collate, **options)


class Jitter(nn.Module):
    def __init__(self):
        super().__init__()
        self.source = torch.Generator().manual_seed(2)
        self.register_buffer("drift", torch.zeros(()))

    def forward(self, x):
        self.drift += 0.01
        return x + self.drift + torch.rand((), generator=self.source)


class Ramp:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return self.calls / 50


class SavedRamp(Ramp):
    def state_dict(self):
        return {"calls": np.int64(self.calls)}

    def load_state_dict(self, state):
        self.calls = int(state["calls"])


class RampedData(SavedRamp, Shifted):
    def shift(self):
        return self()


class ByEpoch(Shifted):
    def __init__(self):
        self.epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def shift(self):
        return self.epoch


class Reseeding(Shifted):
    def __init__(self):
        self.source = random.Random(0)

    def set_epoch(self, epoch):
        self.source = random.Random(epoch)

    def shift(self):
        return self.source.random()


class Growing(Shifted):
    size = 12

    def set_epoch(self, epoch):
        self.size = 12 + 4 * epoch

    def __len__(self):
        return self.size


class Cached(Shifted):
    """It keeps much, and none of it is state."""

    def __init__(self):
        super().__init__()
        self.cache, self.slots, self.file = {}, [None] * 24, None
        self.loads, self.trace, self.log = 0, [], logging.getLogger("data")

    def __getitem__(self, index):
        self.loads += 1
        self.trace.append(index)
        self.file = self.file or "open"
        if index not in self.cache:
            self.slots[index] = self.cache[index] = super().__getitem__(index)
        return self.slots[index]


class Deferred:
    """It uses a loaded state only when the next batch is asked for."""

    def __init__(self):
        self.batches, self.done, self.start = list(DataLoader(Shifted(), 4)), 0, 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        for batch in self.batches[self.done :]:
            self.done += 1
            yield batch
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]


def through_a_global():
    globals()["GLOBAL"] = np.random.default_rng(0)
    return loader(lambda: GLOBAL.random())


def in_a_dict():
    table = {"train": [random.Random(1)]}
    return loader(lambda: table["train"][0].random())


EXACT = {
    "module": lambda: loader(functools.partial(nn.Sequential(nn.Identity(), Jitter()), 0)),
    "dict": in_a_dict,
    "bound method": lambda: loader(random.Random(1).random),
    "default": lambda: loader(lambda source=np.random.RandomState(1): source.rand()),  # noqa: B008
    "global": through_a_global,
    "collate": lambda: collating(SavedRamp()),
    "dataset": lambda: DataLoader(RampedData(), 4),
    "subset": lambda: DataLoader(Subset(RampedData(), range(24)), 4),
    "many datasets": lambda: DataLoader(
        Subset(ConcatDataset([Shifted(SavedRamp()) for _ in range(300)]), range(7176, 7200)), 4
    ),
    "replaced generator": lambda: DataLoader(Reseeding(), 4),
    "wrapped set_epoch": lambda: DataLoader(Subset(ConcatDataset([ByEpoch()]), range(24)), 4),
    "persistent set_epoch": lambda: DataLoader(ByEpoch(), 4, **KEPT),
    "growing": lambda: DataLoader(Growing(random.random), 4, shuffle=True),
    "caches": lambda: DataLoader(Cached(), 4, shuffle=True),
    "caches in workers": lambda: DataLoader(Cached(), 4, shuffle=True, **KEPT),
    "global streams in workers": lambda: loader(random.random, num_workers=1),
    "generator in workers": lambda: collating(random.Random(1).random, num_workers=1),
    "deferred": Deferred,
}


@pytest.mark.parametrize("kind", EXACT)
def test_state_anywhere_resumes_exactly_and_quietly(kind, tmp_path):
    assert_resumes(lambda: job(data=EXACT[kind]()), tmp_path, stops=(3, 6, 8, 11))


class Unsavable(Ramp):
    def state_dict(self):
        return {"calls": deque([self.calls])}

    def load_state_dict(self, state):
        (self.calls,) = state["calls"]


class Forgetful(SavedRamp):
    def load_state_dict(self, state):
        pass


class Restarting(Deferred):
    def load_state_dict(self, state):
        pass


class Arrays:
    def __iter__(self):
        fresh = np.random.default_rng()
        return ({"x": {"rows": fresh.random((4, 2))}} for _ in range(6))


def unseeded_split():
    return DataLoader(Subset(Shifted(), np.random.default_rng().permutation(24)), 4)


TWO_BATCHES = "the same samples gave two different batches"
WARNED = {
    "counter": (lambda: loader(Ramp()), TWO_BATCHES),
    "counter in collate": (lambda: collating(Ramp()), TWO_BATCHES),
    "iterator": (lambda: loader(functools.partial(next, itertools.count())), TWO_BATCHES),
    "unsavable": (lambda: loader(Unsavable()), TWO_BATCHES),
    "forgetful": (lambda: loader(Forgetful()), r"shift\.load_state_dict did not bring back"),
    "restarting": (Restarting, r"data\.load_state_dict did not bring back"),
    "counter in workers": (
        lambda: loader(Ramp(), num_workers=1),
        "two different batches.* num_workers=0",
    ),
    "part in workers": (lambda: DataLoader(RampedData(), 4, **KEPT), r"data\.dataset changes in"),
    "arrays": (Arrays, "reading the data again"),
    "unseeded split": (unseeded_split, r"data\.dataset\.indices"),
}


def fit(data, folder, *extra, **options):
    trainer, saver = Engine(len, state={"model": nn.Linear(1, 1)}), Checkpoints(folder)
    return trainer.attach(saver, *extra).fit(data, epochs=2, resume=saver.latest(), **options)


@pytest.mark.parametrize("kind", WARNED)
def test_state_that_cannot_be_restored_is_named_once(kind, tmp_path):
    make, words = WARNED[kind]
    fit(make(), tmp_path, StopAt(8))
    with pytest.warns(ResumeWarning, match=words) as caught:
        fit(make(), tmp_path)
    assert sum(each.category is ResumeWarning for each in caught) == 1


def test_workers_that_start_afresh_each_epoch_resume_exactly_between_epochs(tmp_path):
    assert_resumes(lambda: job(data=loader(random.Random(1).random, num_workers=1)), tmp_path, [6])


def test_set_epoch_reaches_wrapped_datasets_and_persistent_workers():
    seen = []
    data = DataLoader(Subset(ByEpoch(), [0]), **KEPT)
    Engine(lambda batch: seen.append((batch[0] - SOURCE.x[0]).mean().item())).fit(data, epochs=3)
    assert seen == pytest.approx([0, 1, 2], abs=1e-5)


class Weighted:
    def __init__(self):
        self.weights = torch.ones(24)

    def __len__(self):
        return 24

    def __iter__(self):
        return iter(self.weights.multinomial(24, True).tolist())


class SavedWeights(Weighted):
    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def test_what_a_handler_does_to_a_sampler_in_mid_epoch_is_saved_or_named(tmp_path):
    def build(sampler):
        run = job(data=DataLoader(Shifted(), 4, sampler=sampler))
        run.trainer.attach(At(2, lambda: sampler.weights[5].add_(99)))
        return run

    assert_resumes(lambda: build(SavedWeights()), tmp_path / "saved")
    with pytest.raises(ResumeWarning, match=r"data\.sampler\.weights"):
        assert_resumes(lambda: build(Weighted()), tmp_path / "plain")


def test_a_validation_loaders_state_is_saved(tmp_path):
    def scores(folder, stop=None):
        evals = {"val": Eval(loader(SavedRamp()), lambda batch: batch[0].mean())}
        torch.manual_seed(0)
        return fit([[1]] * 3, tmp_path / folder, StopAt(stop), evals=evals).metrics

    scores("broken", 4)
    assert scores("broken") == scores("whole")


def test_a_dry_run_puts_back_state_that_lies_deep():
    ends = []
    for rehearse in (True, False):
        run = job(data=EXACT["module"]())
        if rehearse:
            run.trainer.fit(run.data, epochs=1, dry_run=True)
        run.trainer.fit(run.data, epochs=1)
        ends.append(state_of(run))
    assert_same(*ends)


def test_data_may_refer_to_the_model(tmp_path):
    def build():
        run = job()
        model = run.model
        run.data = loader(lambda: model[0].bias[0].item())
        return run

    assert_resumes(build, tmp_path)


def test_the_search_does_not_go_through_the_samples():
    data = Shifted()
    data.rows, data.names = [{"id": 1}] * 10**6, dict.fromkeys(range(10**6), "name")
    assert len(search(DataLoader(data))) < 200


def test_a_checksum_reads_little_of_a_huge_value_and_sees_nested_ones():
    huge = torch.ones(1).expand(10**6, 10**6)
    assert checksum(huge) != checksum(huge[:1, :1].mul(2).expand_as(huge))
    assert len({checksum({"a": [(np.ones(3) * n, text)]}) for n in (1, 2) for text in "xy"}) == 4
