"""Ways to go through an epoch, and to get back into the middle of one."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from trainbus._checkpoint import schema
from trainbus._common import torch_private
from trainbus.engine.data import loader_workers, samplers
from trainbus.engine.data.ahead import ListUploader, Receiver, Staged, is_accelerator, marks_of
from trainbus.engine.data.draws import Draws
from trainbus.engine.data.loader_state import Outline, read_back
from trainbus.engine.data.loader_workers import Collated, Collator, held_by_workers
from trainbus.engine.data.rank_split import RankDraws, RankIterable, RankSampler, turns_of
from trainbus.engine.data.samplers import ResumableSampler, is_indexed, order_of
from trainbus.engine.data.search import search
from trainbus.engine.data.turns import LISTS, Turns
from trainbus.engine.protocols import is_stateful
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.checksums import fingerprint
from trainbus.engine.runtime.device import Device

SameMoment = Callable[[], contextlib.AbstractContextManager[None]]
"""Makes a context after which the random streams and the loader's parts are as they were before."""

LONG_REPLAY_BATCHES, LONG_REPLAY_SECONDS = 100, 5.0


class IterableSource:
    """Any iterable. To resume, its first batches are read again and thrown away."""

    kind: schema.SourceKind = schema.ITERABLE_SOURCE

    def __init__(self, data: Any) -> None:
        self.data = data
        self._running = self._private_copy()
        self._iterator: Iterator[Any] = iter(())
        self._ahead: list[Any] = []
        self._started = False
        self._sizes: Iterator[int] | None = None
        self.last: Any = None
        """The last batch taken, or its indices. A faithful replay finds it again."""
        self.samples: int | None = None
        """How many samples the loader put into that batch, if it can tell."""
        self.staged: Staged | None = None
        """That batch's upload, if it was begun ahead."""
        self.seeds_first = False
        """As `EpochOpening.seeds_first`, for the next pass that is opened."""
        self.resumes_in_the_pass = True
        """False if a pass is opened only to be checked, and training goes on with the next."""
        self.reread: list[int] = []
        """The fingerprints of the first batch, from each time that `open` has read it again."""

    def _private_copy(self) -> Any:
        """A loader over an iterable dataset gets a `Collator`, which counts the samples."""
        is_share = isinstance(self.data, RankIterable)
        loader = self.data.dataset if is_share else self.data
        if not samplers.is_plain_loader(loader):
            return self.data
        loader = samplers.copy_loader(loader, collate_fn=Collator(loader))
        if not is_share:
            return loader
        share = copy.copy(self.data)
        share.dataset = loader
        return share

    def open(self, epoch: int, skip: int = 0, check: SameMoment | None = None) -> None:
        """Start a pass, of which `skip` batches are done. With `check`, fill in `reread`."""
        self._begin(epoch)
        self._sizes, self.reread = batch_sizes(self.data), []
        began, announced = monotonic(), type(self.data) in (*LISTS, range)
        for number in range(skip):
            slow = monotonic() - began > LONG_REPLAY_SECONDS
            if not announced and (slow or skip >= LONG_REPLAY_BATCHES):
                announced = True
                logging.getLogger("trainbus").warning(
                    "To find its place, the run must read again the first %d batches of this "
                    "epoch. Data that has state_dict and load_state_dict, such as a stream in "
                    "torchdata's StatefulDataLoader, needs no such replay.",
                    skip,
                )
            try:
                batch = self.next()
            except StopIteration:
                break
            if check and not number:
                self.reread = [fingerprint(batch)]

    def _begin(self, epoch: int) -> None:
        self.last, self._ahead = None, []
        keeps_workers = samplers.is_plain_loader(self.data) and self.data.persistent_workers
        if (
            keeps_workers
            and epoch > 1
            and not self._started
            and self.kind == schema.ITERABLE_SOURCE
        ):
            # torch draws a seed only when it starts workers, which an unbroken run did long ago.
            with rng.forked(generators=[self.data.generator] if self.data.generator else []):
                self._start()
        else:
            self._start()

    def _start(self) -> None:
        self._started = True
        if hasattr(self._running, "worker_init_fn") and hasattr(self._running, "num_workers"):
            with loader_workers.shielded(self._running), loader_workers.bearing_a_closed_output():
                self._iterator = iter(self._running)
        else:
            self._iterator = iter(self._running)

    def next(self) -> Any:
        batch = self._ahead.pop() if self._ahead else next(self._iterator)
        if type(batch) is Collated:
            batch, self.samples, _ = batch
        elif self._sizes:
            self.samples = next(self._sizes, None)
        self.last = batch.copy() if type(batch) is dict else batch  # A step may pop its labels.
        return batch

    def has_next(self) -> bool:
        """Look ahead, doing as little of the next batch's work as can be."""
        if not self._ahead:
            try:  # Not through `islice`, which calls `__iter__`: that may rewind.
                self._ahead = [next(self._iterator)]
            except StopIteration:
                self._iterator = iter(())  # Some iterators start again when asked again.
        return bool(self._ahead)

    def inexact_reason(self, mid_epoch: bool) -> str | None:
        """What is known beforehand to make a resume inexact."""
        if getattr(self.data, "persistent_workers", False):
            return "persistent workers over an iterable dataset keep state that cannot be saved"
        return None

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any) -> None:
        """Nothing to load: `open` finds the place."""

    def differences(self, state: Any) -> list[str]:
        """How the place that `open` found in mid-epoch differs from the saved one."""
        return []

    def close(self) -> None:
        """End any workers now. A traceback could keep their iterator alive for long."""
        own = self._running is not self.data or not getattr(self.data, "persistent_workers", False)
        plain = samplers.is_plain_loader(self._running)
        kept = torch_private.kept_iterators(self._running).values() if plain else ()
        for iterator in (*kept, self._iterator) if own else ():
            torch_private.end_workers(iterator)
        self._iterator = iter(())


