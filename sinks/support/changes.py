"""What subscribers need to know of the journal that `RunStart` brings."""

import math
from pathlib import Path

from trainbus.engine import RunStart


def first_bad_step(start: RunStart) -> float:
    """The first step that a roll-back since the restored checkpoint passes over, or infinity."""
    firsts = (entry.details["first"] for entry in start.pending if entry.kind == "rollback")
    return float(min(firsts, default=math.inf))


def earliest_return(start: RunStart) -> int:
    """No roll-back goes back past this step, where the run was forked, edited or reopened."""
    steps = (x.step for x in start.journal if x.kind in ("fork", "settings", "reopen"))
    return max((step for step in steps if step <= start.step), default=0)


def lineage(start: RunStart) -> str:
    """Text that tells a fork from its parent. It is empty for a run that is not a fork."""
    return "".join(f" {entry.time!r}" for entry in start.journal if entry.kind == "fork")


def in_parent(start: RunStart, path: Path) -> Path | None:
    """At the start of a fork, what the parent's folder has in the place of `path`."""
    for entry in start.pending:
        folder = entry.details.get("folder")
        if entry.kind == "fork" and folder and path.is_relative_to(folder):
            theirs = Path(entry.details["parent"], path.relative_to(folder))
            return theirs if theirs.exists() else None
    return None


def parents_checkpoints(start: RunStart) -> Path | None:
    """The folder of the checkpoint that the run was forked from, until it has gone past that."""
    forks = (x for x in start.journal if x.kind == "fork" and x.step == start.step)
    sources = [Path(x.details["checkpoint"]) for x in forks if "checkpoint" in x.details]
    return sources[-1].parent if sources else None
