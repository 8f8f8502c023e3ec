"""Turning events into rows of windowed means."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from trainbus.engine import EpochEnd, Every, IterEnd, Logged, RunEnd, RunStart, Traits, ValEnd
from trainbus.sinks.support.rows import Row as Row
from trainbus.sinks.support.rows import is_rate as is_rate

_Moment = IterEnd | ValEnd | EpochEnd | RunEnd
Sums = dict[str, list[float]]
"""A window: for each metric, its count-weighted total and its count."""
ROW_KEYS = ("event", "step", "epoch")
RESENT_ROWS, RESENT_SECONDS = 10_000, 60.0
"""A tracker's checkpoint holds the rows that it has not sent, or sent in its last minute."""


def add_step(sums: Sums, event: IterEnd) -> None:
    for name, value in event.metrics.items():
        pair, count = sums.setdefault(name, [0.0, 0.0]), event.counts.get(name, 1)
        pair[0] += value * count
        pair[1] += count


def means_of(sums: Sums) -> dict[str, float]:
    return {name: total / count for name, (total, count) in sums.items()}


@dataclass
class Reach:
    """How far some rows go: their highest step, and the kinds of the rows at that step."""

    step: int = -1
    kinds: list[str] = field(default_factory=list)

    def add(self, kind: object, step: object) -> None:
        if isinstance(step, int) and step >= self.step:
            self.kinds = [*self.kinds, str(kind)] if step == self.step else [str(kind)]
            self.step = step

    def add_rows(self, rows: list[Row]) -> None:
        """Rows come in the order of their steps, so only those of the last step matter."""
        last = next((x["step"] for x in reversed(rows) if isinstance(x.get("step"), int)), None)
        tail = takewhile(lambda row: row.get("step", last) == last, reversed(rows))
        for row in reversed(list(tail)):
            self.add(row.get("event"), row.get("step"))

    def covers(self) -> Callable[[object, object], bool]:
        """A test of whether a row is within reach. Ask it once for each row, in order."""
        left = list(self.kinds)

        def test(kind: object, step: object) -> bool:
            if step == self.step and kind in left:
                left.remove(str(kind))
                return True
            return not isinstance(step, int) or step < self.step

        return test


class Windows:
    """Turns events into rows. It does no I/O."""

    sums: Sums
    _open: bool
    _rates: Mapping[str, float]
    _epoch_start: int
    rows: list[Row]
    times: list[float]
    """The time of the event that ended each row."""
    began: float
    """When the run first started. This tells the run from any other."""
    _to_resend: list[Row]

    def __init__(self, every: Every, per_epoch: bool, drop_last: bool, resends: bool) -> None:
        self.resends = resends
        self.every, self.per_epoch, self.drop_last = every, per_epoch, drop_last
        self.begin(RunStart(0, 0, time=0.0))

    def begin(self, event: RunStart) -> None:
        self._clock = self.every.start(event.time)
        self._last_step: IterEnd | None = None
        self._logged: Mapping[str, float] = {}
        """The numbers for the row of the validation or epoch that comes next."""
        if not event.resumed:
            self.restore({"sums": {}, "open": False, "rates": {}, "epoch_start": 0})
        if not event.rolled_back:
            self.began = self._saved_began or event.time
        self.rows, self._to_resend = self._to_resend, []
        self.times = [event.time] * len(self.rows)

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

    def logged(self, event: Logged) -> None:
        """Add logged numbers. A row has each number's mean over the steps that logged it."""
        if event.during != "iter_end":
            self._logged = {**self._logged, **event.numbers}
        elif event.numbers:
            self._open = True
            add_step(self.sums, IterEnd(event.step, event.epoch, event.numbers))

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
        if kind != "iter_end":
            metrics, self._logged = {**metrics, **self._logged}, {}
        elif not metrics:
            return
        row = {"event": kind, "step": event.step, "epoch": event.epoch, **metrics, **self._rates}
        self.rows.append(row)
        self.times.append(event.time)

    def saved(self) -> dict[str, Any]:
        return {
            "sums": self.sums,
            "open": self._open,
            "rates": dict(self._rates),
            "epoch_start": self._epoch_start,
        } | (
            {"began": self._saved_began or self.began, "recent": self._to_resend}
            if self.resends
            else {}
        )

    def restore(self, state: Mapping[str, Any]) -> None:
        self.sums, self._open = copy.deepcopy(state["sums"]), state["open"]
        self._rates, self._epoch_start = state["rates"], state["epoch_start"]
        self._saved_began, self._to_resend = state.get("began", 0.0), list(state.get("recent", ()))


class WindowStandIn:
    """Keeps a copy of a tracker's window, on a thread that the tracker's client cannot block."""

    traits = Traits(fork_safe=True)

    def __init__(self, windows: Windows) -> None:
        self.windows = windows
        self.sent_until = 0.0
        """The time of the last row that the tracker has sent. Its own thread sets this."""
        self._recent: deque[tuple[float, Row]] = deque(maxlen=RESENT_ROWS)

    async def on_run_start(self, event: RunStart) -> None:
        self.windows.begin(event)
        self._recent.clear()

    async def on_iter_end(self, event: IterEnd) -> None:
        self.windows.step(event)

    async def on_logged(self, event: Logged) -> None:
        self.windows.logged(event)

    async def on_val_end(self, event: ValEnd) -> None:
        self.windows.validation(event)

    async def on_epoch_end(self, event: EpochEnd) -> None:
        self.windows.epoch(event)

    async def flush(self) -> None:
        windows, recent = self.windows, self._recent
        if windows.resends:
            recent.extend(zip(windows.times, windows.rows, strict=True))
        while recent and recent[0][0] < self.sent_until - RESENT_SECONDS:
            recent.popleft()
        windows.rows, windows.times = [], []

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.windows.restore(state)

    def state_dict(self) -> dict[str, Any]:
        state = self.windows.saved()
        if self.windows.resends:
            state["recent"] = [row for _, row in self._recent]
        return state


class Scalars:
    """Turns rows into curves, with one value for each name and step."""

    def __init__(self, last_steps: Mapping[str, int]) -> None:
        self._last_steps = dict(last_steps)

    def forget_from(self, step: int) -> None:
        self._last_steps = {name: min(last, step - 1) for name, last in self._last_steps.items()}

    def new_in(self, row: Row) -> dict[str, float]:
        """An epoch's training means are named `epoch/train/...`."""
        found, kind = {}, row["event"]
        for name, value in row.items():
            if name not in ROW_KEYS and (kind == "iter_end" or not is_rate(name)):
                curve = f"epoch/{name}" if kind == "epoch_end" and name[:6] == "train/" else name
                if row["step"] > self._last_steps.get(curve, -1):
                    found[curve], self._last_steps[curve] = value, row["step"]
        return found
