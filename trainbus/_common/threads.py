"""Calls on daemon threads.

Python joins the threads of a stock executor at exit. So one call that never returns, to a dead disk
or a dead rank, would keep the process and its GPU for ever.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class JobThread(threading.Thread):
    """Runs the jobs that it is given, in order, until it is closed."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.closed = False
        self.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)

        self._jobs.put(run)
        return future

    def run(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # Or its arguments and result would live until the next one.

    def close(self) -> None:
        """The thread ends after the jobs that it has."""
        self.closed = True
        self._jobs.put(None)


def in_background(job: Callable[[], T], name: str) -> Future[T]:
    """Run one job on a thread of its own."""
    thread = JobThread(name)
    future = thread.submit(job)
    thread.close()
    return future
