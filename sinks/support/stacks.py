"""The Python stacks of this process's threads, and of the loader workers that it has forked.

A worker dumps its own on SIGURG, into a nameless file that it has inherited. That works while the
worker is stuck in C, and a process that was not prepared for the signal ignores it.
"""

import contextlib
import faulthandler
import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback

ANSWER_SECONDS = 1.0
"""How long to wait for all workers' stacks together."""
_asking = threading.Lock()


@functools.cache
def prepare_workers() -> int | None:
    """Let the processes that are forked from now on answer. Returns the file's descriptor."""
    with contextlib.suppress(OSError):
        if hasattr(os, "register_at_fork"):
            file, path = tempfile.mkstemp()
            os.unlink(path)
            os.register_at_fork(after_in_child=lambda: faulthandler.register(signal.SIGURG, file))
            return file
    return None


def all_stacks(training_thread: int) -> str:
    """The stacks as text: the training thread's first, then the workers', then other threads'."""
    names = {thread.ident: f"Thread {thread.name}" for thread in threading.enumerate()}
    names[training_thread] = "The training thread"
    threads = {
        ident: f"{names.get(ident, 'A thread')}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    }
    return "\n".join([threads.pop(training_thread, ""), *_of_workers(), *threads.values()])


def _of_workers() -> list[str]:
    file, found = prepare_workers(), []
    with _asking:
        patience = ANSWER_SECONDS
        for child in multiprocessing.active_children():
            began = time.monotonic()
            text = _ask(child.pid, file, patience) if file is not None and child.pid else ""
            if not text:
                patience = max(patience - (time.monotonic() - began), 0.0)
                text = f"  It gave no stack. Try `py-spy dump --pid {child.pid}`.\n"
            found.append(f"Worker process {child.pid}:\n{text}")
    return found


def _ask(pid: int, file: int, patience: float) -> str:
    """Ask a worker for its stack, and wait until the file has grown and then stopped growing."""
    start = size = os.fstat(file).st_size
    deadline = time.monotonic() + patience
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGURG)
    while True:
        time.sleep(0.02)
        before, size = size, os.fstat(file).st_size
        if size == before and (size > start or time.monotonic() > deadline):
            return os.pread(file, size - start, start).decode(errors="replace")
