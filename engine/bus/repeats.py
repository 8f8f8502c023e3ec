"""Notices a subscriber that is attached again, as when a notebook cell is run twice."""

import inspect
import warnings
from collections.abc import Iterable

from engine.bus.subscribers import Subscriber, label_of, outputs_of
from engine.protocols import is_stateful


def superseded_by(target: object, attached: Iterable[Subscriber]) -> list[Subscriber]:
    """The subscribers that wrote `target`'s very files in an earlier run. It takes their place.

    Other repeats may be meant, so they only get a warning.
    """
    namesakes = [known for known in attached if known.name == label_of(target)]
    files = outputs_of(target)
    superseded = [k for k in namesakes if k.has_run and files and outputs_of(k.target) == files]
    repeated = [k for k in namesakes if k.has_run or _built_alike(k.target, target)]
    if count := len(set(repeated) - set(superseded)):
        _warn(label_of(target), count, f"trainer.detach({type(target).__name__})", stacklevel=5)
    return superseded


def warn_of_function(function: object, connected: Iterable[Subscriber]) -> None:
    """Warn if a function that is connected to the same event has been defined anew."""
    if not inspect.isfunction(function):
        return
    count, code = 0, function.__code__
    for known in connected:
        if inspect.isfunction(old := known.target) and old.__qualname__ == function.__qualname__:
            # Closures from one factory share their code. A cell that runs again compiles its own.
            compiled_again = old.__code__ == code and old.__code__ is not code
            replaces = old.__code__ == code or function.__name__ != "<lambda>"
            count += compiled_again or (known.has_run and replaces)
    if count:
        _warn(function.__name__, count, f"trainer.detach({function.__name__!r})", stacklevel=4)


def _built_alike(one: object, other: object) -> bool:
    """Whether two subscribers have the same files and settings, and act on the same objects."""
    theirs = getattr(other, "__dict__", {})
    return outputs_of(one) == outputs_of(other) and all(
        value == theirs[key] if isinstance(value, str | int | float) else value is theirs[key]
        for key, value in getattr(one, "__dict__", {}).items()
        if (isinstance(value, str | int | float) or is_stateful(value))
        and type(value) is type(theirs.get(key))
    )


def _warn(name: str, count: int, remedy: str, stacklevel: int) -> None:
    warnings.warn(
        f"{name} is now attached {count + 1} times, and each of them acts: rate factors multiply, "
        f"and rows are written again. If a notebook cell was run again, first call {remedy}, or "
        "build a new Engine.",
        stacklevel=stacklevel,
    )
