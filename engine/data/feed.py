"""Hands the loop its batches, and knows the place in the data. For the training thread."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, cast

from engine import schema
from engine.data import samplers
from engine.data.bookmark import Streams
from engine.data.eval_feed import EvalFeed
from engine.data.loader_state import LoaderState
from engine.data.passes import END, Batches
from engine.data.prefetch import Passes
from engine.data.sources import StatefulSource
from engine.errors import warn_inexact
from engine.runtime import rng
from engine.runtime.checksums import checksum, fingerprint
from engine.runtime.collectives import Collectives
from engine.runtime.device import Device

_REMEDY = "If it has state of its own, give it state_dict and load_state_dict methods"
NO_GOING_BACK = (
    "A roll-back reads the data again, and a generator can be read only once. Pass a DataLoader, "
    "a list, or an object whose __iter__ starts afresh."
)


def require_iterable(name: str, data: Any) -> None:
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise TypeError(
            f"{name} must be an iterable of batches; got {type(data).__name__}. "
            "Put a dataset into a DataLoader."
        )


class Feed(Batches):
    """The training data. Its state includes that of the validation splits in `evals`."""

    def __init__(
        self,
        data: Any,
        device: Device,
        ranks: Collectives,
        limit: int | None = None,
        state: Collection[object] = (),
        evals: Mapping[str, EvalFeed] | None = None,
    ) -> None:
        self.loader_state = LoaderState(data, state, by_position=True)
        super().__init__(data, device, ranks, limit)
        self.loader_state.watch()
        self._evals, self._first_length = evals or {}, self.length
        self._epoch: int | None = None
        self._opening: schema.EpochOpening | None = None
        self._look: tuple[int, schema.EpochOpening] | None = None
        """After how many batches the data was last asked for more, and how things stood then."""
        self._may_be_spent = False
        self._generators: list[rng.Generator] | None = None
        self._bookmark: tuple[Any, ...] | None = None
        self._before_opening: tuple[int | None, Any] | None = None
        """The last epoch and the source's state, until the next epoch has opened."""

    def prefetch(self, last_epoch: float) -> None:
        """Load across the ends of passes, in each loader that allows it. Call it before any."""
        self._prefetch(Passes(are_epochs=True, last=last_epoch))
        for feed in self._evals.values():
            feed.prefetch()

    def restart(self) -> None:
        if isinstance(self._source.data, Iterator):
            raise ValueError(NO_GOING_BACK)
        super().restart()
        self._epoch = self._opening = self._look = self._generators = self._bookmark = None
        for feed in self._evals.values():
            feed.restart()

    def _any_prefetches(self) -> bool:
        return any(feed.prefetches for feed in (self, *self._evals.values()))

    def _prepare_evals(self) -> None:
        for feed in self._evals.values():
            feed.prepare()

    @property
    def is_open(self) -> bool:
        """False in an epoch only if the run was saved because that epoch failed to open."""
        return self._opening is not None

    def open(self, epoch: int) -> None:
        stateful = isinstance(self._source, StatefulSource)
        self._before_opening = self._epoch, None if stateful else self._source.state_dict()
        self._epoch, self._look, self._opening, self._generators = epoch, None, None, None
        self._opening = self._moment()
        samplers.set_epoch(self._source.data, epoch)
        self._measure_again()
        self._source.open(epoch)
        self._prepare_evals()
        self.taken, self._before_opening = 0, None

    def bookmark(self) -> None:
        """Note the place, for `go_back`."""
        if self._generators is None:
            self._generators = self.loader_state.generators()
        streams = Streams(self._device.where, self._generators)
        self._bookmark = streams, self.taken, self.is_padding, self._source.last, self._look

    def go_back(self) -> str | None:
        """After a failure, stand at the bookmark, or before the epoch that did not open.

        That is good for a save, but not for more batches. Returns why it cannot be done, or None.
        """
        source, opening = self._source, self._opening
        if isinstance(source, StatefulSource):
            return "the loader keeps its own place, which may have moved past that step"
        if opening and self._before_opening:
            (self._epoch, before), self._opening = self._before_opening, None
            source.load_state_dict(before)
            if self._epoch is not None:
                samplers.set_epoch(source.data, self._epoch)
            self.loader_state.mend(opening)
            rng.restore(opening["streams"], self._device.where)
        elif opening is None or self._bookmark is None:
            return "the place in the data is not known"
        elif path := self.loader_state.moved_since(opening):
            return f"{path} has state of its own, which may have moved past that step"
        else:
            streams, self.taken, self.is_padding, source.last, self._look = self._bookmark
            streams.restore()
        return None

    def _moment(self) -> schema.EpochOpening:
        streams = rng.capture(self._device.where)
        return {"epoch": self._epoch or 0, "streams": streams, **self.loader_state.capture()}

    def _fetch(self) -> Any:
        try:
            batch = self._source.next()
        except StopIteration:
            batch = END
        if self._may_be_spent:
            # A loader with no length, saved after an epoch, may first finish that epoch.
            self._may_be_spent = False
            if batch is END and self._opening:
                rng.restore(self._opening["streams"], self._device.where)
                self._source.open(self._opening["epoch"])
                return self._fetch()
        return batch

    def has_next(self) -> bool:
        """Whether any rank has another batch. This may load it, so ask only at the claimed end."""
        if self.taken == self._limit:
            return False
        if not self._true_length and not (self._look and self._look[0] == self.taken):
            self._look = self.taken, self._moment()
        return self._ranks.any_rank(self._source.has_next())[0]

    def exhausted(self) -> bool:
        """Whether the epoch is known to be over. Away from its length, only `next` finds out."""
        if self.taken != self.length or self.has_next():
            return False
        if self.taken != self._limit:
            with contextlib.suppress(StopIteration):  # A loader ends its workers here.
                self._source.next()
        return True

    def describe(self) -> dict[str, Any]:
        """What must be the same for a resume to be exact."""
        data = self._source.data
        size = getattr(getattr(data, "batch_sampler", None), "batch_size", None)
        return {
            schema.LOADER_KIND: self._source.kind,
            schema.BATCH_SIZE: getattr(data, "batch_size", None) or size,
            schema.BATCHES: self._first_length,
            schema.WORKERS: bool(getattr(data, "num_workers", 0)),
            schema.LOADER_PARTS: self.loader_state.positions,
        }

    def state_dict(self, mid_epoch: bool) -> schema.FeedState:
        source = self._source
        state = cast(
            schema.FeedState, {"source": source.state_dict(), **self.loader_state.capture()}
        )
        state["values"] = self.loader_state.unsaved_values()
        state["evals"] = {name: feed.state_dict() for name, feed in self._evals.items()}
        if self._any_prefetches():
            state["prefetch"] = True
        if mid_epoch and self._opening:
            state["opening"], state["taken"] = self._opening, self.taken
            state["length"], state["epoch_length"] = self._first_length, self.length
            state["mark"] = None
            if not self.is_padding:
                state["checksum"] = checksum(source.last)
            if self._look and self._look[0] == self.taken:
                state["look"] = self._look[1]
        elif self._epoch is not None:
            state["epoch"], state["outline"] = self._epoch, samplers.sampler_hash(source.data)
        return state

    def rewind(self, state: schema.FeedState) -> None:
        """Put the user's loaders and their generators back as they were before any epoch."""
        self._load_evals(state)
        self._source.load_state_dict(state["source"])
        self.loader_state.load(state)

    def _load_evals(self, state: schema.FeedState) -> list[str]:
        saved = state.get("evals", {})
        return [
            f"in evals[{name!r}], {problem}"
            for name, feed in self._evals.items()
            if name in saved
            for problem in feed.load_state_dict(saved[name])
        ]

    def load_state_dict(self, state: schema.FeedState, unchanged: dict[str, bool]) -> None:
        """Go back to the saved place. The caller restores the global streams afterwards.

        `unchanged` says which entries of `describe` are as they were.
        """
        source = self._source
        if unchanged[schema.LOADER_KIND]:
            source.load_state_dict(state["source"])
        self._opening = state.get("opening")
        if self._opening:
            symptoms = self._replay(state, self._opening, unchanged)
        else:
            symptoms = self._stand_between_epochs(state)
        causes = self.loader_state.mend(state) + self._load_evals(state)
        causes += self.loader_state.check_values(state.get("values", {}))
        if reason := source.inexact_reason(mid_epoch=bool(self._opening)):
            causes.insert(0, reason)
        if (saved := state.get("prefetch", False)) != self._any_prefetches():
            why = f"the run had prefetch={saved}, which shuffles and seeds its loaders otherwise"
            causes, symptoms = [f"{why}. Pass prefetch={saved} to go on as it did"], []
        if self._opening:
            self._prepare_evals()
        if all(unchanged.values()) and (problems := causes + symptoms):  # Else it has been said.
            warn_inexact(". Also, ".join(problems[:3]) + ".")

    def _stand_between_epochs(self, state: schema.FeedState) -> list[str]:
        data = self._source.data
        self._may_be_spent = isinstance(self._source, StatefulSource)
        self.loader_state.load(state, parts=not self._may_be_spent)
        self._epoch = state.get("epoch")
        if self._epoch is not None:
            samplers.set_epoch(data, self._epoch)
            if not self._may_be_spent and state["outline"] != samplers.sampler_hash(data):
                return ["the sampler or iterable is not as the run left it. " + _REMEDY]
        return []

    def _replay(
        self, state: schema.FeedState, opening: schema.EpochOpening, unchanged: dict[str, bool]
    ) -> list[str]:
        """Start the epoch as it was started, and pass over the batches that are done."""
        source, self._epoch = self._source, opening["epoch"]
        rng.restore(opening["streams"], self._device.where)
        self.loader_state.load(opening, parts=not isinstance(source, StatefulSource))
        samplers.set_epoch(source.data, self._epoch)
        self._measure_again()
        self.taken, then, now = state["taken"], state["length"], self._first_length
        if "epoch_length" in state:
            then, now = state["epoch_length"], self.length
        if then and now and not unchanged[schema.BATCHES]:  # The same share counts as done.
            self.taken = self.taken * now // then
        source.open(self._epoch, skip=self.taken)

        problems = source.differences(state["source"]) if all(unchanged.values()) else []
        if look := state.get("look"):
            self.loader_state.mend(look)
            rng.restore(look["streams"], self._device.where)
            self._look = self.taken, look
            source.has_next()
        if then != now:
            problems.append(f"the epoch had {then} batches, and now has {now}. {_REMEDY}")
        if "checksum" in state:
            met = state["checksum"] == checksum(source.last)
        else:
            met = state["mark"] in (None, fingerprint(source.last))
        if not met:
            problems.append(
                f"replaying the data did not lead to the batch last trained on. {_REMEDY}"
            )
        return problems
