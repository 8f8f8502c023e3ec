"""The rows that a resume cuts from a log, kept in a file until their steps have been redone.

The file is `.NAME.redo` beside the log. It has a header and then the rows, each as a line of JSON.
It outlives a second crash, so the next resume can go on comparing with it.
"""

import contextlib
import itertools
import json
import shutil
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypedDict

from sinks.support import aio
from sinks.support.files import atomic_path

BATCH_LINES = 256


class LoggedRow(NamedTuple):
    kind: str
    step: int
    values: dict[str, float]
    rounding: dict[str, float]
    """For the values that a spreadsheet may have rounded, how far off they can be."""


class Header(TypedDict):
    after: int
    """The step of the last `iter_end` row before these, after which their first window starts."""
    total_steps: int | None
    """The length of the run that wrote them, as far as it is known."""


class EarlierRows:
    """For a log's own thread. It holds at most `BATCH_LINES` rows in memory."""

    def __init__(self, log: Path, rate_changes: int) -> None:
        """Rows that were kept before the last of the journal's `rate_changes` are of no use."""
        self._rate_changes = rate_changes
        self._path = log.with_name(f".{log.name}.redo")
        self._batch: deque[LoggedRow] = deque()
        self._offset: int | None = None
        self.header: Header = {"after": 0, "total_steps": None}

    def keep(self, tail: Iterable[LoggedRow | None], header: Header) -> None:
        """Take the rest of the log, `tail`, before it is cut. None, for a damaged line, ends it.

        A file that an unfinished comparison left agrees with the log and reaches further. So it
        stays, and only what comes before its start is taken from the log.
        """
        kept = self._read_header()
        if kept is None or kept["after"] > header["after"]:
            rows = iter(tail)
            if (first := next(rows, None)) is None:
                return
            with atomic_path(self._path) as partial, partial.open("wb") as new:
                new.write(json.dumps({**header, "changes": self._rate_changes}).encode() + b"\n")
                for row in itertools.chain([first], rows):
                    if row is None or (kept and row.step > kept["after"]):
                        break
                    new.write(json.dumps(row).encode() + b"\n")
                if kept:
                    with self._path.open("rb") as old:
                        old.readline()
                        shutil.copyfileobj(old, new)
        self.header = self._read_header() or header
        with self._path.open("rb") as file:
            self._offset = len(file.readline())

    def _read_header(self) -> Header | None:
        try:
            with self._path.open("rb") as file:
                found = json.loads(file.readline())
            if found.get("changes", 0) != self._rate_changes:
                return None
            return {"after": int(found["after"]), "total_steps": found["total_steps"]}
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            return None

    async def peek(self) -> LoggedRow | None:
        """The next row, or None if there are no more."""
        if not self._batch and self._offset is not None:
            await aio.run(self._read_batch, self._offset)
        return self._batch[0] if self._batch else None

    def pop(self) -> None:
        self._batch.popleft()

    def _read_batch(self, offset: int) -> None:
        rows, following = [], None
        with (
            contextlib.suppress(FileNotFoundError, ValueError, TypeError),
            self._path.open("rb") as file,
        ):
            file.seek(offset)
            for _ in range(BATCH_LINES):  # The file's end, or damage, ends this with an error.
                rows.append(LoggedRow(*json.loads(file.readline())))
            following = file.tell()
        self._batch += rows
        self._offset = following

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
