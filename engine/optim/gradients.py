"""What is done to gradients between the backward pass and the update. They may be sparse."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from engine.runtime import parallel
from engine.runtime.replicas import graph_of


def clear(optimizer: Optimizer) -> None:
    """What `zero_grad` does, without its profiler and compiler wrappers: 7% of a small step."""
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()  # The optimizer has its own, which may do more.
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def outlive_graphs(parameters: Iterable[Tensor]) -> None:
    """Copy the gradients out of any CUDA graph's memory, which its next replay overwrites."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()


def may_be_in_graphs() -> bool:
    """torch imports this module when `torch.compile` first uses CUDA graphs."""
    return "torch._inductor.cudagraph_trees" in sys.modules


def rescale(parameters: Iterable[Tensor], factor: Tensor | float) -> None:
    with torch.no_grad():
        for parameter in parameters:
            gradient: Any = parameter.grad
            if gradient is not None:
                (gradient.to_local() if parallel.is_shard(gradient) else gradient).mul_(factor)


def _by_kind(tensors: list[Tensor], sharded: bool) -> list[list[Tensor]]:
    """DTensors come apart, as torch cannot mix them with others."""
    shards = list(filter(parallel.is_shard, tensors)) if sharded else []
    plain = [each for each in tensors if not parallel.is_shard(each)] if shards else tensors
    return [kind for kind in (shards, plain) if kind]


def _whole(norm: Any) -> Tensor:
    whole: Tensor = norm.full_tensor() if parallel.is_shard(norm) else norm
    return whole


def total_norm(parameters: Sequence[Tensor], sharded: bool) -> Tensor | None:
    """The norm of all gradients together, the same on every rank. None if there is no gradient.

    A sparse gradient is left as it is: an optimizer rounds differently once it is coalesced.
    """
    found = [each.grad for each in parameters if each.grad is not None]
    dense = [each.coalesce().values() if each.is_sparse else each for each in found]
    norms = [_whole(nn.utils.get_total_norm(kind)) for kind in _by_kind(dense, sharded)]
    return functools.reduce(torch.hypot, norms) if norms else None


def clip(
    parameters: Sequence[Tensor], value: float | None, norm: float | None, sharded: bool
) -> Tensor | None:
    """Clip by value and then by norm, to the bits of torch's own two functions.

    Returns the norm that was clipped. With `sharded`, some of the parameters may be DTensors.
    """
    kinds = _by_kind([_dense_holder(each) for each in parameters if each.grad is not None], sharded)
    for kind in kinds if value else ():
        nn.utils.clip_grad_value_(kind, value or 0)
    if norm and len(kinds) == 1:
        return _whole(nn.utils.clip_grad_norm_(kinds[0], norm))
    if norm and (total := total_norm(parameters, sharded)) is not None:
        rescale([*kinds[0], *kinds[1]], (norm / (total + 1e-6)).clamp(max=1))
        return total
    return None


def _dense_holder(parameter: Tensor) -> Tensor:
    """A tensor whose `grad` is dense, and shares its memory with this parameter's."""
    gradient: Any = parameter.grad
    if not gradient.is_sparse:
        return parameter
    parameter.grad = gradient.coalesce()  # A row that was looked up twice is there twice.
    values: Tensor = parameter.grad.values()
    holder = values.detach()
    holder.grad = values
    return holder


@contextlib.contextmanager
def zeroed_unless(counts: Tensor | bool, leaves: Iterable[Tensor]) -> Iterator[None]:
    """Unless `counts` is true, a backward pass made inside adds zeros to the leaves' gradients.

    A weight of 0 on the loss is not enough: the mean of nothing is NaN, and NaN times 0 is NaN.
    """
    hook = functools.partial(_masked, ~counts if isinstance(counts, Tensor) else not counts)
    handles = [leaf.register_hook(hook) for leaf in leaves]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _masked(empty: Tensor | bool, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if isinstance(empty, Tensor):
        mask = empty.to(gradient.device, non_blocking=True)
    else:
        mask = torch.full((), empty, device=gradient.device)
    if not gradient.is_sparse:
        return gradient.masked_fill(mask, 0)
    gradient = gradient.clone()
    gradient._values().masked_fill_(mask, 0)
    return gradient


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors that a backward pass from `loss` gives a gradient."""
    return [node.variable for node in graph_of([loss]) if hasattr(node, "variable")]
