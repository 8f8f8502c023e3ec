"""Reads passes over some data, moves each batch to the device, and keeps the ranks in step.

Only workers load a batch before the step that needs it. So loading and the step draw random numbers
in the same order as in a plain loop. `len()` is a hint: an epoch ends when its iterator does.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, cast

import torch

from trainbus._checkpoint import schema
from trainbus._common.trees import map_tensors
from trainbus.engine.data import loaders, splitting, worker_signals
from trainbus.engine.data.cursor import END
from trainbus.engine.data.indexed import IndexedSource
from trainbus.engine.data.loader_state import LoaderState
from trainbus.engine.data.sources import StatefulSource, source_for
from trainbus.engine.data.stream import Loaded, Loading
from trainbus.engine.data.turns import HANDLERS, OPENING, STEP, Turns
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.batches import size_of
from trainbus.engine.runtime.checksums import checksum
from trainbus.engine.runtime.device import Device

BATCHES_COMPARED = 8
"""If this many first batches of a split agree on all ranks, each rank has the whole split."""


@dataclass
class Job:
    """What the feeds need to know of the run."""

    device: Device
    ranks: Collectives
    loading: Loading
    state: Collection[object]
    """The entries of the engine's `state`, which are saved separately from the loader."""
    window: int | None
    """How many batches the ranks share at a time, with `global_batches`."""
    limit: int | None = None
    """In a dry run, the number of batches after which a pass is cut short."""


class Batches:
    """Passes over some data, with the same number of batches on every rank."""

    def __init__(self, data: Any, job: Job, trains: bool) -> None:
        self._device, self._ranks, self._limit = job.device, job.ranks, job.limit
        ranks, is_split = job.ranks, isinstance(data, splitting.Split)
        if job.window and ranks.is_distributed and not is_split:
            splitting.check_can_be_split(data, ranks)
        self.data = splitting.whole_of(data)
        place = (ranks.rank, ranks.world) if is_split or job.window else (0, 1)
        self._turns = Turns(*place, job.window, job.device.where)
        self.is_split = self._turns.is_split
        self.global_turns = self._turns if job.window else None
        """Set with `global_batches`. `taken` and the lengths then count all ranks' batches."""
        self._source = source_for(self.data, self._turns, job.loading)
        is_part = loaders.keeps_its_place(self.data) and not self._keeps_its_place
        self.loader_state = LoaderState(self.data, job.state, trains, is_part)
        self._seed: int | None = None
        """The seed of the order and the augmentation. It is chosen when first needed."""
        self.width = 1
        """How many batches the last `next` added to `taken`."""
        self.lends = True
        """Whether a rank without a batch in a turn of `global_turns` borrows one, or gets None."""
        self.can_fail = type(self.data) not in loaders.LISTS or ranks.is_distributed
        """False where a fetch runs no code that could raise."""
        self._true_length = all(ranks.gather(loaders.has_true_length(self.data)))
        self._measure()
        self.taken = 0
        self.size = 1
        """The number of samples in the last batch."""
        self.knows_size = False
        """Whether `size` is the loader's own count, and not a guess from the shapes."""
        self.is_padding = False
        """Whether the last batch is a copy of another rank's, which must not be counted."""
        self.hash, self._hashes = 0, trains and job.loading.is_saved
        """The sum of the batches' checksums, since the caller last set it to 0."""

    @property
    def _keeps_its_place(self) -> bool:
        return isinstance(self._source, StatefulSource)

    @property
    def indexed_loader(self) -> Any:
        """The `DataLoader`, if the dataset indices of its batches are known, or else None."""
        is_known = isinstance(self._source, IndexedSource) and getattr(self.data, "in_order", True)
        return self.data if is_known else None

    def indices(self) -> object:
        """With an `indexed_loader`, what its sampler gave for the last batch."""
        return () if self.is_padding else self._source.last

    def indices_due(self) -> object:
        """What the sampler gave for the batch that is being loaded, or None."""
        return cast(IndexedSource, self._source).indices_due()

    @property
    def index(self) -> int:
        """The place of this rank's latest batch in the pass."""
        rank = min(self.global_turns.rank, self.width - 1) if self.global_turns else 0
        return max(self.taken - self.width + rank, 0)

    def _measure(self) -> None:
        self._measured_with = loaders.batch_size_of(self.data), self._turns.start
        self._whole_length = own = loaders.length_of(self.data)
        if own is not None and not self.global_turns:
            own = self._turns.count(own)
        lengths = self._ranks.gather(own)
        known = [] if None in lengths else [length or 0 for length in lengths]
        self.length = max(known, default=None)
        """The largest `len()` of the data on any rank, or None if a rank has none."""
        self.ends_at = self.length
        """The value of `taken` at which the epoch should end, by that length."""
        self._even = min(known) if known and self._true_length else 0
        """The number of batches that every rank is sure to have."""

    def _begin_pass(self, number: int, done: int = 0) -> None:
        """Prepare a pass of which `done` batches have been trained on, by any number of ranks."""
        turns = self._turns
        turns.pass_number, turns.start = number, done % (turns.window or turns.world)
        # A user's own `__len__` may be slow, or may shuffle, so call it only after a change.
        now = loaders.batch_size_of(self.data), turns.start
        if self._true_length or self._measured_with != now:
            self._measure()

    def next(self) -> Any:
        """The next batch, on the device, or END."""
        if self.taken == self._limit:
            return END
        if worker_signals.dead_workers and self.can_fail:
            raise worker_signals.dead_workers.pop()
        if self.global_turns:
            return self._next_turn(self.global_turns)
        loaded, self.is_padding = self._fetch(), False
        if self._ranks.is_distributed and self.taken >= self._even:
            loaded = self._even_out(loaded)
        if loaded is None:
            return END
        self.taken += 1
        return self._on_the_device(loaded)

    def _fetch(self) -> Loaded | None:
        return self._source.next()

    def _even_out(self, loaded: Loaded | None) -> Loaded | None:
        """Lend a batch to the ranks that have none left: they must still join each collective."""
        ranks = self._ranks
        if not all(ranks.any_rank(loaded is not None, loaded is None)):
            return loaded
        lender = ranks.gather(loaded is not None).index(True)
        lent = ranks.gather(loaded.batch if loaded and ranks.rank == lender else None)[lender]
        self.is_padding = loaded is None
        return loaded or Loaded(lent)

    def _next_turn(self, turns: Turns) -> Any:
        """Fetch a batch on each of the first `width` ranks, and seed the streams for its step."""
        ranks, width = self._ranks, turns.width(self.taken)
        if self._limit:
            width = min(width, self._limit - self.taken)
        loaded = self._fetch() if turns.rank < width else None
        if self._true_length and self.length is not None:
            width = min(width, self.length - self.taken)
        else:
            width = ranks.count(loaded is not None)
        if width < 1:
            return END
        self.is_padding, lent = loaded is None, None
        if width < turns.world and self.lends:
            lent = ranks.gather(loaded.batch if loaded and not turns.rank else None)[0]
        turns.seed_streams(self.taken + turns.rank, STEP)
        self.taken, self.width = self.taken + width, width
        return self._on_the_device(loaded or Loaded(lent))

    def _on_the_device(self, loaded: Loaded) -> Any:
        batch, samples, staged = loaded
        if self._hashes and not self.is_padding:
            self.hash += checksum(batch, objects=True)
        if staged:
            batch = staged()
        elif self._device.moves:
            batch = self._device.upload(batch)
        self.size, self.knows_size = size_of(batch, samples), samples is not None
        return batch

    def seed_alike(self, purpose: int = HANDLERS) -> None:
        """With `global_batches`, give all ranks the same streams, whatever each has drawn."""
        if self.global_turns:
            self.global_turns.seed_streams(self.taken, purpose)

    def close(self) -> None:
        self._source.close()


