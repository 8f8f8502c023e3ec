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
from trainbus.sinks.logs.redone import EarlierRows, LoggedRow
from trainbus.sinks.logs.windows import Reach, Row
from trainbus.sinks.support.appending import AppendFile
from trainbus.sinks.support.console import logger

RECENT_CELLS = 200_000
"""How much of its latest rows a log remembers, to add them again to an older copy of its file."""
SETTLE_SECONDS = 0.05


class Line(NamedTuple):
    text: str
    row: LoggedRow | None
    """None for a line that is no row."""
    ended: bool = True
    """False for a last line with no line end, which may be torn."""


class RowFile:
    """A subclass adds the format. Each method blocks, and is safe to repeat after an error.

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

    def column(self, name: str) -> str:
        """The name under which the file holds a metric."""
        return name

    def _read_header(self, file: BinaryIO) -> bool:
        """Read up to the first row. Returns whether that part is as trainbus writes it."""
        return True

    def _parse(self, line: bytes) -> LoggedRow | None:
        """The row in a line as trainbus writes it."""
        raise NotImplementedError

    def _filter(self, data: bytes, keeps: Callable[[Line], bool]) -> bytes:
        """A file as a person saved it, ready to append to, with only the lines that `keeps`.

        Raises `ValueError` if it cannot be continued.
        """
        raise NotImplementedError

    def _encode(self, rows: list[Row]) -> bytes:
        """The bytes to append. It may first change the file to make room for them."""
        raise NotImplementedError

    def rows(self) -> Iterator[LoggedRow]:
        """Those that are as trainbus writes them. It changes nothing."""
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            if self._read_header(file):
                yield from filter(None, map(self._parse, file))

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
        """An editor saves the file as it was when opened. The rows since then are missing."""
        kept, cut, data = self._split(lambda line: line.ended or line.row is not None)
        self._keep_cut(line.text.encode(errors="replace") + b"\n" for line in cut)
        covers = _reach(kept).covers()
        later = [row for row in self._recent if not covers(row.get("event"), row.get("step"))]
        self._missing = later if kept else []
        self._replace(data)

    def rewind(
        self, count: int, reach: Reach, earlier: EarlierRows, total_steps: int | None
    ) -> tuple[int, Reach, int]:
        """Cut the file back to a checkpoint, when it had `count` rows that went as far as `reach`.

        The cut rows go to `earlier`. A single one is the last partial window, which will be written
        again. If there are more, they are also kept in `NAME.cut`.

        Returns the number of rows left, their reach, and the last `iter_end` step among them.
        """
        self._file.adopt()
        with self.path.open("r+b") as file:
            plain, found, after = self._skip_plain(file, count)
            if plain and reach == found:
                end = file.tell()
                rows = (self._parse(line) if line.endswith(b"\n") else None for line in file)
                earlier.keep(rows, {"after": after, "total_steps": total_steps})
                file.seek(end)
                if file.readline() and file.readline():
                    file.seek(end)
                    self._keep_cut(itertools.chain(file, [b"\n"]))
                file.truncate(end)
                self._file.adopt()
                return count, found, after

        covers = reach.covers()

        def keeps(line: Line) -> bool:
            return covers(line.row.kind, line.row.step) if line.row else line.ended

        kept, cut, data = self._split(keeps)
        after = max((row.step for row in kept if row.kind == "iter_end"), default=0)
        whole = sorted((x.row for x in cut if x.row and x.ended), key=lambda row: row.step)
        earlier.keep(whole, {"after": after, "total_steps": total_steps})
        if len(cut) > 1 or not all(line.row for line in cut):
            self._keep_cut(line.text.encode(errors="replace") + b"\n" for line in cut)
        self._replace(data)
        return len(kept), _reach(kept), after

    def _skip_plain(self, file: BinaryIO, count: int) -> tuple[bool, Reach, int]:
        """Read `count` rows. Returns whether all are plain, their reach, and the last window."""
        reach, after = Reach(), 0
        if not self._read_header(file):
            return False, reach, after
        for _ in range(count):
            if not (match := self.PLAIN.fullmatch(file.readline())):
                return False, reach, after
            reach.add(match[1].decode(), step := int(match[2]))
            after = step if match[1] == b"iter_end" else after
        return True, reach, after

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
