"""Models spread over the ranks by DDP or FSDP2, and their sharded tensors."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.runtime.collectives import join


def distribute(model: nn.Module, *, shard: bool = False) -> nn.Module:
    """Under torchrun, the model in DDP, or sharded by FSDP2. Otherwise the model itself.

    Every rank starts from rank 0's weights. Build the optimizer afterwards, from the result.

    Args:
        model: It moves to this rank's GPU, if there is one.
        shard: Use FSDP2, which gives each rank a part of every weight, in place of DDP.

    Example:
        >>> model = distribute(model)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"distribute takes an nn.Module; got {type(model).__name__}")
    if not join():
        return model
    kind = "cuda" if torch.cuda.is_available() and "nccl" in dist.get_backend() else "cpu"
    if not shard:
        # Looking for unused parameters also keeps DDP from regrouping its gradients after the
        # first step, which would make a resumed run add them up in another order.
        return DistributedDataParallel(model.to(kind), find_unused_parameters=True)

    from torch.distributed.fsdp import fully_shard

    for tensor in (*model.parameters(), *model.buffers()):
        _broadcast(tensor.detach(), kind)
    mesh = dist.device_mesh.init_device_mesh(kind, (dist.get_world_size(),))
    for block in _blocks(model):
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The repeated layers, which are gathered one at a time, unless they share a parameter."""
    uses = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]
    tied = {each for each in uses if uses.count(each) > 1}
    for module in reversed(list(model.modules())):
        for block in module.children() if isinstance(module, nn.ModuleList) else ():
            own = {id(parameter) for parameter in block.parameters()}
            if own and not own & tied and not isinstance(block, nn.ModuleList | nn.ModuleDict):
                yield block


def _broadcast(tensor: Tensor, kind: str) -> None:
    moved = tensor.to(kind).contiguous()
    dist.broadcast(moved, src=0)
    tensor.copy_(moved)


def is_shard(value: object) -> bool:
    return type(value).__name__ == "DTensor"


def parallel_modules(model: nn.Module) -> list[nn.Module]:
    """The modules inside `model` whose gradients are averaged over the ranks."""
    return [
        module
        for module in model.modules()
        if isinstance(module, DistributedDataParallel) or hasattr(module, "reshard")
    ]


@contextlib.contextmanager
def no_sync(parts: Iterable[nn.Module]) -> Iterator[None]:
    """Keep DDP's gradients local. FSDP2 goes on reducing, or it would hold them unsharded."""
    with contextlib.ExitStack() as stack:
        for part in parts:
            if isinstance(part, DistributedDataParallel):
                stack.enter_context(part.no_sync())
        yield


def sync_gradients(parts: Iterable[nn.Module]) -> None:
    """Average the gradients that `no_sync` kept local."""
    for part in parts:
        if isinstance(part, DistributedDataParallel):
            for parameter in part.parameters():
                if parameter.grad is not None:
                    dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


def average(count: Tensor | float, device: torch.device) -> Tensor:
    """The mean of a count over the ranks, worked out on the device without a sync."""
    total = torch.zeros((), device=device).add_(count)
    dist.all_reduce(total)
    return total / dist.get_world_size()


@contextlib.contextmanager
def evaluating(parts: Sequence[nn.Module]) -> Iterator[None]:
    """Give every rank the buffers of rank 0, which are the ones that a checkpoint holds."""
    for part in parts:
        for buffer in part.buffers():
            _broadcast(buffer, buffer.device.type)
    try:
        yield
    finally:
        for part in parts:
            if isinstance(part, DistributedDataParallel):
                part.require_forward_param_sync = True  # As after a training step.
            else:
                # After a forward pass with no backward, FSDP2's root is still gathered.
                getattr(part, "reshard")()  # noqa: B009


def on_host(local: Tensor, shard: Any, group: Any) -> Tensor:
    """A DTensor laid out like `shard` (placements, shape, stride), around a host buffer."""
    from torch.distributed.tensor import DTensor

    placements, shape, stride = shard
    mesh = dist.device_mesh.DeviceMesh.from_group(group, "cpu")
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def like(saved: Tensor, live: Any) -> Tensor:
    """This rank's share of a whole saved tensor, laid out like the DTensor `live`."""
    from torch.distributed.tensor import DTensor

    mesh, local = live.device_mesh, saved
    for axis, placement in enumerate(live.placements):
        if placement.is_shard():
            chunk = -(-local.shape[placement.dim] // mesh.size(axis))
            start = min(chunk * mesh.get_local_rank(axis), local.shape[placement.dim])
            local = local.narrow(
                placement.dim, start, min(chunk, local.shape[placement.dim] - start)
            )
    local = local.to(live.device, copy=True)
    return DTensor.from_local(local, mesh, live.placements, shape=live.shape, stride=live.stride())
