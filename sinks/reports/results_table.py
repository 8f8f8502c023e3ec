"""A table of best results that many runs share."""

import hashlib
import shutil
import uuid
import warnings
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from engine import RunEnd, RunStart
from sinks.control.monitor import Bests, Monitor
from sinks.logs.progress import say
from sinks.reports import spreadsheet
from sinks.support.files import Lock, StrPath, committed, fsync, resolve
from sinks.support.text import brief, printable

LOCK_SECONDS = 60.0


class ResultsTable(Bests):
    """When a run has finished, prints its best row by each monitor and adds it to a CSV file.

    A row holds that moment's epoch, step and metrics, then `extra`, `time` and `best_by`. Each is
    added once, whatever is killed or resumed. It all happens on the training thread, after the
    last step.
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
            str(name): value.tolist() if hasattr(value, "tolist") else value
            for name, value in (extra or {}).items()
        }
        if taken := self._extra.keys() & {"epoch", "step", "time", "best_by"}:
            raise ValueError(f"The table fills in {sorted(taken)} itself. Rename that in extra.")
        self.name = self._path.name
        self._notes = self._path.with_name(f".{self._path.name}.runs")
        self._run, self._writes = uuid.uuid4().hex, False

    def reset(self) -> None:
        super().reset()
        self._run = uuid.uuid4().hex

    def on_run_start(self, event: RunStart) -> None:
        super().on_run_start(event)
        self._writes = event.writes
        if self._writes:
            self._notes.mkdir(parents=True, exist_ok=True)  # Fail now if the place is not writable.

    def on_run_end(self, event: RunEnd) -> None:
        if not (self._writes and event.final) or event.failed:
            return
        now, rows = datetime.now().astimezone().isoformat(timespec="seconds"), {}
        for name in (each.name for each in self.monitors if each.name in self.rows):
            row = self.rows[name]
            scores = {key: value for key, value in row.items() if "/" in key}
            say(f"Best by {printable(name)}: epoch {row['epoch']}  {brief(scores)}")
            key = hashlib.sha256(f"{self._run} {row['step']} {name}".encode()).hexdigest()[:24]
            rows[key] = {**row, **self._extra, "time": now, "best_by": name}
        beside = self._path.with_name(f"{self._path.stem}.unmerged-{self._run[:8]}.csv")
        try:
            with Lock(self._notes / "lock").waiting(LOCK_SECONDS):
                self._add(rows)
        except (spreadsheet.Unclear, OSError) as error:
            with committed(beside) as partial:
                partial.write_bytes(spreadsheet.extend(b"", list(rows.values())))
            warnings.warn(
                f"{self._path} is unchanged, since {error}. The new rows are in {beside.name}. "
                "Mend the table and resume the finished run to add them.",
                stacklevel=2,
            )
        else:
            beside.unlink(missing_ok=True)

    def _add(self, rows: dict[str, dict[str, Any]]) -> None:
        """Commit the rows that are not in the table yet.

        A row's receipt names the draft that holds the row, and is written before that draft
        replaces the table. So the row is in exactly if it has a receipt whose draft is gone.
        """
        receipts = {key: self._notes / key for key in rows}
        new = [
            k
            for k, r in receipts.items()
            if not r.exists() or (self._notes / r.read_text()).exists()
        ]
        if not new:
            return
        old = b""
        if self._path.exists():
            with self._path.open("rb") as file:
                old = file.read(spreadsheet.MAX_BYTES + 1)
        draft = self._notes / f"{self._run}.draft"
        with committed(draft) as partial:
            partial.write_bytes(spreadsheet.extend(old, [rows[key] for key in new]))
            if old:
                shutil.copymode(self._path, partial)
        for key in new:
            with committed(receipts[key]) as partial:
                partial.write_text(draft.name)
        draft.replace(self._path)
        fsync(self._path.parent)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "run": self._run}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._run = state["run"]
