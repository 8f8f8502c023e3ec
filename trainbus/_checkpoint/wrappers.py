"""Stores wrapper tensors, such as torchao's quantised ones, as plain tensors and plain values.

A class is stored by name. Reading imports nothing and calls no constructor but the wrapper's own,
so a wrapper whose package has not been imported stays in its stored form.
"""

import dataclasses
import enum
import sys
from typing import Any

from torch import Tensor

from trainbus._common import torch_private
from trainbus._common.tensors import inner_tensors, is_wrapper
from trainbus._common.trees import map_leaves

CLASS = "__wrapper_class__"
"""The key that marks a stored wrapper, or an enum, dataclass or named tuple among its settings."""


def is_stored(value: object) -> bool:
    return isinstance(value, dict) and CLASS in value


def encode(value: Any) -> Any:
    """The stored form of a wrapper, around its own inner tensors, or of one of its settings."""
    kind = type(value)
    if kind is dict:
        return {key: encode(each) for key, each in value.items()}
    if kind in (list, tuple):
        return kind(map(encode, value))
    if is_wrapper(value):
        inner, settings = torch_private.wrapper_parts(value)
        parts = {"inner": inner, "settings": settings, "shape": value.shape}
        parts["stride"] = value.stride()
    elif isinstance(value, enum.Enum):
        parts = {"member": value.name}
    elif isinstance(value, tuple) and hasattr(kind, "_fields"):
        parts = {"items": list(value)}
    elif dataclasses.is_dataclass(kind):
        parts = {"fields": {x.name: getattr(value, x.name) for x in dataclasses.fields(kind)}}
    else:
        return value
    return {CLASS: f"{kind.__module__}:{kind.__qualname__}", **encode(parts)}


def decode(state: Any) -> Any:
    """Turn the stored wrappers in a state back into tensors. Parts without any are not copied."""
    return map_leaves(state, lambda each: _rebuilt(each) if is_stored(each) else each, is_stored)


def _rebuilt(stored: dict[str, Any]) -> Any:
    parts = {key: decode(each) for key, each in stored.items()}
    kind: Any = _class_named(stored[CLASS], "inner" in stored)
    if kind is None:
        return stored
    if "inner" in parts and issubclass(kind, Tensor):
        layout = parts["shape"], parts["stride"]
        return torch_private.wrapper_from(kind, parts["inner"], parts["settings"], *layout)
    if issubclass(kind, enum.Enum):
        return kind[parts["member"]]
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts["items"])
    if not dataclasses.is_dataclass(kind):
        return stored
    setting = object.__new__(kind)  # type: ignore[arg-type]
    for name, value in parts["fields"].items():
        object.__setattr__(setting, name, value)
    return setting


def _class_named(name: str, is_tensor: bool) -> type | None:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type):
        return found
    kinds: list[type] = [Tensor] if is_tensor else []
    for kind in kinds:  # The class was made in a function, or has moved to another module.
        kinds += kind.__subclasses__()
    return next((kind for kind in reversed(kinds) if kind.__qualname__ == path), None)


def form_of(value: Any) -> object:
    """A value's shape or type, which must match for a load. It can be shown in a message."""
    if is_stored(value):
        return f"a {value[CLASS]}, which has not been imported,"
    if is_wrapper(value):
        inner = {name: form_of(each) for name, each in inner_tensors(value).items()}
        return f"a {type(value).__name__} of {inner}"
    return tuple(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
