"""What a person sees while a run goes on."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import islice
from time import monotonic
from typing import Any

from trainbus._common.text import brief, pace, printable
from trainbus.engine import Closed, EpochEnd, IterEnd, RunEnd, RunStart, Traits, ValBatch, ValEnd
from trainbus.sinks.control.monitor import Bests, Monitor
from trainbus.sinks.support import packages, timing
from trainbus.sinks.support.console import describe_best, output_failed, say, table_lines

with packages.keeping_random_state():
    from rich.cells import cell_len
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Column, Table
    from rich.text import Text

FRAME_SECONDS = 0.2
PLAIN_LINE_SECONDS = 10.0
SHOWN_METRICS, ROW_METRICS = 6, 12


class Progress:
    """A bar, a table row for each epoch and validation, and a closing summary.

    Piped, it prints plain lines. It draws in the background and may skip frames.
    The summary is printed on the training thread, once the run is over. If the output is closed, it
    warns once and the run goes on.

    Args:
        best: A `Monitor`, or several. The summary gives the best value of each.

    Example:
        >>> from trainbus import Monitor, Progress
        >>> progress = Progress(best=Monitor("val/acc", "max"))
        >>> result = trainer.attach(progress).fit(train_loader, epochs=2, evals=evals)
    """

    traits = Traits(expendable=True, fork_safe=True)

    def __init__(self, *, best: Monitor | Iterable[Monitor] = ()) -> None:
        self._bests = Bests(best, expendable=True)
        self.subscribers = (self._bests,) if self._bests.monitors else ()
        self._started = False
        self._live: Live | None = None
        self._in_notebook, self._bar_width = False, 0
        self._earlier: Sequence[Mapping[str, Any]] = ()

    async def on_run_start(self, event: RunStart) -> None:
        if event.rolled_back:
            return
        self._start, self._began, self._drawn = event, monotonic(), monotonic()
        self._stopwatch = timing.Stopwatch(event)
        self._latest: IterEnd | None = None
        self._validating: ValBatch | None = None
        self._columns: list[str] = []
        self._started, self._steps_made = True, 0
        if event.resumed:
            say(f"Resuming at step {event.step:,}, in epoch {event.epoch}.")
        # In a notebook rich would draw HTML, which is not safe from a background thread.
        self._in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
        with self._drawing():
            console = Console(file=sys.stdout, force_jupyter=False)
            if console.is_interactive and sys.stdout.isatty():
                self._live = Live(console=console, auto_refresh=False, transient=True)
                self._live.start()

    async def on_attempt_opened(self, event: timing.AttemptOpened) -> None:
        self._earlier = event.earlier

    async def on_iter_end(self, event: IterEnd) -> None:
        self._latest, self._validating = event, None
        self._steps_made += 1

    async def on_val_batch(self, event: ValBatch) -> None:
        self._validating = event

    async def on_val_end(self, event: ValEnd) -> None:
        if not event.ends_epoch:
            self._row(event)

    async def on_epoch_end(self, event: EpochEnd) -> None:
        self._row(event)

    async def flush(self) -> None:
        step, now = self._latest, monotonic()
        interval = FRAME_SECONDS if self._live or self._in_notebook else PLAIN_LINE_SECONDS
        if step is None or now - self._drawn < interval:
            return
        self._drawn, total = now, self._start.total_steps
        rate = self._steps_made / (now - self._began)
        parts = [f"epoch {step.epoch}", f"step {step.step:,}" + (f"/{total:,}" if total else "")]
        parts += pace(rate, step.step, total)
        if batch := self._validating:
            parts.append(printable(f"{batch.split} batch {batch.batch}/{batch.batches or '?'}"))
        else:
            parts.append(brief(dict(islice(step.metrics.items(), SHOWN_METRICS))))
        if self._live:
            with self._drawing():
                self._live.update(_bar(step.step, total, "  ".join(parts)), refresh=True)
        elif self._in_notebook:
            filled = 20 * step.step // total if total else 0
            self._overwrite("  ".join(["━" * filled + "·" * (20 - filled)] * bool(total) + parts))
        else:
            say("  ".join(parts))

    def _overwrite(self, line: str) -> None:
        """A notebook draws a line again after a carriage return, as a terminal does."""
        if line or self._bar_width:
            with self._drawing():
                print(f"\r{line:<{self._bar_width}}", end="" if line else "\r", flush=True)
            self._bar_width = len(line)

    def _row(self, event: ValEnd | EpochEnd) -> None:
        self._validating = None
        # The parts of a score, such as one for each class, come last.
        names = sorted(event.metrics, key=lambda name: name.count("/"))[:ROW_METRICS]
        metrics = {name: event.metrics[name] for name in names}
        more = len(event.metrics) - len(names)
        plain = f"epoch {event.epoch}  step {event.step:,}  {brief(metrics)}"
        plain += f"  and {more:,} more" * bool(more)
        if not self._live:
            self._overwrite("")
            self._drawn = monotonic()
            say(plain)
            return
        cells = {"epoch": str(event.epoch), "step": f"{event.step:,}"}
        cells |= {name: f"{value:.4g}" for name, value in metrics.items()}
        columns = self._columns if cells.keys() <= set(self._columns) else list(cells)
        header, row = table_lines([columns, [cells.get(c, "") for c in columns]], "right", 9)
        console = self._live.console
        with self._drawing():
            if cell_len(header) > console.width:
                row = plain
            elif columns != self._columns:
                self._columns = columns
                console.print(Text(header, "bold"))
            console.print(Text(row), soft_wrap=True)

    def on_run_end(self, event: RunEnd) -> None:
        if not self._started:
            return
        self._stop_drawing()
        self._overwrite("")
        where = f"step {event.step:,}, epoch {event.epoch}"
        idle = event.final and self._start.resumed and event.step == self._start.step
        if idle:
            say(f"This run had already ended at {where} ({printable(event.reason)}).")
            more = "raise its limit" if event.reason == "finished" else "pass fit(..., reopen=True)"
            say(f"To go on, {more}. To start another, choose another folder or delete this one.")
        else:
            took = timedelta(seconds=round(monotonic() - self._began))
            say(f"Ended at {where}, after {took}: {printable(event.reason)}")
        for name, row in self._bests.rows.items():
            value, step = event.best.get(name, (row[name], row["step"]))
            words = f"{brief({name: value})} at step {step:,}"
            say(f"  best {describe_best(name, row) if step == row['step'] else words}")
        spent = self._stopwatch.spent(event, self._earlier)
        if spent.remedy and not (idle or event.failed or event.ruined):
            say(f"  time: {spent}")
            say(f"  {spent.remedy}")

    def on_closed(self, event: Closed) -> None:
        self._stop_drawing()
        self._started, self._earlier = False, ()
        timing.fit_has_ended()

    @contextlib.contextmanager
    def _drawing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            self._stop_drawing()
            output_failed(error)

    def _stop_drawing(self) -> None:
        live, self._live = self._live, None
        if live:
            with self._drawing():
                live.stop()


def _bar(done: int, total: int | None, words: str) -> Table | Text:
    text = Text(words, no_wrap=True, overflow="ellipsis")
    if not total:
        return text
    line = Table.grid(Column(width=20), Column(ratio=1), padding=(0, 1), expand=True)
    line.add_row(ProgressBar(total, done, complete_style="green"), text)
    return line
