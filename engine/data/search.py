"""Finds all that a loader refers to: datasets, samplers, transforms, and the values in them.

It follows attributes, containers, partials and closures, and the globals of the user's own code. Of
an installed package it takes only the generators and stateful objects that are globals.
It runs no property or `__getattr__`, and does not go through the samples of a large dataset.
"""

import contextlib
import dis
import functools
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from trainbus._common import torch_private
from trainbus.engine.runtime import rng

FEW = 32
"""In a container longer than this, only datasets, transforms and the like are followed."""
SOME = 256
"""A longer container is assumed to hold samples, unless it starts with one of `_SOURCES`."""
MAX_FOUND = 50_000

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = {bool, int, float, str, bytes}
_LEAVES = (torch.Tensor, np.ndarray, np.generic, rng.Generator, type, types.ModuleType)
_IGNORED = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_SOURCES = (Dataset, DataLoader, Sampler, rng.Generator)
_OURS = ("trainbus",)
_NAMESPACES = ("argparse", "collections", "types")
_GLOBAL_STREAMS = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator)


class Found(NamedTuple):
    value: Any
    path: str
    """Like `data.dataset.transforms[0]`. It is the same in any process that builds the job."""
    step: str = ""
    """The last part of the path."""
    parent: "Found | None" = None


def search(
    data: object,
    state: Collection[object] = (),
    limit: int = MAX_FOUND,
    apart: Iterable[object] = (),
) -> list[Found]:
    """List what `data` refers to, nearest first. Skip optimizers, `apart` and networks' insides."""
    networks = {id(each) for each in state if isinstance(each, torch.nn.Module)}
    seen = set(map(id, (data, *apart, *_GLOBAL_STREAMS)))
    found = [Found(data, "data")]
    for parent in found:
        if type(parent.value) in _PLAIN or id(parent.value) in networks:
            continue
        for step, value in references(parent.value):
            if len(found) >= limit:
                return found
            if type(value) not in _PLAIN:
                if value is None or id(value) in seen or _is_ignored(type(value)):
                    continue
                seen.add(id(value))
            path = parent.path + step if step.startswith("[") else f"{parent.path}.{step}"
            found.append(Found(value, path, step, parent))
    return found


def installed_globals(found: Sequence[Found]) -> list[Found]:
    """Find generators and stateful objects in the globals and classes of the packages in use.

    Following all of a library's code would take too long.
    """
    code = {x.value if type(x.value) is types.FunctionType else type(x.value) for x in found}
    packages = {
        name.partition(".")[0] for each in code if is_installed(name := str(each.__module__))
    }
    modules = sorted(sys.modules.copy().items()) if packages else []
    holders = [Found(each, name) for name, each in modules if name.partition(".")[0] in packages]
    classes = {base for each in code if isinstance(each, type) for base in each.__mro__}
    named = {
        f"{x.__module__}.{x.__qualname__}": x for x in classes if is_installed(str(x.__module__))
    }
    holders += [Found(named[name], name) for name in sorted(named)]
    seen, more = {*(id(each.value) for each in found), *map(id, _GLOBAL_STREAMS)}, []
    for holder in holders:
        for name, value in list(getattr(holder.value, "__dict__", {}).items()):
            if id(value) not in seen and _may_have_state(type(value)):
                seen.add(id(value))
                more.append(Found(value, f"{holder.path}.{name}", name, holder))
    return more


def _may_have_state(kind: type) -> bool:
    stateful = hasattr(kind, "load_state_dict") and not _is_ignored(kind)
    return stateful or issubclass(kind, rng.Generator)


def are_in_place(found: Iterable[Found]) -> bool:
    """Whether each path still leads to the object that was found there."""
    held: dict[int, Mapping[str, object]] = {}
    for each in found:
        while (parent := each.parent) is not None:
            if id(parent) not in held:
                is_namespace = isinstance(parent.value, type | types.ModuleType)
                held[id(parent)] = (
                    vars(parent.value) if is_namespace else dict(references(parent.value))
                )
            if held[id(parent)].get(each.step) is not each.value:
                return False
            each = parent
    return True


