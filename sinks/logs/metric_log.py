"""`MetricLog`, which turns events into rows of windowed means."""

import contextlib
import functools
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from trainbus._common.checks import require_cadence
from trainbus.engine import EpochEnd, Every, IterEnd, Logged, RunEnd, RunStart, Traits, ValEnd
from trainbus.sinks.logs.windows import Reach, Row, Windows, WindowStandIn
from trainbus.sinks.support import changes
from trainbus.sinks.support.console import logger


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
        >>> from trainbus import MetricLog
        >>> class Printer(MetricLog):
        ...     async def write(self, rows):
        ...         print(rows)
        >>> result = trainer.attach(Printer()).fit(train_loader, epochs=2, evals=evals)
    """

    _resends = False
    """Whether checkpoints hold the latest rows, for a resume to write again."""
    _fork_safe = False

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
        require_cadence("every", every)
        self.__windows = Windows(every, per_epoch, drop_last, self._resends)
        self.__stand_in = WindowStandIn(Windows(every, per_epoch, drop_last, self._resends))
        self.__errors, self.__lost = errors, 0
        self.__outgoing, self.__step = Outgoing(), math.inf
        self._row_times: list[float] = []
        """For `write`: the time of the event that ended each of its rows."""

    @functools.cached_property
    def traits(self) -> Traits:
        expendable = self.__errors == "warn" and not hasattr(self, "outputs")
        stand_in = self.__stand_in if self._is_plain else None
        return Traits(expendable=expendable, fork_safe=self._fork_safe, stand_in=stand_in)

    @property
    def _is_plain(self) -> bool:
        """False if a stand-in could not know this log's state, or a checkpoint must wait anyway."""
        names = ("state_dict", "on_iter_end", "on_logged", "on_val_end", "on_epoch_end")
        plain = all(getattr(type(self), name) is getattr(MetricLog, name) for name in names)
        return plain and not hasattr(self, "outputs")

    def _began(self) -> float:
        return self.__windows.began

    def _may_be_undone(self, step: int) -> bool:
        return self.__outgoing.may_be_undone(step, self.__step)

    async def write(self, rows: list[Row]) -> None:
        """Take the next rows, in order. Called about four times a second.

        Args:
            rows: One or more dicts, each with `event`, `step`, `epoch`, the metrics and the rates.
        """
        raise NotImplementedError

    async def on_run_start(self, event: RunStart) -> None:
        self.__windows.begin(event)
        self.__step = event.step
        # A subclass that overrides `on_run_start` may cut its own rows back.
        self.__outgoing.begin(event, type(self).on_run_start is MetricLog.on_run_start)
        if self.__outgoing.sent_bad_steps and self._is_plain:
            self._has_bad_steps(int(changes.first_bad_step(event)))

    def _has_bad_steps(self, first: int) -> None:
        logger.warning(
            "%s has been sent steps that are now rolled back, and cannot take them back. From step "
            "%d on, the later of two values for a step is the run's.",
            *(type(self).__name__, first),
        )

    async def on_iter_end(self, event: IterEnd) -> None:
        self.__windows.step(event)
        self.__step = event.step

    async def on_logged(self, event: Logged) -> None:
        self.__windows.logged(event)
        if event.text or event.images or event.tables:
            await self._write_media(event)

    async def _write_media(self, event: Logged) -> None:
        """Write text, images and tables. A log of rows has no place for them, and does nothing."""

    async def on_val_end(self, event: ValEnd) -> None:
        self.__windows.validation(event)

    async def on_epoch_end(self, event: EpochEnd) -> None:
        self.__windows.epoch(event)

    async def on_run_end(self, event: RunEnd) -> None:
        self.__windows.end(event)
        self.__step = math.inf
        await self.flush()
        if self.__lost:
            logger.warning("%s lost %d rows.", type(self).__name__, self.__lost)
            self.__lost = 0

    async def flush(self) -> None:
        windows = self.__windows
        rows, self._row_times = windows.rows, windows.times
        windows.rows, windows.times = [], []
        if self._is_plain:  # It has no file or state of its own to cut back.
            rows, self._row_times = self.__outgoing.pass_on(rows, self._row_times, self.__step)
        if rows:
            with self._outliving_errors(len(rows)):
                await self.write(rows)
                self.__stand_in.sent_until = self._row_times[-1]
        self._row_times = []

    @contextlib.contextmanager
    def _outliving_errors(self, rows: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.__errors == "raise":
                raise
            if not self.__lost:
                name = type(self).__name__
                logger.warning("%s failed, and the run goes on without these rows: %r", name, error)
            self.__lost += rows

    def state_dict(self) -> dict[str, Any]:
        return self.__windows.saved()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.__windows.restore(state)


class Outgoing:
    """Holds back rows that a guard may still roll back, and drops rows that are made twice."""

    def __init__(self) -> None:
        self.begin(RunStart(0, 0), drops_repeats=False)

    def begin(self, start: RunStart, drops_repeats: bool) -> None:
        self._lag, self._bad_from = max(start.rollback_reach - 1, 0), changes.first_bad_step(start)
        if not start.rolled_back:
            self._held: list[tuple[Row, float]] = []
            self._sent = Reach()
        self._held = [(row, time) for row, time in self._held if row["step"] <= start.step]
        self.sent_bad_steps = self._sent.step >= self._bad_from
        self._redone_from = start.step if drops_repeats and start.rolled_back else math.inf
        self._was_sent = Reach(self._sent.step, self._sent.kinds).covers()
        if self.sent_bad_steps:
            self._sent = Reach(int(self._bad_from) - 1)

    def may_be_undone(self, step: int, now: float) -> bool:
        """Whether a guard may yet roll `step` back, when the run has made step `now`."""
        return self._lag > 0 and step > now - self._lag

    def pass_on(
        self, rows: list[Row], times: list[float], step: float
    ) -> tuple[list[Row], list[float]]:
        """The rows to write now that the run is at `step`, each with its time."""
        for row, time in zip(rows, times, strict=True):
            again = self._redone_from < row["step"] < self._bad_from
            if not (again and self._was_sent(row["event"], row["step"])):
                self._held.append((row, time))
        ready = [each for each in self._held if each[0]["step"] <= step - self._lag]
        del self._held[: len(ready)]
        self._sent.add_rows(rows := [row for row, _ in ready])
        return rows, [time for _, time in ready]
