"""A plug-in for Lightning's own loop: `TrainbusCallback`, and a `Trainer` that has it."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainbus.lightning.callback import TrainbusCallback
    from trainbus.lightning.trainer import Trainer

__all__ = ["TrainbusCallback", "Trainer"]


def __getattr__(name: str) -> object:
    """Import a class on first use, since both classes need Lightning."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "trainer" if name == "Trainer" else "callback"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
