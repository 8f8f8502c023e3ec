"""`MetricLog`, which turns events into rows of windowed means."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any, Literal

from engine import EpochEnd, Every, IterEnd, RunEnd, RunStart, ValEnd
from sinks.support import checks
from sinks.support.console import logger

Row = dict[str, Any]
_Moment = IterEnd | ValEnd | EpochEnd | RunEnd
Sums = dict[str, list[float]]
"""A window: for each metric, its count-weighted total and its count."""
ROW_KEYS = ("event", "step", "epoch")


def is_rate(name: str) -> bool:
    """Whether a row's key names a learning rate: `lr`, or `lr/...`."""
    return name.partition("/")[0] == "lr"


def add_step(sums: Sums, event: IterEnd) -> None:
    for name, value in event.metrics.items():
        pair, count = sums.setdefault(name, [0.0, 0.0]), event.counts.get(name, 1)
        pair[0] += value * count
        pair[1] += count


def means_of(sums: Sums) -> dict[str, float]:
    return {name: total / count for name, (total, count) in sums.items()}


class Windows:
    """Turns events into rows. It does no I/O."""

    sums: Sums
    _open: bool
    _rates: Mapping[str, float]
    _epoch_start: int

    def __init__(self, every: Every, per_epoch: bool, drop_last: bool) -> None:
        self.every, self.per_epoch, self.drop_last = every, per_epoch, drop_last
        self.begin(RunStart(0, 0))

    def begin(self, event: RunStart) -> None:
        self._clock = self.every.start(event.time)
        self.rows: list[Row] = []
        self.times: list[float] = []
        """The time of the event that ended each row."""
        self._last_step: IterEnd | None = None
        if not event.resumed:
            self.restore({"sums": {}, "open": False, "rates": {}, "epoch_start": 0})

    def step(self, event: IterEnd) -> None:
        self._rates = event.rates
        due = self._clock.at_step(event.step - self._epoch_start, event.time)
        if due and not self._open:  # A window of one step needs no arithmetic.
            self._add("iter_end", event, event.metrics)
            return
        self._open, self._last_step = True, event
        add_step(self.sums, event)
        if due:
            self._close(event)

    def validation(self, event: ValEnd) -> None:
        if event.ends_epoch:
            self._end_epoch(event)
        self._add("val_end", event, event.metrics)

    def epoch(self, event: EpochEnd) -> None:
        self._end_epoch(event)
        self._add("epoch_end", event, event.metrics)

    def end(self, event: RunEnd) -> None:
        # If a checkpoint holds the half-full window, the resumed run will fill it and write it.
        if not self.drop_last and (event.final or not event.saved):
            # After a failure, the numbers of the last steps may never have reached this log.
            last = self._last_step
            self._close(last if last and last.step < event.step else event)

    def _end_epoch(self, event: ValEnd | EpochEnd) -> None:
        by_epoch = self.every.epochs is not None
        if self._clock.at_epoch(event.epoch) if by_epoch else not self.drop_last:
            self._close(event)
        if self.per_epoch and not by_epoch:
            self.sums, self._open, self._epoch_start = {}, False, event.step

    def _close(self, event: _Moment) -> None:
        if self._open:
            self._add("iter_end", event, means_of(self.sums))
            self.sums, self._open = {}, False

    def _add(self, kind: str, event: _Moment, metrics: Mapping[str, float]) -> None:
        row = {"event": kind, "step": event.step, "epoch": event.epoch, **metrics, **self._rates}
        self.rows.append(row)
        self.times.append(event.time)

    def saved(self) -> dict[str, Any]:
        return {
            "sums": self.sums,
            "open": self._open,
            "rates": dict(self._rates),
            "epoch_start": self._epoch_start,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.sums, self._open = copy.deepcopy(state["sums"]), state["open"]
        self._rates, self._epoch_start = state["rates"], state["epoch_start"]


class WindowKeeper:
    """Keeps a tracker's window a second time, on a thread that the tracker's client cannot hold."""

    _fork_safe = True

    def __init__(self, windows: Windows) -> None:
        self.windows = windows

    async def on_run_start(self, event: RunStart) -> None:
        self.windows.begin(event)

    async def on_iter_end(self, event: IterEnd) -> None:
        self.windows.step(event)

    async def on_val_end(self, event: ValEnd) -> None:
        self.windows.validation(event)

    async def on_epoch_end(self, event: EpochEnd) -> None:
        self.windows.epoch(event)

    async def flush(self) -> None:
        self.windows.rows, self.windows.times = [], []

    def state_of_owner(self) -> dict[str, Any]:
        return self.windows.saved()


class MetricLog:
    """Base for loggers: a subclass adds `async def write(self, rows)`.

    An `iter_end` row holds the count-weighted means of a window: the steps since the last such row.
    Each validation and each epoch gets a row too. Everything runs on this subscriber's own
    background thread, so `write` may block. A subclass that overrides a handler must await
    `super()`'s too.

    A checkpoint does not wait for `write`, unless the subclass has `outputs`, or overrides
    `state_dict` or the handler of a step, validation or epoch.

    Args:
        every: The length of a window.
        per_epoch: Count the steps from the start of each epoch, not of the run.
        drop_last: Write no short row for the last steps of an epoch or run.
        errors: With `"warn"`, a write that fails or hangs loses its rows, and the run goes on.

    Example:
        >>> from sinks import MetricLog
        >>> class Printer(MetricLog):
        ...     async def write(self, rows):
        ...         print(rows)
        >>> result = trainer.attach(Printer()).fit(train_loader, epochs=2, evals=evals)
    """

    def __init__(
        self,
        *,
        every: Every = Every(steps=10),
        per_epoch: bool = False,
        drop_last: bool = False,
        errors: Literal["raise", "warn"] = "raise",
    ) -> None:
        if type(self).write is MetricLog.write or not inspect.iscoroutinefunction(self.write):
            raise TypeError(f"{type(self).__name__} needs a method `async def write(self, rows)`")
        if errors not in ("raise", "warn"):
            raise ValueError(f"errors must be 'raise' or 'warn'; got {errors!r}")
        self.__windows = Windows(checks.cadence("every", every), per_epoch, drop_last)
        self.__keeper = WindowKeeper(Windows(every, per_epoch, drop_last))
        self.__errors, self.__lost = errors, 0
        self._row_times: list[float] = []
        """For `write`: the time of the event that ended each of its rows."""

    @property
    def _expendable(self) -> bool:
        return self.__errors == "warn" and not hasattr(self, "outputs")

    @property
    def _keeper(self) -> WindowKeeper | None:
        """None if the keeper could not know this log's state, or a checkpoint must wait anyway."""
        names = ("state_dict", "on_iter_end", "on_val_end", "on_epoch_end")
        plain = all(getattr(type(self), name) is getattr(MetricLog, name) for name in names)
        return self.__keeper if plain and not hasattr(self, "outputs") else None

    def _open_window(self) -> Sums:
        return self.__windows.sums

    def _drops_steps(self) -> bool:
        """Whether the steps left over at an epoch's end are in no row."""
        windows = self.__windows
        return windows.per_epoch and windows.drop_last and windows.every.epochs is None

    async def write(self, rows: list[Row]) -> None:
        """Take the next rows, in order. Called about four times a second.

        Args:
            rows: One or more dicts of `event`, `step`, `epoch`, the metrics and the rates.
        """
        raise NotImplementedError

    async def on_run_start(self, event: RunStart) -> None:
        self.__windows.begin(event)

    async def on_iter_end(self, event: IterEnd) -> None:
        self.__windows.step(event)

    async def on_val_end(self, event: ValEnd) -> None:
        self.__windows.validation(event)

    async def on_epoch_end(self, event: EpochEnd) -> None:
        self.__windows.epoch(event)

    async def on_run_end(self, event: RunEnd) -> None:
        self.__windows.end(event)
        await self.flush()
        if self.__lost:
            logger.warning("%s lost %d rows.", type(self).__name__, self.__lost)
            self.__lost = 0

    async def flush(self) -> None:
        windows = self.__windows
        rows, self._row_times = windows.rows, windows.times
        windows.rows, windows.times = [], []
        try:
            if rows:
                await self.write(rows)
        except Exception as error:
            if self.__errors == "raise":
                raise
            if not self.__lost:
                name = type(self).__name__
                logger.warning("%s failed, and the run goes on without these rows: %r", name, error)
            self.__lost += len(rows)
        self._row_times = []

    def state_dict(self) -> dict[str, Any]:
        return self.__windows.saved()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.__windows.restore(state)
        self.__keeper.windows.restore(state)
