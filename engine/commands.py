"""What a `def` handler can ask of the loop."""

import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from engine.media import Image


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
        if factor is None or not 0.0 <= factor < math.inf:
            raise ValueError(f"ScaleLR needs a finite factor, 0 or more; got {factor!r}")
        own = self.__dict__  # As for IterEnd: a schedule makes one for every step.
        own["factor"], own["optimizer"] = float(factor), optimizer


@dataclass(frozen=True)
class Log:
    """Add to this step's record. Tensors may be on the device: logging them makes no sync.

    Args:
        values: By name. A number joins this event's log rows. Text, an `Image` and a table go to
            the trackers and the report. A table is a list of dicts or of rows, or a matrix.

    Example:
        >>> trainer.on(EpochEnd)(lambda event: Log({"bias/largest": model[0].bias.max()}))
    """

    values: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.values, Mapping):
            raise TypeError(f"Log takes a dict, like Log({{'name': 1.0}}); got {self.values!r:.60}")
        for name, value in self.values.items():
            if not isinstance(name, str) or name in ("", "event", "step", "epoch"):
                raise ValueError(f"{name!r} cannot name a logged value. Use other text.")
            kinds = (Real, str, Image, Tensor, np.ndarray, np.generic, list, tuple)
            if not isinstance(value, kinds) or getattr(value, "ndim", 0) > 2:
                raise TypeError(
                    f"Cannot log {name!r}, a {type(value).__name__}. Log a number, text, a table "
                    "of up to two dimensions, or Image(pixels)."
                )


Command = Stop | Save | ScaleLR | Log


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
            "ScaleLR(...), Log(...), a list of those, or None."
        )
    return []
