"""The package's exceptions, and the checks on arguments that several classes share."""

import math
import warnings
from numbers import Integral, Real


class SinkError(RuntimeError):
    """An `async def` handler failed. The message names it, and `__cause__` is its error."""

    __module__ = "engine"


class Abort(KeyboardInterrupt):
    """Raise this on the training thread to leave `fit` at once, without draining the writers."""

    __module__ = "engine"


class ResumeWarning(UserWarning):
    """The run goes on, but may not match an unbroken one. The message says why."""

    __module__ = "engine"


def warn_inexact(reason: str) -> None:
    warnings.warn(f"This resume may not be exact: {reason}", ResumeWarning, stacklevel=2)


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number, 1 or more; got {value!r}")


def require_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0; got {value!r}")