class ListSource(IterableSource):
    """A list or tuple of batches, for an accelerator."""

    def __init__(self, data: Any, device: Device) -> None:
        super().__init__(data)
        self._device, self._place = device, 0
        self._uploader: ListUploader | None = None

    def open(self, epoch: int, skip: int = 0, check: SameMoment | None = None) -> None:
        self.close()
        self._place = 0
        super().open(epoch, skip, check)
        if self.data and marks_of(self.data[0]):
            self._uploader = ListUploader(self.data, self._device)

    def next(self) -> Any:
        batch = super().next()
        self.staged = self._uploader.take(self._place) if self._uploader else None
        self._place += 1
        return batch

    def close(self) -> None:
        if self._uploader:
            self._uploader.close()
        self._uploader = None


class DrawsSource(IterableSource):
    """`Draws`. Its place is a count, and the global streams."""

    kind = schema.DRAWS_SOURCE

    def open(self, epoch: int, skip: int = 0, check: SameMoment | None = None) -> None:
        self._drawn = skip

    def next(self) -> Any:
        if not self.has_next():
            raise StopIteration
        if (turns := turns_of(self.data)) and turns.window:
            turns.seed_streams(turns.number(self._drawn))
        self._drawn += 1
        return self.data.fn()

    def has_next(self) -> bool:
        return self.data.count is None or self._drawn < self.data.count


