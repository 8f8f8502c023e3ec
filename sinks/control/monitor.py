"""The one rule for "is this better?", and a subscriber that remembers the best rows by it."""

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from trainbus._common.checks import require_number
from trainbus._common.text import printable
from trainbus.engine import EpochEnd, Event, RunEnd, RunStart, Traits, ValEnd
from trainbus.sinks.support.console import logger
from trainbus.sinks.support.rows import is_better

NOT_FINITE_VALUES = 3
"""A metric may start as NaN, as a precision does. After this many such values, the run warns."""
_told_at: dict[str, float] = {}


@dataclass(frozen=True)
class Monitor:
    """A metric to watch, and the rule for whether a value of it is better.

    A `train/...` metric is read once per epoch, and any other once per validation. NaN is never
    better.

    Args:
        name: The metric, as `split/name`.
        mode: `"min"` if lower is better, or `"max"` if higher is.
        min_delta: A value must beat the best by more than this.
        ties: With `"last"`, a value that beats the best by exactly `min_delta` also wins.

    Example:
        >>> from trainbus import Monitor
        >>> Monitor("val/acc", "max", min_delta=0.01).better(0.9, best=0.8)
        True
    """

    name: str
    mode: Literal["min", "max"]
    _: KW_ONLY
    min_delta: float = 0.0
    ties: Literal["first", "last"] = "first"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or "/" not in self.name:
            raise ValueError(
                "Monitor takes a metric named split/name and then a mode, like "
                f"Monitor('val/acc', 'max'); got ({self.name!r}, {self.mode!r})"
            )
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max'; got {self.mode!r}")
        if self.ties not in ("first", "last"):
            raise ValueError(f"ties must be 'first' or 'last'; got {self.ties!r}")
        require_number("min_delta", self.min_delta)

    @property
    def worst(self) -> float:
        """The best so far, before there is any."""
        return math.inf if self.mode == "min" else -math.inf

    def better(self, value: float, best: float) -> bool:
        """Whether `value` improves on `best`, the best value so far."""
        return is_better(value, best, self.mode, self.min_delta, self.ties)

    def check(self, event: RunStart) -> None:
        """Fail before the first step if the run will never produce this metric's split."""
        split = self.name.partition("/")[0]
        if split != "train" and split not in event.splits:
            raise ValueError(
                f"The monitor on {self.name!r} needs fit(evals={{{split!r}: Eval(...)}}). "
                f"The splits of this run are {['train', *event.splits]}."
            )

    def _is_read_at(self, event: ValEnd | EpochEnd) -> bool:
        """A `train/...` metric is read at `EpochEnd`, and any other at its split's `ValEnd`."""
        split, due = self.name.partition("/")[0], getattr(event, "splits", ())
        return isinstance(event, EpochEnd) == (split == "train") and (not due or split in due)

    def read(self, event: ValEnd | EpochEnd) -> float | None:
        """The metric's value in `event`, or None if it is not read at this event."""
        if not self._is_read_at(event):
            return None
        if self.name not in event.metrics:
            nearest = difflib.get_close_matches(self.name, event.metrics, n=1, cutoff=0)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(
                f"There is no metric {self.name!r}.{hint} The metrics are {list(event.metrics)}."
            )
        return event.metrics[self.name]


def one_monitor(monitor: object) -> Monitor:
    if not isinstance(monitor, Monitor):
        raise TypeError(
            "Expected a Monitor, like Monitor('val/loss', 'min') or Monitor('val/acc', 'max'); "
            f"got {monitor!r}"
        )
    return monitor


def monitors(best: Monitor | Iterable[Monitor]) -> tuple[Monitor, ...]:
    found = tuple(map(one_monitor, [best] if isinstance(best, Monitor | str) else best))
    names = [monitor.name for monitor in found]
    if len(set(names)) < len(names):
        raise ValueError(f"best names a metric twice: {names}")
    return found


