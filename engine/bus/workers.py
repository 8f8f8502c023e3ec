"""Where `async def` handlers run: one thread, event loop and bounded queue for each subscriber.

The training thread only appends to a deque, which is atomic and needs no lock. It wakes nobody,
because a wake-up for each event costs more than a blocking write would. Each worker looks at its
queue four times a second instead.
"""

import asyncio
import contextlib
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from time import monotonic, thread_time
from typing import Any, TypeVar

from engine.bus.executor import DaemonExecutor
from engine.bus.subscribers import Handler, Subscriber
from engine.commands import Command
from engine.errors import SinkError

T = TypeVar("T")

POLL_SECONDS = 0.25
PAUSED_SHARE = 0.04
"""The share of the interpreter that a handler which calls `pause` takes from training."""
BEHIND_SECONDS = 10.0
"""A handler that has more work waiting stops pausing after so long."""

_log = logging.getLogger("trainbus")


@dataclass(frozen=True)
class Deferred:
    """An event whose tensors are still being copied. The worker waits for it, not the loop."""

    event: Callable[[], Awaitable[object]]
    place: int | None = None
    """Where in the outbox it is to go, if it is to overtake an event."""
    nbytes: int = 0
    step: int | None = 0
    """The step that it tells of, if that is known. None for one that no roll-back undoes."""


@dataclass
class Shared:
    """What the workers of one run and its training thread tell each other."""

    errors: list[BaseException] = field(default_factory=list)
    loop_is_waiting: bool = False
    progress: threading.Event = field(default_factory=threading.Event)
    """While the loop is waiting, a worker sets this after each call."""
    closing: bool = False
    no_calls_until: float = 0.0
    """Set around a fork."""


class Worker(threading.Thread):
    """Runs one subscriber's handlers in order. Other threads use only its public members."""

    def __init__(self, subscriber: Subscriber, shared: Shared) -> None:
        # A daemon, so that a handler which never returns cannot keep the process alive.
        super().__init__(name=f"trainbus {subscriber.label}", daemon=True)
        self.subscriber, self.label, self.shared = subscriber, subscriber.label, shared
        self.fork_safe = subscriber.target is None or subscriber.declares("_fork_safe")
        self.expendable = subscriber.declares("_expendable")
        self.queue: deque[tuple[Handler, object]] = deque()
        self.large: deque[int] = deque()
        """The bytes of each large event that is queued or in hand."""
        self.call_began: float | None = None
        self.saving_bytes = 0
        """The size of the snapshot that it has been sent, until it has written that."""
        self.paused_at = 0.0
        self.takes_events = True
        self.cancelled = False
        self._flush = subscriber.flush
        self._futures: deque[Future[Any]] = deque()
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(DaemonExecutor(f"{self.name} I/O"))
        self._wake = asyncio.Event()
        self._task = self._loop.create_task(self._serve())

    def has_ended(self) -> bool:
        return not self.takes_events

    def seconds_in_call(self) -> float:
        began = self.call_began
        return 0.0 if began is None else monotonic() - began

    def count_as_large(self, nbytes: int) -> None:
        """Count these bytes in `large` until the event that was queued last has been handled."""

        async def release(_: None) -> None:
            self.large.popleft()

        self.large.append(nbytes)
        self.queue.append((release, None))

    def call_after_pending(self, function: Callable[[], T]) -> Future[T]:
        """Run `function` on the worker, once everything queued so far is written and flushed.

        If the worker ends first, the future is cancelled.
        """
        result: Future[T] = Future()

        async def call(_: None) -> None:
            if self._flush:
                await self._flush()
            value = function()
            with contextlib.suppress(InvalidStateError, IndexError):  # It may have been cancelled.
                result.set_result(value)
                self._futures.popleft()

        self._futures.append(result)
        self.queue.append((call, None))
        if self.has_ended():  # Checked after the append, so a failure in between is not missed.
            self._cancel_futures()
        return result

    def wake(self) -> None:
        self._call_soon(self._wake.set)

    def cancel(self) -> None:
        """A call that blocks is left behind on its thread."""
        self.cancelled = True
        self._end()
        self._call_soon(self._task.cancel)

    def _end(self) -> None:
        self.takes_events = False
        self.queue.clear()
        self._cancel_futures()
        self.shared.progress.set()

    def _call_soon(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The worker has ended already.
            self._loop.call_soon_threadsafe(callback)

    def run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.get_loop().run_until_complete(self._task)
            except BaseException as cause:
                error = SinkError(f"{self.label} failed: {type(cause).__name__}: {cause}")
                error.__cause__ = cause
                if self.expendable and not self.cancelled:
                    _log.warning("%s. The run goes on without it.", error)
                elif not self.cancelled:
                    self.shared.errors.append(error)
            finally:
                self.call_began = None
                self._end()

    def _cancel_futures(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._futures.popleft().cancel()

    async def _serve(self) -> None:
        queue, shared = self.queue, self.shared
        while not (self.cancelled or (shared.closing and not queue)):
            if not shared.closing:
                timer = self._loop.call_later(POLL_SECONDS, self._wake.set)
                await self._wake.wait()
                self._wake.clear()
                timer.cancel()
            if not queue:
                continue
            # Only what is here now: a loop that is faster than the sink must not put off the flush.
            for _ in range(len(queue)):
                handler, event = queue.popleft()
                if type(event) is Deferred:
                    self.call_began = None
                    event = await event.event()
                # A fork sets its hold and then reads this, so one of the two sees the other.
                self.call_began = now = monotonic()
                if now < shared.no_calls_until:
                    await self._let_forks_pass()
                answer = await handler(event)
                if answer is not None and _holds_a_command(answer):
                    raise TypeError(f"it returned {answer}, but only a `def` handler can command")
                if shared.loop_is_waiting:
                    shared.progress.set()
            del handler, event
            if self._flush:
                await self._let_forks_pass()
                await self._flush()
            self.call_began = None

    async def _let_forks_pass(self) -> None:
        self.call_began = monotonic()
        while not self.fork_safe and self.call_began < self.shared.no_calls_until:
            self.call_began = None
            await asyncio.sleep(0.01)
            self.call_began = monotonic()

    def should_hurry(self) -> bool:
        """Whether the loop is waiting, the run is over, or this writer is falling behind."""
        late = bool(self.queue) and self.seconds_in_call() > BEHIND_SECONDS
        behind = late or len(self.large) > 1 or len(self.queue) > 1000
        return behind or self.shared.loop_is_waiting or self.shared.closing


def _holds_a_command(answer: object) -> bool:
    if isinstance(answer, list | tuple):
        return any(map(_holds_a_command, answer))
    return isinstance(answer, Command)


async def pause() -> None:
    """Give the interpreter back to training. Await it between slices of pure-Python work.

    It sleeps in proportion to the work done since the last pause, and not at all while the
    training thread is waiting for the writers or has finished, or while this writer is behind.

    Example:
        >>> @trainer.on(ValEnd)
        ... async def render(event):
        ...     for record in event.records.get("val", ()):
        ...         print(record)
        ...         await pause()
    """
    worker = threading.current_thread()
    if isinstance(worker, Worker):
        until = monotonic() + min(thread_time() - worker.paused_at, 0.005) / PAUSED_SHARE
        while not worker.should_hurry() and (left := until - monotonic()) > 0:
            await asyncio.sleep(min(left, 0.05))
        worker.paused_at = thread_time()
