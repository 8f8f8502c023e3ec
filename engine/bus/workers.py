"""Where `async def` handlers run: one thread, event loop and bounded queue for each subscriber.

The training thread only appends to a deque, which is atomic and needs no lock. It wakes nobody,
because a wake-up for each event costs more than a blocking write would. Each worker looks at its
queue four times a second instead.
"""

import asyncio
import contextlib
import gc
import logging
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field, is_dataclass
from time import monotonic, sleep, thread_time
from typing import Any, ParamSpec, TypeVar

from trainbus._common import current_run
from trainbus._common.threads import JobThread
from trainbus.engine.bus.subscribers import Handler, Route, Subscriber
from trainbus.engine.commands import Command
from trainbus.engine.errors import Failures, SinkError
from trainbus.engine.timers import Heartbeat, Timers

P = ParamSpec("P")


T = TypeVar("T")

POLL_SECONDS = 0.25
PAUSED_SHARE = 0.04
"""The share of Python's time that a handler which calls `pause` takes from training."""
BEHIND_SECONDS = 10.0
"""A handler with more work waiting stops pausing after this long in one call."""


COMPLAIN_AFTER_SECONDS = 5.0
EXPENDABLE_SECONDS = 30.0
"""How long the end of a run waits for one call of a subscriber that only shows things."""
FORK_WAIT_SECONDS = 3.0
FORK_GAP_SECONDS = 0.1
"""Writers start no call for this long after a fork, since a loader forks its workers one by one."""

_log = logging.getLogger("trainbus")
_training = threading.local()
"""On a training thread, `beat` is the heartbeat of its run."""


class DaemonExecutor(ThreadPoolExecutor):
    """Runs a writer's I/O calls on daemon threads. asyncio accepts only this base class."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._all: list[JobThread] = []
        self._idle: list[JobThread] = []

    def submit(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if not self._idle:
            self._all.append(JobThread(self._name))
            self._idle.append(self._all[-1])
        thread = self._idle.pop()

        def run() -> T:
            try:
                return call(*args, **kwargs)
            finally:
                self._idle.append(thread)

        return thread.submit(run)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for thread in self._all:
            thread.close()
        for thread in self._all if wait else ():
            thread.join()


@dataclass(frozen=True)
class Deferred:
    """An event that is not complete yet. The worker waits for it, and skips it if it is None."""

    event: Callable[[], Awaitable[Any]]


@dataclass
class Shared:
    """What the workers of one run and its training thread tell each other."""

    failures: Failures
    publish: Callable[[object], None]
    heartbeat: Heartbeat
    loop_is_waiting: bool = False
    progress: threading.Event = field(default_factory=threading.Event)
    """While the loop is waiting, a worker sets this after each call."""
    draining: bool = False
    closing: bool = False
    """Set once the drain has left every worker idle. They then end."""
    no_calls_until: float = 0.0
    """Set around a fork."""


class Worker(threading.Thread):
    """Runs one subscriber's handlers in order. Other threads use only its public members."""

    def __init__(self, subscriber: Subscriber, shared: Shared) -> None:
        # A daemon, so that a handler which never returns cannot keep the process alive.
        super().__init__(name=f"trainbus {subscriber.label}", daemon=True)
        self.subscriber, self.label, self.shared = subscriber, subscriber.label, shared
        self.fork_safe = subscriber.offers.traits.fork_safe
        self.expendable = subscriber.offers.traits.expendable
        self.queue: deque[tuple[Handler, object]] = deque()
        self.large: deque[int] = deque()
        """The bytes of each large event that is queued or being handled."""
        self.call_began: float | None = None
        self.saving_bytes = 0
        """The size of the snapshot that this worker is writing, or 0."""
        self.paused_at = 0.0
        self.calls_done = 0
        self.takes_events = True
        self.cancelled = False
        self._busy = False
        self._flush = subscriber.offers.flush
        self._futures: deque[Future[Any]] = deque()
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(DaemonExecutor(f"{self.name} I/O"))
        self._wake = asyncio.Event()
        self._task = self._loop.create_task(self._serve())

    def has_ended(self) -> bool:
        return not self.takes_events

    def is_idle(self) -> bool:
        return self.has_ended() or not (self.queue or self._busy)

    def seconds_in_call(self) -> float:
        began = self.call_began
        return 0.0 if began is None else monotonic() - began

    def holds_up_the_end(self, waited: float) -> bool:
        return self.expendable and min(waited, self.seconds_in_call()) >= EXPENDABLE_SECONDS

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
        """Stop the worker. A call that blocks is left behind on its thread."""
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
                    self.shared.failures.add(error)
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
            if not (shared.closing or (shared.draining and queue)):
                timer = self._loop.call_later(POLL_SECONDS, self._wake.set)
                await self._wake.wait()
                self._wake.clear()
                timer.cancel()
            if not queue:
                continue
            self._busy = True
            # Handle only the events queued so far, or a fast loop would delay the flush for ever.
            for _ in range(len(queue)):
                handler, event = queue.popleft()
                if type(event) is Deferred:
                    self.call_began = None
                    if (event := await event.event()) is None:
                        continue
                # A fork sets `no_calls_until` and then reads this, so one thread sees the other.
                self.call_began = now = monotonic()
                if now < shared.no_calls_until:
                    await self._let_forks_pass()
                answer = await handler(event)
                self.calls_done += 1
                if answer is not None and _holds_a_command(answer):
                    raise TypeError(f"it returned {answer}, but only a `def` handler can command")
                if shared.loop_is_waiting and not shared.draining:
                    shared.progress.set()  # It may be waiting only for room in the queue.
            del handler, event
            if self._flush:
                await self._let_forks_pass()
                await self._flush()
            self.call_began, self._busy = None, False
            if shared.loop_is_waiting:
                shared.progress.set()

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
        return behind or self.shared.loop_is_waiting or self.shared.draining


