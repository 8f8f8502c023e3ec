"""Carries one run's events to the handlers, and their commands back."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from threading import get_ident

from engine.bus.command_buffer import CommandBuffer
from engine.bus.subscribers import LOOP_EVENTS, Answers, Route, Subscriber
from engine.bus.workers import Deferred, Worker, WorkerPool
from engine.events import Closed, Frozen, IterEnd, RunEnd
from engine.runtime.device import Device
from engine.runtime.timers import Timers


class Dispatcher:
    """What a signal's `send` hands its event to while a run lasts. For the training thread.

    Events for `async def` handlers pass through one outbox, so each writer gets them in the order
    in which they were sent. An event takes its place there first, and leaves once its `def`
    handlers have run, even if one of them raised. An `IterEnd` whose metrics are still on the
    device holds up all that is behind it.
    """

    def __init__(self, timers: Timers, device: Device, queue_size: int, writes: bool) -> None:
        self.commands, self.pool = CommandBuffer(), WorkerPool(timers)
        self.writes = writes
        """False in a dry run and on every rank but the first. Writers then get no events."""
        self._timers, self._device, self._queue_size = timers, device, queue_size
        self._thread = get_ident()
        self._outbox: deque[tuple[Route, object]] = deque()
        self._holds = 0
        self._still_to_close: Route = ()

    def require_training_thread(self, action: str) -> None:
        if get_ident() != self._thread:
            raise RuntimeError(
                f"While a run lasts, only the training thread may {action}. Do it in the step or "
                "in a `def` handler, not in an `async def` handler or on a thread of your own."
            )

    def deliver(self, event: object, sync_handlers: Route, async_handlers: Route) -> Answers:
        if get_ident() != self._thread:
            self.require_training_thread("send events")
        kind = type(event)
        if kind is Deferred:  # A snapshot. If it is sharded, the writers of every rank get it.
            self._queue(event, async_handlers, wait=False)
            return []
        if kind is RunEnd or kind is Closed:
            return self._deliver_last(event, sync_handlers, async_handlers)
        if async_handlers and self.writes:
            self._outbox.append(
                (async_handlers, event if kind in LOOP_EVENTS else self._copy(event))
            )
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
        self.release()
        return answers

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
        while outbox and not self._holds:
            handlers, event = outbox[0]
            if type(event) is IterEnd and type(event.metrics) is not Frozen and not event.ready:
                return
            outbox.popleft()
            self._queue(event, handlers, wait=True)

    def _queue(self, event: object, handlers: Route, wait: bool) -> None:
        full: tuple[Worker, ...] = ()
        for subscriber, handler in handlers:
            worker = self.pool.workers.get(subscriber) or self.pool.worker(subscriber)
            worker.queue.append((handler, event))
            if wait and len(worker.queue) >= self._queue_size:
                full += (worker,)
        for worker in full:  # Only once every writer has the event, since the wait may raise.
            self._wait_for_room(worker)

    def _wait_for_room(self, worker: Worker) -> None:
        self.pool.wait(lambda: len(worker.queue) < self._queue_size, f"queue:{worker.label}")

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
            self._outbox.append((async_handlers, event))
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
            handlers, event = self._outbox.popleft()
            if type(event) is not IterEnd or event.ready:  # After a failure, some never will be.
                self._queue(event, handlers, wait=False)
        try:
            self.pool.drain()
        except BaseException as interrupt:
            self.pool.errors.insert(0, interrupt)
            self.abandon()

    def abandon(self) -> None:
        self.writes = False
        self._outbox.clear()
        self.pool.abandon()
