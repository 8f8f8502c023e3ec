"""What makes an object a subscriber, and the checks that `attach` makes on it."""

import difflib
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeGuard

from engine import events
from engine.commands import Command
from engine.protocols import WritesFiles, is_stateful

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


class Keeper(Protocol):
    """A tracker's `_keeper`. It hears the same events on a thread of its own, and works out the
    tracker's state from them, so that a checkpoint need not wait for the tracker's client."""

    def state_of_owner(self) -> object: ...

    def load_state_of_owner(self, state: Any, /) -> None: ...


def keeper_of(target: object) -> Keeper | None:
    keeper = getattr(target, "_keeper", None)
    return keeper if hasattr(type(keeper), "state_of_owner") else None


@dataclass(eq=False)
class Subscriber:
    """The engine's record of one attached object or connected function."""

    target: Any
    name: str
    label: str = ""
    """Its name in errors, waits and checkpoints: `name`, and a number if others share that."""
    timer: str = ""
    parent: "Subscriber | None" = None
    attached: bool = True
    has_run: bool = False

    @property
    def flush(self) -> Callable[[], Awaitable[object]] | None:
        flush = getattr(self.target, "flush", None)
        return flush if is_async(flush) else None

    def declares(self, trait: str) -> bool:
        """The built-in writers set two traits that are no public API.

        `_expendable`: it only shows things, so it never fails a run, and loses events rather than
        hold it. `_fork_safe`: it holds no lock that a loader worker could need.
        """
        return getattr(self.target, trait, None) is True

    @property
    def rollback_reach(self) -> int:
        """Above 0 for a guard."""
        reach = getattr(self.target, "rollback_reach", 0)
        return reach if type(reach) is int else 0

    @property
    def keeper(self) -> Keeper | None:
        return keeper_of(self.target)

    def is_named_by(self, given: object) -> bool:
        """Whether `detach(given)` means this one: the thing itself, its class or its name."""
        if isinstance(given, type):
            return self.parent is None and isinstance(self.target, given)
        if isinstance(given, str):
            return given in (self.name, self.label)
        return given is self.target or (inspect.isroutine(given) and given == self.target)


def relabel(subscribers: Iterable[Subscriber], name: str) -> None:
    """Number those that share a name. State is saved by label, so where their files tell them
    apart, attach order has no say."""
    namesakes = [subscriber for subscriber in subscribers if subscriber.name == name]
    namesakes.sort(key=lambda subscriber: outputs_of(subscriber.target))
    for number, subscriber in enumerate(namesakes, 1):
        subscriber.label = name if number == 1 else f"{name}#{number}"
        subscriber.timer = f"subscriber:{subscriber.label}"


def label_of(target: object) -> str:
    if inspect.isroutine(target):
        return getattr(target, "__name__", "handler")
    name = getattr(target, "name", None)
    return type(target).__name__ + (f"({name})" if isinstance(name, str) else "")


def writes_files(target: object) -> TypeGuard[WritesFiles]:
    return type(getattr(target, "outputs", None)) is tuple  # A user's own may be anything.


def outputs_of(target: object) -> tuple[Path, ...]:
    return tuple(p for p in target.outputs if isinstance(p, Path)) if writes_files(target) else ()


def is_async(handler: Any) -> bool:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return inspect.iscoroutinefunction(handler) or (
        callable(handler) and inspect.iscoroutinefunction(type(handler).__call__)
    )


def _with_subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [found for child in children for found in (child, *_with_subclasses(child))]


def check_subscriber(target: object, kinds: Iterable[type]) -> None:
    """Refuse an object whose methods would never be called. `kinds` are the bus's event classes."""
    if isinstance(target, type):
        raise TypeError(f"attach takes instances: write {target.__name__}(...), not the class")
    known = [*_with_subclasses(events.Event), *kinds, *LOOP_EVENTS]
    methods = {method_name(kind): kind for kind in known}
    label, found = label_of(target), {}
    for name in dir(target):
        if name in LOOP_EVENTS.values() or (name[:3] == "on_" and callable(getattr(target, name))):
            if name not in methods:
                (nearest,) = difflib.get_close_matches(name, methods, n=1, cutoff=0)
                raise TypeError(
                    f"{label}.{name} matches no event. Did you mean {nearest}? The loop's are "
                    f"{', '.join(LOOP_EVENTS.values())}. An event of your own must inherit from "
                    "Event, or be named first with trainer.bus.signal(MyEvent)."
                )
            found[name] = getattr(target, name)
            check_handler(found[name], methods[name], f"{label}.{name}")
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
    writes, flush = any(map(is_async, found.values())), getattr(target, "flush", None)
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
    if kind is events.Snapshot and not is_async(handler):
        raise TypeError(f"{label} must be `async def`: snapshots are completed in the background")
    if kind is events.Logged and not is_async(handler):
        raise TypeError(f"{label} must be `async def`: logged values reach the host later")
    if kind is events.Changed and not is_async(handler):
        raise TypeError(f"{label} must be `async def`: a change is told once it is on disk")
    if kind is events.Closed and is_async(handler):
        raise TypeError(f"{label} must be a plain `def`: the background has ended by then")
    if kind is events.Waiting and is_async(handler):
        raise TypeError(
            f"{label} must be a plain `def`: the background is what is being waited for"
        )
