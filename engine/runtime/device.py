"""All that depends on the device: batches up, numbers and snapshots down.

`Device` copies in the plain, blocking way, which suits the CPU and anything that is not CUDA.
`Cuda` never blocks the host, and orders its copies by stream waits.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from engine.runtime.batches import map_tensors

T = TypeVar("T")
Wait = Callable[[], None]


def choose(wanted: str | torch.device) -> torch.device:
    if wanted == "auto":
        found = torch.accelerator.current_accelerator(check_available=True)
        if found is None:
            logging.getLogger("trainbus").warning('device="auto" found no GPU, so it uses the CPU.')
        return found or torch.device("cpu")
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError):
        raise ValueError(f'device={wanted!r} is unknown. Try "auto", "cpu" or "cuda".') from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f'device={wanted!r}, but torch sees no GPU. "auto" falls back to the CPU.')
    return device


def open_device(where: torch.device) -> "Device":
    return Cuda(where) if where.type == "cuda" else Device(where)


def detached_scalar(value: Tensor) -> Tensor:
    """A private 0-d copy on the same device. The step or a CUDA graph may reuse the original."""
    return value.detach().reshape(()).to(widest_float(value), copy=True)


def widest_float(like: Tensor) -> torch.dtype:
    return torch.float32 if like.device.type == "mps" else torch.float64


class Device:
    """For the training thread, except for the functions that it returns."""

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self._moves = True

    def upload(self, batch: Any) -> Any:
        if not self._moves:
            return batch
        moved = map_tensors(batch, lambda tensor: tensor.to(self.where), self._move_object)
        if self.where.type == "cpu" and moved is batch:
            self._moves = False  # Host data for a host model: later batches need no look.
        return moved

    def _move_object(self, value: Any) -> Any:
        """Move what is no container but has a `to` method, like a graph."""
        return value.to(self.where) if self.where.type != "cpu" and hasattr(value, "to") else value

    def download(self, scalars: Sequence[Tensor]) -> Callable[[], list[float]]:
        """Start one transfer of detached scalars. Call the result before starting another."""
        return torch.stack([scalar.to(self.where) for scalar in scalars]).tolist

    def copy_to_host(self, value: T) -> tuple[T, Wait | None]:
        """A copy of a nested value that shares no tensor, array or container with it.

        If a wait comes with it, the copy is complete once that has returned, on any thread.
        """
        pairs: list[tuple[Tensor, Tensor]] = []

        def copy_tensor(tensor: Tensor) -> Tensor:
            if tensor.layout is not torch.strided or not self.streams(tensor):
                return tensor.detach().to("cpu", copy=True)
            pairs.append((self.host_buffer(tensor), tensor.detach()))
            return pairs[-1][0]

        def copy_other(leaf: object) -> object:
            return leaf.copy() if isinstance(leaf, np.ndarray | set | deque | bytearray) else leaf

        copied = map_tensors(value, copy_tensor, copy_other, rebuild=True)
        return copied, self.copy_out(pairs, ())[1] if pairs else None

    def streams(self, tensor: Tensor) -> bool:
        """Whether `copy_out` can copy this tensor without holding the host."""
        return False

    def host_buffer(self, like: Tensor) -> Tensor:
        return torch.empty_like(like, device="cpu")

    def copy_out(
        self, now: Sequence[tuple[Tensor, Tensor]], beside: Sequence[tuple[Tensor, Tensor]]
    ) -> tuple[Wait, Wait]:
        """Copy (buffer, tensor) pairs: `now` before any later work, `beside` alongside it.

        Returns two waits. The first must precede any write to a tensor in `beside`. The second,
        for any thread, returns when the buffers are complete.
        """
        for buffer, tensor in (*now, *beside):
            buffer.copy_(tensor)
        return (lambda: None), (lambda: None)


class Cuda(Device):
    def __init__(self, where: torch.device, api: Any = torch.cuda) -> None:
        if where.index is None:
            where = torch.device(where.type, api.current_device())
        super().__init__(where)
        self._api = api
        # Two streams, so that a batch never queues behind a snapshot.
        self._up, self._down = api.Stream(where), api.Stream(where)
        self._numbers = torch.empty(0)

    def upload(self, batch: Any) -> Any:
        """Copy on a side stream, which overlaps the kernels of the steps that are still queued.

        Nothing is fetched ahead of its turn, so the random streams and a resume are unaffected.
        """
        compute = self._api.current_stream(self.where)

        def send(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu or tensor.layout != torch.strided:
                return tensor.to(self.where)
            with self._api.stream(self._up):
                return self._send(tensor, compute)

        moved = map_tensors(batch, send, self._move_object)
        compute.wait_stream(self._up)
        return moved

    def download(self, scalars: Sequence[Tensor]) -> Callable[[], list[float]]:
        stacked = torch.stack([self._gather(scalar) for scalar in scalars])
        if len(self._numbers) < len(stacked):
            self._numbers = self.host_buffer(stacked.new_empty(2 * len(stacked)))
        buffer = self._numbers[: len(stacked)]
        self._receive(buffer, stacked)
        arrived = self._mark(self._api.current_stream(self.where))

        def read() -> list[float]:
            if not arrived.query():
                arrived.synchronize()
            return buffer.tolist()

        return read

    def copy_out(
        self, now: Sequence[tuple[Tensor, Tensor]], beside: Sequence[tuple[Tensor, Tensor]]
    ) -> tuple[Wait, Wait]:
        compute = self._api.current_stream(self.where)
        with self._api.stream(compute):
            for buffer, tensor in now:
                self._receive(buffer, tensor)
        self._down.wait_stream(compute)  # The update that made these values may still be queued.
        with self._api.stream(self._down):
            for buffer, tensor in beside:
                self._receive(buffer, tensor)
        arrived = self._mark(self._down)
        return (lambda: compute.wait_event(arrived)), arrived.synchronize

    def _mark(self, stream: Any) -> Any:
        event = self._api.Event(blocking=True)
        event.record(stream)
        return event

    # The five primitives below are all that needs a real GPU.

    def streams(self, tensor: Tensor) -> bool:
        return tensor.device == self.where

    def host_buffer(self, like: Tensor) -> Tensor:
        return torch.empty_like(like, device="cpu", pin_memory=like.is_cuda)

    def _gather(self, scalar: Tensor) -> Tensor:
        return scalar.to(self.where, non_blocking=True)

    def _send(self, tensor: Tensor, user: Any) -> Tensor:
        # A pageable source would make the copy block.
        if not tensor.is_pinned():
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        moved = tensor.to(self.where, non_blocking=True)
        moved.record_stream(user)
        return moved

    def _receive(self, buffer: Tensor, tensor: Tensor) -> None:
        buffer.copy_(tensor, non_blocking=True)
