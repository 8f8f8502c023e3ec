"""A log's rows as curves and bests."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from engine import EpochEnd, ValEnd
from sinks.control.monitor import Bests, Monitor
from sinks.logs.windows import Row, is_rate

Curve = tuple[list[int], list[float]]
Arrays = tuple[NDArray[np.int64], NDArray[np.float64]]


class Curves:
    def __init__(self, monitors: Iterable[Monitor]) -> None:
        self.by_name: dict[str, Curve] = defaultdict(lambda: ([], []))
        """Steps and values: the log's windows for training, and each validation."""
        self.bests = Bests(monitors)
        self.step = self.epoch = 0

    def add(self, rows: Iterable[Row]) -> None:
        """It takes the rows apart."""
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
