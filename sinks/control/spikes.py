"""Rolls a run back over the batches that made its loss jump."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainbus._common.checks import require_count, require_number
from trainbus.engine import IterEnd, Rollback, RunStart, Stop
from trainbus.sinks.support import changes

WINDOW = 100
"""How many earlier values a value is compared with."""
LEVEL_STEPS = 10
"""The level of the curve is the median of this many values."""
SPARE = 64
"""Extra values to keep. With late metrics, a checkpoint may hold some that a resume drops."""
LEAST_RISE, LEAST_OF_PEAK = 0.5, 0.1
"""A spike rises above the level by at least these shares of the level and of the run's peak."""
SURE_RISE = 10.0
"""A value this many times the run's peak is a spike, however noisy the curve."""


class Point(NamedTuple):
    step: int
    value: float
    weight: float
    peak: float
    """The largest absolute value up to this step."""


class RollBackOnSpike:
    """Rolls back over the steps that lead to a spike or a non-finite value, and trains on.

    A spike is higher than each of the last 100 values. It rises above their latest level by half
    that level, by a tenth of the run's highest value, and by `threshold` times their noise. Ten
    times the run's highest value is always a spike. This subscriber never syncs the device. It
    needs a `RunFolder` or `Checkpoints`, which then also save step 0.

    Args:
        name: A metric of every training step, such as "train/grad_norm".
        skip: How many steps' batches to skip, up to and including the spike's.
        tries: How many roll-backs to try for one spike. After that the run stops, and the bad
            weights are not saved.
        threshold: In standard deviations of the noise. With `math.inf`, only values that are not
            finite count.

    Example:
        >>> from trainbus import RollBackOnSpike, RunFolder
        >>> trainer = trainer.attach(RunFolder("runs/guarded"), RollBackOnSpike(skip=2))
        >>> result = trainer.fit(train_loader, epochs=2)
    """

    def __init__(
        self, name: str = "train/loss", *, skip: int = 1, tries: int = 3, threshold: float = 8.0
    ) -> None:
        if not (isinstance(name, str) and name.startswith("train/")):
            raise ValueError(f'name is a metric of the step, like "train/loss"; got {name!r}')
        require_count("skip", skip)
        require_count("tries", tries)
        if threshold != math.inf:
            require_number("threshold", threshold)
        self.name, self._skip, self._tries, self._threshold = name, skip, tries, threshold
        self.rollback_reach = tries * (skip - 1) + 1
        self._points: list[Point] = []
        self._since: int | None = None
        """The first step that this guard watched. Checkpoints are kept for it from there on."""

    def on_run_start(self, event: RunStart) -> None:
        self._points = [each for each in self._points if each.step <= event.step]
        if self._since is None or self._since > event.step:
            self._since = event.step
        self._earliest = max(self._since, changes.earliest_return(event)) + 1
        self._furthest = self._tried = 0
        for entry in event.journal:
            if entry.kind == "rollback":
                last = entry.details["last"]
                self._tried = 1 if last > self._furthest else self._tried + 1
                self._furthest = max(self._furthest, last)
            elif entry.kind in ("lr", "settings", "fork") and not entry.by_handler:
                self._tried = 0  # Someone has tried a remedy.

    def on_iter_end(self, event: IterEnd) -> Rollback | Stop | None:
        points, step = self._points, event.step
        if self.name not in event.metrics:
            if event.metrics and not (points or event.metrics.get("train/skipped")):
                raise ValueError(
                    f"RollBackOnSpike finds no {self.name!r}. There are {list(event.metrics)}."
                )
            return None
        value, weight = event.metrics[self.name], event.counts.get(self.name, 1)
        if math.isfinite(value) and not is_spike(points[-WINDOW:], value, weight, self._threshold):
            points.append(
                Point(step, value, weight, max(abs(value), points[-1].peak if points else 0))
            )
            del points[: -WINDOW - SPARE]
            return None
        reason = f"{self.name} was {value:.4g} at step {step:,}"
        reason += f", after {points[-1].value:.4g}" if points else ""
        if step <= self._furthest and self._tried >= self._tries:
            reason += f", and {self._tries} roll-backs did not help"
            if not math.isfinite(value):  # A NaN gradient shows only in the next step's loss.
                reason += ". If the harm is done a step earlier, raise skip="
                reason += " or pass Backprop(skip_nonfinite=True)"
            return Stop(f"diverged: {reason}", save=False, blames=step)
        kept_for = min(step, self._furthest - self.rollback_reach + 1)
        return Rollback(max(step - self._skip + 1, self._earliest, kept_for), step, reason)

    def state_dict(self) -> dict[str, Any]:
        return {"points": [list(each) for each in self._points], "since": self._since}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._points, self._since = [Point(*each) for each in state["points"]], state["since"]


def is_spike(before: Sequence[Point], value: float, weight: float, threshold: float) -> bool:
    values = [each.value for each in before]
    if not values or value <= max(values) or threshold == math.inf:
        return False
    # A few values say little, and a small batch is noisier than the others.
    smaller = math.sqrt(max(1.0, statistics.median(each.weight for each in before) / weight))
    peak, doubt = before[-1].peak, max(1.0, 4 / len(values)) * smaller
    if value > peak > 0 and math.log(value / peak) > doubt * math.log(SURE_RISE):
        return True
    if len(values) < LEVEL_STEPS:
        return False
    level = statistics.median(values[-LEVEL_STEPS:])
    if value - level <= smaller * max(LEAST_RISE * abs(level), LEAST_OF_PEAK * peak):
        return False
    values.append(value)
    if min(values) > 0 and value < peak:  # A small loss is noisy in proportion to its size.
        values = list(map(math.log, values))
    # Each value's distance from the level before it. That leaves out most of the curve's trend.
    *earlier, rise = (
        values[n] - statistics.median(values[max(n - LEVEL_STEPS, 0) : n])
        for n in range(1, len(values))
    )
    noise = math.hypot(*earlier) / math.sqrt(len(earlier))
    return rise > threshold * noise * smaller * (1 + LEVEL_STEPS / len(earlier))
