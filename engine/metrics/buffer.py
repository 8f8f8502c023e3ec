"""Brings each step's numbers to the host in batches, and keeps the epoch's means.

A step whose numbers are on the device is held back. Now and then the held
steps are sent off in one transfer, and the transfer before it, long since finished, is received.
Only then do the writers get those steps' events, so neither they nor the loop wait for the device.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from threading import get_ident
from time import monotonic
from typing import Any

from trainbus._common.trees import ReadOnlyDict
from trainbus.engine.events import IterEnd
from trainbus.engine.metrics.values import (
    DeviceValues,
    Reading,
    Sums,
    merge,
    of_all_ranks,
    places_of_tensors,
)
from trainbus.engine.ranks.collectives import Collectives, Gather, Share
from trainbus.engine.runtime.device import Device
from trainbus.engine.timers import Timers

BATCH_STEPS = 16
BATCH_SECONDS = 0.5


class PendingMetrics(Mapping[str, float]):
    """Numbers on their way to the host. Reading them early fetches them, and waits."""

    def __init__(self, fetch: Callable[[], None]) -> None:
        self._fetch = fetch
        self._numbers: dict[str, float] | None = None

    @property
    def ready(self) -> bool:
        return self._numbers is not None

    def receive(self, numbers: dict[str, float]) -> None:
        self._numbers = numbers
        del self._fetch

    def _get(self) -> dict[str, float]:
        if self._numbers is None:
            self._fetch()
        if self._numbers is None:
            raise RuntimeError("These metrics never reached the host: the run failed first.")
        return self._numbers

    def __getitem__(self, name: str) -> float:
        return self._get()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._get())

    def __len__(self) -> int:
        return len(self._get())

    def __reduce__(self) -> tuple[type, tuple[dict[str, float]]]:
        return ReadOnlyDict, (self._get(),)

    def __repr__(self) -> str:
        return repr(self._numbers) if self.ready else "<not on the host yet>"


Held = tuple[Any, list[Reading], dict[str, Any]]
"""A step's event, the readings of its micro-batches, and its learning rates."""
Own = tuple[list[Reading], int]
"""One rank's readings of a step, and the hash of its batches."""


class MetricBuffer:
    """Buffers metrics for the training thread. Calls `on_arrival` when events get their numbers."""

    def __init__(self, device: Device, timers: Timers, on_arrival: Callable[[], None]) -> None:
        self._device, self._timers = device, timers
        self._on_arrival, self._thread = on_arrival, get_ident()
        self.epoch = Sums()
        self.on_not_finite: Callable[[int, Mapping[str, float]], None] = lambda step, values: None
        self.on_step: Callable[[Mapping[str, float]], None] | None = None
        """Called with each step's numbers, once they are on the host."""
        self._always_late = device.where.type != "cpu"
        self.held: list[Held] = []
        """The steps whose transfer has not been started."""
        self._sent: list[Held] = []
        self._places: list[tuple[dict[str, Any], str]] = []
        self._arrive: Callable[[], list[float]] = list
        self._sent_at = monotonic()
        self._callbacks: list[Callable[[], None]] = []
        """What is to be done as soon as the steps in `_sent` have arrived."""

    def running(self) -> contextlib.AbstractContextManager[None]:
        """A context that the loop runs in."""
        return contextlib.nullcontext()

    def record(
        self, step: int, epoch: int, readings: list[Reading], rates: dict[str, Any], samples: int
    ) -> IterEnd:
        late = self._always_late or bool(self.held or self._sent)
        for values, _ in readings:
            late = late or type(values) is DeviceValues
        if late:
            pending = (PendingMetrics(self._fetch) for _ in range(3))
            event = IterEnd(step, epoch, *pending, samples=samples)
            self.held.append((event, readings, rates))
            return event
        values, counts = readings[0]
        if len(readings) > 1 or 0 in counts.values():
            values, counts = merge(readings)
        self._add(step, values, counts)
        numbers = ReadOnlyDict(values), ReadOnlyDict(counts), ReadOnlyDict(rates)
        return IterEnd(step, epoch, *numbers, samples=samples)

    def _add(self, step: int, values: Mapping[str, float], counts: Mapping[str, float]) -> None:
        if not self.epoch.add(values, counts):
            self.on_not_finite(step, values)
        if self.on_step:
            self.on_step(values)

    def last_arrived(self, step: int) -> int:
        """The last step whose numbers are on the host, when `step` is the latest that was made."""
        waiting = self._sent or self.held
        return int(waiting[0][0].step) - 1 if waiting else step

    def transfer_due(self) -> bool:
        return bool(self.held) and (
            bool(self._callbacks)
            or len(self.held) >= BATCH_STEPS
            or monotonic() - self._sent_at > BATCH_SECONDS
        )

    def when_arrived(self, callback: Callable[[], None]) -> None:
        """Call back when all steps so far are in `epoch`, and no later one is. It makes no sync.

        That is after the next step has been queued, so the device has work meanwhile.
        """
        if self.held:
            self.start_transfer()
        if self._sent:
            self._callbacks.append(callback)
        else:
            callback()

    def close_epoch(
        self, keep: Callable[[dict[str, float]], dict[str, float]]
    ) -> Mapping[str, float]:
        """Start a new epoch's sums. Returns `keep(means)` for the epoch that has ended."""
        scores = PendingMetrics(self._fetch)

        def close() -> None:
            scores.receive(keep(self.epoch.means()))
            self.epoch.sums.clear()

        self.when_arrived(close)
        return ReadOnlyDict(scores) if scores.ready else scores

    def start_transfer(self, charge: bool = True) -> None:
        """Receive the last transfer and start the next."""
        mark = self._timers.mark()
        self._receive(charge)
        self._sent, self.held, self._sent_at = self.held, [], monotonic()
        self._places = places_of_tensors(
            reading for _, readings, rates in self._sent for reading in (*readings, (rates, {}))
        )
        scalars = [part[name] for part, name in self._places]
        self._arrive = self._device.download(scalars) if scalars else list
        if charge:
            self._timers.charge("metrics", mark)
        self._on_arrival()

    def flush(self) -> None:
        """Bring every step's numbers to the host: a device sync. All ranks must call it."""
        self._flush()

    def _flush(self, charge: bool = True) -> None:
        while self.held or self._sent:
            self.start_transfer(charge)

    def _fetch(self) -> None:
        require_thread(self._thread)
        self._flush(charge=False)  # The time counts for the handler that asked.

    def _receive(self, charge: bool) -> None:
        sent, self._sent = self._sent, []
        if not sent:
            return
        mark, numbers = self._timers.mark(), self._arrive()
        if charge and self._always_late:  # The device is busy meanwhile, so no time is lost.
            self._timers.charge("device", mark)
        for (part, name), number in zip(self._places, numbers, strict=True):
            part[name] = number
        for event, readings, rates in sent:
            self._complete(event, readings, rates)
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()

    def _complete(self, event: Any, readings: Iterable[Reading], rates: dict[str, Any]) -> None:
        values, counts = merge(readings)
        self._add(event.step, values, counts)
        event.counts.receive(counts)
        event.rates.receive(rates)
        event.metrics.receive(values)


