"""The metrics of several ranks, which are joined in the background."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from engine.events import IterEnd
from engine.metrics.buffer import MetricBuffer, require_thread
from engine.metrics.values import Reading, tensors_in
from engine.runtime.channel import Gather, Share
from engine.runtime.collectives import Collectives
from engine.runtime.device import Device
from engine.runtime.timers import Timers


class SharedMetrics(MetricBuffer):
    """Each step's numbers leave the device at once, without a sync.

    The channel's thread can then hand them to another rank at any time. If it had to ask the device
    for them, it could queue behind an all-reduce that waits for the very rank which is asking.
    """

    def __init__(
        self, device: Device, ranks: Collectives, timers: Timers, on_arrival: Callable[[], None]
    ) -> None:
        super().__init__(device, timers, on_arrival)
        self._ranks, self._always_late, self._running = ranks, True, False
        self._on_host: dict[int, Callable[[], list[Reading]]] = {}
        """For each held step, what waits for its readings."""
        self._shared: deque[list[dict[int, list[Reading]] | None]] = deque()
        """Each rank's readings by step, as the channel's thread leaves them."""

    def record(
        self, step: int, epoch: int, readings: list[Reading], rates: dict[str, Any]
    ) -> IterEnd:
        places = tensors_in((*readings, (rates, {})))
        scalars = [part[name] for part, name in places]
        copies, arrived = self._device.copy_to_host(scalars) if scalars else ([], None)

        def on_host() -> list[Reading]:
            if arrived:
                arrived()
            for (part, name), scalar in zip(places, copies, strict=True):
                part[name] = float(scalar)
            return readings

        self._on_host[step] = on_host
        return super().record(step, epoch, readings, rates)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._ranks.offering(self._offer):
            self._running = True
            try:
                yield
            finally:
                self._running = False  # After a failure, no other rank would answer.

    def _offer(self) -> Share:
        held = self._on_host.copy()

        def share(gather: Gather) -> None:
            self._shared.append(gather({step: on_host() for step, on_host in held.items()}))

        return share

    def receive(self) -> None:
        """Complete the events whose numbers have come from every rank."""
        while self._shared:
            by_rank = [each or {} for each in self._shared.popleft()]
            while self._held and all(self._held[0][0].step in each for each in by_rank):
                event, _, rates = self._held.pop(0)
                del self._on_host[event.step]
                self._complete(event, (r for each in by_rank for r in each[event.step]), rates)
            self._sent_at = monotonic()
            self._on_arrival()

    def flush(self) -> None:
        mark = self._timers.mark()
        self._ranks.share_metrics(early=False)
        self._timers.charge("metrics", mark)
        self.receive()

    def when_arrived(self, callback: Callable[[], None]) -> None:
        """The ranks meet here in any case, so this waits for the numbers."""
        self.flush()
        callback()

    def _fetch(self) -> None:
        require_thread(self._thread)
        if self._running:
            self._ranks.share_metrics(early=True)
            self.receive()
