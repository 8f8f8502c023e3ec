"""Gives each rank its own share of a loader's batches."""

import contextlib
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DistributedSampler, Subset

from trainbus.engine.data.draws import Draws
from trainbus.engine.data.repeat import Repeat
from trainbus.engine.data.samplers import copy_loader, is_indexed, order_of, set_epoch
from trainbus.engine.data.search import search
from trainbus.engine.data.turns import RankList, Turns
from trainbus.engine.protocols import is_stateful
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.ranks.groups import join
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.checksums import checksum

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

    def __init__(self, inner: Any, turns: Turns, epoch: int = 0) -> None:
        self.inner, self.turns, self.epoch = inner, turns, epoch

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        set_epoch(self.inner, epoch + 1)

    def __len__(self) -> int:
        return self.turns.count(len(self.inner))

    def __iter__(self) -> Iterator[Any]:
        streams = _OwnStreams(self.inner, rng.mix(self.turns.seed, self.epoch))
        with streams.in_use():
            count = self._at_a_time()
            turns = self.turns.pick(self.inner)
            batches = list(islice(turns, count))
        while batches:
            yield from batches
            with streams.in_use():
                batches = list(islice(turns, count))

    def _at_a_time(self) -> int:
        """A finite sampler with a `state_dict` is read whole, so all ranks save the same state."""
        sampler = getattr(self.inner, "sampler", self.inner)
        if isinstance(sampler, Sized) and (is_stateful(sampler) or is_stateful(self.inner)):
            return min(len(self) + 1, 2**20)
        return -(-AHEAD // self.turns.world)


class RankIterable:
    """One rank's turn of the batches of an iterable, which every rank reads whole."""

    def __init__(self, data: Iterable[Any], turns: Turns) -> None:
        self.dataset, self.turns = data, turns

    def __iter__(self) -> Iterator[Any]:
        seeded = self.turns.window is not None
        return self.turns.pick(self._seeding(iter(self.dataset)) if seeded else self.dataset)

    def _seeding(self, batches: Iterator[Any]) -> Iterator[Any]:
        for number in itertools.count():
            self.turns.seed_streams(number)
            try:
                batch = next(batches)
            except StopIteration:
                return
            yield batch

    def __len__(self) -> int:
        if not isinstance(self.dataset, Sized):
            raise TypeError("This data has no length")
        return self.turns.count(len(self.dataset))


class RankDraws(Draws[Any]):
    """One rank's share of the count. Each rank draws from its own streams."""

    def __init__(self, whole: Draws[Any], turns: Turns) -> None:
        super().__init__(whole.fn)
        self.whole, self.turns = whole, turns
        self.refill()

    def refill(self) -> None:
        if self.whole.count is not None:
            self.count = self.turns.count(self.whole.count)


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
    if isinstance(data, Sequence) and not isinstance(data, list | tuple | range):
        return data[group.rank :: group.world]  # type: ignore[return-value]  # It may load lazily.
    seed = group.gather(torch.initial_seed())[0]
    return _share_of(data, Turns(group.rank, group.world, seed))  # type: ignore[no-any-return]


def _share_of(data: Any, turns: Turns) -> Any:
    if is_indexed(data):
        return copy_loader(data, RankSampler(order_of(data), turns))
    if isinstance(data, Draws):
        return RankDraws(data, turns)
    is_list = isinstance(data, list | tuple | range)
    return RankList(data, turns) if is_list else RankIterable(data, turns)


def turns_of(data: Any) -> Turns | None:
    """None unless `split` or `for_any_ranks` made the data."""
    share = order_of(data) if is_indexed(data) else data
    is_ours = isinstance(share, RankSampler | RankIterable | RankDraws | RankList)
    return share.turns if is_ours else None


def for_any_ranks(
    data: Any, window: int, group: Collectives, device: torch.device, seed: int = 0
) -> Iterable[Any]:
    """This rank's share under `global_batches`, in one process too. The data may be split."""
    if turns_of(data) is None and group.is_distributed:
        if not (is_indexed(data) or isinstance(data, list | tuple | range | Draws)):
            raise ValueError(
                f"With global_batches, every rank must read the same stream, and this "
                f"{type(data).__name__} may have a place of its own on each. Give all ranks the "
                "whole of it, as split(data)."
            )
        _check_is_whole(data, group)
    elif isinstance(data, RankIterable):
        data = data.dataset
    elif isinstance(data, RankDraws | RankList):
        data = data.whole
    elif turns_of(data):
        data = copy_loader(data, order_of(data).inner)
    share: Iterable[Any] = _share_of(
        data, Turns(group.rank, group.world, seed, window, device=device)
    )
    return share


def _check_is_whole(data: Any, group: Collectives) -> None:
    """Of data that is split twice, a part would never be trained on."""
    found = search(data, limit=1000)
    for each in (each for each in found if isinstance(each.value, Iterable)):
        own = getattr(each.value, "__dict__", {})
        counts = [own.get(name) for name in ("num_replicas", "num_processes", "world_size")]
        in_shares = any(type(count) is int and count > 1 for count in counts)
        ours = isinstance(own.get("turns"), Turns) or isinstance(each.value, DistributedSampler)
        if ours or (in_shares and "sampler" in each.path) or own.get("_distributed"):
            raise ValueError(
                f"This loader is split already, by the {type(each.value).__name__} at {each.path}. "
                "Drop that, or split() and global_batches, which share out the whole loader."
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
