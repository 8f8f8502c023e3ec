"""Private copies of a user's `DataLoader` that can skip batches without loading them."""

import copy
import inspect
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from trainbus._common import torch_private
from trainbus.engine.data.search import attributes, entries, has
from trainbus.engine.data.turns import Turns
from trainbus.engine.runtime import rng


def is_plain_loader(data: object) -> bool:
    return isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__


def is_indexed(data: Any) -> bool:
    """Whether this is an ordinary loader, whose batches follow from a sampler's indices."""
    return is_plain_loader(data) and not isinstance(data.dataset, IterableDataset)


def is_one_shot(data: object) -> bool:
    """Whether it can be read only once. An iterator whose `__iter__` does more may rewind there."""
    start = getattr(type(data), "__iter__", None)
    rewinds = isinstance(start, types.FunctionType) and bool(start.__code__.co_names)
    return isinstance(data, Iterator) and not rewinds


def order_of(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def copy_loader(loader: Any, order: Any = None, **fields: Any) -> Any:
    """A shallow copy with other fields, which keeps a subclass and all its other settings."""
    clone = copy.copy(loader)
    if order is not None:
        fields["sampler" if loader.batch_sampler is None else "batch_sampler"] = order
    fields |= dict.fromkeys(torch_private.kept_iterators(loader))  # It gets its own workers.
    vars(clone).update(fields)  # DataLoader refuses plain assignment.
    return clone


def parts_of(data: Any) -> list[Any]:
    """A loader, its dataset and its samplers."""
    parts = [data, *(getattr(data, name, None) for name in ("dataset", "sampler", "batch_sampler"))]
    parts += [getattr(parts[-1], name, None) for name in ("sampler", "inner")]
    return list({id(part): part for part in parts if part is not None}.values())


def set_epoch(data: Any, epoch: int) -> None:
    """Tell whatever reshuffles by epoch, as `DistributedSampler` does. It counts from 0.

    A wrapper without `set_epoch`, like `Subset`, is looked through. One with it must pass it on.
    """
    holders = parts_of(data)
    seen, near = set(map(id, holders)), len(holders)
    for place, holder in enumerate(holders):
        if place < near or has(holder, "set_epoch"):
            tell = getattr(holder, "set_epoch", None)
            if callable(tell):
                if place < near or _takes_one_argument(tell):
                    tell(epoch - 1)
                continue
        for inner in (*attributes(holder).values(), *(item for _, item in entries(holder))):
            is_data = has(inner, "__getitem__") or has(inner, "__iter__")
            if is_data and id(inner) not in seen and not issubclass(type(inner), nn.Module):
                seen.add(id(inner))
                holders.append(inner)


def _takes_one_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(0)
    except (TypeError, ValueError):
        return False
    return True


class ResumableSampler:
    """Stands in for a loader's sampler: skips batches unloaded, and seeds workers for each one."""

    def __init__(self, inner: Any, seeds_batches: bool) -> None:
        self.inner, self.seeds_batches = inner, seeds_batches
        self.seed = 0
        self.turns: Turns | None = None
        """With `global_batches`, which numbers and seeds the batches over all ranks."""
        self.other_order: Callable[[], Iterable[Any]] | None = None
        """Takes the sampler's place in a pass that began on another number of ranks."""
        self.skipped: Any = None
        """The indices of the last batch skipped."""
        self.issued: deque[Any] = deque()
        """The indices of the batches handed to the loader, which runs ahead of the loop."""

    def __len__(self) -> int:
        return len(self.inner)

    def begin(self, skip: int, rereads: int = 0) -> None:
        """Get ready for an epoch, in which the first `skip` batches are done.

        The very first is handed out `rereads` times all the same.
        """
        self.issued.clear()
        self._skip, self.skipped, self._rereads = skip, None, rereads
        self._first: list[tuple[int, Any]] | None = None
        self._rest: Iterator[tuple[int, Any]] | None = None
        self._ahead: list[tuple[int, Any]] = []

    def indices(self) -> Iterable[Any]:
        return self.other_order() if self.other_order else self.inner

    def start(self) -> Iterator[tuple[int, Any]]:
        if self._rest is None:
            self._rest = enumerate(self.indices())
        return self._rest

    def draw_first(self) -> list[tuple[int, Any]]:
        """The first batch's number and indices, once for each time that it is to be read again."""
        if self._first is None:
            self._first = list(islice(self.start(), 1)) * self._rereads if self._rereads else []
            if self._first:
                self._skip, self.skipped = self._skip - 1, self._first[0][1]
        return self._first

    def advance(self) -> Iterator[tuple[int, Any]]:
        """Start the sampler, which draws its shuffle, and pass over the skipped batches."""
        rest = self.start()
        if self._skip:
            for _, self.skipped in islice(rest, self._skip):  # noqa: B020
                pass
            self._skip = 0
        return rest

    def has_next(self) -> bool:
        """Whether there is a batch that the loop has not taken. No sample is loaded for this."""
        return bool(self.issued) or self._draw()

    def _draw(self) -> bool:
        if not self._ahead:
            self._ahead += islice(self.advance(), 1)
            if not self._ahead:
                self._rest = iter(())  # Some iterators start again when asked again.
        return bool(self._ahead)

    def __iter__(self) -> Iterator[Any]:
        yield from map(self._issue, self.draw_first())
        while self._draw():
            yield self._issue(self._ahead.pop())

    def _issue(self, task: tuple[int, Any]) -> Any:
        number, indices = task
        self.issued.append(indices)
        if self.turns:
            number = self.turns.number(number)
            if not self.seeds_batches:  # The loader asks for the indices just before it loads them.
                self.turns.seed_streams(number)
        return Seeded(indices, self.seed, number) if self.seeds_batches else indices


class Seeded:
    """Indices that seed the worker which unpickles them, just before it loads their samples.

    A batch's augmentation then depends on its number alone: not on which worker loads it, nor on
    what that worker loaded before. The dataset needs no wrapper.
    """

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self.arguments


def _seed_worker(indices: Any, seed: int, number: int) -> Any:
    rng.seed_host(rng.mix(seed, number))
    return indices


def batch_size_of(data: object) -> int | None:
    """That of a loader's batch sampler, which a run may change."""
    size = getattr(getattr(data, "batch_sampler", None), "batch_size", None)
    return size if type(size) is int else None
