"""A split's records, brought to the host with one wait for the device. For the training thread."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.runtime.batches import map_tensors
from engine.runtime.device import Device, Wait

Record = dict[str, Any]

MAX_PINNED_BYTES = 2**28
"""With more than this on its way, the older batches are waited for and leave pinned memory."""


class Records:
    """Copies each batch's records, apart from any batch or buffer that the step may reuse."""

    def __init__(self, split: str, device: Device) -> None:
        self._split, self._device = split, device
        self._batches: list[list[Record]] = []
        self._arriving: deque[tuple[Wait | None, Tensor, list[Tensor]]] = deque()
        """For each transfer: its wait, its buffer, and the records' tensors that it is to fill."""
        self._pinned_bytes = 0

    def add(self, records: Iterable[object]) -> None:
        """The device's tensors of one dtype are joined, and so come down in one transfer."""
        by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)

        def copy(tensor: Tensor) -> Tensor:
            plain = type(tensor) is Tensor and tensor.layout is torch.strided
            if not (self._device.streams(tensor) and plain) or tensor.is_nested:
                return tensor.to("cpu", copy=True)
            place = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            by_dtype[tensor.dtype].append((tensor, place))
            return place

        self._batches.append(
            [
                {key: map_tensors(value, copy, _copy_array) for key, value in record.items()}
                for record in map(self._checked, records)
            ]
        )
        while self._pinned_bytes > MAX_PINNED_BYTES:
            self._unpack_oldest()
        for pairs in by_dtype.values():
            joined = torch.cat([tensor.reshape(-1) for tensor, _ in pairs])
            buffer, arrive = self._device.copy_to_host(joined)
            self._arriving.append((arrive, buffer, [place for _, place in pairs]))
            self._pinned_bytes += buffer.nbytes

    def on_host(self) -> list[list[Record]]:
        """Each batch's records. A value that is a lone number has become one of Python's."""
        if self._arriving and (newest := self._arriving[-1][0]):
            newest()
        while self._arriving:
            self._unpack_oldest()
        for records in self._batches:
            for record in records:
                for key, value in record.items():
                    if isinstance(value, Tensor | np.ndarray | np.generic) and not value.ndim:
                        record[key] = value if isinstance(value, str) else value.item()
        return self._batches

    def _unpack_oldest(self) -> None:
        arrive, buffer, places = self._arriving.popleft()
        if arrive:
            arrive()
        parts = torch.split(buffer, [place.numel() for place in places])
        for place, part in zip(places, parts, strict=True):
            place.view(-1).copy_(part)
        self._pinned_bytes -= buffer.nbytes

    def _checked(self, record: object) -> Mapping[str, Any]:
        if not isinstance(record, Mapping):
            raise TypeError(
                f"The step of evals[{self._split!r}] returned a sequence of "
                f"{type(record).__name__}. Return a mapping of metrics, or a list with one dict "
                "for each sample."
            )
        return record


def _copy_array(value: object) -> object:
    return value.copy() if isinstance(value, np.ndarray) else value
