"""Ways to go through an epoch, and to get back into the middle of one."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

from engine import schema
from engine.data import samplers
from engine.data.ahead import ListUploader, Staged, marks_of
from engine.data.collating import Collated, Collator
from engine.data.lengths import batch_sizes
from engine.data.loader_state import read_back
from engine.data.rank_split import RankIterable
from engine.runtime import platform, rng
from engine.runtime.device import Device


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

    def open(self, epoch: int, skip: int = 0) -> None:
        self._begin(epoch)
        self._sizes = batch_sizes(self.data)
        for _ in range(skip):
            try:
                self.next()
            except StopIteration:
                break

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
            with platform.shielded(self._running), platform.bearing_a_closed_output():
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
            self._ahead = list(islice(self._iterator, 1))
            if not self._ahead:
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
        kept = self._running._iterator if samplers.is_plain_loader(self._running) else None
        iterator = self._iterator if kept is None else kept
        if own and (shut_down := getattr(iterator, "_shutdown_workers", None)):
            shut_down()
        self._iterator = iter(())


class ListSource(IterableSource):
    """A list or tuple of batches, for an accelerator."""

    def __init__(self, data: Any, device: Device) -> None:
        super().__init__(data)
        self._device, self._place = device, 0
        self._uploader: ListUploader | None = None

    def open(self, epoch: int, skip: int = 0) -> None:
        self.close()
        self._place = 0
        super().open(epoch, skip)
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

    def open(self, epoch: int, skip: int = 0) -> None:
        self._drawn = skip

    def next(self) -> Any:
        if not self.has_next():
            raise StopIteration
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

    def open(self, epoch: int, skip: int = 0) -> None:
        self._before_looking = None
        self._begin(epoch)
        self._sizes = batch_sizes(self.data, skip)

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
        return read_back("data", self.data, state["loader"])
