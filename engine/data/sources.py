"""Three ways to go through an epoch, and to get back into the middle of one."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from engine import schema
from engine.data import samplers
from engine.data.rank_split import RankSampler
from engine.protocols import is_stateful
from engine.runtime import platform, rng
from engine.runtime.batches import fingerprint


def source_for(data: Any, rank: int) -> "IterableSource":
    if is_stateful(data):
        return StatefulSource(data)
    return SamplerSource(data, rank) if samplers.is_indexed(data) else IterableSource(data)


class IterableSource:
    """Any iterable. To resume, its first batches are read again and thrown away."""

    kind: schema.SourceKind = schema.ITERABLE_SOURCE

    def __init__(self, data: Any) -> None:
        self.data = data
        self._running = samplers.copy_loader(data) if samplers.is_plain_loader(data) else data
        self._iterator: Iterator[Any] = iter(())
        self._last: Any = None

    def open(self, epoch: int, skip: int = 0) -> None:
        self._start()
        self._last = None
        for self._last in islice(self._iterator, skip):  # noqa: B020
            pass

    def _start(self) -> None:
        if hasattr(self._running, "worker_init_fn") and hasattr(self._running, "num_workers"):
            with platform.shielded(self._running):
                self._iterator = iter(self._running)
        else:
            self._iterator = iter(self._running)

    def next(self) -> Any:
        batch = next(self._iterator)
        self._last = batch.copy() if type(batch) is dict else batch  # A step may pop its labels.
        return batch

    def last_batch_hash(self) -> int | None:
        """A checksum of the last batch taken, which a faithful resume finds again."""
        return fingerprint(self._last)

    def inexact_reason(self) -> str | None:
        """What is known beforehand to make a resume inexact."""
        if not getattr(self.data, "num_workers", 0):
            return None
        if rng.generators_in(getattr(self.data, "dataset", None)):
            return (
                "the dataset holds a random generator of its own, and its copies in the workers "
                "cannot be saved. Draw from torch, random or numpy.random instead."
            )
        return self._worker_reason()

    def _worker_reason(self) -> str | None:
        if getattr(self.data, "persistent_workers", False):
            return "persistent workers over an iterable dataset keep state that cannot be saved."
        return None

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any) -> None:
        """Nothing to load: `open` finds the place."""

    def near_end(self) -> None:
        """The epoch's last batch has been taken, and `next` is about to find that out."""

    def close(self) -> None:
        """End any workers now. A traceback could keep their iterator alive for long."""
        own = self._running is not self.data or not getattr(self.data, "persistent_workers", False)
        if own and (shut_down := getattr(self._iterator, "_shutdown_workers", None)):
            shut_down()
        self._iterator = iter(())


class StatefulSource(IterableSource):
    """A loader with its own `state_dict`, which is trusted to find its place."""

    kind = schema.STATEFUL_SOURCE

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._running = data
        self._at_end: Any = None

    def open(self, epoch: int, skip: int = 0) -> None:
        self._at_end = None
        super().open(epoch)

    def next(self) -> Any:
        batch = super().next()
        self._at_end = None
        return batch

    def near_end(self) -> None:
        # When an exhausted loader is restored, some start the next epoch and some yield nothing.
        # So save the state from just before the end, and run off the end again on a resume.
        self._at_end = copy.deepcopy(self.data.state_dict())

    def last_batch_hash(self) -> None:
        return None

    def _worker_reason(self) -> str:
        return (
            "a loader with its own state_dict restores its place, but not the random streams of "
            "its workers. If it augments at random, use a plain DataLoader."
        )

    def state_dict(self) -> Any:
        if self._at_end is None:
            return {"loader": self.data.state_dict(), "at_end": False}
        return {"loader": self._at_end, "at_end": True}

    def load_state_dict(self, state: Any) -> None:
        self.data.load_state_dict(state["loader"])
        if state["at_end"]:
            self._start()
            next(self._iterator, None)
            self._at_end = state["loader"]


class SamplerSource(IterableSource):
    """An ordinary `DataLoader`. To resume, its sampler is replayed, and no sample is loaded."""

    kind = schema.SAMPLER_SOURCE

    def __init__(self, data: Any, rank: int) -> None:
        super().__init__(data)
        self._rank = rank
        self._seed: int | None = None
        self._order = samplers.ResumableSampler(samplers.order_of(data), data.num_workers > 0)
        self._running = samplers.copy_loader(data, self._order, generator=torch.Generator())

    def open(self, epoch: int, skip: int = 0) -> None:
        # The very draw that iter(loader) makes, so the training stream is that of a plain loop.
        if epoch == 1 or self._seed is None or not self.data.persistent_workers:
            draw = torch.empty((), dtype=torch.int64, device="cpu")
            self._seed = int(draw.random_(generator=self.data.generator))
        order = self._order
        order.skip, order.skipped = skip, None
        if self.data.num_workers:
            order.seed = rng.mix(self._seed, epoch, self._rank)
            self._running.generator.manual_seed(order.seed)
        order.begin()
        self._start()
        if skip:
            order.advance()
        self._last = order.skipped

    def next(self) -> Any:
        batch = next(self._iterator)
        self._last = self._order.issued.popleft()
        return batch

    def _worker_reason(self) -> str | None:
        if not getattr(self.data, "in_order", True):
            return "the loader has in_order=False, so its batches come in no fixed order."
        return None

    def state_dict(self) -> Any:
        return {"seed": self._seed, "share": getattr(self._order.inner, "seed", None)}

    def load_state_dict(self, state: Any) -> None:
        self._seed = state["seed"]
        if isinstance(self._order.inner, RankSampler) and state["share"] is not None:
            self._order.inner.seed = state["share"]
