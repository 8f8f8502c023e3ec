"""Ends a process that hangs, so that whatever launched it can start it again."""

import faulthandler
import os
import threading

from trainbus._common import current_run
from trainbus._common.checks import require_positive
from trainbus.engine import RunStart
from trainbus.sinks.support import stacks
from trainbus.sinks.support.silence import Silence

SPARE_SECONDS = 5.0
"""How long the watchdog's own thread gets to end the process, before faulthandler does."""
STDERR = 2


class Watchdog:
    """Ends the process when the run has made no progress for a time.

    It writes the stacks of all threads and loader workers to stderr, and exits with status 1, so
    that a scheduler or `torchrun --max-restarts` restarts the job from its last checkpoint. Nothing
    more is saved. Each rank watches itself.

    If the stuck call holds the GIL, `faulthandler` ends the process five seconds later, without the
    workers' stacks. The watchdog takes over the timer of `faulthandler.dump_traceback_later`.

    Args:
        seconds: More than the longest fetch, step, compilation, validation batch, handler or wait
            for a writer. The handlers of `RunEnd` and `Closed` count too.

    Example:
        >>> from trainbus import Watchdog
        >>> result = trainer.attach(Watchdog(600)).fit(train_loader, epochs=2)
    """

    def __init__(self, seconds: float) -> None:
        require_positive("seconds", seconds)
        self._seconds = float(seconds)
        self._watching: tuple[threading.Thread, threading.Event] | None = None
        stacks.prepare_workers()

    def on_run_start(self, event: RunStart) -> None:
        if self._watching is None and current_run.after_closed(self._stop):
            self._set_timer()
            over = threading.Event()
            given = Silence(), over
            thread = threading.Thread(None, self._watch, "trainbus Watchdog", given, daemon=True)
            thread.start()
            self._watching = thread, over

    def _set_timer(self) -> None:
        """Restart faulthandler's timer, which runs on a C thread and needs no GIL."""
        faulthandler.dump_traceback_later(self._seconds + SPARE_SECONDS, exit=True, file=STDERR)

    def _watch(self, silence: Silence, over: threading.Event) -> None:
        while not over.wait(min(self._seconds / 10, 1.0)):
            if silence.look():
                self._set_timer()
            elif silence.seconds >= self._seconds:
                who = f"Rank {os.environ['RANK']}" if "RANK" in os.environ else "The run"
                try:
                    text = (
                        f"Watchdog: {who} has waited {self._seconds:g} s for "
                        f"{silence.waiting_for}, so this process ends.\n\n"
                        f"{stacks.all_stacks(silence.thread)}\n"
                    )
                    os.write(STDERR, text.encode(errors="backslashreplace"))
                finally:
                    os._exit(1)

    def _stop(self) -> None:
        if self._watching:
            (thread, over), self._watching = self._watching, None
            over.set()
            try:
                thread.join()
            finally:
                faulthandler.cancel_dump_traceback_later()
