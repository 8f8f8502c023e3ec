"""Lines, tables and warnings for a person to read. Users' text is never taken for markup."""

import io
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Literal

from sinks.support import checks
from sinks.support.text import brief, printable

with checks.keeping_random_state():
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

logger = logging.getLogger("trainbus")


def say(line: str) -> None:
    """Print a line whatever the terminal's encoding."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)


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


def describe_waits(waits: Mapping[str, float]) -> str:
    total = sum(waits.values()) or 1.0
    shown = [(name, seconds) for name, seconds in waits.items() if seconds / total >= 0.005]
    return printable(", ".join(f"{name} {s:.2f} s ({s / total:.0%})" for name, s in shown))
