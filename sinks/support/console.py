"""Lines, tables and warnings for a person to read. Users' text is never taken for markup."""

import atexit
import contextlib
import errno
import io
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Literal

from trainbus._common.text import brief, printable
from trainbus.sinks.support import packages

with packages.keeping_random_state():
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

logger = logging.getLogger("trainbus")
_failed_output: object = None


def say(line: str) -> None:
    """Print a line whatever the terminal's encoding. A failure is a warning."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except (OSError, ValueError) as error:  # A closed stream raises ValueError.
        output_failed(error)


def output_failed(error: Exception) -> None:
    """Warn once that printing failed, and keep that from failing the process."""
    global _failed_output
    if _failed_output is sys.stdout:
        return
    _failed_output = sys.stdout
    with contextlib.suppress(OSError, ValueError):
        logger.warning("The output cannot be written, and trainbus goes on without it: %r", error)
    _drop_dead_streams(only_gone=True)
    atexit.register(_drop_dead_streams, only_gone=False)


def _drop_dead_streams(only_gone: bool) -> None:
    """Send to the null device what cannot be flushed, or Python would exit with status 120.

    A closed pipe or terminal is gone for good. A file on a full disk gets until the exit.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            try:
                stream.flush()
            except OSError as error:
                gone = error.errno in (errno.EPIPE, errno.EIO)
                if not only_gone or (gone and not os.path.isfile(stream.fileno())):
                    with open(os.devnull, "wb") as null:
                        os.dup2(null.fileno(), stream.fileno())


def table_lines(
    rows: Sequence[Sequence[str]], justify: Literal["left", "right"] = "left", min_width: int = 0
) -> list[str]:
    """One line for each row, in aligned columns. No cell is wrapped or cut short."""
    table = Table.grid(
        *(Column(justify=justify, min_width=min_width) for _ in rows[0]), padding=(0, 2)
    )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    lines = Console(file=io.StringIO(), width=sys.maxsize).render_lines(table, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def describe_best(name: str, row: Mapping[str, float]) -> str:
    return f"{brief({name: row[name]})} at epoch {row['epoch']}, step {row['step']:,}"
