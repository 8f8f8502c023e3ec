"""Loading an optimizer, or a wrapper around several, with the parameters that it trained.

torch's `load_state_dict` matches state by position, casts it to each parameter's dtype, and
replaces the groups and rate tensors that wrappers, schedulers and compiled steps refer to.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from trainbus._checkpoint.schema import ParamChangesState, base_rate, saved_groups
from trainbus._common import torch_private
from trainbus._common.tensors import fill, is_on_disk, is_shard, is_wrapper, map_inner, share_of
from trainbus._common.trees import map_tensors, tensors_by_path
from trainbus.engine.ranks import parallel

Names = list[list[str]]
"""The names of the parameters in each group."""

_IMPLEMENTATION = {"decoupled_weight_decay", "fused", "foreach", "capturable", "differentiable"}
"""Settings that newer versions of torch have added, or that only choose a kernel."""
_OF_CYCLES = {"max_lr", "min_lr", "max_momentum", "base_momentum"}
"""Settings that `OneCycleLR` keeps in the groups."""


def owned(saved: Any, leave_on_disk: bool = False) -> Any:
    """Clone loaded state, so that it is safe to keep. A tensor that occurs twice is cloned once.

    Optimizers alias what they load. Loaded storage may be a mapped file, and torch cannot make it
    copy-on-write, so every later snapshot would have to copy it at once.
    """
    copies: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if leave_on_disk and is_on_disk(tensor):
            return tensor
        if id(tensor) not in copies:
            copies[id(tensor)] = map_inner(tensor, lambda each: each.clone())
        return copies[id(tensor)]

    def other(leaf: object) -> object:
        return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf

    return map_tensors(saved, once, other)


def settings_of(optimizer: Any) -> list[dict[str, str]]:
    """Each group's base rate, momentum, weight decay and the like, as text."""
    keys = {key for each in (optimizer, *_inside(optimizer)) for key in _defaults(each)} - {"lr"}
    keys |= _OF_CYCLES
    return [
        {k: repr(v) for k, v in group.items() if k in keys and isinstance(v, int | float | tuple)}
        | ({} if group.get("lr") is None else {"lr": repr(base_rate(group))})
        for group in optimizer.param_groups
    ]


def _defaults(optimizer: object) -> set[str]:
    return set(getattr(optimizer, "defaults", ())) - _IMPLEMENTATION


def misfits(name: str, optimizer: Any, saved: Any, here: Names, there: Names | None) -> list[str]:
    """Why `saved` cannot be loaded. Without the saved names, `there`, only sizes are compared."""
    sizes = [[len(group["params"]) for group in saved_groups(saved)], list(map(len, here))]
    regrouped = False
    if there is not None:
        ours, theirs = ({each for group in side for each in group} for side in (here, there))
        sizes[0] = list(map(len, there))
        regrouped = len(here) == len(there) and sum(sizes[0]) == sum(sizes[1])
        if regrouped and ours != theirs and len(ours) == len(theirs):
            return [f"{name} trained {min(theirs - ours)} there and {min(ours - theirs)} here"]
    if sizes[0] and sizes[0] != sizes[1] and not regrouped:
        return [f"{name} has groups of {sizes[0]} tensors there and {sizes[1]} here"]
    if missing := missing_settings(optimizer, saved):
        return [f"{name} was another kind of optimizer, without {sorted(missing)}"]
    return []


def missing_settings(optimizer: Any, saved: Any) -> set[str]:
    """The optimizer's settings that the saved groups lack, as when it is of another class."""
    groups = saved_groups(saved)
    return _defaults(optimizer).difference(*groups) if groups else set()


def order_of_groups(here: Names, there: Names) -> list[int] | None:
    """The script's index of each saved group, or None if it groups the parameters differently."""
    if here == there:
        return list(range(len(here)))
    places = {frozenset(names): index for index, names in enumerate(here)}
    order = [places[key] for key in map(frozenset, there) if key in places]
    return order if len(order) == len(there) else None


