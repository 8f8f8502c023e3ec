"""Sorts the values of `Log` commands into the `Logged` event that writers get."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from engine.events import Frozen, Logged
from engine.media import Image


def logged_event(step: int, epoch: int, during: str, values: Mapping[str, Any]) -> Logged:
    """For a writer's thread, once the values are on the host."""
    numbers: dict[str, float] = {}
    text: dict[str, str] = {}
    images: dict[str, Image] = {}
    tables: dict[str, tuple[Mapping[str, Any], ...]] = {}
    for name, value in values.items():
        if isinstance(value, Tensor | np.ndarray | np.generic):
            value = value.item() if np.prod(value.shape) == 1 and value.ndim < 2 else value.tolist()
        if isinstance(value, Real):
            numbers[name] = float(value)
        elif isinstance(value, str):
            text[name] = value
        elif isinstance(value, Image):
            images[name] = value
        else:
            tables[name] = tuple(map(_row, value))
    return Logged(step, epoch, during, *map(Frozen, (numbers, text, images, tables)))  # type: ignore[arg-type]


def _row(row: Any) -> dict[str, Any]:
    """A matrix's columns are named by their numbers."""
    row = _cell(row)
    if not isinstance(row, Mapping):
        row = dict(enumerate(row if isinstance(row, list | tuple) else [row]))
    return {str(column): _cell(cell) for column, cell in row.items()}


def _cell(value: object) -> object:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
