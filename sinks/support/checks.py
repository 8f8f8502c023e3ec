"""Checks on the subscribers' arguments, and on optional packages."""

import importlib
import math
import random
from numbers import Integral, Real
from typing import Any

from engine import Every


def number(
    name: str, value: object, low: float = 0, high: float = math.inf, *, whole: bool = False
) -> None:
    fits = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (fits and low <= value <= high and value != math.inf):  # type: ignore[operator]
        bounds = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a {'whole ' * whole}number, {bounds}; got {value!r}")


def cadence(name: str, value: object) -> Every:
    if not isinstance(value, Every):
        raise TypeError(f"{name} needs a unit, like Every(steps=100); got {value!r}")
    return value


def quietly_import(module: str) -> Any:
    """Import on the training thread, undoing any draw from `random`. rich makes one."""
    state = random.getstate()
    try:
        return importlib.import_module(module)
    finally:
        random.setstate(state)


def optional(module: str, extra: str) -> Any:
    try:
        return quietly_import(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, from trainbus's `{extra}` extra. "
            f'In a clone of trainbus: pip install ".[{extra}]"'
        ) from error
