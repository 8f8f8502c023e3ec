"""The run's end of `trainbus profile`: it records some steps. `trace.py` reads the result."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import torch

from trainbus._common import torch_private
from trainbus._common.files import atomic_path
from trainbus.engine import heartbeat
from trainbus.sinks.live.trace import RANGES, trace_path
from trainbus.sinks.support import packages


class Profile:
    """For the training thread, since torch's profiler records the thread that starts it.

    It hooks no module and no optimizer, which could make `torch.compile` compile anew.

    Args:
        answer: Gets the first step that was recorded, and what went wrong, if anything did.
    """

    def __init__(
        self, run_folder: Path, steps: int, answer: Callable[[int, str | None], None]
    ) -> None:
        self._folder, self._wanted, self._answer = run_folder, steps, answer
        self._profiler: torch.profiler.profile | None = None
        self._recording, self._range = contextlib.ExitStack(), contextlib.ExitStack()
        self._first, self._steps, self._phase = 0, 0, "handling"

    def after_step(self, step: int) -> bool:
        """Call this after each step. Returns whether the profile needs another step."""
        if self._profiler is None:
            self._start(step + 1)
        else:
            self._steps += 1
            if self._steps == self._wanted:
                self.end()
        return self._profiler is not None

    def _start(self, first: int) -> None:
        self._first, beat = first, heartbeat()
        if beat is None or torch_private.is_profiling():
            return self._answer(first, "its script is running a profiler of its own")
        try:
            with packages.keeping_random_state():  # The profiler imports much on first use.
                self._profiler = self._recording.enter_context(torch.profiler.profile())
        except Exception as error:
            return self._answer(first, f"the profiler did not start: {error!r}")
        self._recording.push(self._range)
        self._recording.enter_context(beat.following(self._enter))

    def _enter(self, phase: str) -> None:
        if phase == self._phase or self._profiler is None:
            return
        self._range.close()
        if "validating" in (phase, self._phase):  # A whole validation might not fit in memory.
            self._profiler.toggle_collection_dynamic(
                phase != "validating", self._profiler.activities
            )
        self._phase = phase
        if phase in RANGES:
            self._range.enter_context(torch.profiler.record_function(RANGES[phase]))

    def end(self) -> None:
        """Stop, and write the steps so far. No failure here may end the run."""
        self._enter("handling")
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        problem = None if self._steps else "it ended before it had made another step"
        try:
            profiler.add_metadata_json("trainbus_steps", str(self._steps))
            self._recording.close()
            if self._steps:
                with atomic_path(trace_path(self._folder, self._first)) as partial:
                    profiler.export_chrome_trace(str(partial))
        except Exception as error:
            problem = f"the profile was not written: {error!r}"
        self._answer(self._first, problem)
