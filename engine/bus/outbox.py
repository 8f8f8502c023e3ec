"""The events on their way from the training thread to the writers."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from trainbus.engine.bus import workers
from trainbus.engine.bus.decisions import Commands
from trainbus.engine.bus.subscribers import Route
from trainbus.engine.bus.workers import Worker, WorkerPool
from trainbus.engine.events import EpochEnd, IterEnd, ValEnd

BACKLOG_BYTES = 256_000_000
"""The most bytes of records and users' events in a writer's queue, besides the current event."""
LARGE_BYTES = 10_000
"""Events below this size are bounded by their number alone."""


@dataclass(slots=True)
class Entry:
    writers: Route
    event: object
    """An event, a `Deferred` one, or a `SaveTurn`."""
    step: int = 0
    """The entry is held back while this step may still be rolled back."""
    nbytes: int = 0
    outlasts_rollback: bool = False


@dataclass(frozen=True)
class SaveTurn:
    """A snapshot's place among the events, at which the writers' states are read."""

    is_ready: Callable[[], bool]
    take: Callable[[], None]
    is_sound: bool
    """True if its weights are known to be good, whatever a later step does."""


def _is_ready(event: object) -> bool:
    if isinstance(event, IterEnd | ValEnd | EpochEnd):
        return getattr(event.metrics, "ready", True)
    return type(event) is not SaveTurn or event.is_ready()


class Outbox:
    """Each writer gets the events in the order of `entries`. For the training thread.

    An event whose metrics are still on their way holds up all that is behind it.
    """

    def __init__(self, pool: WorkerPool, commands: Commands, queue_size: int) -> None:
        self._pool, self._commands, self._queue_size = pool, commands, queue_size
        self.entries: deque[Entry] = deque()
        self._dropping: set[Worker] = set()

    def place_before(self, event: IterEnd | ValEnd | EpochEnd) -> int:
        """The index at which an entry comes just before an event."""
        later = (n for n, x in enumerate(self.entries) if x.event is event or x.step > event.step)
        return next(later, len(self.entries))

    def release(self, held_from: float | None) -> None:
        """Pass the writers every event that is ready, up to the step `held_from`."""
        entries = self.entries
        while entries:
            event = (entry := entries[0]).event
            if held_from and entry.step >= held_from:
                return
            if not _is_ready(event):
                return
            self.hand_over(entries.popleft(), True)

    def release_all(self) -> None:
        """Pass on all events at the run's end. Drop those that a failure has left incomplete."""
        while self.entries:
            if _is_ready((entry := self.entries.popleft()).event):
                self.hand_over(entry, wait=False)

    def drop_undone_steps(self) -> None:
        self.entries = deque(entry for entry in self.entries if entry.outlasts_rollback)

    def hand_over(self, entry: Entry, wait: bool) -> None:
        if type(entry.event) is not SaveTurn:
            self.queue(entry.event, entry.writers, wait, entry.nbytes if wait else 0)
        elif entry.event.is_sound or not self._commands.forbids_saving:
            entry.event.take()

    def queue(self, event: object, writers: Route, wait: bool = True, nbytes: int = 0) -> None:
        """Put an event in its writers' queues. With `wait`, block until they have room for more."""
        full: tuple[Worker, ...] = ()
        for subscriber, handler in writers:
            worker = self._pool.workers.get(subscriber) or self._pool.worker(subscriber)
            if not worker.takes_events or (self._dropping and wait and self._drops(worker)):
                continue
            worker.queue.append((handler, event))
            if nbytes > LARGE_BYTES:
                worker.count_as_large(nbytes)
            if wait and (nbytes or len(worker.queue) >= self._queue_size):
                full += (worker,)
        for worker in full:  # Only once every writer has the event, since the wait may raise.
            self._wait_for_room(worker)

    def _has_room(self, worker: Worker) -> bool:
        small = sum(list(worker.large)[1:]) < BACKLOG_BYTES
        return worker.has_ended() or (small and len(worker.queue) < self._queue_size)

    def _drops(self, worker: Worker) -> bool:
        return worker in self._dropping and not self._has_room(worker)

    def _wait_for_room(self, worker: Worker) -> None:
        def is_over() -> bool:
            stuck = worker.expendable and worker.seconds_in_call() >= workers.COMPLAIN_AFTER_SECONDS
            if stuck and worker not in self._dropping and not self._has_room(worker):
                self._dropping.add(worker)
                logging.getLogger("trainbus").warning(
                    "%s is too far behind. It loses events until it has caught up.", worker.label
                )
            return worker in self._dropping or self._has_room(worker)

        self._pool.wait(is_over, f"queue:{worker.label}", [worker])