def arrange(optimizer: Any, here: Names, there: Names) -> None:
    """Put the parameters in their saved places, so that torch matches the state rightly."""
    if here == there:
        return
    groups = list(optimizer.param_groups)
    by_name = {
        name: parameter
        for names, group in zip(here, groups, strict=True)
        for name, parameter in zip(names, group["params"], strict=True)
    }
    if (order := order_of_groups(here, there)) is not None:
        optimizer.param_groups[:] = [groups[index] for index in order]
    for group, names in zip(optimizer.param_groups, there, strict=True):
        group["params"][:] = [by_name[name] for name in names]


def load(optimizer: Any, saved: Any, keep_dtypes: bool) -> None:
    """Load an optimizer's state. Without `keep_dtypes`, it takes the parameters' dtypes."""
    parts = [each for each in (optimizer, *_inside(optimizer)) if torch_private.runs_hooks(each)]
    with contextlib.ExitStack() as stack:
        for part in parts:
            stack.enter_context(_loading_in_place(part))
        # The hook reads only this rank's share. What a wrapper would keep for itself is read whole.
        plain = (
            parts == [optimizer]
            and isinstance(saved, dict)
            and set(saved) == {"state", "param_groups"}
        )
        saved = owned(saved, leave_on_disk=plain)
        wanted = tensors_by_path(saved)  # Before the load, which may take `saved` apart.
        optimizer.load_state_dict(saved)
    for path, tensor in tensors_by_path(optimizer.state_dict()).items() if keep_dtypes else ():
        old = wanted.get(path, tensor)
        if old.dtype != tensor.dtype and not (is_shard(tensor) or path.endswith(".lr")):
            tensor.data = old.to(tensor.device, copy=True)


def _inside(wrapper: object) -> list[Optimizer]:
    """The optimizers that a wrapper holds, also in lists and dicts."""
    found: dict[int, Optimizer] = {}
    for value in getattr(wrapper, "__dict__", {}).values():
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, dict | list | tuple) else [value]:
            if hasattr(item, "param_groups") and id(item) not in found and item is not wrapper:
                found.update((id(each), each) for each in (item, *_inside(item)))
    return list(found.values())


