"""Importing other packages, and the version of this one."""

import contextlib
import importlib
import random
from collections.abc import Iterator
from importlib import metadata
from types import ModuleType


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Undo any draw from `random`, whose stream belongs to training. Importing rich makes one."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


def installed_version() -> str | None:
    """The version of trainbus, or None in a clone that is not installed."""
    return next((found.version for found in metadata.distributions(name="trainbus")), None)


def optional(module: str, extra: str) -> ModuleType:
    """Import a module that only one of trainbus's extras installs, or say how to get it."""
    try:
        with keeping_random_state():
            return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"This needs {package}, from trainbus's `{extra}` extra. Run `pip install {package}`, "
            f'or in a clone of trainbus: pip install ".[{extra}]"'
        ) from error
