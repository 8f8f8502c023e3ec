"""Models spread over the ranks by DDP or FSDP2, and their sharded tensors."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from trainbus._common.tensors import is_on_disk, is_shard
from trainbus._common.trees import map_tensors
from trainbus.engine.ranks.groups import accelerator, join, spread_over_devices
from trainbus.engine.ranks.replicas import Replicated


def distribute(
    model: nn.Module,
    *,
    shard: bool = False,
    mesh: DeviceMesh | None = None,
    cpu: bool = False,
    timeout: timedelta | None = None,
    **options: Any,
) -> nn.Module:
    """Under torchrun, the model in DDP, or sharded by FSDP2. Otherwise the model itself.

    Every rank starts from rank 0's weights. Build the optimizer afterwards, from the result.

    Args:
        model: It moves to this rank's GPU, if there is one.
        shard: Use FSDP2, which gives each rank a part of every weight, in place of DDP.
        mesh: The ranks to use, in place of all. With `shard`, a mesh of two dimensions replicates
            along the first and shards along the second (HSDP).
        cpu: Stay on the CPU even if there is a GPU.
        timeout: How long a collective may wait, if this call joins the process group.
        **options: Passed on to `DistributedDataParallel`, or with `shard` to `fully_shard`.

    Example:
        >>> model = distribute(model)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"distribute takes an nn.Module; got {type(model).__name__}")
    if not isinstance(timeout, timedelta | None):
        raise TypeError(f"timeout must be a datetime.timedelta; got {timeout!r}")
    if not join(timeout or None):
        return model
    kind, backend = accelerator()
    if mesh is not None:
        kind = mesh.device_type
    elif cpu:
        kind = "cpu"
    elif backend not in dist.get_backend() and dist.get_backend() != dist.Backend.UNDEFINED:
        kind = "cpu"  # With no backend named, torch takes the device's own.
        if not all(each.is_cpu for each in model.parameters()):
            warnings.warn(
                f"distribute() moves the model to the CPU, since the process group does not use "
                f"{backend}. Join with that backend, or pass cpu=True.",
                stacklevel=2,
            )
    elif kind != "cpu" and all(each.is_cpu for each in model.parameters()):
        spread_over_devices()
    if kind != "cpu":
        _make_its_device_current(model, kind)
    group = None
    if kind == "cpu" and "cpu:" not in dist.get_backend_config():  # NCCL carries no host tensor.
        group = dist.new_group(backend="gloo", timeout=timeout)
    if mesh is not None and mesh.ndim == 1:
        group = mesh.get_group()
    elif mesh is not None and not shard:
        raise ValueError("DDP takes a mesh of one dimension. For HSDP, pass shard=True.")
    if not shard:
        return Replicated(model.to(kind), **{"process_group": group, **options})

    from torch.distributed.fsdp import fully_shard

    for tensor in (*model.parameters(), *model.buffers()):
        broadcast(tensor.detach(), kind, group)
    if mesh is None and group is not None:
        mesh = DeviceMesh.from_group(group, kind)
    elif mesh is None:
        mesh = dist.device_mesh.init_device_mesh(kind, (dist.get_world_size(),))
    for block in (*_blocks(model), model):
        fully_shard(block, mesh=mesh, **options)
    return model


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The repeated layers, which are gathered one at a time, unless they share a parameter."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    tied = {each for each, count in uses.items() if count > 1}
    for module in reversed(list(model.modules())):
        for block in module.children() if isinstance(module, nn.ModuleList) else ():
            own = {id(parameter) for parameter in block.parameters()}
            if own and not own & tied and not isinstance(block, nn.ModuleList | nn.ModuleDict):
                yield block


def broadcast(tensor: Tensor, kind: str, group: dist.ProcessGroup | None) -> None:
    moved = tensor.to(kind).contiguous()
    dist.broadcast(moved, group=group, group_src=0)
    tensor.copy_(moved)


def in_memory(state: Any) -> Any:
    """Return the state with every tensor that is still on disk read into memory."""
    return map_tensors(state, lambda each: each.clone() if is_on_disk(each) else each)


def group_of(part: nn.Module) -> dist.ProcessGroup | None:
    """The ranks over which a module of `parallel_modules` is spread. None stands for all."""
    if isinstance(part, DistributedDataParallel):
        group: dist.ProcessGroup = part.process_group
        return group
    shard: Any = next(filter(is_shard, part.parameters()), None)
    return (
        shard.device_mesh.get_group() if is_shard(shard) and shard.device_mesh.ndim == 1 else None
    )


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


def average(count: Tensor | float, device: torch.device, group: dist.ProcessGroup | None) -> Tensor:
    """The mean of a count over the ranks, worked out on the device without a sync."""
    total = torch.zeros((), device=device).add_(count)
    dist.all_reduce(total, group=group)
    return total / dist.get_world_size(group)


@contextlib.contextmanager
def evaluating(parts: Sequence[nn.Module]) -> Iterator[None]:
    """Give every rank the buffers of rank 0, which are the ones that a checkpoint holds."""
    for part in parts:
        group = group_of(part)
        for buffer in part.buffers():
            broadcast(buffer, buffer.device.type, group)
    try:
        yield
    finally:
        for part in parts:
            if isinstance(part, DistributedDataParallel):
                part.require_forward_param_sync = True  # As after a training step.
        reshard(parts)


def reshard(parts: Iterable[nn.Module]) -> None:
    """Reshard FSDP2's root, which stays gathered after a forward pass with no backward."""
    for part in parts:
        if not isinstance(part, DistributedDataParallel):
            getattr(part, "reshard")()  # noqa: B009


def on_host(local: Tensor, shard: Any, group: Any) -> Tensor:
    """A DTensor laid out like `shard` (mesh, placements, shape, stride), around a host buffer."""
    from torch.distributed.tensor import DTensor

    live, placements, shape, stride = shard
    if live.size() != dist.get_world_size(group):
        raise ValueError(
            f"Cannot save a tensor that is sharded over {live.size()} of the "
            f"{dist.get_world_size(group)} ranks. Use a mesh of all ranks, with a first dimension "
            "for the replicas."
        )
    # The writer asks this mesh only where each rank stands, so one group serves every dimension.
    names = tuple(map(str, range(live.ndim)))
    mesh = DeviceMesh.from_group([group] * live.ndim, "cpu", live.mesh, mesh_dim_names=names)
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def _make_its_device_current(model: nn.Module, kind: str) -> None:
    """Make the model's GPU the current device, since `model.to("cuda")` means that device."""
    for device in {each.device for each in model.parameters() if each.device.type == kind}:
        torch.get_device_module(kind).set_device(device)
