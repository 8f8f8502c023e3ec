"""What is known, without loading anything, of the number of batches and of their sizes."""

from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from engine.data.draws import Draws
from engine.data.rank_split import RankDraws, RankIterable, RankSampler
from engine.data.samplers import is_indexed, order_of


def has_true_length(data: Any) -> bool:
    """Whether `len` is sure to be right: no code of the user's decides how many batches come."""
    if is_indexed(data):
        return type(data).__len__ is DataLoader.__len__ and has_true_length(order_of(data))
    if isinstance(data, RankSampler):
        return has_true_length(data.inner)
    if type(data) in (list, tuple, range, torch.Tensor, np.ndarray, Draws, RankDraws):
        return True
    if not type(data).__module__.startswith("torch.utils.data.") or isinstance(data, DataLoader):
        return False
    if isinstance(data, BatchSampler):
        return has_true_length(data.sampler)
    return isinstance(data, torch.utils.data.Sampler)


def batch_sizes(data: Any, skip: int = 0) -> Iterator[int] | None:
    """The samples in each batch of a `DataLoader` with its own `__iter__`, if that is known."""
    if isinstance(data, RankIterable):
        whole = batch_sizes(data.dataset)
        return whole and islice(whole, data.rank + skip * data.world, None, data.world)
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return None
    size, sampler = data.batch_size, data.sampler
    is_torchs = type(sampler).__module__.startswith(("torch.", "torchdata."))
    if not (size and is_torchs and isinstance(sampler, Sized)):
        return None
    total = len(sampler)
    return (min(size, total - start) for start in range(skip * size, total, size))
