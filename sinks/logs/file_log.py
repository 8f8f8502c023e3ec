"""Base for logs of one row a line, which a resume cuts back to its checkpoint."""

import contextlib
import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from trainbus._common import aio
from trainbus._common.files import StrPath, atomic_copy, resolve
from trainbus.engine import (
    Changed,
    Closed,
    EpochEnd,
    IterEnd,
    RunEnd,
    RunStart,
    Traits,
    ValEnd,
    publish,
)
from trainbus.sinks.logs.metric_log import MetricLog
from trainbus.sinks.logs.redone import EarlierRows, RedoneSteps
from trainbus.sinks.logs.row_file import RowFile
from trainbus.sinks.logs.stored_rows import StoredRows
from trainbus.sinks.logs.windows import Reach, Row
from trainbus.sinks.support import changes
from trainbus.sinks.support.appending import LogCalls
from trainbus.sinks.support.comparing import ResumeCompared, announce
from trainbus.sinks.support.console import logger

PROGRESS_SECONDS = 5.0
"""How often an unfinished comparison reports how far it has come."""


class FileLog(MetricLog):
    """A log whose saved state counts the rows in its file, and says how far they reach.

    `state_dict` syncs the file. The engine calls it on this log's own thread, after the rows that
    precede the checkpoint, and the checkpoint waits for the answer. So no checkpoint is ever ahead
    of its logs.

    The state has a row count only during a run that writes the file. A state taken at any other
    time, as by a dry run, says nothing of the file, and so cannot make a resume cut it.

    The rows that a resume or a roll-back cuts are compared with the steps as they are made again.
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
        self._total_steps: int | None = None
        """The length of the run that made the latest step."""
        self._planned_steps: int | None = None
        self._redone: RedoneSteps | None = None
        self._reported_steps, self._reported_at = 0, 0.0

    @property
    def traits(self) -> Traits:
        is_ours = self.write.__module__.startswith("trainbus.")
        rows = StoredRows(self._format(self.path), self._open_window, self._drops_steps())
        return dataclasses.replace(super().traits, log=rows if is_ours else None)

    async def on_run_start(self, event: RunStart) -> None:
        await super().on_run_start(event)
        await self._end_comparison()
        file, continues = self._format(self.path), event.resumed and self._rows_known
        earlier = EarlierRows(self.path, event)
        self._planned_steps = event.total_steps
        parents = await aio.run(changes.in_parent, event, self.path) if continues else None
        if parents:
            await aio.run(self._inherit, file, parents)
        after = await aio.run(self._prepare, file, continues, earlier)
        self._file, self._rows_known = file, True
        if parents:
            await aio.run(lambda: file.cut_path.unlink(missing_ok=True))
            await aio.run(earlier.discard)
        # A subclass's own `write` may change the values, as by rounding them.
        elif event.resumed and self.write.__module__.startswith("trainbus."):
            self._redone = redone = RedoneSteps(event, earlier, file.column, self._drops_steps())
            await redone.begin(self._open_window(), after)
            await self._report(redone)

    def _inherit(self, file: RowFile, parents: Path) -> None:
        file.start()
        atomic_copy(parents, self.path)

    async def _end_comparison(self) -> None:
        if self._redone:
            self._redone.verdict["complete"] = True
            await self._report(self._redone)

    async def on_changed(self, event: Changed) -> None:
        """The event comes once the change is on record, and no later row is written before."""
        if event.kind == "lr":
            await self._end_comparison()

    def _prepare(self, file: RowFile, continues: bool, earlier: EarlierRows) -> int:
        """Cut the file back to the checkpoint if this run continues it, or else move it aside.

        Returns the step of the last `iter_end` row that is left, or 0.
        """
        if not (continues and self.path.is_file()):
            earlier.discard()
        if not continues:
            self._rows, self._reach, self._total_steps = 0, Reach(), None
            file.start()
            return 0
        found, self._reach, after = file.rewind(self._rows, self._reach, earlier, self._total_steps)
        if found < self._rows:
            logger.warning(
                "%s has %d of the %d rows written before this checkpoint. It goes on from there.",
                *(self.path, found, self._rows),
            )
        self._rows = found
        return after

    async def write(self, rows: list[Row]) -> None:
        self._file = self._file or self._format(self.path)
        await self._calls.write(self._file.add, rows)
        self._rows += len(rows)
        self._reach.add_rows(rows)
        if self._row_times:
            self._last_row = self._reach.step, self._row_times[-1]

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
        """Publish the verdict so far. A complete one ends the comparison."""
        verdict = redone.verdict.copy()
        self._reported_steps, self._reported_at = verdict["steps"], time.monotonic()
        if not (start := redone.start).rolled_back:
            await publish(ResumeCompared(start.step, start.epoch, self.path, verdict))
        if verdict["complete"]:
            self._redone = None
            await aio.run(redone.rows.discard)
        if verdict["difference"]:  # Last, since a warning can be set to raise.
            announce(verdict["difference"], redone.start)

    async def on_run_end(self, event: RunEnd) -> None:
        await super().on_run_end(event)
        if self._file:  # An edit since the last row may have dropped some.
            with contextlib.suppress(OSError):
                await self._calls.write(self._file.add, [])
        redone, self._redone = self._redone, None
        if redone:
            await self._report(redone)
            if event.final:
                await aio.run(redone.rows.discard)

    def on_closed(self, event: Closed) -> None:
        self._file, self._rows_known = None, False
        self._redone = None

    def state_dict(self) -> dict[str, Any]:
        if self._file:
            self._calls.sync(self._file.sync)
        state = super().state_dict()
        if self._rows_known:
            state["rows"], state["reach"] = self._rows, dataclasses.asdict(self._reach)
            if self._total_steps is not None:
                state["total_steps"] = self._total_steps
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._rows, self._rows_known = state.get("rows", 0), "rows" in state
        self._reach = Reach(**state.get("reach", {}))
        self._total_steps = state.get("total_steps")
