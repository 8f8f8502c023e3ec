"""Takes snapshots, and delivers each to the subscribers that write it.

The training thread freezes the state. The copier, a worker of its own, fills the host buffers
during the next forward and backward pass. When the last steps' metrics have arrived, the copier
collects the writers' states, and completes the event. Buffers are reused only after the copy and
all writes have finished, or once their snapshot has been dropped for a newer one.
"""

import asyncio
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import time
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from trainbus._common.tensors import is_shard, local_part
from trainbus._common.trees import ReadOnlyDict, map_tensors, tensors_by_path, tensors_in
from trainbus.engine.bus.dispatch import Dispatcher
from trainbus.engine.bus.outbox import SaveTurn
from trainbus.engine.bus.signals import Bus
from trainbus.engine.bus.subscribers import Offers, Subscriber, held_by
from trainbus.engine.bus.workers import Deferred, Worker
from trainbus.engine.commands import Needed
from trainbus.engine.events import Snapshot
from trainbus.engine.optim.backprop import leaves_moments_alone
from trainbus.engine.protocols import Traits
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.ranks.parallel import on_host
from trainbus.engine.runtime.device import Device, Wait
from trainbus.engine.state.copying import SMALL_BYTES, Buffers, Copy, savable
from trainbus.engine.state.finite import all_finite, is_finite
from trainbus.engine.state.registry import State
from trainbus.engine.state.subscriber_states import Collected, SubscriberStates
from trainbus.engine.timers import Timers

QUICK_WRITE_SECONDS = 0.1
"""If every write has finished within this time, the loop waits and drops no snapshot."""
SLOW_WRITE_SECONDS = 600.0
"""Warn when one write has lasted this long, since the loop does not wait for a slow disk."""


class Judge(Protocol):
    """Says what a snapshot's numbers mean for the run, as `Divergence` does."""

    def judge(
        self, step: int, not_finite: Mapping[str, Tensor]
    ) -> tuple[str | None, str | None]: ...
    def note_loss_scale(self, scale: float) -> None: ...
    def own_ruined_weight(self) -> str | None: ...


@dataclass
class Delivery:
    """A snapshot in its writers' queues. Writers that have not begun can be told to skip it."""

    event: Future[Snapshot] | None
    needed: Needed | None
    begun: set[threading.Thread] = field(default_factory=set)

    async def receive(self) -> Snapshot | None:
        # The loop clears `event` and then reads `begun`, so one thread sees the other's write.
        self.begun.add(threading.current_thread())
        if (event := self.event) is None:
            return None
        return event.result() if event.done() else await asyncio.wrap_future(event)

    def is_over(self, worker: Worker, written: Future[None]) -> bool:
        return written.done() or (self.event is None and worker not in self.begun)

    def give_way(self) -> bool:
        """Drop the snapshot, unless it is still needed."""
        if self.needed and not self.needed(True):
            self.event = None
        return self.event is None


@dataclass
class BufferSet:
    buffers: Buffers
    busy: list[tuple[Callable[[], bool], str, Worker]] = field(default_factory=list)
    """For each user of the buffers: a test for its end, its name in `waits`, and its worker."""
    delivery: Delivery | None = None

    def waits_for(self) -> list[str]:
        return [cause for is_over, cause, _ in self.busy if not is_over()]


@dataclass
class Taken:
    """A snapshot that has been taken, and not yet completed."""

    contents: dict[str, Any]
    copy: Copy
    subscribers: Collected
    waits: ReadOnlyDict[float]
    time: float
    edit: Callable[[dict[str, Any]], None] | None
    needed: Needed | None
    copied: threading.Event = field(default_factory=threading.Event)
    failure: BaseException | None = None


