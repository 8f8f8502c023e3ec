"""A table of best results that many runs share."""

import hashlib
import os
import shutil
import uuid
import warnings
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from trainbus._common import aio
from trainbus._common.files import RECORD, StrPath, atomic_path, atomic_write, resolve
from trainbus._common.masking import masked
from trainbus._common.platform import Lock, fsync
from trainbus._common.text import as_text, brief, plain, printable
from trainbus.engine import RunEnd, RunStart
from trainbus.sinks.control.monitor import Bests, Monitor
from trainbus.sinks.support import changes, spreadsheet
from trainbus.sinks.support.console import say

LOCK_SECONDS = 60.0


class ResultsTable(Bests):
    """When a run has finished, prints its best row by each monitor and adds it to a CSV file.

    A row holds that moment's epoch, step and metrics, then `extra`, `time`, `best_by`, the `run`
    and how it `ended`. Each is added once, whatever is killed or resumed. It all happens on the
    training thread, after the last step.

    Args:
        path: The CSV file, which many runs may share.
        best: A `Monitor`, or several. Each gets a row.
        extra: More columns for these rows, such as the seed.

    Example:
        >>> from trainbus import Monitor, ResultsTable
        >>> table = ResultsTable("results.csv", best=Monitor("val/acc", "max"), extra={"seed": 0})
        >>> result = trainer.attach(table).fit(train_loader, epochs=2, evals=evals)
    """

    def __init__(
        self,
        path: StrPath,
        *,
        best: Monitor | Iterable[Monitor],
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(best)
        self._path = resolve(path)
        if not self.monitors:
            raise ValueError("ResultsTable needs a monitor, like best=[Monitor('val/acc', 'max')]")
        if self._path.is_dir() or self._path.suffix in (".xlsx", ".xls", ".ods"):
            raise ValueError(f"ResultsTable takes the path of a CSV file; got {path}")
        self._extra = {
            as_text(name): plain(value) for name, value in masked(dict(extra or {})).items()
        }
        if taken := self._extra.keys() & {"epoch", "step", "time", "best_by"}:
            raise ValueError(f"The table fills in {sorted(taken)} itself. Rename that in extra.")
        self.name = self._path.name
        self.outputs = ()  # It writes a file, but that belongs to many runs and is not mirrored.
        self._receipts = self._path.with_name(f".{self._path.name}.runs")
        self._run, self._writes = uuid.uuid4().hex, False

    def reset(self) -> None:
        super().reset()
        self._run = uuid.uuid4().hex

    def on_run_start(self, event: RunStart) -> None:
        super().on_run_start(event)
        self._writes, self._start = event.writes, event
        if self._writes:  # Fail now if the place is not writable.
            aio.retry(lambda: self._receipts.mkdir(parents=True, exist_ok=True))

    def on_run_end(self, event: RunEnd) -> None:
        super().on_run_end(event)
        if not (self._writes and event.final) or event.failed:
            return
        now, rows = datetime.now().astimezone().isoformat(timespec="seconds"), {}
        identity = self._run + changes.lineage(self._start)
        origin = {"run": self._run_name(), "ended": event.reason}
        for name in (m.name for m in self.monitors if m.name in self.rows):
            row = self.rows[name]
            scores = {key: value for key, value in row.items() if "/" in key}
            say(f"Best by {printable(name)}: epoch {row['epoch']}  {brief(scores)}")
            key = hashlib.sha256(f"{identity} {row['step']} {name}".encode()).hexdigest()[:24]
            rows[key] = {**row, **self._extra, "time": now, "best_by": name}
            rows[key] |= {
                column: cell for column, cell in origin.items() if column not in rows[key]
            }
        beside = self._path.with_name(f"{self._path.stem}.unmerged-{self._run[:8]}.csv")
        try:
            aio.retry(self._add_in_turn, rows)
        except (spreadsheet.AmbiguousTable, OSError) as error:
            aio.retry(atomic_write, beside, spreadsheet.extend(b"", list(rows.values())))
            warnings.warn(
                f"{self._path} is unchanged, since {error}. The new rows are in {beside.name}. "
                "Mend the table and resume the finished run to add them.",
                stacklevel=2,
            )
        else:
            aio.retry(lambda: beside.unlink(missing_ok=True))

    def _run_name(self) -> str:
        """The run's folder, or else another of its outputs, as seen from the table."""
        outputs = sorted(self._start.outputs, key=lambda path: not (path / RECORD).is_file())
        return os.path.relpath(outputs[0], self._path.parent) if outputs else self._run[:8]

    def _add_in_turn(self, rows: dict[str, dict[str, Any]]) -> None:
        with Lock(self._receipts / "lock", LOCK_SECONDS):
            self._add(rows)
            fsync(self._path.parent)

    def _add(self, rows: dict[str, dict[str, Any]]) -> None:
        """Commit the rows that are not in the table yet.

        The table cannot say which rows are ours, since people edit it. So the new table is written
        as a draft, then each new row gets a receipt file that names the draft, and then the draft
        is renamed over the table. That rename is atomic. So wherever a kill falls, a row is in the
        table exactly if it has a receipt and the draft that it names is gone.
        """
        new = [key for key in rows if not self._was_added(key)]
        if not new:
            return
        old = b""
        if self._path.exists():
            with self._path.open("rb") as file:
                old = file.read(spreadsheet.MAX_BYTES + 1)
        draft = self._receipts / f"{self._run}.draft"
        with atomic_path(draft) as partial:
            partial.write_bytes(spreadsheet.extend(old, [rows[key] for key in new]))
            if old:
                shutil.copymode(self._path, partial)
        for key in new:
            atomic_write(self._receipts / key, draft.name.encode())
        draft.replace(self._path)

    def _was_added(self, key: str) -> bool:
        receipt = self._receipts / key
        return receipt.exists() and not (self._receipts / receipt.read_text()).exists()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "run": self._run}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._run = state["run"]
