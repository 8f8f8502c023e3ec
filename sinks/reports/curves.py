"""A run's log as curves and bests, kept up with the file by reading only what is new."""

import codecs
import contextlib
import json
import math
import os
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainbus.sinks.reports.skimming import skim
from trainbus.sinks.support.rows import Row, is_better, is_rate, read_rows

SAMPLE_BYTES = 1024
"""If the file still has these last bytes at their place, it has only grown."""
SAMPLED = 0.25
"""A skimmed log's evenly spaced rows come to this share of `most_bytes`."""
FORGOTTEN = 1e-9
"""Smoothing passes over the rows whose weight has fallen below this."""


class Thinned(NamedTuple):
    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    means: NDArray[np.float64] | None
    """If points were left out, the mean of the stretch that each kept one stands for."""
    rows: int


class Curve:
    """One thread may add to it while others read."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        """That of its first row. The value in an `iter_end` row is a mean, unless it is a rate."""
        self.steps, self.values = array("q"), array("d")

    def with_points(self, points: Mapping[int, float]) -> "Curve":
        """A copy that also has these values, by step."""
        joined, copy = (
            dict(zip(self.steps, self.values, strict=False)) | dict(points),
            Curve(self.kind),
        )
        copy.steps.extend(sorted(joined))
        copy.values.extend(joined[step] for step in copy.steps)
        return copy

    def thinned(self, most: int, first: float = -math.inf, last: float = math.inf) -> Thinned:
        """About `most` points of a range and its two neighbours.

        Each stretch keeps its lowest, its highest and its first NaN, so no spike or gap is lost.
        """
        count = len(self.values)
        low = max(bisect_left(self.steps, first, 0, count) - 1, 0)
        high = min(bisect_right(self.steps, last, 0, count) + 1, count)
        steps, values = np.array(self.steps[low:high]), np.array(self.values[low:high])
        if len(steps) <= most:
            return Thinned(steps, values, None, len(steps))
        width = -(-len(steps) // (most // 2))
        stretches = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
        finite, starts = np.isfinite(stretches), np.arange(len(stretches)) * width
        lowest = np.where(finite, stretches, np.inf).argmin(1)
        highest = np.where(finite, stretches, -np.inf).argmax(1)
        gaps = (starts + finite.argmin(1))[~finite.all(1)]
        kept = np.unique(
            np.concatenate([starts + lowest, starts + highest, gaps, [0, len(steps) - 1]])
        )
        with np.errstate(invalid="ignore", over="ignore"):
            means = np.where(finite, stretches, 0).sum(1) / finite.sum(1)
        return Thinned(steps[kept], values[kept], means[kept // width], len(steps))

    def smoothed(self, steps: Sequence[int], weight: float) -> NDArray[np.float64]:
        """The exponential mean of all rows up to each of these steps. It passes over NaN."""
        weights = weight ** np.arange(math.ceil(math.log(FORGOTTEN, weight)))[::-1]
        means = []
        for step in steps:
            end = bisect_right(self.steps, step, 0, len(self.values))
            recent = np.frombuffer(self.values[max(end - len(weights), 0) : end])
            finite = np.isfinite(recent)
            shares = weights[-len(recent) :][finite]
            means.append(recent[finite] @ (shares / shares.sum()) if finite[-1] else recent[-1])
        return np.array(means)


class Curves:
    def __init__(self, monitors: Sequence[Mapping[str, Any]]) -> None:
        """The monitors are as `run.json` has them."""
        self.monitors = monitors
        self.by_name: dict[str, Curve] = {}
        self.bests: dict[str, dict[str, float]] = {}
        """For each monitor, the epoch, the step and the value of its best moment."""
        self.windows = array("q")
        """The step of each `iter_end` row."""
        self.epoch_ends: list[tuple[int, int]] = []
        self.step = self.epoch = 0
        self.skipped = 0
        """How many training rows were passed over, in a log that was skimmed."""

    def add(self, rows: Iterable[Row]) -> None:
        """Each row loses its `event`, `step` and `epoch`, which spares a copy of a long log."""
        curves = self.by_name
        for row in rows:
            kind, step, epoch = row.pop("event"), row.pop("step"), row.pop("epoch")
            if kind == "iter_end":
                self.windows.append(step)
            else:
                self._judge(kind, step, epoch, row)
                row = {k: v for k, v in row.items() if self._is_its_own(kind, k, step)}
            for name, value in row.items():
                curve, number = curves.get(name) or Curve(kind), float(value)
                curve.steps.append(step)
                curve.values.append(number)
                curves[name] = curve
            self.step, self.epoch = step, epoch

    def _judge(self, kind: str, step: int, epoch: int, row: Row) -> None:
        """A `train/...` metric counts at an epoch's end, and any other at a validation."""
        if kind == "epoch_end":
            self.epoch_ends.append((step, epoch))
        for monitor in self.monitors:
            name, mode = monitor["name"], monitor["mode"]
            if name in row and (kind == "epoch_end") == name.startswith("train/"):
                best = self.bests.get(name, {}).get(name, math.inf if mode == "min" else -math.inf)
                rule = monitor.get("min_delta", 0), monitor.get("ties", "first")
                if is_better(value := float(row[name]), best, mode, *rule):
                    self.bests[name] = {"epoch": epoch, "step": step, name: value}

    def _is_its_own(self, kind: str, name: str, step: int) -> bool:
        """An epoch's row repeats the training means and the validation, and may add more."""
        curve = self.by_name.get(name)
        if is_rate(name):
            return False
        if kind == "val_end" or curve is None:
            return True
        return curve.steps[-1] < step and not (
            name.startswith("train/") and curve.kind == "iter_end"
        )


