"""`MetricLog`, which turns events into rows of windowed means."""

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


class MetricLog:
    """Base for loggers: a subclass adds `async def write(self, rows)`.

    An `iter_end` row holds the count-weighted means of a window: the steps since the last such row.
    Each validation and each epoch gets a row too. Everything runs on this subscriber's own
    background thread, so `write` may block. A subclass that overrides a handler must await
    `super()`'s too.

    Args:
        every: The length of a window.
        per_epoch: Count the steps from the start of each epoch, not of the run.
        drop_last: Write no short row for the last steps of an epoch or run.
        errors: With `"warn"`, a failed write loses its rows and the run goes on.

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
        self.__every = checks.cadence("every", every)
        self.__per_epoch, self.__drop_last, self.__errors = per_epoch, drop_last, errors
        self.__clock = every.start()
        self.__rows: list[Row] = []
        self._row_times: list[float] = []
        """For `write`: the time of the event that ended each of its rows."""
        self.__lost = 0
        self.__last_step: IterEnd | None = None
        self.__reset()

    def __reset(self) -> None:
        self.__sums: Sums = {}
        self.__rates: Mapping[str, float] = {}
        self.__open = self.__saved = False
        self.__epoch_start = 0

    def _open_window(self) -> Sums:
        return self.__sums

    def _drops_steps(self) -> bool:
        """Whether the steps left over at an epoch's end are in no row."""
        return self.__per_epoch and self.__drop_last and self.__every.epochs is None

    async def write(self, rows: list[Row]) -> None:
        """Take the next rows, in order. Called about four times a second.

        Args:
            rows: One or more dicts of `event`, `step`, `epoch`, the metrics and the rates.
        """
        raise NotImplementedError

    async def on_run_start(self, event: RunStart) -> None:
        self.__clock, self.__rows, self._row_times = self.__every.start(event.time), [], []
        self.__last_step = None
        if not event.resumed:
            self.__reset()

    async def on_iter_end(self, event: IterEnd) -> None:
        self.__rates, self.__saved = event.rates, False
        due = self.__clock.at_step(event.step - self.__epoch_start, event.time)
        if due and not self.__open:  # A window of one step needs no arithmetic.
            self.__add("iter_end", event, event.metrics)
            return
        self.__open, self.__last_step = True, event
        add_step(self.__sums, event)
        if due:
            self.__close(event)

    async def on_val_end(self, event: ValEnd) -> None:
        if event.ends_epoch:
            self.__end_epoch(event)
        self.__add("val_end", event, event.metrics)

    async def on_epoch_end(self, event: EpochEnd) -> None:
        self.__end_epoch(event)
        self.__add("epoch_end", event, event.metrics)

    async def on_run_end(self, event: RunEnd) -> None:
        # If a checkpoint holds the half-full window, the resumed run will fill it and write it.
        if not self.__drop_last and (event.final or not self.__saved):
            # After a failure, the numbers of the last steps may never have reached this log.
            last = self.__last_step
            self.__close(last if last and last.step < event.step else event)
        await self.flush()
        if self.__lost:
            logger.warning("%s lost %d rows.", type(self).__name__, self.__lost)
            self.__lost = 0

    def __end_epoch(self, event: ValEnd | EpochEnd) -> None:
        by_epoch = self.__every.epochs is not None
        if self.__clock.at_epoch(event.epoch) if by_epoch else not self.__drop_last:
            self.__close(event)
        if self.__per_epoch and not by_epoch:
            self.__sums, self.__open, self.__epoch_start = {}, False, event.step

    def __close(self, event: _Moment) -> None:
        if self.__open:
            self.__add("iter_end", event, means_of(self.__sums))
            self.__sums, self.__open = {}, False

    def __add(self, kind: str, event: _Moment, metrics: Mapping[str, float]) -> None:
        row = {"event": kind, "step": event.step, "epoch": event.epoch, **metrics, **self.__rates}
        self.__rows.append(row)
        self._row_times.append(event.time)

    async def flush(self) -> None:
        rows, self.__rows = self.__rows, []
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
        self._row_times.clear()

    def state_dict(self) -> dict[str, Any]:
        self.__saved = True  # This is the log's only sign that a checkpoint holds its window.
        return {
            "sums": self.__sums,
            "open": self.__open,
            "rates": dict(self.__rates),
            "epoch_start": self.__epoch_start,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.__sums, self.__open, self.__saved = state["sums"], state["open"], True
        self.__rates, self.__epoch_start = state["rates"], state["epoch_start"]
