"""A log's file of one row a line: adding rows, following people's edits, and cutting it back."""

import contextlib
import itertools
import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, ClassVar, NamedTuple

from trainbus._common.files import atomic_path, set_aside
from trainbus.sinks.logs.windows import Reach, Row
from trainbus.sinks.support.appending import AppendFile
from trainbus.sinks.support.console import logger

RECENT_CELLS = 200_000
"""How many cells of its latest rows a log keeps, to add them again to an older copy of its file."""
SETTLE_SECONDS = 0.05


class LoggedRow(NamedTuple):
    kind: str
    step: int


class Line(NamedTuple):
    text: str
    row: LoggedRow | None
    """None for a line that is no row."""
    ended: bool = True
    """False for a last line with no line end, which may be torn."""


class RowFile:
    """A log's file, in a subclass's format. Each method blocks, and is safe to repeat.

    A file that only trainbus wrote is appended to and cut in place. One that a person has saved is
    read whole, once, and its rows are told apart by their steps.
    """

    PLAIN: ClassVar[re.Pattern[bytes]]
    """A whole line as trainbus writes it. The groups are its kind and its step."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, AppendFile(path)
        self.cut_path = path.with_name(f"{path.name}.cut")
        self._recent: deque[Row] = deque()
        self._recent_cells = 0
        self._missing: list[Row] = []

    def _read_header(self, file: BinaryIO) -> bool:
        """Read up to the first row. Returns whether that part is as trainbus writes it."""
        return True

    def _filter(self, data: bytes, keeps: Callable[[Line], bool]) -> bytes:
        """Make a file that a person saved ready to append to, with only the lines that `keeps`.

        Raises `ValueError` if it cannot be continued.
        """
        raise NotImplementedError

    def _encode(self, rows: list[Row]) -> bytes:
        """The bytes to append. It may first change the file to make room for them."""
        raise NotImplementedError

    def start(self) -> None:
        """Begin a new file, and move an old one aside."""
        if self.path.is_file() and self.path.stat().st_size:
            set_aside(self.path)
        self._file.adopt()

    def add(self, rows: list[Row]) -> None:
        """Add all of `rows`, or none."""
        if not self._file.is_intact():
            self._follow_edit()
        if wanted := self._missing + rows:
            self._file.append(self._encode(wanted))
        self._missing = []
        self._recent += rows
        self._recent_cells += sum(map(len, rows))
        while self._recent_cells > RECENT_CELLS:
            self._recent_cells -= len(self._recent.popleft())

    def sync(self) -> None:
        self.add([])
        self._file.sync()

    def _follow_edit(self) -> None:
        """Take over an edited file, and find the rows written since the editor opened it."""
        kept, cut, data = self._split(lambda line: line.ended or line.row is not None)
        self._keep_cut(line.text.encode(errors="replace") + b"\n" for line in cut)
        covers = _reach(kept).covers()
        later = [row for row in self._recent if not covers(row.get("event"), row.get("step"))]
        self._missing = later if kept else []
        self._replace(data)

    def rewind(self, count: int, reach: Reach) -> tuple[int, Reach]:
        """Cut the file back to a checkpoint, when it had `count` rows that went as far as `reach`.

        A single cut row is the last partial window, which will be written again. If there are more,
        they are kept in `NAME.cut`. Returns the number of rows left, and their reach.
        """
        self._file.adopt()
        with self.path.open("r+b") as file:
            if reach == self._skip_plain(file, count):
                end = file.tell()
                if file.readline() and file.readline():
                    file.seek(end)
                    self._keep_cut(itertools.chain(file, [b"\n"]))
                file.truncate(end)
                self._file.adopt()
                return count, reach

        covers = reach.covers()

        def keeps(line: Line) -> bool:
            return covers(line.row.kind, line.row.step) if line.row else line.ended

        kept, cut, data = self._split(keeps)
        if len(cut) > 1 or not all(line.row for line in cut):
            self._keep_cut(line.text.encode(errors="replace") + b"\n" for line in cut)
        self._replace(data)
        return len(kept), _reach(kept)

    def _skip_plain(self, file: BinaryIO, count: int) -> Reach | None:
        """Read `count` rows. Returns their reach, or None unless all are as trainbus wrote them."""
        reach = Reach()
        if not self._read_header(file):
            return None
        for _ in range(count):
            if not (match := self.PLAIN.fullmatch(file.readline())):
                return None
            reach.add(match[1].decode(), int(match[2]))
        return reach

    def _split(self, keeps: Callable[[Line], bool]) -> tuple[list[LoggedRow], list[Line], bytes]:
        """The rows that stay, the lines that go, and what the file is then to hold."""
        kept: list[LoggedRow] = []
        cut: list[Line] = []

        def sort(line: Line) -> bool:
            if not (stays := keeps(line)):
                cut.append(line)
            elif line.row:
                kept.append(line.row)
            return stays

        data = None
        while data != (now := self._read()):  # A program may still be saving it in place.
            data = now
            time.sleep(SETTLE_SECONDS)
        try:
            return kept, cut, self._filter(now, sort)
        except ValueError as error:
            logger.warning(
                "%s cannot be continued, since %s. It is kept as %s, and a new file begins.",
                *(self.path, error, set_aside(self.path).name),
            )
            return [], [], self._filter(b"", sort)

    def _read(self) -> bytes:
        try:
            return self.path.read_bytes()
        except FileNotFoundError:
            return b""

    def _replace(self, data: bytes) -> None:
        if data == self._read():
            self._file.adopt()
        else:
            with self._rewriting() as new:
                new.write(data)

    @contextlib.contextmanager
    def _rewriting(self) -> Iterator[BinaryIO]:
        with atomic_path(self.path) as partial, partial.open("wb") as new:
            yield new
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                shutil.copymode(self.path, partial)
        self._file.adopt()

    def _keep_cut(self, lines: Iterable[bytes]) -> None:
        lines, path = iter(lines), self.cut_path
        if first := next(lines, b""):
            with atomic_path(path) as partial, partial.open("wb") as new:
                with contextlib.suppress(FileNotFoundError), path.open("rb") as old:
                    shutil.copyfileobj(old, new)
                new.writelines(itertools.chain([first], lines))


def _reach(rows: Iterable[LoggedRow]) -> Reach:
    reach = Reach()
    for row in rows:
        reach.add(row.kind, row.step)
    return reach
