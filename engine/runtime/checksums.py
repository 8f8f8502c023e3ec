"""Checksums of batches and other nested values. They are cheap at any size, and need no sync."""

import ctypes
import math
import zlib
from collections import deque
from itertools import islice
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainbus._common.tensors import bytes_of
from trainbus._common.trees import children

WHOLE = 2**16
"""An array of up to this many elements is read whole."""
SAMPLE = 256
"""How many elements are read of a larger array, or of a list."""
_USUAL = {torch.float32, torch.int64}


def checksum(value: object, budget: int = WHOLE, objects: bool = False) -> int:
    """A checksum of nested host tensors, arrays, numbers and text. Anything else counts as 0.

    With `objects`, it also covers the attributes of other objects, such as a graph's.
    """
    if type(value) is Tensor and _is_usual(value, budget):  # Every step's batch comes this way.
        return zlib.crc32(ctypes.string_at(value.data_ptr(), value.nbytes))
    if type(value) in (tuple, list):
        return _of_items(value, budget, objects)
    if isinstance(value, str | bytes):
        return zlib.crc32(repr(value[:budget]).encode())
    if isinstance(value, int | float | np.generic):
        return zlib.crc32(repr(value).encode())
    if isinstance(value, Tensor):
        if not _is_readable(value):
            return 0
        part = _thinned(value.detach(), budget).resolve_conj().resolve_neg()
        if objects and part.dtype is torch.float64:  # The same data in another precision.
            part = part.float()
        flat = part.clone(memory_format=torch.contiguous_format).view(-1)
        return zlib.crc32(flat.view(torch.uint8).numpy().tobytes()) if len(flat) else 0
    if isinstance(value, np.ndarray):
        part = _thinned(np.asarray(value), budget)
        if part.dtype.hasobject:
            return checksum(part.tolist(), budget // 2)
        return zlib.crc32(part.tobytes())
    if not isinstance(value, list | tuple) and (inside := children(value)) is not None:
        value = list(islice(inside.values(), SAMPLE))
    elif objects and not isinstance(value, list | tuple | deque | type | FunctionType):
        # A cache, such as that of a pandas index, fills as the object is used.
        value = [v for name, v in getattr(value, "__dict__", {}).items() if "cache" not in name]
    return _of_items(value, budget, objects) if isinstance(value, list | tuple | deque) else 0


def _of_items(value: Any, budget: int, objects: bool) -> int:
    if not budget:
        return 0
    most = min(budget, SAMPLE)
    items = value if len(value) <= most else spread(value, most)
    each = budget // max(len(items), 2)
    return zlib.crc32(repr((len(value), [checksum(x, each, objects) for x in items])).encode())


def _is_usual(tensor: Tensor, budget: int) -> bool:
    """Whether its bytes can be read just as they lie in memory."""
    if tensor.dtype not in _USUAL or not _is_readable(tensor):
        return False
    return 0 < tensor.numel() <= budget and tensor.is_contiguous() and not tensor.is_neg()


def fingerprint(batch: object) -> int:
    """A checksum that tells a batch of any kind from another batch."""
    return checksum(batch, WHOLE // 4, objects=True)


def spread(items: list[Any] | tuple[Any, ...] | deque[Any], count: int) -> list[Any]:
    """At most `count` items, evenly spaced."""
    return [items[at] for at in range(0, len(items), -(-len(items) // count) or 1)]


def _is_readable(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return plain and tensor.is_cpu and not (tensor.is_nested or tensor.is_quantized)


def _thinned(array: Any, budget: int) -> Any:
    """A view of a tensor or an array: all of it, or a few evenly spaced parts."""
    limit = budget if math.prod(array.shape) <= budget else min(budget, SAMPLE)
    while array.ndim and (size := math.prod(array.shape)) > max(limit, 1):
        rows_fit = size // len(array) <= max(limit, 1)
        array = array[:: -(-size // max(limit, 1))] if rows_fit else array[0]
    return array


def digest(state: object) -> int:
    """A checksum of every name and bit in a savable state, wherever its tensors are."""
    if isinstance(state, Tensor):
        return zlib.crc32(bytes_of(state).numpy().data)
    if isinstance(state, dict):
        state = [(key, digest(each)) for key, each in state.items()]
    elif isinstance(state, list | tuple):
        state = [digest(each) for each in state]
    return zlib.crc32(repr(state).encode())
