"""Carries one run's events to the handlers, and their commands back."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from threading import get_ident
from typing import Any, cast

from engine.bus import pool
from engine.bus.command_buffer import CommandBuffer
from engine.bus.logged import logged_event
from engine.bus.pool import WorkerPool
from engine.bus.subscribers import LOOP_EVENTS, Answers, Route, Subscriber
from engine.bus.workers import Deferred, Worker
from engine.commands import Stop, commands_in, merge_stops
from engine.events import Closed, EpochEnd, Frozen, IterEnd, RunEnd, RunStart, ValEnd, Waiting
from engine.runtime.device import Device
from engine.runtime.timers import Timers
from engine.runtime.trees import size_in_bytes

BACKLOG_BYTES = 256_000_000
"""How much of records and users' events a writer may have queued, besides the one in hand."""
LARGE_BYTES = 10_000
"""Events below this size are bounded by their number alone."""


@dataclass
class Later:
    """Something to do in its turn among the events, once it is `ready`."""

    step: int
    action: Callable[[], None] = lambda: None
    ready: bool = False


def _is_ready(entry: object) -> bool:
    if isinstance(entry, IterEnd | EpochEnd):
        return getattr(entry.metrics, "ready", True)
    return type(entry) is not Later or entry.ready


def _step_of(entry: object) -> int:
    return 0 if type(entry) is RunStart else getattr(entry, "step", 0) or 0


