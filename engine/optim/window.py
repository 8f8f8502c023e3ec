"""The batches of one update, and the weight of each."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from trainbus.engine.ranks import parallel
from trainbus.engine.runtime.device import Device, open_device

Count = Tensor | float


def is_zero(count: Count) -> bool | None:
    """None if only the device knows."""
    return None if isinstance(count, Tensor) and not count.is_cpu else bool(count == 0)


class Window:
    """Weighs one update's batches. With `averaged`, all ranks of `group` make the same calls."""

    def __init__(self, length: int, averaged: bool, group: dist.ProcessGroup | None) -> None:
        self._length, self._averaged, self._group = length, averaged, group
        self.weighs = length > 1 or averaged
        """Whether an update joins several batches."""
        self.taken = 0
        self._unit: Count = 1.0
        self._counted: Count = 0.0
        self._surely_counts = False
        self._arriving: Callable[[], list[float]] | None = None
        self._device: Device | None = None

    def add(self, count: Count, where: torch.device, width: int) -> Count:
        """Add a micro-batch. Returns its weight, assuming that all have the size of the first.

        Later counts are not known yet, so `correction` mends that guess. With equal batches the
        guess is right, and the gradient is bit for bit that of `loss / accumulate`.
        """
        if isinstance(count, Tensor):
            # A copy, since a CUDA graph reuses the memory of its outputs.
            count = count.detach().reshape(()).to(torch.float32, copy=True)
        if not self.taken:
            first = parallel.average(count, where, self._group) if self._averaged else count
            self._unit = _or_one(first) * self._length
            self._counted, self._surely_counts = first if self._length == 1 else count, False
            self._arriving = None
        else:
            self._receive()
            if not (self._averaged or self._surely_counts):
                # The batches so far may have been empty. A unit of 1 would then overflow fp16.
                unit = _or_one(count) * self._length
                self._unit = unit * (self._counted == 0) + self._unit * (self._counted != 0)
            self._counted = self._counted + count
        self._surely_counts = self._surely_counts or is_zero(count) is False
        if not self._averaged and isinstance(count, Tensor):
            self._send_for(count)
        self.taken += width
        return count / self._unit

    def close(self, where: torch.device) -> None:
        """End the window. Call this before the last backward pass, if there is one."""
        if self._averaged:
            if self._length > 1:
                self._counted = parallel.average(self._counted, where, self._group)
            self._send_for(self._counted)

    def is_empty(self) -> bool:
        """Whether no batch of the closed window counted for anything, on any rank."""
        self._receive()
        return not self._surely_counts and is_zero(self._counted) is not False

    def _send_for(self, count: Count) -> None:
        """Start the download of a count that is on the device, ahead of its backward pass.

        `_receive` then waits only for the forward pass, while the device has more to work on.
        """
        if not self._surely_counts and isinstance(count, Tensor) and not count.is_cpu:
            if self._device is None or self._device.where != count.device:
                self._device = open_device(count.device)
            self._arriving = self._device.download([count])

    def _receive(self) -> None:
        if self._arriving:
            self._surely_counts, self._arriving = self._arriving() != [0], None

    def correction(self) -> Count | None:
        """The factor that the closed window's gradients still need, if any."""
        if self._length == 1:
            return None
        factor = self._unit / _or_one(self._counted)
        return None if is_zero(factor - 1) else factor


class GlobalWindow(Window):
    """For `global_batches`. The weights follow from the batches' counts, whichever rank has each.

    `taken` counts all ranks' batches, and the weights are those of a sum over the ranks.
    """

    def __init__(
        self, length: int, rank: int, group: dist.ProcessGroup | None, spread: bool
    ) -> None:
        super().__init__(length, spread, group)
        self._rank = rank

    def add(self, count: Count, where: torch.device, width: int) -> Count:
        """`width` ranks, from the first on, have a batch in this turn."""
        own = torch.zeros((), dtype=torch.float32, device=where)
        own += count.detach().reshape(()) if isinstance(count, Tensor) else count
        if not self.taken:
            first = own.clone()
            if self._averaged:
                dist.broadcast(first, group=self._group, group_src=0)
            self._unit, self._counts = _or_one(first) * self._length, own.new_zeros(self._length)
            self._surely_counts, self._arriving = False, None
        if is_zero(count) is not True:
            self._counts[self.taken + self._rank].copy_(own)
        self._surely_counts = self._surely_counts or is_zero(count) is False
        self.taken += width
        return own / self._unit

    def close(self, where: torch.device) -> None:
        if self._averaged:  # Each place has a count on one rank only, so this sum is exact.
            dist.all_reduce(self._counts, group=self._group)
        self._counted = self._counts.sum()
        self._send_for(self._counted)


def _or_one(count: Count) -> Count:
    return count + (count == 0)
