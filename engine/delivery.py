"""Carries one run's events to the subscribers, and their commands back. For the training thread."""

import inspect
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from time import perf_counter
from typing import Any

from engine.background import Background, Lane
from engine.bus import Bus
from engine.commands import Save, ScaleLR, Stop, strongest
from engine.events import Closed, EpochEnd, Event, IterEnd, RunEnd, ValBatch, ValEnd
from engine.rates import Rates
from engine.subscribers import Subscriber, is_stateful


class Delivery:
    """`decide` runs the `def` handlers and merges their commands; `post` queues the rest."""

    def __init__(self, bus: Bus, background: Background, rates: Rates, writes: bool) -> None:
        self.bus, self.background, self.writes = bus, background, writes
        self._rates = rates
        self.stop: Stop | None = None
        self.save = False
        for subscriber in bus.subscribers:
            subscriber.lane, subscriber.seconds = None, 0.0

    def emit(self, event: Event) -> None:
        self.decide(event)
        self.post(event)

    def decide(self, event: Event) -> None:
        channel = self.bus.channels[type(event)]
        if channel.is_muted:
            return
        start = perf_counter()
        for owner, handler in channel.deciders:
            try:
                if (answer := handler(event)) is not None:
                    self._merge(owner, answer)
            except Exception as error:
                error.add_note(f"Raised by {owner.label}, on {type(event).__name__}.")
                raise
            now = perf_counter()
            owner.seconds += now - start
            start = now

    def _merge(self, owner: Subscriber, answer: object) -> None:
        if isinstance(answer, ScaleLR):
            self._rates.scale(owner.label, answer)
        elif isinstance(answer, Stop):
            self.stop = strongest(self.stop, answer)
        elif isinstance(answer, Save):
            self.save = True
        elif isinstance(answer, list | tuple) or inspect.isgenerator(answer):
            for command in answer:
                self._merge(owner, command)
        elif answer is not None:
            raise TypeError(
                f"{owner.label} returned {answer!r}. A `def` handler returns Stop(...), Save(), "
                "ScaleLR(...), a list of those, or None."
            )

    def post(self, event: Event) -> None:
        channel = self.bus.channels[type(event)]
        if channel.is_muted or not self.writes:
            return
        for owner, handler in channel.writers:
            lane = owner.lane or self.lane(owner)
            lane.queue.append((handler, event))
            if len(lane.queue) >= self.background.queue_size and not isinstance(event, RunEnd):
                self.background.wait_for_room(lane)

    def lane(self, owner: Subscriber) -> Lane:
        if owner.lane is None:
            owner.lane = self.background.open(owner.label, owner.flush)
        return owner.lane

    def close(self, event: RunEnd | Closed) -> list[BaseException]:
        """Run every `def` handler of a last event, even if some raise. Returns their errors."""
        errors: list[BaseException] = []
        channel = self.bus.channels[type(event)]
        for owner, handler in () if channel.is_muted else channel.deciders:
            try:
                handler(event)
            except BaseException as error:
                if isinstance(error, Exception):
                    error.add_note(f"Raised by {owner.label}, on {type(event).__name__}.")
                errors.append(error)
        return errors

    def stateful(self) -> dict[str, Subscriber]:
        found = {each.label: each for each in self.bus.subscribers if is_stateful(each.target)}
        return dict(sorted(found.items()))

    def state_of(self, owner: Subscriber, detach: Callable[[Any], Any]) -> "Any | Future[Any]":
        """A subscriber's state after all that it has been sent, or the promise of that state.

        State that only `async def` handlers change is read on their lane, in its turn. That is
        also what keeps a checkpoint from being committed ahead of the logs.
        """
        channels = [self.bus.channels[kind] for kind in (IterEnd, ValBatch, ValEnd, EpochEnd)]
        if self.writes and any(_hears(owner, channel.writers) for channel in channels):
            lane = self.lane(owner)
            if not any(_hears(owner, channel.deciders) for channel in channels):
                return lane.call(lambda: detach(owner.target.state_dict()))
            # Both threads change this one's state, so the lane must catch up first.
            self.background.wait(lane.call(lambda: None).done, f"queue:{owner.label}")
        return owner.target.state_dict()

    def waits(self) -> dict[str, float]:
        waits = dict(self.background.waits)
        for each in self.bus.subscribers:
            if each.seconds:
                waits[f"subscriber:{each.label}"] = each.seconds
        return dict(sorted(waits.items(), key=lambda item: -item[1]))


def _hears(owner: Subscriber, route: Iterable[tuple[Subscriber, object]]) -> bool:
    return any(owner is connected for connected, _ in route)
