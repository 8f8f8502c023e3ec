"""Receives and uploads the next few batches on another thread.

That thread runs no sampler and no dataset, so it draws no random number.
"""

import contextlib
import functools
import queue
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainbus._common import torch_private
from trainbus._common.threads import JobThread
from trainbus._common.trees import map_tensors
from trainbus.engine.data.workers import Collated
from trainbus.engine.runtime.device import Device

T = TypeVar("T")
Staged = Callable[[], Any]
"""What `Device.stage` returns: the training thread calls it to get the batch on the device."""

THREAD_NAME = "trainbus-batches"
DYING_SECONDS = 0.5
AHEAD = 2
"""How many batches are made ready, besides the one in use."""


def is_accelerator(device: Device) -> bool:
    return device.where.type not in ("cpu", "meta")


def _stage(device: Device, batch: Any) -> Staged | None:
    """Start the upload. If that fails, the training thread tries again later, and raises."""
    with contextlib.suppress(Exception):
        return device.stage(batch)
    return None


class Receiver:
    """Stands in for the queue from which a `DataLoader`'s iterator takes its workers' results.

    torch's `pin_memory` thread works in the same way. The iterator stays on the training thread,
    and so do the sampler, the timeout and the checks on workers.
    """

    def __init__(self, iterator: Any, device: Device) -> None:
        self._device, self._thread = device, JobThread(THREAD_NAME)
        self.queues = torch_private.WorkerQueues(iterator)
        self._results = self.queues.swap_results(self)
        self._coming: deque[Future[tuple[Any, Staged | None]]] = deque()
        self._early: dict[int, Any] = {}
        self._due = 0
        self.staged: Staged | None = None
        """The upload of the batch that `get` returned last."""

    def ask(self) -> None:
        """Start receiving the next results, if the workers have any tasks."""
        while len(self._coming) < min(AHEAD, self.queues.results_owed()):
            self._coming.append(self._thread.submit(self._receive))

    def get(self, timeout: float) -> Any:
        self.ask()
        try:
            self._coming[0].exception(timeout)
        except TimeoutError:
            raise queue.Empty from None
        result, self.staged = self._coming.popleft().result()
        return result

    def _receive(self) -> tuple[Any, Staged | None]:
        """Receive the next result in order, so that each `next` on the iterator takes just one."""
        while self._due not in self._early:
            if self._thread.closed:
                raise queue.Empty
            try:
                number, result = self._results.get(timeout=0.02)
                self._early[number] = result
            except queue.Empty:
                pass
            except (OSError, EOFError):
                time.sleep(DYING_SECONDS)  # torch names the worker, if it is dead by then.
                raise
        number, self._due = self._due, self._due + 1
        result = self._early.pop(number)
        uploads = type(result) is Collated and is_accelerator(self._device)
        return (number, result), _stage(self._device, result.batch) if uploads else None

    def close(self) -> None:
        self._thread.close()
        self._thread.join(timeout=5)
        self.queues.swap_results(self._results)


class ListUploader:
    """Uploads a list's next batches early. A batch that then changes is uploaded again."""

    def __init__(
        self, batches: Sequence[Any], number: Callable[[int], int], device: Device
    ) -> None:
        """`number` gives the place in the list of each of this rank's batches."""
        self._number = number
        self._batches, self._device, self._thread = batches, device, JobThread(THREAD_NAME)
        self._coming: dict[int, tuple[list[Any], Future[Staged | None]]] = {}

    def take(self, own: int) -> Staged | None:
        """Return the upload of this rank's batch number `own`, or None. Start the next uploads."""
        place, *following = map(self._number, range(own, own + 1 + AHEAD))
        before = self._coming.pop(place, None)
        for later in (each for each in following if each < len(self._batches)):
            if later not in self._coming and (marks := marks_of(batch := self._batches[later])):
                job = functools.partial(_stage, self._device, batch)
                self._coming[later] = marks, self._thread.submit(job)
        if before is None or before[0] != marks_of(self._batches[place]):
            return None
        return before[1].result()

    def close(self) -> None:
        self._thread.close()
        self._thread.join(timeout=5)


class _Same:
    """Compares by identity. It keeps its value alive, so that no other object reuses the id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def marks_of(batch: Any) -> list[Any] | None:
    """Values that change when the batch does. None if that is unknown, or it has no tensors."""
    tensors: list[Tensor] = []
    others: list[object] = []

    def note(found: list[Any], leaf: T) -> T:
        found.append(leaf)
        return leaf

    try:
        map_tensors(batch, functools.partial(note, tensors), functools.partial(note, others))
    except ValueError:  # The upload raises this again when the batch is used.
        return None
    if not tensors or not all(map(_counts_writes, tensors)):
        return None
    if any(hasattr(each, "to") for each in others):
        return None
    return [*map(_Same, (batch, *tensors, *others)), *map(torch_private.write_count, tensors)]


def _counts_writes(tensor: Tensor) -> bool:
    """Whether torch sees every write. It misses those by NumPy or by another process."""
    plain = type(tensor) is Tensor and tensor.is_cpu and not tensor.requires_grad
    if not plain or tensor.layout is not torch.strided or tensor.is_inference():
        return False
    return tensor.untyped_storage().resizable() and not tensor.is_shared()
