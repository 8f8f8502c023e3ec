"""Which checkpoints to keep, besides the best."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

Occasion = Literal["cadence", "milestone", "timer"]


@dataclass
class Retention:
    """What the checkpoints in a folder were saved for. Each checkpoint stores a copy."""

    milestones: list[int] = field(default_factory=list)
    interim: list[int] = field(default_factory=list)
    """The steps that were saved only because ten minutes had passed."""
    sound: int | None = None
    """The newest step at which the buffers and the optimizers' state were finite too."""

    def after(self, step: int, occasions: Collection[Occasion], is_sound: bool) -> "Retention":
        milestones = {*self.milestones, *([step] if "milestone" in occasions else [])}
        interim = [each for each in self.interim[-8:] if each != step]
        interim += [step] if set(occasions) == {"timer"} else []
        return Retention(sorted(milestones), interim, step if is_sound else self.sound)

    def to_keep(self, steps: Collection[int], keep: int | None) -> set[int]:
        """The steps to keep. An interim one does not count for `keep`, and goes after two more."""
        newest_first = sorted(steps, reverse=True)
        regular = [step for step in newest_first if step not in self.interim]
        sound = [] if self.sound is None else [self.sound]
        return {*newest_first[: min(keep or 2, 2)], *regular[:keep], *self.milestones, *sound}


def for_rollbacks(steps: Collection[int], reach: int) -> list[int]:
    """The checkpoints to keep, if the next step may roll back over `reach` steps.

    They are the newest checkpoint that is early enough, and the next, which will replace it.
    """
    steps = sorted(steps)
    early_enough = sum(step <= steps[-1] + 1 - reach for step in steps)
    return steps[max(early_enough - 1, 0) :][:2]
