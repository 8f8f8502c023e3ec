"""Notes which tensors of the state share memory, and makes them share it again after a load.

A checkpoint holds each tensor's own elements, and never the rest of its storage. This module
records only how the tensors overlap.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import TypedDict

import torch
from torch import Tensor, nn

from trainbus._common.tensors import fill, is_expanded

Named = Mapping[str, Tensor]
Group = dict[str, tuple[int, tuple[int, ...], tuple[int, ...]]]
"""Tensors that overlap. Each has its offset in the group in bytes, its shape and its stride."""


class Aliases(TypedDict):
    """What a checkpoint's layout holds under "aliases"."""

    groups: list[Group]
    same: dict[str, str]
    """For a tensor that the run has put in a dict or list, an earlier name of the same object."""
    autograd: dict[str, tuple[bool, bool, bool]]
    """For the other such tensors, whether each is a Parameter, requires grad and is a leaf."""


def describe(tensors: Named, replaced: Collection[str]) -> Aliases:
    """Describe which tensors share memory. The `replaced` names must come last in `tensors`."""
    first = {id(each): name for name, each in reversed([*tensors.items()])} if replaced else {}
    same = {name: first[id(tensors[name])] for name in replaced}
    same = {name: other for name, other in same.items() if name != other}
    flags = {
        name: (isinstance(each, nn.Parameter), each.requires_grad, each.is_leaf)
        for name, each in tensors.items()
        if name in replaced and name not in same
    }
    groups = list(_groups({k: v for k, v in tensors.items() if k not in same} if same else tensors))
    return {
        "groups": groups,
        "same": same,
        "autograd": {k: v for k, v in flags.items() if any(v[:2])},
    }


def separate(tensors: Named, saved: Aliases) -> None:
    """Before a load, give its own memory to each tensor that shares some and did not when saved."""
    then = {name: group for group in saved["groups"] for name in group}
    for group in list(_groups(tensors)):
        first = tensors[name := next(iter(group))]
        kept = _in_place(tensors, then[name], name) if name in then else []
        for each in (tensors[other] for other in group if other not in kept):
            if each is not first or is_expanded(each):
                each.data = each.detach().clone()


def restore(tensors: Named, replaced: Collection[str], saved: Aliases) -> dict[str, Tensor]:
    """After a load, join the tensors again. Returns the objects for the `replaced` names."""
    found = dict(tensors)
    viewed: dict[str, Group] = {}
    for group in saved["groups"]:
        fits = (k for k in group if k in found and _has_memory(found[k]))
        group = {name: group[name] for name in fits if found[name].shape == group[name][1]}
        _join(found, group)
        viewed |= dict.fromkeys(group, group)
    for name, (is_parameter, requires_grad, is_leaf) in saved["autograd"].items():
        if name in replaced and is_leaf:
            each = found[name].requires_grad_(requires_grad)
            found[name] = nn.Parameter(each, requires_grad) if is_parameter else each
    for name, (*_, is_leaf) in saved["autograd"].items():
        if name in replaced and not is_leaf:
            others = (found[other] for other in viewed.get(name, ()))
            found[name] = _in_a_graph(found[name], [x for x in others if x.requires_grad])
    return {name: found.get(saved["same"].get(name, name), found[name]) for name in replaced}


@torch.enable_grad()
def _in_a_graph(tensor: Tensor, bases: list[Tensor]) -> Tensor:
    """Make the tensor a non-leaf again. A view of a parameter passes its gradient to that base."""
    if bases:
        return bases[0].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    result = tensor.detach().requires_grad_().clone()
    result.data = tensor
    return result


def _has_memory(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_conj())


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _length(tensor: Tensor, stride: tuple[int, ...]) -> int:
    """The bytes from its first element to the end of its last, if it has this stride."""
    steps = sum((size - 1) * step for size, step in zip(tensor.shape, stride, strict=True))
    return (steps + 1) * tensor.itemsize


def _groups(tensors: Named) -> Iterator[Group]:
    """Yield the groups of overlapping tensors. An expanded tensor overlaps itself, so it counts."""
    by_storage: dict[object, dict[str, Tensor]] = {}
    for name, each in tensors.items():
        if _has_memory(each) and each.numel():
            by_storage.setdefault(each.untyped_storage(), {})[name] = each
    for sharing in by_storage.values():
        if len(sharing) == 1 and not is_expanded(*sharing.values()):
            continue
        runs: list[list[str]] = []
        end, order = 0, {name: place for place, name in enumerate(sharing)}
        for name, each in sorted(sharing.items(), key=lambda item: _start(item[1])):
            if _start(each) >= end:
                runs.append([])
            runs[-1].append(name)
            end = max(end, _start(each) + _length(each, each.stride()))
        for run in (x for x in runs if len(x) > 1 or is_expanded(sharing[x[0]])):
            zero = _start(sharing[run[0]])
            named = ((name, sharing[name]) for name in sorted(run, key=order.__getitem__))
            yield {name: (_start(x) - zero, tuple(x.shape), x.stride()) for name, x in named}


def _in_place(tensors: Named, group: Group, anchor: str) -> list[str]:
    """The members that already lie where they should, if `anchor` stays where it is."""
    storage, zero = tensors[anchor].untyped_storage(), _start(tensors[anchor]) - group[anchor][0]
    return [
        name
        for name, (start, _, stride) in group.items()
        if (each := tensors.get(name)) is not None and _has_memory(each)
        if each.untyped_storage() is storage
        and (_start(each) - zero, each.stride()) == (start, stride)
    ]


def _join(tensors: Named, group: Group) -> None:
    """Make a group share memory again. Existing memory is kept, as other code may refer to it."""
    ends = {name: at + _length(tensors[name], stride) for name, (at, _, stride) in group.items()}
    for anchor in group:
        kept = _in_place(tensors, group, anchor)
        reach = min((group[x][0] for x in kept), default=1), max(map(ends.get, kept), default=0)  # type: ignore[type-var]
        if len(kept) == len(group) or reach == (0, max(ends.values())):
            memory = tensors[anchor].untyped_storage()
            zero = _start(tensors[anchor]) - group[anchor][0]
            break
    else:
        if not group:
            return
        kept, zero, device = [], 0, tensors[anchor].device
        memory = torch.zeros(max(ends.values()), dtype=torch.uint8, device=device).untyped_storage()
    for name, (start, shape, stride) in group.items():
        each = tensors[name]
        offset, misaligned = divmod(zero + start, each.itemsize)
        if name not in kept and each.device == memory.device and not misaligned:
            view = each.new_empty(0).set_(memory, offset, shape, stride)
            fill(view, each.detach())
            each.data = view
