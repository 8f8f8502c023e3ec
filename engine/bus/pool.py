"""The workers of one run, and every wait for them. For the training thread."""

import logging
import math
import os
import threading
import weakref
from collections.abc import Callable, Collection
from time import monotonic, sleep

from engine.bus.subscribers import Subscriber
from engine.bus.workers import POLL_SECONDS, Shared, Worker
from engine.runtime.timers import Timers

COMPLAIN_AFTER_SECONDS = 5.0
FORK_WAIT_SECONDS = 3.0
FORK_GAP_SECONDS = 0.1
"""Writers start no call for so long after a fork, since a loader forks its workers one by one."""

_log = logging.getLogger("trainbus")


class WorkerPool:
    def __init__(
        self, timers: Timers, should_give_up: Callable[[list[Worker], float], bool]
    ) -> None:
        """`should_give_up(workers, seconds)` is asked again and again during a long wait."""
        self._timers, self._should_give_up = timers, should_give_up
        self._shared, self._thread = Shared(), threading.get_ident()
        self.workers: dict[Subscriber, Worker] = {}
        self.errors = self._shared.errors
        """All that has gone wrong in the run, the main error first."""
        self._waited_at_fork: dict[Worker, float] = {}
        _POOLS.add(self)

    def worker(self, subscriber: Subscriber) -> Worker:
        if subscriber not in self.workers:
            self.workers[subscriber] = Worker(subscriber, self._shared)
            self.workers[subscriber].start()
        return self.workers[subscriber]

    def wake(self) -> None:
        """Make every worker look at its queue now. Any thread may call this."""
        for worker in list(self.workers.values()):
            worker.wake()

    def wait(self, done: Callable[[], bool], cause: str, workers: Collection[Worker]) -> None:
        """Hold the loop until `done()`, which must hold once `workers` have ended.

        A long wait says whom it is waiting for, and may give up on them.
        """
        if done():
            return
        shared, mark = self._shared, self._timers.mark()
        began, patience = monotonic(), COMPLAIN_AFTER_SECONDS
        shared.loop_is_waiting = True
        try:
            self.wake()
            while not done():
                seconds = monotonic() - began
                slow = _holding_up(workers) if seconds >= COMPLAIN_AFTER_SECONDS else []
                if slow and self._should_give_up(slow, seconds):
                    _log.warning("Gave up on %s. What it had not written is lost.", _names(slow))
                    for worker in slow:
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
            shared.loop_is_waiting = False
            self._timers.charge(cause, mark)

    def drain(self) -> None:
        """Let every worker finish. Failures are left in `errors`."""
        workers = list(self.workers.values())
        self._shared.closing = True
        for worker in workers:
            worker.wake()
        for worker in workers:
            self._timers.add(f"drain:{worker.label}", 0.0)
            self.wait(worker.has_ended, f"drain:{worker.label}", workers)
        for worker in workers:
            worker.join(0.1 if worker.cancelled else None)
        self.workers.clear()
        self._shared.closing = False

    def abandon(self) -> None:
        """Drop what is queued. A handler stuck in a blocking call is left behind."""
        for worker in self.workers.values():
            worker.cancel()
        deadline = monotonic() + 1.0
        for worker in self.workers.values():
            worker.join(max(0.0, deadline - monotonic()))
        self.workers.clear()

    def before_fork(self) -> None:
        """Let the writers end the calls that they are in, and begin no other.

        A child has only the thread that forked. A lock that a writer held at that moment, in a
        storage library say, stays locked there for ever, and a loader worker hangs on it.
        """
        if threading.get_ident() != self._thread:
            return
        self._shared.no_calls_until = math.inf
        deadline = monotonic() + FORK_WAIT_SECONDS
        for worker in self.workers.values():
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
    """Those that are in a call of their own. The others only wait for one of these."""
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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_on_every_pool(WorkerPool.before_fork),
        after_in_parent=_on_every_pool(WorkerPool.after_fork),
        after_in_child=_POOLS.clear,
    )
