"""Which parts of a checkpoint's contents are weights, and which weights validation scored."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

Contents = Mapping[str, Any]
StateDict = dict[str, Any]


def without_optimizers(contents: Contents) -> dict[str, Any]:
    """The contents of a weights-only file: all that may have earned a score, and no more.

    Any entry of `state` and any subscriber may hold weights, so only the optimizers and the loop
    are left out. Nothing resumes from the file, so its `state` holds the scored weights.
    """
    optimizers, modules = contents["loop"].get("settings", ()), contents["modules"]
    state = {
        name: _scored(contents, name) if name in modules else _pruned(_scored(contents, name))
        for name, entry in contents["state"].items()
        if name in modules or not (name in optimizers or _is_optimizer(entry))
    }
    kept = {key: value for key, value in contents.items() if key not in ("loop", "scored")}
    return {**kept, "state": state, "subscribers": _pruned(contents.get("subscribers", {}))}


def _is_optimizer(value: object) -> bool:
    return isinstance(value, Mapping) and "param_groups" in value


def _pruned(value: Any) -> Any:
    """The same structure without the state of any optimizer inside it."""
    if type(value) in (list, tuple):
        return type(value)(None if _is_optimizer(each) else _pruned(each) for each in value)
    if not isinstance(value, dict):
        return value
    kept = copy.copy(value)  # A state dict carries its modules' versions as an attribute.
    for key, each in value.items():
        if _is_optimizer(each):
            del kept[key]
        else:
            kept[key] = _pruned(each)
    return kept


def _scored(contents: Contents, name: str) -> Any:
    entry, overlay = contents["state"][name], contents.get("scored", {}).get(name)
    if overlay:
        entry = copy.copy(entry)
        entry.update(overlay)
    return entry


def named_weights(contents: Contents) -> dict[str, StateDict]:
    """The scored state dict of each module, and of each other entry or subscriber that has one."""
    slim = without_optimizers(contents) if "loop" in contents else contents
    found = {}
    for name, entry in (*slim.get("subscribers", {}).items(), *slim["state"].items()):
        if name in slim["modules"] and entry is slim["state"][name]:
            found[name] = _scored(slim, name)
        elif inner := _state_dict_in(entry):
            found[name] = inner
    return found


def _state_dict_in(entry: object) -> StateDict | None:
    """The entry if it maps names to tensors, or else the only such dict inside it."""
    if not isinstance(entry, dict):
        return None
    inner = [found for each in entry.values() if (found := _state_dict_in(each))]
    if inner:
        return inner[0] if len(inner) == 1 else None
    named = all(isinstance(key, str) for key in entry)
    return entry if named and any(isinstance(each, Tensor) for each in entry.values()) else None


def without_averaging(weights: StateDict) -> StateDict:
    """For the state of torch's `AveragedModel`, that of the model inside. Any other is kept."""
    keys = [key for key in weights if key != "n_averaged"]
    if "n_averaged" in weights and all(key.startswith("module.") for key in keys):
        return {key.removeprefix("module."): weights[key] for key in keys}
    return weights
