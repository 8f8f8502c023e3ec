"""Notes how an attempt spends its time."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainbus._common.platform import process_start
from trainbus.engine import Event, RunEnd, RunStart, Snapshot
from trainbus.sinks.support.time_spent import TimeSpent, time_spent, useful_in

MAX_SAVES, MAX_READINGS = 16, 64
_last_fit_ended = 0.0


def fit_has_ended() -> None:
    """The next fit's start-up counts from now."""
    global _last_fit_ended
    _last_fit_ended = time.time()


@dataclass(frozen=True)
class AttemptOpened(Event):
    """A `RunFolder` publishes this once `run.json` has the new attempt."""

    earlier: Sequence[Mapping[str, Any]]
    """The attempts before it."""


class Stopwatch:
    """One attempt's notes. Their seconds count from its `RunStart`."""

    def __init__(self, start: RunStart) -> None:
        self._step, self._began, self._loading = start.step, start.time, start.loading
        self._start_up = max(0.0, start.time - max(process_start(), _last_fit_ended))
        self._saves: list[list[float]] = []
        self._clock: list[list[float]] = []
        self._waits: Mapping[str, float] = {}
        self._ended: float | None = None
        self.silence = "starting", 0.0
        """The training thread's phase, and the seconds since it last advanced."""

    @property
    def seconds(self) -> float:
        return max(0.0, (self._ended or time.time()) - self._began)

    def stop(self, end: RunEnd) -> None:
        self._ended = end.time

    def note(self, save: Snapshot) -> None:
        self._waits = save.waits
        saves = [each for each in self._saves if each[0] < save.step]  # It may have rolled back.
        if len(saves) >= MAX_SAVES:  # A resume is likeliest from one of the last.
            del saves[1:-4:2]
        self._saves = [*saves, [save.step, save.time - self._began, useful_in(self._waits)]]

    def note_row(self, step: int, at: float) -> None:
        """Note when a row was written, for the report's time axis. The log's rows have no times."""
        readings = [each for each in self._clock if each[0] < step]
        if len(readings) >= MAX_READINGS:  # Drop the reading whose neighbours are closest.
            gaps = [
                later[1] - earlier[1]
                for earlier, later in zip(readings, readings[2:], strict=False)
            ]
            del readings[gaps.index(min(gaps)) + 1]
        if step > self._step and at >= self._began:
            self._clock = [*readings, [step, round(at - self._began, 3)]]

    def notes(self) -> dict[str, Any]:
        """An attempt's `time` in `run.json`."""
        return {
            "start_up": self._start_up,
            "began": self._began,
            "seconds": self.seconds,
            "clock": self._clock,
            "saves": self._saves,
            "waits": dict(self._waits),
            "loading": self._loading,
            "silence": list(self.silence),
        }

    def spent(self, end: RunEnd, earlier: Sequence[Mapping[str, Any]]) -> TimeSpent:
        """The time of this attempt, and of the `earlier` ones in `run.json`."""
        self.stop(end)
        ending = {"step": end.step, "final": end.final, "waits": end.waits}
        return time_spent([*earlier, {"step": self._step, "time": self.notes(), "end": ending}])