class StatefulSource(IterableSource):
    """A loader with its own `state_dict`, which is trusted to find its place."""

    kind = schema.STATEFUL_SOURCE

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._before_looking: Any = None

    def _private_copy(self) -> Any:
        return self.data

    def open(self, epoch: int, skip: int = 0, check: SameMoment | None = None) -> None:
        self._before_looking = None
        self._begin(epoch)
        self._sizes = batch_sizes(self.data, skip)

    def pass_over(self, batches: int) -> None:
        with contextlib.suppress(StopIteration):
            for _ in range(batches):
                self.next()

    def next(self) -> Any:
        batch = super().next()
        self._before_looking = self.last = None
        return batch

    def has_next(self) -> bool:
        # When an exhausted loader is restored, some start the next epoch and some yield nothing.
        # So save the state from before this look, and look again on a resume.
        if self._before_looking is None:
            self._before_looking = copy.deepcopy(self.data.state_dict())
        return super().has_next()

    def inexact_reason(self, mid_epoch: bool) -> str | None:
        if mid_epoch and has_shuffle_buffer(getattr(self.data, "dataset", None)):
            return (
                "the state of a shuffled Hugging Face stream leaves out its buffer, whose samples "
                "are lost for this epoch. In a plain DataLoader it is replayed, and loses none"
            )
        if not getattr(self.data, "num_workers", 0):
            return None
        return (
            "a loader with its own state_dict restores its place, but not the random streams of "
            "its workers. If it augments at random, use a plain DataLoader"
        )

    def state_dict(self) -> Any:
        if self._before_looking is None:
            return {"loader": self.data.state_dict(), "at_end": False}
        return {"loader": self._before_looking, "at_end": not self._ahead}

    def load_state_dict(self, state: Any) -> None:
        self.data.load_state_dict(state["loader"])
        if state["at_end"]:
            self._start()
            next(self._iterator, None)
            self._before_looking = state["loader"]

    def differences(self, state: Any) -> list[str]:
        if is_from_hugging_face(getattr(self.data, "dataset", None)):
            return []  # A stream takes up its state only with its next sample.
        return read_back("data", self.data, state["loader"])


