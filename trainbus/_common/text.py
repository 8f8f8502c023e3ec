"""Users' values as text that stays text: in JSON, in a spreadsheet and on a terminal."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

MAX_DEPTH = 100
NEVER_SECONDS = 100 * 365 * 86400
"""A run with so long to go, as with `steps=sys.maxsize`, has no end to wait for."""


def as_text(value: object, convert: Callable[[object], str] = str) -> str:
    """Text for any value, even one whose own `str` fails. A set's is the same in every process."""
    try:
        if isinstance(value, set | frozenset) and value:
            return f"{{{', '.join(sorted(map(repr, value)))}}}"
        return convert(value)
    except Exception:
        return f"<{type(value).__name__}>"


def plain(value: Any) -> object:
    """A tensor or a NumPy value as a number or a list, and a mapping as a dict. Others stay."""
    with contextlib.suppress(Exception):  # Such as a class, or a tensor with no data.
        return dict(value) if isinstance(value, Mapping) else value.tolist()
    return value


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of nested dicts, under names like `optimizer.lr`."""
    for name, value in config.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def to_json(
    value: object,
    unknown: Callable[[object], str] = str,
    indent: int | None = None,
    compact: bool = False,
) -> bytes:
    """Strict JSON in UTF-8, for any value. Non-finite numbers become "nan", "inf" and "-inf".

    Tensors and NumPy's values become numbers and lists. `unknown` gives the text of other objects.
    A value inside itself becomes "...".
    """

    def convert(item: object) -> object:
        return as_text(item, unknown) if (simple := plain(item)) is item else simple

    def strict(item: object, around: tuple[int, ...] = ()) -> object:
        if isinstance(item, float):
            return item if math.isfinite(item) else repr(float(item))
        if item is None or isinstance(item, str | int):
            return item
        if id(item) in around or len(around) > MAX_DEPTH:
            return "..."
        around = (*around, id(item))
        if isinstance(item, dict):
            return {
                k if isinstance(k, str) else as_text(k): strict(v, around) for k, v in item.items()
            }
        if isinstance(item, list | tuple):
            return [strict(element, around) for element in item]
        return strict(convert(item), around)

    options: dict[str, Any] = {"ensure_ascii": False, "allow_nan": False, "indent": indent}
    if compact:
        options["separators"] = ",", ":"
    try:
        text = json.dumps(value, default=convert, check_circular=False, **options)
    except (ValueError, TypeError, RecursionError):  # A non-finite number, an odd key or a cycle.
        text = json.dumps(strict(value), **options)
    return text.encode(errors="backslashreplace")  # A lone surrogate becomes its JSON escape.


def escape_formula(text: str) -> str:
    """A cell that a spreadsheet will not run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def printable(text: object) -> str:
    """One line, with the characters that would command a terminal spelt out."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], str(text))


def short_number(value: float) -> str:
    """A number to four digits. A whole number keeps all of its digits."""
    return f"{value:.0f}" if value.is_integer() and abs(value) <= 2**53 else f"{value:.4g}"


def brief(metrics: Mapping[str, float]) -> str:
    """Metrics on one line, each as a `short_number`."""
    return printable("  ".join(f"{name} {short_number(float(x))}" for name, x in metrics.items()))


def pace(speed: float, step: int, total: int | None) -> list[str]:
    """The steps a second, and the time left if the total is known."""
    parts = [f"{speed:,.0f} steps/s" if speed >= 10 else f"{speed:.2g} steps/s"]
    if total and speed > 0 and total - step < NEVER_SECONDS * speed:
        parts.append(f"{timedelta(seconds=round(max(total - step, 0) / speed))} left")
    return parts
