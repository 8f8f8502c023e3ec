"""The host memory that snapshots are copied into. One thread uses it at a time."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from engine.runtime.device import Device


class Buffers:
    """Hands out the last snapshot's buffers again, since fresh memory is many times slower."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._spare: dict[tuple[torch.Size, torch.dtype], list[Tensor]] = {}
        self._used: dict[tuple[torch.Size, torch.dtype], list[Tensor]] = defaultdict(list)

    def recycle(self) -> None:
        """Begin a snapshot. Buffers that the last one had no use for are freed."""
        self._spare, self._used = self._used, defaultdict(list)
        for buffers in self._spare.values():
            buffers.reverse()

    def take(self, like: Tensor) -> Tensor:
        key = like.shape, like.dtype
        spare = self._spare.get(key)
        buffer = spare.pop() if spare else self.device.host_buffer(like)
        self._used[key].append(buffer)
        return buffer

    def reserve(self, likes: Iterable[Tensor]) -> None:
        """Allocate and touch memory ahead of the first snapshot, which then meets no page fault."""
        for like in likes:
            self.take(like).zero_()
