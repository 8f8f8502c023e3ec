"""What a person sees while a run goes on."""

import sys
from collections.abc import Iterable, Mapping
from datetime import timedelta
from itertools import islice
from time import monotonic
from typing import Any

from engine import Closed, EpochEnd, IterEnd, RunEnd, RunStart, ValBatch, ValEnd
from sinks.control.monitor import Bests, Monitor
from sinks.support import checks
from sinks.support.text import brief, printable

FRAME_SECONDS = 0.2
PLAIN_LINE_SECONDS = 10.0
SHOWN_METRICS = 6


class Progress:
    """A bar, a table row for each epoch and validation, and a closing summary.

    Piped or in a notebook, it prints plain lines. It draws in the background and may skip frames.
    The summary is printed on the training thread, once the run is over.
    """

    def __init__(self, *, best: Monitor | Iterable[Monitor] = ()) -> None:
        checks.quietly_import("rich.live")
        self._bests = Bests(best)
        self.subscribers = (self._bests,) if self._bests.monitors else ()
        self._console: Any = None
        self._live: Any = None

    async def on_run_start(self, event: RunStart) -> None:
        from rich.console import Console

        # An explicit file, or rich would draw HTML in a notebook from a thread that is not its.
        self._console = Console(file=sys.stdout, force_jupyter=False, highlight=False, markup=False)
        self._start, self._began, self._drawn = event, monotonic(), monotonic()
        self._latest: IterEnd | None = None
        self._validating: ValBatch | None = None
        self._columns: list[str] = []
        if event.resumed:
            self._say(f"Resuming at step {event.step:,}, in epoch {event.epoch}.")
        if self._console.is_interactive and sys.stdout.isatty():
            from rich.live import Live

            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()

    async def on_iter_end(self, event: IterEnd) -> None:
        self._latest, self._validating = event, None

    async def on_val_batch(self, event: ValBatch) -> None:
        self._validating = event

    async def on_val_end(self, event: ValEnd) -> None:
        if not event.ends_epoch:
            self._row(event)

    async def on_epoch_end(self, event: EpochEnd) -> None:
        self._row(event)

    async def flush(self) -> None:
        step, now = self._latest, monotonic()
        interval = FRAME_SECONDS if self._live else PLAIN_LINE_SECONDS
        if step is None or now - self._drawn < interval:
            return
        self._drawn, total = now, self._start.total_steps
        rate = (step.step - self._start.step) / (now - self._began)
        parts = [f"epoch {step.epoch}", f"step {step.step:,}" + (f"/{total:,}" if total else "")]
        parts.append(f"{rate:,.0f} steps/s" if rate >= 10 else f"{rate:.2g} steps/s")
        if total:
            parts.append(f"{timedelta(seconds=round(max(total - step.step, 0) / rate))} left")
        if batch := self._validating:
            parts.append(printable(f"{batch.split} batch {batch.batch}/{batch.batches or '?'}"))
        else:
            parts.append(brief(dict(islice(step.metrics.items(), SHOWN_METRICS))))
        if self._live:
            self._live.update(_bar(step.step, total, "  ".join(parts)), refresh=True)
        else:
            self._say("  ".join(parts))

    def _row(self, event: ValEnd | EpochEnd) -> None:
        self._validating = None
        cells = {"epoch": str(event.epoch), "step": f"{event.step:,}"}
        cells |= {printable(name): f"{value:.4g}" for name, value in event.metrics.items()}
        columns = self._columns if cells.keys() <= set(self._columns) else list(cells)
        widths = {name: max(len(name), 9) + 2 for name in columns}
        if not self._live or sum(widths.values()) > self._console.width:
            self._drawn = self._drawn if self._live else monotonic()
            self._say(f"epoch {event.epoch}  step {event.step:,}  {brief(event.metrics)}")
            return
        if columns != self._columns:
            self._columns = columns
            self._say("".join(name.rjust(width) for name, width in widths.items()), "bold")
        self._say("".join(cells.get(name, "").rjust(width) for name, width in widths.items()))

    def _say(self, line: str, style: str | None = None) -> None:
        if self._live:
            self._console.print(line, style=style, emoji=False, soft_wrap=True)
        else:
            say(line)

    def on_run_end(self, event: RunEnd) -> None:
        if self._console is None:
            return
        self._stop_drawing()
        where = f"step {event.step:,}, epoch {event.epoch}"
        idle = event.final and self._start.resumed and event.step == self._start.step
        if idle:
            say(f"This run had already ended at {where} ({printable(event.reason)}).")
            say("To start another, choose another folder or delete this one.")
        else:
            took = timedelta(seconds=round(monotonic() - self._began))
            say(f"Ended at {where}, after {took}: {printable(event.reason)}")
        for name, row in self._bests.rows.items():
            say(f"  best {brief({name: row[name]})} at epoch {row['epoch']}, step {row['step']:,}")
        if not idle:
            say(f"  time: {describe_waits(event.waits)}")

    def on_closed(self, event: Closed) -> None:
        self._stop_drawing()
        self._console = None

    def _stop_drawing(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None


def say(line: str) -> None:
    """Print a line whatever the terminal's encoding."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def describe_waits(waits: Mapping[str, float]) -> str:
    total = sum(waits.values()) or 1.0
    shown = [(name, seconds) for name, seconds in waits.items() if seconds / total >= 0.005]
    return printable(", ".join(f"{name} {s:.2f} s ({s / total:.0%})" for name, s in shown))


def _bar(done: int, total: int | None, words: str) -> Any:
    from rich.text import Text

    filled = min(20, 20 * done // total) if total else 0
    bar = [("━" * filled, "green"), ("─" * (20 - filled) + " ", "bright_black")] if total else []
    return Text.assemble(*bar, words, no_wrap=True, overflow="ellipsis")
