"""Keeps a client library's retries off `random`, which belongs to training.

Clients draw their delays from the global generator, on threads of their own, so saving and
restoring its state would race with the step. Instead, each reference to it in the client's packages
is replaced by a switch. In a call that trainbus makes, the switch draws from a private generator.
Anywhere else it does what it did before. The `random` module itself is left as it is.
"""

import contextlib
import random
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType

_NO_CLIENTS = sys.stdlib_module_names | {"torch", "numpy", "trainbus"}
_GLOBAL = vars(random)["_inst"]
_PRIVATE = random.Random()
_in_our_call = ContextVar("in_our_call", default=False)  # It follows a call onto an event loop.
_packages: set[str] = set()
_modules: set[str] = set()


@contextlib.contextmanager
def private_draws() -> Iterator[None]:
    token = _in_our_call.set(True)
    try:
        yield
    finally:
        _in_our_call.reset(token)


class _ModuleSwitch(ModuleType):
    def __getattr__(self, name: str) -> object:
        found = getattr(random, name)
        return getattr(_PRIVATE, name) if _in_our_call.get() and _is_draw(found) else found


_SWITCH = _ModuleSwitch("random")


def _is_draw(value: object) -> bool:
    return type(value) in (MethodType, BuiltinMethodType) and value.__self__ is _GLOBAL  # type: ignore[attr-defined]


def _switched(value: object) -> object:
    if _is_draw(value):
        name = value.__name__  # type: ignore[attr-defined]
        return lambda *args, **kwargs: getattr(_SWITCH, name)(*args, **kwargs)
    return _SWITCH if value is random else value


def install_switches(client: type) -> None:
    """Cover the loaded modules of a class's packages, and of all the packages that they import."""
    _packages.update({base.__module__.partition(".")[0] for base in client.__mro__} - _NO_CLIENTS)
    while names := [
        n for n in sys.modules.copy().keys() - _modules if n.split(".")[0] in _packages
    ]:
        for name in names:
            _cover(getattr(sys.modules.get(name), "__dict__", {}))
            _modules.add(name)


def _cover(namespace: dict[str, object]) -> None:
    for name, value in list(namespace.items()):
        if (switch := _switched(value)) is not value:
            namespace[name] = switch
        elif issubclass(type(value), ModuleType | FunctionType | type):
            is_module = issubclass(type(value), ModuleType)
            source = vars(value).get("__name__") if is_module else value.__module__
            if (package := str(source).partition(".")[0]) in _NO_CLIENTS:
                continue
            _packages.add(package)
            for member in [] if is_module else [value, *vars(value).values()]:
                if type(member) is FunctionType and member.__defaults__:
                    member.__defaults__ = tuple(map(_switched, member.__defaults__))
