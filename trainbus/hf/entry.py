"""The two calls, and what they refuse or find out before the Trainer starts."""

import importlib
import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from trainbus import Explanation, ResumeWarning
from trainbus._adapting import folders
from trainbus._adapting.folders import Place
from trainbus._adapting.job import Question
from trainbus._adapting.patching import overrides, patched
from trainbus.hf.loop import Training
from trainbus.hf.saving import MARK

if TYPE_CHECKING:
    from transformers import Trainer
    from transformers.trainer_utils import TrainOutput

REFUSED = "deepspeed", "fsdp", "parallelism_config", "auto_find_batch_size", "enable_jit_checkpoint"
OWN_LOOP = "_inner_training_loop", "_run_epoch"


def train(
    trainer: "Trainer",
    resume_from_checkpoint: str | os.PathLike[str] | bool | None = None,
    *,
    subscribers: Iterable[object] = (),
) -> "TrainOutput":
    """Takes the place of `trainer.train()`, and returns the same.

    It gives the same numbers, and leaves a run folder in `output_dir`.

    Args:
        trainer: A `transformers.Trainer`, or an object of a subclass.
        resume_from_checkpoint: A `checkpoint-N` folder, or True for the run's latest checkpoint.
        subscribers: Attached to the engine. A `RunFolder` among them replaces the usual one.
    """
    _refuse(trainer)
    subscribers = tuple(subscribers)
    found = _locate(
        trainer, resume_from_checkpoint or None, subscribers
    )  # The first rank's counts.
    folder, place, theirs = importlib.import_module("accelerate.utils").broadcast_object_list(
        [found]
    )[0]
    job = Training(trainer, folder, place.checkpoint if place else None, subscribers, None)
    with patched(trainer, _inner_training_loop=job.run):
        return trainer.train(resume_from_checkpoint=theirs)


def explain(
    trainer: "Trainer",
    step: int,
    *,
    run: str | os.PathLike[str] | None = None,
    skipped: int = False,
    subscribers: Iterable[object] = (),
) -> Explanation:
    """As `Engine.explain`. Call it in place of `train`. Its culprits are rows of its `batches`.

    Args:
        trainer: Built as it was for `train`.
        step: The step's number, which is the Trainer's `global_step`.
        run: The run folder. By default, the latest in `output_dir`.
        skipped: As for `Engine.explain`.
        subscribers: Those that `train` had.
    """
    _refuse(trainer)
    subscribers = tuple(subscribers)
    own = folders.own_folder(subscribers)
    known = [own.path] if own else [Path(run)] if run else folders.runs_in(_home(trainer))
    folder, place = folders.to_explain(next(iter(known), None), step, trainer.state.global_step)
    job = Training(
        trainer, folder, place.checkpoint if place else None, subscribers, Question(step, skipped)
    )
    handler, reporters = trainer.callback_handler, _transformers().integrations.__name__
    silent = [x for x in handler.callbacks if not type(x).__module__.startswith(reporters)]
    with patched(trainer, _inner_training_loop=job.run), patched(handler, callbacks=silent):
        trainer.train()
    assert job.explanation is not None
    return job.explanation


def _transformers() -> ModuleType:
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise ImportError(
            "This needs transformers, from trainbus's `hf` extra. Run `pip install transformers "
            'accelerate`, or in a clone of trainbus: pip install ".[hf]"'
        ) from error


def _refuse(trainer: "Trainer") -> None:
    base = _transformers().Trainer
    if not isinstance(trainer, base):
        raise TypeError(f"This takes a transformers.Trainer; got {type(trainer).__name__}")
    args, launched_as = trainer.args, trainer.accelerator.distributed_type.value
    found = [f"{name}={getattr(args, name)!r}" for name in REFUSED if getattr(args, name)]
    found += [
        f"a subclass with its own {name}" for name in OWN_LOOP if overrides(trainer, base, name)
    ]
    if launched_as != "NO" and not launched_as.startswith("MULTI_"):
        found.append(launched_as)  # Such as XLA, for a TPU.
    if trainer.is_distributed_loading_by_transformers:
        found.append("a model that from_pretrained has sharded")
    if any(word in args.optim.value for word in ("layerwise", "lomo")):
        found.append(f"optim={args.optim.value!r}, which updates during the backward pass")
    if found:
        raise NotImplementedError(
            f"trainbus.hf cannot honour {', '.join(found)}. Do without, or use trainer.train()."
        )


def _home(trainer: "Trainer") -> Path:
    return Path(trainer.args.output_dir).resolve()


def _locate(
    trainer: "Trainer", wanted: str | os.PathLike[str] | bool | None, subscribers: Iterable[object]
) -> tuple[Path, Place | None, str | None]:
    """The folder to write, and what to go on from: a place of ours, or a Trainer's folder."""
    home, own, place, theirs = _home(trainer), folders.own_folder(subscribers), None, None
    if isinstance(wanted, bool):
        theirs = _transformers().trainer_utils.get_last_checkpoint(home) if home.is_dir() else None
        known = [own.path] if own else folders.runs_in(home)
        place = next(filter(None, map(folders.place_in, known)), None)
        if place and theirs and not Path(theirs, MARK).exists():  # The Trainer itself wrote it.
            place = place if place.checkpoint.step >= int(theirs.rpartition("-")[2]) else None
        if not (place or theirs):
            raise ValueError(f"resume_from_checkpoint=True found no checkpoint in {home}")
    elif wanted:
        theirs = os.fspath(wanted)
    if not place and theirs and (mark := Path(theirs, MARK)).exists():
        named = json.loads(mark.read_text())
        if not (place := folders.place_in(mark.parent / named["folder"], named["step"])):
            warnings.warn(
                f"The run folder has no checkpoint of step {named['step']}. So the run goes on "
                f"from {theirs} as the Trainer would, which may not be exact.",
                ResumeWarning,
                stacklevel=3,
            )
    goes_on = place and place.is_latest and place.folder.parent == home
    folder = own.path if own else place.folder if place and goes_on else folders.new_folder_in(home)
    return folder, place, None if place else theirs
