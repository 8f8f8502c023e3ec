"""Turns signals into a stop that can be resumed."""

import functools
import inspect
import math
import signal
import threading
from time import monotonic
from typing import Any

from trainbus._common import current_run
from trainbus._common.platform import STOP_SIGNALS
from trainbus.engine import (
    Abort,
    Closed,
    EpochEnd,
    IterEnd,
    RunEnd,
    RunStart,
    Stop,
    ValBatch,
    Waiting,
)
from trainbus.sinks.control import forks
from trainbus.sinks.control.stuck_signals import StuckSignals

GRACE_SECONDS = 10.0
SLOWEST_DISK = 5e6
"""In bytes per second. After a signal, a checkpoint also gets the time that such a disk needs."""


class StopOnSignal:
    """Turns SIGTERM, SIGHUP, SIGUSR1 and Ctrl-C into a stop that can be resumed.

    The current step finishes, a validation is abandoned, and the run saves and lets its writers
    finish. `fit` then raises `KeyboardInterrupt`, or `SystemExit(128 + signal)`. A second Ctrl-C
    aborts at once.

    The run gives up on a stuck writer after ten seconds, or longer for a large checkpoint. If the
    step is stuck, a warning says so, and the same signal again ends the process without saving.

    A handler that the script had set for the signal is called after the save. A forked process gets
    the script's handlers back.

    Python delivers signals to the main thread only, so on another thread this does nothing.

    Example:
        >>> from trainbus import Checkpoints, StopOnSignal
        >>> trainer = trainer.attach(StopOnSignal(), Checkpoints("checkpoints"))
        >>> result = trainer.fit(train_loader, epochs=2)
    """

    def __init__(self) -> None:
        self._stops = {
            n: Stop(f"received {n.name}", final=False, witness=n != signal.SIGINT)
            for n in STOP_SIGNALS
        }
        self._old_handlers: dict[signal.Signals, Any] = {}
        self._stuck: StuckSignals | None = None
        self._heard: list[signal.Signals] = []
        self._received: signal.Signals | None = None
        self._received_at = self._interrupted_at = math.inf
        self._told_of_wait_at, self._gives_up_now = -math.inf, False

    def on_run_start(self, event: RunStart) -> None:
        if event.rolled_back:
            return
        self._received, self._received_at, self._interrupted_at = None, math.inf, math.inf
        # If two of these are attached, the first one takes the signals.
        taken = isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), type(self))
        if threading.current_thread() is threading.main_thread() and not taken:
            under_nohup = [n for n in self._stops if n.name == "SIGHUP" and _is_ignored(n)]
            wanted = self._stops.keys() - under_nohup
            self._old_handlers = {n: signal.signal(n, self._receive) for n in wanted}
            forks.undo_in_children(self._receive, self._old_handlers)
            self._stuck = StuckSignals(wanted)

    def _receive(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            # Launchers forward the terminal's Ctrl-C, so one key press can arrive twice.
            if monotonic() - self._interrupted_at > 0.05:
                self._received, self._heard = None, []
                raise Abort
            self._interrupted_at = monotonic()
        self._heard.append(signal.Signals(number))
        self._received = self._received or signal.Signals(number)
        self._received_at = min(self._received_at, monotonic())
        if number == signal.SIGINT and monotonic() - self._told_of_wait_at < 1:
            self._gives_up_now = True

    def on_iter_end(self, event: IterEnd | ValBatch | EpochEnd) -> Stop | None:
        return None if self._received is None else self._stops[self._received]

    on_val_batch = on_val_end = on_epoch_end = on_iter_end

    def on_waiting(self, event: Waiting) -> Stop | None:
        """Give up on the writers after a Ctrl-C during the wait, or once a signal's time is up."""
        self._told_of_wait_at, at_once, self._gives_up_now = monotonic(), self._gives_up_now, False
        waited = min(event.seconds, monotonic() - self._received_at)
        if self._received and (
            at_once or waited > GRACE_SECONDS + event.saving_bytes / SLOWEST_DISK
        ):
            return self._stops[self._received]
        return None

    def on_run_end(self, event: RunEnd) -> None:
        for number, stop in self._stops.items():
            if stop.reason in event.reason:  # Perhaps another rank received it.
                self._received = number

    def on_closed(self, event: Closed) -> None:
        stuck, self._stuck = self._stuck, None
        if stuck:
            stuck.close()
        while self._old_handlers:
            number, handler = self._old_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
            is_users = callable(handler) and handler is not signal.default_int_handler
            if is_users and number in (*self._heard, self._received):
                # It may requeue the job, which ends this process. So the mirror goes first.
                current_run.after_closed(functools.partial(handler, number, inspect.currentframe()))
        received, self._received, self._heard = self._received, None, []
        if received == signal.SIGINT:
            raise KeyboardInterrupt
        if received is not None:
            raise SystemExit(128 + received)


def _is_ignored(number: signal.Signals) -> bool:
    return signal.getsignal(number) == signal.SIG_IGN