def _holds_a_command(answer: object) -> bool:
    if isinstance(answer, list | tuple):
        return any(map(_holds_a_command, answer))
    return isinstance(answer, Command)


async def pause() -> None:
    """Give the interpreter back to training. Await it between slices of pure-Python work.

    It sleeps in proportion to the work done since the last pause. It does not sleep while the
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


async def publish(event: object) -> None:
    """From an `async def` handler, send an event to the `async def` handlers that take its class.

    They get the event in the background, after the events already in their queues. The event is not
    copied, so send a frozen value. Outside a run, no handler gets it.

    Args:
        event: An instance of any dataclass.

    Example:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Uploaded:
        ...     step: int
        >>> @trainer.on(EpochEnd)
        ... async def upload(event):
        ...     await publish(Uploaded(event.step))
    """
    if isinstance(event, type) or not is_dataclass(event):
        raise TypeError(f"publish takes an instance of a dataclass; got {event!r:.60}")
    worker = threading.current_thread()
    if isinstance(worker, Worker) and not worker.cancelled:
        worker.shared.publish(event)


def heartbeat() -> Heartbeat | None:
    """In a handler, a live view of the training thread, for any thread to read.

    Its `seconds` are the time since a fetch, a step, a handler, a validation batch or a wait last
    ended. Its `phase` is "starting", "opening" (an epoch's data), "loading", "stepping",
    "handling", "validating", "voting" (with other ranks), "waiting" (for a writer) or "ending".
    Its `waits` are those of `Result`, so far, and its `thread` is the training thread's id. Inside
    `with view.following(function)`, that thread calls `function(phase)` as it goes. Outside a run
    this returns None.

    Example:
        >>> @trainer.on(EpochEnd)
        ... async def report(event):
        ...     print(heartbeat().phase, heartbeat().seconds)
    """
    worker = threading.current_thread()
    return (
        worker.shared.heartbeat if isinstance(worker, Worker) else getattr(_training, "beat", None)
    )


class WorkerPool:
    """The workers of one run, and every wait for them. For the training thread."""

    def __init__(
        self,
        timers: Timers,
        failures: Failures,
        writers_of: Callable[[type], Route],
        should_give_up: Callable[[list[Worker], float], bool],
    ) -> None:
        """`should_give_up(workers, seconds)` is asked again and again during a long wait."""
        self._timers, self._writers_of, self._should_give_up = timers, writers_of, should_give_up
        self._shared = Shared(failures, self._publish, Heartbeat(timers))
        self._thread = threading.get_ident()
        self.workers: dict[Subscriber, Worker] = {}
        """A writer that publishes may add to this, so go through a copy."""
        self._starting, self._published = threading.Lock(), 0
        self._waited_at_fork: dict[Worker, float] = {}
        _POOLS.add(self)

    @contextlib.contextmanager
    def lending_heartbeat(self) -> Iterator[None]:
        """Make `heartbeat()` work on the training thread too, and so on every rank."""
        outer, _training.beat = heartbeat(), self._shared.heartbeat
        try:
            with current_run.running(self._timers.beat, self._fail_after_closed):
                yield
        finally:
            _training.beat = outer

    def _fail_after_closed(self, error: BaseException) -> None:
        """Add the error of a user's signal handler. It replaces the signal's own exit status."""
        failures = self._shared.failures
        by_signal = isinstance(failures.main, SystemExit | KeyboardInterrupt)
        failures.add(error, main=by_signal and isinstance(error, Exception | SystemExit))

    def worker(self, subscriber: Subscriber) -> Worker:
        """Any thread may call this."""
        with self._starting:
            if subscriber not in self.workers:
                worker = Worker(subscriber, self._shared)
                worker.start()
                self.workers[subscriber] = worker
            return self.workers[subscriber]

    def _publish(self, event: object) -> None:
        for subscriber, handler in self._writers_of(type(event)):
            if (worker := self.worker(subscriber)).takes_events:
                worker.queue.append((handler, event))
                worker.wake()
        self._published += 1

    def wake(self) -> None:
        """Make every worker look at its queue now. Any thread may call this."""
        for worker in list(self.workers.values()):
            worker.wake()

    def wait(self, done: Callable[[], bool], cause: str, workers: Collection[Worker]) -> None:
        """Block until `done()` is true, which it must be once `workers` have ended.

        A long wait logs which workers it is waiting for, and may give up on them.
        """
        if done():
            return
        shared, mark = self._shared, self._timers.mark()
        began, patience, calls = monotonic(), COMPLAIN_AFTER_SECONDS, 0
        phase, self._timers.phase, shared.loop_is_waiting = self._timers.phase, "waiting", True
        try:
            self.wake()
            while not done():
                if calls != (calls := sum(worker.calls_done for worker in workers)):
                    self._timers.beat()  # A writer that works through its backlog is no stall.
                seconds = monotonic() - began
                slow = _holding_up(workers) if seconds >= COMPLAIN_AFTER_SECONDS else []
                lost = [each for each in slow if shared.draining and each.holds_up_the_end(seconds)]
                if lost := lost or (slow if slow and self._should_give_up(slow, seconds) else []):
                    _log.warning("Gave up on %s. What it had not written is lost.", _names(lost))
                    for worker in lost:
                        worker.cancel()
                    began, patience = monotonic(), COMPLAIN_AFTER_SECONDS
                    continue
                if slow and seconds >= patience:
                    patience = 4 * seconds
                    message = "Still waiting for %s, after %.0f s. Press Ctrl-C to give up."
                    _log.warning(message, _names(slow), seconds)
                shared.progress.wait(POLL_SECONDS)
                shared.progress.clear()  # Before `done` is asked again, so no progress is missed.
        finally:
            self._timers.phase, shared.loop_is_waiting = phase, False
            self._timers.charge(cause, mark)

    def drain(self) -> None:
        """Let every worker finish. None ends while another may still publish something to it."""
        self._shared.draining, published = True, None
        while published != self._published:
            published, workers = self._published, list(self.workers.values())
            self.wake()
            for worker in workers:
                self._timers.add(f"drain:{worker.label}", 0.0)
                self.wait(worker.is_idle, f"drain:{worker.label}", workers)
        self._shared.closing = True
        self.wake()
        for worker in workers:
            self.wait(worker.has_ended, f"drain:{worker.label}", workers)
            worker.join(0.1 if worker.cancelled else None)
        self.workers.clear()
        self._shared.draining = self._shared.closing = False

    def abandon(self) -> None:
        """Drop what is queued. A handler stuck in a blocking call is left behind."""
        for worker in list(self.workers.values()):
            worker.cancel()
        deadline = monotonic() + 1.0
        for worker in list(self.workers.values()):
            worker.join(max(0.0, deadline - monotonic()))
        self.workers.clear()

    def before_fork(self) -> None:
        """Before a fork, let the writers finish their current calls and begin no new call.

        A child has only the thread that forked. A lock that a writer held at that moment, in a
        storage library say, stays locked there for ever, and a loader worker hangs on it.
        """
        if threading.get_ident() != self._thread:
            return
        self._shared.no_calls_until = math.inf
        deadline = monotonic() + FORK_WAIT_SECONDS
        for worker in list(self.workers.values()):
            began, mark = worker.call_began, self._timers.mark()
            if began is None or worker.fork_safe or self._waited_at_fork.get(worker) == began:
                continue
            self._waited_at_fork[worker] = began  # A call that hangs is waited for only once.
            while worker.call_began == began and monotonic() < deadline:
                sleep(0.001)
            self._timers.charge(f"fork:{worker.label}", mark)

    def after_fork(self) -> None:
        if threading.get_ident() == self._thread:
            self._shared.no_calls_until = monotonic() + FORK_GAP_SECONDS


def _holding_up(workers: Collection[Worker]) -> list[Worker]:
    """The workers that are inside a handler. The others are only waiting for these."""
    live = [worker for worker in workers if not worker.has_ended()]
    return [w for w in live if w.call_began is not None and w.subscriber.target is not None]


def _names(workers: Collection[Worker]) -> str:
    return " and ".join(worker.label for worker in workers)


_POOLS: weakref.WeakSet[WorkerPool] = weakref.WeakSet()


def _on_every_pool(method: Callable[[WorkerPool], None]) -> Callable[[], None]:
    def call() -> None:
        for pool in list(_POOLS):
            method(pool)

    return call


def _after_fork_in_child() -> None:
    """Freeze the parent's garbage: freeing it may call the GPU's driver, which aborts a child."""
    _POOLS.clear()
    gc.freeze()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_on_every_pool(WorkerPool.before_fork),
        after_in_parent=_on_every_pool(WorkerPool.after_fork),
        after_in_child=_after_fork_in_child,
    )
