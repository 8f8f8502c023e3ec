"""Where the training thread's time goes, and what it is doing now."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from threading import get_ident
from time import perf_counter
from typing import Literal, cast

Phase = Literal[
    "starting",
    "opening",
    "loading",
    "stepping",
    "handling",
    "validating",
    "voting",
    "waiting",
    "ending",
]


class Timers:
    """Seconds by cause. For the training thread.

    `mark` reads a clock that leaves out all charged time. So a span inside another, such as a wait
    for a writer inside a step, is counted once. `charge` puts that clock back to the mark, so the
    same mark serves for the next span.
    """

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float, data=0.0, step=0.0, evaluation=0.0)
        self._charged = 0.0
        self.phase: Phase = "starting"
        """What the loop is doing. After an error, this decides whether the run can be saved."""
        self.advanced_at = perf_counter()
        """When a span last ended."""

    def mark(self) -> float:
        return perf_counter() - self._charged

    def charge(self, cause: str, mark: float) -> None:
        self.advanced_at = now = perf_counter()
        self._seconds[cause] += (charged := now - mark) - self._charged
        self._charged = charged

    def beat(self) -> None:
        """Note some progress inside a long span."""
        self.advanced_at = perf_counter()

    def add(self, cause: str, seconds: float) -> None:
        self._seconds[cause] += seconds
        self._charged += seconds

    def move(self, cause: str, to: str, share: float) -> None:
        seconds = self._seconds[cause] * share
        self._seconds[cause] -= seconds
        self._seconds[to] += seconds

    def longest_first(self) -> dict[str, float]:
        return dict(sorted(self._seconds.copy().items(), key=lambda item: -item[1]))


class FollowedTimers(Timers):
    """The class of `Timers` while a follower is set, so that other steps pay for no hook."""

    follower: Callable[[Phase], None]

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "phase":
            self.follower(self.phase)


class Heartbeat:
    """A live view of the training thread, which any thread may read."""

    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self.thread = get_ident()

    @property
    def phase(self) -> Phase:
        return self._timers.phase

    @property
    def seconds(self) -> float:
        return perf_counter() - self._timers.advanced_at

    @property
    def waits(self) -> dict[str, float]:
        return self._timers.longest_first()

    @contextlib.contextmanager
    def following(self, follower: Callable[[Phase], None]) -> Iterator[None]:
        """Inside, `follower` is called each time the phase is set. One follower at a time."""
        cast(FollowedTimers, self._timers).follower = follower
        self._timers.__class__ = FollowedTimers
        try:
            yield
        finally:
            self._timers.__class__ = Timers
