"""Writes the record of the steps, and compares the steps that are made again with it."""

import contextlib
import math
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

from trainbus._common import claims, steps
from trainbus._common.files import STEPS, atomic_copy
from trainbus._common.steps import Header, Row
from trainbus.engine import (
    Changed,
    Event,
    IterEnd,
    ResumeWarning,
    RunEnd,
    RunStart,
    Traits,
    publish,
)
from trainbus.sinks.support import changes
from trainbus.sinks.support.console import logger
from trainbus.sinks.support.verdict import Cause, Difference, Verdict, describe_difference

PROGRESS_SECONDS = 5.0
"""How often an unfinished comparison reports how far it has come."""
_announced: dict[str, RunStart] = {}
"""The latest `RunStart` whose difference was reported, so that two records warn only once."""


@dataclass(frozen=True)
class ResumeCompared(Event):
    """The verdict on a resume so far. The step is that of its checkpoint."""

    record: Path
    verdict: Verdict


class StepRecord:
    """Records each step. The file is only a check, so it is not synced, and errors are ignored."""

    def __init__(self, checkpoints: Path) -> None:
        self._path = checkpoints / STEPS
        self.traits = Traits(fork_safe=True, steps=self._path)
        self._new: list[bytes] = []
        self._valid_until = math.inf
        """The rows after this step are outdated. They must be cut off before any is written."""

    async def on_run_start(self, event: RunStart) -> None:
        await self.flush()
        self._start, self._written, self._earlier = event, event.step, dict[int, Row]()
        last_change = max(_turning_points(event), default=0)
        self._header = Header(event.steps_per_epoch or 0, event.total_steps or 0, last_change)
        self._before = self._header
        self._valid_until = event.step  # In case the record cannot be read.
        with contextlib.suppress(OSError):
            if parents := changes.in_parent(event, self._path):  # A fork shares its first steps.
                atomic_copy(parents, self._path)
            found = steps.read_header(self._path) if event.resumed else None
            self._before = before = found or self._header
            # After any of these steps, the run is expected to differ from the record.
            ends = [changes.first_bad_step(event) - 1 if found else 0]
            ends += [x.step for x in event.pending if x.kind in ("settings", "fork")]
            ends += [x for n, x in _turning_points(event).items() if n > before.last_change]
            ends += [event.step] * (before.steps_per_epoch != self._header.steps_per_epoch)
            self._valid_until = min(ends)
            self._cut()
            self._earlier = steps.read_rows(self._path, event.step)
        self._verdict: Verdict = {"steps": 0, "complete": not self._earlier, "difference": None}
        if tolerance := steps.tolerance_on(event.device):
            self._verdict["tolerance"] = tolerance
        await self._report()

    async def on_changed(self, event: Changed) -> None:
        if event.kind == "lr":
            self._header = self._header._replace(last_change=event.number)
            await self._end_comparison(event.step)

    async def on_iter_end(self, event: IterEnd) -> None:
        row = steps.row_of(event.metrics, event.samples, event.rates)
        if self._earlier:
            await self._compare(event, row)
        self._new.append(steps.ROW.pack(*row))

    async def _compare(self, event: IterEnd, now: Row) -> None:
        verdict, before = self._verdict, self._earlier.pop(event.step, None)
        if before and (difference := self._difference(event, before, now)):
            verdict["difference"] = difference
            await self._end_comparison(event.step - 1)
            return self._announce(difference)
        if before and steps.NO_LOSS not in (before.loss, now.loss):
            verdict["steps"] += 1
        if not self._earlier:
            await self._end_comparison(event.step - 1)

    def _difference(self, event: IterEnd, before: Row, now: Row) -> Difference | None:
        tolerance = self._verdict.get("tolerance", 0.0)
        cause: Cause = "unknown"
        if before.samples != steps.WITNESS and before.has_other_rate(now):
            name, values = "lr", (float(f"{before.rate:.7g}"), float(f"{now.rate:.7g}"))
            cause = "length" if self._before.total_steps != self._header.total_steps else cause
        elif before.has_other_loss(now, tolerance):
            name, values = " + ".join(steps.loss_names(event.metrics)), (before.loss, now.loss)
            if before.has_other_samples(now):
                cause = "samples"
            elif tolerance and event.step > self._start.step + 1:  # Rounding has had time to grow.
                cause = "kernels"
        else:
            return None
        return Difference(
            step=event.step, metric=name, before=values[0], now=values[1], cause=cause
        )

    def _announce(self, difference: Difference) -> None:
        start = self._start
        is_told, _announced["start"] = _announced.get("start") is start, start
        what = "roll-back to" if start.rolled_back else "resume from"
        words = f"The {what} step {start.step} {describe_difference(difference)}."
        if not is_told and difference["cause"] in ("kernels", "length"):
            logger.warning("%s", words)
        elif not is_told:
            warnings.warn(
                f"{words} Put all that changes during a run into Engine(state=...) or a "
                "subscriber's state_dict; verify_resume helps to find it.",
                ResumeWarning,
                stacklevel=1,
            )

    async def _end_comparison(self, last_step: int) -> None:
        """Stop comparing, and delete the record's rows after that step."""
        self._earlier, self._valid_until = {}, min(self._valid_until, last_step)
        with contextlib.suppress(OSError):
            self._cut()
        if not self._verdict["complete"]:
            self._verdict["complete"] = True
            await self._report()

    async def _report(self) -> None:
        start, self._reported = self._start, (self._verdict["steps"], time.monotonic())
        if start.resumed and not start.rolled_back:
            await publish(ResumeCompared(start.step, start.epoch, self._path, self._verdict.copy()))

    def _cut(self) -> None:
        """Delete the outdated rows, if there are any, and write the header."""
        if self._valid_until == math.inf:
            return
        claims.require_own(self._path)
        self._path.touch()
        with self._path.open("r+b") as file:
            file.truncate(min(file.seek(0, 2), steps.offset_after(int(self._valid_until))))
            file.seek(0)
            file.write(steps.HEADER.pack(steps.MAGIC, *self._header))
        self._valid_until = math.inf

    async def flush(self) -> None:
        if not self._new:
            return
        new, self._new, after = self._new, [], self._written
        self._written += len(new)
        with contextlib.suppress(OSError):
            self._cut()
            claims.require_own(self._path)
            with self._path.open("r+b") as file:
                file.seek(steps.offset_after(after))
                file.write(b"".join(new))
        count, at = self._reported
        if self._earlier and (not count or time.monotonic() - at > PROGRESS_SECONDS):
            await self._report()

    async def on_run_end(self, event: RunEnd) -> None:
        if event.witness and not self._earlier and self._written + len(self._new) == event.step:
            loss = steps.row_of(event.witness, 0, {}).loss
            self._new.append(steps.ROW.pack(loss, steps.WITNESS, 0.0))
        await self.flush()
        if self._earlier and event.final:
            await self._end_comparison(event.step)
        elif self._earlier:
            await self._report()


def _turning_points(start: RunStart) -> dict[int, int]:
    """For each roll-back and change of the rates, by its number: the last step it leaves alone."""
    return {
        each.number: each.details["first"] - 1 if each.kind == "rollback" else each.step
        for each in start.journal
        if each.kind in ("lr", "rollback")
    }
