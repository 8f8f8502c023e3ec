"""Tells whether a fork validates on other data than its parent, whose bests then do not count."""

import math
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainbus._checkpoint.schema import SplitMark
from trainbus._common.trees import leaves
from trainbus.engine.runtime.device import widest_float


class Measure(NamedTuple):
    """A summary of a split's data, which does not depend on the order or size of the batches."""

    samples: int
    total: float


def totals_of(batch: object) -> Iterator[Tensor | float]:
    """The sum of each tensor, number and text in a batch."""
    for _, each in leaves(batch):
        if type(each) is Tensor and each.layout is torch.strided:
            if not (each.is_complex() or each.is_quantized or each.is_nested):
                yield each.detach().nansum(dtype=widest_float(each.device))
        elif isinstance(each, str):
            yield zlib.crc32(each.encode(errors="replace")) % 1000
        elif isinstance(each, np.ndarray | int | float) and np.asarray(each).dtype.kind in "biuf":
            yield float(np.nansum(each, dtype=np.float64))


def is_to_be_measured(mark: SplitMark | None, forks: int) -> bool:
    return mark is None or mark["forks"] < forks or mark["passes"] < 2


def has_other_data(mark: SplitMark | None, now: Measure, forks: int) -> bool:
    """Whether the run has been forked since the mark was made, and the data is not the same."""
    return mark is not None and mark["forks"] < forks and not _agree(mark, now)


def updated(mark: SplitMark | None, now: Measure, forks: int) -> SplitMark:
    if mark is None or has_other_data(mark, now, forks):
        return SplitMark(samples=now.samples, total=now.total, passes=1, forks=forks)
    total = mark["total"] if _agree(mark, now) else None  # None: the data is augmented at random.
    return SplitMark(samples=now.samples, total=total, passes=mark["passes"] + 1, forks=forks)


def _agree(mark: SplitMark, now: Measure) -> bool:
    total = now.total if mark["total"] is None else mark["total"]
    return mark["samples"] == now.samples and math.isclose(
        total, now.total, rel_tol=1e-9, abs_tol=1e-6
    )
