"""Passes over some data, batch by batch, on the device and even over the ranks.

Only workers load a batch before the step that needs it, so loading and the step draw from the
random streams in the same order as in a plain loop. A length only says where to look for the end.
"""

from collections.abc import Collection, Iterable
from typing import Any, cast

import torch

from trainbus._checkpoint import schema
from trainbus.engine.data import loader_workers, samplers
from trainbus.engine.data.ahead import is_accelerator
from trainbus.engine.data.draws import Draws
from trainbus.engine.data.loader_state import LoaderState
from trainbus.engine.data.prefetch import Passes, PrefetchSource, can_prefetch
from trainbus.engine.data.rank_split import RankDraws, turns_of
from trainbus.engine.data.sources import (
    DrawsSource,
    IterableSource,
    ListSource,
    SamplerSource,
    StatefulSource,
    TorchSeededSource,
    has_true_length,
    keeps_its_place,
)
from trainbus.engine.data.turns import HANDLERS, LISTS, STEP, RankList, Turns
from trainbus.engine.protocols import is_stateful
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.runtime.batches import size_of
from trainbus.engine.runtime.device import Device

END: Any = object()


class Batches:
    """Passes over some data, with the same number of batches on every rank."""

    def __init__(self, data: Any, device: Device, ranks: Collectives, limit: int | None) -> None:
        self._source = _source_for(data, device, ranks.rank)
        self._prefetched: Passes | None = None
        self._seeded_by_torch = False
        turns = self._turns = turns_of(data)
        self.global_turns = turns if turns and turns.window else None
        """With `global_batches`. Then `taken` and the lengths count the batches of all ranks."""
        self.width = 1
        """By how much the last `next` has raised `taken`."""
        self.lends = True
        """With False, a rank that has no batch in a turn of `global_turns` gets None."""
        self._device, self._ranks = device, ranks
        self._limit = limit
        """In a dry run, the number of batches after which a pass is cut short."""
        self.can_fail = type(data) not in LISTS or ranks.is_distributed
        """False where a fetch runs no code that could raise."""
        self._true_length = all(ranks.gather(has_true_length(data)))
        self._measure()
        self._fields = _fields_of(data)
        self.taken = 0
        self.size = 1
        """The number of samples in the last batch."""
        self.is_padding = False
        """Whether the last batch was borrowed from another rank, and so counts for nothing."""

    def _prefetch(self, passes: Passes) -> None:
        if can_prefetch(data := self._source.data):
            self._source = PrefetchSource(data, self._device, self._ranks.rank, passes)
            self._prefetched = passes

    def leave_the_seeds_to_torch(self) -> None:
        """Call it before any pass."""
        data = self._source.data
        if type(self._source) is SamplerSource and data.num_workers:
            self._source = TorchSeededSource(data, self._device, self._ranks.rank)
            self._seeded_by_torch = True

    @property
    def prefetches(self) -> bool:
        return self._prefetched is not None

    @property
    def knows_size(self) -> bool:
        """Whether the loader has counted the last batch's samples."""
        return not self.is_padding and self._source.samples is not None

    @property
    def indexed_loader(self) -> Any:
        """The `DataLoader`, if the dataset indices of its batches are known, or else None."""
        data = self._source.data
        is_known = isinstance(self._source, SamplerSource) and getattr(data, "in_order", True)
        return data if is_known else None

    def indices(self) -> object:
        """With an `indexed_loader`, what its sampler gave for the last batch."""
        return () if self.is_padding else self._source.last

    def indices_due(self) -> object:
        """The same for the batch that is being loaded, or None."""
        return cast(SamplerSource, self._source).indices_due()

    def restart(self) -> None:
        """Let go of the pass in hand and of any workers, so that a saved place can be loaded."""
        self._source.close()
        self._source = _source_for(self._source.data, self._device, self._ranks.rank)
        self.taken, self.is_padding = 0, False
        if self._prefetched:
            self._prefetch(self._prefetched)
        elif self._seeded_by_torch:
            self.leave_the_seeds_to_torch()

    def _follow_edits(self) -> None:
        """Before a pass. A source works on a copy of a `DataLoader`, which a handler may edit."""
        before, self._fields = self._fields, _fields_of(self._source.data)
        if any(before.get(name) is not value for name, value in self._fields.items()):
            state = self._source.state_dict()
            Batches.restart(self)
            self._source.load_state_dict(state)

    @property
    def index(self) -> int:
        """The place of this rank's latest batch in the pass."""
        rank = min(self.global_turns.rank, self.width - 1) if self.global_turns else 0
        return max(self.taken - self.width + rank, 0)

    def _measure(self) -> None:
        self._measured_with = samplers.batch_size_of(self._source.data)
        lengths = self._ranks.gather(_length(self._source.data))
        known = [] if None in lengths else [length or 0 for length in lengths]
        self.length = sum(known) if known and self.global_turns else max(known, default=None)
        """The number of batches that the data claims, on the rank that has most, or None."""
        self.ends_at = self.length
        """The value of `taken` at which the epoch claims to end."""
        self._even = min(known) if known and self._true_length else 0
        """The number of batches that every rank is sure to have."""

    def _measure_again(self) -> None:
        # A user's own `__len__` may be slow, or may shuffle, so it is called only for a reason.
        if self._true_length or self._measured_with != samplers.batch_size_of(self._source.data):
            self._measure()

    def next(self) -> Any:
        """The next batch, on the device, or END."""
        if self.taken == self._limit:
            return END
        if loader_workers.dead_workers and self.can_fail:
            raise loader_workers.dead_workers.pop()
        if self.global_turns:
            return self._next_turn(self.global_turns)
        batch, self.is_padding = self._fetch(), False
        if self._ranks.is_distributed and self.taken >= self._even:
            batch, self.is_padding = self._even_out(batch)
        if batch is END:
            return END
        self.taken += 1
        return self._on_the_device(batch)

    def _next_turn(self, turns: Turns) -> Any:
        """One batch on each of the first `width` ranks. The streams are left seeded for it."""
        ranks, width = self._ranks, turns.width(self.taken)
        if self._limit:
            width = min(width, self._limit - self.taken)
        batch = self._fetch_in_turn() if turns.rank < width else END
        if self._true_length and self.length is not None:
            width = min(width, self.length - self.taken)
        else:
            width = ranks.count(batch is not END)
        if width < 1:
            return END
        self.is_padding = batch is END
        if width < turns.world:
            lent = ranks.gather(None if turns.rank else batch)[0] if self.lends else None
            batch = lent if self.is_padding else batch
        turns.seed_streams(self.taken + turns.rank, STEP)
        self.taken, self.width = self.taken + width, width
        return self._on_the_device(batch)

    def seed_alike(self, purpose: int = HANDLERS) -> None:
        """With `global_batches`, give all ranks the same streams, whatever each has drawn."""
        if self.global_turns:
            self.global_turns.seed_streams(self.taken, purpose)

    def _begin_turns(self, number: int, start: int = 0) -> None:
        """Before a pass opens. `start` batches are done, by these ranks or by others."""
        if turns := self._turns:
            before, turns.pass_number = turns.start, number
            self._move_turns(turns, start % (turns.window or turns.world))
            if turns.start != before:
                self._measure()

    def _move_turns(self, turns: Turns, start: int) -> None:
        data, moved = self._source.data, start != turns.start
        turns.start = start
        if isinstance(data, RankList | RankDraws) and (moved or turns.window):
            data.refill()

    def _on_the_device(self, batch: Any) -> Any:
        source = self._source
        if source.staged and not self.is_padding:
            batch = source.staged()
        elif self._device.moves:
            batch = self._device.upload(batch)
        self.size = size_of(batch, None if self.is_padding else source.samples)
        return batch

    def _fetch(self) -> Any:
        try:
            return self._source.next()
        except StopIteration:
            return END

    def _fetch_in_turn(self) -> Any:
        return self._fetch()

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
    if type(data) in LISTS and is_accelerator(device):
        return ListSource(data, device)
    if keeps_its_place(data):
        return StatefulSource(data)
    if isinstance(data, Draws):
        return DrawsSource(data)
    return SamplerSource(data, device, rank) if samplers.is_indexed(data) else IterableSource(data)


