"""Reads a run folder, whether its run has finished, is live or has crashed."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import EpochEnd, ValEnd
from sinks.checkpoints.store import WEIGHTS, WHOLE, Store
from sinks.control.monitor import Bests, Monitor
from sinks.logs.jsonl import read_rows
from sinks.logs.windows import Row, is_rate
from sinks.reports.record import read_record, status_of
from sinks.support.console import describe_best
from sinks.support.files import CHECKPOINTS, LOG, StrPath, resolve
from sinks.support.text import brief, pace, printable
from sinks.support.timing import TimeSpent, time_spent
from sinks.support.verdicts import describe

Curve = tuple[list[int], list[float]]
Arrays = tuple[NDArray[np.int64], NDArray[np.float64]]


class Curves:
    def __init__(self, monitors: Iterable[Monitor]) -> None:
        self.by_name: dict[str, Curve] = defaultdict(lambda: ([], []))
        """Steps and values: the log's windows for training, and each validation."""
        self.bests = Bests(monitors)
        self.step = self.epoch = 0

    def add(self, rows: Iterable[Row]) -> None:
        """Each row loses its `event`, `step` and `epoch`, which spares a copy of a long log."""
        for row in rows:
            kind, self.step, self.epoch = row.pop("event"), row.pop("step"), row.pop("epoch")
            for name, value in row.items():
                if kind == "iter_end" or _is_its_own(kind, name, self.by_name, self.step):
                    steps, values = self.by_name[name]
                    steps.append(self.step)
                    values.append(float(value))
            if kind != "iter_end":
                # A monitored metric that the row lacks counts as NaN, which is never a best.
                metrics = {m.name: float(row.get(m.name, math.nan)) for m in self.bests.monitors}
                event = (ValEnd if kind == "val_end" else EpochEnd)(self.step, self.epoch, metrics)
                self.bests.on_val_end(event)


def _is_its_own(kind: str, name: str, curves: dict[str, Curve], step: int) -> bool:
    """An epoch's row repeats the training means and the validation. It may add logged numbers."""
    if is_rate(name) or (kind == "epoch_end" and name.startswith("train/")):
        return False
    return kind == "val_end" or name not in curves or curves[name][0][-1] < step


def thinned(curve: Curve | Arrays, most: int) -> Arrays:
    """About `most` of its points: the lowest and highest of each stretch, so no spike is lost."""
    steps, values = np.array(curve[0], np.int64), np.array(curve[1], np.float64)
    if len(steps) <= most:
        return steps, values
    width = -(-len(steps) // (most // 2))
    stretches = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = np.arange(len(stretches)) * width
    picks = [starts + stretches.argmin(1), starts + stretches.argmax(1), [0, len(steps) - 1]]
    kept = np.unique(np.concatenate(picks))
    return steps[kept], values[kept]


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
    def is_live(self) -> bool:
        return self.status in ("live", "stalled")

    @property
    def status_in_full(self) -> str:
        return status_of(self.record, self.is_live)[1]

    @property
    def failures(self) -> list[tuple[int, int, str]]:
        """For each failed attempt, its number, its last whole step and its traceback."""
        ends = enumerate((attempt.get("end") or {} for attempt in self.record["attempts"]), 1)
        return [(n, end["step"], end["traceback"]) for n, end in ends if "traceback" in end]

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
        return time_spent(self.record["attempts"], live=self.is_live)


def summarise(folder: StrPath, curves: Curves | None = None) -> Summary:
    """`curves` stands for the log, if that has been read already."""
    folder = resolve(folder)
    store = Store(folder / CHECKPOINTS)
    record = read_record(folder)
    live = "end" not in record["attempts"][-1] and store.lock.is_taken()
    if not live:
        record = read_record(folder)  # It may have ended this moment.
    status, _ = status_of(record, live)
    if curves is None:
        curves = Curves(monitors_of(record))
        curves.add(read_rows(folder / LOG) if (folder / LOG).exists() else ())
    files = [*store.files(WHOLE).values(), *store.files(WEIGHTS).values(), *store.shared_files()]
    where = curves.step, curves.epoch
    return Summary(folder, record, status, *where, dict(curves.by_name), curves.bests.rows, files)


def monitors_of(record: dict[str, Any]) -> list[Monitor]:
    return [Monitor(**options) for options in record["best"]]


MAX_CHANGES = 20


def overview(run: Summary, speed: float | None) -> list[tuple[str, str]]:
    """Each line's title and text."""
    total = run.total_steps
    lines: list[tuple[str, object]] = [
        ("run", run.folder),
        ("status", run.status_in_full),
        ("logged to", f"step {run.step:,}{f' of {total:,}' if total else ''}, epoch {run.epoch}"),
        ("speed", ", ".join(pace(speed, run.step, total)) if speed else ""),
        ("last logged", brief(run.latest)),
        ("best", ", ".join(describe_best(name, row) for name, row in run.bests.items())),
        ("scores", brief(run.scores)),
        ("checkpoints", " ".join(path.name for path in run.checkpoints)),
        ("time", run.time if run.time.total else ""),
        ("", run.time.remedy),
        ("config", "  ".join(f"{name}={value}" for name, value in run.config.items())),
    ]
    lines += [("resumed", f"from step {step:,}: {words}") for step, words in run.resumes]
    if (earlier := len(run.changes) - MAX_CHANGES) > 0:
        lines.append(("changed", f"{earlier:,} times before these, which the journal has"))
    lines += [("changed", f"at step {n:,}: {text}") for n, _, text in run.changes[-MAX_CHANGES:]]
    return [(title, printable(value)) for title, value in lines if value]
