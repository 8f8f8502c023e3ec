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
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic, thread_time
from typing import Any, TypeVar

from engine.bus.executor import DaemonExecutor
from engine.bus.subscribers import Handler, Subscriber
from engine.commands import Command
from engine.errors import SinkError
from engine.runtime.timers import Timers

T = TypeVar("T")

POLL_SECONDS = 0.25
COMPLAIN_AFTER_SECONDS = 5.0
PAUSED_SHARE = 0.04
"""The share of the interpreter that a handler which calls `pause` takes from training."""

_log = logging.getLogger("trainbus")


@dataclass(frozen=True)
class Deferred:
    """An event whose tensors are still being copied. The worker waits for it, not the loop."""

    event: Callable[[], Awaitable[object]]


class Worker(threading.Thread):
    """Runs one subscriber's handlers in order. Other threads use only its public methods."""

    def __init__(self, subscriber: Subscriber, pool: "WorkerPool") -> None:
        # A daemon, so that a handler which never returns cannot keep the process alive.
        super().__init__(name=f"trainbus {subscriber.label}", daemon=True)
        self.label, self.pool = subscriber.label, pool
        self.queue: deque[tuple[Handler, object]] = deque()
        self.paused_at = 0.0
        self._flush = subscriber.flush
        self._closing = False
        self._futures: deque[Future[Any]] = deque()
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(DaemonExecutor(f"{self.name} I/O"))
        self._wake = asyncio.Event()
        self._task = self._loop.create_task(self._serve())

    def call_after_pending(self, function: Callable[[], T]) -> Future[T]:
        """Run `function` on the worker, once everything queued so far is written and flushed.

        If the worker fails first, the future is cancelled.
        """
        result: Future[T] = Future()

        async def call(_: None) -> None:
            if self._flush:
                await self._flush()
            result.set_result(function())
            self._futures.popleft()

        self._futures.append(result)
        self.queue.append((call, None))
        if self._task.done():  # Checked after the append, so a failure in between is not missed.
            self._cancel_futures()
        return result

    def wake(self) -> None:
        self._call_soon(self._wake.set)

    def close(self) -> None:
        self._closing = True
        self.wake()

    def cancel(self) -> None:
        self.queue.clear()
        self._call_soon(self._task.cancel)
        self.close()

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
                self.pool.errors.append(error)
            finally:
                self._cancel_futures()
                self.pool.progress.set()

    def _cancel_futures(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._futures.popleft().cancel()

    async def _serve(self) -> None:
        queue, pool = self.queue, self.pool
        while not (self._closing and not queue):
            if not self._closing:
                timer = self._loop.call_later(POLL_SECONDS, self._wake.set)
                await self._wake.wait()
                self._wake.clear()
                timer.cancel()
            if not queue:
                continue
            # Only what is here now: a loop that is faster than the sink must not put off the flush.
            for _ in range(len(queue)):
                handler, event = queue.popleft()
                answer = await handler(await event.event() if type(event) is Deferred else event)
                if answer is not None and _holds_a_command(answer):
                    raise TypeError(f"it returned {answer}, but only a `def` handler can command")
                if pool.loop_is_waiting:
                    pool.progress.set()
            del handler, event
            if self._flush:
                await self._flush()


def _holds_a_command(answer: object) -> bool:
    if isinstance(answer, list | tuple):
        return any(map(_holds_a_command, answer))
    return isinstance(answer, Command)


class WorkerPool:
    """The workers of one run. For the training thread."""

    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self.workers: dict[Subscriber, Worker] = {}
        self.errors: list[BaseException] = []
        """All that has gone wrong in the run, the main error first."""
        self.loop_is_waiting = False
        self.progress = threading.Event()
        """While the loop is waiting, a worker sets this after each handler."""

    def worker(self, subscriber: Subscriber) -> Worker:
        if subscriber not in self.workers:
            self.workers[subscriber] = Worker(subscriber, self)
            self.workers[subscriber].start()
        return self.workers[subscriber]

    def raise_if_failed(self) -> None:
        if self.errors:
            raise self.errors[0]

    def wake(self) -> None:
        """Make every worker look at its queue now. Any thread may call this."""
        for worker in list(self.workers.values()):
            worker.wake()

    def wait(self, done: Callable[[], bool], cause: str) -> None:
        """Hold the loop until `done()`. A writer's failure or Ctrl-C ends the wait."""
        if done():
            return
        mark, self.loop_is_waiting = self._timers.mark(), True
        try:
            self.wake()
            while not done():
                self.raise_if_failed()
                self.progress.wait(POLL_SECONDS)
                self.progress.clear()  # Before `done` is asked again, so no progress is missed.
        finally:
            self.loop_is_waiting = False
            self._timers.charge(cause, mark)

    def drain(self) -> None:
        """Let every worker finish, and say which one is slow. Failures are left in `errors`."""
        self.loop_is_waiting = True
        for worker in self.workers.values():
            worker.close()
        for worker in self.workers.values():
            mark, patience = self._timers.mark(), COMPLAIN_AFTER_SECONDS
            worker.join(patience)
            while worker.is_alive():
                slow = ", ".join(other.label for other in self.workers.values() if other.is_alive())
                _log.warning("Still waiting for %s to finish. Press Ctrl-C to give up.", slow)
                patience *= 4
                worker.join(patience)
            self._timers.charge(f"drain:{worker.label}", mark)
        self.workers.clear()

    def abandon(self) -> None:
        """Drop what is queued. A handler stuck in a blocking call is left behind."""
        for worker in self.workers.values():
            worker.cancel()
        deadline = monotonic() + 1.0
        for worker in self.workers.values():
            worker.join(max(0.0, deadline - monotonic()))
        self.workers.clear()


async def pause() -> None:
    """Give the interpreter back to training. Await it between slices of pure-Python work.

    It sleeps in proportion to the work done since the last pause, and not at all while the
    training thread is waiting for the writers or has finished.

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
        while not worker.pool.loop_is_waiting and (left := until - monotonic()) > 0:
            await asyncio.sleep(min(left, 0.05))
        worker.paused_at = thread_time()