def references(value: Any) -> Iterator[tuple[str, Any]]:
    """What a value refers to. Entries of containers are named like `[0]`."""
    kind = type(value)
    if kind in _PLAIN or issubclass(kind, _LEAVES):
        return
    if kind is types.FunctionType:
        yield from _variables(value)
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield "__self__", value.__self__
        yield "__func__", getattr(value, "__func__", None)
    elif issubclass(kind, functools.partial):
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    else:
        yield from entries(value)
        yield from attributes(value).items()


def entries(container: Any) -> Iterator[tuple[str, Any]]:
    kind = type(container)
    if issubclass(kind, dict):
        pairs: Any = dict.items(container)
    elif base := next((each for each in (list, tuple, deque) if issubclass(kind, each)), None):
        pairs = enumerate(base.__iter__(container))
    else:
        return
    pairs = iter(pairs)
    head = list(islice(pairs, SOME + 1))
    if len(head) > SOME:
        if not issubclass(type(head[0][1]), _SOURCES):
            return
        head += islice(pairs, MAX_FOUND // 10)
    for place, (key, item) in enumerate(head):
        if len(head) <= FEW or _can_act(item):
            yield f"[{key if type(key) in (str, int) else place!r}]", item


def attributes(value: object) -> dict[str, Any]:
    """An object's attributes, including those of its classes if the user wrote them."""
    kind: type = type(value)
    classes = _classes_to_read(kind)
    if classes is None:
        return {}
    found: dict[str, Any] = {}
    for each in classes:
        for name, member in vars(each).copy().items():  # Another thread may add to a class.
            if isinstance(member, types.MemberDescriptorType):  # A slot.
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
            elif isinstance(member, staticmethod | classmethod):
                found[name] = member.__func__
            elif isinstance(member, property):
                found[name] = member.fget
            elif name in ("__call__", "__getitem__", "__getitems__", "__iter__", "__next__") or (
                not name.startswith(("__", "_abc_"))
            ):
                found[name] = member
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    return found


def has(value: object, *methods: str) -> bool:
    """Whether its class has all of these methods."""
    return all(hasattr(type(value), name) for name in methods)


def _instructions(code: types.CodeType) -> tuple[dis.Instruction, ...]:
    """The instructions of a function, and of its lambdas and comprehensions."""
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return (*dis.get_instructions(code), *(step for each in inner for step in _instructions(each)))


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not set yet.
            yield name, cell.cell_contents
    arguments = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    yield from vars(function).items()
    if is_users(function.__globals__.get("__name__", "")):
        scope = function.__globals__
        yield from ((name, scope[name]) for name in _global_names(code) if name in scope)


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    return sorted({each.argval for each in _instructions(code) if each.opname == "LOAD_GLOBAL"})


def _can_act(item: object) -> bool:
    """Whether this is a dataset, a transform or the like, and not a sample."""
    kind: type = type(item)
    if issubclass(kind, _SOURCES) or callable(item):
        return True
    is_container = issubclass(kind, dict | list | tuple)
    return not is_container and _is_users_type(kind) and has(item, "__len__")


@functools.lru_cache(maxsize=1024)
def _classes_to_read(kind: type) -> list[type] | None:
    """The user's own classes among a type's bases. None for a logger, a lock or the engine."""
    module = str(kind.__module__)
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names and package not in _NAMESPACES:
        return None
    if package in _OURS and not (
        module.startswith("trainbus.engine.data") or hasattr(kind, "__iter__")
    ):
        return None
    return [each for each in reversed(kind.__mro__) if _is_users_type(each)]


def _is_users_type(kind: type) -> bool:
    return is_users(str(kind.__module__))


@functools.cache
def is_users(module: str) -> bool:
    """Whether the module of that name is the user's own code, and not an installed package's."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or package in _OURS:
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module == "__main__" or not file.startswith(_LIBRARIES)


def _is_ignored(kind: type) -> bool:
    return issubclass(kind, _IGNORED) or torch_private.is_loader_iterator(kind)


def is_installed(module: str) -> bool:
    """Whether a module is from an installed package other than torch, NumPy and trainbus."""
    package = module.partition(".")[0]
    everyones = package in sys.stdlib_module_names or package in ("torch", "numpy", *_OURS)
    return not (everyones or is_users(module))
