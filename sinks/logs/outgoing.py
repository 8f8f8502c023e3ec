"""The rows on their way to a log that cannot take any back, in a run that may be rolled back."""

import math

from engine import RunStart
from sinks.logs.windows import Reach, Row
from sinks.support import changes


class Outgoing:
    """Holds the rows that a guard may yet roll back, and leaves out those that are made twice."""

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
        for row, _ in ready:
            self._sent.add(row["event"], row["step"])
        return [row for row, _ in ready], [time for _, time in ready]
