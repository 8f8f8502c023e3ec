"""Finds the run folder for a `fit`, and the checkpoint in it that `ckpt_path` stands for."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from trainbus import ResumeWarning
from trainbus._adapting import folders
from trainbus._adapting.folders import Place
from trainbus._adapting.job import STATE, Question
from trainbus.lightning import state
from trainbus.lightning.writing import MARK, model_checkpoints

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class Request:
    """What `fit` or `explain` was asked, beyond what Lightning passes on."""

    wants_last: bool = False
    question: Question | None = None
    folder: Path | None = None


def identity(trainer: "Trainer") -> list[str]:
    """What tells one job from another that shares its `log_dir`: where its checkpoints go."""
    return sorted(str(each.dirpath) for each in model_checkpoints(trainer))


def home_of(trainer: "Trainer") -> Path:
    """All ranks must ask. A run folder is always local."""
    found = map(str, filter(None, (trainer.log_dir, trainer.default_root_dir, ".")))
    return Path(next(each for each in found if "://" not in each)).resolve()


def last_needs_the_version(trainer: "Trainer", home: Path) -> bool:
    """Whether the job's checkpoints go elsewhere each time that its logger takes a new version."""
    places = identity(trainer)
    moves = not places or any(Path(each).resolve().is_relative_to(home) for each in places)
    return moves and home.match("version_*") and not folders.own_folder(trainer.subscribers)


def locate(
    trainer: "Trainer",
    request: Request,
    home: Path,
    given: Mapping[str, Any],
    weights_only: bool | None,
) -> tuple[Path, Place | None]:
    """The folder to write, and the place to go on from. `given` is the `.ckpt`, if any."""
    own = folders.own_folder(trainer.subscribers)
    if request.question:
        folder = own.path if own else request.folder
        return folders.to_explain(folder, request.question.step, trainer.global_step)
    place = None
    if request.wants_last:
        place = _last(trainer, home, given, own.path if own and own.latest() else None)
    elif MARK in given:
        place = _twin_of(trainer, given, weights_only)
    if place and given and _hooks_rebuilt_the_weights(trainer, given, place):
        place = None
    if place is None and MARK in given and "optimizer_states" in given:
        warnings.warn(
            f"{given[MARK]['folder']} has no checkpoint of step {given[MARK]['step']} with these "
            "weights. So the run goes on as Lightning would, without the random streams and the "
            "place in the data.",
            ResumeWarning,
            stacklevel=1,
        )
    elif place is None and request.wants_last and not given:
        hint = " To go on with an earlier version, give the logger its number, as version=0."
        warnings.warn(
            'ckpt_path="last" found no checkpoint, so the run starts afresh.'
            + hint * last_needs_the_version(trainer, home),
            stacklevel=1,
        )
    if own:
        return own.path, place
    goes_on = place and place.is_latest and _is_this_job(trainer, place)
    return place.folder if place and goes_on else folders.new_folder_in(home), place


def _is_this_job(trainer: "Trainer", place: Place) -> bool:
    saved = place.checkpoint.load()["state"].get(STATE, {})
    return bool(saved.get("identity") == identity(trainer))


def _last(
    trainer: "Trainer", home: Path, given: Mapping[str, Any], own: Path | None
) -> Place | None:
    """A logger takes a new version in each process, so the other versions are looked at too."""
    versions = home.parent.glob("version_*") if identity(trainer) else ()
    marked = [Path(given[MARK]["folder"])] if MARK in given else []
    for folder in [own] if own else [*folders.runs_in(*{home, *versions}), *marked]:
        place = folders.place_in(folder)
        if place and (own or folder in marked or _is_this_job(trainer, place)):
            saved = place.checkpoint.load()["state"][STATE]["checkpoint"]
            # Lightning's own Trainer may have gone on since.
            is_behind = not marked and given and given["global_step"] > saved["global_step"]
            return None if is_behind else place
    return None


def _twin_of(
    trainer: "Trainer", given: Mapping[str, Any], weights_only: bool | None
) -> Place | None:
    """A script may have edited the file's weights, and those are then what it wants."""
    place = folders.place_in(Path(given[MARK]["folder"]), given[MARK]["step"])
    if place is None or place.checkpoint.step != given[MARK]["step"]:
        return place
    saved = place.checkpoint.load()["state"]
    ours = state.as_checkpoint(trainer, saved[STATE], saved["model"], weights_only)["state_dict"]
    theirs = given["state_dict"]
    tensors = (name for name, each in ours.items() if isinstance(each, torch.Tensor))
    same = ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in tensors)
    return place if same else None


def _hooks_rebuilt_the_weights(trainer: "Trainer", given: Mapping[str, Any], place: Place) -> bool:
    """As `ModelPruning` does. Then only Lightning's own file fits a new module."""

    def names(weights: Mapping[str, Any]) -> set[str]:
        return {name.replace("_orig_mod.", "") for name in weights}

    wanted = names(trainer.lightning_module.state_dict())
    saved = names(place.checkpoint.load()["state"]["model"])
    return names(given["state_dict"]) == wanted and not wanted <= saved
