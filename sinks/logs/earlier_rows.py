"""The rows that a resume cuts from a log, kept in a file until their steps have been redone.

The file is `.NAME.redo` beside the log. It has one line of JSON, and then the log's own lines. It
outlives a second crash, so the next resume can go on comparing with it.
"""

import contextlib
import itertools
import json
import shutil
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypedDict

from sinks.support import aio
from sinks.support.files import atomic_path

BATCH_LINES = 256


class LoggedRow(NamedTuple):
    kind: str
    step: int
    values: dict[str, float]


class Header(TypedDict):
    after: int
    """The step of the last `iter_end` row before these, after which their first window starts."""
    total_steps: int | None
    """The length of the run that wrote them, as far as it is known."""


class EarlierRows:
    """For a log's own thread. It holds at most `BATCH_LINES` rows in memory.

    `parse` gives the row of a line, or None if the line is torn or damaged. The rows end there.
    """

    def __init__(self, log: Path, parse: Callable[[bytes], LoggedRow | None]) -> None:
        self._path, self._parse = log.with_name(f".{log.name}.redo"), parse
        self._batch: deque[LoggedRow] = deque()
        self._offset: int | None = None
        self.header: Header = {"after": 0, "total_steps": None}

    def keep(self, tail: BinaryIO, header: Header) -> None:
        """Take the rest of the log, `tail`, before it is cut.

        A file that an unfinished comparison left agrees with the log and reaches further. So it
        stays, and only what comes before its start is taken from the log.
        """
        kept = self._read_header()
        if kept is None or kept["after"] > header["after"]:
            first = tail.readline()
            if not first:
                return
            with atomic_path(self._path) as partial, partial.open("wb") as new:
                new.write(json.dumps(header).encode() + b"\n")
                if kept is None:
                    new.write(first)
                    shutil.copyfileobj(tail, new)
                else:
                    for line in itertools.chain([first], tail):
                        if (row := self._parse(line)) is None or row.step > kept["after"]:
                            break
                        new.write(line)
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
            return {"after": int(found["after"]), "total_steps": found["total_steps"]}
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None

    async def peek(self) -> LoggedRow | None:
        """The next row, or None if there are no more."""
        if not self._batch and self._offset is not None:
            await aio.run(self._read_batch, self._offset)
        return self._batch[0] if self._batch else None

    def pop(self) -> None:
        self._batch.popleft()

    def _read_batch(self, offset: int) -> None:
        self._offset = None
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(offset)
            for _ in range(BATCH_LINES):
                if (row := self._parse(file.readline())) is None:
                    return
                self._batch.append(row)
            self._offset = file.tell()

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
