"""The number of samples in a batch of any shape."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trainbus._common.trees import check_depth, children, leaves


def size_of(batch: Any, sampled: int | None = None) -> int:
    """How many samples a batch holds, or 1 where that cannot be told.

    `sampled` is how many samples the loader put into the batch. That count wins, unless the whole
    batch agrees on another: a `collate_fn` may drop samples, or make several rows of each.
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
    arrays = [x for _, x in leaves(batch) if isinstance(x, Tensor | np.ndarray) and x.ndim]
    for size in _list_lengths(batch):
        if _fits(batch, size, 1):
            return size
    votes = Counter([first] + [each.shape[0] for each in arrays])
    votes[first] -= any(each.shape[0] == first for each in arrays)
    if len(votes) > 1:
        del votes[0]  # One empty field, such as an image's boxes, does not make an empty batch.
    return _time_major_size(arrays) or votes.most_common(1)[0][0]


def _fields(value: Any) -> Sequence[Any] | None:
    """What a container holds. None for anything else."""
    return None if (inside := children(value)) is None else list(inside.values())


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
    check_depth(depth)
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
    check_depth(depth)
    return all(_fits(field, size, axes, depth + 1) for field in fields)


def _list_lengths(batch: Any) -> Iterator[int]:
    """The lengths of the lists that may hold an item per sample. An outer tuple holds fields."""
    lists = [each for each in _fields(batch) or () if _may_list_samples(each)]
    if type(batch) is list and _may_list_samples(batch):
        # Two lists are more likely the images and their masks than two samples.
        lists.insert(len(lists) if type(batch[0]) is list else 0, batch)
    yield from map(len, lists)
    for field in _fields(batch) or ():
        if not _may_list_samples(field):
            yield from _list_lengths(field)


def _time_major_size(arrays: Sequence[Any]) -> int | None:
    """B, if each tensor is a sequence of shape (T, B, features), tokens (T, B) or labels (B,)."""
    sizes = set()
    for each in arrays:
        is_float = each.is_floating_point() if isinstance(each, Tensor) else each.dtype.kind == "f"
        if each.ndim > 3 or (is_float and each.ndim < 3):
            return None
        sizes.add(each.shape[min(each.ndim - 1, 1)])
    return sizes.pop() if len(sizes) == 1 else None
