"""Saves another engine's place in its data, and finds that place again on a resume."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainbus._common import torch_private
from trainbus.engine.data.cursor import END, Tape
from trainbus.engine.data.indexed import IndexedSource
from trainbus.engine.data.loader_state import LoaderState
from trainbus.engine.data.loaders import is_one_shot
from trainbus.engine.data.stream import Loading
from trainbus.engine.data.turns import Turns
from trainbus.engine.errors import warn_inexact
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.checksums import fingerprint
from trainbus.engine.runtime.device import open_device


class Passes:
    """The engine calls `open` as it starts a pass over `loaders`, and `read` for each batch."""

    def __init__(self, device: torch.device, apart: Collection[object]) -> None:
        """The search for state in the loaders stops at what is `apart`, such as the trainer."""
        self._device, self._apart = device, apart
        self._opening: dict[str, Any] | None = None
        self._resumed: Mapping[str, Any] | None = None
        self._tape, self._count = Tape({}), 0
        self._first: int | None = None
        self.follow([])

    def follow(self, loaders: Sequence[object]) -> None:
        self._loaders = loaders
        self._held = LoaderState(list(loaders), apart=self._apart)

    def _moment(self) -> dict[str, Any]:
        return {**self._held.capture(), "streams": rng.capture(self._device)}

    def _go_to(self, moment: Any) -> None:
        self._held.search_again()
        self._held.mend(moment)
        rng.restore(moment["streams"], self._device)

    def open(self) -> None:
        saved, self._count, self._first = self._resumed, 0, None
        if saved:
            if not saved["opening"]["has_workers"]:
                _end_workers(self._loaders)
            self._go_to(saved["opening"])
        has_workers = any(map(torch_private.kept_iterators, _torch_loaders(self._loaders)))
        self._opening = {**self._moment(), "has_workers": has_workers}
        self._tape = Tape(saved["tape"] if saved else {})

    def read(self, fetch: Callable[[], Any]) -> Any:
        batch = self._tape.read(iter(fetch, END), self._count, self._resumed is not None)
        if batch is END:
            raise StopIteration
        if not self._count:
            self._first = fingerprint(batch)
        self._count += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        place = {"opening": self._opening, "tape": dict(self._tape.entries), "first": self._first}
        return {**place, "now": self._moment()}

    @property
    def can_be_read_again(self) -> bool:
        return not any(map(is_one_shot, self._loaders))

    @contextlib.contextmanager
    def reading_again(self, saved: Mapping[str, Any]) -> Iterator[None]:
        """Open the pass and read batches again inside this. On exit, the first batch is checked."""
        self._resumed = saved
        if saved["opening"]["has_workers"]:
            start_workers(self._loaders)
        try:
            with contextlib.suppress(StopIteration):
                yield
        finally:
            self._resumed = None
        if None not in (self._first, saved["first"]) and self._first != saved["first"]:
            warn_inexact(
                "the epoch now begins with another batch. If the script splits its data at random, "
                "seed the split. If the data has state of its own, or a hook edits it, give it "
                "state_dict and load_state_dict methods. If it draws random numbers in persistent "
                "workers, set persistent_workers=False."
            )

    def go_to_the_save(self, saved: Mapping[str, Any]) -> None:
        """Restore the random streams and the loaders' state as they were at the save."""
        if self._count == 0 or self._opening is None:
            self._opening, self._first = saved["opening"], saved["first"]
        self._go_to(copy.deepcopy(saved["now"]))


def _torch_loaders(loaders: Iterable[object]) -> Iterator[DataLoader[Any]]:
    inner = (getattr(each, "base_dataloader", each) for each in loaders)  # Accelerate's wrap one.
    return (each for each in inner if isinstance(each, DataLoader) and each.persistent_workers)


def start_workers(loaders: Iterable[object]) -> None:
    """Start persistent workers on a resume, and undo the seed that torch draws for them."""
    for loader in _torch_loaders(loaders):
        if not torch_private.kept_iterators(loader):
            with rng.forked(generators=[loader.generator] if loader.generator else []):
                iter(loader)


def _end_workers(loaders: Iterable[object]) -> None:
    for loader in _torch_loaders(loaders):
        for name, iterator in torch_private.kept_iterators(loader).items():
            torch_private.end_workers(iterator)
            vars(loader)[name] = None


class LoadsEarly:
    """A `DataLoader` whose workers load across passes. Its other attributes are the loader's."""

    def __init__(
        self, loader: DataLoader[Any], seed: Callable[[], int], epoch: Callable[[], int] | None
    ) -> None:
        """Without `epoch`, as for validation, every pass is the same."""
        self.loader, self._seed, self._epoch = loader, seed, epoch
        loading = Loading(open_device(torch.device("cpu")), prefetch=True)
        self._source = IndexedSource(loader, Turns(), loading)
        self._source.sets_epochs = True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def __len__(self) -> int:
        return len(self.loader)

    def _plan(self, later: int = 0) -> tuple[int, Any]:
        self._source.turns.seed = self._seed()
        number = self._epoch() + 1 + later if self._epoch else 1
        return number, self._source.order_of_pass(number)

    def prepare(self) -> None:
        self._source.following = self._plan()
        self._source.load_early()

    def __iter__(self) -> Iterator[Any]:
        source = self._source
        (source.turns.pass_number, order), source.following = self._plan(), self._plan(later=1)
        source.open(order)
        while loaded := source.next():
            yield loaded.batch

    def close(self) -> None:
        self._source.close()
