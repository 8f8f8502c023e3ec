"""Notices that a run has stalled, says so, and writes the stacks. It never ends the run."""

import asyncio
import contextlib
import sys
import time
import traceback
from collections import defaultdict
from datetime import datetime
from pathlib import Path

from trainbus._common import aio
from trainbus._common.files import STACKS, atomic_write
from trainbus._common.text import printable
from trainbus.engine import RunStart, Traits, Waiting
from trainbus.sinks.control.signals import SLOWEST_DISK
from trainbus.sinks.reports.record import LiveRecord
from trainbus.sinks.support import stacks
from trainbus.sinks.support.console import logger
from trainbus.sinks.support.silence import Silence

POLL_SECONDS = 0.5
MAX_STALLS = 20
TIMES_THE_LONGEST = 5
"""A stall is a pause this many times as long as the longest that the same phase has had."""
REGULAR_SECONDS, IRREGULAR_SECONDS = 30.0, 600.0
"""The shortest stall: in a phase that every step has, and in the first step or any other phase."""
REGULAR = ("loading", "stepping", "voting", "waiting")
COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")


class Stalls:
    """Watches the heartbeat from its own thread, and so costs the step nothing."""

    traits = Traits(expendable=True, fork_safe=True)

    def __init__(self, run_folder: Path, record: LiveRecord) -> None:
        self._path, self._record = run_folder / STACKS, record
        self._wait = Waiting(0, 0)
        stacks.prepare_workers()

    async def on_run_start(self, event: RunStart) -> None:
        if not event.rolled_back:
            self._all: list[dict[str, object]] = []
            self._watching = asyncio.create_task(self._watch(Silence()))

    def on_waiting(self, event: Waiting) -> None:
        self._wait = event

    async def _watch(self, silence: Silence) -> None:
        longest: dict[str, float] = defaultdict(float)
        stalled = False
        while True:
            await asyncio.sleep(POLL_SECONDS)
            phase, seconds = silence.phase, silence.seconds
            if silence.look():
                longest[phase] = max(longest[phase], seconds)
                if stalled:
                    stalled = False
                    logger.warning("The run goes on, after a stall of %.0f s.", seconds)
                    await self._note(None)
            elif not stalled and silence.seconds > REGULAR_SECONDS / 2 and _is_compiling():
                silence.seconds = 0.0
            elif not stalled and self._is_too_long(silence, longest[phase]):
                stalled = True
                await self._report(silence)

    def _is_too_long(self, silence: Silence, longest: float) -> bool:
        has_stepped = silence.beat is not None and silence.beat.waits["step"] > 0
        least = REGULAR_SECONDS if has_stepped and silence.phase in REGULAR else IRREGULAR_SECONDS
        if silence.phase == "waiting":
            uploads = "Mirror" in self._wait.writers
            least = IRREGULAR_SECONDS if uploads else least + self._wait.saving_bytes / SLOWEST_DISK
        return silence.seconds > max(least, TIMES_THE_LONGEST * longest)

    async def _report(self, silence: Silence) -> None:
        what = silence.waiting_for
        if silence.phase == "waiting" and self._wait.writers:
            what += f" ({' and '.join(self._wait.writers)})"
        words = f"The run has stalled: it has waited {silence.seconds:.0f} s for {what}."
        logger.warning("%s The stacks are in %s.", printable(words), printable(self._path))
        since, now = time.time() - silence.seconds, datetime.now().astimezone()
        # The stacks come first, so that they are there for whoever reads "stalled".
        with contextlib.suppress(OSError):
            text = await aio.once(stacks.all_stacks, silence.thread)
            text = f"{now.isoformat(timespec='seconds')} {words}\n\n{text}"
            await aio.once(atomic_write, self._path, text.encode(errors="backslashreplace"))
        await self._note({"since": since, "waiting_for": what})

    async def _note(self, stall: dict[str, object] | None) -> None:
        if stall:
            self._all = [*self._all[1 - MAX_STALLS :], stall]
        else:
            self._all[-1] = self._all[-1] | {"until": time.time()}
        with contextlib.suppress(OSError):  # The next note of the time writes it.
            await aio.once(self._record.add, {"stall": stall, "stalls": list(self._all)})


def _is_compiling() -> bool:
    """Whether `torch.compile` is at work. It may recompile at any step, as for a new shape."""
    frames = (each for top in sys._current_frames().values() for each in traceback.walk_stack(top))
    return any(frame.f_globals.get("__name__") in COMPILERS for frame, _ in frames)
