"""The `trainbus` command: look at run folders, finished, live or crashed, and steer live ones."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

from sinks.checkpoints.checkpoint import Checkpoint, ranking_of
from sinks.checkpoints.export import export_weights
from sinks.checkpoints.store import Store
from sinks.live import inbox
from sinks.live import watch as watching
from sinks.reports import comparison
from sinks.reports.html_report import render_comparison, render_report
from sinks.reports.overview import overview
from sinks.reports.summary import summarise
from sinks.support import aio, checks
from sinks.support.console import say, table_lines
from sinks.support.files import atomic_write, resolve
from sinks.support.layout import CHECKPOINTS, COMPARISON, RECORD
from sinks.support.text import brief, printable

SIDE_BY_SIDE = 4
"""Up to so many runs get a column each, and more get a row each."""


def show(options: argparse.Namespace) -> None:
    run = aio.retry(summarise, options.run)
    for title, text in overview(run, run.speed):
        say(f"{title:<12} {text}")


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


def save(options: argparse.Namespace) -> None:
    say(f"Saved step {inbox.send(resolve(options.run), 'save')}.")


def stop(options: argparse.Namespace) -> None:
    step = inbox.send(resolve(options.run), "stop")
    say(f"Stopped and saved at step {step}. Run the script again to go on.")


def lr(options: argparse.Namespace) -> None:
    step = inbox.send(resolve(options.run), "lr", options.factor)
    say(f"After step {step}, every rate is {options.factor:g} times the script's.")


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


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, or those of the process. Returns its exit status."""
    parser = argparse.ArgumentParser(prog="trainbus", description=__doc__)
    version = f"trainbus {checks.installed_version() or 'unknown'}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(required=True, metavar="command")

    def add(action: Callable[[argparse.Namespace], None], words: str) -> argparse.ArgumentParser:
        command = commands.add_parser(action.__name__, help=words, description=words)
        command.set_defaults(action=action)
        return command

    command = add(show, "print a run's status, metrics and checkpoints")
    command.add_argument("run", help="a run folder")
    command = add(watch, "follow a live run, with its curves")
    command.add_argument("run", help="a run folder")
    command = add(compare, "print several runs as a table")
    command.add_argument("runs", nargs="+", help="run folders, or folders that hold them")
    command.add_argument("--sort", metavar="METRIC", help="best first if monitored, else rising")
    command.add_argument("--reverse", action="store_true", help="sort the other way")
    command.add_argument("--csv", metavar="FILE", help="also write the table to this file")
    command = add(report, "render one page about a run, or about several")
    command.add_argument("runs", nargs="+", help="run folders, or folders that hold them")
    command.add_argument("-o", "--output", help="default: report.html, or comparison.html")
    add(save, "make a live run save").add_argument("run", help="a run folder")
    add(stop, "make a live run save and stop").add_argument("run", help="a run folder")
    command = add(lr, "scale the learning rates of a live run")
    command.add_argument("run", help="a run folder")
    command.add_argument("factor", type=float, help="replaces the last factor, so 1 undoes it")
    command = add(export, "write the best weights as safetensors")
    command.add_argument("run", help="a run folder, or a checkpoint")
    command.add_argument("-o", "--output", help="default: model.safetensors in the folder")
    command.add_argument("--module", help="an entry of state, or a subscriber; default: model")
    which = command.add_mutually_exclusive_group()
    which.add_argument("--best", metavar="METRIC", help="default: the run's first monitor")
    which.add_argument("--latest", action="store_true", help="the newest, not the best")
    options = parser.parse_args(arguments)
    try:
        options.action(options)
    except (OSError, ValueError, ImportError) as error:
        print(f"trainbus: {printable(error)}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
