"""A file that grows by whole records, whatever the disk or a person does to it meanwhile."""

import contextlib
import os
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path

from trainbus._common import aio, claims
from trainbus._common.platform import fsync
from trainbus.sinks.support.console import logger

SAMPLE_BYTES = 1024
MAX_UNSYNCED_BYTES = 4 << 20


class AppendFile:
    """A file to append to. Each method blocks, and is safe to repeat after an error.

    Every call opens the path anew, so nothing goes into a file that was replaced or moved. There is
    no buffer, so what has been appended survives a `kill -9`.

    After a failed `fsync` the system may drop the data and let the next one succeed. So the bytes
    since the last good sync stay in memory, and are written again after any error.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._synced = 0
        self._head = self._tail = b""
        """The first and the last bytes of the synced part, by which the file is recognised."""
        self._unsynced = bytearray()
        self._in_doubt = False

    @property
    def size(self) -> int:
        return self._synced + len(self._unsynced)

    def adopt(self) -> None:
        """Go on from the file as it is now, or from a new one."""
        claims.require_own(self.path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._open("a+b") as file:
            size = file.seek(0, os.SEEK_END)
            head, tail = _sample(file, min(size, SAMPLE_BYTES)), _sample(file, size)
        fsync(self.path.parent)
        self._synced, self._head, self._tail = size, head, tail
        self._unsynced, self._in_doubt = bytearray(), False

    def is_intact(self) -> bool:
        """Whether the file is as it was left. Any damage from a failed write is mended first."""
        with contextlib.suppress(FileNotFoundError), self._open("r+b") as file:
            samples = _sample(file, len(self._head)), _sample(file, self._synced)
            if samples != (self._head, self._tail):
                return False
            if self._in_doubt:
                file.seek(self._synced)
                _write(file, bytes(self._unsynced))
                file.truncate()
                self._in_doubt = False
            end = (self._tail + self._unsynced[-SAMPLE_BYTES:])[-SAMPLE_BYTES:]
            return file.seek(0, os.SEEK_END) == self.size and _sample(file, self.size) == end
        return False

    def append(self, data: bytes) -> None:
        """Add all of `data`, or nothing. Call `is_intact` first."""
        if len(self._unsynced) > MAX_UNSYNCED_BYTES:
            self.sync()
        with self._open("ab") as file:
            size = file.tell()
            try:
                _write(file, data)
            except OSError:
                with contextlib.suppress(OSError):
                    file.truncate(size)
                raise
        self._unsynced += data

    def sync(self) -> None:
        """Make the file survive a power cut. Call `is_intact` first."""
        with self._open("ab") as file:
            os.fsync(file.fileno())
        self._head = (self._head + self._unsynced[:SAMPLE_BYTES])[:SAMPLE_BYTES]
        self._tail = (self._tail + self._unsynced[-SAMPLE_BYTES:])[-SAMPLE_BYTES:]
        self._synced, self._unsynced = self.size, bytearray()

    @contextlib.contextmanager
    def _open(self, mode: str) -> Iterator[FileIO]:
        claims.require_own(self.path)
        try:
            with FileIO(self.path, mode) as file:
                yield file
        except FileNotFoundError:
            raise
        except OSError as error:
            self._in_doubt = True
            if error.errno and not error.filename:
                error.filename = str(self.path)
            raise


class LogCalls:
    """Makes one log's calls to its file, with retries.

    A log with `errors="warn"` goes on after its retries have failed. From then until a write works,
    it tries each call only once, so that a dead disk does not block training at every row.
    """

    def __init__(self, may_lose: bool) -> None:
        self._may_lose, self._failing = may_lose, False

    async def write(self, function: Callable[..., None], *args: object) -> None:
        run, self._failing = aio.once if self._failing else aio.run, self._may_lose
        await run(function, *args)
        self._failing = False

    def sync(self, function: Callable[[], None]) -> None:
        try:
            function() if self._failing else aio.retry(function)
        except OSError as error:
            if not self._may_lose:
                raise
            if not self._failing:
                logger.warning("A log could not be synced, and the run goes on: %s", error)
            self._failing = True


def _sample(file: FileIO, end: int) -> bytes:
    start = file.seek(max(0, end - SAMPLE_BYTES))
    return file.read(end - start)


def _write(file: FileIO, data: bytes) -> None:
    while data:  # An unbuffered write may take only a part.
        data = data[file.write(data) :]
