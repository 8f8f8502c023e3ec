"""`trainbus watch`: a run's state and curves in the terminal, until the run ends."""

import contextlib
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np

from trainbus._common import aio
from trainbus._common.files import LOG, RECORD
from trainbus._common.text import printable, short_number
from trainbus.sinks.reports.curves import Curve, LogTail
from trainbus.sinks.reports.summary import Summary, overview, summarise
from trainbus.sinks.support import packages
from trainbus.sinks.support.console import say
from trainbus.sinks.support.rows import is_rate

with packages.keeping_random_state():
    from rich.console import Console, Group
    from rich.live import Live
    from rich.table import Table
    from rich.text import Text

FRAME_SECONDS, PLAIN_SECONDS = 0.5, 5.0
START_SECONDS = 120.0
SPEED_SECONDS = 30.0
"""The speed is that of about so long."""
PLOT_WIDTH, PLOT_HEIGHT, LABEL_WIDTH = 38, 5, 10
SHOWN = ("status", "logged to", "speed", "last logged", "best")
_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])
"""A Braille character is four dots high and two wide. These are their bits."""


def watch(folder: Path) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        _wait_for_start(folder)
    tail = LogTail(folder / LOG)
    console, pace = Console(file=sys.stdout, force_jupyter=False), Pace()

    def look() -> tuple[Summary, list[tuple[str, str]]]:
        run = aio.retry(summarise, folder, tail)
        return run, _lines(run, pace.speed_of(run))

    live = Live(console=console, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), live:
        said_at = -PLAIN_SECONDS
        while True:
            run, lines = look()
            live.update(_frame(run, lines, console), refresh=True)
            if not run.is_live:
                return
            if not console.is_interactive and time.monotonic() - said_at >= PLAIN_SECONDS:
                say("; ".join(text for _, text in lines[1:]))
                said_at = time.monotonic()
            time.sleep(FRAME_SECONDS)


def _wait_for_start(folder: Path) -> None:
    """A script that was launched a moment ago has not made its folder yet."""
    if not folder.exists():
        say(f"Waiting up to {START_SECONDS:g} s for a run to start in {printable(folder)}.")
        deadline = time.monotonic() + START_SECONDS
        while not (folder / RECORD).exists() and time.monotonic() < deadline:
            time.sleep(FRAME_SECONDS)


class Pace:
    """The latest speed, from when the log grew. Until it has grown twice, the attempt's."""

    def __init__(self) -> None:
        self._seen: deque[tuple[float, int]] = deque()
        self._attempts = 0

    def speed_of(self, run: Summary) -> float | None:
        seen, attempts = self._seen, len(run.record["attempts"])
        if attempts != self._attempts or (seen and run.step < seen[-1][1]):
            seen.clear()
        self._attempts = attempts
        if run.speed is None:
            return None
        if not seen or run.step > seen[-1][1]:
            seen.append(((run.folder / LOG).stat().st_mtime, run.step))
        while len(seen) > 2 and seen[-1][0] - seen[1][0] > SPEED_SECONDS:
            seen.popleft()
        seconds = seen[-1][0] - seen[0][0]
        return (seen[-1][1] - seen[0][1]) / seconds if seconds > 0 else run.speed


def _lines(run: Summary, speed: float | None) -> list[tuple[str, str]]:
    every = overview(run, speed)
    lines = [every[0], *(line for line in every if line[0] in SHOWN)]
    with contextlib.suppress(IndexError, OSError):  # There is none yet, or it was just pruned.
        age = time.time() - run.checkpoints[0].stat().st_mtime
        lines.append(("checkpoint", f"{run.checkpoints[0].name}, {age:,.0f} s ago"))
    return lines + [line for line in every if line[0] == "changed"][-3:]


def _frame(run: Summary, lines: list[tuple[str, str]], console: Console) -> Group:
    head = [
        Text.assemble((f"{title:<12} ", "bold"), text, no_wrap=True, overflow="ellipsis")
        for title, text in lines
    ]
    across = max(console.width // PLOT_WIDTH, 1)
    down = max((console.height - len(lines) - 1) // (PLOT_HEIGHT + 2), 0)
    rates = [name for name in run.curves if is_rate(name)]
    wanted = dict.fromkeys(["train/loss", *run.bests, *rates[:1], *run.curves])
    names = [name for name in wanted if name in run.curves and name not in run.cells][
        : across * down
    ]
    width, plain = console.width // across - 2, console.options.ascii_only
    plots = [_plot(name, run.curves[name], run.step, width, plain) for name in names]
    grid = Table.grid(padding=(0, 2))
    for start in range(0, len(plots), across):
        grid.add_row(*plots[start : start + across])
    return Group(*head, grid)


def _plot(name: str, curve: Curve, last_step: int, width: int, plain: bool) -> Text:
    columns, rows = 2 * max(width - LABEL_WIDTH - 1, 1), 4 * PLOT_HEIGHT
    steps, values, *_ = curve.thinned(4 * columns)
    steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
    dots, labels = np.zeros((rows, columns), int), [""] * PLOT_HEIGHT
    if len(steps):
        low, high = values.min(), values.max()
        labels[0], labels[-1] = f"{high:.3g}", f"{low:.3g}"
        across = steps / max(last_step, 1) * (columns - 1)
        down = (high / 2 - values / 2) / (high / 2 - low / 2 or 1) * (rows - 1)
        # Points between each pair of values join them into a line.
        along = np.linspace(0, len(steps) - 1, (len(steps) - 1) * max(rows, columns) + 1)
        x, y = (np.interp(along, np.arange(len(steps)), each).round() for each in (across, down))
        dots[y.astype(int), x.astype(int).clip(0, columns - 1)] = 1
    cells = (dots.reshape(PLOT_HEIGHT, 4, -1, 2) * _DOTS[:, None, :]).sum((1, 3))
    title = printable(f"{name} {short_number(curve.values[-1])}")[:width]
    text = Text.assemble("\n", (title, "bold"), no_wrap=True)
    for label, row in zip(labels, cells, strict=True):
        drawn = "".join(" " if not n else "*" if plain else chr(0x2800 + n) for n in row)
        text.append(f"\n{label:>{LABEL_WIDTH}} ", "dim").append(drawn, "cyan")
    return text
