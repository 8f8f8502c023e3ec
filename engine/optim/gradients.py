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


def clip(
    parameters: Sequence[Tensor], value: float | None, norm: float | None, sharded: bool = False
) -> None:
    """Clip by value and then by norm, to the bits of torch's own two functions.

    With `sharded`, some of the parameters may be DTensors and others not.
    """
    holders = [_dense_holder(each) for each in parameters if each.grad is not None]
    kinds = [holders] if holders else []
    if sharded and (plain := [each for each in holders if not parallel.is_shard(each)]):
        shards = list(filter(parallel.is_shard, holders))
        kinds = [shards, plain] if shards else kinds  # torch cannot take the two together.
    for kind in kinds if value else ():
        nn.utils.clip_grad_value_(kind, value or 0)
    if norm and len(kinds) == 1:
        nn.utils.clip_grad_norm_(holders, norm)
    elif norm and kinds:
        norms: list[Any] = [
            nn.utils.get_total_norm([p.grad for p in kind if p.grad is not None]) for kind in kinds
        ]
        total = torch.hypot(norms[0].full_tensor(), norms[1])
        rescale(holders, (norm / (total + 1e-6)).clamp(max=1))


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
