"""An ordinary `DataLoader`: its sampler says what to load, and its workers load across passes.

The tasks that workers get for the next pass are a guess. Such a batch is used only if the sampler
then gives the same indices, and neither the dataset nor its files have changed. So early loading
never changes a batch, and a checkpoint holds nothing that was loaded early.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from trainbus._checkpoint import schema
from trainbus._common.trees import first_difference
from trainbus.engine.data import files_read, loaders
from trainbus.engine.data.cursor import END, Cursor, OwnStreams
from trainbus.engine.data.fetcher import Fetcher
from trainbus.engine.data.loader_state import LoaderState, is_savable
from trainbus.engine.data.stream import Check, Loaded, Loading, Source
from trainbus.engine.data.turns import Turns
from trainbus.engine.data.workers import Task, held_by_workers
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.checksums import fingerprint

CHUNK = 32
"""A seeded sampler is read one to two chunks of batches ahead, however many workers there are."""


class IndexedSource(Source):
    """A loader with a sampler. A resume runs the sampler again, and loads no finished batch."""

    kind = schema.SAMPLER_SOURCE

    def __init__(self, data: Any, turns: Turns, loading: Loading) -> None:
        super().__init__(data, turns, loading)
        self._fetcher = Fetcher(data, loading.device, self._next_task, loading.prefetch)
        self._queue: deque[Task] = deque()
        """Tasks that are handed out before any of the sampler's."""
        self._handed: int | None = None
        """How many of this pass's tasks the loader has had. None while it must get no more."""
        self._order: schema.Order | None = None
        self._files: files_read.Stamps | None = None
        self._pass_seed = self._doubts = 0
        """`_doubts` counts the latest early batches in a row whose files were unknown."""
        self.following: tuple[int, schema.Order] | None = None
        """The number and the order of the pass that is to be loaded early, if there is one."""
        self.sets_epochs = False

    @property
    def is_seeded(self) -> bool:
        return self.turns.is_split or self.data.num_workers > 0

    def open(self, order: schema.Order, place: schema.Place | None = None) -> None:
        self.taken, self.last, self._order, self._handed = 0, None, order, None
        self._pass_seed, self._has_begun = self.turns.seed_of_pass(self.turns.pass_number), False
        self._queue.clear()
        is_users = not loaders.has_true_length(self.data)
        self.cursor = self._cursor(order, place, self._loading.is_saved and is_users)
        self._fetcher.begin_pass(self._pass_seed)
        if self.turns.window and not self.data.num_workers:
            self._held = LoaderState(held_by_workers(self.data.dataset, self.data.collate_fn))

    def _in_sampler(self) -> LoaderState:
        sampler = loaders.sampler_of(self.data)
        return LoaderState([sampler], apart=[self.data.dataset])

    def _samplers_generators(self) -> list[rng.Generator]:
        if not loaders.has_true_length(self.data):
            return self._in_sampler().generators()
        sampler = loaders.sampler_of(self.data)
        own = getattr(getattr(sampler, "sampler", sampler), "generator", None)
        return [own] if own else []

    def _cursor(self, order: schema.Order, place: schema.Place | None, records: bool) -> Cursor:
        seed, seed_draw, streams = order["seed"], order["seed_draw"], None

        def draw_seed(when: str) -> None:
            if when == seed_draw:
                loaders.draw_seed(self.data)

        def start() -> Iterator[Any]:
            draw_seed("before the sampler")
            indices: Iterator[Any] = iter(loaders.sampler_of(self.data))
            draw_seed("after the sampler")
            return indices

        if seed is not None or self.turns.is_split:
            found = self._samplers_generators() if order["reseeds"] != "none" else []
            if order["reseeds"] == "torch":
                found = [each for each in found if isinstance(each, torch.Generator)]
            streams = OwnStreams(seed, found, torch_only=loaders.has_true_length(self.data))
        if seed is not None and seed_draw:  # That draw is from the run's own streams.
            draw_seed(seed_draw)
            seed_draw = None
        return Cursor(start, streams, place, records and seed is None)

    def load_early(self) -> None:
        """Before the very first pass, start the workers on `following`."""
        if self.following and self._order is None and self._loading.prefetch:
            self._order, seed = self.following[1], self.turns.seed_of_pass(self.following[0])
            self._fetcher.begin_pass(seed)
            self._queue.extend(self._guess())
            if self._fetcher.keeps_workers:
                self._fetcher.fill(seed)
            else:
                self._fetcher.close()

    def _next_task(self) -> Task | None:
        if self._handed is not None:
            number = self.turns.number(self._handed)
            if (indices := self.cursor.get(number)) is not END:
                self._handed += 1
                return Task(indices, self._pass_seed, number)
            self._handed = None
            self._queue.extend(self._guess())
        return self._queue.popleft() if self._queue else None

    def _guess(self) -> list[Task]:
        """Predict the next pass's first tasks. Only torch's samplers are safe to run twice."""
        may = self._fetcher.may_load_early and self._doubts < 2
        if not (self.following and may and loaders.has_true_length(self.data)):
            return []
        (number, order), sampler = self.following, loaders.sampler_of(self.data)
        inner = getattr(sampler, "sampler", sampler)
        if order["seed"] is None and not isinstance(inner, torch.utils.data.SequentialSampler):
            return []
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(Exception))  # The pass itself will raise it.
            own = self._samplers_generators()
            stack.callback(rng.set_states, own, [rng.state_of(each) for each in own])
            if self.sets_epochs and isinstance(inner, DistributedSampler):
                stack.callback(inner.set_epoch, inner.epoch)
                inner.set_epoch(number - 1)
            cursor = self._cursor({**order, "seed_draw": None}, None, False)
            numbers = [self.turns.number(own) for own in range(self._fetcher.depth)]
            cursor.read(numbers[-1] + 1)
            seed = self.turns.seed_of_pass(number)
            return [Task(cursor.held[n], seed, n, True) for n in numbers if n in cursor.held]
        return []

    def next(self) -> Loaded | None:
        fetcher, number = self._fetcher, self.turns.number(self.taken)
        if self._order and self._order["seed"] is not None:
            self.cursor.read(((number - self.turns.rank) // CHUNK + 2) * CHUNK)
        if (indices := self.cursor.get(number)) is END:
            if not fetcher.keeps_workers:
                fetcher.close()
            return None
        if not self._has_begun:
            self._has_begun, self._handed = True, self.taken + len(fetcher.issued)
            fetcher.fill(self._pass_seed)
        task = Task(indices, self._pass_seed, number)
        is_early = fetcher.issued and fetcher.issued[0].is_early
        loaded = self._take_early(task) if is_early else self._take(task)
        self.cursor.release(number + 1)
        self.taken, self.last = self.taken + 1, indices
        return loaded

    def _take(self, task: Task) -> Loaded:
        if self.turns.window and not self.data.num_workers:  # Seeded as a worker would be.
            self.turns.seed_streams(task.number)
            self._held.seed_generators(rng.mix(task.seed, task.number))
        result, staged = self._fetcher.take()
        self.unsaved, self._files = self.unsaved or result.unsaved, result.files
        return Loaded(result.batch, result.samples or self._count(task.indices), staged)

    def _take_early(self, task: Task) -> Loaded:
        guess = self._fetcher.issued[0]
        is_same = (guess.seed, guess.number) == (task.seed, task.number)
        if is_same and not first_difference(guess.indices, task.indices):
            with contextlib.suppress(Exception):  # The cause may have gone since.
                loaded = self._take(task)
                self._doubts = self._doubts + 1 if self._files is None else 0
                if self._fetcher.keeps_workers and files_read.are_current(self._files):
                    return loaded
        self._queue.clear()
        self._handed = None
        self._fetcher.restart(self._pass_seed)
        self._handed = self.taken
        self._fetcher.fill(self._pass_seed)
        return self._take(task)

    def _count(self, indices: object) -> int | None:
        """The batch's size, if known. Without a batch sampler, an index may mean a whole batch."""
        if isinstance(indices, torch.Tensor | np.ndarray):
            return len(indices) if indices.ndim else None
        is_batch = type(indices) is list or self.data.batch_sampler is not None
        return len(indices) if is_batch and isinstance(indices, Sized) else None

    def indices_due(self) -> object:
        return self._fetcher.issued[0].indices if self._fetcher.issued else None

    def skip(self, count: int, check: Check | None = None) -> list[int]:
        found = self._load_first_again(check) if check and count else []
        for taken in itertools.chain(range(CHUNK, count, CHUNK), [count] if count else []):
            number = self.turns.number(taken - 1)
            self.last = self.cursor.get(number)
            self.cursor.release(number + 1)
            self._loading.beat()
        self.taken = count
        return found

    def _load_first_again(self, check: Check) -> list[int]:
        """Load the first batch twice in one process, to detect hidden state in the dataset."""
        number, found, fetcher = self.turns.number(0), [], self._fetcher
        if (indices := self.cursor.get(number)) is END:
            return []
        tasks = [Task(indices, self._pass_seed, number)] * (max(self.data.num_workers, 1) + 1)
        self._queue.extend(tasks)
        fetcher.fill(self._pass_seed)
        for task in tasks:
            with check():
                try:
                    found.append(fingerprint(self._take(task).batch))
                except Exception:  # The run has trained on this batch, and does not need it again.
                    fetcher.issued.popleft()
        return found

    def leave_out(self, batches: int) -> None:
        """Drop from the next batch the samples that the old ranks had in `batches` batches.

        A `DistributedSampler` deals out single samples, so their batches may end inside this batch.
        """
        batcher, held = self.data.batch_sampler, self.cursor.held
        sampler = getattr(batcher, "sampler", None)
        if type(batcher) is BatchSampler and isinstance(sampler, DistributedSampler):
            trained = len(range(sampler.rank, batches * batcher.batch_size, sampler.num_replicas))
            if trained and self.has_next():
                held[self.taken] = held[self.taken][trained:] or held[self.taken][-1:]

    def place(self) -> schema.Place:
        """Also save the indices read ahead, since a sampler with state may depend on the run."""
        place, held = super().place(), self.cursor.held
        if not loaders.has_true_length(self.data) and self._in_sampler().has_parts():
            del place["last"]  # On a resume, the sampler does not go through the same states.
            place["ahead"] = dict(held) if is_savable(held) else {}
        return place

    def read_up_to(self, place: schema.Place) -> None:
        super().read_up_to(place)
        held = self.cursor.held
        held.update({k: v for k, v in place.get("ahead", {}).items() if k in held})

    def inexact_reason(self, mid_epoch: bool) -> str | None:
        if self.unsaved and (mid_epoch or self.data.persistent_workers):
            return (
                f"{self.unsaved} changes in the loader's workers, whose copies cannot be saved. "
                "Set num_workers=0"
            )
        if self.data.num_workers and not getattr(self.data, "in_order", True):
            return "the loader has in_order=False, so its batches come in no fixed order"
        return None

    def close(self) -> None:
        self._fetcher.close()
        self._queue.clear()
        self._order = self._handed = None
        super().close()
