"""The threads on which a writer's aiofiles and `asyncio.to_thread` calls run."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class DaemonExecutor(ThreadPoolExecutor):
    """Gives each call a daemon thread.

    Python joins the threads of a stock executor at exit, so one write to a dead disk would keep
    the process, and its GPU, for ever. asyncio accepts only this base class as a loop's default.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._running: list[threading.Thread] = []

    def submit(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        thread = threading.Thread(target=run, name=self._name, daemon=True)
        self._running = [*filter(threading.Thread.is_alive, self._running), thread]
        thread.start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for thread in self._running if wait else ():
            thread.join()
