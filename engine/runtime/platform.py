"""All of the engine that depends on the operating system: the signals of loader workers."""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def shielded(loader: Any) -> Iterator[None]:
    """Let the workers started inside outlive the signals that the main process handles.

    A signal to the whole process group would kill them, and torch would then raise in the middle
    of a step, before anything could be saved. Without `sigtimedwait` this does nothing.
    """
    names = ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, "sigtimedwait") else ()
    handled = {
        number
        for number in (signal.Signals[name] for name in names)
        if callable(handler := signal.getsignal(number))
        and handler is not signal.default_int_handler
    }
    if not handled or not loader.num_workers:
        yield
        return
    user_init = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(_shield_worker, handled, os.getpid(), user_init)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, handled)  # Inherited, so there is no gap.
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        loader.worker_init_fn = user_init


def _shield_worker(
    handled: set[signal.Signals], trainer: int, user_init: Callable[[int], None] | None, worker: int
) -> None:
    def exit_with_the_trainer() -> None:
        # torch's own watchdog misses a trainer that is killed while this worker starts.
        parent = multiprocessing.parent_process()
        while parent and parent.is_alive():
            received = signal.sigtimedwait(handled, 1)
            if received and received.si_pid == trainer and received.si_signo == signal.SIGTERM:
                break  # This is how torch ends a worker that does not leave when asked.
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, handled)
    threading.Thread(target=exit_with_the_trainer, daemon=True).start()
    if user_init:
        user_init(worker)
