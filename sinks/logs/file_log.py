"""Base for logs of one row a line, which a resume cuts back to its checkpoint."""

import os
import shutil
from collections.abc import Mapping
from typing import Any

from aiofiles.threadpool.binary import AsyncFileIO

from engine import Closed, RunEnd, RunStart
from sinks.logs.metric_log import MetricLog
from sinks.support import aio
from sinks.support.console import logger
from sinks.support.files import StrPath, resolve, set_aside


class FileLog(MetricLog):
    """A log whose saved state counts the rows in its file.

    `state_dict` syncs the file. The engine calls it on this log's own thread, after the rows that
    precede the checkpoint, and the checkpoint waits for the answer. So no checkpoint is ever ahead
    of its logs.

    The state has a row count only during a run that writes the file. A state taken at any other
    time, as by a dry run, says nothing of the file, and so cannot make a resume cut it.
    """

    def __init__(self, path: StrPath, **options: Any) -> None:
        super().__init__(**options)
        self.path = resolve(path)
        if self.path.is_dir():
            raise IsADirectoryError(f"{type(self).__name__} takes a file, and {path} is a folder")
        self.name, self.outputs = self.path.name, (self.path,)
        self._rows, self._rows_known = 0, False
        self._file: AsyncFileIO | None = None

    async def on_run_start(self, event: RunStart) -> None:
        await super().on_run_start(event)
        await aio.run(self._prepare, event.resumed and self._rows_known)
        self._file, self._rows_known = await aio.open_to_append(self.path), True

    def _prepare(self, continues: bool) -> None:
        """Cut the file back to the checkpoint if this run continues it, or else move it aside."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not continues:
            self._rows = 0
            if self.path.is_file() and self.path.stat().st_size:
                set_aside(self.path)
        start = self._read_header()
        if self.path.is_file() or self._rows:
            self._rewind(start)

    def _read_header(self) -> int:
        """Returns the offset of the first row."""
        return 0

    def _rewind(self, end: int) -> None:
        """Remove the rows that were written after the checkpoint.

        A single one is the last partial window, which will be written again. If there are more,
        they are kept in `NAME.cut`.
        """
        self.path.touch()
        with self.path.open("r+b") as file:
            file.seek(end)
            found = 0
            while found < self._rows and (line := file.readline()).endswith(b"\n"):
                found, end = found + 1, end + len(line)
            file.seek(end)
            if file.readline() and file.readline():
                file.seek(end)
                with self.path.with_name(f"{self.path.name}.cut").open("ab") as kept:
                    shutil.copyfileobj(file, kept)
                    kept.write(b"\n")
            file.truncate(end)
        if found < self._rows:
            logger.warning(
                "%s has %d of the %d rows written before this checkpoint. It goes on from there.",
                *(self.path, found, self._rows),
            )
            self._rows = found

    async def _append(self, lines: bytes, rows: int) -> None:
        self._file = self._file or await aio.open_to_append(self.path)
        await aio.append(self._file, lines)
        self._rows += rows

    async def _close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            await file.close()

    async def on_run_end(self, event: RunEnd) -> None:
        await super().on_run_end(event)
        await self._close_file()

    def on_closed(self, event: Closed) -> None:
        self._file, self._rows_known = None, False  # After a failure, this closes the file.

    def state_dict(self) -> dict[str, Any]:
        if self._file:
            os.fsync(self._file.fileno())
        return super().state_dict() | ({"rows": self._rows} if self._rows_known else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._rows, self._rows_known = state.get("rows", 0), "rows" in state
