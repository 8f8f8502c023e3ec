"""A loader's worker processes: what only they know of a batch, and their signals and deaths."""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, dataloader, get_worker_info

from trainbus._common import torch_private
from trainbus.engine.data.loader_state import LoaderState
from trainbus.engine.runtime import rng

CHECKS = 16
"""A worker looks at its state after each of its first batches, and then once in this many."""


class Collated(NamedTuple):
    batch: Any
    samples: int | None
    changed: str | None
    """The path of a generator or a stateful part that has changed in the worker."""


class Collator:
    """A worker gets its own copy. `start` is its `worker_init_fn`."""

    def __init__(self, loader: DataLoader[Any], watches_streams: bool = False) -> None:
        self._watches_streams = watches_streams
        self._streams: int | None = None
        self._collate, self._init = loader.collate_fn, loader.worker_init_fn
        self._batches = loader.batch_sampler is not None
        self._state: LoaderState | None = None
        self._changed: str | None = None
        self._calls = 0

    def start(self, worker: int) -> None:
        if self._init:
            self._init(worker)
        if info := get_worker_info():
            self._state = LoaderState(held_by_workers(info.dataset, self._collate))
            self._at_start = self._state.checksums()
            self._streams = _streams() if self._watches_streams else None

    def __call__(self, samples: Any) -> Collated:
        count = len(samples) if self._batches and type(samples) is list else None
        batch = self._collate(samples)
        self._calls += 1
        if self._state and self._calls == 1:
            self._state.search_again()
        if self._state and (self._calls < CHECKS or self._calls % CHECKS == 0):
            now = self._state.checksums()
            self._changed = next((k for k in now if now[k] != self._at_start.get(k)), None)
            if self._changed:
                self._state = None
        if self._streams is not None and self._streams != _streams():
            self._changed, self._state, self._streams = "the global random state", None, None
        return Collated(batch, count, self._changed)


def _streams() -> int:
    found = rng.capture()
    return hash((found["python"], repr(found["numpy"]), found["torch"].numpy().tobytes()))


def held_by_workers(dataset: object, collate: object) -> object:
    """The pieces of a loader that each worker has a copy of."""
    return SimpleNamespace(dataset=dataset, collate_fn=collate)


dead_workers: list[RuntimeError] = []
"""The errors that `deferring_dead_workers` has held back. The next fetch raises one."""


@contextlib.contextmanager
def deferring_dead_workers() -> Iterator[None]:
    """Keep a loader worker's death from tearing a step.

    torch raises for it in a SIGCHLD handler, so wherever the main thread happens to be. Inside a
    loader that is left as it is, since the fetch might otherwise never return.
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
