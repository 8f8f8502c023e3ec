"""The weights in a checkpoint: which they are, which validation scored, and loading them."""

import copy
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from trainbus._checkpoint.loading import describes_quantisation, load_module
from trainbus._checkpoint.wrappers import form_of, is_stored
from trainbus._common import torch_private
from trainbus._common.modules import plain_key, set_modes, submodules
from trainbus._common.tensors import is_shard
from trainbus._common.text import printable

Contents = Mapping[str, Any]
StateDict = dict[str, Any]


def without_optimizers(contents: Contents) -> dict[str, Any]:
    """The contents of a weights-only file: all that may affect a score, and no more.

    Any entry of `state` and any subscriber may hold weights, so only the optimizers and the loop
    are left out. Nothing resumes from the file, so its `state` holds the scored weights.
    """
    optimizers, modules = contents["loop"].get("settings", ()), contents["modules"]
    state = {
        name: _scored(contents, name) if name in modules else _pruned(_scored(contents, name))
        for name, entry in contents["state"].items()
        if name in modules or not (name in optimizers or _is_optimizer(entry))
    }
    kept = {k: v for k, v in contents.items() if k not in ("loop", "scored", "unlisted")}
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
    if not isinstance(entry, dict) or is_stored(entry):
        return None
    inner = [found for each in entry.values() if (found := _state_dict_in(each))]
    if inner:
        return inner[0] if len(inner) == 1 else None
    named = all(isinstance(key, str) for key in entry)
    has_tensors = any(isinstance(each, Tensor) or is_stored(each) for each in entry.values())
    return entry if named and has_tensors else None


def without_averaging(weights: StateDict) -> StateDict:
    """For the state of torch's `AveragedModel`, that of the model inside. Any other is kept."""
    keys = [key for key in weights if key != "n_averaged"]
    if "n_averaged" in weights and all(key.startswith("module.") for key in keys):
        return {key.removeprefix("module."): weights[key] for key in keys}
    return weights


def load_weights(
    model: nn.Module, weights: StateDict, in_eval: Collection[str] | None, source: str
) -> None:
    """Load strictly, or raise before anything is changed.

    Some layers change their weights in `train()` and `eval()`. So the model is loaded in its saved
    modes, with the submodules named in `in_eval` in eval mode. Its own modes are then restored.
    """
    live = model.state_dict()
    keys = {plain_key(model, key): key for key in live}
    versions = torch_private.module_versions(weights)
    if "n_averaged" not in keys and (inner := without_averaging(weights)) is not weights:
        weights, versions, in_eval = inner, None, None
    # The engine saves modules under plain names, but a subscriber saves its copy as it is.
    weights = {
        key.replace(f"{torch_private.COMPILED_MODULE}.", ""): value
        for key, value in weights.items()
    }

    problems = [f"it lacks {key}" for key in keys if key not in weights]
    problems += [f"the model has no {key}" for key in weights if key not in keys]
    problems += [
        f"{plain} is {form_of(weights[plain])} there and {form_of(live[key])} here"
        for plain, key in keys.items()
        if plain in weights and not _fits(model, key, live[key], weights[plain])
    ]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(
            f"{source} does not fit this model: {printable('; '.join(problems[:5]))}{more}. "
            "Nothing was changed. Build the model as it was trained, or name other weights."
        )

    state: Any = OrderedDict((key, _like(weights[plain], live[key])) for plain, key in keys.items())
    own = (torch_private.module_versions(live) or {}).items()
    versions = {name: (versions or {}).get(plain_key(model, name), each) for name, each in own}
    torch_private.set_module_versions(state, versions)
    own_modes = [(module, module.training) for module in model.modules()]
    try:
        if in_eval is not None:
            modules = model.named_modules()
            set_modes((each, plain_key(model, name) not in in_eval) for name, each in modules)
        load_module(model, state)
    finally:
        set_modes(own_modes)


def _fits(model: nn.Module, key: str, live: object, saved: object) -> bool:
    if (
        not isinstance(live, Tensor)
        or nn.parameter.is_lazy(live)
        or form_of(live) == form_of(saved)
    ):
        return True
    if describes_quantisation(key):
        return True
    owner, _, last = plain_key(model, key).rpartition(".")
    return last == "_extra_state" or torch_private.loads_in_its_own_way(
        submodules(model).get(owner)
    )


def _like(saved: Any, live: Any) -> Any:
    """For a tensor that FSDP2 has sharded, this rank's share. No rank waits for another."""
    if not is_shard(live):
        return saved
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(saved, live.device_mesh, live.placements, src_data_rank=None)
