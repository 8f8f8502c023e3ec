"""The one rule for "is this better?", and a subscriber that remembers the best rows by it."""

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from engine import EpochEnd, RunStart, ValEnd
from sinks.support import checks


@dataclass(frozen=True)
class Monitor:
    """A metric, and which way is better. A gain must exceed `min_delta`, and NaN is never one.

    A `train/...` metric is looked at once an epoch, and any other once a validation. With
    `ties="last"`, a value as good as the best also wins.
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
        checks.number("min_delta", self.min_delta)

    @property
    def worst(self) -> float:
        """The best so far, before there is any."""
        return math.inf if self.mode == "min" else -math.inf

    def better(self, value: float, best: float) -> bool:
        if self.mode == "min":
            value, best = -value, -best
        if self.ties == "last" and value > -math.inf:
            return value >= best + self.min_delta
        return value > best + self.min_delta

    def check(self, event: RunStart) -> None:
        """Fail before the first step if the run will never produce this metric's split."""
        split = self.name.partition("/")[0]
        if split != "train" and split not in event.splits:
            raise ValueError(
                f"The monitor on {self.name!r} needs fit(evals={{{split!r}: Eval(...)}}). "
                f"The splits of this run are {['train', *event.splits]}."
            )

    def read(self, event: ValEnd | EpochEnd) -> float | None:
        """The fresh value that this event brings, or None if it is the other kind of event."""
        if isinstance(event, EpochEnd) != self.name.startswith("train/"):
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
    if len({each.name for each in found}) < len(found):
        raise ValueError(f"best names a metric twice: {[each.name for each in found]}")
    return found


class Watcher:
    """Base for subscribers that act on the fresh values of monitors. On the training thread."""

    def __init__(self, *watched: Monitor) -> None:
        self.monitors = watched

    def reset(self) -> None:
        """Forget an earlier run."""
        raise NotImplementedError

    def see(self, monitor: Monitor, value: float, event: ValEnd | EpochEnd) -> Any:
        """Take a fresh value. May return commands."""
        raise NotImplementedError

    def on_run_start(self, event: RunStart) -> Any:
        for monitor in self.monitors:
            monitor.check(event)
        if not event.resumed:
            self.reset()

    def on_val_end(self, event: ValEnd | EpochEnd) -> Any:
        fresh = [(monitor, monitor.read(event)) for monitor in self.monitors]
        return [self.see(monitor, value, event) for monitor, value in fresh if value is not None]

    def on_epoch_end(self, event: EpochEnd) -> Any:
        return self.on_val_end(event)


class Bests(Watcher):
    """Keeps, for each monitor, the epoch, step and all metrics of its best moment."""

    def __init__(self, best: Monitor | Iterable[Monitor]) -> None:
        super().__init__(*monitors(best))
        self.rows: dict[str, dict[str, float]] = {}

    def reset(self) -> None:
        self.rows = {}

    def see(self, monitor: Monitor, value: float, event: ValEnd | EpochEnd) -> None:
        best = self.rows.get(monitor.name, {}).get(monitor.name, monitor.worst)
        if monitor.better(value, best):
            self.rows[monitor.name] = {"epoch": event.epoch, "step": event.step, **event.metrics}

    def on_epoch_end(self, event: EpochEnd) -> None:
        super().on_epoch_end(event)
        for name, row in self.rows.items():
            if row["step"] == event.step:  # The epoch's training means come after its validation.
                self.rows[name] = {"epoch": event.epoch, "step": event.step, **event.metrics}

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rows = state["rows"]
