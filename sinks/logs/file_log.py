"""Base for logs of one row a line, which a resume cuts back to its checkpoint."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from trainbus._common import aio
from trainbus._common.files import StrPath, atomic_copy, resolve
from trainbus.engine import (
    Closed,
    RunEnd,
    RunStart,
)
from trainbus.sinks.logs.metric_log import MetricLog
from trainbus.sinks.logs.row_file import RowFile
from trainbus.sinks.logs.windows import Reach, Row
from trainbus.sinks.support import changes
from trainbus.sinks.support.appending import LogCalls
from trainbus.sinks.support.console import logger


class FileLog(MetricLog):
    """A log whose saved state counts the rows in its file, and says how far they reach.

    `state_dict` syncs the file. The engine calls it on this log's own thread, after the rows that
    precede the checkpoint, and the checkpoint waits for it. So no checkpoint is ever ahead of its
    logs.

    The state has a row count only during a run that writes the file. A state taken at any other
    time, as by a dry run, says nothing of the file, and so cannot make a resume cut it.
    """

    _fork_safe = True
    _format: ClassVar[type[RowFile]]

    def __init__(self, path: StrPath, **options: Any) -> None:
        super().__init__(**options)
        self.path = resolve(path)
        if self.path.is_dir():
            raise IsADirectoryError(f"{type(self).__name__} takes a file, and {path} is a folder")
        self.name, self.outputs = self.path.name, (self.path,)
        self._rows, self._rows_known = 0, False
        self._reach = Reach()
        self._last_row = 0, 0.0
        """The step and the time of the last row written, for any thread."""
        self._file: RowFile | None = None
        self._calls = LogCalls(may_lose=options.get("errors") == "warn")

    async def on_run_start(self, event: RunStart) -> None:
        await super().on_run_start(event)
        file, continues = self._format(self.path), event.resumed and self._rows_known
        parents = await aio.run(changes.in_parent, event, self.path) if continues else None
        if parents:
            await aio.run(self._inherit, file, parents)
        await aio.run(self._prepare, file, continues)
        self._file, self._rows_known = file, True
        if parents:
            await aio.run(lambda: file.cut_path.unlink(missing_ok=True))

    def _inherit(self, file: RowFile, parents: Path) -> None:
        file.start()
        atomic_copy(parents, self.path)

    def _prepare(self, file: RowFile, continues: bool) -> None:
        """Cut the file back to the checkpoint if this run continues it, or else move it aside."""
        if not continues:
            self._rows, self._reach = 0, Reach()
            return file.start()
        found, self._reach = file.rewind(self._rows, self._reach)
        if found < self._rows:
            logger.warning(
                "%s has %d of the %d rows written before this checkpoint. It goes on from there.",
                *(self.path, found, self._rows),
            )
        self._rows = found

    async def write(self, rows: list[Row]) -> None:
        self._file = self._file or self._format(self.path)
        await self._calls.write(self._file.add, rows)
        self._rows += len(rows)
        self._reach.add_rows(rows)
        if self._row_times:
            self._last_row = self._reach.step, self._row_times[-1]

    async def on_run_end(self, event: RunEnd) -> None:
        await super().on_run_end(event)
        if self._file:  # An edit since the last row may have dropped some.
            with contextlib.suppress(OSError):
                await self._calls.write(self._file.add, [])

    def on_closed(self, event: Closed) -> None:
        self._file, self._rows_known = None, False

    def state_dict(self) -> dict[str, Any]:
        if self._file:
            self._calls.sync(self._file.sync)
        state = super().state_dict()
        if self._rows_known:
            state["rows"], state["reach"] = self._rows, dataclasses.asdict(self._reach)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._rows, self._rows_known = state.get("rows", 0), "rows" in state
        self._reach = Reach(**state.get("reach", {}))