class LogTail:
    def __init__(self, path: Path, most_bytes: float = math.inf) -> None:
        """A log of more than `most_bytes` is skimmed, between its first and its last rows."""
        self._path, self._most_bytes = path, most_bytes
        self._start_over(())

    def _start_over(self, monitors: Sequence[Mapping[str, Any]]) -> None:
        self._curves, self._offset, self._last_bytes = Curves(monitors), 0, b""

    def read(self, monitors: Sequence[Mapping[str, Any]]) -> Curves:
        """A log that was cut back or replaced is read again from its start."""
        if monitors != self._curves.monitors or not self._path.exists():
            self._start_over(monitors)
        try:
            with contextlib.suppress(FileNotFoundError):
                self._read_on()
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            self._start_over(monitors)
            raise ValueError(f"{self._path} is damaged, or was not written by JsonlLog") from error
        return self._curves

    def _read_on(self) -> None:
        with self._path.open("rb") as file:
            is_utf8 = json.detect_encoding(file.read(4)).startswith("utf-8")
            file.seek(self._offset - len(self._last_bytes))
            if not is_utf8 or file.read(len(self._last_bytes)) != self._last_bytes:
                self._start_over(self._curves.monitors)
                file.seek(0)
            if not is_utf8:  # An editor has saved it so.
                return self._curves.add(read_rows(self._path))
            size = os.fstat(file.fileno()).st_size
            while data := file.read(1 << 20) + file.readline():
                whole = data[: data.rfind(b"\n") + 1]
                with contextlib.suppress(ValueError):  # An editor may leave the last line unended.
                    json.loads(data[len(whole) :])
                    whole = data
                if size > self._most_bytes and 0 < self._offset < size - 2 * len(data):
                    lines, skipped = skim(whole, math.ceil(size / self._most_bytes / SAMPLED))
                    self._curves.skipped += skipped
                else:
                    lines = whole.removeprefix(codecs.BOM_UTF8).splitlines()
                rows = b",".join(line for line in lines if line.strip())
                self._curves.add(json.loads(b"[%s]" % rows))
                self._offset += len(whole)
                self._last_bytes = (self._last_bytes + whole[-SAMPLE_BYTES:])[-SAMPLE_BYTES:]
                if len(whole) < len(data):  # The run is in the middle of that line.
                    return
