"""Hands the loop its batches, and knows the place in the data. For the training thread.

Nothing is fetched before the step that needs it, so loading and the step draw from the random
streams in the same order as in a plain loop.
"""

import copy
from collections.abc import Iterable
from typing import Any, cast

from engine import schema
from engine.data import samplers
from engine.data.sources import StatefulSource, source_for
from engine.errors import warn_inexact
from engine.protocols import is_stateful
from engine.runtime import rng
from engine.runtime.collectives import Collectives
from engine.runtime.device import Device

END: Any = object()
_REMEDY = "If it has state of its own, give it state_dict and load_state_dict methods."


def require_iterable(name: str, data: Any) -> None:
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise TypeError(
            f"{name} must be an iterable of batches; got {type(data).__name__}. "
            "Put a dataset into a DataLoader."
        )


class Feed:
    def __init__(
        self, data: Any, device: Device, ranks: Collectives, limit: int | None = None
    ) -> None:
        self._source = source_for(data, ranks.rank)
        self._device, self._ranks = device, ranks
        self.generators = rng.generators_in(data)
        saves_itself = isinstance(self._source, StatefulSource)
        self._stateful = [] if saves_itself else list(filter(is_stateful, samplers.parts_of(data)))
        lengths = ranks.gather(_length(data))
        known = [] if None in lengths else [length or 0 for length in lengths]
        self.length = max(known, default=None)
        """Batches an epoch, on the rank that has most. None if the data has no length."""
        self._even = min(known, default=0)
        self._limit = limit
        """In a dry run, the number of batches after which an epoch is cut short."""
        self.taken = 0
        self.is_padding = False
        """Whether the last batch was borrowed from another rank, and so counts for nothing."""
        self._ahead: list[tuple[Any, bool]] = []
        self._opening: schema.EpochOpening | None = None
        self._may_be_spent = False

    def open(self, epoch: int) -> None:
        self._opening = {"epoch": epoch, "streams": rng.capture(), **self._own_state()}
        samplers.set_epoch(self._source.data, epoch)
        self._source.open(epoch)
        self.taken = 0

    def open_afresh(self) -> None:
        """Start a pass that owes nothing to earlier ones, as each validation does."""
        self._source.open(1)
        self.taken = 0

    def next(self) -> Any:
        """The next batch, on the device, or END."""
        batch, self.is_padding = self._ahead.pop() if self._ahead else self._fetch()
        if batch is END:
            return END
        self.taken += 1
        return self._device.upload(batch)

    def exhausted(self) -> bool:
        """Whether the epoch is known to be over. Without a length, only `next` can find out."""
        if self.taken != self.length:
            return False
        # Run off the end, as a plain loop does: samplers and generators have work to do there.
        self._source.near_end()
        found = self._fetch()
        if found[0] is not END:
            self._ahead.append(found)
        return found[0] is END

    def _fetch(self) -> tuple[Any, bool]:
        if self.taken == self._limit:
            return END, False
        try:
            batch = self._source.next()
        except StopIteration:
            batch = END
        if self._may_be_spent:
            # A loader with no length, saved after an epoch, may first finish that epoch.
            self._may_be_spent = False
            if batch is END and self._opening:
                rng.restore(self._opening["streams"])
                self._source.open(self._opening["epoch"])
                return self._fetch()
        if self._ranks.is_distributed and self.taken >= self._even:
            return self._even_out(batch)
        return batch, False

    def _even_out(self, batch: Any) -> tuple[Any, bool]:
        """Lend a batch to the ranks that have none left: they must still join each collective."""
        some, short = self._ranks.any_rank(batch is not END, batch is END)
        if some and short:
            lender = self._ranks.gather(batch is not END).index(True)
            lent = self._ranks.gather(batch if self._ranks.rank == lender else None)[lender]
            if batch is END:
                return lent, True
        return batch, False

    def close(self) -> None:
        self._source.close()

    def _own_state(self) -> schema.LoaderParts:
        return {
            "generators": [rng.state_of(each) for each in self.generators],
            "parts": copy.deepcopy([each.state_dict() for each in self._stateful]),
        }

    def _load_own_state(self, state: schema.LoaderParts) -> None:
        if len(state["generators"]) == len(self.generators):
            rng.set_states(self.generators, state["generators"])
        if len(state["parts"]) == len(self._stateful):
            for part, saved in zip(self._stateful, state["parts"], strict=True):
                part.load_state_dict(copy.deepcopy(saved))

    def describe(self) -> dict[str, Any]:
        """What must be the same for a resume to be exact."""
        data = self._source.data
        size = getattr(getattr(data, "batch_sampler", None), "batch_size", None)
        return {
            schema.LOADER_KIND: self._source.kind,
            schema.BATCH_SIZE: getattr(data, "batch_size", None) or size,
            schema.BATCHES: self.length,
            schema.WORKERS: bool(getattr(data, "num_workers", 0)),
            schema.LOADER_PARTS: len(self.generators + self._stateful),
        }

    def state_dict(self, mid_epoch: bool) -> schema.FeedState:
        state = cast(schema.FeedState, {"source": self._source.state_dict(), **self._own_state()})
        if mid_epoch and self._opening:
            mark = None if self._ahead or self.is_padding else self._source.last_batch_hash()
            state["opening"], state["taken"] = self._opening, self.taken
            state["length"], state["mark"] = self.length, mark
        elif self._opening:
            state["epoch"] = self._opening["epoch"]
            state["outline"] = samplers.sampler_hash(self._source.data)
        return state

    def rewind(self, state: schema.FeedState) -> None:
        """Put the user's loader and its generators back as they were before any epoch."""
        self._source.load_state_dict(state["source"])
        self._load_own_state(state)

    def load_state_dict(self, state: schema.FeedState, unchanged: dict[str, bool]) -> None:
        """Go back to the saved place. The caller restores the global streams afterwards.

        `unchanged` says which entries of `describe` are as they were.
        """
        source, sure = self._source, all(unchanged.values())
        if unchanged[schema.LOADER_KIND]:
            source.load_state_dict(state["source"])
        if sure and (reason := source.inexact_reason()):
            warn_inexact(reason)
            sure = False
        opening = self._opening = state.get("opening")
        if opening is None:
            self._may_be_spent = isinstance(source, StatefulSource)
            self._load_own_state(state)
            if "epoch" in state:
                samplers.set_epoch(source.data, state["epoch"])
                sure = sure and not self._may_be_spent
                if sure and state["outline"] != samplers.sampler_hash(source.data):
                    warn_inexact(f"the sampler or iterable is not as the run left it. {_REMEDY}")
            return
        self.taken = state["taken"]
        if self.length and state["length"]:  # With other batches, the same share is done.
            self.taken = self.taken * self.length // state["length"]
        rng.restore(opening["streams"])
        self._load_own_state(opening)
        samplers.set_epoch(source.data, opening["epoch"])
        source.open(opening["epoch"], skip=self.taken)
        if sure and state["mark"] not in (None, source.last_batch_hash()):
            warn_inexact(f"replaying the data did not lead to the batch last trained on. {_REMEDY}")
        if len(state["generators"]) == len(self.generators):  # Skipped samples drew nothing.
            rng.set_states(self.generators, state["generators"])


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None
