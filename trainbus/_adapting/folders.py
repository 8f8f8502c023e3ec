"""Which folder an adapted run writes, and which checkpoint it goes on from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from trainbus import Checkpoint, RunFolder

NAME = "trainbus"


def runs_in(*parents: Path) -> list[Path]:
    """The run folders that an adapter has made there, the latest first."""
    found = (each for parent in parents for each in parent.glob(f"{NAME}*/run.json"))
    ours = [each for each in found if re.fullmatch(rf"{NAME}(-\d+)?", each.parent.name)]
    return [each.parent for each in sorted(ours, key=lambda each: -each.stat().st_mtime)]


def new_folder_in(parent: Path) -> Path:
    """Both engines let a script run again into one directory, so later runs are numbered."""
    folder, number = parent / NAME, 1
    while folder.exists():
        number += 1
        folder = parent / f"{NAME}-{number}"
    return folder


def own_folder(subscribers: Iterable[object]) -> RunFolder | None:
    return next((each for each in subscribers if isinstance(each, RunFolder)), None)


@dataclass(frozen=True)
class Place:
    """A checkpoint of a run folder."""

    folder: Path
    checkpoint: Checkpoint
    is_latest: bool


def place_in(folder: Path, step: int | None = None, or_earlier: bool = False) -> Place | None:
    """The folder's latest checkpoint, or the one that was taken with another engine's at `step`.

    A kill may have come between the two. The latest then serves, since it leads to the same state.
    """
    run = RunFolder(folder := folder.resolve())
    if (latest := run.latest()) is None:
        return None
    if step is None or latest.step <= step:
        return Place(folder, latest, True)
    fitting = [x for x in run.checkpoints() if x.step == step or (or_earlier and x.step < step)]
    return Place(folder, fitting[-1], False) if fitting else None


def to_explain(folder: Path | None, step: int, steps_trained: int) -> tuple[Path, Place | None]:
    """The place from which a step is made again. With None, that is the model as built."""
    if folder is None or not (folder / "run.json").exists():
        raise ValueError(f"explain needs the run's folder, as run=...; got {folder}")
    place = place_in(folder, step - 1, or_earlier=True)
    if place is None and steps_trained:
        raise ValueError(
            f"No checkpoint is from before step {step}, and this model has trained. Build the job "
            "again, and call explain in place of training."
        )
    return folder, place
