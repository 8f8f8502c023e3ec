"""Walking nested state: its tensors by name, and the first difference between two states."""

import dataclasses
import sys
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor


def _children(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def tensors_by_path(value: object, path: str = "") -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {path: value}
    found: dict[str, Tensor] = {}
    for key, child in _children(value):
        found.update(tensors_by_path(child, f"{path}.{key}" if path else str(key)))
    return found


def first_difference(one: object, other: object, path: str = "") -> str | None:
    """Where two states differ, or None. Tensors and arrays must agree in dtype and in every bit."""
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if one.dtype != other.dtype:
            return f"the tensor {path} is {one.dtype} in one run and {other.dtype} in the other"
        same = one.shape == other.shape and torch.equal(bytes_of(one), bytes_of(other))
        return None if same else f"the tensor {path} is not the same"
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        same = (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
        return None if same else f"the array {path} is not the same"
    if not any(isinstance(one, k) and isinstance(other, k) for k in (Mapping, list | tuple)):
        # A float's repr is exact, tells -0.0 from 0.0, and is the same for two NaNs.
        exact = repr if isinstance(one, float) else lambda value: value
        if type(one) is type(other) and exact(one) == exact(other):
            return None
        return f"{path} is {one!r:.40} in one run and {other!r:.40} in the other"
    ours, theirs = dict(_children(one)), dict(_children(other))
    if lone := ours.keys() ^ theirs.keys():
        return f"only one run has {path}.{min(map(str, lone))}"
    found = (
        first_difference(ours[k], theirs[k], f"{path}.{k}" if path else f"({k})") for k in ours
    )
    return next(filter(None, found), None)


def bytes_of(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    return tensor.to_dense().resolve_conj().resolve_neg().flatten().contiguous().view(torch.uint8)


def size_in_bytes(value: object, depth: int = 8) -> int:
    """Roughly the memory that a nested value holds. A long list is judged by a few items."""
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, np.ndarray):
        return value.nbytes
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    items = list(value.values()) if isinstance(value, dict) else value
    if not (depth and isinstance(items, list | tuple) and items):
        return sys.getsizeof(value)
    some = items if isinstance(value, dict) else items[:: len(items) // 16 + 1]
    inside = sum(size_in_bytes(each, depth - 1) for each in some)
    return sys.getsizeof(value) + inside * len(items) // len(some)
