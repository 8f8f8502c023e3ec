"""Several runs as one table."""

import csv
import io
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from sinks.reports.summary import Summary, monitors_of, summarise
from sinks.support import aio
from sinks.support.console import logger
from sinks.support.files import RECORD, resolve
from sinks.support.text import escape_formula, flattened, printable

Cells = dict[str, str | int | float]
"""One run's values by column. A config value is text, as it was given."""

MAX_DEPTH = 4
"""How far below a sweep's folder its runs are looked for."""


def read_runs(given: Iterable[str]) -> Iterator[tuple[str, Summary]]:
    """The runs in these folders or below them, by name. Below, one that is damaged is left out."""
    for name in given:
        top = resolve(name)
        below = sorted(_runs_below(top, MAX_DEPTH), key=_natural) if top.is_dir() else []
        if below in ([], [top]):
            yield name, aio.retry(summarise, top)
            continue
        for folder in below:
            try:
                yield os.path.join(name, folder.relative_to(top)), aio.retry(summarise, folder)
            except (OSError, ValueError) as error:
                logger.warning("Left out: %s", printable(error))


def _runs_below(folder: Path, depth: int) -> Iterator[Path]:
    if (folder / RECORD).is_file():
        yield folder
    elif depth:
        for child in folder.glob("[!.]*/"):
            yield from _runs_below(child, depth - 1)


def _natural(path: Path) -> list[tuple[int, str]]:
    """So that trial-10 comes after trial-9."""
    return [(len(part), part) for part in path.parts]


class Comparison:
    """It keeps a run's cells, and not its curves, so that a hundred long runs fit in memory."""

    def __init__(self) -> None:
        self._cells: list[Cells] = []
        self._configs: list[dict[str, object]] = []
        self._modes: dict[str, str] = {}

    def add(self, name: str, run: Summary) -> None:
        cells: Cells = {"run": name, "status": run.status, "step": run.step, "epoch": run.epoch}
        cells |= {f"best {metric}": row[metric] for metric, row in run.bests.items()}
        cells |= {f"last {metric}": value for metric, value in run.latest.items()} | run.scores
        if changes := [each for each in run.changes if each[1] in _SHOWN]:
            first_two = (
                f"step {step:,}: {'rolled back' if kind == 'rollback' else text}"
                for step, kind, text in changes[:2]
            )
            more = f"; and {len(changes) - 2} more" * (len(changes) > 2)
            cells["changes"] = "; ".join(first_two) + more
        self._cells.append(cells)
        self._configs.append(dict(flattened(run.config)))
        self._modes |= {monitor.name: monitor.mode for monitor in monitors_of(run.record)}

    def rows(self, sort: str | None = None, reverse: bool = False) -> list[Cells]:
        """With the config values that differ. A monitored metric sorts best first, others rise."""
        configs = self._configs
        keys = dict.fromkeys(key for config in configs for key in config)
        differing = [k for k in keys if any(each.get(k) != configs[0].get(k) for each in configs)]
        rows = [
            cells | {f"config {key}": str(config[key]) for key in differing if key in config}
            for cells, config in zip(self._cells, configs, strict=True)
        ]
        if sort is None:
            return rows[::-1] if reverse else rows
        titles = columns_of(rows)
        wanted = (f"best {sort}", sort, f"last {sort}", f"config {sort}")
        if (column := next((each for each in wanted if each in titles), None)) is None:
            raise ValueError(f"There is no {sort!r} to sort by. The columns are {titles}.")
        falling = (self._modes.get(column.rpartition(" ")[2]) == "max") != reverse
        known = [row for row in rows if _order(row.get(column)) is not None]
        known.sort(key=lambda row: _order(row[column]) or (), reverse=falling)
        return known + [row for row in rows if _order(row.get(column)) is None]


_SHOWN = ("fork", "settings", "lr", "rollback", "reopen")


def _order(cell: str | float | None) -> tuple[float, str] | None:
    """Numbers come before text. None stands for a cell that is missing or NaN."""
    try:
        return None if cell is None or math.isnan(float(cell)) else (float(cell), "")
    except ValueError:
        return math.inf, str(cell)


def columns_of(rows: Sequence[Cells]) -> list[str]:
    titles = dict.fromkeys(title for row in rows for title in row)
    return sorted(titles, key=lambda title: (title == "changes", title.startswith("config ")))


def as_text(rows: Sequence[Cells]) -> list[list[str]]:
    """The titles, and then a list for each run."""

    def shown(cell: str | float) -> str:
        return cell if isinstance(cell, str) else format(cell, "," if type(cell) is int else ".4g")

    titles = columns_of(rows)
    return [titles, *([shown(row.get(title, "-")) for title in titles] for row in rows)]


def as_csv(rows: Sequence[Cells]) -> bytes:
    def safe(cell: str | float) -> str | float:
        is_number = (_order(cell) or (0, ""))[1] == ""
        return cell if is_number else escape_formula(str(cell))

    text, titles = io.StringIO(), columns_of(rows)
    table: list[Sequence[str | float]] = [titles]
    table += [[row.get(title, "") for title in titles] for row in rows]
    csv.writer(text, lineterminator="\n").writerows(map(safe, row) for row in table)
    return text.getvalue().encode(errors="backslashreplace")
