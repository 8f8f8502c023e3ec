"""Takes snapshots, one at a time, and sees each through to the subscribers that write it.

The training thread freezes the state. The copier, a worker of its own, fills the host buffers
during the next forward and backward pass, collects the states that belong to other workers, and
completes the event. The buffers are the copier's and the writers' until all of `_busy` is done.
"""

import asyncio
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from engine.bus.pool import WorkerPool
from engine.bus.signals import Bus
from engine.bus.subscribers import Subscriber
from engine.bus.workers import Deferred, Worker
from engine.events import Frozen, Snapshot
from engine.runtime.batches import map_tensors
from engine.runtime.collectives import Collectives
from engine.runtime.device import Device, Wait
from engine.runtime.parallel import is_shard, on_host
from engine.runtime.timers import Timers
from engine.runtime.trees import size_in_bytes, tensors_by_path
from engine.state.buffers import Buffers
from engine.state.copying import SMALL_BYTES, Copy, is_finite, savable
from engine.state.registry import State
from engine.state.subscriber_states import Collected, SubscriberStates


class Snapshots:
    """For the training thread, except for `_finish`."""

    def __init__(
        self,
        state: State,
        bus: Bus,
        pool: WorkerPool,
        device: Device,
        ranks: Collectives,
        timers: Timers,
        *,
        overlap: bool,
        plain_step: bool,
    ) -> None:
        self._state, self._bus, self._pool = state, bus, pool
        self._device, self._ranks, self._timers = device, ranks, timers
        self._overlap, self._plain_step = overlap, plain_step
        self._buffers = Buffers(device)
        self._copier = Subscriber(None, "snapshot", label="snapshot")
        self._subscribers = SubscriberStates(bus, pool, writers_run=not ranks.rank)
        self._busy: list[tuple[Callable[[], bool], str, Worker]] = []
        """What must end before the buffers are free, its name in `waits`, and who is at it."""
        self._hooks: list[RemovableHandle] = []
        self._pending: tuple[threading.Event, Wait, list[Tensor]] | None = None
        modules = state.modules.values()
        self._sharded = any(is_shard(p) for module in modules for p in module.parameters())
        self._group = ranks.shard_group() if self._sharded else None
        # Some tensors are infinite on purpose, like attention masks and quantization ranges.
        saving = bool(bus.snapshot.async_handlers)
        self._never_finite = set(self._not_finite(state.state_dict()) if saving else ())

    def prepare(self) -> None:
        """Refuse what cannot be saved, and get the host buffers ready in the background.

        Call it once the optimizers have state.
        """
        live = savable(self._state.state_dict(), "state")
        self._subscribers.check()
        if self._device.where.type == "cpu" and not (
            self._ranks.rank or self._sharded or self._busy
        ):
            tensors = tensors_by_path(live).values()
            large = [t for t in tensors if t.layout is torch.strided and t.nbytes > SMALL_BYTES]
            untied = {(id(t.untyped_storage()), t.storage_offset()): t for t in large}
            self._start(self._buffers.reserve, [t for t in untied.values() if not t.is_quantized])

    def _start(self, work: Callable[..., None], *arguments: object) -> None:
        copier = self._pool.worker(self._copier)
        done = copier.call_after_pending(lambda: work(*arguments))
        self._busy.append((done.done, "snapshot:copying", copier))
        copier.wake()

    def _wait_for_the_last(self) -> None:
        busy, self._busy = self._busy, []
        for is_over, cause, worker in busy:
            self._pool.wait(is_over, cause, [worker])
        if any(worker.cancelled for *_, worker in busy):  # It may yet wake, and read the buffers.
            self._buffers = Buffers(self._device)

    def take(self, head: Mapping[str, Any], scored: Mapping[str, object]) -> None:
        """Snapshot the state, with `head`, the loop's own part of a checkpoint, and `scored`."""
        signal = self._bus.snapshot
        if (self._ranks.rank and not self._sharded) or signal.is_muted or not signal.receivers:
            return
        self._wait_for_the_last()
        writers = [self._pool.worker(owner) for owner, _ in signal.async_handlers]
        if all(worker.has_ended() for worker in writers) and not self._sharded:
            return
        self.before_update()

        mark = self._timers.mark()
        self._buffers.recycle()
        live = self._state.state_dict()
        copy = Copy(self._buffers, self._overlap, self._fixed_in_size(live))
        contents = {**head, "state": copy.take(live, "state")}
        if scored:
            contents["scored"] = copy.take(scored, "scored")
        subscribers = self._subscribers.begin(copy)
        if not self._hooks:
            self._hooks = [
                optimizer.register_step_pre_hook(lambda *_: self.before_update())
                for optimizer in self._state.optimizers.values()
                if hasattr(optimizer, "_optimizer_step_pre_hooks")  # A wrapper may have none.
            ]
        copied = threading.Event()
        self._pending = copied, copy.launch(self._untouched(live)), copy.shared

        event: Future[Snapshot] = Future()
        event.set_running_or_notify_cancel()  # So that one cancelled worker cannot cancel it.
        signal.send(Deferred(lambda: asyncio.wrap_future(event)))
        for turn in subscribers.turns:
            self._busy.append((turn.is_over, f"snapshot:waiting:{turn.owner.label}", turn.worker))
        self._start(self._finish, copy, copied, contents, subscribers, writers, event)
        for worker in writers:
            done = worker.call_after_pending(functools.partial(setattr, worker, "saving_bytes", 0))
            self._busy.append((done.done, f"snapshot:writing:{worker.label}", worker))
        if copy.seconds_at_once:
            self._timers.add("snapshot:copied at once", copy.seconds_at_once)
        self._timers.charge("snapshot", mark)

    def _fixed_in_size(self, live: Mapping[str, Any]) -> Iterator[Tensor]:
        """The optimizers' state, and the parameters of every module, a weight average's too."""
        holders = [*self._state.parts.values(), *(each.target for each in self._bus.subscribers)]
        for holder in holders:
            is_module = isinstance(holder, torch.nn.Module)
            for part in [holder] if is_module else getattr(holder, "__dict__", {}).values():
                if isinstance(part, torch.nn.Module):
                    yield from part.parameters()
        for name in self._state.optimizers:
            yield from tensors_by_path(live[name]).values()

    def _untouched(self, live: Mapping[str, Any]) -> set[int]:
        """The device tensors that are known not to change before the next update.

        A forward pass may write to weights and buffers, and a custom step to anything.
        """
        hooked = len(self._hooks) == len(self._state.optimizers)
        if not (hooked and self._overlap and self._plain_step and self._device.where.type != "cpu"):
            return set()
        return {id(tensor) for tensor in tensors_by_path(live["optimizer"]).values() if tensor.ndim}

    def before_update(self) -> None:
        """Let the copy finish. On the CPU that only saves time: a write would copy its tensor."""
        if self._pending is None:
            return
        (copied, device_wait, shared), self._pending = self._pending, None
        device_wait()
        if self._device.where.type == "cpu" and not copied.is_set():
            mark = self._timers.mark()
            copied.wait()
            self._timers.charge("snapshot:copying", mark)
        for tensor in shared:
            tensor.data_ptr()  # This ends copy-on-write, after which even resizing is safe.

    def _finish(
        self,
        copy: Copy,
        copied: threading.Event,
        contents: dict[str, Any],
        subscribers: Collected,
        writers: list[Worker],
        event: Future[Snapshot],
    ) -> None:
        """On the copier's thread."""
        try:
            try:
                copy.complete()
            finally:
                copied.set()
            self._pool.wake()
            not_finite = set(self._not_finite(contents["state"])) - self._never_finite
            ruined = min(not_finite, default=None)
            self._subscribers.finish(subscribers)
            contents["subscribers"] = subscribers.states
            if subscribers.behind:
                contents["behind"] = subscribers.behind
            for worker in writers:
                worker.saving_bytes = size_in_bytes(contents["state"])
            if self._sharded:
                ruined = next(filter(None, self._ranks.gather(ruined, self._group)), None)
                contents = _with_shards(contents, copy.shards, self._group)
            step, epoch, metrics = (contents[key] for key in ("step", "epoch", "metrics"))
            event.set_result(Snapshot(step, epoch, Frozen(metrics), contents, ruined, self._group))
        except BaseException as error:
            event.set_exception(error)

    def _not_finite(self, state: dict[str, Any]) -> Iterator[str]:
        tensors = self._state.trained_state(state)
        return (path for path, tensor in tensors.items() if not is_finite(tensor))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._buffers, self._pending = Buffers(self._device), None


def _with_shards(contents: dict[str, Any], shards: dict[int, Any], group: Any) -> dict[str, Any]:
    wrapped: dict[int, Tensor] = {}

    def wrap(tensor: Tensor) -> Tensor:
        if id(tensor) in shards and id(tensor) not in wrapped:
            wrapped[id(tensor)] = on_host(tensor, shards[id(tensor)], group)
        return wrapped.get(id(tensor), tensor)

    return dict(map_tensors(contents, wrap))
