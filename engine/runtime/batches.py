"""Looking inside a batch of any shape: its tensors and its size."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from engine.events import Frozen

MAX_NESTING = 32
_LEAVES = (int, float, str, PackedSequence, np.ndarray, Tensor)


def map_tensors(
    batch: Any,
    change: Callable[[Tensor], Any],
    other: Callable[[Any], Any] = lambda value: value,
    depth: int = 0,
    *,
    rebuild: bool = False,
) -> Any:
    """The batch with `change` applied to each tensor, and `other` to every other leaf.

    Containers keep their types. One in which nothing changed is the same object, unless `rebuild`.
    """
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, PackedSequence):  # Part of it must stay on the host.
        return other(batch)
    if isinstance(batch, Mapping):
        items = dict(batch.items())
    elif isinstance(batch, list | tuple):
        items = dict(enumerate(batch))
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        items = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    else:
        return other(batch)
    _check_depth(depth)
    new = {k: map_tensors(v, change, other, depth + 1, rebuild=rebuild) for k, v in items.items()}
    if not rebuild and all(new[key] is value for key, value in items.items()):
        return batch
    if isinstance(batch, list | tuple):
        kind: Any = type(batch)
        return kind._make(new.values()) if hasattr(kind, "_make") else kind(new.values())
    if isinstance(batch, Frozen):
        return Frozen(new)
    if isinstance(batch, Mapping) and not isinstance(batch, MutableMapping):
        return new
    clone = copy.copy(batch)  # Hugging Face's BatchEncoding keeps its other attributes this way.
    for key, value in new.items():
        if isinstance(clone, MutableMapping):
            clone[key] = value
        else:
            object.__setattr__(clone, key, value)
    return clone


def size_of(batch: Any, sampled: int | None = None) -> int:
    """How many samples a batch holds, or 1 where that cannot be told.

    `sampled` is how many the loader put into it. That decides, unless all of the batch agrees on
    another number: a `collate_fn` may drop samples, or make several rows of each.
    """
    kind, rows = type(batch), None
    fields = batch if kind is tuple or kind is list else _fields(batch)
    if fields is None:
        if sampled is None:
            return 1 if (rows := _own_size(batch)) is None else rows
        fields = (batch,)
    for field in fields:  # The usual batch: tensors, with a row for each sample.
        if type(field) is not Tensor or not (shape := field.shape):
            break
        length: int = shape[0]
        if length == sampled:
            return length
        if rows is not None and rows != length:
            break
        rows = length
    else:
        if rows is not None and sampled is None:
            return rows
    first = _first_size(batch)
    if sampled is not None:
        overruled = first != sampled and not _fits(batch, sampled, 2) and _fits(batch, first, 1)
        return first if overruled else sampled
    if _fits(batch, first, 1):
        return first
    leaves = list(_leaves(batch))
    for size in _list_lengths(batch):
        if _fits(batch, size, 1):
            return size
    votes = Counter([first] + [each.shape[0] for each in leaves])
    votes[first] -= any(each.shape[0] == first for each in leaves)
    if len(votes) > 1:
        del votes[0]  # One empty field, such as an image's boxes, does not make an empty batch.
    return _time_major_size(leaves) or votes.most_common(1)[0][0]


def _fields(value: Any) -> Sequence[Any] | None:
    """What a container holds. None for anything else."""
    if type(value) is dict:
        return list(value.values())
    if isinstance(value, _LEAVES):
        return None
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None


def _own_size(leaf: Any) -> int | None:
    if isinstance(leaf, Tensor | np.ndarray):
        return len(leaf) if leaf.ndim else None
    if isinstance(leaf, PackedSequence):
        return int(leaf.batch_sizes[0])
    size = getattr(leaf, "num_graphs", None) or getattr(leaf, "batch_size", None)
    return size if isinstance(size, int) else None


def _first_size(batch: Any, depth: int = 0) -> int:
    """The length of the shallowest tensor, or else of the shallowest list of samples."""
    if (fields := _fields(batch)) is None:
        return 1 if (size := _own_size(batch)) is None else size
    for field in fields:
        if isinstance(field, Tensor | np.ndarray) and field.ndim:
            return field.shape[0]
    _check_depth(depth)
    for candidate in (batch, *fields):
        if _lists_samples(candidate):
            return len(candidate)
    return next((size for field in fields if (size := _first_size(field, depth + 1)) > 1), 1)


def _lists_samples(value: Any) -> bool:
    """Whether this is surely a list with one item for each sample, and not a list of fields."""
    if not isinstance(value, list | tuple) or not value:
        return False
    if isinstance(value[0], Mapping):
        return all(isinstance(item, Mapping) and item.keys() == value[0].keys() for item in value)
    return all(isinstance(item, str | bytes | int | float) for item in value)


def _may_list_samples(value: Any) -> bool:
    """Whether this is a list of like items."""
    if not isinstance(value, list | tuple) or not value:
        return False
    looks = {(type(each), getattr(each, "ndim", 0), getattr(each, "dtype", 0)) for each in value}
    return len(looks) == 1 or _lists_samples(value)


def _fits(value: Any, size: int, axes: int, depth: int = 0) -> bool:
    """Whether each part of a batch lists `size` samples, or has them on one of its first axes."""
    if isinstance(value, Tensor | np.ndarray):
        return not value.ndim or size in value.shape[:axes]
    if (fields := _fields(value)) is None:
        return _own_size(value) in (None, size)
    if _may_list_samples(value):
        if len(value) == size:
            return True
        if _fields(value[0]) is None and _own_size(value[0]) is None:
            return False
    _check_depth(depth)
    return all(_fits(field, size, axes, depth + 1) for field in fields)


def _list_lengths(batch: Any) -> Iterator[int]:
    """Those of the lists that may hold one item for each sample. An outer tuple holds fields."""
    lists = [each for each in _fields(batch) or () if _may_list_samples(each)]
    if type(batch) is list and _may_list_samples(batch):
        # Two lists are more likely the images and their masks than two samples.
        lists.insert(len(lists) if type(batch[0]) is list else 0, batch)
    yield from map(len, lists)
    for field in _fields(batch) or ():
        if not _may_list_samples(field):
            yield from _list_lengths(field)


def _leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Tensor | np.ndarray) and batch.ndim:
        yield batch
    for field in _fields(batch) or ():
        yield from _leaves(field)


def _time_major_size(leaves: Sequence[Any]) -> int | None:
    """B, if each tensor is a sequence of shape (T, B, features), tokens (T, B) or labels (B,)."""
    sizes = set()
    for each in leaves:
        is_float = each.is_floating_point() if isinstance(each, Tensor) else each.dtype.kind == "f"
        if each.ndim > 3 or (is_float and each.ndim < 3):
            return None
        sizes.add(each.shape[min(each.ndim - 1, 1)])
    return sizes.pop() if len(sizes) == 1 else None


def _check_depth(depth: int) -> None:
    if depth >= MAX_NESTING:
        raise ValueError(
            f"A batch is nested more than {MAX_NESTING} levels deep, or contains itself. "
            "Flatten it in the loader's collate_fn."
        )
