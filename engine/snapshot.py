"""Takes snapshots, one at a time, and sees each through to the subscribers that write it.

The training thread freezes the state. A copier lane fills the host buffers during the next
forward and backward pass, collects the states that live on other lanes, and releases the event.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from time import perf_counter
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from engine.background import Lane, Writer
from engine.batches import map_tensors
from engine.buffers import Buffers
from engine.copying import SMALL_BYTES, Copy, is_finite, tensors_by_path
from engine.delivery import Delivery
from engine.device import Device
from engine.events import Snapshot
from engine.ranks import Ranks, is_shard, on_host
from engine.state import State


class Snapshots:
    """For the training thread, except for `_finish`."""

    def __init__(
        self,
        state: State,
        delivery: Delivery,
        device: Device,
        ranks: Ranks,
        *,
        overlap: bool,
        plain_step: bool,
    ) -> None:
        self._state, self._delivery, self._device, self._ranks = state, delivery, device, ranks
        self._background = delivery.background
        self._overlap, self._plain_step = overlap, plain_step
        self._buffers = Buffers(device)
        self._copier: Lane | None = None
        self._busy: dict[str, Future[None]] = {}
        """What must end before the buffers are free, by its name in `waits`."""
        self._hooks: list[Any] = []
        self._pending: tuple[threading.Event, Any] | None = None
        modules = state.modules.items()
        self._sharded = any(is_shard(p) for _, module in modules for p in module.parameters())
        self._group = ranks.shard_group() if self._sharded else None
        # Some tensors are infinite on purpose, like attention masks and quantization ranges.
        saving = bool(delivery.bus.snapshot.writers)
        self._never_finite = set(self._not_finite(state.state_dict()) if saving else ())

    def prepare(self) -> None:
        """Get the host buffers ready in the background. Call it once the optimizers have state."""
        wanted = self._delivery.writes and not self._sharded and self._copier is None
        if wanted and self._device.where.type == "cpu":
            tensors = tensors_by_path(self._state.state_dict()).values()
            large = [t for t in tensors if t.layout is torch.strided and t.nbytes > SMALL_BYTES]
            untied = {(id(t.untyped_storage()), t.storage_offset()): t for t in large}
            self._start(self._buffers.reserve, [t for t in untied.values() if not t.is_quantized])

    def _start(self, work: Callable[..., None], *arguments: Any) -> None:
        if self._copier is None:
            self._copier = self._background.open("snapshot", None)
        self._busy["snapshot:copying"] = self._copier.call(lambda: work(*arguments))
        self._copier.wake()

    def take(self, head: dict[str, Any]) -> None:
        """Snapshot the state, together with `head`, the loop's own part of a checkpoint."""
        delivery, waits = self._delivery, self._background.waits
        if not (delivery.writes or self._sharded) or delivery.bus.snapshot.is_muted:
            return
        for charge, work in self._busy.items():
            self._background.wait(work.done, charge)
        self._background.check()
        self.before_update()
        states = {
            label: delivery.state_of(owner, lambda state, path=label: Copy().take(state, path))  # type: ignore[misc]
            for label, owner in delivery.stateful().items()
        }

        start = perf_counter()
        self._buffers.recycle()
        copy, live = Copy(self._buffers, self._overlap), self._state.state_dict()
        contents = {**head, "state": copy.take(live, "state"), "subscribers": states}
        for label, state in states.items():
            if not isinstance(state, Future):
                states[label] = copy.take(state, label)
        copied = threading.Event()
        if not self._hooks:
            self._hooks = [
                optimizer.register_step_pre_hook(lambda *_: self.before_update())
                for optimizer in self._state.optimizers.values()
                if hasattr(optimizer, "_optimizer_step_pre_hooks")  # A wrapper may have none.
            ]
        self._pending = copied, copy.launch(self._untouched(live))

        event: Future[Snapshot] = Future()
        event.set_running_or_notify_cancel()  # So that one cancelled lane cannot cancel it.
        for owner, handler in delivery.bus.snapshot.writers:
            lane = delivery.lane(owner)
            lane.queue.append((_when_complete, (handler, event)))
            self._busy[f"snapshot:writing:{owner.label}"] = lane.call(lambda: None)
        self._start(self._finish, copy, copied, contents, event)
        if copy.seconds_at_once:
            waits["snapshot:copied at once"] += copy.seconds_at_once
        waits["snapshot"] += perf_counter() - start - copy.seconds_at_once

    def _untouched(self, live: Mapping[str, Any]) -> set[int]:
        """The device tensors that are known not to change before the next update.

        A forward pass may write to weights and buffers, and a custom step to anything.
        """
        hooked = len(self._hooks) == len(self._state.optimizers)
        if not (hooked and self._overlap and self._plain_step and self._device.where.type != "cpu"):
            return set()
        return {id(tensor) for tensor in tensors_by_path(live["optimizer"]["state"]).values()}

    def before_update(self) -> None:
        """Let the copy finish. On the CPU that only saves time: a write would copy its tensor."""
        if self._pending is None:
            return
        (copied, device_wait), self._pending = self._pending, None
        device_wait()
        if self._device.where.type == "cpu" and not copied.is_set():
            start = perf_counter()
            copied.wait()
            waited = perf_counter() - start
            self._background.waits["snapshot:copying"] += waited
            self._background.waits["step"] -= waited

    def _finish(
        self,
        copy: Copy,
        copied: threading.Event,
        contents: dict[str, Any],
        event: "Future[Snapshot]",
    ) -> None:
        """On the copier lane."""
        try:
            try:
                copy.complete()
            finally:
                copied.set()
            for lane in list(self._background.lanes):
                lane.wake()
            ruined = min(
                set(self._not_finite(contents["state"])) - self._never_finite, default=None
            )
            states = contents["subscribers"]
            for label, state in states.items():
                if isinstance(state, Future):
                    states[label] = state.result()
            if self._sharded:
                ruined = next(filter(None, self._ranks.gather(ruined, self._group)), None)
                contents = _with_shards(contents, copy.shards, self._group)
            step, epoch, metrics = (contents[key] for key in ("step", "epoch", "metrics"))
            event.set_result(
                Snapshot(step, epoch, MappingProxyType(metrics), contents, ruined, self._group)
            )
        except CancelledError:
            event.set_exception(RuntimeError("not saved, since a sink whose state it holds failed"))
        except BaseException as error:
            event.set_exception(error)

    def _not_finite(self, state: dict[str, Any]) -> Iterator[str]:
        for name in (*self._state.modules, *self._state.optimizers):
            tensors = tensors_by_path(state[name], name)
            yield from (path for path, tensor in tensors.items() if not is_finite(tensor))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._buffers = Buffers(self._device)


async def _when_complete(job: tuple[Writer, "Future[Snapshot]"]) -> None:
    handler, event = job
    await handler(await asyncio.wrap_future(event))


def _with_shards(contents: dict[str, Any], shards: dict[int, Any], group: Any) -> dict[str, Any]:
    wrapped: dict[int, Tensor] = {}

    def wrap(tensor: Tensor) -> Tensor:
        if id(tensor) in shards and id(tensor) not in wrapped:
            wrapped[id(tensor)] = on_host(tensor, shards[id(tensor)], group)
        return wrapped.get(id(tensor), tensor)

    return dict(map_tensors(contents, wrap))
