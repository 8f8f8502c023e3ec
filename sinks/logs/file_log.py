"""Base for logs of one row a line, which a resume cuts back to its checkpoint."""

import logging
import os
import shutil
from collections.abc import Mapping
from typing import Any

import aiofiles

from engine import Closed, RunEnd, RunStart
from sinks.logs.metric_log import MetricLog
from sinks.support.files import StrPath, resolve, set_aside


class FileLog(MetricLog):
    """The state counts the rows on disk. Reading it syncs the file, on this log's own thread, and
    a checkpoint waits for that: so no checkpoint is ever ahead of its logs."""

    def __init__(self, path: StrPath, **options: Any) -> None:
        super().__init__(**options)
        self.path = resolve(path)
        if self.path.is_dir():
            raise IsADirectoryError(f"{type(self).__name__} takes a file, and {path} is a folder")
        self.name, self.outputs = self.path.name, (self.path,)
        self._rows = 0
        self._loaded = False
        self._file: Any = None

    async def on_run_start(self, event: RunStart) -> None:
        await super().on_run_start(event)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not (event.resumed and self._loaded):
            self._rows = 0
            if self.path.is_file() and self.path.stat().st_size:
                set_aside(self.path)
        start = self._read_header()
        if self.path.is_file() or self._rows:
            self._rewind(start)
        await self._open()

    def _read_header(self) -> int:
        """Returns the offset of the first row."""
        return 0

    def _rewind(self, end: int) -> None:
        self.path.touch()
        with self.path.open("r+b") as file:
            file.seek(end)
            found = 0
            while found < self._rows and (line := file.readline()).endswith(b"\n"):
                found, end = found + 1, end + len(line)
            # One row is the run's closing window, which is written again. More may never be.
            file.seek(end)
            if file.readline() and file.readline():
                file.seek(end)
                with self.path.with_name(f"{self.path.name}.cut").open("ab") as kept:
                    shutil.copyfileobj(file, kept)
                    kept.write(b"\n")
            file.truncate(end)
        if found < self._rows:
            logging.getLogger("trainbus").warning(
                "%s has %d of the %d rows written before this checkpoint. It goes on from there.",
                *(self.path, found, self._rows),
            )
            self._rows = found

    async def _open(self) -> None:
        if self._file:
            await self._file.close()
        self._file = await aiofiles.open(self.path, "ab", buffering=0)

    async def _append(self, lines: bytes, rows: int) -> None:
        while lines:
            lines = lines[await self._file.write(lines) :]
        self._rows += rows

    async def on_run_end(self, event: RunEnd) -> None:
        await super().on_run_end(event)
        await self._file.close()
        self._file = None

    def on_closed(self, event: Closed) -> None:
        self._file, self._loaded = None, False  # After a failure, this is what closes the file.

    def state_dict(self) -> dict[str, Any]:
        if self._file:
            os.fsync(self._file.fileno())
        return {**super().state_dict(), "rows": self._rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._rows, self._loaded = state["rows"], True
