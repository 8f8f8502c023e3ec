"""Answers a signal that the loop cannot act on, since its step does not end.

Python runs a signal's handler only between two bytecodes of the main thread, so never while that
thread waits inside torch for a device or a rank. But Python writes the signal's number to the
wakeup socket at once, and a thread here reads that socket.
"""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Collection
from time import monotonic

from trainbus.sinks.support.console import logger
from trainbus.sinks.support.silence import Silence

SAY_SECONDS, END_SECONDS = 2.0, 5.0
"""How long the run must have stood still before the warning, and before a second signal ends it."""
ECHO_SECONDS = 0.5
"""Launchers forward signals, so one signal can arrive twice within this time."""

_sockets: set[int] = set()


class StuckSignals:
    """Listens for signals. Create it in a `def` handler on the main thread, and close it there."""

    def __init__(self, numbers: Collection[int]) -> None:
        self._numbers, self._silence = numbers, Silence()
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        _sockets.add(self._writer.fileno())
        self._outer = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        self._thread = threading.Thread(target=self._listen, name="trainbus signals", daemon=True)
        self._thread.start()

    def _listen(self) -> None:
        arrivals: dict[int, float] = {}  # When each signal came, or the run last advanced.
        said, repeated = False, 0
        while True:
            self._reader.settimeout(0.1 if arrivals else None)
            try:
                if not (data := self._reader.recv(64)):
                    return
            except TimeoutError:
                data = b""
            if self._outer != -1 and data:  # Such as asyncio's, which needs them too.
                with contextlib.suppress(OSError):
                    os.write(self._outer, data)
            # `StopOnSignal` has its own answer to a writer that is stuck.
            if self._silence.look() or self._silence.phase in ("waiting", "ending"):
                arrivals, repeated = dict.fromkeys(arrivals, monotonic()), 0
                self._silence.seconds = 0.0
            for number in (each for each in data if each in self._numbers):
                again = monotonic() - arrivals.setdefault(number, monotonic()) > ECHO_SECONDS
                if again and number != signal.SIGINT:  # That must not end a notebook's kernel.
                    repeated = number
            if arrivals and not said and self._silence.seconds >= SAY_SECONDS:
                said = True
                self._say(signal.Signals(next(iter(arrivals))))
            if repeated and self._silence.seconds >= END_SECONDS:
                name = signal.Signals(repeated).name
                logger.warning("Received %s again, so the process ends without saving.", name)
                os._exit(128 + repeated)

    def _say(self, number: signal.Signals) -> None:
        logger.warning(
            "Received %s. The run will save and stop, but it is still waiting for %s. %s again to "
            "end it without saving.",
            number.name,
            self._silence.waiting_for,
            "Press Ctrl-C" if number == signal.SIGINT else f"Send {number.name}",
        )

    def close(self) -> None:
        if (current := signal.set_wakeup_fd(self._outer)) != self._writer.fileno():
            signal.set_wakeup_fd(current)  # The program has set one of its own since.
        _sockets.discard(self._writer.fileno())
        with self._reader, self._writer:
            self._writer.shutdown(socket.SHUT_WR)  # Closing would not do: workers have copies.
            self._thread.join()


def _forget_in_child() -> None:
    """Unset the wakeup socket, or a signal to a forked process would seem to be the run's."""
    if _sockets and (current := signal.set_wakeup_fd(-1)) not in _sockets:
        signal.set_wakeup_fd(current)
    _sockets.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
