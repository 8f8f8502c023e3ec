"""All that depends on the operating system: locks, durable syncs, and which signals exist."""

import contextlib
import errno
import logging
import os
import signal
import sys
import time
from pathlib import Path
from weakref import WeakValueDictionary

from trainbus._common import claims, current_run

STOP_SIGNALS = [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")]
"""The signals that ask a run to stop, as far as this system has them."""

_UNSUPPORTED = {errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}
_NO_LOCKS = _UNSUPPORTED | {errno.ENOLCK}
_NO_FOLDER_SYNC = _UNSUPPORTED | {errno.EBADF, errno.EACCES, errno.EPERM}

_IMPORTED = time.time()
_last_holder: WeakValueDictionary[Path, "Lock"] = WeakValueDictionary()
_warned: dict[tuple[int, int | None, str], object] = {}


def _warn_once(folder: Path, error: OSError, lack: str) -> None:
    """Warn once for each file system. `setdefault` is atomic, so only one thread warns."""
    key, mine = (folder.stat().st_dev, error.errno, lack), object()
    if _warned.setdefault(key, mine) is mine:
        logging.getLogger("trainbus").warning("The file system of %s %s. (%s)", folder, lack, error)


def fsync(path: Path) -> None:
    """Make a file's contents, or a folder's list of names, survive a power cut."""
    windows = os.name == "nt"  # It cannot open a folder, and syncs only a file open for writing.
    if windows and path.is_dir():
        return
    try:
        descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _NO_FOLDER_SYNC or not path.is_dir():
            error.filename = error.filename or str(path)
            raise
        _warn_once(path, error, "cannot sync folders, so a power cut may lose the newest files")


class Lock:
    """An exclusive lock that ends with its process, however that dies.

    It excludes other processes and every other lock object of this process, and any thread may
    release it. filelock closes it in a forked child, so a loader worker that outlives a `kill -9`
    does not keep it. Taking it raises a `TimeoutError` after `seconds`.

    Where the file system has no locks, it warns and excludes nobody. filelock's own fallback, a
    marker file, would outlive a kill.
    """

    def __init__(self, path: Path, seconds: float) -> None:
        from filelock import FileLock  # Late, since the commands that only read start quickly.

        self._folder, self._unguarded = path.parent, False
        self._lock = FileLock(path, timeout=seconds, thread_local=False, fallback_to_soft=False)

    @property
    def is_locked(self) -> bool:
        return self._unguarded or self._lock.is_locked

    def acquire(self) -> None:
        try:
            self._lock.acquire()
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            _warn_once(self._folder, error, "has no locks, so take care that one run writes there")
            self._unguarded = True

    def release(self) -> None:
        self._unguarded = False
        with contextlib.suppress(OSError):  # Closing its file has ended the lock anyway.
            self._lock.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()


def process_start() -> float:
    """When this process began, as `time.time()` counts. Outside Linux, when it imported this."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError, ValueError, IndexError):
        return _IMPORTED
    return time.time() - age if age >= 0 else _IMPORTED


def is_utf8(path: Path) -> bool:
    """Whether libraries in C++ and Rust, which take a path as UTF-8 text, can open it."""
    return os.fsencode(path) == str(path).encode(errors="replace")


class RunLock:
    """The lock that a run holds on its checkpoint folder, from its start to its end.

    `acquire` keeps trying for two seconds, so that it outlasts a reader's `is_locked`.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, Lock(path, 2.0)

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
        claims.claim(self._path.parent)

    def release(self) -> None:
        """In a run, the lock lasts until every `Closed` handler is done, such as a last upload."""
        if not current_run.after_closed(self._lock.release):
            self._lock.release()

    def is_taken(self) -> bool:
        """Whether any run holds the lock."""
        return is_locked(self._path)


def is_locked(path: Path) -> bool:
    """Whether a run holds this lock. It changes no file, and keeps no other reader waiting.

    The only way to find out is to ask for the lock. A shared one needs no right to write, on NFS
    too, and is let go at once.
    """
    try:
        if sys.platform == "win32":
            with Lock(path, 0.2):
                return False
        import fcntl

        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)  # A fork may have copied the descriptor.
    except (BlockingIOError, TimeoutError):
        return True
    except OSError as error:
        if error.errno not in (*_NO_LOCKS, errno.ENOENT, errno.ENOTDIR):
            raise
    return False


def peak_memory() -> int:
    """The most bytes that this process has had in memory, or 0 where the system does not say."""
    try:
        import resource
    except ImportError:
        return 0
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
