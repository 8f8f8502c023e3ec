"""The record of a run's steps: a header, and then a row of fixed size for each step.

Step N has the Nth row, so a resume cuts nothing. A row of zeros is a step that is not known.
"""

import contextlib
import math
import re
import struct
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

MAGIC = b"TBSTEPS1"
HEADER, ROW = struct.Struct("<8sqqq"), struct.Struct("<dIf")
NO_LOSS = sys.float_info.max
UNKNOWN, WITNESS = 1, 2
"""In place of a hash: the samples are not known, or the step was undone after a stop."""
_MEASURES_THE_MACHINE = re.compile(r"time|sec|mem|speed|throughput|[_/]m?s$", re.IGNORECASE)
GPU_TOLERANCE = 1e-3
SUMMING_ERROR = 1e-12
"""A witness step's batches and ranks are averaged in another order than a real step's."""


class Header(NamedTuple):
    """What held when the last rows were written. A number that was not known is 0."""

    steps_per_epoch: int = 0
    total_steps: int = 0
    last_change: int = 0
    """The journal's number for the last roll-back or change of the rates that the rows follow."""


class Row(NamedTuple):
    loss: float
    samples: int
    """A hash of the step's batches."""
    rate: float
    """The sum of the learning rates."""

    def has_other_loss(self, other: "Row", tolerance: float = 0.0) -> bool:
        one, two = self.loss, other.loss
        if NO_LOSS in (one, two) or one == two or (math.isnan(one) and math.isnan(two)):
            return False
        least = SUMMING_ERROR if WITNESS in (self.samples, other.samples) else 0.0
        return not math.isclose(one, two, rel_tol=max(tolerance, least), abs_tol=tolerance / 100)

    def has_other_samples(self, other: "Row") -> bool | None:
        """None if that is not known."""
        is_known = min(self.samples, other.samples) > WITNESS
        return self.samples != other.samples if is_known else None

    def has_other_rate(self, other: "Row") -> bool:
        return bool(self.rate or other.rate) and not math.isclose(
            self.rate, other.rate, rel_tol=1e-6
        )


def loss_names(metrics: Mapping[str, float]) -> list[str]:
    """The metrics whose sum is taken for a step's loss. Others may read a clock or the memory."""
    if "train/loss" in metrics:
        return ["train/loss"]
    names = [name for name in metrics if not _MEASURES_THE_MACHINE.search(name)]
    return [name for name in names if "loss" in name] or names[:1]


def row_of(metrics: Mapping[str, float], samples: int, rates: Mapping[str, float]) -> Row:
    names = loss_names(metrics)
    loss = sum(map(metrics.__getitem__, names)) if names else NO_LOSS
    hashed = max(samples % 2**32, WITNESS + 1) if samples else UNKNOWN
    return Row(loss, hashed, min(sum(rates.values()), 1e38))


def tolerance_on(device: str) -> float:
    """By what share two runs' losses may differ there. It is 0 for deterministic kernels."""
    import torch  # Late, since the commands that read the record do without it.

    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    is_exact = device == "cpu" or (torch.are_deterministic_algorithms_enabled() and is_strict)
    return 0.0 if is_exact else GPU_TOLERANCE


def offset_after(step: int) -> int:
    return HEADER.size + step * ROW.size


def read_header(path: Path) -> Header | None:
    """None if there is no such record."""
    with contextlib.suppress(FileNotFoundError, struct.error), path.open("rb") as file:
        magic, *fields = HEADER.unpack(file.read(HEADER.size))
        return Header(*fields) if magic == MAGIC else None
    return None


def read_bytes(path: Path, after: int = 0, last: int | None = None) -> bytes:
    """The whole rows of those steps, as far as the file has them."""
    if read_header(path) is None:
        return b""
    with path.open("rb") as file:
        file.seek(offset_after(after))
        data = file.read(-1 if last is None else max(last - after, 0) * ROW.size)
    return data[: len(data) - len(data) % ROW.size]


def read_rows(path: Path, after: int = 0, last: int | None = None) -> dict[int, Row]:
    """The known rows of those steps, by step."""
    rows: Iterable[tuple[float, int, float]] = ROW.iter_unpack(read_bytes(path, after, last))
    return {step: Row(*row) for step, row in enumerate(rows, after + 1) if row[1]}
