"""Reading a JSON Lines log, and judging its values. It needs no torch."""

import io
import json
import math
from collections.abc import Iterator
from typing import IO, Any

from trainbus._common.files import StrPath, resolve

Row = dict[str, Any]


def is_rate(name: str) -> bool:
    """Whether a row's key names a learning rate: `lr`, or `lr/...`."""
    return name.partition("/")[0] == "lr"


def is_better(value: float, best: float, mode: str, min_delta: float, ties: str) -> bool:
    """A `Monitor`'s rule. NaN is never better."""
    if mode == "min":
        value, best = -value, -best
    if ties == "last" and value > -math.inf:
        return value >= best + min_delta
    return value > best + min_delta


def read_rows(path: StrPath) -> Iterator[Row]:
    """The rows of a log, which may be live or end in a torn line. "nan" and "inf" stay text."""
    with resolve(path).open("rb") as binary, decoded(binary) as file:
        while lines := file.readlines(1 << 20):
            if torn := not lines[-1].endswith("\n"):
                try:
                    json.loads(lines[-1])
                except ValueError:
                    lines.pop()
            try:
                rows = json.loads(f"[{','.join(filter(str.strip, lines))}]")
            except ValueError as error:
                raise ValueError(f"{path} is damaged, or was not written by JsonlLog") from error
            yield from rows
            if torn:  # A live run may add the rest of that line now.
                return


def decoded(file: IO[bytes]) -> IO[str]:
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors="replace")
