"""A PyTorch training engine. Import every public name from here.

Nothing is imported until it is asked for, so the commands that only read need not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING

from trainbus import sinks

if TYPE_CHECKING:
    from trainbus import hf as hf
    from trainbus import lightning as lightning
    from trainbus.engine import *  # noqa: F403
    from trainbus.sinks import *  # noqa: F403

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name in ("engine", "hf", "lightning"):
            return importlib.import_module(f"trainbus.{name}")
        if name == "__version__":
            packages = importlib.import_module("trainbus.sinks.support.packages")
            return packages.installed_version() or "unknown"
        if name == "__all__":
            return [*__getattr__("engine").__all__, *sinks.__all__]
        if name in sinks.__all__:
            return getattr(sinks, name)
        if not name.startswith("_") and name in (engine := __getattr__("engine")).__all__:
            return getattr(engine, name)
        raise AttributeError(f"module 'trainbus' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]