class Dispatcher:
    """What a signal's `send` hands its event to while a run lasts. For the training thread.

    Events for `async def` handlers pass through one outbox, so each writer gets them in the order
    in which they were sent. An event takes its place there first, and leaves once its `def`
    handlers have run, even if one of them raised. An `IterEnd` whose metrics are still on the
    device holds up all that is behind it. So does a step that a guard has yet to hear of, or that
    is to be rolled back.
    """

    def __init__(self, timers: Timers, device: Device, queue_size: int, writes: bool) -> None:
        self.commands, self.pool = CommandBuffer(), WorkerPool(timers, self._should_give_up)
        self.writes = writes
        """False in a dry run and on every rank but the first. Writers then get no events."""
        self._timers, self._device, self._queue_size = timers, device, queue_size
        self._thread = get_ident()
        self._outbox: deque[tuple[Route, object, int]] = deque()
        """Each event with its writers, and its bytes if it is large."""
        self.unheard: deque[tuple[Route, Any]] = deque()
        """The `IterEnd`s that the guards are still to get."""
        self._holds = 0
        self._still_to_close: Route = ()
        self.send_waiting: Callable[[Waiting], Answers] = lambda event: []
        self.send_logged: Callable[[Deferred], Answers] = lambda event: []
        self._latest: object = None
        self._dropping: set[Worker] = set()

    def require_training_thread(self, action: str) -> None:
        if get_ident() != self._thread:
            raise RuntimeError(
                f"While a run lasts, only the training thread may {action}. Do it in the step or "
                "in a `def` handler, not in an `async def` handler or on a thread of your own."
            )

    def deliver(self, event: object, sync_handlers: Route, async_handlers: Route) -> Answers:
        if get_ident() != self._thread:
            self.require_training_thread("send events")
        kind, place = type(event), len(self._outbox)
        if kind is IterEnd:
            self._latest = event
            if async_handlers and self.writes:
                self._outbox.append((async_handlers, event, 0))
        elif type(event) is Deferred and event.place is not None:  # A `Logged` or a `Changed`.
            if async_handlers and self.writes:
                self._outbox.insert(event.place, (async_handlers, event, event.nbytes))
            return []
        elif kind is Deferred:  # A snapshot. If it is sharded, the writers of every rank get it.
            self._queue(event, async_handlers, 0, wait=False)
            return []
        elif kind is Waiting:  # It comes in the middle of other deliveries, so it moves no event.
            return [
                (handler, commands_in(handler(event), by.label)) for by, handler in sync_handlers
            ]
        elif kind is RunEnd or kind is Closed:
            return self._deliver_last(event, sync_handlers, async_handlers)
        elif async_handlers and self.writes:
            own = kind not in LOOP_EVENTS
            nbytes = size_in_bytes(event) if own or kind is ValEnd else 0
            self._outbox.append((async_handlers, self._copy(event) if own else event, nbytes))
        answers: Answers = []
        if sync_handlers:
            mark = self._timers.mark()
            self._holds += 1
            try:
                for subscriber, handler in sync_handlers:
                    if (answer := handler(event)) is not None:
                        answer = self.commands.add(subscriber, answer)
                    answers.append((handler, answer))
                    self._timers.charge(subscriber.timer, mark)
            except Exception as error:
                error.add_note(f"Raised by {subscriber.label}, on {kind.__name__}.")
                raise
            finally:
                self._holds -= 1
        if self.commands.logged:
            self._log(event, place)
        self.release()
        return answers

    def _log(self, event: object, place: int) -> None:
        """Put what was logged during an event ahead of it, so that it can join its rows."""
        values, self.commands.logged = self.commands.logged, {}
        if not self.writes:
            return
        source = event if type(event) in LOOP_EVENTS else self._latest
        step, epoch = (getattr(source, name, 0) for name in ("step", "epoch"))
        kinds: dict[type, str] = {ValEnd: "val_end", EpochEnd: "epoch_end"}
        during, on_host = kinds.get(type(event), "iter_end"), self._copy(values)

        async def complete() -> object:
            return logged_event(step, epoch, during, cast(dict[str, object], await on_host.event()))

        self.send_logged(Deferred(complete, place, size_in_bytes(values), step))

    def _copy(self, event: object) -> Deferred:
        """A user's event as it is now: the step may reuse its tensors and lists."""
        copy, arrived = self._device.copy_to_host(event)

        async def complete() -> object:
            if arrived:
                await asyncio.to_thread(arrived)
            return copy

        return Deferred(complete)

    def release(self) -> None:
        """Pass the writers every event that is ready."""
        outbox = self._outbox
        doubtful = self._first_in_doubt() if self.unheard or self.commands.rollbacks else None
        while outbox and not self._holds:
            handlers, event, nbytes = outbox[0]
            if doubtful and _step_of(event) >= doubtful:
                return
            usual = type(event) is IterEnd and type(event.metrics) is Frozen
            if not (usual or _is_ready(event)):
                return
            outbox.popleft()
            self._queue(event, handlers, nbytes, True)

    def _first_in_doubt(self) -> float:
        """Let the guards hear what has arrived. Returns the first step to keep from writers."""
        commands, unheard = self.commands, self.unheard
        while unheard and unheard[0][1].ready and not self._holds:
            guards, event = unheard.popleft()
            # Once a step is bad, the later ones say nothing about their own batches.
            for subscriber, handler in () if commands.rollbacks or self._is_unsaved() else guards:
                mark = self._timers.mark()
                commands.add(subscriber, handler(event))
                self._timers.charge(subscriber.timer, mark)
        waiting = unheard[0][1].step if unheard else math.inf
        return min([waiting, *(each.first for each in commands.rollbacks)])

    def _is_unsaved(self) -> bool:
        return self.commands.stop is not None and not self.commands.stop.save

    def discard_held(self) -> None:
        """Drop the events of the steps that are rolled back."""
        kept = [each for each in self._outbox if getattr(each[1], "step", 0) is None]
        self._outbox = deque(kept)
        self.unheard.clear()

    def in_turn(self, later: Later) -> None:
        """Act once the writers have been given all events so far, and before they get any more."""
        self._outbox.append(((), later, 0))
        self.release()

    def _queue(self, event: object, handlers: Route, nbytes: int, wait: bool) -> None:
        if type(event) is Later:
            return None if self._is_unsaved() else event.action()
        full: tuple[Worker, ...] = ()
        for subscriber, handler in handlers:
            worker = self.pool.workers.get(subscriber) or self.pool.worker(subscriber)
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
            stuck = worker.expendable and worker.seconds_in_call() >= pool.COMPLAIN_AFTER_SECONDS
            if stuck and worker not in self._dropping and not self._has_room(worker):
                self._dropping.add(worker)
                logging.getLogger("trainbus").warning(
                    "%s is too far behind. It loses events until it has caught up.", worker.label
                )
            return worker in self._dropping or self._has_room(worker)

        self.pool.wait(is_over, f"queue:{worker.label}", [worker])

    def _should_give_up(self, workers: list[Worker], seconds: float) -> bool:
        step, epoch = (getattr(self._latest, name, 0) for name in ("step", "epoch"))
        labels, nbytes = tuple(w.label for w in workers), max(w.saving_bytes for w in workers)
        answers = self.send_waiting(Waiting(step, epoch, labels, seconds, nbytes))
        commands = commands_in([answer for _, answer in answers], "")
        stops = [command for command in commands if isinstance(command, Stop)]
        for stop in stops:
            self.commands.stop = merge_stops(self.commands.stop, stop)
        return bool(stops)

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Keep the events sent inside from the writers, who never get them if it raises."""
        self._holds += 1
        try:
            yield
        except BaseException:
            self._outbox.clear()
            raise
        finally:
            self._holds -= 1

    def forget(self, subscriber: Subscriber, on_closed: Route) -> None:
        """It was detached in mid-run. It still hears `Closed`, to let go of what it holds."""
        self.commands.scales.append((subscriber, None))
        self._still_to_close += on_closed

    def _deliver_last(self, event: object, sync_handlers: Route, async_handlers: Route) -> Answers:
        """Drain the writers, then run every `def` handler. Errors are left in `pool.errors`."""
        if async_handlers and self.writes:
            self._outbox.append((async_handlers, event, 0))
        self.drain()
        if isinstance(event, RunEnd):
            waits = Frozen(self._timers.longest_first())
            event = replace(event, failed=event.failed or bool(self.pool.errors), waits=waits)
        else:
            sync_handlers += self._still_to_close
        answers: Answers = []
        for subscriber, handler in sync_handlers:
            try:
                answers.append((handler, handler(event)))
            except BaseException as error:
                if isinstance(error, Exception):
                    error.add_note(f"Raised by {subscriber.label}, on {type(event).__name__}.")
                self.pool.errors.append(error)
        return answers

    def drain(self) -> None:
        """Let the writers finish, unless Ctrl-C comes first. Errors are left in `pool.errors`."""
        while self._outbox:
            handlers, event, _ = self._outbox.popleft()
            if _is_ready(event):  # After a failure, some never will be.
                self._queue(event, handlers, 0, wait=False)
        try:
            self.pool.drain()
        except BaseException as interrupt:
            self.pool.errors.insert(0, interrupt)
            self.abandon()

    def abandon(self) -> None:
        self.writes = False
        self._outbox.clear()
        self.pool.abandon()
