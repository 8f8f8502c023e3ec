"""Several runs as one table."""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from trainbus._common import aio, files
from trainbus._common.files import CHECKPOINTS, LOG, RECORD, name_of_run, resolve
from trainbus._common.text import escape_formula, flattened, printable, short_number
from trainbus.sinks.reports.summary import Summary, summarise
from trainbus.sinks.support.console import logger

Cells = dict[str, str | int | float]
"""One run's values by column. A config value is text, as it was given."""

MAX_DEPTH = 6
"""How far below a sweep's folder its runs are looked for."""
FORK_DEPTH = 2
"""How far below a run's folder its forks are looked for."""
_OF_A_RUN = (CHECKPOINTS, files.MEDIA, files.PREDICTIONS, files.COMMANDS, files.PROFILES)


def find_runs(given: Iterable[str]) -> Iterator[tuple[str, Path, bool]]:
    """Each run in these folders or below them: its name, its folder, and whether it was named."""
    for name in given:
        top = resolve(name)
        below = runs_below(top)
        if below in ([], [top]):
            yield name, top, True
        else:
            for each in below:
                is_top = each == top
                yield name if is_top else os.path.join(name, each.relative_to(top)), each, is_top


def read_runs(given: Iterable[str]) -> Iterator[tuple[str, Summary]]:
    """A run that is damaged is left out, unless it was named."""
    for name, folder, is_named in find_runs(given):
        try:
            yield name_of_run(name), aio.retry(summarise, folder)
        except (OSError, ValueError) as error:
            if is_named:
                raise
            logger.warning("Left out: %s", printable(error))


def runs_below(folder: Path, depth: int = MAX_DEPTH) -> list[Path]:
    """A folder that has a log and has lost its record counts too, so that it can be marked."""
    try:
        entries = {each.name: each for each in os.scandir(folder) if each.name[0] != "."}
        # A Hugging Face job has its run folder under two names.
        unique = (
            v for k, v in entries.items() if not (k.startswith("_trainbus") and k[1:] in entries)
        )
        inner = [Path(each) for each in unique if depth and each.is_dir()]
    except OSError:
        return []
    if is_run := RECORD in entries:
        inner = [x for x in inner if x.name not in _OF_A_RUN and not os.path.islink(x)]
        depth = min(depth, FORK_DEPTH)
    found = [run for each in sorted(inner, key=_natural) for run in runs_below(each, depth - 1)]
    if is_run:
        return [folder, *found]
    return found or [folder] * (LOG in entries and CHECKPOINTS in entries)


def _natural(path: Path) -> list[tuple[int, str]]:
    """So that trial-10 comes after trial-9."""
    return [(len(part), part) for part in path.parts]