class Watcher:
    """Base for subscribers that act on each new value of some monitors, on the training thread."""

    def __init__(self, *watched: Monitor) -> None:
        self.monitors = watched
        self._unheard: ValEnd | EpochEnd | None = None
        self._not_finite: dict[str, int] = {}
        """For each monitor with no finite value yet, how many values it has had."""

    def reset(self) -> None:
        """Forget an earlier run."""
        raise NotImplementedError

    def forget(self, monitor: Monitor, step: int) -> None:
        """Forget a monitor's values, since its split has other data from `step` on."""
        self.reset()

    def best_scores(self) -> dict[str, tuple[float, int]]:
        raise NotImplementedError

    def update(self, monitor: Monitor, value: float, event: ValEnd | EpochEnd) -> object:
        """Take a monitor's new value, and answer with a command or None."""
        raise NotImplementedError

    def on_run_start(self, event: RunStart) -> object:
        for monitor in self.monitors:
            monitor.check(event)
        self._unheard = None
        if not event.resumed:
            self.reset()
        self._not_finite = {each.name: 0 for each in self.monitors if event.writes}
        return None

    def may_steer(self) -> bool:
        """Whether the next value could change the next step, so that the loop must wait for it."""
        return False

    def meanwhile(self, step: int) -> object:
        """The command to return for an event whose score will only arrive later."""
        return None

    def on_val_end(self, event: ValEnd | EpochEnd) -> object:
        when_scored = getattr(event.metrics, "when_scored", None)
        is_read = any(each._is_read_at(event) for each in self.monitors)
        if (
            not when_scored
            or getattr(event.metrics, "ready", True)
            or (is_read and self.may_steer())
        ):
            return self.hear(event)
        self._unheard = event
        when_scored(self, lambda: self.hear(event))
        return self.meanwhile(event.step) if is_read else None

    def wait_for_the_score(self) -> None:
        if self._unheard:
            len(self._unheard.metrics)

    def hear(self, event: ValEnd | EpochEnd) -> list[object]:
        self._unheard, answers = None, []
        for monitor in self.monitors:
            if (value := monitor.read(event)) is None:
                continue
            if monitor.name.partition("/")[0] in getattr(event, "new_data", ()):
                self.forget(monitor, event.step)
            answers.append(self.update(monitor, value, event))
            if math.isfinite(value) or monitor.name in self.best_scores():
                self._not_finite.pop(monitor.name, None)
            elif monitor.name in self._not_finite:
                self._not_finite[monitor.name] += 1
        self._tell_of_monitors(event, after=NOT_FINITE_VALUES)
        return answers

    def on_run_end(self, event: RunEnd) -> None:
        if not event.ruined and not event.reason.startswith("early stop"):
            self._tell_of_monitors(event, after=1)

    def _tell_of_monitors(self, event: Event, after: int) -> None:
        """Warn of monitors that have never been finite, once for all subscribers that watch."""
        for name in [name for name, count in self._not_finite.items() if count >= after]:
            del self._not_finite[name]
            if _told_at.get(name) != event.time:
                _told_at[name] = event.time
                logger.warning(
                    "%s has not been finite once, so the run has no best by it. One NaN sample "
                    "makes the whole mean NaN. Leave out the samples for which it is not defined.",
                    printable(name),
                )

    def on_epoch_end(self, event: EpochEnd) -> object:
        return self.on_val_end(event)


class Bests(Watcher):
    """Keeps, for each monitor, the epoch, step and all metrics of its best moment.

    The class's name is a key in checkpoints, so it must not change.
    """

    def __init__(self, best: Monitor | Iterable[Monitor], *, expendable: bool = False) -> None:
        super().__init__(*monitors(best))
        self.traits = Traits(expendable=expendable, fork_safe=True)
        self.rows: dict[str, dict[str, float]] = {}

    def reset(self) -> None:
        self.rows = {}

    def forget(self, monitor: Monitor, step: int) -> None:
        self.rows.pop(monitor.name, None)

    def update(self, monitor: Monitor, value: float, event: ValEnd | EpochEnd) -> None:
        best = self.rows.get(monitor.name, {}).get(monitor.name, monitor.worst)
        if monitor.better(value, best):
            self.rows[monitor.name] = {"epoch": event.epoch, "step": event.step, **event.metrics}

    def hear(self, event: ValEnd | EpochEnd) -> list[object]:
        answers = super().hear(event)
        for name, row in self.rows.items() if isinstance(event, EpochEnd) else ():
            if row["step"] == event.step:  # Add the training means, which follow the validation.
                self.rows[name] = {"epoch": event.epoch, "step": event.step, **event.metrics}
        return answers

    def best_scores(self) -> dict[str, tuple[float, int]]:
        return {name: (row[name], int(row["step"])) for name, row in self.rows.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rows = state["rows"]
