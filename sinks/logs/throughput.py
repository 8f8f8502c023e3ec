"""How fast a run goes, and how much memory it takes."""

from collections import deque
from time import perf_counter

import torch

from trainbus._common.platform import peak_memory
from trainbus.engine import IterEnd, Log, RunStart

WINDOW_STEPS = 20
MEMORY_SECONDS = 1.0


class Throughput:
    """Logs `time/steps_per_second`, `time/samples_per_second` and `time/peak_memory_mb`.

    The rates are over the last 20 steps, with any validation among them. The memory is the GPU's,
    or on the CPU the process's. Without this subscriber, no row depends on the clock.

    Args:
        unit: What the loss counts, on all ranks together. With `Mean(loss, tokens)`, say "tokens".

    Example:
        >>> from trainbus import JsonlLog, Throughput
        >>> result = trainer.attach(Throughput(), JsonlLog("log.jsonl")).fit(train_loader, epochs=2)
    """

    def __init__(self, unit: str = "samples") -> None:
        if not (isinstance(unit, str) and unit.isidentifier()) or unit == "steps":
            raise ValueError(f'unit is a word such as "samples" or "tokens"; got {unit!r}')
        self._unit = unit
        self.on_run_start(RunStart(0, 0))

    def on_run_start(self, event: RunStart) -> None:
        self._times = deque([perf_counter()], maxlen=WINDOW_STEPS + 1)
        self._counts: deque[float] = deque(maxlen=WINDOW_STEPS)
        self._unread: deque[IterEnd] = deque()
        self._device, self._memory, self._looked_at = event.device, 0.0, -MEMORY_SECONDS

    def on_iter_end(self, event: IterEnd) -> Log:
        self._times.append(now := perf_counter())
        self._unread.append(event)
        while self._unread and self._unread[0].ready:  # Reading earlier would sync the GPU.
            if counts := self._unread.popleft().counts:
                self._counts.append(counts.get("train/loss", max(counts.values())))
        if now - self._looked_at >= MEMORY_SECONDS:
            self._memory, self._looked_at = _peak_bytes(self._device) / 1e6, now
        steps = (len(self._times) - 1) / (now - self._times[0])
        values = {"time/steps_per_second": steps}
        if self._counts:
            size = sum(self._counts) / len(self._counts)
            values[f"time/{self._unit}_per_second"] = steps * size
        return Log(values | ({"time/peak_memory_mb": self._memory} if self._memory else {}))


def _peak_bytes(device: str) -> int:
    ask = getattr(getattr(torch, device, None), "max_memory_allocated", peak_memory)
    return int(ask())
