"""Goes through an ordinary `DataLoader` by way of its sampler."""

from collections.abc import Sized
from types import FunctionType
from typing import Any

import numpy as np
import torch

from engine import schema
from engine.data import samplers, unsaved
from engine.data.ahead import Receiver, is_accelerator
from engine.data.collating import Collated, Collator, held_by_workers
from engine.data.loader_state import LoaderState
from engine.data.rank_split import RankSampler
from engine.data.samplers import ResumableSampler
from engine.data.search import search
from engine.data.sources import IterableSource
from engine.runtime import rng
from engine.runtime.device import Device


class SamplerSource(IterableSource):
    """An ordinary `DataLoader`. To resume, its sampler is replayed, and no sample is loaded."""

    kind = schema.SAMPLER_SOURCE

    def __init__(
        self, data: Any, device: Device, rank: int, order: ResumableSampler | None = None
    ) -> None:
        if order is None:
            order = ResumableSampler(samplers.order_of(data), data.num_workers > 0)
        self._order = order
        super().__init__(data)
        self._device, self._rank = device, rank
        self._receiver: Receiver | None = None
        self._seed: int | None = None
        self._sampler_first = not data.num_workers
        self._changed_in_workers: str | None = None
        self._given_to_workers: dict[str, object] | None = None

    def _private_copy(self) -> Any:
        loader = samplers.copy_loader(self.data, self._order, generator=torch.Generator())
        if loader.num_workers:
            collator = Collator(self.data)
            loader.collate_fn, loader.worker_init_fn = collator, collator.start
        return loader

    def open(self, epoch: int, skip: int = 0) -> None:
        # As iter(loader) does: call iter(sampler), which may shuffle at once, and then draw a seed.
        order = self._order
        self._stop_receiving()
        order.begin(skip)
        if self._sampler_first:
            order.start()
        if epoch == 1 or self._seed is None or not self.data.persistent_workers:
            self._seed = self._draw_seed()
        if self.data.num_workers:
            order.seed = rng.mix(self._seed, epoch, self._rank)
            self._running.generator.manual_seed(order.seed)
        if self.data.persistent_workers and self._workers_are_stale():
            self.close()
            self._running._iterator = None
        self._start()
        in_order = getattr(self.data, "in_order", True)
        if self.data.num_workers and in_order and is_accelerator(self._device):
            self._receive_ahead()
        if skip:
            order.advance()
        self.last = order.skipped

    def _draw_seed(self) -> int:
        draw = torch.empty((), dtype=torch.int64, device="cpu")
        return int(draw.random_(generator=self.data.generator))

    def _receive_ahead(self) -> None:
        self._receiver = Receiver(self._iterator, self._device)
        self._receiver.ask()

    def _stop_receiving(self) -> None:
        if self._receiver:
            self._receiver.close()
        self._receiver = self.staged = None

    def _workers_are_stale(self) -> bool:
        """Whether `set_epoch` or a handler has changed the dataset since this was last asked."""
        held = held_by_workers(self.data.dataset, self.data.collate_fn)
        found = search(held)
        now: dict[str, object] = {
            each.path: each.value if type(each.value) is FunctionType else type(each.value)
            for each in found
        }
        now |= unsaved.checksums(found) | LoaderState(held).checksums()
        before, self._given_to_workers = self._given_to_workers, now
        return before not in (None, now)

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
        return {
            "seed": self._seed,
            "share": getattr(self._order.inner, "seed", None),
            "sampler_first": self._sampler_first,
            "changed": self._changed_in_workers,
        }

    def load_state_dict(self, state: Any) -> None:
        self._seed, self._sampler_first = state["seed"], state.get("sampler_first", False)
        if isinstance(self._order.inner, RankSampler) and state["share"] is not None:
            self._order.inner.seed = state["share"]
        # Where the checkpoint does not say, a generator in the dataset is taken to be in use.
        holds_generator = self.data.num_workers and rng.generators_in(self.data.dataset)
        self._changed_in_workers = state.get("changed", "data.dataset" if holds_generator else None)
