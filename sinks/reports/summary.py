"""Reads a run folder, whether its run has finished, is live or has crashed."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import EpochEnd, ValEnd
from sinks.checkpoints.store import WEIGHTS, WHOLE, Store
from sinks.control.monitor import Bests, Monitor
from sinks.logs.jsonl import read_rows
from sinks.logs.verdict import describe
from sinks.logs.windows import is_rate
from sinks.reports.record import read_record
from sinks.support.files import StrPath, resolve
from sinks.support.layout import CHECKPOINTS, LOG
from sinks.support.timing import TimeSpent, time_spent

Curve = tuple[list[int], list[float]]


@dataclass
class Summary:
    """What `run.json`, the log and the checkpoint folder say of a run."""

    folder: Path
    record: dict[str, Any]
    status: str
    step: int
    epoch: int
    curves: dict[str, Curve]
    """Steps and values: the log's windows for training, and each validation."""
    bests: dict[str, dict[str, float]]
    """For each monitor, the epoch, step and monitored values of its best moment."""
    checkpoints: list[Path]

    @property
    def ending(self) -> dict[str, Any]:
        return self.record["attempts"][-1].get("end") or {}

    @property
    def config(self) -> dict[str, Any]:
        return dict(self.record["attempts"][-1]["config"])

    @property
    def scores(self) -> dict[str, float]:
        """What `RunFolder.add_scores` has recorded since the last `fit` began."""
        return {name: float(value) for name, value in self.record.get("scores", {}).items()}

    @property
    def latest(self) -> dict[str, float]:
        return {name: values[-1] for name, (_, values) in self.curves.items()}

    @property
    def resumes(self) -> list[tuple[int, str]]:
        """For each resume, its step and what the comparison of its redone steps found."""
        return [
            (attempt["step"], describe(attempt.get("verified")))
            for number, attempt in enumerate(self.record["attempts"])
            if number or "verified" in attempt
        ]

    @property
    def time(self) -> TimeSpent:
        return time_spent(self.record["attempts"], live=self.status == "live")


def summarise(folder: StrPath) -> Summary:
    folder = resolve(folder)
    record, store = read_record(folder), Store(folder / CHECKPOINTS)
    end = record["attempts"][-1].get("end")
    if end:
        status = "failed" if end["failed"] else "finished" if end["final"] else "stopped"
        status = "diverged" if end.get("ruined") and not end["failed"] else status
    else:
        status = "live" if store.lock.is_taken() else "crashed"

    bests = Bests(Monitor(**options) for options in record["best"])
    curves: dict[str, Curve] = defaultdict(lambda: ([], []))
    step = epoch = 0
    for row in read_rows(folder / LOG) if (folder / LOG).exists() else ():
        kind, step, epoch = row.pop("event"), row.pop("step"), row.pop("epoch")
        for name, value in row.items():
            if kind == "iter_end" or (kind == "val_end" and not is_rate(name)):
                steps, values = curves[name]
                steps.append(step)
                values.append(float(value))
        if kind != "iter_end":
            # A monitored metric that the row lacks counts as NaN, which is never a best.
            metrics = {m.name: float(row.get(m.name, math.nan)) for m in bests.monitors}
            bests.on_val_end((ValEnd if kind == "val_end" else EpochEnd)(step, epoch, metrics))
    files = [*store.files(WHOLE).values(), *store.files(WEIGHTS).values(), *store.shared_files()]
    return Summary(folder, record, status, step, epoch, dict(curves), bests.rows, files)
