"""What a `def` handler can ask of the loop."""

import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from trainbus._common.checks import require_count
from trainbus.engine.media import Image


@dataclass(frozen=True)
class Stop:
    """End the run once this step's events have been sent.

    Args:
        reason: Shown at the end, and kept in `Result.reason`.
        final: Whether the stop still holds after a resume.
        save: With False there is no last snapshot, as when the weights have gone bad.
        witness: Once the last checkpoint is on disk, make one more update and undo it. No handler
            sees that step, but the resume is compared with its metrics.
        blames: The step that went wrong. Its dataset indices are then printed, with the call that
            explains it.

    Example:
        >>> trainer.on(IterEnd)(lambda event: Stop("enough") if event.step == 2 else None)
        >>> assert trainer.fit(train_loader, epochs=1).reason == "enough"
    """

    reason: str
    final: bool = True
    save: bool = field(default=True, kw_only=True)
    witness: bool = field(default=False, kw_only=True, compare=False, repr=False)
    blames: int | None = field(default=None, kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str):
            raise TypeError(
                f"Stop takes its reason as text, like Stop('done'); got {self.reason!r}"
            )


Needed = Callable[[bool], bool]


@dataclass(frozen=True)
class Save:
    """Take a snapshot, once every subscriber has handled this step's events.

    Args:
        wait: What to do if the last snapshot is still being written. With True the loop waits. With
            False it trains on, and takes the snapshot at a later step.
        needed: A function that allows an unwritten snapshot to be dropped. `needed(superseded)`
            says if the snapshot is still wanted. `superseded` is True if the next is already due.

    Example:
        >>> trainer.on(RunStart)(lambda event: Save())  # The untrained weights, as step 0.
    """

    wait: bool = True
    needed: Needed | None = field(default=None, kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class Validate:
    """Validate every split now, whatever its cadence. No split is validated twice at one step.

    On several ranks, all ranks must return this at the same step.

    Example:
        >>> trainer.on(IterEnd)(lambda event: Validate() if event.step in (1, 2, 4) else None)
        >>> trainer.fit(train_loader, steps=4, evals=evals, eval_every=None)
    """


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
    """Log values with this step. Tensors may be on the device: logging them causes no sync.

    Args:
        values: The values by name. A number joins this event's log rows. Text, an `Image` and a
            table go to the trackers and the report. A table is a list of dicts or rows, or a
            matrix.

    Example:
        >>> trainer.on(EpochEnd)(lambda event: Log({"bias/largest": model[0].bias.max()}))
    """

    values: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.values, Mapping):
            raise TypeError(f"Log takes a dict, like Log({{'name': 1.0}}); got {self.values!r:.60}")
        for name, value in self.values.items():
            if not isinstance(name, str) or name in ("", "event", "step", "epoch"):
                raise ValueError(f"{name!r} cannot name a logged value. Choose another name.")
            kinds = (Real, str, Image, Tensor, np.ndarray, np.generic, list, tuple)
            if not isinstance(value, kinds) or getattr(value, "ndim", 0) > 2:
                raise TypeError(
                    f"Cannot log {name!r}, a {type(value).__name__}. Log a number, text, a table "
                    "of up to two dimensions, or Image(pixels)."
                )


@dataclass(frozen=True)
class Rollback:
    """Go back to the newest checkpoint before step `first`, and skip some steps' batches.

    The run then goes on as if it had never had those batches, so step `first` gets the batch after
    them. Subscribers get their saved state back, and get `RunStart` again.

    Args:
        first: The first step whose batches are skipped.
        last: The last such step.
        reason: Printed, and kept in the journal.

    Example:
        >>> from trainbus import Checkpoints
        >>> once = {9: Rollback(8, 9)}
        >>> trainer.on(IterEnd)(lambda event: once.pop(event.step, None))
        >>> trainer.attach(Checkpoints("saves", every=Every(steps=5))).fit(train_loader, steps=12)
    """

    first: int
    last: int
    reason: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        require_count("Rollback's first step", self.first)
        require_count("Rollback's last step", self.last)
        if self.last < self.first:
            raise ValueError(f"Rollback takes (first, last); got ({self.first}, {self.last})")


@dataclass(frozen=True)
class Change:
    """Add an entry to the run's journal. If any rank returns it, it applies to all ranks.

    Args:
        kind: With "lr", every rate is from now on `details["factor"]` times the script's rate, and
            a resume repeats that at the same step. Any kind of your own is only a note.
        text: Printed, and shown by `trainbus show` and the report.
        details: Numbers and text to keep with it.
        outside: Whether the change comes from outside the run, as from a person. A roll-back then
            does not undo it. A change that is returned together with a `Rollback` also stays.

    Example:
        >>> halve = Change("lr", "the rate is halved", {"factor": 0.5})
        >>> trainer.on(IterEnd)(lambda event: halve if event.step == 3 else None)
    """

    kind: str
    text: str
    details: Mapping[str, float | str] = field(default_factory=dict)
    outside: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        vars(self).update(kind=str(self.kind), text=str(self.text))
        if self.kind in ("rollback", "settings", "reopen", "refused"):
            raise ValueError(f"The kind {self.kind!r} is the engine's own. Choose another.")
        if not all(type(each) in (int, float, str) for each in self.details.values()):
            raise TypeError(f"A Change's details are numbers and text; got {self.details!r:.60}")
        factor = self.details.get("factor")
        if self.kind == "lr" and not (isinstance(factor, int | float) and 0 <= factor < math.inf):
            raise ValueError(f"The factor must be a finite number, 0 or more; got {factor!r}")


Command = Stop | Save | Validate | ScaleLR | Log | Rollback | Change


def merge_stops(*stops: Stop | None) -> Stop | None:
    """The stop that counts: a final one if there is any, and then the reason that sorts first."""
    given = [stop for stop in stops if stop]
    first = min(given, key=lambda stop: (not stop.final, stop.reason), default=None)
    return replace(first, save=False) if first and not all(s.save for s in given) else first


def commands_in(answer: object, who: str) -> list[Command]:
    """What a handler returned, as a flat list. Anything but commands and None is refused."""
    if isinstance(answer, Command):
        return [answer]
    if isinstance(answer, list | tuple | Generator):
        return [command for item in answer for command in commands_in(item, who)]
    if answer is not None:
        raise TypeError(
            f"{who} returned {answer!r}. A `def` handler returns Stop(...), Save(), "
            "ScaleLR(...), Log(...), Rollback(...), a list of those, or None."
        )
    return []
