"""Stands in for a loader's `collate_fn`, to learn what only the loading process knows."""

from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, get_worker_info

from engine.data.loader_state import LoaderState

CHECKS = 16
"""A worker looks at its state after each of its first batches, and then once in this many."""


class Collated(NamedTuple):
    batch: Any
    samples: int | None
    changed: str | None
    """The path of some state that has changed in the worker."""


class Collator:
    """A worker gets its own copy. `start` is its `worker_init_fn`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._collate, self._init = loader.collate_fn, loader.worker_init_fn
        self._batches = loader.batch_sampler is not None
        self._state: LoaderState | None = None
        self._changed: str | None = None
        self._calls = 0

    def start(self, worker: int) -> None:
        if self._init:
            self._init(worker)
        if info := get_worker_info():
            self._state = LoaderState(held_by_workers(info.dataset, self._collate))
            self._state.watch()
            self._at_start = self._state.unsaved_values() | self._state.checksums()

    def __call__(self, samples: Any) -> Collated:
        count = len(samples) if self._batches and type(samples) is list else None
        batch = self._collate(samples)
        self._calls += 1
        if self._state and (self._calls < CHECKS or self._calls % CHECKS == 0):
            now = self._state.unsaved_values() | self._state.checksums()
            self._changed = next((k for k in now if now[k] != self._at_start.get(k)), None)
            if self._changed:
                self._state = None
        return Collated(batch, count, self._changed)


def held_by_workers(dataset: object, collate: object) -> object:
    """The pieces of a loader that each worker has a copy of."""
    return SimpleNamespace(dataset=dataset, collate_fn=collate)
