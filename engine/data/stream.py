"""One rank's batches of a pass over any iterable. The other sources build on it."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

from trainbus._checkpoint import schema
from trainbus._common import torch_private
from trainbus.engine.data import loaders
from trainbus.engine.data.ahead import Staged
from trainbus.engine.data.cursor import END, Cursor, OwnStreams
from trainbus.engine.data.turns import OPENING, Turns
from trainbus.engine.data.worker_signals import start_workers
from trainbus.engine.data.workers import Collated, Collator
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.checksums import checksum, fingerprint
from trainbus.engine.runtime.device import Device

LONG_SKIP_BATCHES, LONG_SKIP_SECONDS = 100, 5.0


class Loaded(NamedTuple):
    batch: Any
    samples: int | None = None
    """How many samples the loader put into the batch, if that is known."""
    staged: Staged | None = None
    """The batch's upload, if that was started early."""


@dataclass
class Loading:
    """How a run wants its data read."""

    device: Device | None = None
    prefetch: bool = False
    seed_batches: bool = True
    is_saved: bool = False
    """Whether the run may have to find its place again."""
    beat: Callable[[], None] = lambda: None
    """Called for each batch that a resume skips, to show that the run is alive."""


Check = Callable[[], contextlib.AbstractContextManager[None]]
"""Makes a context after which the random streams and the loader's parts are as they were before."""


class Source:
    """Any iterable. To find a place, its first batches are read again and dropped."""

    kind: schema.SourceKind = schema.ITERABLE_SOURCE

    def __init__(self, data: Any, turns: Turns, loading: Loading) -> None:
        self.data, self.turns, self._loading = data, turns, loading
        self.taken = 0
        """This rank's batches of the pass so far."""
        self.last: Any = None
        """The last batch taken, or its indices. A resume checks that it arrives there again."""
        self.unsaved: str | None = None
        """The path of state that has changed in a worker, as in `Collated.unsaved`."""
        self.cursor = Cursor(functools.partial(iter, ()))
        self._running: Any = None
        self._iterator: object = None

    @property
    def is_seeded(self) -> bool:
        """Whether a pass follows from the run's seed. Otherwise it draws as in a plain loop."""
        return self.turns.is_split

    def order_of_pass(self, number: int) -> schema.Order:
        is_loaded_here = not getattr(self.data, "num_workers", 0)
        seed = self.turns.seed_of_pass(number - 1 if self.turns.is_split else number)
        return {
            "seed": seed if self.is_seeded else None,
            "reseeds": "all" if self.turns.is_split else "none",
            "seed_draw": "after the sampler" if is_loaded_here else None,
        }

    def open(self, order: schema.Order, place: schema.Place | None = None) -> None:
        """Start pass `turns.pass_number`. On a resume, `place` is the saved place in that pass."""
        self.taken, self.last, self._size_of = 0, None, loaders.sizes_of_batches(self.data)
        seed, turns = order["seed"], self.turns
        if turns.window and seed is not None:
            turns.seed_streams(0, OPENING)
        is_apart = not turns.window and (turns.is_split or seed is not None)
        streams = OwnStreams(seed) if is_apart else None
        records = self._loading.is_saved and seed is None and self.kind == schema.ITERABLE_SOURCE
        self.cursor = Cursor(self._start, streams, place, records)

    def _start(self) -> Iterator[Any]:
        data, is_first = self.data, self._running is None
        persists = getattr(data, "persistent_workers", False)
        with contextlib.ExitStack() as stack:
            if not loaders.is_plain_loader(data) or self.kind != schema.ITERABLE_SOURCE:
                self._running = data
            elif is_first or not persists:
                collator = Collator(data, seeds=self._loading.seed_batches)
                own = {"collate_fn": collator, "worker_init_fn": collator.start}
                self._running = loaders.copy_loader(data, **own)
                if persists and self.turns.pass_number > 1:
                    # Starting workers draws a seed, which an unbroken run would not draw now.
                    own_generator = [data.generator] if data.generator else []
                    stack.enter_context(rng.forked(generators=own_generator))
            batches: Iterator[Any] = start_workers(self._running)
        self._iterator = batches
        return self._seeded(batches) if self.turns.window else batches

    def _seeded(self, batches: Iterator[Any]) -> Iterator[Any]:
        for number in itertools.count():
            self.turns.seed_streams(number)
            if (batch := next(batches, END)) is END:
                return
            yield batch

    def next(self) -> Loaded | None:
        number = self.turns.number(self.taken)
        batch = self.cursor.get(number)
        self.cursor.release(number + 1)
        if batch is END:
            return None
        self.taken, samples = self.taken + 1, self._size_of(number)
        if type(batch) is Collated:
            self.unsaved = self.unsaved or batch.unsaved
            batch, samples = batch.batch, batch.samples
        self.last = batch.copy() if type(batch) is dict else batch  # A step may pop its labels.
        return Loaded(batch, samples)

    def has_next(self) -> bool:
        """Look ahead, doing as little of the next batch's work as can be."""
        return self.cursor.get(self.turns.number(self.taken)) is not END

    def skip(self, count: int, check: Check | None = None) -> list[int]:
        """Skip the first `count` batches. With `check`, return the first batch's fingerprints."""
        began, is_announced, found = monotonic(), False, []
        for number in range(count):
            is_long = count >= LONG_SKIP_BATCHES or monotonic() - began > LONG_SKIP_SECONDS
            if is_long and not is_announced:
                is_announced = True
                logging.getLogger("trainbus").warning(
                    "To find its place, the run must read again the first %d batches of this "
                    "epoch. To avoid that, use data that has state_dict and load_state_dict, such "
                    "as a stream in torchdata's StatefulDataLoader.",
                    count,
                )
            if (loaded := self.next()) is None:
                break
            self._loading.beat()
            if check and not number:
                found = [fingerprint(loaded.batch)]
        return found

    def place(self) -> schema.Place:
        """How far the pass has been read, which may be further than it has been taken."""
        return {**self.cursor.place(), "last": checksum(self.last)}

    def read_up_to(self, place: schema.Place) -> None:
        """After `skip`, read what had been read ahead."""
        self.cursor.read(place["asked"])

    def inexact_reason(self, mid_epoch: bool) -> str | None:
        """Why a resume cannot be exact with this kind of loader, or None."""
        if not getattr(self.data, "persistent_workers", False):
            return None
        if not loaders.is_indexed(self.data):
            return "persistent workers over an iterable dataset keep state that cannot be saved"
        return self.unsaved and (
            f"{self.unsaved} changes in the loader's persistent workers, where it cannot be saved. "
            "Leave out persistent_workers"
        )

    def close(self) -> None:
        """End any workers now. A traceback could keep their iterator alive for long."""
        if self._running is not self.data or not getattr(self.data, "persistent_workers", False):
            torch_private.end_workers(self._iterator)
        self._running = self._iterator = None
        self.cursor = Cursor(functools.partial(iter, ()))
