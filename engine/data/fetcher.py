"""Loads tasks in order through a private copy of a `DataLoader`, and keeps its workers."""

import os
from collections import deque
from collections.abc import Callable
from typing import Any, Self

import torch

from trainbus._common import torch_private
from trainbus.engine.data.ahead import Receiver, Staged
from trainbus.engine.data.loaders import copy_loader
from trainbus.engine.data.outline import PATIENT, QUICK, Outline, outline_of
from trainbus.engine.data.worker_signals import start_workers
from trainbus.engine.data.workers import Collated, Collator, Task
from trainbus.engine.runtime.device import Device

_NOT_FOR_WORKERS = ("sampler", "batch_sampler", "generator")


class Fetcher:
    """Acts as the private loader's sampler. It may give more tasks after a `StopIteration`.

    Workers are kept for the next pass only if nothing that the dataset refers to has changed in
    this process. Unless they are persistent, nothing may have changed in the workers either.
    """

    def __init__(
        self,
        data: Any,
        device: Device | None,
        next_task: Callable[[], Task | None],
        prefetch: bool,
    ) -> None:
        self._data, self._device = data, device
        self._next_task, self._prefetch = next_task, prefetch
        self._iterator: Any = None
        self._receiver: Receiver | None = None
        self._outline: Outline | None = None
        self._is_too_large = self._was_edited = self._are_as_new = False
        self._workers = self.depth = 0
        """`depth` is how many tasks the workers hold at a time."""
        self.issued: deque[Task] = deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        if (task := self._next_task()) is None:
            raise StopIteration
        self.issued.append(task)
        return task if self._workers else task.indices

    @property
    def keeps_workers(self) -> bool:
        if self._outline is None:
            return False
        return self._data.persistent_workers or (self._outline.is_whole and self._are_as_new)

    @property
    def may_load_early(self) -> bool:
        is_sure = self._outline is not None and self._outline.is_whole and not self._was_edited
        return self._prefetch and self.keeps_workers and is_sure and self._receiver is not None

    def begin_pass(self, seed: int) -> None:
        """Start new workers, unless the current ones hold the dataset as it is now."""
        outline = self._read_outline()
        self._was_edited = self._outline is not None and outline != self._outline
        are_busy = not all(task.is_early for task in self.issued)
        if self._iterator is None or self._was_edited or are_busy or not self.keeps_workers:
            self._outline = outline
            self.restart(seed)

    def _read_outline(self) -> Outline | None:
        data = self._data
        is_wanted = data.num_workers and (self._prefetch or data.persistent_workers)
        if self._is_too_large or not (is_wanted and torch_private.WorkerQueues.are_known()):
            return None
        given = {k: v for k, v in vars(data).items() if k[0] != "_" and k not in _NOT_FOR_WORKERS}
        given["multiprocessing_context"] = id(data.multiprocessing_context)
        found = outline_of((given, dict(os.environ)), PATIENT if data.persistent_workers else QUICK)
        self._is_too_large = found is None
        return found

    def restart(self, seed: int) -> None:
        """Start new workers. They take their first tasks at once, if there are any."""
        self.close()
        data, self._are_as_new = self._data, True
        self._workers, self.depth = data.num_workers, data.num_workers * (data.prefetch_factor or 0)
        own: dict[str, object] = {"generator": torch.Generator().manual_seed(seed)}
        if self._workers:
            is_kept = self.keeps_workers and not data.persistent_workers
            collator = Collator(data, seeds=False, is_kept=is_kept)
            own |= {"collate_fn": collator, "worker_init_fn": collator.start}
        self._iterator = start_workers(copy_loader(data, self, persistent_workers=False, **own))
        in_order = self._workers and getattr(data, "in_order", True)
        if self._device and in_order and torch_private.WorkerQueues.are_known():
            self._receiver = Receiver(self._iterator, self._device)

    def fill(self, seed: int) -> None:
        """Give the workers as many tasks as they can hold."""
        if self._workers and not torch_private.WorkerQueues.are_known():
            return None if self.issued else self.restart(seed)
        for _ in range(self.depth - len(self.issued)):
            torch_private.WorkerQueues(self._iterator).hand_out_a_task()
        if self._receiver:
            self._receiver.ask()

    def take(self) -> tuple[Collated, Staged | None]:
        """The next task's batch. If loading it fails, that task stays the first of `issued`."""
        result = self._receiver.queues.next_result() if self._receiver else next(self._iterator)
        self.issued.popleft()
        if not self._workers:
            return Collated(result, None, None, False, None), None
        self._are_as_new &= result.is_as_new
        if self._receiver is None:
            return result, None
        self._receiver.ask()
        return result, self._receiver.staged

    def close(self) -> None:
        if self._receiver:
            self._receiver.close()
        torch_private.end_workers(self._iterator)
        self._iterator = self._receiver = None
        self.issued.clear()
