"""How often something happens."""

import time
from dataclasses import dataclass

from trainbus._common.checks import require_count, require_positive


@dataclass(frozen=True, kw_only=True)
class Every:
    """How often something happens, in exactly one unit.

    Args:
        steps: Due after every `steps` updates, counted from the start of the run.
        epochs: Due at the end of every `epochs`-th epoch.
        seconds: Due at the first step after this many seconds.

    Example:
        >>> trainer.fit(train_loader, steps=6, evals=evals, eval_every=Every(steps=3))
    """

    steps: int | None = None
    epochs: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        given = {unit: value for unit, value in vars(self).items() if value is not None}
        if len(given) != 1:
            raise ValueError(f"Every takes exactly one of steps, epochs or seconds; got {given}")
        ((unit, value),) = given.items()
        (require_positive if unit == "seconds" else require_count)(f"Every({unit}=...)", value)

    def start(self, now: float | None = None) -> "Clock":
        """A clock for this cadence. Start one for each run.

        A writer gets events late, so it passes `event.time` as `now`, here and to `at_step`.
        """
        return Clock(self, time.time() if now is None else now)


class Clock:
    """Says when a cadence is due. Ask it once for each step, and once for each epoch."""

    def __init__(self, every: Every, now: float) -> None:
        self._steps, self._epochs, self._seconds = every.steps, every.epochs, every.seconds
        self._last = now

    def at_step(self, step: int, now: float | None = None) -> bool:
        if self._steps:
            return step % self._steps == 0
        now = time.time() if now is None else now
        if self._seconds and abs(now - self._last) >= self._seconds:  # Clocks can be set back.
            self._last = now
            return True
        return False

    def at_epoch(self, epoch: int) -> bool:
        return self._epochs is not None and epoch % self._epochs == 0
