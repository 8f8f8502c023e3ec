"""Learning-rate schedules. All of these decide on the training thread."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainbus._common.checks import require_cadence, require_count, require_number
from trainbus.engine import EpochEnd, Every, IterEnd, RunStart, ScaleLR, ValEnd
from trainbus.sinks.control.monitor import Monitor, Watcher, one_monitor
from trainbus.sinks.support.console import logger

DRIFT = 0.05
"""The share by which an epoch's length may vary without a warning, as with bucketing."""


class WarmupCosine:
    """Raises the learning rate linearly, and then lowers it along half a cosine.

    Each parameter group is scaled from its own base rate. A schedule that ends at an epoch follows
    the share of the data that is done, so it keeps its shape when an epoch's length changes.

    Args:
        warmup_epochs: The length of the warm-up in epochs.
        warmup_steps: The length of the warm-up in steps. The longer of the two counts.
        start_factor: The factor on the base rate at the first step. It rises to 1.
        min_lr_ratio: The factor at the end of the cosine, which holds from then on.
        total_epochs: The epoch at which the cosine ends. By default, the end of the run.
        total_steps: The same in steps. Give at most one of the two.
        optimizer: The optimizer to scale, or its name in the engine's state. By default, all of
            them.

    Example:
        >>> from trainbus import WarmupCosine
        >>> schedule = WarmupCosine(warmup_steps=5, min_lr_ratio=0.1)
        >>> result = trainer.attach(schedule).fit(train_loader, epochs=2, evals=evals)
    """

    def __init__(
        self,
        *,
        warmup_epochs: float = 0,
        warmup_steps: int = 0,
        start_factor: float = 0.0,
        min_lr_ratio: float = 0.0,
        total_epochs: float | None = None,
        total_steps: int | None = None,
        optimizer: Optimizer | str | None = None,
    ) -> None:
        require_number("warmup_epochs", warmup_epochs)
        require_number("warmup_steps", warmup_steps, whole=True)
        require_number("start_factor", start_factor, 0, 1)
        require_number("min_lr_ratio", min_lr_ratio, 0, 1)
        if total_epochs is not None and total_steps is not None:
            raise ValueError("WarmupCosine takes total_epochs or total_steps, not both")
        if total_epochs is not None:
            require_number("total_epochs", total_epochs)
        if total_steps is not None:
            require_count("total_steps", total_steps)
        self._warmup_epochs, self._warmup_steps = warmup_epochs, warmup_steps
        self._total_epochs, self._total_steps = total_epochs, total_steps
        self._start, self._floor, self._optimizer = start_factor, min_lr_ratio, optimizer
        self._warmup = self._total = 0
        self._by_epochs: int | None = None
        self._by_steps: int | None = None
        """Where the limits in epochs and in steps end the cosine, in the first epoch's steps."""

    def on_run_start(self, event: RunStart) -> ScaleLR:
        per_epoch = event.first_steps_per_epoch or event.steps_per_epoch
        own_end = self._total_steps or self._total_epochs
        epochs = self._total_epochs if own_end else event.total_epochs
        self._by_epochs = round(epochs * per_epoch) if epochs and per_epoch else None
        self._by_steps = self._total_steps if own_end else event.step_limit
        ends = filter(None, (self._by_epochs, self._by_steps))
        total = min(ends, default=0 if own_end and per_epoch else event.total_steps)
        if total is None or (not per_epoch and (self._warmup_epochs or self._total_epochs)):
            raise ValueError(
                "WarmupCosine cannot turn epochs into steps, since the data has no length. "
                "Use warmup_steps, and total_steps or fit(steps=...)."
            )
        self._warmup = max(round(self._warmup_epochs * (per_epoch or 0)), self._warmup_steps)
        self._total, self._per_epoch, self._paced = total, per_epoch or 0, event.paced_step
        skips = any(entry.kind == "rollback" for entry in event.journal)
        self._may_tell = bool(self._by_epochs and event.writes and not skips)
        if self._warmup > total and event.writes and not event.resumed:
            logger.warning(
                "The warm-up has %d steps, and the schedule only %d.", self._warmup, total
            )
        return self.on_iter_end(event)

    def on_epoch_end(self, event: EpochEnd) -> None:
        """Warn if the epochs are not as long as `len()` said, since the schedule is then off."""
        claimed, made = event.epoch * self._per_epoch, self._paced or event.step
        if self._may_tell and abs(made - claimed) > 2 * DRIFT * claimed + 1:
            self._may_tell = False
            logger.warning(
                "The data's length promised %d steps by the end of epoch %d, and the run has made "
                "%d. So the schedule will not end with the run. Give WarmupCosine total_steps.",
                *(claimed, event.epoch, made),
            )

    def on_iter_end(self, event: IterEnd | RunStart) -> ScaleLR:
        done: float = event.step
        warmup, floor = self._warmup, self._floor
        if event.paced_step is not None and self._by_epochs:
            share = max(event.paced_step / self._by_epochs, done / (self._by_steps or math.inf))
            done, self._paced = share * self._total, event.paced_step
        if done <= warmup:
            factor = self._start + (1 - self._start) * done / warmup if warmup else 1.0
        elif done < self._total:
            angle = math.pi * (done - warmup) / (self._total - warmup)
            factor = floor + (1 - floor) * 0.5 * (1 + math.cos(angle))
        else:
            factor = floor
        return ScaleLR(factor, self._optimizer)


