"""Joining the process group, and the gloo groups that trainbus keeps beside it.

Each kind of traffic has a group of its own, since two threads on one group can pair the wrong
collectives without any error.
"""

import atexit
import contextlib
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from trainbus._common import torch_private

_GROUPS: dict[tuple[str, object], dist.ProcessGroup] = {}
"""Our gloo groups, by purpose and world. Keep no other reference: see `_end_own_groups`."""


def join(timeout: timedelta | None = None) -> bool:
    """Join the process group if torchrun started several processes. Says if there is a group."""
    if not joined() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        store, rank, world = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
        # torchrun keeps its store across restarts, with the dead workers' addresses still in it.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"trainbus/{attempt}", store)  # type: ignore[attr-defined]
        _, backend = accelerator()
        if backend != "gloo":
            _take_own_device()
        dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=world)
        atexit.register(_leave)
    return joined()


def accelerator() -> tuple[str, str]:
    """The type of device that ranks train on here, and its backend, such as "cuda" and "nccl"."""
    found = torch.accelerator.current_accelerator(check_available=True)
    kind = "cpu" if found is None else found.type
    backend = dist.Backend.default_device_backend_map.get(kind, "gloo")
    return ("cpu" if backend == "gloo" else kind), backend


def _take_own_device() -> None:
    alone = torch.accelerator.device_count() == 1  # A scheduler may show each task only its GPU.
    torch.accelerator.set_device_index(0 if alone else int(os.environ.get("LOCAL_RANK", "0")))


def spread_over_devices() -> None:
    """Give each rank its own device, if the user joined the group and left them all on device 0."""
    indices = [0] * dist.get_world_size()
    own = torch.accelerator.current_device_index()
    dist.all_gather_object(indices, own, gloo_group("devices"))
    if not any(indices):
        _take_own_device()


def joined() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _leave() -> None:
    # After a failure the peers may be gone, and an orderly NCCL shutdown would wait for them.
    if joined() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def gloo_group(purpose: str, timeout: timedelta | None = None) -> dist.ProcessGroup:
    """The gloo group for a purpose. The first time, all ranks must ask for it together."""
    key = purpose, dist.group.WORLD
    if key not in _GROUPS:
        _GROUPS[key] = dist.new_group(backend="gloo", timeout=timeout or _users_timeout())
    return _GROUPS[key]


def _users_timeout() -> timedelta | None:
    """The default group's timeout. None if it is torch's default for NCCL, or is not known."""
    timeout = torch_private.timeout_of_default_group()
    is_default = dist.get_backend() != "gloo" and timeout == dist.constants.default_pg_nccl_timeout
    return None if is_default else timeout


def hang_up() -> None:
    """Release the ranks that wait in a collective of the user's group for this failed rank.

    gloo closes a group's connections when a receive times out. NCCL has nothing of the kind.
    """
    if dist.get_backend() == "gloo":
        for peer in set(range(dist.get_world_size())) - {dist.get_rank()}:
            with contextlib.suppress(RuntimeError):
                if work := dist.irecv(torch.zeros(1, device="cpu"), peer, tag=2**30):
                    work.wait(timedelta(milliseconds=1))


@atexit.register
def _end_own_groups() -> None:
    """Join the groups' threads, which torch does only when the last reference goes.

    A thread that frees a collective's tensor while Python is finalizing aborts the process.
    """
    while _GROUPS:
        (_, world), group = _GROUPS.popitem()
        if world is dist.group.WORLD:
            dist.destroy_process_group(group)
