"""The host memory that snapshots are copied into. One thread uses it at a time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from engine.runtime.device import Device

ALIGNMENT = 64


class Buffers:
    """Hands out the last snapshot's buffers again, since fresh memory is many times slower."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._spare: dict[object, list[Tensor]] = {}
        self._used: dict[object, list[Tensor]] = defaultdict(list)
        self.unpinned: list[tuple[Tensor, Tensor]] = []
        """Buffers that have no memory until `pin` is called, each with the layout that it needs."""

    def recycle(self) -> None:
        """Begin a snapshot. Buffers that the last one had no use for are freed."""
        self._spare, self._used = self._used, defaultdict(list)
        for buffers in self._spare.values():
            buffers.reverse()

    def take(self, like: Tensor) -> Tensor:
        streamed = self.device.streams(like)
        key = like.shape, like.stride(), like.dtype, streamed
        if spare := self._spare.get(key):
            buffer = spare.pop()
        elif streamed:
            buffer = torch.empty(0, dtype=like.dtype, device="cpu")
            self.unpinned.append((buffer, torch.empty_like(like, device="meta")))
        else:
            buffer = torch.empty_like(like, device="cpu")
        self._used[key].append(buffer)
        return buffer

    def reserve(self, likes: Iterable[Tensor]) -> None:
        """Allocate and touch memory ahead of the first snapshot, which then meets no page fault."""
        for like in likes:
            self.take(like).zero_()
        self.pin()

    def pin(self) -> None:
        """Cut the new buffers from a few pinned slabs. It takes about a second a gigabyte."""
        waiting, self.unpinned = self.unpinned, []
        sizes = [-(-like.nbytes // ALIGNMENT) * ALIGNMENT for _, like in waiting]
        for size, places in plan_slabs(sizes):
            slab = self.device.host_buffer(torch.empty(size, dtype=torch.uint8, device="meta"))
            memory = slab.untyped_storage()
            for index, start in places:
                # A storage of its own, or torch.save would write the whole slab for each.
                buffer, like = waiting[index]
                buffer.set_(memory[start : start + like.nbytes], 0, like.shape, like.stride())


Slab = tuple[int, list[tuple[int, int]]]
"""Its bytes, and the index and offset of each piece in it."""


def plan_slabs(sizes: Sequence[int]) -> list[Slab]:
    """Pack pieces into slabs whose sizes are powers of two, since torch rounds up to those.

    Each slab is the largest that the remaining pieces nearly fill, or else the fullest.
    """
    left, little = sorted(range(len(sizes)), key=lambda index: -sizes[index]), sum(sizes) / 50
    slabs: list[Slab] = []
    while left:
        size, tries = _round_up(sum(sizes[index] for index in left)), []
        while size >= max(sizes[left[0]], 1):
            places, used = [], 0
            for index in left:
                if used + sizes[index] <= size:
                    places.append((index, used))
                    used += sizes[index]
            tries.append((1 if size - used <= little else used / size, (size, places)))
            size //= 2
        slabs.append(max(tries, key=lambda each: each[0])[1])
        placed = {index for index, _ in slabs[-1][1]}
        left = [index for index in left if index not in placed]
    return slabs


def _round_up(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
