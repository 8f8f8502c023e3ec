"""Looking inside a batch of any shape: its tensors, its size and its fingerprint."""

import copy
import dataclasses
import zlib
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from engine.events import Frozen

MAX_NESTING = 32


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


def size_of(batch: Any, depth: int = 0) -> int:
    """How many samples a batch holds, or 1 where that cannot be told.

    It is the length of the shallowest tensor, or else of the shallowest list of samples.
    """
    if type(batch) is tuple or type(batch) is list:
        if batch and type(first := batch[0]) is Tensor and first.ndim:  # The usual batch.
            return first.size(0)
        fields = batch
    elif isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    elif isinstance(batch, list | tuple):
        fields = batch
    elif isinstance(batch, Tensor | np.ndarray):
        return batch.shape[0] if batch.ndim else 1
    elif isinstance(batch, Mapping):
        fields = list(batch.values())
    elif dataclasses.is_dataclass(batch):
        fields = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    else:
        size = getattr(batch, "num_graphs", None) or getattr(batch, "batch_size", None)
        return size if isinstance(size, int) else 1
    for field in fields:
        if isinstance(field, Tensor | np.ndarray) and field.ndim:
            return field.shape[0]
    _check_depth(depth)
    for candidate in (batch, *fields):
        if _lists_samples(candidate):
            return len(candidate)
    return next((size for field in fields if (size := size_of(field, depth + 1)) > 1), 1)


def _lists_samples(value: Any) -> bool:
    """Whether this is a list with one like item for each sample, and not a list of fields."""
    if not isinstance(value, list | tuple) or not value:
        return False
    if isinstance(value[0], Mapping):
        return all(isinstance(item, Mapping) and item.keys() == value[0].keys() for item in value)
    return all(isinstance(item, str | bytes | int | float) for item in value)


def fingerprint(batch: Any) -> int:
    """A checksum of the start of each host tensor, to tell whether a replay met the same batch."""
    crc = 0

    def add(tensor: Tensor) -> Tensor:
        nonlocal crc
        if tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested:
            crc = zlib.crc32(repr(tensor.flatten()[:32].tolist()).encode(), crc)
        return tensor

    map_tensors(batch, add)
    plain = batch if isinstance(batch, list | tuple) else [batch]
    return zlib.crc32(repr([x for x in plain if isinstance(x, int | float | str)]).encode(), crc)


def _check_depth(depth: int) -> None:
    if depth >= MAX_NESTING:
        raise ValueError(
            f"A batch is nested more than {MAX_NESTING} levels deep, or contains itself. "
            "Flatten it in the loader's collate_fn."
        )
