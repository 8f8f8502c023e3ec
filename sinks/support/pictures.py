"""Logged images and tables in the forms that viewers take."""

import io
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
import PIL.Image

from trainbus.engine import Image

Table = Sequence[Mapping[str, object]]
MAX_TABLE_CELLS = 2500
"""A larger table is shown as a heat map if it is all numbers, and otherwise by its first rows."""


def to_pil(image: Image) -> PIL.Image.Image:
    array = image.to_array()
    return PIL.Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)


def png(image: Image) -> bytes:
    file = io.BytesIO()
    to_pil(image).save(file, "PNG")
    return file.getvalue()


def columns_of(table: Table) -> list[str]:
    return list(dict.fromkeys(column for row in table for column in row))


def first_rows(table: Table) -> list[list[str]]:
    columns = columns_of(table)
    rows = table[: max(MAX_TABLE_CELLS // max(len(columns), 1), 1)]
    return [[_brief(row.get(column, "")) for column in columns] for row in rows]


def _brief(cell: object) -> str:
    return f"{cell:.4g}" if isinstance(cell, float) else str(cell)[:500]


def heat_map(table: Table) -> Image | None:
    """For a large table of numbers, one pixel for each cell. The largest is the darkest."""
    columns = columns_of(table)
    if len(table) * len(columns) <= MAX_TABLE_CELLS or any(len(r) < len(columns) for r in table):
        return None
    cells = np.array([list(row.values()) for row in table])
    if not issubclass(cells.dtype.type, Real | np.bool_):
        return None
    values = np.nan_to_num(cells.astype(float), posinf=0, neginf=0)
    return Image(1 - (values - values.min()) / (np.ptp(values) or 1))