class SamplerSource(IterableSource):
    """An ordinary `DataLoader`. To resume, its sampler is replayed, and no sample is loaded."""

    kind = schema.SAMPLER_SOURCE

    def __init__(
        self, data: Any, device: Device, rank: int, order: ResumableSampler | None = None
    ) -> None:
        if order is None:
            order = ResumableSampler(samplers.order_of(data), data.num_workers > 0)
        self._order = order
        if (turns := turns_of(data)) and turns.window:
            order.turns = turns
        super().__init__(data)
        self._device, self._rank = device, rank
        self._receiver: Receiver | None = None
        self._seed: int | None = None
        self._changed_in_workers: str | None = None
        self._given_to_workers: Outline | None = None

    def _private_copy(self) -> Any:
        loader = samplers.copy_loader(self.data, self._order, generator=torch.Generator())
        if loader.num_workers:
            collator = Collator(self.data, watches_streams=not self._order.seeds_batches)
            loader.collate_fn, loader.worker_init_fn = collator, collator.start
        return loader

    def open(self, epoch: int, skip: int = 0, check: SameMoment | None = None) -> None:
        # As iter(loader) does: call iter(sampler), which may shuffle at once, and then draw a seed.
        order = self._order
        self._stop_receiving()
        order.begin(skip, self._rereads() if check and skip else 0)
        if not self.seeds_first:
            order.start()
        self.seeds_first = False
        if epoch == 1 or self._seed is None or not self.data.persistent_workers:
            self._seed = self._draw_seed()
        if self.data.num_workers:
            order.seed = self._seed_of(epoch)
            self._running.generator.manual_seed(order.seed)
        if self.data.persistent_workers and self._workers_are_stale():
            self.close()
            self._running = samplers.copy_loader(self._running)
        self._start()
        in_order = getattr(self.data, "in_order", True)
        if self.data.num_workers and in_order and is_accelerator(self._device):
            self._receive_ahead()
        self._pass_over(skip, check)

    def _seed_of(self, number: int) -> int:
        """The workers' seed for a pass."""
        turns = self._order.turns
        return turns.seed_of_pass(number) if turns else rng.mix(self._seed or 0, number, self._rank)

    def follow(self, epoch: int, share: schema.Share | None) -> None:
        """Have the next pass drawn in the order in which it began, on other ranks."""
        self._order.other_order = share and functools.partial(self._other_order, epoch, share)

    def _other_order(self, epoch: int, share: schema.Share) -> Iterable[Any]:
        sampler = self._order.inner
        if share["order"] == schema.BY_DISTRIBUTED_SAMPLER:
            return _without_done(sampler, share["start"])
        turns = turns_of(self.data) or Turns(0, 1, share["seed"])
        whole = sampler.inner if isinstance(sampler, RankSampler) else sampler
        if share["order"] == schema.BY_SPLIT:
            return RankSampler(whole, turns, epoch - 1)
        return turns.pick(self._as_in_one_process(whole, epoch))

    def _as_in_one_process(self, sampler: Iterable[Any], epoch: int) -> Iterable[Any]:
        return sampler

    def _rereads(self) -> int:
        """One process gets the batch twice. If that gives two batches, reading changes the data."""
        if not getattr(self.data, "in_order", True):
            return 0
        kept = self.resumes_in_the_pass or self._keeps_workers()
        workers: int = self.data.num_workers
        return 2 if not workers else workers + 1 if kept else 1

    def _keeps_workers(self) -> bool:
        return bool(self.data.persistent_workers)

    def _pass_over(self, skip: int, check: SameMoment | None) -> None:
        self.reread = []
        for _ in self._order.draw_first() if check else ():
            with check() if check else contextlib.nullcontext():
                try:
                    self.reread.append(fingerprint(self.next()))
                except Exception:  # The run has trained on it, so its loss costs nothing.
                    self._order.issued.popleft()
        if skip:
            self._order.advance()
        elif self._order.other_order:
            self._order.has_next()  # The shuffle is drawn while the streams are the opening's.
        self.last = self._order.skipped

    def _draw_seed(self) -> int:
        draw = torch.empty((), dtype=torch.int64, device="cpu")
        return int(draw.random_(generator=self.data.generator))

    def _receive_ahead(self) -> None:
        if torch_private.WorkerQueues.are_known():
            self._receiver = Receiver(self._iterator, self._device)
            self._receiver.ask()

    def _stop_receiving(self) -> None:
        if self._receiver:
            self._receiver.close()
        self._receiver = self.staged = None

    def _workers_are_stale(self) -> bool:
        """Whether `set_epoch` or a handler has changed the dataset since this was last asked."""
        now = Outline(held_by_workers(self.data.dataset, self.data.collate_fn))
        before, self._given_to_workers = self._given_to_workers, now
        return before is not None and now.differs_from(before)

    def next(self) -> Any:
        batch = next(self._iterator)
        if self._receiver:
            self.staged = self._receiver.staged
            self._receiver.ask()
        indices = self.last = self._order.issued.popleft()
        if type(batch) is Collated:
            self._changed_in_workers = self._changed_in_workers or batch.changed
            batch, self.samples, _ = batch
            if self.samples is not None:  # With in_order=False, `indices` are another batch's.
                return batch
        self.samples = len(indices) if type(indices) is list else self._count(indices)
        return batch

    def indices_due(self) -> object:
        return next(iter(self._order.issued), None)

    def _count(self, indices: object) -> int | None:
        """Without a batch sampler, an index may be one sample's, or stand for a whole batch."""
        if isinstance(indices, torch.Tensor | np.ndarray):
            return len(indices) if indices.ndim else None
        batched = self.data.batch_sampler is not None and isinstance(indices, Sized)
        return len(indices) if batched else None  # type: ignore[arg-type]

    def has_next(self) -> bool:
        return self._order.has_next()

    def inexact_reason(self, mid_epoch: bool) -> str | None:
        if not self.data.num_workers:
            return None
        if self._changed_in_workers and (mid_epoch or self.data.persistent_workers):
            return (
                f"{self._changed_in_workers} changes in the loader's workers, whose copies cannot "
                "be saved. Set num_workers=0. If the dataset has a generator of its own, it can "
                "draw from torch, random or numpy.random instead"
            )
        if not getattr(self.data, "in_order", True):
            return "the loader has in_order=False, so its batches come in no fixed order"
        return None

    def close(self) -> None:
        self._stop_receiving()
        super().close()

    def state_dict(self) -> Any:
        return {"seed": self._seed, "changed": self._changed_in_workers}

    def load_state_dict(self, state: Any) -> None:
        self._seed, self._changed_in_workers = state["seed"], state["changed"]


