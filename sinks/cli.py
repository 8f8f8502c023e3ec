"""The `trainbus` command: look at run folders, finished, live or crashed."""

import argparse
import sys
from collections.abc import Callable, Sequence

from sinks.checkpoints.checkpoint import Checkpoint, ranking_of
from sinks.checkpoints.export import export_weights
from sinks.checkpoints.store import Store
from sinks.reports.html_report import render_report
from sinks.reports.summary import summarise
from sinks.support import aio, checks
from sinks.support.console import describe_best, say, table_lines
from sinks.support.files import resolve
from sinks.support.layout import CHECKPOINTS
from sinks.support.text import brief, printable


def show(options: argparse.Namespace) -> None:
    run = aio.retry(summarise, options.run)
    reason = run.ending.get("reason", run.status)
    lines = {
        "run": run.folder,
        "status": run.status if reason == run.status else f"{run.status} ({reason})",
        "logged to": f"step {run.step:,}, epoch {run.epoch}",
        "last logged": brief(run.latest),
        "best": ", ".join(describe_best(name, row) for name, row in run.bests.items()),
        "scores": brief(run.scores),
        "checkpoints": " ".join(path.name for path in run.checkpoints),
        "time": run.time if run.time.total else "",
        "": run.time.remedy,
        "config": "  ".join(f"{k}={v}" for k, v in run.config.items()),
    }
    for name, value in lines.items():
        if value:
            say(f"{name:<12} {printable(value)}")
    for step, words in run.resumes:
        say(f"{'resumed':<12} from step {step:,}: {words}")


def compare(options: argparse.Namespace) -> None:
    runs = [aio.retry(summarise, folder) for folder in options.runs]
    columns = []
    for folder, run in zip(options.runs, runs, strict=True):
        column = {"": folder, "status": run.status}
        column |= {"step": f"{run.step:,}", "epoch": str(run.epoch)}
        column |= {f"best {name}": f"{row[name]:.4g}" for name, row in run.bests.items()}
        column |= {f"last {name}": f"{value:.4g}" for name, value in run.latest.items()}
        column |= {name: f"{value:.4g}" for name, value in run.scores.items()}
        for key, value in run.config.items():
            if any(other.config.get(key) != value for other in runs):
                column[f"config {key}"] = str(value)
        columns.append(column)
    names = dict.fromkeys(name for column in columns for name in column)
    for line in table_lines([[name, *(c.get(name, "-") for c in columns)] for name in names]):
        say(line)


def report(options: argparse.Namespace) -> None:
    say(printable(aio.retry(render_report, options.run)))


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
    command = add(compare, "print several runs side by side")
    command.add_argument("runs", nargs="+", help="run folders")
    command = add(report, "render report.html into a run's folder")
    command.add_argument("run", help="a run folder")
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
