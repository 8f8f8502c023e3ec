"""The commands of `trainbus` that read run folders: finished, live or crashed."""

import argparse
import os

from sinks.checkpoints.checkpoint import Checkpoint, ranking_of
from sinks.checkpoints.export import export_weights
from sinks.checkpoints.store import Store
from sinks.live import watch as watching
from sinks.reports import comparison
from sinks.reports.html_report import render_comparison, render_report
from sinks.reports.summary import overview, summarise
from sinks.support import aio
from sinks.support.console import say, table_lines
from sinks.support.files import CHECKPOINTS, COMPARISON, RECORD, atomic_write, resolve
from sinks.support.text import brief, printable

SIDE_BY_SIDE = 4
"""Up to so many runs get a column each, and more get a row each."""


def show(options: argparse.Namespace) -> None:
    run = aio.retry(summarise, options.run)
    for title, text in overview(run, run.speed):
        say(f"{title:<12} {text}")
    for line in run.ending.get("traceback", "").splitlines():
        say(printable(line))


def watch(options: argparse.Namespace) -> None:
    watching.watch(resolve(options.run))


def compare(options: argparse.Namespace) -> None:
    table = comparison.Comparison()
    for name, run in comparison.read_runs(options.runs):
        table.add(name, run)
    rows = table.rows(options.sort, options.reverse)
    if not rows:
        raise ValueError("None of these runs can be read.")
    if options.csv:
        aio.retry(atomic_write, resolve(options.csv), comparison.as_csv(rows))
    cells = comparison.as_text(rows)
    if len(rows) <= SIDE_BY_SIDE:
        cells[0][0] = ""
        cells = [list(each) for each in zip(*cells, strict=True)]
    for line in table_lines(cells):
        say(line)


def report(options: argparse.Namespace) -> None:
    folders, output = list(map(resolve, options.runs)), options.output and resolve(options.output)
    if output and output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The output's name must end in .html; got {output.name}")
    if len(folders) == 1 and (folders[0] / RECORD).exists():
        return say(printable(aio.retry(render_report, folders[0], output)))
    output = output or resolve(os.path.commonpath(folders)) / COMPARISON
    say(printable(render_comparison(comparison.read_runs(options.runs), output)))


def export(options: argparse.Namespace) -> None:
    source = resolve(options.run)
    checkpoint: Checkpoint | None
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist. Name a run folder or a checkpoint.")
    if source.is_file():
        checkpoint = Checkpoint.read(source)
    else:
        store = Store(source / CHECKPOINTS if (source / CHECKPOINTS).is_dir() else source)
        checkpoint = store.latest()
        if checkpoint and not options.latest and (options.best or ranking_of(checkpoint)):
            checkpoint = store.best(options.best or next(iter(ranking_of(checkpoint))))
    if checkpoint is None:
        raise FileNotFoundError(f"{source} has no such checkpoint yet")
    folder = source.parent if source.is_file() else source
    target = resolve(options.output or folder / "model.safetensors")
    if target.suffix != ".safetensors":
        raise ValueError(f"The output's name must end in .safetensors; got {target.name}")
    aio.retry(export_weights, checkpoint, options.module, target)
    say(f"Wrote step {checkpoint.step:,} to {printable(target)}  {brief(checkpoint.metrics)}")
