"""What subscribers need to know of the journal that `RunStart` brings."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
    """Tells a fork from its parent, whose identity it has from the checkpoint. Else it is empty."""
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


def config_in_use(
    config: Mapping[str, Any], start: RunStart, previous: Mapping[str, Any]
) -> dict[str, Any]:
    """The config, with the saved value wherever it gives an edit that the resume did not apply.

    An entry is taken for that edit if it has the edit's value, and has changed since the `previous`
    config. Where that lacks the entry, its name must be the setting's.
    """
    used = dict(config)
    for name, value in config.items() if start.unapplied else ():
        if isinstance(value, Mapping):
            inner = previous.get(name)
            used[name] = config_in_use(value, start, inner if isinstance(inner, Mapping) else {})
            continue
        for edit in start.unapplied:
            if edit["now"] not in (repr(value), _as_float(value)):
                continue
            if name in previous:
                used[name] = previous[name]
            elif _is_name_of(str(name), edit["key"]):
                before = edit["before"]
                used[name] = float(before) if _as_float(before) else before
    return used


def _as_float(value: Any) -> str | None:
    try:
        return repr(float(value))
    except (TypeError, ValueError, RuntimeError):
        return None


def _is_name_of(name: str, key: str) -> bool:
    words = re.sub(r"\W", "_", name.lower()).replace("learning_rate", "lr")
    return f"_{key.lower()}_" in f"_{words}_"
