"""What makes an object a subscriber. No other module of the engine looks for its members."""

import difflib
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from trainbus.engine import events
from trainbus.engine.commands import Command
from trainbus.engine.protocols import Traits, is_stateful

T = TypeVar("T")
Handler = Callable[[Any], Any]
Route = tuple[tuple["Subscriber", Handler], ...]
Answers = list[tuple[Handler, Command | list[Command] | None]]


def method_name(kind: type) -> str:
    """`on_iter_end` for `IterEnd`, and `on_gan_sample` for `GANSample`."""
    return "on_" + re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", kind.__name__).lower()


LOOP_EVENTS = {
    kind: method_name(kind)
    for kind in events.Event.__subclasses__()
    if kind.__module__ == events.__name__
}


_ONLY_ASYNC: dict[type, str] = {
    events.Snapshot: "snapshots are completed in the background",
    events.Logged: "logged values reach the host later",
    events.Changed: "a change is announced once it is on disk",
}
_ONLY_SYNC: dict[type, str] = {
    events.Closed: "the writers' threads have ended by then",
    events.Waiting: "the event says that the loop is waiting for the writers",
    events.SplitStart: "it is for acting while the model is in eval mode",
    events.SplitEnd: "its answer joins the scores. Writers get those with ValEnd",
}


@dataclass(frozen=True)
class Offers:
    """All that a subscriber offers besides its handlers. The manual describes each member."""

    stateful: bool = False
    flush: Callable[[], Awaitable[object]] | None = None
    outputs: tuple[Path, ...] | None = None
    """None for a subscriber that writes no files."""
    subscribers: Iterable[object] | None = None
    best_scores: Callable[[], Mapping[str, tuple[float, int]]] | None = None
    run_config: Mapping[str, Any] = field(default_factory=dict)
    rollback_reach: int = 0
    """Above 0 for a guard, which is a subscriber that may ask for a roll-back."""
    traits: Traits = field(default_factory=Traits)


def offers_of(target: object) -> Offers:
    """Read a subscriber's optional members, and refuse one that has another type."""

    def member(name: str, fits: Callable[[Any], bool], meaning: str) -> Any:
        found = getattr(target, name, None)
        if found is not None and not fits(found):
            raise TypeError(
                f"{label_of(target)}.{name} is {found!r:.40}, but trainbus reads that name as "
                f"{meaning}. If it is for something else, rename it."
            )
        return found

    def are_paths(value: object) -> bool:
        return isinstance(value, tuple) and all(isinstance(each, Path) for each in value)

    def is_plain_method(value: object) -> bool:
        return callable(value) and not is_async(value)

    flush = getattr(target, "flush", None)
    config = member("run_config", lambda x: isinstance(x, Mapping), "a dict of the run's settings")
    reach = member("rollback_reach", lambda x: type(x) is int, "a number of steps")
    return Offers(
        stateful=is_stateful(target),
        flush=flush if is_async(flush) else None,
        outputs=member("outputs", are_paths, "a tuple of the Paths that the subscriber writes"),
        subscribers=getattr(target, "subscribers", None),
        best_scores=member("best_scores", is_plain_method, "a method that gives the best scores"),
        run_config=config or {},
        rollback_reach=reach or 0,
        traits=member("traits", lambda x: isinstance(x, Traits), "a Traits") or Traits(),
    )


def held_by(holder: object, kind: type[T]) -> list[T]:
    """Those of an object's attributes that are of this kind, and the object itself if it is."""
    found = (*getattr(holder, "__dict__", {}).values(), holder)
    return [each for each in found if isinstance(each, kind)]


@dataclass(eq=False)
class Subscriber:
    """The engine's record of one attached object or connected function."""

    target: Any
    name: str
    offers: Offers = field(default_factory=Offers)
    """Read at `attach`, and again when a run starts."""
    label: str = ""
    """Its name in errors, waits and checkpoints: `name`, and a number if others share that."""
    timer: str = ""
    parent: "Subscriber | None" = None
    attached: bool = True
    has_run: bool = False

    @property
    def has_state(self) -> bool:
        """False for a stand-in, whose state is saved as its owner's."""
        stands_in = self.parent is not None and self.parent.offers.traits.stand_in is self.target
        return self.offers.stateful and not stands_in

    @property
    def writes_files(self) -> bool:
        return self.offers.outputs is not None

    def handler_for(self, kind: type) -> Handler | None:
        method = getattr(self.target, method_name(kind), None)
        return method if callable(method) else None

    def best_scores(self) -> Mapping[str, tuple[float, int]]:
        return self.offers.best_scores() if self.offers.best_scores else {}

    def is_named_by(self, given: object) -> bool:
        """Whether `detach(given)` means this subscriber: by its object, its class or its name."""
        if isinstance(given, type):
            return self.parent is None and isinstance(self.target, given)
        if isinstance(given, str):
            return given in (self.name, self.label)
        return given is self.target or (inspect.isroutine(given) and given == self.target)


def relabel(subscribers: Iterable[Subscriber], name: str) -> None:
    """Number the subscribers that share a name.

    State is saved by label, so they are sorted by their files and not by the order of attaching.
    """
    namesakes = [subscriber for subscriber in subscribers if subscriber.name == name]
    namesakes.sort(key=lambda subscriber: subscriber.offers.outputs or ())
    for number, subscriber in enumerate(namesakes, 1):
        subscriber.label = name if number == 1 else f"{name}#{number}"
        subscriber.timer = f"subscriber:{subscriber.label}"


