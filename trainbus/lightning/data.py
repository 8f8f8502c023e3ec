"""Lightning's training data, in the form that tells the engine most about it."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from trainbus._adapting.passes import Passes
from trainbus._adapting.patching import patched

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class OnHost:
    """A batch that the module's own hooks are to move."""

    def __init__(self, batch: object) -> None:
        self.batch = batch


class TrainingData:
    """Lightning opens its first pass early, before `on_train_start`, and the engine does so after.

    Opening draws seeds from torch's stream. So the hooks get the stream as if it had been opened,
    the opening gets it as it was before, and what follows gets it as the hooks have left it.
    """

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._set_up = self._loop.setup_data
        self.first_epoch = self.done_before = 0
        """Where this run began: its first epoch, and how many of that one's batches were done."""
        self.after_hooks: torch.Tensor | None = None
        self.catches_up_in_step = self.epoch_is_over = self.keeps_on_host = False
        self._fetcher: Any = None
        self._opens_twice = False
        """In a trainer's later `fit`, Lightning drops the early pass and opens another."""

    def set_up(self) -> None:
        """In place of the loop's `setup_data`."""
        loop = self._loop
        if loop._combined_loader is not None:
            return self._set_up()  # type: ignore[no-any-return]
        self._opens_twice = self._trainer.current_epoch > 0 and not loop.restarting
        if self._opens_twice:
            return self._set_up()  # type: ignore[no-any-return]
        loaders: list[Any] = []
        load_states = loop._load_combined_loader_states

        def stand_in() -> None:  # The loop calls this just before it opens the first pass.
            load_states()
            loaders.extend(loop._combined_loader.flattened)
            loop._combined_loader.flattened = [_as_long_as(each) for each in loaders]

        with patched(loop, _load_combined_loader_states=stand_in):
            self._set_up()
        if loaders:
            self._loop._combined_loader.flattened = loaders
        self._unopened = torch.get_rng_state()
        for _ in range(sum(map(_seeds_drawn_by, loaders))):
            torch.empty((), dtype=torch.int64).random_()
        self._opened = torch.get_rng_state()

    def before_first_pass(self) -> None:
        if self._opens_twice:
            return
        now = torch.get_rng_state()
        self.after_hooks = None if torch.equal(now, self._opened) else now
        self.catches_up_in_step = isinstance(self.for_engine, DataLoader) and bool(self._workers)
        torch.set_rng_state(self._unopened)

    def catch_up(self, epoch: int) -> None:
        self.catches_up_in_step = False
        if epoch == self.first_epoch and self.after_hooks is not None:
            torch.set_rng_state(self.after_hooks)

    def choose(self) -> Iterable[object]:
        """An ordinary loader stays one, so that its batches have indices and can be skipped."""
        combined, limit = self._loop._combined_loader, self._loop.max_batches
        loader, reloads = combined.iterables, self._trainer.reload_dataloaders_every_n_epochs
        self.for_engine: Iterable[object]
        has_workers_up = self._opens_twice and getattr(loader, "persistent_workers", False)
        if _is_ordinary(loader) and not (reloads or self.keeps_on_host or has_workers_up):
            field = "sampler" if loader.batch_sampler is None else "batch_sampler"
            self._workers, self.for_engine = loader.num_workers, copy.copy(loader)
            vars(self.for_engine)[field] = Head(getattr(loader, field), self)
        else:
            length = None if limit == float("inf") else limit
            self.for_engine = Passes(combined.flattened, self._fetches, length, self.first_epoch)
        return self.for_engine

    def left_in(self, epoch: int) -> int:
        return int(self._loop._data_fetcher.length - self.done_before * (epoch == self.first_epoch))

    def is_last(self, index: int) -> bool:
        return bool(self._fetcher.done if self._fetcher else index + 1 >= self.left_in(-1))

    def _fetches(self, epoch: int) -> Iterator[Sequence[object]]:
        combined, self._fetcher = self._loop._combined_loader, None
        for loader in combined.flattened:
            _tell_samplers(loader, epoch)
        if combined.iterables is combined.flattened[0] and isinstance(
            _as_long_as(combined.iterables), Sized
        ):
            batches = itertools.islice(iter(combined.iterables), self.left_in(epoch))
        else:
            fetcher = self._fetcher = iter(self._loop._data_fetcher)
            fetcher.fetched += self.done_before * (epoch == self.first_epoch)
            batches = (batch for batch, *_ in iter(fetcher.__next__, None))  # type: ignore[assignment]
        self.catch_up(epoch)
        return ([OnHost(each) if self.keeps_on_host else each] for each in self.until_over(batches))

    def until_over(self, items: Iterator[object]) -> Iterator[object]:
        for each in items:
            yield each
            if self.epoch_is_over:
                return

    def indices(self, epoch: int, inner: Any) -> Iterator[object]:
        """Without workers, Lightning never asks a sampler for more than it trains on."""
        items, count = iter(inner), self.left_in(epoch)
        if not self._workers or count < len(inner):
            items = itertools.islice(items, count)

        def after_the_opening() -> Iterator[object]:
            if not self._workers:
                self.catch_up(epoch)
            yield from self.until_over(items)

        return after_the_opening()


class Head:
    """Stands in for a loader's sampler, and gives only the batches that Lightning would take."""

    def __init__(self, inner: Any, data: TrainingData) -> None:
        self.inner, self._data, self._epoch = inner, data, 0

    def __getattr__(self, name: str) -> Any:
        if name not in ("sampler", "batch_size", "drop_last"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._data.left_in(-1)

    def __iter__(self) -> Iterator[object]:
        return self._data.indices(self._epoch, self.inner)


class LoadsAhead(DataLoader[object]):
    """A validation loader for `prefetch=True`, whose workers stay, and load between passes."""

    _next_pass: Any = None

    @classmethod
    def in_place_of(cls, loader: object) -> object:
        if type(loader) is not DataLoader or not loader.num_workers:
            return loader
        made = object.__new__(cls)
        vars(made).update(vars(loader), persistent_workers=True)
        return made

    def begin_next_pass(self) -> None:
        if not isinstance(self.sampler, RandomSampler):  # It would draw its shuffle too early.
            self._next_pass = super().__iter__()

    def __iter__(self) -> Any:
        begun, self._next_pass = self._next_pass, None
        return super().__iter__() if begun is None else begun


def _is_ordinary(loader: Any) -> bool:
    """Unlike Lightning, the engine calls a dataset's or a batch sampler's `set_epoch`."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    inside = loader.dataset, getattr(loader.dataset, "dataset", None), loader.batch_sampler
    plain = not isinstance(loader.dataset, IterableDataset) and isinstance(
        _as_long_as(loader), Sized
    )
    return plain and not any(hasattr(each, "set_epoch") for each in inside)


def _as_long_as(loader: Any) -> Iterable[object]:
    try:
        return range(len(loader))
    except (TypeError, NotImplementedError):
        return iter(())


def _tell_samplers(loader: object, epoch: int) -> None:
    """Lightning does so at an epoch's start, which a resume in mid-epoch leaves out."""
    for holder in (loader, getattr(loader, "batch_sampler", None)):
        if tell := getattr(getattr(holder, "sampler", None), "set_epoch", None):
            tell(epoch)


def _seeds_drawn_by(loader: object) -> int:
    """How many `iter(loader)` draws from torch's stream. Workers have it shuffle at once."""
    if not isinstance(loader, DataLoader):
        return 0
    shuffles = isinstance(loader.sampler, RandomSampler) and loader.sampler.generator is None
    return (loader.generator is None) + bool(shuffles and loader.num_workers)
