"""Notes which files a worker reads, so that a batch loaded early is never out of date."""

import os
import sys
import time
from pathlib import Path
from typing import Any

Stamps = dict[str | bytes, tuple[int, int, int] | None]
"""For each path, its inode, size and time of change. None where there is no such file."""

CLOCK_TICK_NS = 50_000_000
"""A file that changed this recently could change again and keep the same timestamp."""
_stat = os.stat


def are_current(stamps: Stamps | None) -> bool:
    return stamps is not None and all(_stamp(path) == then for path, then in stamps.items())


def _stamp(path: str | bytes) -> tuple[int, int, int] | None:
    try:
        found = _stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


def _bytes_read() -> int | None:
    """The bytes that this thread has read so far, even from C. None except on Linux."""
    try:
        return int(Path("/proc/thread-self/io").read_bytes().split()[1])
    except OSError:
        return None


class FileWatch:
    """Notes each file that Python code opens or calls `stat` on. Its hooks cannot be removed."""

    def __init__(self) -> None:
        self._stamps: Stamps | None = None
        sys.addaudithook(self._on_event)
        os.stat = self._stat_and_note  # It has no audit event.

    def begin(self) -> None:
        self._read_before, self._explained, self._is_sure = _bytes_read(), 256, True  # For /proc.
        self._stamps = {}

    def end(self) -> Stamps | None:
        """Return the files read since `begin`. None if there may be others, as opened from C."""
        stamps, self._stamps = self._stamps, None
        if stamps is None or not self._is_sure or self._read_before is None:
            return None
        return stamps if (_bytes_read() or 0) - self._read_before <= self._explained else None

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._stamps is None:
            return
        if event == "open" and not arguments[2] & os.O_WRONLY:
            self._explained += self._note(arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            self._note(arguments[0] or ".")
        elif event in ("socket.connect", "subprocess.Popen", "os.system", "sqlite3.connect"):
            self._is_sure = False

    def _stat_and_note(self, path: Any, **options: Any) -> os.stat_result:
        self._note(path)
        return _stat(path, **options)

    def _note(self, path: object) -> int:
        """Note a file's stamp, and return its size."""
        if self._stamps is None or not isinstance(path, str | bytes | os.PathLike):
            return 0
        stamp = self._stamps.setdefault(os.fspath(path), _stamp(os.fspath(path)))
        if stamp and abs(time.time_ns() - stamp[2]) < CLOCK_TICK_NS:
            self._is_sure = False
        return stamp[1] if stamp else 0
