"""On import, says so if a user's own `engine` module hides trainbus's package of that name."""

from importlib.util import find_spec
from pathlib import Path

_found = find_spec("engine")
if (
    _found
    and _found.origin
    and Path(_found.origin).resolve().parents[1] != Path(__file__).resolve().parents[2]
):
    raise ImportError(
        f"{_found.origin} hides trainbus's package `engine`. Rename it, to my_engine.py for "
        "instance, and change the imports that mean it."
    )
