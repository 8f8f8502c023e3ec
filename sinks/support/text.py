"""Users' values as text that stays text: in JSON, in a spreadsheet and on a terminal."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any


def _refuse(value: object) -> str:
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON. Convert it to text.")


def to_json(
    value: object, unknown: Callable[[object], str] = _refuse, indent: int | None = None
) -> bytes:
    """Strict JSON in UTF-8. Non-finite numbers become "nan", "inf" and "-inf".

    Tensors and NumPy's values become numbers and lists. Any other object is given to `unknown`.
    """

    def plain(item: object) -> object:
        if hasattr(item, "tolist"):
            return item.tolist()
        return dict(item) if isinstance(item, Mapping) else unknown(item)

    def strict(item: object) -> object:
        if isinstance(item, float):
            return item if math.isfinite(item) else repr(float(item))
        if isinstance(item, dict):
            return {k if isinstance(k, str) else str(k): strict(v) for k, v in item.items()}
        if isinstance(item, list | tuple):
            return [strict(element) for element in item]
        return item if item is None or isinstance(item, str | int) else strict(plain(item))

    options: dict[str, Any] = {"ensure_ascii": False, "allow_nan": False, "indent": indent}
    try:
        text = json.dumps(value, default=plain, check_circular=False, **options)
    except (ValueError, TypeError):  # Only a non-finite number or an odd key needs the slow walk.
        text = json.dumps(strict(value), **options)
    return text.encode(errors="backslashreplace")  # A lone surrogate becomes its JSON escape.


def escape_formula(text: str) -> str:
    """A cell that a spreadsheet will not run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def printable(text: object) -> str:
    """One line, with the characters that would command a terminal spelt out."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], str(text))


def brief(metrics: Mapping[str, float]) -> str:
    """Metrics on one line, to four digits."""
    return printable("  ".join(f"{name} {float(value):.4g}" for name, value in metrics.items()))
