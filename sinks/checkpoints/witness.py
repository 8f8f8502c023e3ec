"""Keeps the numbers of the step after a clean stop, and compares the resume with them."""

import contextlib
import json
import math
from collections.abc import Mapping
from pathlib import Path

from trainbus._common.files import atomic_write
from trainbus.engine import IterEnd, RunEnd, RunStart, publish
from trainbus.sinks.support.comparing import ResumeCompared, announce, kernels_or_unknown
from trainbus.sinks.support.verdict import Verdict

SUMMING_ERROR = 1e-12
"""A step's batches and ranks are averaged in another order than the witness's were."""


class Witness:
    """Its file is only a check, so a failure to write or read it is passed over."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / ".witness.json"
        self.expected: Mapping[str, float] = {}
        self._result: ResumeCompared | None = None

    def keep(self, end: RunEnd) -> None:
        if end.witness:
            with contextlib.suppress(OSError):
                length = self._start.steps_per_epoch
                record = {"step": end.step, "steps_per_epoch": length, "metrics": dict(end.witness)}
                atomic_write(self._path, json.dumps(record).encode())

    def read(self, start: RunStart) -> None:
        self._start, self.expected = start, {}
        if start.writes and not start.resumed:  # The file may be an earlier run's.
            with contextlib.suppress(OSError):
                self._path.unlink()
        elif start.writes and not start.pending:
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                record = json.loads(self._path.read_bytes())
                # With another batch size it is another step, and the resume says so itself.
                if (record["step"], record["steps_per_epoch"]) == (
                    start.step,
                    start.steps_per_epoch,
                ):
                    self.expected = {k: float(v) for k, v in dict(record["metrics"]).items()}

    def compare(self, event: IterEnd) -> None:
        """With the first step of the resume. Reading its metrics waits for the device, once."""
        expected, self.expected, start = self.expected, {}, self._start
        verdict: Verdict = {"steps": 0, "complete": True, "difference": None}
        for name, now in event.metrics.items():
            if (before := expected.get(name)) is None or "time" in name.split("/"):
                continue
            same = math.isclose(before, now, rel_tol=SUMMING_ERROR) or repr(before) == repr(now)
            verdict["steps"] = int(same)
            if not same:
                verdict["difference"] = {
                    "step": event.step,
                    "metric": name,
                    "before": before,
                    "now": now,
                    "cause": kernels_or_unknown(start),
                }
                break
        self._result = ResumeCompared(start.step, start.epoch, self._path, verdict)
        if verdict["difference"]:
            announce(verdict["difference"], start)

    async def report(self) -> None:
        result, self._result = self._result, None
        if result:
            await publish(result)
