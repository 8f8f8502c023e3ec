"""What makes an object a subscriber, and the checks that `attach` makes on it."""

import difflib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import events
from engine.background import Lane

SIGNALS: dict[type[events.Event], str] = {
    events.RunStart: "run_start",
    events.IterEnd: "iter_end",
    events.ValBatch: "val_batch",
    events.ValEnd: "val_end",
    events.EpochEnd: "epoch_end",
    events.Snapshot: "snapshot",
    events.RunEnd: "run_end",
    events.Closed: "closed",
}
_METHODS = {f"on_{name}": kind for kind, name in SIGNALS.items()}

Handler = Callable[[Any], Any]


@dataclass(eq=False)
class Subscriber:
    """The engine's record of one attached object or connected function."""

    target: Any
    label: str
    """Its name in errors, waits and checkpoints."""
    lane: Lane | None = None
    seconds: float = 0.0

    @property
    def flush(self) -> Callable[[], Any] | None:
        flush = getattr(self.target, "flush", None)
        return flush if is_async(flush) else None


def label_of(target: object) -> str:
    if inspect.isroutine(target):
        return getattr(target, "__name__", "handler")
    name = getattr(target, "name", None)
    return type(target).__name__ + (f"({name})" if isinstance(name, str) else "")


def outputs_of(target: object) -> tuple[Path, ...]:
    """The paths that a subscriber says it writes. A user's own `outputs` may be anything."""
    outputs = getattr(target, "outputs", ())
    return tuple(p for p in outputs if isinstance(p, Path)) if type(outputs) is tuple else ()


def is_async(handler: Any) -> bool:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return inspect.iscoroutinefunction(handler) or (
        callable(handler) and inspect.iscoroutinefunction(type(handler).__call__)
    )


def is_stateful(target: object) -> bool:
    return hasattr(target, "state_dict") and hasattr(target, "load_state_dict")


def handlers_of(target: object) -> dict[type[events.Event], Handler]:
    """The `on_...` methods of an object, checked."""
    if isinstance(target, type):
        raise TypeError(f"attach takes instances: write {target.__name__}(...), not the class")
    label, found = label_of(target), {}
    for name in dir(target):
        if name in _METHODS:
            found[_METHODS[name]] = getattr(target, name)
            check_handler(getattr(target, name), _METHODS[name], f"{label}.{name}")
        elif name.startswith("on_") and callable(getattr(target, name)):
            (nearest,) = difflib.get_close_matches(name, _METHODS, n=1, cutoff=0)
            raise TypeError(
                f"{label}.{name} matches no event. Did you mean {nearest}? "
                f"The handlers are {', '.join(_METHODS)}."
            )
    if not found and not hasattr(target, "subscribers"):
        hint = "Give it one of " + ", ".join(_METHODS)
        if inspect.isroutine(target):
            hint = "For a function, use the decorator @trainer.on(EventType)"
        elif isinstance(target, list | tuple):
            hint = "Unpack the list: attach(*subscribers)"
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
    return found


def check_handler(handler: Handler, kind: type[events.Event], label: str) -> None:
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
    if kind is events.Closed and is_async(handler):
        raise TypeError(f"{label} must be a plain `def`: the background has ended by then")
