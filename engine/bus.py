"""The blinker signals of one engine, and who is connected to them."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from blinker import ANY, Signal

from engine import events
from engine.subscribers import (
    SIGNALS,
    Handler,
    Subscriber,
    check_handler,
    handlers_of,
    is_async,
    label_of,
    outputs_of,
)

F = TypeVar("F", bound=Callable[..., Any])
Route = tuple[tuple[Subscriber, Handler], ...]


class Channel(Signal):
    """A signal that holds its receivers strongly and keeps them sorted into two routes.

    The loop walks the routes instead of calling `send`, which would work out afresh for every
    step which receivers there are and which of them are coroutines.
    """

    def __init__(self, kind: type[events.Event], bus: "Bus") -> None:
        super().__init__(kind.__doc__)
        self.kind, self._bus = kind, bus
        self.deciders: Route = ()
        self.writers: Route = ()
        self._owners: dict[Any, Subscriber] = {}

    def connect(self, receiver: F, sender: Any = ANY, weak: bool = False) -> F:
        """Call `receiver(event)` for each event. The connection is never weak."""
        if sender is not ANY:
            raise TypeError("connect takes no sender: a signal belongs to one engine already")
        check_handler(receiver, self.kind, label_of(receiver))
        owner = getattr(receiver, "__self__", None)
        attached = any(owner is known.target for known in self._bus.subscribers)
        self.add(self._bus.record(owner if attached else receiver), receiver)
        return receiver

    def add(self, owner: Subscriber, handler: Handler) -> None:
        super().connect(handler, weak=False)
        for key in self.receivers:
            self._owners.setdefault(key, owner)
        self._sort()

    def disconnect(self, receiver: Callable[..., Any], sender: Any = ANY) -> None:
        super().disconnect(receiver, sender)
        self._sort()

    def _sort(self) -> None:
        self._owners = {key: self._owners[key] for key in self.receivers}
        route: Any = [(owner, self.receivers[key]) for key, owner in self._owners.items()]
        self.deciders = tuple(pair for pair in route if not is_async(pair[1]))
        self.writers = tuple(pair for pair in route if is_async(pair[1]))


class Bus:
    """One signal for each event type, private to one engine."""

    def __init__(self) -> None:
        self.subscribers: list[Subscriber] = []
        self.run_start = Channel(events.RunStart, self)
        self.iter_end = Channel(events.IterEnd, self)
        self.val_batch = Channel(events.ValBatch, self)
        self.val_end = Channel(events.ValEnd, self)
        self.epoch_end = Channel(events.EpochEnd, self)
        self.snapshot = Channel(events.Snapshot, self)
        self.run_end = Channel(events.RunEnd, self)
        self.closed = Channel(events.Closed, self)
        self.channels: dict[type, Channel] = {
            kind: getattr(self, name) for kind, name in SIGNALS.items()
        }

    def attach(self, *targets: object) -> None:
        """Connect each object's handlers, and those of its `subscribers`. All or nothing."""
        checked, queue = [], list(targets)
        for target in queue:
            checked.append((target, handlers_of(target)))
            queue.extend(getattr(target, "subscribers", ()))
        for target, handlers in checked:
            owner = self.record(target)
            for kind, handler in handlers.items():
                self.channels[kind].add(owner, handler)

    def record(self, target: object) -> Subscriber:
        for known in self.subscribers:
            if known.target is target:
                return known
        new, label = Subscriber(target, ""), label_of(target)
        self.subscribers.append(new)
        # Saved state goes by label. Where files tell namesakes apart, attach order need not.
        namesakes = [each for each in self.subscribers if re.sub(r"#\d+$", "", each.label) == label]
        namesakes = sorted([*namesakes, new], key=lambda each: outputs_of(each.target))
        for number, each in enumerate(namesakes, 1):
            each.label = label if number == 1 else f"{label}#{number}"
        return new
