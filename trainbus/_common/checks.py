"""The checks on arguments that several classes share."""

import math
from numbers import Integral, Real


def require_number(
    name: str, value: object, low: float = 0, high: float = math.inf, *, whole: bool = False
) -> None:
    """Refuse an argument that is not a finite number from `low` to `high`."""
    fits = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (fits and low <= value <= high and value != math.inf):  # type: ignore[operator]
        bounds = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a {'whole ' * whole}number, {bounds}; got {value!r}")


def require_count(name: str, value: object) -> None:
    require_number(name, value, 1, whole=True)


def require_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0; got {value!r}")


def require_cadence(name: str, value: object) -> None:
    """Refuse an argument that is not an `Every`, such as a bare number."""
    if not all(hasattr(value, unit) for unit in ("steps", "epochs", "seconds")):
        raise TypeError(f"{name} needs a unit, like Every(steps=100); got {value!r}")
