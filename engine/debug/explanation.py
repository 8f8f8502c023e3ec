"""What `Engine.explain` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """A step that was made again, and what was found in it. Printed, it is a short diagnosis.

    Args:
        step: The step's number.
        epoch: Its epoch.
        batches: The batches that the step was called with, on the host, from all ranks in order.
        indices: The dataset indices of each batch, or None for data that has none.
        metrics: As in `IterEnd`. Empty if the step raises.
        grad_norms: The gradient's norm by parameter name. With `Backprop`, from before clipping.
        first_nonfinite: The name of the innermost module in which a NaN or an infinity first
            arose, forward or backward. None if the step is finite, or if it arose in no module.
        culprits: The dataset indices of the samples that each cause the NaN, the error or the
            spike. For data without indices, their row numbers in the batches of step `began_at`.
        began_at: The step at which things began to go wrong, which may be before `step`.
        error: What the step or its loader raises.
        verified: Whether the replay matches the run's record. None if the record lacks these steps.
        findings: The lines of the diagnosis.

    Example:
        >>> found = trainer.explain(3, train_loader, epochs=2)
        >>> assert found.culprits == [] and found.first_nonfinite is None
    """

    step: int
    epoch: int = 0
    batches: Sequence[Any] = ()
    indices: list[list[int]] | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    grad_norms: Mapping[str, float] = field(default_factory=dict)
    first_nonfinite: str | None = None
    culprits: list[int] = field(default_factory=list)
    began_at: int | None = None
    error: Exception | None = None
    verified: bool | None = None
    findings: Sequence[str] = ()

    def __repr__(self) -> str:
        return "\n".join(self.findings)