class Snapshots:
    """Takes the snapshots of one run. Only `_copy` and `_finish` run off the training thread."""

    def __init__(
        self,
        state: State,
        bus: Bus,
        dispatcher: Dispatcher,
        device: Device,
        ranks: Collectives,
        timers: Timers,
        overlap: bool,
        spare_bytes: float,
        judge: Judge,
    ) -> None:
        self._state, self._bus, self._dispatcher = state, bus, dispatcher
        self._pool = dispatcher.pool
        self._device, self._ranks, self._timers = device, ranks, timers
        self._overlap, self._judge = overlap, judge
        self._sets = [BufferSet(Buffers(device))]
        """The set in use comes last. A second set is added once the disk has fallen behind."""
        self._spare_bytes, self.nbytes = spare_bytes, 0
        """`nbytes` is the size of the latest snapshot."""
        self._unsent = False
        """Whether a snapshot is waiting for its turn among the events."""
        self.latest_is_dropped = self._disk_is_slow = self._told_of_slow_write = False
        self._copier = Subscriber(
            None, "snapshot", Offers(traits=Traits(fork_safe=True)), "snapshot"
        )
        self.subscribers = SubscriberStates(bus, self._pool, writers_run=not ranks.rank)
        self._hooks: list[RemovableHandle] = []
        self._pending: tuple[threading.Event, Wait, list[Tensor]] | None = None
        modules = state.modules.values()
        self._sharded = any(is_shard(p) for module in modules for p in module.parameters())
        self._group = ranks.shard_group() if self._sharded else None
        self.edit: Callable[[dict[str, Any]], None] | None = None
        """Applied to the contents of each snapshot that is taken while it is set."""

    def prepare(self) -> None:
        """Refuse what cannot be saved, and get the host buffers ready in the background.

        Call it once the optimizers have state.
        """
        live = savable(self._state.state_dict_without_sync(), "state")
        self.subscribers.check()
        if (self._ranks.rank and not self._sharded) or self._sets[-1].busy:
            return
        untied = {}
        for tensor in map(local_part, tensors_in(live)):
            plain = tensor.layout is torch.strided and not tensor.is_quantized
            if plain and tensor.nbytes > (0 if self._device.streams(tensor) else SMALL_BYTES):
                untied[id(tensor.untyped_storage()), tensor.storage_offset()] = tensor
        self._on_copier(self._sets[-1].buffers.reserve, list(untied.values()))

    def _on_copier(self, work: Callable[..., None], *arguments: object) -> None:
        copier = self._pool.worker(self._copier)
        done = copier.call_after_pending(lambda: work(*arguments))
        self._sets[-1].busy.append((done.done, "snapshot:copying", copier))
        copier.wake()

    def is_free(self) -> bool:
        """Whether no snapshot is being copied or written. Only rank 0 can tell."""
        return not (self._ranks.rank or self._unsent or any(s.waits_for() for s in self._sets))

    def needs_all_metrics(self) -> bool:
        """Whether every step's metrics must have arrived before `take`."""
        return self._unsent or self.subscribers.need_all_events()

    def _free_buffers(self, needed: Needed | None) -> Buffers | None:
        """Return buffers for a new snapshot, or None if that snapshot is to be dropped.

        If only the disk is behind, a second set of buffers spares the loop the wait. If both sets
        are in use, the snapshot that is waiting may be dropped for the new one.
        """
        sets, latest = self._sets, self._sets[-1]
        for is_over, cause, worker in latest.busy:
            if not cause.startswith("snapshot:writing"):
                self._pool.wait(is_over, cause, [worker])
        if latest.waits_for() and not self._sharded:
            if len(sets) == 1 and self.nbytes < self._spare_bytes:
                sets.insert(0, BufferSet(Buffers(self._device)))
            is_held = needed is not None and self._is_held_by_a_slow_disk(sets[0])
            # A ruined state is not written, so no snapshot may be dropped for it.
            if not (needed and is_held) or self._judge.own_ruined_weight():
                sets.reverse()
            elif not (sets[0] is not latest and latest.delivery and latest.delivery.give_way()):
                if not needed(True):
                    return None
                sets.reverse()
        self._wait_for(sets[-1])
        return sets[-1].buffers

    def _is_held_by_a_slow_disk(self, used: BufferSet) -> bool:
        """Whether a slow write holds these buffers. Wait briefly, in case the write is quick."""
        writing = [(cause, worker) for is_over, cause, worker in used.busy if not is_over()]

        def is_known() -> bool:
            self._disk_is_slow |= any(x.seconds_in_call() > QUICK_WRITE_SECONDS for _, x in writing)
            return self._disk_is_slow or not used.waits_for()

        for cause, worker in writing:
            self._pool.wait(is_known, cause, [worker])
            if worker.seconds_in_call() > SLOW_WRITE_SECONDS and not self._told_of_slow_write:
                self._told_of_slow_write = True
                logging.getLogger("trainbus").warning(
                    "%s has been writing one checkpoint for %.0f s. No later step is saved yet.",
                    *(worker.label, worker.seconds_in_call()),
                )
        return bool(used.waits_for())

    def settle(self) -> None:
        """Wait until all snapshots sent so far are written, and the state may be overwritten."""
        for used in self._sets:
            self._wait_for(used)
        self.before_update()

    def forget_unsent(self) -> None:
        self._unsent = self.latest_is_dropped = False

    def _wait_for(self, used: BufferSet) -> None:
        busy, used.busy, used.delivery = used.busy, [], None
        for is_over, cause, worker in busy:
            self._pool.wait(is_over, cause, [worker])
        if any(worker.cancelled for *_, worker in busy):  # It may yet wake, and read the buffers.
            used.buffers = Buffers(self._device)

    def take(
        self,
        step: int,
        head: Future[dict[str, Any]],
        more: Mapping[str, object],
        needed: Needed | None,
        is_sound: bool,
    ) -> None:
        """Snapshot the state and `more`. It is sent once `head` has the rest of a checkpoint."""
        signal = self._bus.snapshot
        if (self._ranks.rank and not self._sharded) or signal.is_muted or not signal.receivers:
            return
        if self._unsent:  # The last snapshot is held back, since its step is to be rolled back.
            return
        buffers = self._free_buffers(needed)
        self.latest_is_dropped = buffers is None
        if buffers is None:
            return
        writers = [self._pool.worker(owner) for owner, _ in signal.async_handlers]
        if all(worker.has_ended() for worker in writers) and not self._sharded:
            return
        self.before_update()

        mark = self._timers.mark()
        buffers.recycle()
        live = self._state.state_dict_without_sync()
        copy = Copy(buffers, self._overlap, self._fixed_in_size(live))
        contents = {"state": copy.take(live, "state")}
        contents |= {key: copy.take(value, key) for key, value in more.items() if value}
        subscribers = self.subscribers.begin(copy, self._dispatcher.guards_are_behind)
        if buffers.unpinned:  # The state has grown since `prepare`.
            self._on_copier(buffers.pin)
            self._wait_for(self._sets[-1])
            if buffers.unpinned or self._pool.worker(self._copier).has_ended():
                return
        if not self._hooks:
            self._hooks = [
                _first(optimizer.register_step_pre_hook(lambda *_: self.before_update()))
                for optimizer in self._state.optimizers.values()
                if _takes_hooks(optimizer)
            ]
        taken = Taken(
            contents,
            copy,
            subscribers,
            ReadOnlyDict(self._timers.longest_first()),
            time(),
            self.edit,
            None if self._sharded else needed,  # All ranks write shards, so none may drop one.
        )
        self._pending = taken.copied, copy.launch(self._untouched(live)), copy.shared
        self.nbytes = copy.nbytes
        if copy.needs_the_copier:
            self._on_copier(self._copy, taken)
        else:
            self._copy(taken)
        if copy.seconds_at_once:
            self._timers.add("snapshot:copied at once", copy.seconds_at_once)
        self._unsent = True
        turn = SaveTurn(head.done, lambda: self._send(taken, head.result()), is_sound)
        self._dispatcher.save_in_turn(step, turn)
        self._timers.charge("snapshot", mark)

    def _send(self, taken: Taken, head: Mapping[str, Any]) -> None:
        signal, busy, self._unsent = self._bus.snapshot, self._sets[-1].busy, False
        if taken.needed and not taken.needed(False):  # Its score has arrived, and is not a best.
            self.latest_is_dropped = True
            return
        taken.contents = {**head, **taken.contents}
        taken.subscribers.states |= head["subscribers"]
        self.subscribers.take_turns(taken.subscribers)
        for turn in taken.subscribers.turns:
            busy.append((turn.is_over, f"snapshot:waiting:{turn.owner.label}", turn.worker))
        event: Future[Snapshot] = Future()
        event.set_running_or_notify_cancel()  # So that one cancelled worker cannot cancel it.
        writers = [self._pool.worker(owner) for owner, _ in signal.async_handlers]
        for worker in writers:
            worker.call_after_pending(
                functools.partial(setattr, worker, "saving_bytes", self.nbytes)
            )
        delivery = self._sets[-1].delivery = Delivery(event, taken.needed)
        self._dispatcher.send_snapshot(Deferred(delivery.receive))
        for worker in writers:
            done = worker.call_after_pending(functools.partial(setattr, worker, "saving_bytes", 0))
            is_over = functools.partial(delivery.is_over, worker, done)
            busy.append((is_over, f"snapshot:writing:{worker.label}", worker))
        self._on_copier(self._finish, taken, event, writers)

    def _fixed_in_size(self, live: Mapping[str, Any]) -> Iterator[Tensor]:
        """The optimizers' state, and the parameters of every module, a weight average's too."""
        holders = [*self._state.parts.values(), *(each.target for each in self._bus.subscribers)]
        for holder in holders:
            for module in held_by(holder, torch.nn.Module):
                yield from module.parameters()
        for name in (*self._state.optimizers, *self._state.averages):
            yield from tensors_in(live[name])

    def _untouched(self, live: Mapping[str, Any]) -> set[int]:
        """The storages on the device that are known not to change before the next update.

        A forward pass may write to weights and buffers, and a custom step or a `before_update`
        function to anything.
        """
        hooked = len(self._hooks) == len(self._state.optimizers)
        is_plain = hooked and self._overlap and leaves_moments_alone(self._state.step)
        if not is_plain or self._device.where.type == "cpu":
            return set()
        moments = tensors_in([live[name] for name in self._state.optimizers])
        return {id(local_part(tensor).untyped_storage()) for tensor in moments if tensor.ndim}

    def before_handlers(self) -> None:
        """Wait for the device's copies, since handlers may write to the optimizers' state."""
        if self._pending is not None:
            self._pending[1]()

    def before_update(self) -> None:
        """Wait for the copy. On the CPU this only saves time, as a write would copy the tensor."""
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

    def _copy(self, taken: Taken) -> None:
        try:
            taken.copy.complete()
        except BaseException as error:
            taken.failure = error
        finally:
            taken.copied.set()

    def _finish(self, taken: Taken, event: Future[Snapshot], writers: list[Worker]) -> None:
        contents, subscribers = taken.contents, taken.subscribers
        try:
            if taken.failure:
                raise taken.failure
            self._state.settle_scalers(contents["state"])
            ruined, flaw = self._look_at_the_numbers(contents["step"], contents["state"])
            self.subscribers.finish(subscribers)
            contents["subscribers"] = subscribers.states
            if subscribers.behind:
                contents["behind"] = subscribers.behind
            if taken.edit:
                taken.edit(contents)
            if self._sharded:
                found = zip(*self._ranks.gather((ruined, flaw), self._group), strict=True)
                ruined, flaw = (next(filter(None, names), None) for names in found)
                contents = _with_shards(contents, taken.copy.shards, self._group)
            if flaw:
                contents["flaw"] = flaw
            step, epoch = contents["step"], contents["epoch"]
            metrics, group, waits = ReadOnlyDict(contents["metrics"]), self._group, taken.waits
            event.set_result(
                Snapshot(step, epoch, metrics, contents, ruined, group, waits, time=taken.time)
            )
        except BaseException as error:
            event.set_exception(error)
        for worker in writers:
            worker.wake()

    def _look_at_the_numbers(
        self, step: int, state: dict[str, Any]
    ) -> tuple[str | None, str | None]:
        """The names of a ruined weight and of a lesser flaw, if the state has any."""
        for name, part in self._state.parts.items():
            if isinstance(part, torch.amp.GradScaler) and state[name]:
                self._judge.note_loss_scale(state[name]["scale"])
        trained = self._state.trained_state(state)
        if all_finite(tensors_in(trained)):
            return None, None
        by_path = tensors_by_path(trained).items()
        return self._judge.judge(step, {path: x for path, x in by_path if not is_finite(x)})

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._sets, self._pending, self._unsent = [BufferSet(Buffers(self._device))], None, False


def _with_shards(contents: dict[str, Any], shards: dict[int, Any], group: Any) -> dict[str, Any]:
    wrapped: dict[int, Tensor] = {}

    def wrap(tensor: Tensor) -> Tensor:
        if id(tensor) in shards and id(tensor) not in wrapped:
            wrapped[id(tensor)] = on_host(tensor, shards[id(tensor)], group)
        return wrapped.get(id(tensor), tensor)

    return dict(map_tensors(contents, wrap))


def _takes_hooks(optimizer: Any) -> bool:
    """Whether `register_step_pre_hook` works. A wrapper may lack it, or may pass it on."""
    with contextlib.suppress(AttributeError), optimizer.register_step_pre_hook(lambda *_: None):
        return True
    return False


def _first(hook: RemovableHandle) -> RemovableHandle:
    """Move a hook to the front, since the script's own hooks may write to the state."""
    if (hooks := hook.hooks_dict_ref()) is not None:
        hooks.move_to_end(hook.id, last=False)
    return hook
