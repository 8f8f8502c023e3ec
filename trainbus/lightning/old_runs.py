"""Turns a run folder of release 0.3, which held the whole job, into a `.ckpt` file."""

import io
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from trainbus import Checkpoint
from trainbus._common.files import atomic_write

_WEIGHT, _PICKLED = "trainbus weight", "trainbus pickled"


def is_old(snapshot: Checkpoint) -> bool:
    return "job" in snapshot.load()["state"]


def as_file(
    old: Checkpoint, found: Path | None, places: Collection[Path], is_ours: bool, name: str
) -> dict[Path, int]:
    """Write the file, and return its path and step. Skip another job's run, or an older one."""
    contents, folder = old.load(), old.path.parents[1]
    state, loop = contents["state"], contents["loop"]
    position, ranks = loop["position"], loop["ranks"]
    saved_to = {Path(each).name for each in state["job"]["identity"]}
    if not (is_ours or saved_to & {each.name for each in places}):
        return {}
    if found and zipfile.is_zipfile(found):
        theirs = torch.load(found, "cpu", weights_only=False, mmap=True)["global_step"]
        if theirs > state["job"]["checkpoint"]["global_step"]:
            return {}
    file = _restored(state["job"]["checkpoint"], state["model"])
    file["optimizer_states"] = [state[k] for k in state if k.startswith("optimizer")]
    point = "before validation" if position["validation_due"] else "between batches"
    file["trainbus"] = {
        "run_id": None,
        "step": old.step,
        "folder": ".",
        "point": point if position["in_epoch"] else "between epochs",
        "ranks": [_rank(own, own.get("state", state)["job"]) for own in ranks],
    }
    torch.save(file, data := io.BytesIO())
    atomic_write(folder / name, data.getvalue())
    return {folder / name: old.step}


def _rank(own: Mapping[str, Any], job: Mapping[str, Any]) -> dict[str, Any]:
    feed = own["feed"]
    kept = {key: job[key] for key in ("results", "metrics", "logging", "validation", "reloaded")}

    def moment(streams: object, holder: Mapping[str, Any]) -> dict[str, Any]:
        states = [*holder.get("generators", ())]
        generator = {"data[0].generator": {"generator": states[0]}} if len(states) == 1 else {}
        return {"streams": streams, "by_path": generator, "has_workers": False}

    opening = feed.get("opening")
    data = {"opening": opening and moment(opening["streams"], opening), "tape": {}, "first": None}
    return {"loop": kept | {"objects": {}}, "data": data | {"now": moment(own["streams"], feed)}}


def _restored(value: Any, weights: Mapping[str, Any]) -> Any:
    if type(value) is dict and _PICKLED in value:
        return torch.load(io.BytesIO(value[_PICKLED]), "cpu", weights_only=False)
    if type(value) is dict and _WEIGHT in value:
        name = value[_WEIGHT]
        return weights[name if name in weights else name.replace("_orig_mod.", "")]
    if isinstance(value, dict):
        return type(value)({key: _restored(each, weights) for key, each in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(_restored(each, weights) for each in value)
    return value