def label_of(target: object) -> str:
    if inspect.isroutine(target):
        return getattr(target, "__name__", "handler")
    name = getattr(target, "name", None)
    return type(target).__name__ + (f"({name})" if isinstance(name, str) else "")


def is_async(handler: Any) -> bool:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return inspect.iscoroutinefunction(handler) or (
        callable(handler) and inspect.iscoroutinefunction(type(handler).__call__)
    )


def refuse_namesakes(kinds: Iterable[type]) -> None:
    """Refuse an event class of the user's whose handler has the name of a built-in event's."""
    by_method: dict[str, type] = {}
    for kind in sorted(kinds, key=is_built_in, reverse=True):
        first = by_method.setdefault(method_name(kind), kind)
        if first is not kind and is_built_in(first):
            raise TypeError(
                f"The event {kind.__module__}.{kind.__qualname__} has the name of trainbus's "
                f"{first.__name__}, so {method_name(kind)} would get both. Rename your class."
            )


def is_built_in(code: object) -> bool:
    """Whether a class or a function is trainbus's own."""
    return str(getattr(code, "__module__", "")).startswith("trainbus.")


def _with_subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [found for child in children for found in (child, *_with_subclasses(child))]


def check_subscriber(target: object, kinds: Iterable[type]) -> dict[str, type]:
    """Refuse an object whose methods would never be called. `kinds` are the bus's event classes.

    Returns the event class of each of its handlers.
    """
    if isinstance(target, type):
        raise TypeError(f"attach takes instances: write {target.__name__}(...), not the class")
    known = sorted([*_with_subclasses(events.Event), *kinds], key=is_built_in)
    methods = {method_name(kind): kind for kind in known}
    label, found = label_of(target), {}
    for name in (name for name in dir(target) if name.startswith("on_")):
        handler, kind = getattr(target, name), methods.get(name)
        if not callable(handler) and kind not in LOOP_EVENTS:
            continue
        if kind is None:
            (nearest,) = difflib.get_close_matches(name, methods, n=1, cutoff=0)
            raise TypeError(
                f"{label}.{name} matches no event. Did you mean {nearest}? The loop's are "
                f"{', '.join(LOOP_EVENTS.values())}. An event of your own must inherit from "
                "Event, or be named first with trainer.bus.signal(MyEvent)."
            )
        if not is_built_in(type(target)):
            refuse_namesakes(each for each in known if method_name(each) == name)
        check_handler(handler, kind, f"{label}.{name}")
        found[name] = kind
    if not found and not hasattr(target, "subscribers"):
        hint = "Give it one of " + ", ".join(LOOP_EVENTS.values())
        if inspect.isroutine(target):
            hint = "For a function, use the decorator @trainer.on(EventType)"
        elif isinstance(target, list | tuple):
            hint = "Unpack the list: attach(*subscribers)"
        elif isinstance(target, str | Path):
            hint = "To write a run into a folder, attach RunFolder(folder)"
        elif hasattr(target, "better"):
            hint = "Give a monitor to a subscriber: RunFolder(folder, best=monitor)"
        elif hasattr(target, "optimizer") and hasattr(target, "step"):
            hint = "Wrap a torch scheduler: TorchScheduler(scheduler, Every(epochs=1))"
        raise TypeError(f"{label} has no handler. {hint}.")
    writes = any(is_async(getattr(target, name)) for name in found)
    flush = getattr(target, "flush", None)
    if callable(flush) and is_async(flush) != writes:
        raise TypeError(
            f"{label}.flush would never be called. It runs in the background after the "
            "`async def` handlers, so it and at least one handler must be `async def`."
        )
    if hasattr(target, "state_dict") != hasattr(target, "load_state_dict"):
        raise TypeError(f"{label} needs both state_dict and load_state_dict, or neither")
    if is_stateful(target) and any(
        is_async(getattr(target, name)) for name in ("state_dict", "load_state_dict")
    ):
        raise TypeError(f"{label}: state_dict and load_state_dict must be plain `def` methods")
    return found


def check_handler(handler: Handler, kind: type, label: str) -> None:
    if not callable(handler):
        raise TypeError(f"{label} must be a function that takes the event; got {handler!r}")
    try:
        inspect.signature(handler).bind(None)
    except ValueError:
        pass  # Some built-ins have no signature to check.
    except TypeError:
        raise TypeError(
            f"{label}{inspect.signature(handler)} must take exactly one argument, the event"
        ) from None
    if inspect.isasyncgenfunction(handler):
        raise TypeError(f"{label} must not yield: an `async def` handler returns nothing")
    if kind in _ONLY_ASYNC and not is_async(handler):
        raise TypeError(f"{label} must be `async def`: {_ONLY_ASYNC[kind]}")
    if getattr(kind, "PUBLISHED", None) is True and not is_async(handler):
        raise TypeError(f"{label} must be `async def`: a writer sends it from the background")
    if kind in _ONLY_SYNC and is_async(handler):
        raise TypeError(f"{label} must be a plain `def`: {_ONLY_SYNC[kind]}")
