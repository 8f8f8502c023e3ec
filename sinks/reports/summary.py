"""Reads a run folder, whether its run has finished, is live or has crashed."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sinks.checkpoints.store import WEIGHTS, WHOLE, Store
from sinks.control.monitor import Monitor
from sinks.logs.jsonl import read_rows
from sinks.support.files import StrPath, resolve

RECORD, LOG, REPORT = "run.json", "log.jsonl", "report.html"
CHECKPOINTS, PREDICTIONS = "checkpoints", "predictions"
RECORD_FORMAT = 1

Curve = tuple[list[int], list[float]]


@dataclass
class Summary:
    folder: Path
    record: dict[str, Any]
    status: str
    step: int
    epoch: int
    curves: dict[str, Curve]
    """Steps and values: the log's windows for training, and each validation."""
    bests: dict[str, dict[str, Any]]
    checkpoints: list[Path]

    @property
    def ending(self) -> dict[str, Any]:
        return self.record["attempts"][-1].get("end") or {}

    @property
    def latest(self) -> dict[str, float]:
        return {name: values[-1] for name, (_, values) in self.curves.items()}

    @property
    def waits(self) -> dict[str, float]:
        """Added up over all attempts that lived to report them, longest first."""
        total: dict[str, float] = defaultdict(float)
        for attempt in self.record["attempts"]:
            for name, seconds in attempt.get("end", {}).get("waits", {}).items():
                total[name] += seconds
        return dict(sorted(total.items(), key=lambda item: -item[1]))


def read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).is_file():
        raise FileNotFoundError(f"{folder} has no {RECORD}. Name a folder that RunFolder wrote.")
    record: dict[str, Any] = json.loads((folder / RECORD).read_bytes())
    if record["format"] > RECORD_FORMAT:
        raise ValueError(
            f"{folder / RECORD} has the newer format {record['format']}. Upgrade trainbus."
        )
    return record


def summarise(folder: StrPath) -> Summary:
    folder = resolve(folder)
    record, store = read_record(folder), Store(folder / CHECKPOINTS)
    end = record["attempts"][-1].get("end")
    if end:
        status = "failed" if end["failed"] else "finished" if end["final"] else "stopped"
    else:
        status = "live" if store.lock.is_taken() else "crashed"

    watched = [Monitor(**each) for each in record["best"]]
    curves: dict[str, Curve] = defaultdict(lambda: ([], []))
    bests: dict[str, dict[str, Any]] = {}
    step = epoch = 0
    for row in read_rows(folder / LOG) if (folder / LOG).exists() else ():
        kind, step, epoch = row.pop("event"), row.pop("step"), row.pop("epoch")
        if kind != "epoch_end":
            for name, value in row.items():
                if kind == "iter_end" or name.partition("/")[0] != "lr":
                    steps, values = curves[name]
                    steps.append(step)
                    values.append(float(value))
        if kind != "iter_end":
            for monitor in watched:
                if (kind == "epoch_end") == monitor.name.startswith("train/"):
                    value = float(row.get(monitor.name, math.nan))
                    if monitor.better(
                        value, bests.get(monitor.name, {}).get("value", monitor.worst)
                    ):
                        bests[monitor.name] = {"value": value, "epoch": epoch, "step": step}
    files = [*store.files(WHOLE).values(), *store.files(WEIGHTS).values()]
    return Summary(folder, record, status, step, epoch, dict(curves), bests, files)
