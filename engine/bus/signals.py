"""The blinker signals of one engine, and who is connected to them."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from blinker import ANY, Signal

from trainbus.engine import events
from trainbus.engine.bus.decisions import Commands
from trainbus.engine.bus.dispatch import Dispatcher
from trainbus.engine.bus.forgiving import warning_of_errors
from trainbus.engine.bus.outbox import Entry
from trainbus.engine.bus.replacing import is_redefinition, superseded_by
from trainbus.engine.bus.subscribers import (
    LOOP_EVENTS,
    Answers,
    Handler,
    Route,
    Subscriber,
    check_handler,
    check_subscriber,
    is_async,
    is_built_in,
    label_of,
    offers_of,
    refuse_namesakes,
    relabel,
)
from trainbus.engine.runtime.device import Device
from trainbus.engine.timers import Timers

F = TypeVar("F", bound=Callable[..., Any])


class EventSignal(Signal):
    """The signal of one type of event. Receivers are held strongly, and run in connection order."""

    def __init__(self, kind: type, bus: "Bus") -> None:
        super().__init__(kind.__doc__)
        self.kind, self._bus = kind, bus
        # Sorted when a receiver comes or goes, not for each event as blinker would.
        self.sync_handlers: Route = ()
        self.async_handlers: Route = ()
        self._deciders: Route = ()
        self._guards: Route = ()
        """`sync_handlers` in two parts. Guards get a step only once its metrics have arrived."""
        self.owners: dict[object, Subscriber] = {}
        """The subscriber behind each key of `receivers`."""
        self._wrapped: dict[object, Handler] = {}
        """What is called in place of a receiver that has `errors="warn"`, by the same keys."""

    @property
    def writers(self) -> Route:
        """The `async def` handlers that get an event now. Any thread may ask."""
        return () if self.is_muted else self.async_handlers

    @property
    def users_handlers(self) -> list[Handler]:
        """The `def` handlers that are not trainbus's own."""
        return [handler for _, handler in self.sync_handlers if not is_built_in(handler)]

    def send(  # type: ignore[override]
        self, event: object, /, *, _async_wrapper: Callable[[Handler], Handler] | None = None
    ) -> Answers:
        """Run the `def` receivers now, and queue the event for the `async def` ones.

        Returns each `def` receiver with its answer. During a run, the loop carries out those
        commands. Outside a run there is no background, so `async def` receivers are refused
        unless blinker's `_async_wrapper` says how to call them.
        """
        if type(event) is not self.kind and not isinstance(event, self.kind):
            if type(event) is Entry:  # An incomplete event only needs to learn its writers.
                event.writers = self.writers
                return []
            raise TypeError(f"This signal sends a {self.kind.__name__}; got {event!r:.60}")
        if self.is_muted:
            return []
        if dispatcher := self._bus.dispatcher:
            return dispatcher.deliver(event, self._deciders, self._guards, self.async_handlers)
        route = list(self.sync_handlers)
        for subscriber, handler in self.async_handlers:
            if _async_wrapper is None:
                raise RuntimeError(
                    f"{subscriber.label} is `async def`, and runs only during fit or evaluate. "
                    f"Send the {self.kind.__name__} from a step or a `def` handler."
                )
            route.append((subscriber, _async_wrapper(handler)))
        answers = [(subscriber, handler, handler(event)) for subscriber, handler in route]
        return [(h, None if a is None else Commands().add(s, a, {})) for s, h, a in answers]

    async def send_async(self, event: object, /) -> Answers:  # type: ignore[override]
        """The same as `send`, since each writer has its own thread."""
        return self.send(event)

    def connect(self, receiver: F, sender: object = ANY, weak: bool = False) -> F:
        """Call `receiver(event)` for each event. The connection is never weak."""
        if sender is not ANY:
            raise TypeError("connect takes no sender: a signal belongs to one engine already")
        check_handler(receiver, self.kind, label_of(receiver))
        if receiver not in self.receivers.values():
            for key, old in list(self.owners.items()):
                if is_redefinition(receiver, old):
                    self.disconnect(cast(Handler, self.receivers[key]))
            owner = self._bus.find(getattr(receiver, "__self__", None))
            self.add(owner or self._bus.record(receiver), receiver)
        return receiver

    def connect_with_warnings(self, receiver: F) -> F:
        """The same as `connect`, but the receiver's exceptions become warnings."""
        self.connect(receiver)
        key = next(key for key, known in self.receivers.items() if known == receiver)
        self._wrapped[key] = warning_of_errors(receiver)
        self.sort()
        return receiver

    def add(self, owner: Subscriber, handler: Handler) -> None:
        super().connect(handler, weak=False)
        for key in self.receivers:
            self.owners.setdefault(key, owner)
        self.sort()

    def disconnect(self, receiver: Callable[..., Any], sender: object = ANY) -> None:
        before = set(self.owners.values())
        super().disconnect(receiver, sender)
        self.sort()
        for owner in before - set(self.owners.values()):
            self._bus.forget_if_unconnected(owner)

    def sort(self) -> None:
        self.owners = {key: self.owners[key] for key in self.receivers}
        self._wrapped = {key: each for key, each in self._wrapped.items() if key in self.owners}
        handlers = self.receivers | self._wrapped
        route: list[Any] = [(owner, handlers[key]) for key, owner in self.owners.items()]
        self.sync_handlers = tuple(pair for pair in route if not is_async(pair[1]))
        self.async_handlers = tuple(pair for pair in route if is_async(pair[1]))
        steps = self.kind is events.IterEnd
        self._guards = tuple(p for p in self.sync_handlers if steps and p[0].offers.rollback_reach)
        self._deciders = tuple(pair for pair in self.sync_handlers if pair not in self._guards)