class EvalFeed(Batches):
    """A validation split, in which each sample counts once over all ranks."""

    def __init__(self, data: Any, job: Job, isolate: bool, seed: int | None) -> None:
        super().__init__(splitting.without_padding(data, job.ranks), job, trains=False)
        self._isolate, self._own_seed, self._passes = isolate, seed, 0
        self._peeked: deque[Loaded | None] = deque()
        self.is_whole_on_each_rank = False
        """Whether all ranks run every batch. Only rank 0's results then count."""

    def prepare(self) -> None:
        """Start loading the first batches before the first pass opens."""
        self._choose_seed()
        if isinstance(self._source, IndexedSource) and self.data.num_workers:
            self._source.following = self._plan(self._passes + 1)
            self._source.load_early()

    def _choose_seed(self) -> None:
        if self._own_seed is not None:
            self._seed = self._own_seed % 2**63
        elif self._seed is None and (self._source.is_seeded or self._ranks.is_distributed):
            with rng.forked():  # Having a validation must not move training's streams.
                self._seed = self._ranks.gather(rng.mix(int(torch.randint(2**62, ()))))[0]
        self._turns.seed = self._seed or 0

    def _plan(self, count: int) -> tuple[int, schema.Order]:
        """The number and the order of a pass. With the user's seed, every pass is the first."""
        number = count if self._own_seed is None else 1
        order = self._source.order_of_pass(number)
        if not (self._isolate or self._turns.is_split):  # It draws as in a hand-written loop.
            has_workers_up = count > 1 and getattr(self.data, "persistent_workers", False)
            order |= {"seed": None, "seed_draw": None if has_workers_up else "after the sampler"}
        return number, order

    def open(self) -> None:
        self._choose_seed()
        self._passes, self.taken = self._passes + 1, 0
        number, order = self._plan(self._passes)
        self._begin_pass(number)
        self.seed_alike()
        self._peeked.clear()
        self.loader_state.note_reading()
        if isinstance(self._source, IndexedSource):
            self._source.following = self._plan(self._passes + 1)
        if self._turns.is_split or not self._ranks.is_distributed:
            self._source.open(order)
        else:
            with rng.forked(self._device.where):
                self._turns.seed_streams(0, OPENING)
                self._source.open(order)
                self.is_whole_on_each_rank = self._first_batches_agree()

    def _first_batches_agree(self) -> bool:
        for _ in range(BATCHES_COMPARED):
            loaded = self._source.next()
            is_same = splitting.is_the_same_on_all([loaded.batch] if loaded else [], self._ranks)
            if not (is_same and loaded):
                self._peeked.append(loaded)
                return is_same
            # Some loaders fill one buffer again and again.
            self._peeked.append(loaded._replace(batch=map_tensors(loaded.batch, torch.clone)))
        return True

    def _fetch(self) -> Loaded | None:
        return self._peeked.popleft() if self._peeked else self._source.next()

    def _on_the_device(self, loaded: Loaded) -> Any:
        self.is_padding |= self.is_whole_on_each_rank and self._ranks.rank > 0
        return super()._on_the_device(loaded)

    def state_dict(self) -> schema.EvalFeedState:
        return {**self.loader_state.capture(), "seed": self._seed, "passes": self._passes}

    def load_state_dict(self, state: schema.EvalFeedState) -> list[str]:
        """Load the state. Returns what could not be restored, if that affects training."""
        problems = self.loader_state.mend(state)
        self._seed, self._passes = state["seed"], state["passes"]
        return [] if self._isolate else problems
