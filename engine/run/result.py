"""What `fit` returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from trainbus.engine.bus.subscribers import Subscriber


class Best(NamedTuple):
    value: float
    step: int


@dataclass(frozen=True)
class Result:
    """How a run ended.

    Args:
        step: The number of updates, counted from the start of the run.
        epoch: The epoch in which it ended.
        reason: "finished" at a limit, or else the reason of the `Stop`. It begins with
            "diverged" if a weight is not finite, or if the updates were all being skipped.
        metrics: The latest training means and the latest validation metrics.
        waits: The seconds that the training thread spent on each activity, longest first.
        best: For each metric that a subscriber monitors, its best `value` and that value's `step`.
            A run that saves keeps the checkpoint of that step.

    Example:
        >>> print(trainer.fit(train_loader, epochs=1).metrics["train/loss"])
    """

    step: int
    epoch: int
    reason: str
    metrics: dict[str, float]
    waits: dict[str, float]
    best: dict[str, Best] = field(default_factory=dict)

    def __repr__(self) -> str:
        parts = [f"step={self.step}", f"epoch={self.epoch}", f"reason={self.reason!r}"]
        parts += [f"{name}={value:.4g}" for name, value in list(self.metrics.items())[:8]]
        parts += ["..."] * (len(self.metrics) > 8)
        parts += [f"best {k}={v.value:.4g} at step {v.step}" for k, v in self.best.items()]
        return f"Result({', '.join(parts)})"


def bests_of(subscribers: Iterable[Subscriber]) -> dict[str, Best]:
    """Each metric's best. If two subscribers monitor it, prefer the one that writes files."""
    found: dict[str, Best] = {}
    for each in sorted(
        subscribers, key=lambda x: (not x.offers.outputs, x.offers.traits.expendable, x.label)
    ):
        for name, (value, step) in each.best_scores().items():
            found.setdefault(name, Best(value, step))
    return found
