"""Brings each step's numbers to the host in batches, and keeps the epoch's means.

A step whose numbers are on the device, or spread over ranks, waits in `_held`. Now and then the
held steps are sent off in one transfer, and the transfer before it, long since finished, lands.
Only then do the writers get those steps' events, so no background thread waits for the device.
"""

from collections.abc import Callable, Iterator, Mapping
from time import monotonic, perf_counter
from types import MappingProxyType
from typing import Any

from engine.device import Device
from engine.events import IterEnd
from engine.metrics import Reading, Sums, Unready, merge, tensors_in
from engine.ranks import Ranks

BATCH_STEPS = 16
BATCH_SECONDS = 0.5


class Late(Mapping[str, float]):
    """Numbers on their way to the host. Reading them early fetches them, and waits."""

    def __init__(self, fetch: Callable[[], None]) -> None:
        self._fetch = fetch
        self._numbers: dict[str, float] | None = None

    @property
    def ready(self) -> bool:
        return self._numbers is not None

    def land(self, numbers: dict[str, float]) -> None:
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

    def __repr__(self) -> str:
        return repr(self._numbers) if self.ready else "<not on the host yet>"


Held = tuple[Any, list[Reading], dict[str, Any]]
"""A step's event, the readings of its micro-batches, and its learning rates."""


class Ledger:
    """For the training thread. `post` is given each event once its numbers are on the host."""

    def __init__(
        self, device: Device, ranks: Ranks, post: Callable[[IterEnd], None], waits: dict[str, float]
    ) -> None:
        self._device, self._ranks, self._post, self._waits = device, ranks, post, waits
        self.epoch = Sums()
        self._always_late = ranks.many or device.where.type != "cpu"
        self._held: list[Held] = []
        self._sent: list[Held] = []
        self._places: list[tuple[dict[str, Any], str]] = []
        self._arrive: Callable[[], list[float]] = list
        self._sent_at = monotonic()

    def record(
        self, step: int, epoch: int, readings: list[Reading], rates: dict[str, Any]
    ) -> IterEnd:
        late = self._always_late or bool(self._held or self._sent)
        for values, _ in readings:
            late = late or type(values) is Unready
        if late:
            fetch = self._fetch
            event = IterEnd(step, epoch, Late(fetch), Late(fetch), Late(fetch))
            self._held.append((event, readings, rates))
            return event
        values, counts = readings[0]
        if len(readings) > 1 or 0 in counts.values():
            values, counts = merge(readings)
        self.epoch.add(values, counts)
        event = IterEnd(
            step, epoch, MappingProxyType(values), MappingProxyType(counts), MappingProxyType(rates)
        )
        self._post(event)
        return event

    def due(self) -> bool:
        """Whether it is time for `advance`."""
        return bool(self._held) and (
            len(self._held) >= BATCH_STEPS or monotonic() - self._sent_at > BATCH_SECONDS
        )

    def advance(self) -> None:
        """Land the last transfer and start the next. Every rank must call it at the same step."""
        start = perf_counter()
        landed = self._land()
        self._sent, self._held, self._sent_at = self._held, [], monotonic()
        self._places = tensors_in(
            reading for _, readings, rates in self._sent for reading in (*readings, (rates, {}))
        )
        scalars = [part[name] for part, name in self._places]
        self._arrive = self._device.download(scalars) if scalars else list
        self._waits["metrics"] += perf_counter() - start
        for event in landed:
            self._post(event)

    def settle(self) -> None:
        """Land everything. This waits for the device."""
        while self._held or self._sent:
            self.advance()

    def _fetch(self) -> None:
        charged = self._waits["metrics"]
        self._ranks.summon()
        self.settle()
        self._waits["metrics"] = charged  # The handler that asked pays for this one.

    def _land(self) -> list[IterEnd]:
        sent, self._sent = self._sent, []
        if not sent:
            return []
        for (part, name), number in zip(self._places, self._arrive(), strict=True):
            part[name] = number
        by_rank = self._ranks.gather([readings for _, readings, _ in sent])
        for index, (event, _, rates) in enumerate(sent):
            values, counts = merge(reading for steps in by_rank for reading in steps[index])
            self.epoch.add(values, counts)
            event.counts.land(counts)
            event.rates.land(rates)
            event.metrics.land(values)
        return [event for event, _, _ in sent]
