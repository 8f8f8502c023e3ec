"""Collects the subscribers' states for a snapshot, each as of the events that it has been sent.

State that only `async def` handlers change is read on their worker, after the earlier events. The
snapshot waits for that, and for every writer of files to catch up, so that no checkpoint is
committed ahead of the logs. It does not wait for a writer that has failed, or for a writer without
files that hangs.
"""

import functools
import logging
from collections.abc import Mapping
from concurrent.futures import Future, wait
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from trainbus._common.threads import in_background
from trainbus.engine.bus.signals import Bus
from trainbus.engine.bus.subscribers import Subscriber
from trainbus.engine.bus.workers import POLL_SECONDS, Worker, WorkerPool
from trainbus.engine.state.copying import Copy, savable
from trainbus.engine.state.optimizers import owned

HUNG_SECONDS = 10.0
"""A writer that has been in one call for this long is assumed to hang."""


def stateful_subscribers(bus: Bus) -> dict[str, Subscriber]:
    found = {known.label: known for known in bus.subscribers if known.has_state}
    return dict(sorted(found.items()))


def deciders_of(bus: Bus) -> dict[str, Any]:
    """By label, the subscribers whose state only the training thread changes."""
    return {
        label: each.target
        for label, each in stateful_subscribers(bus).items()
        if not (each.writes_files or bus.writes(each))
    }


@dataclass
class Turn:
    """A place in a writer's queue, and what is read there."""

    worker: Worker
    result: Future[Any]
    owner: Subscriber

    def is_over(self) -> bool:
        hangs = self.worker.seconds_in_call() > HUNG_SECONDS
        return self.result.done() or (hangs and not self.owner.writes_files)

    def was_reached(self) -> bool:
        return self.result.done() and not self.result.cancelled()


@dataclass
class Collected:
    states: dict[str, Any] = field(default_factory=dict)
    turns: list[Turn] = field(default_factory=list)
    behind: list[str] = field(default_factory=list)
    """The subscribers whose saved state is from an earlier step."""


class SubscriberStates:
    def __init__(self, bus: Bus, pool: WorkerPool, writers_run: bool) -> None:
        self._bus, self._pool, self._writers_run = bus, pool, writers_run
        self._last_known: dict[str, Any] = {}
        self._named: set[str] = set()

    def _writes(self, subscriber: Subscriber) -> bool:
        return self._writers_run and self._bus.writes(subscriber)

    def _stand_in(self, subscriber: Subscriber) -> Subscriber | None:
        return self._bus.find(subscriber.offers.traits.stand_in)

    def _turn(self, subscriber: Subscriber, reads: bool) -> Turn:
        worker = self._pool.worker(self._stand_in(subscriber) or subscriber)
        read = functools.partial(_state_of, subscriber) if reads else lambda: None
        return Turn(worker, worker.call_after_pending(read), subscriber)

    def check(self) -> None:
        """Raise if a state cannot be saved. A writer's state is checked on the writer's thread."""
        for label, subscriber in stateful_subscribers(self._bus).items():
            if not self._writes(subscriber):
                savable(subscriber.target.state_dict(), label)
            elif not self._bus.decides(subscriber):
                self._turn(subscriber, reads=True).worker.wake()

    def _is_shared(self, subscriber: Subscriber) -> bool:
        """Whether both the training thread and the subscriber's worker change its state."""
        return subscriber.has_state and self._writes(subscriber) and self._bus.decides(subscriber)

    def need_all_events(self) -> bool:
        """Whether `begin` needs the writers to have been given every event so far."""
        return any(map(self._is_shared, self._bus.subscribers))

    def load(self, states: Mapping[str, object]) -> dict[str, Any]:
        """Load each state, on its worker if that is running. Returns those loaded so far."""
        loaded = {}
        for label, subscriber in stateful_subscribers(self._bus).items():
            if label not in states:
                continue
            for owner in filter(None, (subscriber, self._stand_in(subscriber))):
                load = owner.target.load_state_dict
                state, worker = deepcopy(owned(states[label])), self._pool.workers.get(owner)
                if worker is None or not self._writes(owner):
                    load(state)
                    loaded[label] = subscriber.target
                    continue
                turn = Turn(
                    worker, worker.call_after_pending(functools.partial(load, state)), owner
                )
                if self._bus.decides(owner):
                    self._pool.wait(turn.is_over, f"queue:{label}", [worker])
        return loaded

    def begin(self, copy: Copy, guards_are_behind: bool) -> Collected:
        """Take the states that the training thread changes."""
        found = Collected()
        for label, subscriber in stateful_subscribers(self._bus).items():
            if self._is_shared(subscriber):
                turn = self._turn(subscriber, reads=False)
                self._pool.wait(turn.is_over, f"queue:{label}", [turn.worker])
                found.behind += [] if turn.was_reached() else [label]
            elif self._writes(subscriber) or (
                subscriber.offers.rollback_reach and guards_are_behind
            ):
                continue
            found.states[label] = copy.take(subscriber.target.state_dict(), label)
        return found

    def take_turns(self, found: Collected) -> None:
        """Queue the reading of each writer's state, just behind the snapshot's last event."""
        for subscriber in self._bus.subscribers:
            stateful = subscriber.has_state
            waited_for = stateful or subscriber.writes_files
            if subscriber.label in found.states:
                continue
            if stateful and subscriber.offers.rollback_reach:  # It has now seen the last steps.
                found.states[subscriber.label] = _state_of(subscriber)
            elif waited_for and self._writes(subscriber):
                found.turns.append(self._turn(subscriber, reads=stateful))

    def finish(self, found: Collected) -> None:
        """Wait for the writers' states, and add them. This runs on the copier's thread."""
        for turn in found.turns:
            turn.worker.wake()
        for turn in found.turns:
            while not turn.is_over():
                wait([turn.result], POLL_SECONDS)
            label = turn.owner.label
            if turn.owner.has_state:
                if turn.was_reached():
                    self._last_known[label] = turn.result.result()
                else:
                    self._read_out_of_turn(turn.owner)
                if label in self._last_known:
                    found.states[label] = self._last_known[label]
            if not turn.was_reached() and label not in self._named:
                self._named.add(label)
                logging.getLogger("trainbus").warning(
                    "%s has failed or hangs, so the run is saved without waiting for it. After a "
                    "resume it will lack what it has not written by now.",
                    label,
                )
        found.states = dict(sorted(found.states.items()))

    def _read_out_of_turn(self, subscriber: Subscriber) -> None:
        """Read a stuck writer's state on a new thread, since the reading may hang or fail too."""
        reading = in_background(functools.partial(_state_of, subscriber), "trainbus state")
        if wait([reading], 1.0).done and reading.exception() is None:
            self._last_known[subscriber.label] = reading.result()


def _state_of(subscriber: Subscriber) -> Any:
    source = subscriber.offers.traits.stand_in or subscriber.target
    return Copy().take(source.state_dict(), subscriber.label)
