"""Files that survive a crash: atomic commits, locks, and moving old data out of the way."""

import contextlib
import fcntl
import itertools
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

StrPath = str | os.PathLike[str]
PARTIAL = ".partial"


def resolve(path: StrPath) -> Path:
    """An absolute path, so that a later chdir cannot move a run's files."""
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is not a local path. Write locally, and attach Mirror(url).")
    return Path(path).expanduser().resolve()


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def committed(path: Path) -> Iterator[Path]:
    """Yields a path beside `path` to write. On success it replaces `path`, whole and durably."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        yield partial
        fsync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    fsync(path.parent)


def set_aside(path: Path) -> Path:
    """Rename a file to `<name>.old`, or `.old2` and so on. Nothing in trainbus deletes those."""
    names = (f"{path.name}.old{n if n > 1 else ''}" for n in itertools.count(1))
    return path.rename(next(new for name in names if not (new := path.with_name(name)).exists()))


class Lock:
    """An exclusive lock that ends with its process, however that dies.

    It is a POSIX record lock, because `flock` would be inherited by forked loader workers, which
    outlive a `kill -9`. Such locks do not exclude threads, and closing any descriptor of the file
    drops them, so this process's own locks are also kept in a set.
    """

    _held: set[Path] = set()  # noqa: RUF012
    _guard = threading.Lock()

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    @property
    def ours(self) -> bool:
        return self._descriptor is not None

    def acquire(self) -> bool:
        with self._guard:
            if self._path in self._held:
                return False
            self._path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                os.close(descriptor)
                return False
            self._held.add(self._path)
            self._descriptor = descriptor
            return True

    def release(self) -> None:
        with self._guard:
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._held.discard(self._path)
                self._descriptor = None

    def is_taken(self) -> bool:
        """Whether anyone holds it. Looking does not take it."""
        with self._guard:
            if self._path in self._held or not self._path.exists():
                return self._path in self._held
            with self._path.open("rb") as file:
                try:
                    os.lockf(file.fileno(), os.F_TEST, 0)
                except (BlockingIOError, PermissionError):
                    return True
            return False

    @contextlib.contextmanager
    def waiting(self, seconds: float) -> Iterator[None]:
        deadline = time.monotonic() + seconds
        while not self.acquire():
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process has held {self._path} for {seconds:g} s")
            time.sleep(0.02)
        try:
            yield
        finally:
            self.release()