@contextlib.contextmanager
def _loading_in_place(optimizer: Optimizer) -> Iterator[None]:
    """Keep the same groups and state objects. Hooks do it, as a wrapper decides when to load."""
    groups, state = optimizer.param_groups, optimizer.state
    parameters: list[Any] = [each for group in groups for each in group["params"]]
    withheld: list[tuple[Tensor, str, object]] = []

    def before(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        places = (place for group in saved["param_groups"] for place in group["params"])
        entries = dict(saved["state"])
        for place, parameter in zip(places, parameters, strict=False):
            if isinstance(entries.get(place), dict):
                entry = entries[place] = dict(entries[place])
                for key, value in entry.items():
                    if isinstance(value, np.ndarray | str | bytes):  # torch would garble these.
                        withheld.append((parameter, key, value))
                        entry[key] = None
                    elif is_wrapper(value):  # torch would cast it, which few subclasses support.
                        move = functools.partial(Tensor.to, device=parameter.device)
                        withheld.append((parameter, key, map_inner(value, move)))
                        entry[key] = None
                    elif is_shard(parameter) and _shape(value) == parameter.shape:
                        entry[key] = share_of(value, parameter)
        return dict(parallel.in_memory({**saved, "state": entries}))

    def after(_: Optimizer) -> None:
        loaded = [dict(group) for group in optimizer.param_groups]
        _keep_rate_tensors(groups, loaded)
        pairs: list[tuple[Any, Any]] = [
            *zip(groups, loaded, strict=True),
            (state, dict(optimizer.state)),
        ]
        for old, new in pairs:
            old.clear()
            old.update(new)
        optimizer.param_groups, optimizer.state = groups, state
        for parameter, key, value in withheld:
            state[parameter][key] = value

    with (
        optimizer.register_load_state_dict_pre_hook(before),
        optimizer.register_load_state_dict_post_hook(after),
    ):
        yield


def _shape(value: object) -> torch.Size | None:
    return value.shape if isinstance(value, Tensor) else None


def _keep_rate_tensors(live: Sequence[dict[str, Any]], loaded: Sequence[dict[str, Any]]) -> None:
    """Load each `lr` tensor in place, since a compiled step or a CUDA graph may hold it."""
    chosen: dict[object, Tensor] = {}
    for old, new in zip(live, loaded, strict=True):
        tensor, rate = old.get("lr"), new.get("lr")
        key = id(rate) if isinstance(rate, Tensor) else rate
        if key not in chosen and isinstance(tensor, Tensor) and rate is not None:
            if not any(tensor is taken for taken in chosen.values()):
                chosen[key] = tensor.fill_(float(rate))
            elif isinstance(rate, Tensor):
                chosen[key] = rate.to(tensor.device)
        if key in chosen and (isinstance(tensor, Tensor) or isinstance(rate, Tensor)):
            new["lr"] = chosen[key]


class ExtraParameters:
    """Parameters that an optimizer trains but no module in `state` holds, like a temperature."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters

    def state_dict(self) -> dict[str, Tensor]:
        return {str(index): each.detach() for index, each in enumerate(self.parameters)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        with torch.no_grad():
            for parameter, saved in zip(self.parameters, state.values(), strict=True):
                fill(parameter, saved)


class ParamChanges:
    """Notes parameters frozen or unfrozen, and groups added, since the job was built.

    A resumed script builds the job as it was at step 0, so these changes must be made again.
    Parameters are known by their place in the list.
    """

    def __init__(self, parameters: list[Tensor], optimizers: Mapping[str, Any]) -> None:
        self._parameters = parameters
        self._places = {id(each): place for place, each in enumerate(self._parameters)}
        self._optimizers = optimizers
        self._trained = [each.requires_grad for each in self._parameters]
        self._groups = {name: len(each.param_groups) for name, each in optimizers.items()}

    def state_dict(self) -> ParamChangesState:
        flags = enumerate(zip(self._parameters, self._trained, strict=True))
        return {
            "flags": {place: not was for place, (each, was) in flags if each.requires_grad != was},
            "groups": {
                name: {
                    index: [self._places.get(id(each)) for each in group["params"]]
                    for index, group in enumerate(optimizer.param_groups)
                    if index >= self._groups[name]
                }
                for name, optimizer in self._optimizers.items()
            },
        }

    def undo(self) -> None:
        """Make the job as it was built, so that an earlier checkpoint can be loaded."""
        for parameter, trained in zip(self._parameters, self._trained, strict=True):
            if parameter.requires_grad != trained:
                parameter.requires_grad = trained
            parameter.grad = None
        for name, optimizer in self._optimizers.items():
            for group in optimizer.param_groups[self._groups[name] :]:
                for parameter in group["params"]:
                    getattr(optimizer, "state", {}).pop(parameter, None)
            del optimizer.param_groups[self._groups[name] :]

    def renumbered(self, state: ParamChangesState, then: list[Tensor]) -> ParamChangesState:
        """Renumber saved changes for a job that has more parameters now than the list `then`."""
        now: dict[Any, int] = {old: self._places[id(each)] for old, each in enumerate(then)}
        return {
            "flags": {now[old]: flag for old, flag in state["flags"].items() if old in now},
            "groups": {
                name: {index: list(map(now.get, places)) for index, places in groups.items()}
                for name, groups in state["groups"].items()
            },
        }

    def missing_groups(self, state: ParamChangesState, name: str) -> list[list[Tensor]]:
        """The groups that the run added to an optimizer, and that it does not have now."""
        have, known = len(self._optimizers[name].param_groups), range(len(self._parameters))
        return [
            [self._parameters[place] for place in places if place is not None]
            for index, places in state["groups"].get(name, {}).items()
            if index >= have and all(place in known for place in places)
        ]

    def load_state_dict(self, state: ParamChangesState) -> None:
        for place, flag in state["flags"].items():
            if place < len(self._parameters):
                self._parameters[place].requires_grad = flag  # A lazy one has no methods yet.
                self._trained[place] = not flag
        for name, optimizer in self._optimizers.items():
            for parameters in self.missing_groups(state, name):
                optimizer.add_param_group({"params": parameters})
            self._groups[name] = min(state["groups"].get(name) or [self._groups[name]])