class Schedule:
    """Scales the learning rate by any function of the step.

    Args:
        fn: `fn(steps_done)` gives this subscriber's factor on the base rate for the next step.
        optimizer: The optimizer to scale, or its name in the engine's state. By default, all of
            them.

    Example:
        >>> from trainbus import Schedule
        >>> schedule = Schedule(lambda done: min((done + 1) / 4, (done + 1) ** -0.5))
        >>> result = trainer.attach(schedule).fit(train_loader, epochs=2)
    """

    def __init__(
        self, fn: Callable[[int], float], optimizer: Optimizer | str | None = None
    ) -> None:
        if not callable(fn):
            raise TypeError(f"Schedule takes a function of the steps done; got {fn!r:.60}")
        self._fn, self._optimizer, self._may_tell = fn, optimizer, False

    def on_run_start(self, event: RunStart) -> ScaleLR:
        self._may_tell = bool(event.total_epochs and event.writes)
        return self.on_iter_end(event)

    def on_iter_end(self, event: IterEnd | RunStart) -> ScaleLR:
        if event.paced_step is not None and self._may_tell:
            self._may_tell = not _tell_of_drift("Schedule", event.step, event.paced_step)
        return ScaleLR(self._fn(event.step), self._optimizer)


def _tell_of_drift(name: str, step: int, paced: float) -> bool:
    """Warn that a schedule by steps may no longer end with the run. Returns whether it did."""
    if drifted := abs(paced - step) > DRIFT * step:
        logger.warning(
            "An epoch's length has changed, and the schedule of %s counts steps, so it may not end "
            "with the run. WarmupCosine follows the share of the run that is done.",
            name,
        )
    return drifted


