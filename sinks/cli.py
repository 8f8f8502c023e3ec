"""The `trainbus` command: look at run folders, finished, live or crashed, and steer live ones."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from trainbus._common.checks import require_count
from trainbus._common.files import resolve
from trainbus._common.text import printable
from trainbus.sinks.live.sender import send
from trainbus.sinks.live.trace import add_ranges_and_describe, trace_path
from trainbus.sinks.live.wait import wait
from trainbus.sinks.support import packages
from trainbus.sinks.support.console import say

ANSWERS = {
    "save": "Saved step {step}.",
    "stop": "Stopped and saved at step {step}. Run the script again to go on.",
    "lr": "After step {step}, every rate is {factor:g} times the script's.",
}
"""The commands that steer a live run, and what each prints."""


def _run(options: argparse.Namespace) -> int:
    if options.command == "wait":
        return 0 if wait(resolve(options.run)) else 1
    if answer := ANSWERS.get(options.command):
        factor = getattr(options, "factor", None)
        say(answer.format(step=send(resolve(options.run), options.command, factor), factor=factor))
    elif options.command == "profile":
        require_count("--steps", options.steps)
        folder = resolve(options.run)
        step = send(folder, "profile", steps=options.steps)
        say("\n".join(add_ranges_and_describe(trace_path(folder, step))))
    elif options.command == "watch":  # Each imports only what it needs, and so starts quickly.
        import_module("trainbus.sinks.live.watch").watch(resolve(options.run))
    elif options.command == "serve":
        import_module("trainbus.sinks.live.server").serve(resolve(options.folder), options.port)
    else:
        module = "exporting" if options.command == "export" else "viewing"
        return getattr(import_module(f"trainbus.sinks.{module}"), options.command)(options) or 0
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, or those of the process. Returns its exit status."""
    parser = argparse.ArgumentParser(prog="trainbus", description=__doc__)
    version = f"trainbus {packages.installed_version() or 'unknown'}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")

    def add(name: str, words: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=words, description=words)

    command = add("show", "print a run's status, metrics and checkpoints")
    command.add_argument("run", help="a run folder")
    command = add("watch", "follow a live run, with its curves")
    command.add_argument("run", help="a run folder")
    command = add("compare", "print several runs as a table")
    command.add_argument("runs", nargs="+", help="run folders, or folders that hold them")
    command.add_argument("--sort", metavar="METRIC", help="best first if monitored, else rising")
    command.add_argument("--reverse", action="store_true", help="sort the other way")
    command.add_argument("--mean-over", metavar="KEY", help="join runs that differ only in this")
    command.add_argument("--csv", metavar="FILE", help="also write the table to this file")
    command = add("diff", "say what differs between two runs, and at which step they part")
    command.add_argument("runs", nargs=2, metavar="run", help="a run folder")
    command = add("report", "render one page about a run, or about several")
    command.add_argument("runs", nargs="+", help="run folders, or folders that hold them")
    command.add_argument("-o", "--output", help="default: report.html, or comparison.html")
    command = add("serve", "show every run under a folder in the browser, live")
    command.add_argument("folder", help="a run folder, or a folder that holds them")
    command.add_argument("--port", type=int, default=7007, metavar="N", help="default: 7007")
    add("save", "make a live run save").add_argument("run", help="a run folder")
    add("stop", "make a live run save and stop").add_argument("run", help="a run folder")
    command = add("lr", "scale the learning rates of a live run")
    command.add_argument("run", help="a run folder")
    command.add_argument("factor", type=float, help="replaces the last factor, so 1 undoes it")
    command = add("wait", "wait until a run has ended, and exit with 0 only if it finished")
    command.add_argument("run", help="a run folder")
    command = add("profile", "profile the next steps of a live run, and print the largest costs")
    command.add_argument("run", help="a run folder")
    command.add_argument("--steps", type=int, default=5, metavar="N", help="default: 5")
    command = add("export", "write the best weights as safetensors")
    command.add_argument("run", help="a run folder, or a checkpoint")
    command.add_argument("-o", "--output", help="default: model.safetensors in the folder")
    command.add_argument("--module", help="an entry of state, or a subscriber; default: model")
    which = command.add_mutually_exclusive_group()
    which.add_argument("--best", metavar="METRIC", help="default: the run's first monitor")
    which.add_argument("--latest", action="store_true", help="the newest, not the best")
    options = parser.parse_args(arguments)
    try:
        return _run(options)
    except (OSError, ValueError, ImportError) as error:
        print(f"trainbus: {printable(error)}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
