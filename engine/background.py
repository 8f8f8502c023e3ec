"""Where `async def` handlers run: one thread, event loop and bounded queue for each subscriber.

The training thread only appends to a deque. It wakes nobody, because a wake-up for each event
costs more than a blocking write would. Each lane looks at its queue four times a second instead.
"""

import asyncio
import contextlib
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from time import monotonic, perf_counter, sleep, thread_time
from typing import Any

from engine.commands import Command
from engine.errors import SinkError

Writer = Callable[[Any], Awaitable[object]]

POLL_SECONDS = 0.25
COMPLAIN_AFTER_SECONDS = 5.0
PAUSED_SHARE = 0.04
"""The share of the interpreter that a handler which calls `pause` takes from training."""

_log = logging.getLogger("trainbus")


class Lane(threading.Thread):
    """Runs one subscriber's handlers in order. All but `run` is for the training thread."""

    def __init__(
        self, sink: str, flush: Callable[[], Awaitable[object]] | None, owner: "Background"
    ) -> None:
        # A daemon, so that a handler which never returns cannot keep the process alive.
        super().__init__(name=f"trainbus {sink}", daemon=True)
        self.sink, self.owner = sink, owner
        self.queue: deque[tuple[Writer, Any]] = deque()
        self.rested = 0.0
        self._flush = flush
        self._closing = False
        self._promised: deque[Future[Any]] = deque()
        self._loop = asyncio.new_event_loop()
        self._wake = asyncio.Event()
        self._task = self._loop.create_task(self._serve())

    def call(self, function: Callable[[], Any]) -> "Future[Any]":
        """Run `function` on the lane, once everything queued so far is written and flushed."""
        result: Future[Any] = Future()

        async def job(_: None) -> None:
            if self._flush:
                await self._flush()
            result.set_result(function())
            self._promised.popleft()

        self._promised.append(result)
        self.queue.append((job, None))
        if self._task.done():
            self._break_promises()
        return result

    def wake(self) -> None:
        self._tell(self._wake.set)

    def close(self) -> None:
        self._closing = True
        self.wake()

    def cancel(self) -> None:
        self.queue.clear()
        self._tell(self._task.cancel)
        self.close()

    def _tell(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The lane has ended already.
            self._loop.call_soon_threadsafe(callback)

    def run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.get_loop().run_until_complete(self._task)
            except BaseException as cause:
                error = SinkError(f"{self.sink} failed: {type(cause).__name__}: {cause}")
                error.__cause__ = cause
                self.owner.errors.append(error)
            finally:
                self._break_promises()

    def _break_promises(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._promised.popleft().cancel()

    async def _serve(self) -> None:
        queue = self.queue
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
                answer = await handler(event)
                if answer is not None and isinstance(answer, Command):
                    raise TypeError(f"it returned {answer}, but only a `def` handler can command")
            del handler, event
            if self._flush:
                await self._flush()


class Background:
    """The lanes of one run. For the training thread."""

    def __init__(self, queue_size: int, waits: dict[str, float]) -> None:
        self.queue_size, self.waits = queue_size, waits
        self.lanes: list[Lane] = []
        self.errors: list[BaseException] = []
        self.training = True
        """False while the training thread is waiting for a lane, so that `pause` does not."""

    def open(self, sink: str, flush: Callable[[], Awaitable[object]] | None) -> Lane:
        lane = Lane(sink, flush, self)
        self.lanes.append(lane)
        lane.start()
        return lane

    def check(self) -> None:
        if self.errors:
            raise self.errors[0]

    def wait(self, done: Callable[[], bool], charge: str) -> None:
        """Hold the loop until `done()`. A sink's failure or Ctrl-C ends the wait."""
        if done():
            return
        start = perf_counter()
        self.training = False
        try:
            for lane in self.lanes:
                lane.wake()
            while not done():
                self.check()
                sleep(0.0005)
        finally:
            self.training = True
            self.waits[charge] += perf_counter() - start

    def wait_for_room(self, lane: Lane) -> None:
        self.wait(lambda: len(lane.queue) < self.queue_size, f"queue:{lane.sink}")

    def drain(self) -> None:
        """Let every lane finish, and say which one is slow. The caller looks at `errors`."""
        self.training = False
        for lane in self.lanes:
            lane.close()
        for lane in self.lanes:
            start, patience = perf_counter(), COMPLAIN_AFTER_SECONDS
            lane.join(patience)
            while lane.is_alive():
                slow = ", ".join(other.sink for other in self.lanes if other.is_alive())
                _log.warning("Still waiting for %s to finish. Press Ctrl-C to give up.", slow)
                patience *= 4
                lane.join(patience)
            self.waits[f"drain:{lane.sink}"] += perf_counter() - start

    def abandon(self) -> None:
        """Drop what is queued. A handler stuck in a blocking call is left behind."""
        for lane in self.lanes:
            lane.cancel()
        deadline = monotonic() + 1.0
        for lane in self.lanes:
            lane.join(max(0.0, deadline - monotonic()))


async def pause() -> None:
    """Give the interpreter back to training. Await it between slices of pure-Python work.

    It sleeps in proportion to the work done since the last pause, and not at all while the
    training thread is waiting for the writers or has finished.
    """
    lane = threading.current_thread()
    if isinstance(lane, Lane):
        until = monotonic() + min(thread_time() - lane.rested, 0.005) / PAUSED_SHARE
        while lane.owner.training and (left := until - monotonic()) > 0:
            await asyncio.sleep(min(left, 0.05))
        lane.rested = thread_time()
