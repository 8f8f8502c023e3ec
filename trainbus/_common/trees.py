"""Nested values, such as batches and saved state: walking them, changing them and comparing them.

Mappings, lists, tuples and dataclasses are containers. All else is a leaf.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from itertools import islice
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trainbus._common.tensors import bytes_of, is_shard, local_part, share_of

V = TypeVar("V")
Path = tuple[Any, ...]
"""The keys and indices that lead to a value."""
IsLeaf = Callable[[object], bool]
"""Says of a container that it is not to be looked into."""

MAX_NESTING = 32
_COMMON_LEAVES = {Tensor, int, float, str, bool, type(None)}


class ReadOnlyDict(dict[str, V]):
    """A dict that cannot be changed. Unlike a `MappingProxyType`, it can be pickled."""

    __slots__ = ()

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError("An event's mappings are read-only. Change a copy: dict(event.metrics).")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type[Self], tuple[dict[str, V]]]:
        return type(self), (dict(self),)


def children(value: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by key, index or field. None for a leaf."""
    if type(value) is dict:
        return value
    if type(value) in _COMMON_LEAVES or isinstance(value, PackedSequence):
        return None  # Part of a PackedSequence must stay on the host.
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None


def _rebuilt(container: Any, items: dict[Any, Any]) -> Any:
    """A container of the same type, with other children."""
    if isinstance(container, list | tuple):
        kind: Any = type(container)
        return kind._make(items.values()) if hasattr(kind, "_make") else kind(items.values())
    if isinstance(container, ReadOnlyDict):
        return ReadOnlyDict(items)
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return items
    clone = copy.copy(container)  # A state dict and a BatchEncoding have attributes to keep.
    for key, value in items.items():
        if isinstance(clone, MutableMapping):
            clone[key] = value
        else:
            object.__setattr__(clone, key, value)
    return clone


def check_depth(depth: int) -> None:
    if depth >= MAX_NESTING:
        raise ValueError(
            f"A batch or a state is nested more than {MAX_NESTING} levels deep, or contains "
            "itself. Flatten it. For a batch, do that in the loader's collate_fn."
        )


def leaves(value: Any, is_leaf: IsLeaf | None = None, at: Path = ()) -> Iterator[tuple[Path, Any]]:
    if (inside := children(value)) is None or (is_leaf and is_leaf(value)):
        yield at, value
        return
    check_depth(len(at))
    for key, child in inside.items():
        yield from leaves(child, is_leaf, (*at, key))


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def tensors_by_path(value: object, *start: str) -> dict[str, Tensor]:
    found = leaves(value, at=start)
    return {dotted(path): leaf for path, leaf in found if isinstance(leaf, Tensor)}


def tensors_in(value: object) -> list[Tensor]:
    """The values of `tensors_by_path`, found several times as fast."""
    found: list[Tensor] = []
    _add_tensors([value], found, depth=0)
    return found


def _add_tensors(values: Iterable[object], found: list[Tensor], depth: int) -> None:
    for each in values:
        if isinstance(each, Tensor):
            found.append(each)
        elif type(each) not in _COMMON_LEAVES and (inside := children(each)) is not None:
            check_depth(depth)
            _add_tensors(inside.values(), found, depth + 1)


def map_leaves(
    value: Any,
    change: Callable[[Any], Any],
    is_leaf: IsLeaf | None = None,
    rebuild: bool = False,
    depth: int = 0,
) -> Any:
    """The value with `change` applied to each leaf.

    Containers keep their types. Without `rebuild`, an unchanged container is not copied.
    """
    if (inside := children(value)) is None or (is_leaf and is_leaf(value)):
        return change(value)
    check_depth(depth)
    old = dict(inside.items())
    new = {key: map_leaves(each, change, is_leaf, rebuild, depth + 1) for key, each in old.items()}
    if not rebuild and all(new[key] is each for key, each in old.items()):
        return value
    return _rebuilt(value, new)


def map_tensors(
    value: Any, change: Callable[[Tensor], Any], other: Callable[[Any], Any] = lambda leaf: leaf
) -> Any:
    """`map_leaves`, with `change` for each tensor and `other` for the rest."""
    return map_leaves(value, lambda leaf: change(leaf) if isinstance(leaf, Tensor) else other(leaf))


def size_in_bytes(value: object, depth: int = 8) -> int:
    """Roughly the memory that a nested value holds. A long list is judged by a few items."""
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, list | tuple):
        count, some = len(value), list(value[:: len(value) // 16 + 1])
    else:
        inner = children(value) or {}
        count, some = len(inner), list(islice(inner.values(), 256))
    inside = sum(size_in_bytes(each, depth - 1) for each in some) if depth else 0
    return sys.getsizeof(value) + inside * count // max(len(some), 1)


MISSING = object()


class Difference(NamedTuple):
    """A place where two nested values differ. A side that lacks the key has `MISSING`."""

    path: Path
    one: Any
    other: Any


def differences(one: Any, other: Any, at: Path = ()) -> Iterator[Difference]:
    """Yield where two values differ. Tensors must agree in every bit. A list equals a tuple."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        for key in {**one, **other}:
            yield from differences(one.get(key, MISSING), other.get(key, MISSING), (*at, key))
    elif isinstance(one, list | tuple) and isinstance(other, list | tuple):
        if len(one) != len(other):
            yield Difference(at, one, other)
        for index, pair in enumerate(zip(one, other, strict=False)):
            yield from differences(*pair, (*at, index))
    elif not _same_leaf(one, other):
        yield Difference(at, one, other)


def _same_leaf(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        if is_shard(one):  # Each rank answers for its own share.
            other = other if is_shard(other) else share_of(other, one)
        return one.is_meta or torch.equal(bytes_of(local_part(one)), bytes_of(local_part(other)))
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
    # A float's repr is exact, tells -0.0 from 0.0, and is the same for two NaNs.
    exact = repr if isinstance(one, float) else lambda value: value
    return type(one) is type(other) and bool(exact(one) == exact(other))


def first_difference(one: object, other: object) -> str | None:
    """Where the states of two runs differ, in words, or None."""
    for path, ours, theirs in differences(one, other):
        where = dotted((f"({path[0]})", *path[1:])) if path else "the value"
        if ours is MISSING or theirs is MISSING:
            return f"only one run has {where}"
        if isinstance(ours, Tensor | np.ndarray) and isinstance(theirs, Tensor | np.ndarray):
            where = f"the {'tensor' if isinstance(ours, Tensor) else 'array'} {where}"
            if ours.dtype == theirs.dtype:
                return f"{where} is not the same"
            ours, theirs = ours.dtype, theirs.dtype
        return f"{where} is {ours!r:.40} in one run and {theirs!r:.40} in the other"
    return None
