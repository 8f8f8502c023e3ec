"""Gives each rank its own share of a loader's batches."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DistributedSampler

from engine.data.draws import Draws
from engine.data.samplers import copy_loader, is_indexed, order_of, set_epoch
from engine.runtime import rng
from engine.runtime.collectives import Collectives, join

Data = TypeVar("Data", bound=Iterable[Any])


class RankSampler:
    """One rank's turn of a sampler's batches, in an order that all ranks draw alike."""

    def __init__(self, inner: Any, group: Collectives) -> None:
        self.inner, self.rank, self.world = inner, group.rank, group.world
        self.seed = group.gather(torch.initial_seed())[0]
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        set_epoch(self.inner, epoch + 1)

    def __len__(self) -> int:
        return len(range(self.rank, len(self.inner), self.world))

    def __iter__(self) -> Iterator[Any]:
        seed = rng.mix(self.seed, self.epoch)
        own = [g for g in rng.generators_in(self.inner) if isinstance(g, torch.Generator)]
        with rng.forked(generators=own):
            rng.seed_host(seed)
            for generator in own:
                generator.manual_seed(seed)
            batches = list(islice(self.inner, self.rank, None, self.world))
        yield from batches


class RankIterable:
    """One rank's turn of the batches of an iterable, which every rank reads whole."""

    def __init__(self, data: Iterable[Any], group: Collectives) -> None:
        self.dataset, self.rank, self.world = data, group.rank, group.world

    def __iter__(self) -> Iterator[Any]:
        return islice(self.dataset, self.rank, None, self.world)

    def __len__(self) -> int:
        if not isinstance(self.dataset, Sized):
            raise TypeError("This data has no length")
        return len(range(self.rank, len(self.dataset), self.world))


class RankDraws(Draws[Any]):
    """One rank's share of the count. Each rank draws from its own streams."""

    def __init__(self, whole: Draws[Any], group: Collectives) -> None:
        super().__init__(whole.fn)
        if whole.count is not None:
            self.count = len(range(group.rank, whole.count, group.world))


def split(loader: Data) -> Data:
    """Under torchrun, this rank's share of a loader's batches. Otherwise the loader itself.

    The ranks take batches in turn, so one step covers `world_size` batches. No sample is repeated.

    Args:
        loader: A `DataLoader`, a list, `Draws`, or any iterable that gives every rank the same
            order.

    Example:
        >>> trainer.fit(split(train_loader), epochs=1)
    """
    if not join():
        return loader
    data: Any = loader
    group = Collectives()
    if isinstance(getattr(data, "sampler", None), DistributedSampler) or (
        isinstance(data, RankIterable | RankDraws)
        or isinstance(getattr(data, "batch_sampler", None), RankSampler)
    ):
        raise ValueError("This loader is split already. Drop its DistributedSampler, or split().")
    if is_indexed(data):
        data = copy_loader(data, RankSampler(order_of(data), group))
    elif isinstance(data, Draws):
        data = RankDraws(data, group)
    elif isinstance(data, Sequence):
        data = data[group.rank :: group.world]
    else:
        data = RankIterable(data, group)
    return data  # type: ignore[no-any-return]
