"""`train` and `explain`, and how they choose a checkpoint and a run folder."""

import contextlib
import importlib
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainbus import Explanation, RunFolder
from trainbus._plugins import run as runs
from trainbus._plugins.explaining import Explained, Question
from trainbus._plugins.run import Start
from trainbus.hf import old_runs
from trainbus.hf.internals import STATE_FILE, read_added
from trainbus.hf.training import Replay, Training

if TYPE_CHECKING:
    from transformers import Trainer
    from transformers.trainer_utils import TrainOutput

OLDEST = 4, 57


def train(
    trainer: "Trainer",
    resume_from_checkpoint: str | os.PathLike[str] | bool | None = None,
    *,
    subscribers: Iterable[object] = (),
) -> "TrainOutput":
    """Calls `trainer.train()` with the plug-in, and returns what that returns.

    The job gets an exact resume, and a run folder in `output_dir`.

    Args:
        trainer: A `transformers.Trainer`, or an object of a subclass.
        resume_from_checkpoint: A `checkpoint-N` folder, or True for the newest that is whole.
        subscribers: They get the loop's events. A `RunFolder` among them replaces the usual one.
    """
    _check(trainer)
    subscribers = tuple(subscribers)
    runs.check_subscribers(subscribers, "the Trainer")
    found: list[Any] = [None]
    if trainer.is_world_process_zero():
        try:
            found = [_locate(trainer, resume_from_checkpoint, runs.own_folder(subscribers))]
        except ValueError as error:
            found = [error]
    (located,) = importlib.import_module("accelerate.utils").broadcast_object_list(found)
    if isinstance(located, ValueError):
        raise located
    file, start = located
    return Training(trainer, file, start, subscribers).train()


def explain(
    trainer: "Trainer", step: int, *, run: str | os.PathLike[str] | None = None
) -> Explanation:
    """Explain a step, as `Engine.explain` does, in place of `train`. Culprits are row numbers.

    Args:
        trainer: Built as it was for `train`.
        step: The step's number, which is the Trainer's `global_step`.
        run: The run folder. By default, the latest in `output_dir`.
    """
    _check(trainer)
    known = [Path(run).resolve()] if run else runs.runs_in(Path(trainer.args.output_dir))
    question = Question(step, next(iter(known), None))
    with contextlib.suppress(Explained):
        Replay(trainer, question).train()
    if question.answer is None:
        raise ValueError(f"The job ended before step {step}. Build it as it was for train.")
    return question.answer


def _check(trainer: object) -> None:
    try:
        library = importlib.import_module("transformers")
    except ImportError as error:
        raise ImportError(
            "This needs transformers, from trainbus's `hf` extra. Run `pip install transformers "
            'accelerate`, or in a clone of trainbus: pip install ".[hf]"'
        ) from error
    if tuple(map(int, library.__version__.split(".")[:2])) < OLDEST:
        raise ImportError(
            f"trainbus needs transformers 4.57 or newer, and {library.__version__} is installed."
        )
    if not isinstance(trainer, library.Trainer):
        raise TypeError(f"This takes a transformers.Trainer; got {type(trainer).__name__}")


def _locate(
    trainer: "Trainer", wanted: str | os.PathLike[str] | bool | None, own: RunFolder | None
) -> tuple[Path | None, Start]:
    """The `checkpoint-N` folder to go on from, if any, and the run folder."""
    home, file, snapshot = Path(trainer.args.output_dir).resolve(), None, None
    if wanted is True:
        for folder in [own.path] if own else runs.runs_in(home)[:1]:
            old_runs.add_checkpoint(folder, home, _steps_in(home), trainer)
        if not _steps_in(home):
            raise ValueError(f"resume_from_checkpoint=True found no checkpoint in {home}")
        file = _newest_whole(home, max(_steps_in(home)))
    elif wanted:
        file = Path(wanted).resolve()
        if file.is_dir() and (number := _step_of(file)) is not None:
            file = _newest_whole(file.parent, number)
    if file and "run_id" in (mark := read_added(file, 0, trainer.args.world_size)):
        snapshot = runs.find_snapshot(
            file, {**mark, "is_last": wanted is True}, own.path if own else None
        )
    if own and wanted and not snapshot:
        runs.make_room(own.path)
    if snapshot or own:
        return file, Start(snapshot.path.parents[1] if snapshot else own.path, snapshot=snapshot)  # type: ignore[union-attr]
    # The Trainer pushes `output_dir` to the Hub, except links and names that start with "_".
    folder = runs.new_folder_in(home, prefix="_")
    folder.mkdir(parents=True)
    with contextlib.suppress(OSError):
        folder.with_name(folder.name[1:]).symlink_to(folder.name, target_is_directory=True)
    return file, Start(folder)


def _step_of(folder: Path) -> int | None:
    return int(found[1]) if (found := re.fullmatch(r"checkpoint-(\d+)", folder.name)) else None


def _steps_in(home: Path) -> list[int]:
    return [step for each in home.glob("checkpoint-*") if (step := _step_of(each)) is not None]


def _newest_whole(home: Path, latest: int) -> Path | None:
    """The newest whole checkpoint. The Trainer writes its state last, so a kill shows by that."""
    for step in sorted((each for each in _steps_in(home) if each <= latest), reverse=True):
        if ((folder := home / f"checkpoint-{step}") / STATE_FILE).exists():
            return folder
        warnings.warn(f"{folder} is not whole, so the run goes on from before it.", stacklevel=4)
    return None