class Plateau(Watcher):
    """Lowers the learning rate each time a metric has stopped improving.

    Args:
        monitor: The metric to watch.
        factor: What the rate is multiplied by each time.
        patience: How many values in a row must bring no improvement. It counts as `EarlyStopping`
            does, so torch's `patience=n` is `n + 1` here.
        min_lr_ratio: The floor under this subscriber's factor on the base rate.
        cooldown: How many values after each cut do not count against the patience.
        optimizer: The optimizer to scale, or its name in the engine's state. By default, all of
            them.

    Example:
        >>> from trainbus import Monitor, Plateau
        >>> plateau = Plateau(Monitor("val/acc", "max"), factor=0.5, patience=2)
        >>> result = trainer.attach(plateau).fit(train_loader, epochs=2, evals=evals)
    """

    def __init__(
        self,
        monitor: Monitor,
        *,
        factor: float,
        patience: int,
        min_lr_ratio: float = 0.0,
        cooldown: int = 0,
        optimizer: Optimizer | str | None = None,
    ) -> None:
        super().__init__(one_monitor(monitor))
        require_number("factor", factor, 0, 1)
        require_number("patience", patience, whole=True)
        require_number("min_lr_ratio", min_lr_ratio, 0, 1)
        require_number("cooldown", cooldown, whole=True)
        self.name, self._floor, self._cooldown = monitor.name, min_lr_ratio, cooldown
        self._factor, self._patience, self._optimizer = factor, patience, optimizer
        self.reset()

    def reset(self) -> None:
        self._best, self._waited, self._scale = self.monitors[0].worst, 0, 1.0
        self._best_step: int | None = None
        self._cooling = 0

    def forget(self, monitor: Monitor, step: int) -> None:
        self._best, self._best_step, self._waited = monitor.worst, None, 0

    def on_run_start(self, event: RunStart) -> ScaleLR:
        super().on_run_start(event)
        return ScaleLR(self._scale, self._optimizer)

    def may_steer(self) -> bool:
        return self._waited + 1 >= self._patience and not self._cooling

    def update(self, monitor: Monitor, value: float, event: ValEnd | EpochEnd) -> ScaleLR:
        cooling, self._cooling = self._cooling, max(self._cooling - 1, 0)
        if monitor.better(value, self._best):
            self._best, self._best_step, self._waited = value, event.step, 0
        elif not cooling:
            self._waited += 1
            if self._waited >= self._patience:
                self._scale = max(self._scale * self._factor, self._floor)
                self._waited, self._cooling = 0, self._cooldown
        return ScaleLR(self._scale, self._optimizer)

    def best_scores(self) -> dict[str, tuple[float, int]]:
        """The best value and its step, once there is one."""
        return {} if self._best_step is None else {self.name: (self._best, self._best_step)}

    def state_dict(self) -> dict[str, Any]:
        state = {"best": self._best, "waited": self._waited, "scale": self._scale}
        return state | {"best_step": self._best_step, "cooling": self._cooling}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._waited, self._scale = state["best"], state["waited"], state["scale"]
        self._best_step, self._cooling = state["best_step"], state["cooling"]


class TorchScheduler:
    """Steps a torch scheduler at a cadence, and saves its state.

    The scheduler sets rates itself, so no `ScaleLR` may touch the same optimizer.

    Args:
        scheduler: Any `torch.optim.lr_scheduler` but `ReduceLROnPlateau`, for which see `Plateau`.
        every: How often to call its `step()`.

    Example:
        >>> from torch.optim.lr_scheduler import StepLR
        >>> from trainbus import Every, TorchScheduler
        >>> schedule = TorchScheduler(StepLR(optimizer, step_size=1), Every(epochs=1))
        >>> result = trainer.attach(schedule).fit(train_loader, epochs=2, evals=evals)
    """

    def __init__(self, scheduler: LRScheduler, every: Every) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise TypeError(
                "ReduceLROnPlateau follows a metric, not a cadence. Use Plateau(monitor, "
                f"factor={scheduler.factor}, patience={scheduler.patience + 1})."
            )
        if not (hasattr(scheduler, "step") and hasattr(scheduler, "optimizer")):
            raise TypeError(f"Expected a torch.optim.lr_scheduler; got {type(scheduler).__name__}")
        self.name = type(scheduler).__name__
        try:
            inspect.signature(scheduler.step).bind()
        except TypeError:
            raise TypeError(
                f"{self.name}.step needs an argument, as those of timm's schedulers do. Step it "
                "yourself: trainer.on(EpochEnd)(lambda event: scheduler.step(event.epoch))."
            ) from None
        require_cadence("every", every)
        self._scheduler, self._every = scheduler, every
        self._clock, self._may_tell = every.start(), False

    def on_run_start(self, event: RunStart) -> None:
        self._clock = self._every.start()
        self._may_tell = bool(self._every.steps and event.total_epochs and event.writes)

    def on_iter_end(self, event: IterEnd) -> None:
        if event.paced_step is not None and self._may_tell:
            self._may_tell = not _tell_of_drift(self.name, event.step, event.paced_step)
        if self._clock.at_step(event.step):
            self._scheduler.step()

    def on_epoch_end(self, event: EpochEnd) -> None:
        if self._clock.at_epoch(event.epoch):
            self._scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return self._scheduler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scheduler.load_state_dict(state)
