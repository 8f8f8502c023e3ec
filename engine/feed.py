"""Hands the loop its batches, and knows the place in the data. For the training thread.

Nothing is fetched before the step that needs it, so loading and the step draw from the random
streams in the same order as in a plain loop.
"""

import copy
from collections.abc import Iterable
from typing import Any

from engine import loaders, randomness
from engine.device import Device
from engine.errors import warn_inexact
from engine.ranks import Ranks
from engine.sources import Asked, source_for
from engine.subscribers import is_stateful

END: Any = object()
_REMEDY = "If it has state of its own, give it state_dict and load_state_dict methods."


def require_iterable(name: str, data: Any) -> None:
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise TypeError(
            f"{name} must be an iterable of batches; got {type(data).__name__}. "
            "Put a dataset into a DataLoader."
        )


class Feed:
    def __init__(self, data: Any, device: Device, ranks: Ranks) -> None:
        self._source = source_for(data, ranks.rank)
        self._device, self._ranks = device, ranks
        self.generators = randomness.generators_in(data)
        asked = isinstance(self._source, Asked)
        self._stateful = [] if asked else list(filter(is_stateful, loaders.parts_of(data)))
        lengths = ranks.gather(_length(data))
        known = [] if None in lengths else [length or 0 for length in lengths]
        self.length = max(known, default=None)
        """Batches an epoch, on the rank that has most. None if the data has no length."""
        self._even = min(known, default=0)
        self.limit: int | None = None
        """In a dry run, the number of batches after which an epoch is cut short."""
        self.taken = 0
        self.filler = False
        """Whether the last batch was borrowed from another rank, and so counts for nothing."""
        self._ahead: list[tuple[Any, bool]] = []
        self._opening: dict[str, Any] | None = None
        self._may_be_spent = False

    def open(self, epoch: int) -> None:
        self._opening = {"epoch": epoch, "streams": randomness.capture(), **self._own_state()}
        loaders.set_epoch(self._source.data, epoch)
        self._source.open(epoch)
        self.taken = 0

    def open_afresh(self) -> None:
        """Start a pass that owes nothing to earlier ones, as each validation does."""
        self._source.open(1)
        self.taken = 0

    def next(self) -> Any:
        """The next batch, on the device, or END."""
        batch, self.filler = self._ahead.pop() if self._ahead else self._fetch()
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
        if self.taken == self.limit:
            return END, False
        try:
            batch = self._source.next()
        except StopIteration:
            batch = END
        if self._may_be_spent:
            # A loader with no length, saved after an epoch, may first finish that epoch.
            self._may_be_spent = False
            if batch is END and self._opening:
                randomness.restore(self._opening["streams"])
                self._source.open(self._opening["epoch"])
                return self._fetch()
        if self._ranks.many and self.taken >= self._even:
            return self._even_out(batch)
        return batch, False

    def _even_out(self, batch: Any) -> tuple[Any, bool]:
        """Lend a batch to the ranks that have none left: they must still join each collective."""
        some, short = self._ranks.vote(batch is not END, batch is END)
        if some and short:
            lender = self._ranks.gather(batch is not END).index(True)
            lent = self._ranks.gather(batch if self._ranks.rank == lender else None)[lender]
            if batch is END:
                return lent, True
        return batch, False

    def close(self) -> None:
        self._source.close()

    def _own_state(self) -> dict[str, Any]:
        return {
            "generators": [randomness.state_of(each) for each in self.generators],
            "parts": copy.deepcopy([each.state_dict() for each in self._stateful]),
        }

    def _load_own_state(self, state: dict[str, Any]) -> None:
        if len(state["generators"]) == len(self.generators):
            randomness.set_states(self.generators, state["generators"])
        if len(state["parts"]) == len(self._stateful):
            for part, saved in zip(self._stateful, state["parts"], strict=True):
                part.load_state_dict(copy.deepcopy(saved))

    def describe(self) -> dict[str, Any]:
        """What must be the same for a resume to be exact."""
        data = self._source.data
        size = getattr(getattr(data, "batch_sampler", None), "batch_size", None)
        return {
            "the kind of loader": type(self._source).__name__.lower(),
            "the batch size": getattr(data, "batch_size", None) or size,
            "the number of batches": self.length,
            "the use of loader workers": bool(getattr(data, "num_workers", 0)),
            "the number of stateful parts in the loader": len(self.generators + self._stateful),
        }

    def state_dict(self, mid_epoch: bool) -> dict[str, Any]:
        state = {"source": self._source.state_dict(), **self._own_state()}
        if mid_epoch:
            mark = None if self._ahead or self.filler else self._source.mark()
            state.update(opening=self._opening, taken=self.taken, length=self.length, mark=mark)
        elif self._opening:
            state.update(epoch=self._opening["epoch"], outline=loaders.outline(self._source.data))
        return state

    def rewind(self, state: dict[str, Any]) -> None:
        """Put the user's loader and its generators back as they were before any epoch."""
        self._source.load_state_dict(state["source"])
        self._load_own_state(state)

    def load_state_dict(self, state: dict[str, Any], alike: dict[str, bool]) -> None:
        """Go back to the saved place. The caller restores the global streams afterwards.

        `alike` says which entries of `describe` are as they were.
        """
        source, sure = self._source, all(alike.values())
        if alike["the kind of loader"]:
            source.load_state_dict(state["source"])
        if sure and (doubt := source.doubt()):
            warn_inexact(doubt)
            sure = False
        opening = self._opening = state.get("opening")
        if opening is None:
            self._may_be_spent = isinstance(source, Asked)
            self._load_own_state(state)
            if "epoch" in state:
                loaders.set_epoch(source.data, state["epoch"])
                sure = sure and not self._may_be_spent
                if sure and state["outline"] != loaders.outline(source.data):
                    warn_inexact(f"the sampler or iterable is not as the run left it. {_REMEDY}")
            return
        self.taken = state["taken"]
        if self.length and state["length"]:  # With other batches, the same share is done.
            self.taken = self.taken * self.length // state["length"]
        randomness.restore(opening["streams"])
        self._load_own_state(opening)
        loaders.set_epoch(source.data, opening["epoch"])
        source.open(opening["epoch"], skip=self.taken)
        if sure and state["mark"] not in (None, source.mark()):
            warn_inexact(f"replaying the data did not lead to the batch last trained on. {_REMEDY}")
        if len(state["generators"]) == len(self.generators):  # Skipped samples drew nothing.
            randomness.set_states(self.generators, state["generators"])


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None
