"""Base for logs of one row a line, which a resume cuts back to its checkpoint."""

import os
import shutil
import time
from collections.abc import Callable, Mapping
from typing import Any

from aiofiles.threadpool.binary import AsyncFileIO

from engine import Closed, EpochEnd, IterEnd, RunEnd, RunStart, ValEnd
from sinks.logs.earlier_rows import EarlierRows, LoggedRow
from sinks.logs.metric_log import ROW_KEYS, MetricLog, Row
from sinks.logs.redone import RedoneSteps
from sinks.logs.verdict import Verdict, announce
from sinks.support import aio
from sinks.support.console import logger
from sinks.support.files import StrPath, resolve, set_aside

PROGRESS_SECONDS = 5.0
"""How often an unfinished comparison reports how far it has come."""


class FileLog(MetricLog):
    """A log whose saved state counts the rows in its file.

    `state_dict` syncs the file. The engine calls it on this log's own thread, after the rows that
    precede the checkpoint, and the checkpoint waits for the answer. So no checkpoint is ever ahead
    of its logs.

    The state has a row count only during a run that writes the file. A state taken at any other
    time, as by a dry run, says nothing of the file, and so cannot make a resume cut it.

    The rows that a resume cuts are compared with the steps as they are made again.
    """

    def __init__(self, path: StrPath, **options: Any) -> None:
        super().__init__(**options)
        self.path = resolve(path)
        if self.path.is_dir():
            raise IsADirectoryError(f"{type(self).__name__} takes a file, and {path} is a folder")
        self.name, self.outputs = self.path.name, (self.path,)
        self._rows, self._rows_known = 0, False
        self._file: AsyncFileIO | None = None
        self._total_steps: int | None = None
        """The length of the run that made the latest step."""
        self._planned_steps: int | None = None
        self._redone: RedoneSteps | None = None
        self._on_verdict: Callable[[Verdict], None] | None = None
        self._reported_steps, self._reported_at = 0, 0.0

    async def on_run_start(self, event: RunStart) -> None:
        await super().on_run_start(event)
        earlier, self._planned_steps = EarlierRows(self.path, self._parse), event.total_steps
        after = await aio.run(self._prepare, event.resumed and self._rows_known, earlier)
        self._file, self._rows_known = await aio.open_to_append(self.path), True
        # A subclass's own `write` may change the values, as by rounding them.
        if event.resumed and self.write.__module__.startswith("sinks."):
            self._redone = redone = RedoneSteps(event, earlier, self._column, self._drops_steps())
            await redone.begin(self._open_window(), after)
            await self._report(redone)

    def _prepare(self, continues: bool, earlier: EarlierRows) -> int:
        """Cut the file back to the checkpoint if this run continues it, or else move it aside.

        Returns the step of the last `iter_end` row that is left, or 0.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not continues:
            self._rows, self._total_steps = 0, None
            if self.path.is_file() and self.path.stat().st_size:
                set_aside(self.path)
        if not (continues and self.path.is_file()):
            earlier.discard()
        start = self._read_header()
        return self._rewind(start, earlier) if self.path.is_file() or self._rows else 0

    def _read_header(self) -> int:
        """Returns the offset of the first row."""
        return 0

    def _decode(self, line: bytes) -> Row:
        """The cells of one whole line, by their columns. Raises `ValueError` if it is no row."""
        raise NotImplementedError

    def _column(self, name: str) -> str:
        """The name under which the file holds a metric."""
        return name

    def _parse(self, line: bytes) -> LoggedRow | None:
        try:
            cells = self._decode(line) if line.endswith(b"\n") else {}
            kind, step = cells["event"], int(cells["step"])
        except (ValueError, LookupError, TypeError):
            return None
        values = {}
        for name, cell in cells.items():
            try:
                if name not in ROW_KEYS:
                    values[name] = float(cell)
            except (ValueError, TypeError):  # A blank, or text that a subclass has added.
                pass
        return LoggedRow(str(kind), step, values)

    def _rewind(self, end: int, earlier: EarlierRows) -> int:
        """Remove the rows that were written after the checkpoint.

        A single one is the last partial window, which will be written again. If there are more,
        they are kept in `NAME.cut`.
        """
        self.path.touch()
        with self.path.open("r+b") as file:
            file.seek(end)
            found, last_window = 0, b""
            while found < self._rows and (line := file.readline()).endswith(b"\n"):
                found, end = found + 1, end + len(line)
                if b"iter_end" in line[:24]:
                    last_window = line
            after = row.step if (row := self._parse(last_window)) else 0
            file.seek(end)
            earlier.keep(file, {"after": after, "total_steps": self._total_steps})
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
        return after

    async def on_iter_end(self, event: IterEnd) -> None:
        self._total_steps = self._planned_steps
        if self._redone and not self._redone.verdict["complete"]:
            await self._redone.on_step(event, self._open_window())
        await super().on_iter_end(event)

    async def on_val_end(self, event: ValEnd) -> None:
        if self._redone and not self._redone.verdict["complete"]:
            await self._redone.on_scores("val_end", event)
        await super().on_val_end(event)

    async def on_epoch_end(self, event: EpochEnd) -> None:
        if self._redone and not self._redone.verdict["complete"]:
            await self._redone.on_scores("epoch_end", event)
        await super().on_epoch_end(event)

    async def flush(self) -> None:
        await super().flush()
        if redone := self._redone:
            first = not self._reported_steps
            due = first or time.monotonic() - self._reported_at > PROGRESS_SECONDS
            further = redone.verdict["steps"] > self._reported_steps
            if redone.verdict["complete"] or (due and further):
                await self._report(redone)

    async def _report(self, redone: RedoneSteps) -> None:
        """Put the verdict so far on record. A complete one ends the comparison."""
        verdict = redone.verdict.copy()
        self._reported_steps, self._reported_at = verdict["steps"], time.monotonic()
        try:
            if self._on_verdict:
                await aio.run(self._on_verdict, verdict)
        except OSError as error:
            logger.warning("The comparison of the redone steps is not on record yet: %r", error)
        if verdict["complete"]:
            self._redone = None
            await aio.run(redone.rows.discard)
        if verdict["difference"]:  # Last, since a warning can be set to raise.
            announce(verdict["difference"], redone.start)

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
        redone, self._redone = self._redone, None
        if redone:
            await self._report(redone)
            if event.final:
                await aio.run(redone.rows.discard)

    def on_closed(self, event: Closed) -> None:
        self._file, self._rows_known = None, False  # After a failure, this closes the file.
        self._redone = None

    def state_dict(self) -> dict[str, Any]:
        if self._file:
            os.fsync(self._file.fileno())
        state = super().state_dict()
        if self._rows_known:
            state["rows"] = self._rows
            if self._total_steps is not None:
                state["total_steps"] = self._total_steps
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._rows, self._rows_known = state.get("rows", 0), "rows" in state
        self._total_steps = state.get("total_steps")
