"""How the ranks' loops agree with each other. With one process, all of it does nothing.

Three groups keep three kinds of traffic apart, since two threads on one group can pair the wrong
collectives without any error: the user's own for gradients, a gloo group for the loop's
decisions, and another gloo group for writing shards in the background.
"""

import atexit
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
_FLAGS = 4
"""Every message of `any_rank` has this length, so that a flush request pairs with any other."""
_GROUPS: dict[tuple[str, object], dist.ProcessGroup] = {}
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


def _gloo_group(purpose: str) -> dist.ProcessGroup:
    key = purpose, dist.group.WORLD
    if key not in _GROUPS:
        _GROUPS[key] = dist.new_group(backend="gloo")
    return _GROUPS[key]


@atexit.register
def _end_own_groups() -> None:
    """Join the groups' threads, which torch does only when the last reference goes.

    One that frees the last collective's tensor while Python is finalizing aborts the process.
    """
    while _GROUPS:
        (_, world), group = _GROUPS.popitem()
        if world is dist.group.WORLD:
            dist.destroy_process_group(group)


class Collectives:
    """Host traffic only, and only from the training thread. Every rank makes the same calls."""

    def __init__(self) -> None:
        self.is_distributed = _joined()
        self.rank = dist.get_rank() if self.is_distributed else 0
        self.world = dist.get_world_size() if self.is_distributed else 1
        self.flush_metrics: Callable[[], None] | None = None
        """What `request_flush` makes the other ranks do. The metric buffer sets it."""

    def shard_group(self) -> dist.ProcessGroup:
        return _gloo_group("shards")

    def any_rank(self, *flags: bool) -> Sequence[bool]:
        """For each flag, whether any rank raised it."""
        if not self.is_distributed:
            return flags
        while (result := self._reduce(False, *flags))[0] and self.flush_metrics:
            self.flush_metrics()
        return result[1 : 1 + len(flags)]

    def barrier(self) -> None:
        self.any_rank()

    def request_flush(self) -> None:
        """Make the other ranks flush their metrics when they next reach `any_rank`.

        A handler may read a step's metrics on one rank alone, but the mean needs every rank's
        numbers. The others are by then waiting in `any_rank`, or on their way there. This message
        takes the place of the one that they expect: they flush, and then wait again.
        """
        if self.is_distributed:
            self._reduce(True)

    def _reduce(self, *flags: bool) -> list[bool]:
        padded = [*flags] + [False] * (_FLAGS - len(flags))
        message = torch.tensor(padded, dtype=torch.uint8, device="cpu")
        dist.all_reduce(message, dist.ReduceOp.MAX, group=_gloo_group("loop"))
        return [bool(flag) for flag in message.tolist()]

    def gather(self, value: T, group: dist.ProcessGroup | None = None) -> list[T]:
        """Every rank's value, on every rank."""
        if not self.is_distributed:
            return [value]
        values: list[Any] = [None] * self.world
        dist.all_gather_object(values, value, group=group or _gloo_group("loop"))
        return values
