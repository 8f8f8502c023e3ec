"""Every public name of `engine` and `sinks` under one import. The code lives in those two.

Nothing is imported until it is asked for, so the commands that only read need not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING

import sinks  # First, since it says so if a user's own `engine.py` hides the package.

if TYPE_CHECKING:
    from engine import *  # noqa: F403
    from sinks import *  # noqa: F403
    from trainbus import hf as hf
    from trainbus import lightning as lightning

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name in ("hf", "lightning"):
            return importlib.import_module(f"trainbus.{name}")
        if name == "__version__":
            return (
                importlib.import_module("sinks.support.packages").installed_version() or "unknown"
            )
        if name == "__all__":
            return [*importlib.import_module("engine").__all__, *sinks.__all__]
        if name in sinks.__all__:
            return getattr(sinks, name)
        if not name.startswith("_"):
            engine = importlib.import_module("engine")
            if name in ("engine", *engine.__all__):
                return getattr(engine, name, engine)
        raise AttributeError(f"module 'trainbus' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]
