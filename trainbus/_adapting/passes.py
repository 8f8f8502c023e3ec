"""Another engine's way through its data, as an iterable that trainbus can replay."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

Streams = tuple[Any, ...]
"""The global random streams: those of Python, NumPy and torch, and the device's if it has one."""


def streams_now(device: torch.device | None = None) -> Streams:
    host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    if device is None or device.type == "cpu":
        return host
    return *host, torch.get_device_module(device).get_rng_state(device)


def set_streams(streams: Streams, device: torch.device | None = None) -> None:
    random.setstate(streams[0])
    np.random.set_state(streams[1])
    torch.set_rng_state(streams[2])
    if device and streams[3:]:
        torch.get_device_module(device).set_rng_state(streams[3], device)


def _have_moved(before: Streams) -> bool:
    now = streams_now()
    same_numpy = now[1][2:] == before[1][2:] and np.array_equal(now[1][1], before[1][1])
    return not (now[0] == before[0] and same_numpy and torch.equal(now[2], before[2]))


def start_workers(loaders: Iterable[object]) -> None:
    """On a resume. torch draws a seed when it starts persistent workers, and never again."""
    streams = streams_now()
    for loader in loaders:
        if isinstance(loader, DataLoader) and loader.persistent_workers:
            own = loader.generator and loader.generator.get_state()
            iter(getattr(loader, "base_dataloader", loader))
            if loader.generator and own is not None:
                loader.generator.set_state(own)
    set_streams(streams)


class Passes:
    """Each pass is made of fetches, and a fetch gives one batch or several.

    Both engines load ahead. If loading draws from the global streams, the batch in hand at a save
    was drawn between earlier steps. So the streams before the last two fetches are saved, and a
    replay sets them again.
    """

    def __init__(
        self,
        loaders: Sequence[object],
        fetches: Callable[[int], Iterator[Sequence[object]]],
        length: int | None,
        first_epoch: int,
    ) -> None:
        self.loaders = loaders  # The engine saves the generators that it finds in here.
        self._fetches, self._length, self._first_epoch = fetches, length, first_epoch
        self._epoch, self._has_begun = 0, False
        self.streams: dict[tuple[int, int], Streams] = {}
        """By epoch and fetch."""

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This data has no length.")
        return self._length

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[object]:
        if not self._has_begun and self._epoch > self._first_epoch:
            start_workers(self.loaders)
        self._has_begun = True
        return self._batches(self._epoch, self._fetches(self._epoch))

    def _batches(self, epoch: int, fetches: Iterator[Sequence[object]]) -> Iterator[object]:
        saved, draws, number = dict(self.streams), True, 0
        while True:
            if draws:
                if (epoch, number) in saved:
                    set_streams(saved[epoch, number])
                before = streams_now()
            if (fetched := next(fetches, None)) is None:
                return
            # The first fetch also shuffles, so it is the second that tells whether loading draws.
            draws = draws and (number != 1 or _have_moved(before))
            last = epoch, number - 1
            self.streams = {key: each for key, each in self.streams.items() if key == last}
            if draws:
                self.streams[epoch, number] = before
            number += 1
            yield from fetched
