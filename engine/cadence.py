"""How often something happens."""

from dataclasses import dataclass
from time import monotonic

from engine.errors import require_count, require_positive


@dataclass(frozen=True, kw_only=True)
class Every:
    """A cadence in exactly one unit: `Every(steps=100)`, `Every(epochs=1)`, `Every(seconds=30)`."""

    steps: int | None = None
    epochs: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        given = {unit: value for unit, value in vars(self).items() if value is not None}
        if len(given) != 1:
            raise ValueError(f"Every takes exactly one of steps, epochs or seconds; got {given}")
        ((unit, value),) = given.items()
        (require_positive if unit == "seconds" else require_count)(f"Every({unit}=...)", value)

    def start(self) -> "Clock":
        """A clock for this cadence. Start one for each run."""
        return Clock(self)


class Clock:
    """Says when a cadence is due. Ask it once for each step, and once for each epoch."""

    def __init__(self, every: Every) -> None:
        self._steps, self._epochs, self._seconds = every.steps, every.epochs, every.seconds
        self._last = monotonic()

    def at_step(self, step: int) -> bool:
        if self._steps:
            return step % self._steps == 0
        if self._seconds and monotonic() - self._last >= self._seconds:
            self._last = monotonic()
            return True
        return False

    def at_epoch(self, epoch: int) -> bool:
        return self._epochs is not None and epoch % self._epochs == 0
