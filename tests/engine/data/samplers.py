"""Samplers of the kinds that users write. Each gives batches of four of twenty samples."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler


class Balanced:
    """Draws each batch as it goes."""

    def __iter__(self):
        for _ in range(5):
            yield random.sample(range(15), 2) + random.sample(range(15, 20), 2)


class Urn:
    """Draws as it goes, and puts nothing back."""

    def __len__(self):
        return 5

    def __iter__(self):
        left = list(range(20))
        while left:
            yield [left.pop(int(torch.randint(len(left), ()))) for _ in range(4)]


class OwnDraws:
    def __init__(self):
        self.source = np.random.default_rng(4)

    def __iter__(self):
        return (self.source.integers(20, size=4).tolist() for _ in range(5))


class Resumable:
    """Keeps its own place, as the samplers of speech toolkits do."""

    epoch = done = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(20), 20)
        while self.done < 20:
            self.done += 4
            yield order[self.done - 4 : self.done]
        self.done = 0

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        vars(self).update(state)


def of_torchdata():
    module = pytest.importorskip("torchdata.stateful_dataloader.sampler")
    return BatchSampler(module.StatefulDistributedSampler(range(20), 1, 0), 4, False)


SAMPLERS = {
    "balanced": Balanced,
    "urn": Urn,
    "own draws": OwnDraws,
    "resumable": Resumable,
    "torchdata": of_torchdata,
}
