"""Checks on the subscribers' arguments, and on optional packages."""

import contextlib
import importlib
import math
import random
from collections.abc import Iterator
from importlib import metadata
from numbers import Integral, Real
from types import ModuleType

from engine import Every


def number(
    name: str, value: object, low: float = 0, high: float = math.inf, *, whole: bool = False
) -> None:
    """Refuse an argument that is not a finite number from `low` to `high`."""
    fits = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (fits and low <= value <= high and value != math.inf):  # type: ignore[operator]
        bounds = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a {'whole ' * whole}number, {bounds}; got {value!r}")


def cadence(name: str, value: object) -> Every:
    """Refuse an argument that is not an `Every`."""
    if not isinstance(value, Every):
        raise TypeError(f"{name} needs a unit, like Every(steps=100); got {value!r}")
    return value


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Undo any draw from `random`, whose stream belongs to training. Importing rich makes one."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


def installed_version() -> str | None:
    """The version of trainbus, or None in a clone that is not installed."""
    return next((found.version for found in metadata.distributions(name="trainbus")), None)


def optional(module: str, extra: str) -> ModuleType:
    """Import a module that only one of trainbus's extras installs, or say how to get it."""
    try:
        with keeping_random_state():
            return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"This needs {package}, from trainbus's `{extra}` extra. Run `pip install {package}`, "
            f'or in a clone of trainbus: pip install ".[{extra}]"'
        ) from error