class Bus:
    """One signal for each type of event, private to one engine."""

    def __init__(self) -> None:
        self.subscribers: list[Subscriber] = []
        self.dispatcher: Dispatcher | None = None
        """Set while a run lasts."""
        self.signals: dict[type, EventSignal] = {}
        self.run_start = self.signal(events.RunStart)
        self.epoch_start = self.signal(events.EpochStart)
        self.iter_end = self.signal(events.IterEnd)
        self.split_start = self.signal(events.SplitStart)
        self.val_batch = self.signal(events.ValBatch)
        self.split_end = self.signal(events.SplitEnd)
        self.val_end = self.signal(events.ValEnd)
        self.epoch_end = self.signal(events.EpochEnd)
        self.logged = self.signal(events.Logged)
        self.changed = self.signal(events.Changed)
        self.snapshot = self.signal(events.Snapshot)
        self.waiting = self.signal(events.Waiting)
        self.run_end = self.signal(events.RunEnd)
        self.closed = self.signal(events.Closed)

    def signal(self, kind: type) -> EventSignal:
        """The signal of an event class, either the loop's or your own. It is made on first use."""
        if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)) or kind is events.Event:
            names = ", ".join(known.__name__ for known in LOOP_EVENTS)
            raise TypeError(
                f"{kind!r:.60} is not an event class. Use a dataclass or one of {names}."
            )
        if kind not in self.signals:
            refuse_namesakes([*self.signals, kind])
            self.signals[kind] = EventSignal(kind, self)
            for subscriber in self.subscribers:
                self._connect_method(subscriber, kind)
        return self.signals[kind]

    def _writers_of(self, kind: type) -> Route:
        return signal.writers if (signal := self.signals.get(kind)) else ()

    def new_dispatcher(
        self, timers: Timers, device: Device, queue_size: int, writes: bool
    ) -> Dispatcher:
        def send(kind: type, event: object) -> Answers:
            return self.signals[kind].send(event)

        return Dispatcher(send, self._writers_of, timers, device, queue_size, writes)

    def read_offers_again(self) -> None:
        """Read the subscribers' members again. A script may set them between `attach` and `fit`."""
        for subscriber in self.subscribers:
            subscriber.offers = offers_of(subscriber.target)
        self.iter_end.sort()

    @contextlib.contextmanager
    def running(self, dispatcher: Dispatcher) -> Iterator[None]:
        self.dispatcher = dispatcher
        try:
            with dispatcher.pool.lending_heartbeat():
                yield
        finally:
            self.dispatcher = None

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for signal in self.signals.values():
                if not signal.is_muted:
                    stack.enter_context(signal.muted())
            yield

    @contextlib.contextmanager
    def unheard(self) -> Iterator[None]:
        """Like `muted`, and what is logged inside is dropped too."""
        with self.muted():
            yield
        if self.dispatcher:
            self.dispatcher.logged_in_step.clear()

    def _connect_method(self, subscriber: Subscriber, kind: type) -> None:
        if (handler := subscriber.handler_for(kind)) is not None:
            self.signals[kind].add(subscriber, handler)

    def attach(self, *targets: object) -> None:
        """Connect each object's methods, and those of its `subscribers`. All or nothing."""
        queue: list[tuple[object, object]] = [(target, None) for target in targets]
        handled = []
        for target, _ in queue:
            handled.append(check_subscriber(target, self.signals))
            offers = offers_of(target)
            parts = (*(offers.subscribers or ()), offers.traits.stand_in)
            queue.extend((part, target) for part in parts if part is not None)
        earlier = [known for known in self.subscribers if known.parent is None]
        new = [target for target in targets if self.find(target) is None]
        files = [(label_of(each), paths) for each in new if (paths := offers_of(each).outputs)]
        if twice := next(
            (name for n, (name, _) in enumerate(files) if files[n] in files[:n]), None
        ):
            raise ValueError(f"{twice} is given twice, for the same files. Attach it once.")
        for target in new:
            for superseded in superseded_by(target, earlier):
                self._remove(superseded)
        for (target, parent), kinds in zip(queue, handled, strict=True):
            for kind in kinds.values():  # A writer cannot make a signal when it publishes.
                self.signal(kind)
            subscriber = self.record(target)
            subscriber.parent = self.find(parent)
            for kind in self.signals:
                self._connect_method(subscriber, kind)

    def detach(self, *targets: object) -> None:
        if self.dispatcher:
            self.dispatcher.require_training_thread("detach")
        leaving = []
        for target in targets:
            found = [known for known in self.subscribers if known.is_named_by(target)]
            if not found and not isinstance(target, type):
                labels = [known.label for known in self.subscribers if not known.parent]
                raise ValueError(f"This {label_of(target)} is not attached. These are: {labels}.")
            leaving += found
        for subscriber in leaving:
            self._remove(subscriber)

    def _remove(self, subscriber: Subscriber) -> None:
        if not subscriber.attached:
            return
        subscriber.attached = False
        self.subscribers.remove(subscriber)
        relabel(self.subscribers, subscriber.name)
        if self.dispatcher:
            on_closed = tuple(pair for pair in self.closed.sync_handlers if pair[0] is subscriber)
            self.dispatcher.forget(subscriber, on_closed)
        for signal in self.signals.values():
            for key, owner in list(signal.owners.items()):
                if owner is subscriber:
                    signal.disconnect(cast(Handler, signal.receivers[key]))
        for part in [known for known in self.subscribers if known.parent is subscriber]:
            self._remove(part)

    def forget_if_unconnected(self, subscriber: Subscriber) -> None:
        owners = itertools.chain(*(signal.owners.values() for signal in self.signals.values()))
        if subscriber not in owners and subscriber.offers.subscribers is None:
            self._remove(subscriber)

    def find(self, target: object) -> Subscriber | None:
        return next((known for known in self.subscribers if known.target is target), None)

    def record(self, target: object) -> Subscriber:
        if (subscriber := self.find(target)) is None:
            subscriber = Subscriber(target, label_of(target), offers_of(target))
            self.subscribers.append(subscriber)
            relabel(self.subscribers, subscriber.name)
        return subscriber

    def writes(self, subscriber: Subscriber) -> bool:
        """Whether a subscriber has an `async def` handler for an event in mid-run."""
        return any(by is subscriber for x in self._in_mid_run() for by, _ in x.async_handlers)

    def decides(self, subscriber: Subscriber) -> bool:
        """Whether a subscriber has a `def` handler for an event in mid-run."""
        return any(by is subscriber for x in self._in_mid_run() for by, _ in x.sync_handlers)

    def _in_mid_run(self) -> set[EventSignal]:
        rest = {self.run_start, self.snapshot, self.waiting, self.run_end, self.closed}
        return set(self.signals.values()) - rest