class Comparison:
    """It keeps a run's cells, and not its curves, so that a hundred long runs fit in memory."""

    def __init__(self, mean_over: str | None = None) -> None:
        """Runs that differ only in the setting `mean_over` share a row."""
        self._mean_over = mean_over
        self._cells: list[Cells] = []
        self._configs: list[dict[str, object]] = []
        self._modes: dict[str, str] = {}
        self.matrix_columns: set[str] = set()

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
        if run.ending and (reason := run.ending["reason"]) != run.status:
            cells["reason"] = reason
        if inherited := [k for k, row in run.bests.items() if run.is_inherited(row["step"])]:
            cells["inherited best"] = ", ".join(inherited)
        self._cells.append(cells)
        config = dict(flattened(run.config))
        if self._mean_over:
            config = {k: v for k, v in config.items() if not _names_the_run(k, v, run.folder)}
        if self._mean_over == "seed" and (made := run.record["attempts"][0].get("made_with")):
            config.setdefault("seed", made["seed"])
        self._configs.append(config)
        self._modes |= run.monitors
        self.matrix_columns |= {f"last {name}" for name in run.cells}

    def rows(self, sort: str | None = None, reverse: bool = False) -> list[Cells]:
        """With the config values that differ. A monitored metric sorts best first, others rise."""
        all_cells, configs = self._means() if self._mean_over else (self._cells, self._configs)
        keys = dict.fromkeys(key for config in configs for key in config)
        differing = [k for k in keys if any(each.get(k) != configs[0].get(k) for each in configs)]
        rows = [
            cells | {f"config {key}": str(config[key]) for key in differing if key in config}
            for cells, config in zip(all_cells, configs, strict=True)
        ]
        if sort is None:
            return rows[::-1] if reverse else rows
        titles = columns_of(rows)
        wanted = (f"best {sort}", sort, f"last {sort}", f"config {sort}")
        if (column := next((each for each in wanted if each in titles), None)) is None:
            raise ValueError(f"There is no {sort!r} to sort by. The columns are {titles}.")
        falling = (self._modes.get(re.sub("^(best|last) ", "", column)) == "max") != reverse
        known = [row for row in rows if _order(row.get(column)) is not None]
        known.sort(key=lambda row: _order(row[column]) or (), reverse=falling)
        return known + [row for row in rows if _order(row.get(column)) is None]

    def _means(self) -> tuple[list[Cells], list[dict[str, object]]]:
        """The cells and the config of each group of runs."""
        if self._configs and not any(self._mean_over in each for each in self._configs):
            keys = list(dict.fromkeys(key for each in self._configs for key in each))
            raise ValueError(f"No run has the setting {self._mean_over!r}. They have {keys}.")
        groups: dict[str, tuple[list[Cells], dict[str, object]]] = {}
        for cells, config in zip(self._cells, self._configs, strict=True):
            rest = {key: config[key] for key in sorted(config) if key != self._mean_over}
            groups.setdefault(repr(rest), ([], rest))[0].append(cells)
        return [_mean_of(runs) for runs, _ in groups.values()], [x for _, x in groups.values()]


def _names_the_run(key: str, value: object, folder: Path) -> bool:
    """Each run of a group has its own folder, which a command line puts into the config."""
    if not isinstance(value, str) or Path(value).name not in folder.parts[-3:]:
        return False
    return os.sep in value or re.search(r"dir|folder|out|path|run", key) is not None


def _mean_of(runs: Sequence[Cells]) -> Cells:
    """Each number's mean, and its sample standard deviation as `NAME sd`."""
    status = ", ".join(dict.fromkeys(str(each["status"]) for each in runs))
    name = f"{runs[0]['run']}" + f" and {len(runs) - 1} more" * (len(runs) > 1)
    row: Cells = {"run": name, "count": len(runs), "status": status}
    for title in columns_of(runs):
        values = [each[title] for each in runs if title in each]
        if title in ("step", "epoch"):
            row[title] = values[0] if len(set(values)) == 1 else f"{min(values)} to {max(values)}"
        elif not any(isinstance(each, str) for each in values):
            numbers = np.array(values, float)
            with np.errstate(all="ignore"):
                row[title] = float(numbers.mean())
                if len(values) > 1:  # Shifted, so that equal values give exactly 0.
                    row[f"{title} sd"] = float((numbers - numbers[0]).std(ddof=1))
            row |= {f"{title} count": len(values)} if len(values) < len(runs) else {}
    return row


_IN_WORDS = ("reason", "inherited best", "changes")
_SHOWN = ("fork", "settings", "lr", "rollback", "reopen")


def _order(cell: str | float | None) -> tuple[float, str] | None:
    """Numbers come before text. None stands for a cell that is missing or NaN."""
    try:
        return None if cell is None or math.isnan(float(cell)) else (float(cell), "")
    except ValueError:
        return math.inf, str(cell)


def columns_of(rows: Sequence[Cells]) -> list[str]:
    titles = dict.fromkeys(title for row in rows for title in row)
    return sorted(titles, key=lambda title: (title in _IN_WORDS, title.startswith("config ")))


def as_text(rows: Sequence[Cells]) -> list[list[str]]:
    """The titles, and then a list for each run."""

    def shown(cell: str | float) -> str:
        if isinstance(cell, str):
            return cell
        return f"{cell:,}" if type(cell) is int else short_number(float(cell))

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
