"""`Engine.predict`: a step's outputs for each sample, by way of a split's records."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from engine.run.evaluation import Eval

_LONE = "a lone value"
"""The key of the record that stands for an output which is no dict."""


def as_split(data: Iterable[Any], step: Callable[[Any], Any]) -> Eval:
    def records(batch: Any) -> list[Mapping[str, Any]]:
        output = step(batch)
        if isinstance(output, Mapping):
            lengths = {key: len(_samples(column)) for key, column in output.items()}
            if len(set(lengths.values())) > 1:
                raise ValueError(f"predict's step gave columns of unequal lengths: {lengths}")
            return [
                dict(zip(output, row, strict=True)) for row in zip(*output.values(), strict=True)
            ]
        return [each if isinstance(each, Mapping) else {_LONE: each} for each in _samples(output)]

    return Eval(data, records)


def unwrapped(records: Iterable[Mapping[str, Any]]) -> list[Any]:
    return [record.get(_LONE, record) for record in records]


def _samples(value: Any) -> Any:
    if isinstance(value, list | tuple) or (isinstance(value, Tensor | np.ndarray) and value.ndim):
        return value
    raise TypeError(
        f"predict's step must return one item for each sample: a list, a tensor, or a dict of "
        f"those. It gave {value!r:.60}"
    )
