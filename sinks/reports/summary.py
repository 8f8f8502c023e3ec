"""Reads a run folder, whether its run has finished, is live or has crashed."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sinks.checkpoints.store import WEIGHTS, WHOLE, Store
from sinks.control.monitor import Monitor
from sinks.logs.jsonl import read_rows
from sinks.logs.verdict import describe
from sinks.reports.curves import Curve, Curves
from sinks.reports.record import read_record
from sinks.support.files import StrPath, resolve
from sinks.support.layout import CHECKPOINTS, LOG
from sinks.support.timing import TimeSpent, time_spent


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
        """That of the last attempt which trained. One that found the run over used nothing."""
        attempts = self.record["attempts"]
        trained = [each for each in attempts if each.get("end", {}).get("step") != each["step"]]
        return dict((trained or attempts)[-1]["config"])

    @property
    def changes(self) -> list[tuple[int, str, str]]:
        """The step, kind and text of each entry of the journal."""
        return [(x["step"], x["kind"], x["text"]) for x in self.record.get("changes", ())]

    @property
    def total_steps(self) -> int | None:
        """None if that is not known, or the run has ended for good."""
        total: int | None = self.record["attempts"][-1].get("total_steps")
        return None if self.ending.get("final") else total

    @property
    def speed(self) -> float | None:
        """The steps a second of the live attempt, once it has logged a row of its own."""
        attempt = self.record["attempts"][-1]
        with contextlib.suppress(OSError, KeyError):
            seconds = (self.folder / LOG).stat().st_mtime - attempt["time"]["began"]
            if self.status == "live" and self.step > attempt["step"] and seconds > 0:
                return float((self.step - attempt["step"]) / seconds)
        return None

    @property
    def scores(self) -> dict[str, float]:
        """What `RunFolder.add_scores` has recorded since the last `fit` began."""
        return {name: float(value) for name, value in self.record.get("scores", {}).items()}

    @property
    def latest(self) -> dict[str, float]:
        """The last value of each curve. An earlier attempt's clock readings are left out."""
        began = self.record["attempts"][-1]["step"]
        return {
            name: values[-1]
            for name, (steps, values) in self.curves.items()
            if steps[-1] > began or not name.startswith("time/")
        }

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


def summarise(folder: StrPath, curves: Curves | None = None) -> Summary:
    """`curves` stands for the log, if that has been read already."""
    folder = resolve(folder)
    store = Store(folder / CHECKPOINTS)
    record = read_record(folder)
    live = "end" not in record["attempts"][-1] and store.lock.is_taken()
    if not live:
        record = read_record(folder)  # It may have ended this moment.
    if end := record["attempts"][-1].get("end"):
        status = "failed" if end["failed"] else "finished" if end["final"] else "stopped"
        diverged = end.get("ruined") or end["reason"].startswith("diverged")
        status = "diverged" if diverged and not end["failed"] else status
    else:
        status = "live" if live else "crashed"
    if curves is None:
        curves = Curves(monitors_of(record))
        curves.add(read_rows(folder / LOG) if (folder / LOG).exists() else ())
    files = [*store.files(WHOLE).values(), *store.files(WEIGHTS).values(), *store.shared_files()]
    where = curves.step, curves.epoch
    return Summary(folder, record, status, *where, dict(curves.by_name), curves.bests.rows, files)


def monitors_of(record: dict[str, Any]) -> list[Monitor]:
    return [Monitor(**options) for options in record["best"]]