def require_thread(training: int) -> None:
    if get_ident() != training:
        raise RuntimeError("Until `event.ready`, only the training thread may read its metrics.")


class SharedMetrics(MetricBuffer):
    """The buffer for several ranks. Each step's numbers leave the device at once, with no sync.

    The channel's thread can then hand them to another rank at any time. If it had to ask the device
    for them, it could queue behind an all-reduce that waits for the very rank which is asking.
    """

    def __init__(
        self,
        device: Device,
        ranks: Collectives,
        timers: Timers,
        on_arrival: Callable[[], None],
        in_batch_order: bool,
    ) -> None:
        super().__init__(device, timers, on_arrival)
        self._in_batch_order = in_batch_order
        self._ranks, self._always_late, self._running = ranks, True, False
        self._on_host: dict[int, Callable[[], Own]] = {}
        """For each held step, a function that waits for its readings."""
        self._shared: deque[list[dict[int, Own] | None]] = deque()
        """Each rank's readings by step, as the channel's thread leaves them."""

    def record(
        self, step: int, epoch: int, readings: list[Reading], rates: dict[str, Any], samples: int
    ) -> IterEnd:
        places = places_of_tensors((*readings, (rates, {})))
        scalars = [part[name] for part, name in places]
        copies, arrived = self._device.copy_to_host(scalars) if scalars else ([], None)

        def on_host() -> Own:
            if arrived:
                arrived()
            for (part, name), scalar in zip(places, copies, strict=True):
                part[name] = float(scalar)
            return readings, samples

        self._on_host[step] = on_host
        event = super().record(step, epoch, readings, rates, samples)
        if self._in_batch_order and self._device.where.type == "cpu":
            self.flush()  # One process has its numbers at once, and a guard stops at that step.
        return event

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
            while self.held and all(self.held[0][0].step in each for each in by_rank):
                event, _, rates = self.held.pop(0)
                del self._on_host[event.step]
                readings, hashes = zip(*(each[event.step] for each in by_rank), strict=True)
                object.__setattr__(event, "samples", sum(hashes))
                self._complete(event, of_all_ranks(readings, self._in_batch_order), rates)
            self._sent_at = monotonic()
            self._on_arrival()

    def flush(self) -> None:
        mark = self._timers.mark()
        self._ranks.share_metrics(early=False)
        self._timers.charge("metrics", mark)
        self.receive()

    def when_arrived(self, callback: Callable[[], None]) -> None:
        """Wait for the numbers and call back at once, since the ranks meet here anyway."""
        self.flush()
        callback()

    def _fetch(self) -> None:
        require_thread(self._thread)
        if self._running:
            self._ranks.share_metrics(early=True)
            self.receive()
