"""Lightning comes as two packages, whose classes do not mix."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from types import ModuleType

PACKAGES = "lightning.pytorch", "pytorch_lightning"


def package_of(value: object) -> str | None:
    """The package from whose classes the value's class inherits, if any."""
    modules = [each.__module__ for each in type(getattr(value, "_orig_mod", value)).__mro__]
    return next((name for name in PACKAGES for x in modules if x.startswith(f"{name}.")), None)


def package_for(arguments: Iterable[object]) -> str:
    """That of a Trainer's callbacks, loggers and the like, or else one that is at hand."""
    given = [x for each in arguments for x in (each if isinstance(each, list | tuple) else [each])]
    imported = [name for name in PACKAGES if name in sys.modules]
    installed = [name for name in PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    if found := next(filter(None, [*map(package_of, given), *imported, *installed]), None):
        return found
    raise ImportError(
        "This needs lightning, from trainbus's `lightning` extra. Run `pip install lightning`, or "
        'in a clone of trainbus: pip install ".[lightning]"'
    )


def part_of(user: object, path: str = "") -> ModuleType:
    """A module of the package that `user`, such as a trainer, belongs to."""
    return importlib.import_module(f"{package_of(user)}.{path}".rstrip("."))
