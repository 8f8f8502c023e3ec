"""All of the engine that depends on the operating system: signals and loader workers."""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import dataloader
from torch.utils.data._utils import signal_handling

dead_workers: list[RuntimeError] = []
"""The errors that `deferring_dead_workers` has held back. The next fetch raises one."""


@contextlib.contextmanager
def deferring_dead_workers() -> Iterator[None]:
    """Keep a loader worker's death from tearing a step.

    torch raises for it in a SIGCHLD handler, so wherever the main thread happens to be. Inside a
    loader that is left as it is, since the fetch might otherwise never return.
    """
    name = "_error_if_any_worker_fails"
    check = getattr(signal_handling, name, None)
    if check is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def check_later() -> None:
        try:
            check()
        except RuntimeError as error:
            if any(frame.f_globals is vars(dataloader) for frame, _ in traceback.walk_stack(None)):
                raise
            dead_workers.append(error)

    setattr(signal_handling, name, check_later)
    try:
        yield
    finally:
        setattr(signal_handling, name, check)
        dead_workers.clear()


@contextlib.contextmanager
def bearing_a_closed_output() -> Iterator[None]:
    """Python flushes the output before it forks a worker, and raises if that is a closed pipe."""
    name = "_flush_std_streams"
    flush = getattr(multiprocessing.util, name)

    def flush_if_possible() -> None:
        with contextlib.suppress(OSError):
            flush()

    setattr(multiprocessing.util, name, flush_if_possible)
    try:
        yield
    finally:
        setattr(multiprocessing.util, name, flush)


@contextlib.contextmanager
def shielded(loader: Any) -> Iterator[None]:
    """Let the workers started inside outlive the signals that the main process handles.

    A signal to the whole process group would kill them, and torch would then raise in the middle
    of a step, before anything could be saved. Without `sigtimedwait` this does nothing.
    """
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, "sigtimedwait") else ()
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
