"""Turns what `predict`'s step returns into one record for each sample."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from trainbus._common.trees import leaves

_LONE = "a lone value"
"""The key under which a record holds an output that is not a dict."""
_MAY_RETURN = "a list, a tensor with one row for each, or a dict or a tuple of those"


@dataclass(frozen=True)
class PerSample:
    output: Any

    def records(self, batch: object, size: int, is_sure: bool) -> list[Mapping[str, Any]]:
        """Cut the output into records. Unless `is_sure`, `size` is a guess from the shapes."""
        output = self.output
        if isinstance(output, Mapping):
            items = [dict(zip(output, row, strict=True)) for row in _rows(output)]
        elif _are_columns(output, size):
            items = _rows(dict(enumerate(output)))
        else:
            items = _samples(output)
        shapes = [
            each.shape[:2] for _, each in leaves(batch) if isinstance(each, Tensor | np.ndarray)
        ]
        may_be = not is_sure and (not shapes or any(len(items) in shape for shape in shapes))
        if len(items) != size and not may_be:
            raise ValueError(
                f"predict's step gave {len(items)} items for a batch of {size} samples. It must "
                f"return one item for each sample: {_MAY_RETURN}."
            )
        return [each if isinstance(each, Mapping) else {_LONE: each} for each in items]


def unwrapped(records: Iterable[Mapping[str, Any]]) -> list[Any]:
    return [record.get(_LONE, record) for record in records]


def _rows(columns: Mapping[Any, Any]) -> list[Any]:
    lengths = {key: len(_samples(column)) for key, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"predict's step gave columns of unequal lengths: {lengths}")
    return list(zip(*columns.values(), strict=True))


def _are_columns(output: object, size: int) -> bool:
    """Whether these are a model's several outputs, like `(logits, attention)`."""
    if not (isinstance(output, tuple) and output and all(map(_has_items, output))):
        return False
    if any(len(each) != size for each in output):
        return False
    tensors = [each for each in output if isinstance(each, Tensor)]
    if len(tensors) == size > 1 and len({x.untyped_storage().data_ptr() for x in tensors}) == 1:
        raise ValueError(
            f"predict's step gave a tuple of {size} parts of one tensor, each with {size} rows. "
            "Return a list if they are the samples, or a dict if they are several outputs."
        )
    return True


def _has_items(value: object) -> bool:
    is_array = isinstance(value, Tensor | np.ndarray) and bool(value.ndim)
    return is_array or isinstance(value, list | tuple)


def _samples(value: Any) -> Any:
    if not _has_items(value):
        raise TypeError(
            f"predict's step must return one item for each sample: {_MAY_RETURN}. It gave "
            f"{value!r:.60}"
        )
    return value
