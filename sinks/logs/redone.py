"""Compares the steps that a run makes again with the rows that the log had for them.

The rows that a resume or a roll-back cuts from a log wait in `.NAME.redo` beside it, each as a line
of JSON under a header. That file outlives a second crash, so the next resume can go on comparing.
"""

import contextlib
import itertools
import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from trainbus._common import aio, claims
from trainbus._common.files import atomic_path
from trainbus.engine import EpochEnd, IterEnd, RunStart, ValEnd
from trainbus.sinks.logs.windows import Sums, add_step, is_rate, means_of
from trainbus.sinks.support import changes
from trainbus.sinks.support.comparing import kernels_or_unknown
from trainbus.sinks.support.verdict import Cause, Verdict

BATCH_LINES = 256


class LoggedRow(NamedTuple):
    kind: str
    step: int
    values: dict[str, float]
    rounding: dict[str, float]
    """For the values that a spreadsheet may have rounded, how far off they can be."""


class Header(TypedDict):
    after: int
    """The step of the last `iter_end` row before these, after which their first window starts."""
    total_steps: int | None
    """The length of the run that wrote them, as far as it is known."""


class EarlierRows:
    """For a log's own thread. It holds at most `BATCH_LINES` rows in memory."""

    def __init__(self, log: Path, start: RunStart) -> None:
        self._rate_change = max((x.number for x in start.journal if x.kind == "lr"), default=0)
        """Rows that were kept before the journal's last change of the rates are of no use."""
        edited = (entry.step for entry in start.pending if entry.kind in ("settings", "fork"))
        self._same_until = min([changes.first_bad_step(start) - 1, *edited])
        """The rows after this step may be of a run that went another way."""
        self._path = log.with_name(f".{log.name}.redo")
        self._batch: deque[LoggedRow] = deque()
        self._offset: int | None = None
        self.header: Header = {"after": 0, "total_steps": None}

    def keep(self, tail: Iterable[LoggedRow | None], header: Header) -> None:
        """Take the rest of the log, `tail`, before it is cut. None, for a damaged line, ends it.

        A file that an unfinished comparison left agrees with the log and reaches further. So it
        stays, and only what comes before its start is taken from the log.
        """
        kept = self._read_header()
        if kept and kept["after"] <= header["after"]:
            self._write(kept, self._stored_rows())
        elif (first := next(rows := iter(tail), None)) is not None:
            until = kept["after"] if kept else math.inf
            own = itertools.takewhile(
                lambda x: x and x.step <= until, itertools.chain([first], rows)
            )
            self._write(header, itertools.chain(own, self._stored_rows() if kept else ()))
        else:
            return self.discard()
        self.header = self._read_header() or header
        with self._path.open("rb") as file:
            self._offset = len(file.readline())

    def _write(self, header: Header, rows: Iterable[LoggedRow | None]) -> None:
        with atomic_path(self._path) as partial, partial.open("wb") as new:
            new.write(json.dumps({**header, "changes": self._rate_change}).encode() + b"\n")
            for row in rows:
                if row is None or row.step > self._same_until:
                    break
                new.write(json.dumps(row).encode() + b"\n")

    def _stored_rows(self) -> Iterator[LoggedRow]:
        with contextlib.suppress(ValueError, TypeError), self._path.open("rb") as file:
            yield from (LoggedRow(*json.loads(line)) for line in itertools.islice(file, 1, None))

    def _read_header(self) -> Header | None:
        try:
            with self._path.open("rb") as file:
                found = json.loads(file.readline())
            if found.get("changes", 0) != self._rate_change:
                return None
            return {"after": int(found["after"]), "total_steps": found["total_steps"]}
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            return None

    async def peek(self) -> LoggedRow | None:
        """The next row, or None if there are no more."""
        if not self._batch and self._offset is not None:
            await aio.run(self._read_batch, self._offset)
        return self._batch[0] if self._batch else None

    def pop(self) -> None:
        self._batch.popleft()

    def _read_batch(self, offset: int) -> None:
        rows, following = [], None
        with (
            contextlib.suppress(FileNotFoundError, ValueError, TypeError),
            self._path.open("rb") as file,
        ):
            file.seek(offset)
            for _ in range(BATCH_LINES):  # The file's end, or damage, ends this with an error.
                rows.append(LoggedRow(*json.loads(file.readline())))
            following = file.tell()
        self._batch += rows
        self._offset = following

    def discard(self) -> None:
        claims.require_own(self._path)
        self._path.unlink(missing_ok=True)


class RedoneSteps:
    """One log's comparison, on that log's thread.

    It averages the new steps over the windows of the earlier rows, with the log's own arithmetic.
    So it does not matter where the windows of the resumed log fall.

    Args:
        start: The event that followed the resume or the roll-back.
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
                self._expect(row)
        if last == after:
            self._windows = [_copy(sums)]
        else:
            self._window_known = last == self.start.step
        await self._end_if_exhausted()

    def _expect(self, row: LoggedRow) -> None:
        """Lightning can validate twice between two updates. Such rows cannot be told apart."""
        self._due[row.kind] = row._replace(values={}) if row.kind in self._due else row

    async def on_step(self, event: IterEnd, own: Sums) -> None:
        """`own` is the log's window before this step."""
        self._due, self._rates = {}, event.rates
        while (row := await self.rows.peek()) and row.step <= event.step:
            self.rows.pop()
            if row.step == event.step:
                self._expect(row)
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
            if any(name in each and is_same(before, each[name], rounding) for each in now):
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
        return kernels_or_unknown(self.start)


def _copy(sums: Sums) -> Sums:
    return {name: list(pair) for name, pair in sums.items()}


def is_same(one: float, other: float, rounding: float) -> bool:
    return one == other or abs(one - other) <= rounding or (math.isnan(one) and math.isnan(other))
