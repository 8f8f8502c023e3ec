"""The engine's only use of `torch.distributed`. With one process, all of it does nothing.

Three groups keep three kinds of traffic apart, since two threads on one group can pair the wrong
collectives without any error: the user's own for gradients, a gloo group for the loop's
decisions, and another gloo group for writing shards in the background.
"""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")
_FLAGS = 4
_GROUPS: dict[tuple[str, object], Any] = {}
"""Our gloo groups, by purpose and world. Nothing else holds the loop's: see `_end_own_groups`."""


def join() -> bool:
    """Join the process group if torchrun started several processes. Says if there is a group."""
    if not _joined() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        store, rank, world = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
        # torchrun keeps its store across restarts, with the dead workers' addresses still in it.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"trainbus/{attempt}", store)  # type: ignore[attr-defined]
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world)
        atexit.register(_leave)
    return _joined()


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _leave() -> None:
    # After a failure the peers may be gone, and an orderly NCCL shutdown would wait for them.
    if _joined() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def _gloo_group(purpose: str) -> Any:
    key = purpose, dist.group.WORLD
    if key not in _GROUPS:
        _GROUPS[key] = dist.new_group(backend="gloo")
    return _GROUPS[key]


@atexit.register
def _end_own_groups() -> None:
    """Join the groups' threads, which torch does only when the last reference goes.

    One that frees the last vote's tensor while Python is finalizing aborts the process.
    """
    while _GROUPS:
        (_, world), group = _GROUPS.popitem()
        if world is dist.group.WORLD:
            dist.destroy_process_group(group)


def distribute(model: nn.Module, *, shard: bool = False) -> nn.Module:
    """Under torchrun, the model in DDP, or sharded by FSDP2. Otherwise the model itself.

    Every rank starts from rank 0's weights. Build the optimizer afterwards, from the result.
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


def spread_parts(model: nn.Module) -> list[nn.Module]:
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


class Ranks:
    """How the ranks' loops agree. Host traffic only, and only from the training thread."""

    def __init__(self) -> None:
        self.many = _joined()
        self.rank = dist.get_rank() if self.many else 0
        self.world = dist.get_world_size() if self.many else 1
        self.on_summons: Callable[[], None] = lambda: None

    def shard_group(self) -> Any:
        return _gloo_group("shards")

    def vote(self, *flags: bool) -> Sequence[bool]:
        """For each flag, whether any rank raised it."""
        if not self.many:
            return flags
        while (result := self._any(False, *flags))[0]:
            self.on_summons()
        return result[1 : 1 + len(flags)]

    def summon(self) -> None:
        """Make the ranks that are at a vote, or reach one, call `on_summons` first.

        So a handler may read a step's metrics on one rank alone, although that needs them all.
        """
        if self.many:
            self._any(True)

    def _any(self, *flags: bool) -> list[bool]:
        message = torch.tensor([*flags] + [False] * (_FLAGS - len(flags)), dtype=torch.uint8)
        dist.all_reduce(message, dist.ReduceOp.MAX, group=_gloo_group("loop"))
        return [bool(flag) for flag in message.tolist()]

    def gather(self, value: T, group: Any = None) -> list[T]:
        """Every rank's value, on every rank."""
        if not self.many:
            return [value]
        values: list[Any] = [None] * self.world
        dist.all_gather_object(values, value, group=group or _gloo_group("loop"))
        return values
