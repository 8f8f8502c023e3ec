"""What a `def` handler can ask of the loop."""

import math
from dataclasses import dataclass

from torch.optim import Optimizer


@dataclass(frozen=True)
class Stop:
    """End the run at this boundary. A final stop still holds after a resume."""

    reason: str
    final: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str):
            raise TypeError(
                f"Stop takes its reason as text, like Stop('done'); got {self.reason!r}"
            )


@dataclass(frozen=True)
class Save:
    """Take a snapshot at this boundary, once every subscriber has seen it."""


@dataclass(frozen=True, init=False)
class ScaleLR:
    """Set this subscriber's factor on the base rate of each parameter group.

    `optimizer` is an optimizer of the engine's `state`, or its name there. None means all.
    """

    factor: float
    optimizer: Optimizer | str | None

    def __init__(self, factor: float, optimizer: Optimizer | str | None = None) -> None:
        if not 0.0 <= factor < math.inf:
            raise ValueError(f"ScaleLR needs a finite factor, 0 or more; got {factor!r}")
        own = self.__dict__  # As for IterEnd: a schedule makes one for every step.
        own["factor"], own["optimizer"] = float(factor), optimizer


Command = Stop | Save | ScaleLR


def strongest(*stops: Stop | None) -> Stop | None:
    """The stop that counts: a final one, then the first by reason, so attach order has no say."""
    return min(filter(None, stops), key=lambda stop: (not stop.final, stop.reason), default=None)
