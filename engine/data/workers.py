"""Runs inside a loader's worker: seeds each batch, and reports on the worker's own state."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, get_worker_info

from trainbus.engine.data.files_read import FileWatch, Stamps
from trainbus.engine.data.loader_state import LoaderState
from trainbus.engine.data.outline import QUICK, outline_of
from trainbus.engine.runtime import rng


@dataclass(slots=True)
class Task:
    """One batch to load. The worker that unpickles it is seeded, and gets the bare indices.

    So a batch's augmentation depends neither on which worker loads it nor on what that worker
    loaded before, and the dataset needs no wrapper.
    """

    indices: Any
    seed: int
    """The seed of the pass."""
    number: int
    is_early: bool = False
    """Whether it is loaded before its pass has opened."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _begin, (self.indices, self.seed, self.number, self.is_early)


def _begin(indices: Any, seed: int, number: int, is_early: bool) -> Any:
    if Collator.in_this_worker:  # If `worker_init_fn` has failed, torch reports that.
        Collator.in_this_worker.begin(rng.mix(seed, number), is_early)
    return indices


class Collated(NamedTuple):
    batch: Any
    samples: int | None
    unsaved: str | None
    """The path of state that a checkpoint would hold, and that has changed in the worker."""
    is_as_new: bool
    """Whether the worker's dataset is still as a new worker would get it."""
    files: Stamps | None
    """For a batch that was loaded early, the files that it was read from, if those are known."""


def held_by_workers(dataset: object, collate: object) -> object:
    """The pieces of a loader that each worker has a copy of."""
    return SimpleNamespace(dataset=dataset, collate_fn=collate)


class Collator:
    """A loader's `collate_fn`, with `start` as its `worker_init_fn`. Each worker gets a copy.

    With `is_kept`, the worker serves several passes although `persistent_workers` is False.
    """

    in_this_worker: "Collator | None" = None

    def __init__(self, loader: DataLoader[Any], seeds: bool, is_kept: bool = False) -> None:
        self._collate, self._init = loader.collate_fn, loader.worker_init_fn
        self._counts, self._seeds, self._is_kept = loader.batch_sampler is not None, seeds, is_kept
        self._state: LoaderState | None = None
        self._watch: FileWatch | None = None
        self._unsaved: str | None = None
        self._is_as_new, self._has_tasks, self._calls = is_kept, False, 0

    def start(self, worker: int) -> None:
        info: Any = get_worker_info()
        self._held = held_by_workers(info.dataset, self._collate)
        self._as_given = outline_of(self._held, QUICK, True) if self._is_kept else None
        if self._init:
            self._init(worker)
        self._state = LoaderState(self._held)
        if self._seeds:
            self._state.seed_generators(info.seed, only_of_transforms=True)
        self._at_start, self._streams = self._state.checksums(), rng.host_states()
        Collator.in_this_worker = self

    def begin(self, seed: int, is_early: bool) -> None:
        assert self._state
        self._has_tasks = True
        rng.seed_host(seed)
        self._state.seed_generators(seed)
        object.__setattr__(get_worker_info(), "seed", seed)
        if is_early:
            self._watch = self._watch or FileWatch()
            self._watch.begin()

    def __call__(self, samples: Any) -> Collated:
        count = len(samples) if self._counts and type(samples) is list else None
        batch = self._collate(samples)
        files = self._watch.end() if self._watch else None
        self._calls += 1
        if self._state and self._calls.bit_count() == 1:  # After batch 1, 2, 4, 8 and so on.
            self._look_for_changes(self._state)
        return Collated(batch, count, self._unsaved, self._is_as_new, files)

    def _look_for_changes(self, state: LoaderState) -> None:
        if self._calls == 1:
            state.search_again()
        now = state.checksums(with_generators=not self._has_tasks)
        changed = [path for path in now if now[path] != self._at_start.get(path)]
        if not self._has_tasks and self._streams != rng.host_states():
            changed.append("the global random state")
        self._unsaved = self._unsaved or next(iter(changed), None)
        if self._is_as_new:
            self._is_as_new = self._as_given == outline_of(self._held, QUICK, True) is not None
