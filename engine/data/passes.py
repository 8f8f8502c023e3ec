"""Passes over some data: each batch on the device, with its size. For the training thread.

Only workers load a batch before the step that needs it, so loading and the step draw from the
random streams in the same order as in a plain loop. A length only says where to look for the end.
"""

from typing import Any

from engine.data import samplers
from engine.data.ahead import is_accelerator
from engine.data.draws import Draws
from engine.data.lengths import has_true_length
from engine.data.prefetch import Passes, PrefetchSource, can_prefetch
from engine.data.sampler_source import SamplerSource
from engine.data.sources import DrawsSource, IterableSource, ListSource, StatefulSource
from engine.protocols import is_stateful
from engine.runtime import platform
from engine.runtime.batches import size_of
from engine.runtime.collectives import Collectives
from engine.runtime.device import Device

END: Any = object()


class Batches:
    """Passes over some data, with the same number of batches on every rank."""

    def __init__(self, data: Any, device: Device, ranks: Collectives, limit: int | None) -> None:
        self._source = _source_for(data, device, ranks.rank)
        self._prefetched: Passes | None = None
        self._device, self._ranks = device, ranks
        self._limit = limit
        """In a dry run, the number of batches after which a pass is cut short."""
        self.can_fail = type(data) not in (list, tuple) or ranks.is_distributed
        """False where a fetch runs no code that could raise."""
        self._true_length = all(ranks.gather(has_true_length(data)))
        self._measure()
        self.taken = 0
        self.size = 1
        """The number of samples in the last batch."""
        self.is_padding = False
        """Whether the last batch was borrowed from another rank, and so counts for nothing."""

    def _prefetch(self, passes: Passes) -> None:
        if can_prefetch(data := self._source.data):
            self._source = PrefetchSource(data, self._device, self._ranks.rank, passes)
            self._prefetched = passes

    @property
    def prefetches(self) -> bool:
        return self._prefetched is not None

    def restart(self) -> None:
        """Let go of the pass in hand and of any workers, so that a saved place can be loaded."""
        self._source.close()
        self._source = _source_for(self._source.data, self._device, self._ranks.rank)
        self.taken, self.is_padding = 0, False
        if self._prefetched:
            self._prefetch(self._prefetched)

    def _measure(self) -> None:
        lengths = self._ranks.gather(_length(self._source.data))
        known = [] if None in lengths else [length or 0 for length in lengths]
        self.length = max(known, default=None)
        """The number of batches that the data claims, on the rank that has most, or None."""
        self._even = min(known) if known and self._true_length else 0
        """The number of batches that every rank is sure to have."""

    def _measure_again(self) -> None:
        # A user's own `__len__` may be slow, or may shuffle, so it is called only once.
        if self._true_length:
            self._measure()

    def next(self) -> Any:
        """The next batch, on the device, or END."""
        if self.taken == self._limit:
            return END
        if platform.dead_workers and self.can_fail:
            raise platform.dead_workers.pop()
        batch, self.is_padding = self._fetch(), False
        if self._ranks.is_distributed and self.taken >= self._even:
            batch, self.is_padding = self._even_out(batch)
        if batch is END:
            return END
        self.taken += 1
        staged = self._source.staged
        batch = staged() if staged and not self.is_padding else self._device.upload(batch)
        self.size = size_of(batch, None if self.is_padding else self._source.samples)
        return batch

    def _fetch(self) -> Any:
        try:
            return self._source.next()
        except StopIteration:
            return END

    def _even_out(self, batch: Any) -> tuple[Any, bool]:
        """Lend a batch to the ranks that have none left: they must still join each collective."""
        some, short = self._ranks.any_rank(batch is not END, batch is END)
        if some and short:
            lender = self._ranks.gather(batch is not END).index(True)
            lent = self._ranks.gather(batch if self._ranks.rank == lender else None)[lender]
            if batch is END:
                return lent, True
        return batch, False

    def close(self) -> None:
        self._source.close()


def _source_for(data: Any, device: Device, rank: int) -> IterableSource:
    if type(data) in (list, tuple) and is_accelerator(device):
        return ListSource(data, device)
    if is_stateful(data):
        return StatefulSource(data)
    if isinstance(data, Draws):
        return DrawsSource(data)
    return SamplerSource(data, device, rank) if samplers.is_indexed(data) else IterableSource(data)


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None
