"""What a `def` handler can ask of the loop."""

import math
from collections.abc import Generator
from dataclasses import dataclass

from torch.optim import Optimizer


@dataclass(frozen=True)
class Stop:
    """End the run once this step's events have been sent.

    Args:
        reason: Shown at the end, and kept in `Result.reason`.
        final: Whether the stop still holds after a resume.

    Example:
        >>> trainer.on(IterEnd)(lambda event: Stop("enough") if event.step == 2 else None)
        >>> assert trainer.fit(train_loader, epochs=1).reason == "enough"
    """

    reason: str
    final: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str):
            raise TypeError(
                f"Stop takes its reason as text, like Stop('done'); got {self.reason!r}"
            )


@dataclass(frozen=True)
class Save:
    """Take a snapshot, once every subscriber has heard this step's events.

    Args:
        wait: What to do while the last snapshot is still being written. With True the loop waits
            for it. With False it trains on, and the snapshot is of a later step.

    Example:
        >>> trainer.on(RunStart)(lambda event: Save())  # The untrained weights, as step 0.
    """

    wait: bool = True


@dataclass(frozen=True, init=False)
class ScaleLR:
    """Set this subscriber's factor on the base rate of each parameter group.

    Args:
        factor: Replaces this subscriber's last factor, and multiplies with the other subscribers'.
        optimizer: An optimizer of the engine's `state`, or its name there. None means all.

    Example:
        >>> trainer.on(EpochEnd)(lambda event: ScaleLR(0.5**event.epoch))
    """

    factor: float
    optimizer: Optimizer | str | None

    def __init__(self, factor: float, optimizer: Optimizer | str | None = None) -> None:
        if not 0.0 <= factor < math.inf:
            raise ValueError(f"ScaleLR needs a finite factor, 0 or more; got {factor!r}")
        own = self.__dict__  # As for IterEnd: a schedule makes one for every step.
        own["factor"], own["optimizer"] = float(factor), optimizer


Command = Stop | Save | ScaleLR


def merge_stops(*stops: Stop | None) -> Stop | None:
    """The stop that counts. Final ones come first, then the alphabet: attach order has no say."""
    return min(filter(None, stops), key=lambda stop: (not stop.final, stop.reason), default=None)


def commands_in(answer: object, who: str) -> list[Command]:
    """What a handler returned, as a flat list. Anything but commands and None is refused."""
    if isinstance(answer, Command):
        return [answer]
    if isinstance(answer, list | tuple | Generator):
        return [command for item in answer for command in commands_in(item, who)]
    if answer is not None:
        raise TypeError(
            f"{who} returned {answer!r}. A `def` handler returns Stop(...), Save(), "
            "ScaleLR(...), a list of those, or None."
        )
    return []
