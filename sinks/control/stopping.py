"""Reasons to stop a run. All of these decide on the training thread."""

import math
import signal
import threading
from collections import deque
from collections.abc import Mapping
from time import monotonic
from typing import Any

from trainbus._common.checks import require_count, require_number
from trainbus._common.platform import STOP_SIGNALS
from trainbus.engine import (
    Abort,
    Closed,
    EpochEnd,
    IterEnd,
    RunEnd,
    RunStart,
    Stop,
    ValBatch,
    ValEnd,
    Waiting,
)
from trainbus.sinks.control.monitor import Monitor, Watcher, one_monitor
from trainbus.sinks.control.stuck_signals import StuckSignals

GRACE_SECONDS = 10.0
SLOWEST_DISK = 5e6
"""In bytes a second. After a signal, a checkpoint gets as long again as such a disk would need."""


class EarlyStopping(Watcher):
    """Stops the run when a metric has stopped improving.

    The attribute `best` is the best value so far. The stop is final, so only `fit(reopen=True)`
    goes on after it. The patience then starts anew, unless the script has raised it.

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
        self.best, self._waited, self._seen = self.monitors[0].worst, 0, 0
        self._best_step: int | None = None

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
        if monitor.better(value, self.best):
            self.best, self._best_step, self._waited = value, event.step, 0
            return None
        self._waited += 1
        epochs_done = event.epoch - (isinstance(event, ValEnd) and not event.ends_epoch)
        too_soon = event.step < self._min_steps or max(epochs_done, 0) < self._min_epochs
        if self._waited < self._patience or too_soon:
            return None
        stalled = f"no gain on {monitor.name} {self.best:.4g} in {self._waited} checks"
        return Stop(f"early stop: {stalled}")

    def best_scores(self) -> dict[str, tuple[float, int]]:
        """The best value and its step, once there is one."""
        return {} if self._best_step is None else {self.name: (self.best, self._best_step)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "waited": self._waited,
            "seen": self._seen,
            "best_step": self._best_step,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best, self._waited, self._seen = state["best"], state["waited"], state["seen"]
        self._best_step = state["best_step"]


class StopOnNonFinite:
    """Stops when a training metric is NaN or infinite.

    It never waits for the device. On the CPU it stops on that very step. On a GPU or several
    ranks it stops once the value has come over, at most 32 steps later.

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
        seconds: The time from the start of this `fit`. A resume gets as long again.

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


class StopOnSignal:
    """Turns SIGTERM, SIGHUP, SIGUSR1 and Ctrl-C into a stop that can be resumed.

    The step in hand finishes, a validation is abandoned, and the run saves and drains. `fit` then
    raises `KeyboardInterrupt`, or `SystemExit(128 + signal)`. A second Ctrl-C aborts at once.
    A writer that is stuck is given up on after ten seconds, or more for a large checkpoint.
    If the step is stuck, a line says so, and the same signal again ends the process unsaved.

    Python delivers signals to the main thread only, so on another thread this does nothing.

    Example:
        >>> from trainbus import Checkpoints, StopOnSignal
        >>> trainer = trainer.attach(StopOnSignal(), Checkpoints("checkpoints"))
        >>> result = trainer.fit(train_loader, epochs=2)
    """

    def __init__(self) -> None:
        self._stops = {
            n: Stop(f"received {n.name}", final=False, witness=n != signal.SIGINT)
            for n in STOP_SIGNALS
        }
        self._old_handlers: dict[signal.Signals, Any] = {}
        self._stuck: StuckSignals | None = None
        self._received: signal.Signals | None = None
        self._received_at = self._interrupted_at = math.inf
        self._told_of_wait_at, self._gives_up_now = -math.inf, False

    def on_run_start(self, event: RunStart) -> None:
        if event.rolled_back:
            return
        self._received, self._received_at, self._interrupted_at = None, math.inf, math.inf
        # If two of these are attached, the first one takes the signals.
        taken = isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), type(self))
        if threading.current_thread() is threading.main_thread() and not taken:
            under_nohup = [n for n in self._stops if n.name == "SIGHUP" and _is_ignored(n)]
            wanted = self._stops.keys() - under_nohup
            self._old_handlers = {n: signal.signal(n, self._receive) for n in wanted}
            self._stuck = StuckSignals(wanted)

    def _receive(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            # Launchers forward the terminal's Ctrl-C, so one key press can arrive twice.
            if monotonic() - self._interrupted_at > 0.05:
                self._received = None
                raise Abort
            self._interrupted_at = monotonic()
        self._received = self._received or signal.Signals(number)
        self._received_at = min(self._received_at, monotonic())
        if number == signal.SIGINT and monotonic() - self._told_of_wait_at < 1:
            self._gives_up_now = True

    def on_iter_end(self, event: IterEnd | ValBatch | EpochEnd) -> Stop | None:
        return None if self._received is None else self._stops[self._received]

    on_val_batch = on_val_end = on_epoch_end = on_iter_end

    def on_waiting(self, event: Waiting) -> Stop | None:
        """The loop has said whom it waits for, and that Ctrl-C gives up on them."""
        self._told_of_wait_at, at_once, self._gives_up_now = monotonic(), self._gives_up_now, False
        waited = min(event.seconds, monotonic() - self._received_at)
        if self._received and (
            at_once or waited > GRACE_SECONDS + event.saving_bytes / SLOWEST_DISK
        ):
            return self._stops[self._received]
        return None

    def on_run_end(self, event: RunEnd) -> None:
        for number, stop in self._stops.items():
            if stop.reason == event.reason:  # Perhaps another rank received it.
                self._received = number

    def on_closed(self, event: Closed) -> None:
        stuck, self._stuck = self._stuck, None
        if stuck:
            stuck.close()
        while self._old_handlers:
            number, handler = self._old_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        received, self._received = self._received, None
        if received == signal.SIGINT:
            raise KeyboardInterrupt
        if received is not None:
            raise SystemExit(128 + received)


def _is_ignored(number: signal.Signals) -> bool:
    return signal.getsignal(number) == signal.SIG_IGN
