"""Compares the steps that a resumed run makes again with the rows that the log had for them."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch

from engine import EpochEnd, IterEnd, RunStart, ValEnd
from sinks.logs.earlier_rows import EarlierRows, LoggedRow
from sinks.logs.verdict import Cause, Verdict
from sinks.logs.windows import Sums, add_step, is_rate, means_of


class RedoneSteps:
    """One log's comparison, on that log's thread.

    It averages the new steps over the windows of the earlier rows, with the log's own arithmetic.
    So it does not matter where the windows of the resumed log fall.

    Args:
        start: The event that began the resumed run.
        rows: The earlier rows.
        column: The name under which the file holds a metric.
        drops: Whether the log drops the steps that are left over at an epoch's end.
    """

    def __init__(
        self, start: RunStart, rows: EarlierRows, column: Callable[[str], str], drops: bool
    ) -> None:
        self.start, self.rows, self._column, self._drops = start, rows, column, drops
        self.verdict: Verdict = {"steps": 0, "complete": False, "difference": None}
        self._due: dict[str, LoggedRow] = {}
        """The earlier rows of the current step that are still to be compared, by their kind."""
        self._windows: list[Sums] = [{}]
        """The sums since the last earlier row, the likeliest first. There are two if an epoch has
        ended since, as the earlier log may have dropped the steps before that."""
        self._window_known = True
        self._rates: Mapping[str, float] = {}

    async def begin(self, sums: Sums, after: int) -> None:
        """`sums` is the log's restored window, which holds the steps since step `after`."""
        last = self.rows.header["after"]
        while (row := await self.rows.peek()) and row.step <= self.start.step:
            self.rows.pop()
            if row.kind == "iter_end":
                last = row.step
            elif row.step == self.start.step:
                self._due[row.kind] = row
        if last == after:
            self._windows = [_copy(sums)]
        else:
            self._window_known = last == self.start.step
        await self._end_if_exhausted()

    async def on_step(self, event: IterEnd, own: Sums) -> None:
        """`own` is the log's window before this step."""
        self._due, self._rates = {}, event.rates
        while (row := await self.rows.peek()) and row.step <= event.step:
            self.rows.pop()
            if row.step == event.step:
                self._due[row.kind] = row
        single = not self._windows[0]
        for window in self._windows:
            add_step(window, event)
        if row := self._due.pop("iter_end", None):
            # The log's own window is the right one if a failed write lost the row before.
            add_step(own := _copy(own), event)
            means: list[Mapping[str, float]] = [means_of(each) for each in (*self._windows, own)]
            if single or len(self._windows) > 1 or not self._window_known:
                means.append(event.metrics)  # A window of one step is written with no arithmetic.
            self._compare(row, [{**event.rates, **each} for each in means], self._window_known)
            self._windows, self._window_known = [{}], True
        await self._end_if_exhausted()

    async def on_scores(self, kind: str, event: ValEnd | EpochEnd) -> None:
        if row := self._due.pop(kind, None):
            self._compare(row, [{**self._rates, **event.metrics}], certain=True)
        if kind == "epoch_end" and self._windows[0]:
            whole = self._windows[-1 if self._drops else 0]
            self._windows = [{}, whole] if self._drops else [whole, {}]
        await self._end_if_exhausted()

    async def _end_if_exhausted(self) -> None:
        if not self._due and await self.rows.peek() is None:
            self.verdict["complete"] = True

    def _compare(self, row: LoggedRow, now: Sequence[Mapping[str, float]], certain: bool) -> None:
        """Each value of the row must be in one of `now`. The rates come first: they are a cause."""
        verified = False
        for name, value in now[0].items():
            before = row.values.get(column := self._column(name))
            if before is None or "time" in name.split("/"):
                continue
            rounding = row.rounding.get(column, 0.0)
            if any(name in each and _same(before, each[name], rounding) for each in now):
                verified = verified or not is_rate(name)
                continue
            if certain or is_rate(name):
                self.verdict["complete"] = True
                self.verdict["difference"] = {
                    "step": row.step,
                    "metric": name,
                    "before": before,
                    "now": float(value),
                    "cause": self._cause(name),
                }
                if self.verdict["steps"] == row.step - self.start.step:
                    self.verdict["steps"] = max(0, self.verdict["steps"] - 1)
            return
        if verified:
            self.verdict["steps"] = row.step - self.start.step

    def _cause(self, name: str) -> Cause:
        if is_rate(name) and self.rows.header["total_steps"] not in (None, self.start.total_steps):
            return "length"
        deterministic = (
            torch.are_deterministic_algorithms_enabled()
            and not torch.is_deterministic_algorithms_warn_only_enabled()
        )
        return "unknown" if self.start.device == "cpu" or deterministic else "kernels"


def _copy(sums: Sums) -> Sums:
    return {name: list(pair) for name, pair in sums.items()}


def _same(one: float, other: float, rounding: float) -> bool:
    return one == other or abs(one - other) <= rounding or (math.isnan(one) and math.isnan(other))
