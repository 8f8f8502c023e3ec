"""The commands of `trainbus` that read run folders: finished, live or crashed. None needs torch."""

import argparse
import os

from trainbus._common import aio
from trainbus._common.files import COMPARISON, RECORD, atomic_write, resolve
from trainbus._common.text import printable
from trainbus.sinks.reports import comparison
from trainbus.sinks.reports.differences import differences
from trainbus.sinks.reports.html_report import render_comparison, render_report
from trainbus.sinks.reports.record import read_record
from trainbus.sinks.reports.summary import overview, summarise
from trainbus.sinks.support.console import say, table_lines

SIDE_BY_SIDE = 4
"""Up to so many runs get a column each, and more get a row each."""


def show(options: argparse.Namespace) -> None:
    run = aio.retry(summarise, options.run)
    for title, text in overview(run, run.speed):
        say(f"{title:<12} {text}")
    for line in run.ending.get("traceback", "").splitlines():
        say(printable(line))


def compare(options: argparse.Namespace) -> None:
    table = comparison.Comparison(options.mean_over)
    for name, run in comparison.read_runs(options.runs):
        table.add(name, run)
    rows = table.rows(options.sort, options.reverse)
    if not rows:
        raise ValueError("None of these runs can be read.")
    if options.csv:
        aio.retry(atomic_write, resolve(options.csv), comparison.as_csv(rows))
    rows = [{k: v for k, v in row.items() if k not in table.matrix_columns} for row in rows]
    cells = comparison.as_text(rows)
    if len(rows) <= SIDE_BY_SIDE:
        cells[0][0] = ""
        cells = [list(each) for each in zip(*cells, strict=True)]
    for line in table_lines(cells):
        say(line)
    if table.matrix_columns:
        say("The cells of matrices are left out. --csv has them, and the report has pictures.")


def diff(options: argparse.Namespace) -> int:
    """Returns 0 if the steps that the runs share are the same, 1 if not, and 2 if there is none."""
    one, other = map(resolve, options.runs)
    lines, is_same = differences((one, other), (read_record(one), read_record(other)))
    for title, text in lines:
        say(f"{title:<13} {text}")
    return {True: 0, False: 1, None: 2}[is_same]


def report(options: argparse.Namespace) -> None:
    folders, output = list(map(resolve, options.runs)), options.output and resolve(options.output)
    if output and output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The output's name must end in .html; got {output.name}")
    if len(folders) == 1 and (folders[0] / RECORD).exists():
        return say(printable(aio.retry(render_report, folders[0], output)))
    output = output or resolve(os.path.commonpath(folders)) / COMPARISON
    found = list(comparison.find_runs(options.runs))
    for _, folder, is_named in found:
        if is_named and not (folder / RECORD).exists():
            read_record(folder)  # It says what is wrong with the name.
    names = {folder: name for name, folder, _ in found}
    if len(options.runs) == 1:
        names = {folder: os.path.relpath(folder, folders[0]) for folder in names}
    say(printable(render_comparison([(name, each) for each, name in names.items()], output)))
