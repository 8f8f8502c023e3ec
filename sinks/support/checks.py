"""Checks on the subscribers' arguments."""

import math
from numbers import Integral, Real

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
