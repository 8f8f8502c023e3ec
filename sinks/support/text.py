"""Users' values as text that stays text: in JSON, in a spreadsheet and on a terminal."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # Tensors, and NumPy's arrays and scalars.
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON. Convert it to text.")


def _spelt_out(value: Any, default: Callable[[Any], Any]) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(float(value))
    if isinstance(value, dict):
        return {
            key if isinstance(key, str) else str(key): _spelt_out(item, default)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_spelt_out(item, default) for item in value]
    if value is None or isinstance(value, str | int):
        return value
    return _spelt_out(default(value), default)


def to_json(value: Any, default: Callable[[Any], Any] = _plain, indent: int | None = None) -> bytes:
    """Strict JSON in UTF-8. Non-finite numbers become "nan", "inf" and "-inf"."""
    options: dict[str, Any] = {"ensure_ascii": False, "allow_nan": False, "indent": indent}
    try:
        text = json.dumps(value, default=default, check_circular=False, **options)
    except (ValueError, TypeError):
        text = json.dumps(_spelt_out(value, default), **options)
    return text.encode(errors="backslashreplace")  # A lone surrogate becomes its JSON escape.


def inert(text: str) -> str:
    """A cell that a spreadsheet will not run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def printable(text: object) -> str:
    """One line, with the characters that would command a terminal spelt out."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], str(text))


def brief(metrics: Mapping[str, Any]) -> str:
    return printable("  ".join(f"{name} {float(value):.4g}" for name, value in metrics.items()))
