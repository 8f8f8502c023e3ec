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
    """Pack pieces into slabs whose sizes are powers of two, since torch rounds up to those."""
    plans = (_first_fit(sizes, roomy=False), _first_fit(sizes, roomy=True))
    return min(plans, key=lambda plan: sum(size for size, _ in plan))


def _first_fit(sizes: Sequence[int], roomy: bool) -> list[Slab]:
    """Largest first. A new slab is the power of two below what is left, or above it if `roomy`."""
    slabs: list[Slab] = []
    filled: list[int] = []
    left = sum(sizes)
    for index in sorted(range(len(sizes)), key=lambda each: -sizes[each]):
        size = sizes[index]
        slab = next((n for n, used in enumerate(filled) if used + size <= slabs[n][0]), len(slabs))
        if slab == len(slabs):
            fits_well = roomy or _round_up(left) <= left + sum(sizes) // 32
            slabs.append((max(_round_up(size), _round_up(left) // (1 if fits_well else 2)), []))
            filled.append(0)
        slabs[slab][1].append((index, filled[slab]))
        filled[slab] += size
        left -= size
    return slabs


def _round_up(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