class TorchSeededSource(SamplerSource):
    """For `seed_batches=False`. Each worker is seeded once, as by `iter(loader)`.

    What a batch draws then depends on the batches before it, so a resume may have to load those.
    """

    def __init__(self, data: Any, device: Device, rank: int) -> None:
        super().__init__(data, device, rank, ResumableSampler(order_of(data), False))
        self._before_the_seed = torch.Generator().get_state()

    def open(self, epoch: int, skip: int = 0, check: SameMoment | None = None) -> None:
        if not self._changed_in_workers:
            return super().open(epoch, skip, check)
        loads = skip if self.resumes_in_the_pass else 0
        super().open(epoch, skip - loads)
        with contextlib.suppress(StopIteration):
            for _ in range(loads):
                self.next()

    def _draw_seed(self) -> int:
        self._before_the_seed = (self.data.generator or torch.default_generator).get_state()
        return super()._draw_seed()

    def _start(self) -> None:
        self._running.generator.set_state(self._before_the_seed)
        super()._start()

    def _workers_are_stale(self) -> bool:
        return False

    def inexact_reason(self, mid_epoch: bool) -> str | None:
        if self._changed_in_workers and self.data.persistent_workers:
            return (
                f"{self._changed_in_workers} changes in the loader's persistent workers, where it "
                "cannot be saved. Start the run with prefetch=True, or without persistent_workers"
            )
        return super().inexact_reason(mid_epoch=False)


def _without_done(batches: BatchSampler, done: int) -> Iterator[list[int]]:
    """A `DistributedSampler` deals out samples, so `done` batches may end inside a rank's batch."""
    sampler: Any = batches.sampler
    partly_done, rest = divmod(done, sampler.num_replicas)
    trained = len(range(sampler.rank, rest * batches.batch_size, sampler.num_replicas))
    for number, indices in enumerate(batches):
        yield indices[trained:] or indices[-1:] if number == partly_done else indices


def has_true_length(data: Any) -> bool:
    """Whether `len` is sure to be right: no code of the user's decides how many batches come."""
    if is_indexed(data):
        return type(data).__len__ is DataLoader.__len__ and has_true_length(order_of(data))
    if isinstance(data, RankSampler):
        return has_true_length(data.inner)
    if type(data) in (*LISTS, range, torch.Tensor, np.ndarray, Draws, RankDraws):
        return True
    if not type(data).__module__.startswith("torch.utils.data.") or isinstance(data, DataLoader):
        return False
    if isinstance(data, BatchSampler):
        return has_true_length(data.sampler)
    return isinstance(data, torch.utils.data.Sampler)


def batch_sizes(data: Any, skip: int = 0) -> Iterator[int] | None:
    """The samples in each batch of a `DataLoader` with its own `__iter__`, if that is known."""
    if isinstance(data, RankIterable):
        whole = batch_sizes(data.dataset)
        return whole and islice(data.turns.pick(whole), skip, None)
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return None
    size, sampler = data.batch_size, data.sampler
    is_torchs = type(sampler).__module__.startswith(("torch.", "torchdata."))
    if not (size and is_torchs and isinstance(sampler, Sized)):
        return None
    total = len(sampler)
    return (min(size, total - start) for start in range(skip * size, total, size))


def keeps_its_place(data: object) -> bool:
    """Whether a loader's own `state_dict` is the way to resume it."""
    # Accelerate's loaders have the methods, which work only over a StatefulDataLoader.
    works = is_stateful(data) and getattr(data, "use_stateful_dataloader", True)
    return bool(works) and not has_shuffle_buffer(data)


def has_shuffle_buffer(data: object) -> bool:
    """Whether it is a Hugging Face stream that shuffles. Its state leaves the buffer out."""
    found = search(data, limit=1000) if is_from_hugging_face(data) else ()
    return any("BufferShuffled" in type(each.value).__name__ for each in found)


def is_from_hugging_face(data: object) -> bool:
    return any(each.__module__.startswith("datasets.") for each in type(data).__mro__)