def _fields_of(data: Any) -> dict[str, object]:
    if not samplers.is_plain_loader(data) or is_stateful(data):
        return {}
    return {name: value for name, value in vars(data).items() if not name.startswith("_")}


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except Exception:  # Libraries have their own ways to say that it is not known.
        return None


class EvalFeed(Batches):
    """A validation split. Unless it is isolated, each pass goes on from the one before."""

    def __init__(
        self,
        data: Any,
        device: Device,
        ranks: Collectives,
        limit: int | None,
        state: Collection[object],
        isolate: bool,
    ) -> None:
        super().__init__(data, device, ranks, limit)
        self.loader_state, self._isolate = LoaderState(data, state), isolate
        self._passes = 0

    def prefetch(self) -> None:
        self._prefetch(Passes(are_epochs=False, repeat=self._isolate))

    def prepare(self) -> None:
        """Have the first batches loaded before the first pass opens."""
        if isinstance(self._source, PrefetchSource):
            self._source.prepare(1 if self._isolate else self._passes + 1)

    def open(self) -> None:
        self._passes = 1 if self._isolate else self._passes + 1
        if self.global_turns and not self.prefetches:  # Workers that load early need theirs early.
            self.global_turns.seed = self._ranks.gather(int(torch.randint(2**62, ())))[0]
        self._begin_turns(self._passes)
        self.seed_alike()
        self._follow_edits()
        self._measure_again()
        self._source.open(self._passes)
        self.taken = 0

    def state_dict(self) -> schema.EvalFeedState:
        state = cast(schema.EvalFeedState, self.loader_state.capture())
        if not self._isolate:
            state["passes"] = self._passes
        if self._saves_source():
            state["source"] = self._source.state_dict()
        return state

    def _saves_source(self) -> bool:
        return self.prefetches or (not self._isolate and self._source.kind == schema.SAMPLER_SOURCE)

    def load_state_dict(self, state: schema.EvalFeedState) -> list[str]:
        """Returns what could not be restored, if that bears on training."""
        problems = self.loader_state.mend(state)
        if "source" in state and self._saves_source():
            self._source.load_state_dict(state["source"])
        if self._isolate:
            return []
        self._passes = state.get("passes", 0)
        return problems


def require_iterable(name: str, data: Any) -> None:
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise TypeError(
            f"{name} must be an iterable of batches; got {type(data).__name__}. "
            "Put a dataset into a DataLoader."
        )
