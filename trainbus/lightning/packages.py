"""Lightning comes as two packages, whose classes do not mix."""

import importlib
import importlib.util
import sys
from types import ModuleType

from trainbus._plugins.patching import patched

PACKAGES = "lightning.pytorch", "pytorch_lightning"
OLDEST = 2, 2


def package_of(value: object) -> str | None:
    """The package from whose classes the value's class inherits, if any."""
    modules = [each.__module__ for each in type(getattr(value, "_orig_mod", value)).__mro__]
    return next((name for name in PACKAGES for x in modules if x.startswith(f"{name}.")), None)


def installed() -> list[str]:
    """The installed packages. Those that the script has imported come first."""
    found = [name for name in PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    if not found:
        raise ImportError(
            "This needs lightning, from trainbus's `lightning` extra. Run `pip install lightning`, "
            'or in a clone of trainbus: pip install ".[lightning]"'
        )
    return sorted(found, key=lambda name: name not in sys.modules)


def callback_classes() -> tuple[type, ...]:
    """The `Callback` class of each installed package."""
    names = installed()
    importlib.import_module(names[0])
    # Importing a package sends the messages of both to its logger, past the level a script has set.
    messages = importlib.import_module("lightning_utilities.core.rank_zero")
    with patched(messages, log=messages.log):
        return tuple(importlib.import_module(name).Callback for name in names)


def require_supported(package: str) -> None:
    version = importlib.import_module(package).__version__
    if tuple(map(int, version.split(".")[:2])) < OLDEST:
        raise ImportError(f"trainbus needs Lightning 2.2 or newer, and {version} is installed.")


def part_of(user: object, path: str = "") -> ModuleType:
    """A module of the package that `user`, such as a trainer, belongs to."""
    return importlib.import_module(f"{package_of(user)}.{path}".rstrip("."))
