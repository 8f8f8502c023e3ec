"""Gives each rank its own share of a loader's batches."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DistributedSampler, Subset

from engine.data.draws import Draws
from engine.data.repeat import Repeat
from engine.data.samplers import copy_loader, is_indexed, order_of, set_epoch
from engine.data.search import search
from engine.protocols import is_stateful
from engine.ranks.collectives import Collectives, join
from engine.runtime import rng
from engine.runtime.checksums import checksum

Data = TypeVar("Data", bound=Iterable[Any])

AHEAD = 512
"""How many batches' indices, of all ranks together, are drawn at a time."""


class _OwnStreams:
    """The random streams as a sampler left them. Training draws nothing from these."""

    def __init__(self, sampler: object, seed: int) -> None:
        found = rng.generators_in(sampler)
        self._seeded = [each for each in found if isinstance(each, torch.Generator)]
        self._others = [each for each in found if not isinstance(each, torch.Generator)]
        with rng.forked(generators=self._seeded):
            rng.seed_host(seed)
            for generator in self._seeded:
                generator.manual_seed(seed)
            self._keep()

    def _keep(self) -> None:
        self._global = rng.capture()
        self._seeded_states = [rng.state_of(each) for each in self._seeded]
        self._other_states = [rng.state_of(each) for each in self._others]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        outside, before = [rng.state_of(each) for each in self._others], self._other_states
        with rng.forked(generators=self._seeded):
            rng.restore(self._global)
            rng.set_states([*self._seeded, *self._others], [*self._seeded_states, *before])
            yield
            self._keep()
        # The others carry the sampler into its next epoch. One that it left alone is the dataset's.
        for generator, live, old, new in zip(
            self._others, outside, before, self._other_states, strict=True
        ):
            if new == old:
                rng.set_states([generator], [live])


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
        streams = _OwnStreams(self.inner, rng.mix(self.seed, self.epoch))
        with streams.in_use():
            count = self._at_a_time()
            turns = islice(self.inner, self.rank, None, self.world)
            batches = list(islice(turns, count))
        while batches:
            yield from batches
            with streams.in_use():
                batches = list(islice(turns, count))

    def _at_a_time(self) -> int:
        """A finite sampler with a `state_dict` is read whole, as checkpoints hold it that way."""
        sampler = getattr(self.inner, "sampler", self.inner)
        if isinstance(sampler, Sized) and (is_stateful(sampler) or is_stateful(self.inner)):
            return min(len(self) + 1, 2**20)
        return -(-AHEAD // self.world)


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
        loader: A `DataLoader`, a list, `Draws`, `Repeat`, or any iterable that gives every rank
            the same order.

    Example:
        >>> trainer.fit(split(train_loader), epochs=1)
    """
    if not join():
        return loader
    data: Any = loader
    group = Collectives()
    if isinstance(data, Repeat):
        return Repeat(split(data.loader))  # type: ignore[return-value]
    _check_is_whole(data, group)
    if is_indexed(data):
        data = copy_loader(data, RankSampler(order_of(data), group))
    elif isinstance(data, Draws):
        data = RankDraws(data, group)
    elif isinstance(data, Sequence):
        data = data[group.rank :: group.world]
    else:
        data = RankIterable(data, group)
    return data  # type: ignore[no-any-return]


def _check_is_whole(data: Any, group: Collectives) -> None:
    """Of data that is split twice, a part would never be trained on."""
    found = search(data, limit=1000)
    for each in (each for each in found if isinstance(each.value, Iterable)):
        own = getattr(each.value, "__dict__", {})
        counts = [own.get(name) for name in ("num_replicas", "num_processes", "world_size")]
        in_shares = any(type(count) is int and count > 1 for count in counts)
        ours = isinstance(each.value, RankSampler | RankIterable | RankDraws | DistributedSampler)
        if ours or (in_shares and "sampler" in each.path) or own.get("_distributed"):
            raise ValueError(
                f"This loader is split already, by the {type(each.value).__name__} at {each.path}. "
                "Drop that, or split()."
            )
    dataset = getattr(data, "dataset", data)
    subsets = [each.value.indices for each in found if isinstance(each.value, Subset)][:4]
    indices = [repr(each) if isinstance(each, range) else each for each in subsets]
    size = len(dataset) if is_indexed(data) and isinstance(dataset, Sized) else None
    outline = size, checksum(indices), checksum(dataset, 64) if type(dataset) is list else 0
    if len(set(group.gather(outline))) > 1:
        warnings.warn(
            "split() got other data on each rank, so each rank leaves out samples that no other "
            "has. If the data is split already, drop split(). If not, seed it alike on all ranks.",
            stacklevel=3,
        )
