"""All that depends on the operating system: locks, durable syncs, and which signals exist."""

import os
import signal
from pathlib import Path
from weakref import WeakValueDictionary

from filelock import FileLock, Timeout, lock_descriptor

STOP_SIGNALS = [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")]
"""The signals that ask a run to stop, as far as this system has them."""

_last_holder: WeakValueDictionary[Path, FileLock] = WeakValueDictionary()


def fsync(path: Path) -> None:
    """Make a file's contents, or a folder's list of names, survive a power cut."""
    windows = os.name == "nt"  # It cannot open a folder, and syncs only a file open for writing.
    if not (windows and path.is_dir()):
        descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def file_lock(path: Path, seconds: float) -> FileLock:
    """An exclusive lock that ends with its process, however that dies.

    It excludes other processes and every other lock object of this process, and any thread may
    release it. filelock closes it in a forked child, so a loader worker that outlives a `kill -9`
    does not keep it. Taking it raises a `TimeoutError` after `seconds`.
    """
    return FileLock(path, timeout=seconds, thread_local=False)


class RunLock:
    """The lock that a run holds on its checkpoint folder, from its start to its end.

    The only way to learn whether a lock is free is to take it, so `is_taken` holds it for a moment.
    That must not look like a live run. So `acquire` keeps trying for two seconds, and `is_taken`
    itself for a fifth of a second, in case another reader is looking too.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, file_lock(path, 2.0)

    @property
    def held(self) -> bool:
        """Whether this very object holds the lock."""
        return self._lock.is_locked

    @property
    def held_in_this_process(self) -> bool:
        return _last_holder.get(self._path, self._lock).is_locked

    def acquire(self) -> None:
        """Take the lock, or raise a `TimeoutError`."""
        self._lock.acquire()
        _last_holder[self._path] = self._lock

    def release(self) -> None:
        self._lock.release()

    def is_taken(self) -> bool:
        """Whether any run holds the lock."""
        if not self._path.exists():
            return False
        try:
            with file_lock(self._path, 0.2):
                return False
        except Timeout:
            return True
        except OSError:  # The folder is read-only, or another user's.
            with self._path.open("rb") as file:
                return not lock_descriptor(file.fileno(), blocking=False)
