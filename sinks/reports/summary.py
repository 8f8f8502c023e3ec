"""Reads a run folder, whether its run has finished, is live or has crashed."""

import contextlib
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainbus._common.files import CHECKPOINTS, LOCK, LOG, MEDIA, StrPath, resolve
from trainbus._common.platform import is_locked
from trainbus._common.text import brief, pace, printable
from trainbus.sinks.reports.curves import Curve, Curves, LogTail
from trainbus.sinks.reports.differences import changes_between, made_with
from trainbus.sinks.reports.record import attempts_that_trained, read_points, read_record, status_of
from trainbus.sinks.reports.samples import media_files
from trainbus.sinks.support.console import describe_best
from trainbus.sinks.support.time_spent import TimeSpent, time_spent
from trainbus.sinks.support.verdict import describe

_CELL = re.compile(r"(.*)/\d+/\d+")


@dataclass
class Summary:
    """What `run.json`, the log and the checkpoint folder say of a run."""

    folder: Path
    record: dict[str, Any]
    status: str
    log: Curves
    checkpoints: list[Path]

    def __post_init__(self) -> None:
        self.step, self.epoch, self.bests = self.log.step, self.log.epoch, dict(self.log.bests)
        self.monitors: dict[str, str] = {each["name"]: each["mode"] for each in self.record["best"]}
        if "best" in self.ending:  # The log may have a better score whose weights were not saved.
            ended = self.ending["best"].items()
            self.bests = {k: self.best_row(k, *v) for k, v in ended if k in self.monitors}
        self.curves = dict(self.log.by_name)
        self.added_later = read_points(self.folder)
        for name, points in self.added_later.items():
            self.curves[name] = (self.curves.get(name) or Curve("val_end")).with_points(points)
        cells = {name: match[1] for name in self.curves if (match := _CELL.fullmatch(name))}
        pictured = {each.name for each in media_files(self.folder / MEDIA)} if cells else ()
        self.cells = {k: v for k, v in cells.items() if v in pictured and k not in self.monitors}
        """The curves that are cells of a logged matrix, with that matrix's name."""

    def best_row(self, name: str, value: float, step: int) -> dict[str, float]:
        """An entry of `bests`, with the epoch of that step."""
        if (logged := self.log.bests.get(name)) and logged["step"] == step:
            return logged
        epoch = next((epoch for end, epoch in self.log.epoch_ends if end >= step), self.epoch)
        return {"epoch": epoch, "step": step, name: float(value)}

    def is_inherited(self, step: float) -> bool:
        """Whether the run was forked from another at this step or later."""
        return bool(step <= self.record.get("parent", {"step": -1})["step"])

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
        """That of the last attempt which trained."""
        return dict((attempts_that_trained(self.record) or self.record["attempts"])[-1]["config"])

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
            name: curve.values[-1]
            for name, curve in self.curves.items()
            if curve.steps[-1] > began or not name.startswith("time/")
        }

    @property
    def resumes(self) -> list[tuple[int, str]]:
        """For each resume, its step, and what its redone steps showed and what had changed."""
        found, before = [], None
        for number, attempt in enumerate(self.record["attempts"]):
            now = attempt.get("made_with")
            changes: list[str] = changes_between(before, now) if before and now else []
            before = now or before
            if number or "verified" in attempt:
                words = "; ".join([describe(attempt.get("verified")), *changes])
                found.append((attempt["step"], words))
        return found

    @property
    def origin(self) -> list[tuple[str, str]]:
        """What the run was made with, as titles and texts."""
        if not (made := made_with(self.record)):
            return []
        code = made.get("commit", "")[:10]
        if code and (files := list(made.get("files", ()))):
            more = f" and {len(files) - 5} more" * (len(files) > 5)
            code += f", with edits to {', '.join(files[:5])}{more}"
            code += f" (in {made['edits']})" if "edits" in made else ""
        first = self.record["attempts"][0].get("made_with", {})
        return [
            ("commit", code),
            ("seed", str(first.get("seed", ""))),
            ("hardware", ", ".join(f"{k}: {v}" for k, v in made["hardware"].items())),
            ("packages", ", ".join(f"{k} {v}" for k, v in made["packages"].items())),
        ]

    @cached_property
    def time(self) -> TimeSpent:
        return time_spent(self.record["attempts"], live=self.is_live)


def summarise(folder: StrPath, tail: LogTail | None = None) -> Summary:
    """With a `tail` that has been used for this folder before, only the new rows are read."""
    folder = resolve(folder)
    record, saves = read_record(folder), folder / CHECKPOINTS
    is_open = "end" not in record["attempts"][-1]
    live = is_open and is_locked(saves / LOCK)
    if is_open and not live:
        record = read_record(folder)  # It may have ended this moment, or have started again.
    log = (tail or LogTail(folder / LOG)).read(record["best"])
    kinds = ("step-*.pt", "best-*.pt", "frozen-*.tensors")
    files = [path for kind in kinds for path in sorted(saves.glob(kind), reverse=True)]
    return Summary(folder, record, status_of(record, live)[0], log, files)


MAX_CHANGES = 20


def overview(run: Summary, speed: float | None) -> list[tuple[str, str]]:
    """Each line's title and text."""
    total = run.total_steps
    bests = (
        describe_best(name, row) + " (inherited)" * run.is_inherited(row["step"])
        for name, row in run.bests.items()
    )
    lines: list[tuple[str, object]] = [
        ("run", run.folder),
        ("status", run.status_in_full),
        ("first NaN", _first_bad_loss(run) if run.status == "diverged" else ""),
        ("logged to", f"step {run.step:,}{f' of {total:,}' if total else ''}, epoch {run.epoch}"),
        ("speed", ", ".join(pace(speed, run.step, total)) if speed else ""),
        ("last logged", brief({k: v for k, v in run.latest.items() if k not in run.cells})),
        ("best", ", ".join(bests)),
        ("scores", brief(run.scores)),
        ("checkpoints", " ".join(path.name for path in run.checkpoints)),
        ("time", run.time if run.time.total else ""),
        ("", run.time.remedy),
        ("config", "  ".join(f"{name}={value}" for name, value in run.config.items())),
        *run.origin,
    ]
    lines += [("resumed", f"from step {step:,}: {words}") for step, words in run.resumes]
    if (earlier := len(run.changes) - MAX_CHANGES) > 0:
        lines.append(("changed", f"{earlier:,} times before these, which the journal has"))
    lines += [("changed", f"at step {n:,}: {text}") for n, _, text in run.changes[-MAX_CHANGES:]]
    return [(title, printable(value)) for title, value in lines if value]


def _first_bad_loss(run: Summary) -> str:
    """A row of the log holds the mean of the steps since the row before."""
    curve, before = run.curves.get("train/loss"), 0
    for step, value in zip(curve.steps, curve.values, strict=False) if curve else ():
        if not math.isfinite(value):
            steps = f"step {step:,}" if step == before + 1 else f"steps {before + 1:,} to {step:,}"
            return f"in train/loss of {steps}. trainer.explain(STEP, ...) looks for the cause."
        before = step
    return ""
