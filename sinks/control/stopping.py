"""Reasons to stop a run. All of these decide on the training thread."""

import math
from collections import deque
from collections.abc import Mapping
from time import monotonic
from typing import Any

from trainbus._common.checks import require_count, require_number
from trainbus.engine import (
    EpochEnd,
    IterEnd,
    RunStart,
    Stop,
    ValEnd,
)
from trainbus.sinks.control.monitor import Monitor, Watcher, one_monitor


class EarlyStopping(Watcher):
    """Stops the run when a metric has stopped improving.

    The attribute `best` is the best value so far. The stop is final, so only `fit(reopen=True)`
    continues after it. The patience then starts anew, unless the script has raised it.

    Args:
        monitor: The metric to watch.
        patience: How many checks in a row may bring no improvement before it stops.
        check_finite: Stop at once on a NaN or an infinity.
        interval: Check only every `interval`-th value.
        min_steps: Before this step, a lack of improvement does not stop the run.
        min_epochs: The same in epochs.

    Example:
        >>> from trainbus import EarlyStopping, Monitor
        >>> stopper = EarlyStopping(Monitor("val/acc", "max"), patience=5)
        >>> result = trainer.attach(stopper).fit(train_loader, epochs=2, evals=evals)
    """

    def __init__(
        self,
        monitor: Monitor,
        *,
        patience: int = 3,
        check_finite: bool = True,
        interval: int = 1,
        min_steps: int = 0,
        min_epochs: int = 0,
    ) -> None:
        super().__init__(one_monitor(monitor))
        require_number("patience", patience, whole=True)
        require_count("interval", interval)
        require_number("min_steps", min_steps, whole=True)
        require_number("min_epochs", min_epochs, whole=True)
        self.name, self._min_steps, self._min_epochs = monitor.name, min_steps, min_epochs
        self._patience, self._check_finite, self._interval = patience, check_finite, interval
        self.reset()

    def reset(self) -> None:
        self._best, self._waited, self._seen = self.monitors[0].worst, 0, 0
        self._best_step: int | None = None

    @property
    def best(self) -> float:
        self.wait_for_the_score()
        return self._best

    def may_steer(self) -> bool:
        return self._waited + 1 >= self._patience and not (self._seen + 1) % self._interval

    def on_run_start(self, event: RunStart) -> None:
        super().on_run_start(event)
        reopened = any(x.kind == "reopen" and x.step == event.step for x in event.pending)
        if reopened and self._waited >= self._patience:
            self._waited = 0

    def update(self, monitor: Monitor, value: float, event: ValEnd | EpochEnd) -> Stop | None:
        self._seen += 1
        if self._seen % self._interval:
            return None
        if self._check_finite and not math.isfinite(value):
            return Stop(f"early stop: {monitor.name} is {value}")
        if monitor.better(value, self._best):
            self._best, self._best_step, self._waited = value, event.step, 0
            return None
        self._waited += 1
        epochs_done = event.epoch - (isinstance(event, ValEnd) and not event.ends_epoch)
        too_soon = event.step < self._min_steps or max(epochs_done, 0) < self._min_epochs
        if self._waited < self._patience or too_soon:
            return None
        stalled = f"no gain on {monitor.name} {self._best:.4g} in {self._waited} checks"
        return Stop(f"early stop: {stalled}")

    def best_scores(self) -> dict[str, tuple[float, int]]:
        """The best value and its step, once there is one."""
        return {} if self._best_step is None else {self.name: (self._best, self._best_step)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self._best,
            "waited": self._waited,
            "seen": self._seen,
            "best_step": self._best_step,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._waited, self._seen = state["best"], state["waited"], state["seen"]
        self._best_step = state["best_step"]


class StopOnNonFinite:
    """Stops when a training metric is NaN or infinite.

    It never waits for the device. On the CPU it stops on that very step. On a GPU or several
    ranks it stops once the value has reached the host, at most 32 steps later.

    Example:
        >>> from trainbus import StopOnNonFinite
        >>> result = trainer.attach(StopOnNonFinite()).fit(train_loader, epochs=2, evals=evals)
    """

    def __init__(self) -> None:
        self._unread: deque[IterEnd] = deque()

    def on_run_start(self, event: RunStart) -> None:
        self._unread.clear()

    def on_iter_end(self, event: IterEnd) -> Stop | None:
        self._unread.append(event)
        return self.on_epoch_end(event)

    def on_epoch_end(self, event: object) -> Stop | None:
        while self._unread and self._unread[0].ready:
            past = self._unread.popleft()
            for name, value in past.metrics.items():
                if not math.isfinite(value):
                    return Stop(f"{name} was {value} at step {past.step}", blames=past.step)
        return None


class TimeLimit:
    """Stops the run after a time, in a way that can be resumed.

    It stops after the first step or validation that ends past the limit.

    Args:
        seconds: The time from the start of this `fit`. Each resume gets the full time again.

    Example:
        >>> from trainbus import TimeLimit
        >>> result = trainer.attach(TimeLimit(3600)).fit(train_loader, epochs=2, evals=evals)
    """

    def __init__(self, seconds: float) -> None:
        require_number("seconds", seconds)
        self._seconds, self._deadline = seconds, math.inf

    def on_run_start(self, event: RunStart) -> None:
        if not event.rolled_back:
            self._deadline = monotonic() + self._seconds

    def on_iter_end(self, event: IterEnd | ValEnd) -> Stop | None:
        if monotonic() < self._deadline:
            return None
        return Stop(f"time limit of {self._seconds:g} s", final=False)

    on_val_end = on_iter_end
