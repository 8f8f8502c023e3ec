"""Keeps a signal to a loader's workers, or a worker's death, from interrupting a step."""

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

from trainbus._common import torch_private
from trainbus._common.platform import STOP_SIGNALS

dead_workers: list[RuntimeError] = []
"""The errors that `deferring_dead_workers` has held back. The next fetch raises one."""


@contextlib.contextmanager
def deferring_dead_workers() -> Iterator[None]:
    """Hold back the error for a dead loader worker until the next fetch.

    torch raises that error in a SIGCHLD handler, so it can interrupt any line of a step. Inside a
    loader it is still raised at once, since the fetch might otherwise never return.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def check_later(check: Callable[[], None]) -> None:
        try:
            check()
        except RuntimeError as error:
            if any(frame.f_globals is vars(dataloader) for frame, _ in traceback.walk_stack(None)):
                raise
            dead_workers.append(error)

    try:
        with torch_private.wrapping_worker_check(check_later):
            yield
    finally:
        dead_workers.clear()


@contextlib.contextmanager
def _bearing_a_closed_output() -> Iterator[None]:
    """Ignore a closed pipe when Python flushes the output before forking a worker."""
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


def start_workers(loader: Any) -> Any:
    """`iter(loader)`, with workers that outlive the signals that the main process handles.

    A signal to the whole process group would kill them, and torch would then raise in the middle
    of a step, before anything could be saved. That needs `sigtimedwait`, which macOS lacks.
    """
    if not (getattr(loader, "num_workers", 0) and hasattr(loader, "worker_init_fn")):
        return iter(loader)
    handled = {
        number
        for number in (STOP_SIGNALS if hasattr(signal, "sigtimedwait") else ())
        if callable(handler := signal.getsignal(number))
        and handler is not signal.default_int_handler
    }
    with _bearing_a_closed_output(), contextlib.ExitStack() as stack:
        if handled:
            stack.enter_context(_shielded(loader, handled))
        return iter(loader)


@contextlib.contextmanager
def _shielded(loader: Any, handled: set[signal.Signals]) -> Iterator[None]:
    user_init, others = loader.worker_init_fn, set(multiprocessing.active_children())
    loader.worker_init_fn = functools.partial(_shield_worker, handled, user_init)
    # The workers inherit the mask, so no signal reaches them before their handlers are set.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*handled, signal.SIGRTMAX})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        loader.worker_init_fn = user_init
    for worker in set(multiprocessing.active_children()) - others:
        # torch and multiprocessing terminate a worker that does not leave when it is asked to.
        process: Any = vars(worker)["_popen"]
        process.terminate = functools.partial(_dismiss, process.pid)


def _dismiss(worker: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker, signal.SIGRTMAX)


def _shield_worker(
    handled: set[signal.Signals], user_init: Callable[[int], None] | None, worker: int
) -> None:
    def exit_with_the_trainer() -> None:
        # torch's own watchdog misses a trainer that is killed while this worker starts.
        parent = multiprocessing.parent_process()
        while parent and parent.is_alive() and not signal.sigtimedwait({signal.SIGRTMAX}, 1):
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGRTMAX})
    threading.Thread(target=exit_with_the_trainer, daemon=True).start()
    # A program that the dataset starts would inherit a blocked or ignored signal, but no handler.
    for number in handled:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, handled)
    if user_init:
        user_init(worker)
