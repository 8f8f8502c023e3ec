"""Hands the loop its training batches, and saves and finds its place in the data."""

import contextlib
import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

import torch

from trainbus._checkpoint import schema
from trainbus.engine.data import samplers
from trainbus.engine.data.batches import END, Batches, EvalFeed
from trainbus.engine.data.check import OTHER_DATA, REMEDY, DataCheck
from trainbus.engine.data.loader_state import LoaderState
from trainbus.engine.data.loader_workers import held_by_workers
from trainbus.engine.data.prefetch import Passes, can_prefetch
from trainbus.engine.data.rank_split import RankIterable
from trainbus.engine.data.repeat import EMPTY_PASS
from trainbus.engine.data.resharing import order_of_new_pass
from trainbus.engine.data.sources import (
    SamplerSource,
    StatefulSource,
    is_from_hugging_face,
)
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.checksums import checksum
from trainbus.engine.runtime.device import Device
from trainbus.engine.runtime.rng import Streams

SHORT_EPOCH = 100
"""An epoch of an iterable that has ended is read again only if it has fewer batches than this."""
NO_GOING_BACK = (
    "A roll-back reads the data again, and a generator can be read only once. Pass a DataLoader, "
    "a list, or an object whose __iter__ starts afresh."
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
        self.loader_state = LoaderState(data, state, trains=True)
        super().__init__(data, device, ranks, limit)
        self._evals, self._first_length = evals or {}, self.length
        self._epoch: int | None = None
        self._opening: schema.EpochOpening | None = None
        self._look: tuple[int, schema.EpochOpening] | None = None
        """After how many batches the data was last asked for more, and how things stood then."""
        self._may_be_spent = self._at_first_batch = False
        self._has_loaded = False
        self.check = DataCheck(data, self.loader_state)
        self._generators: list[rng.Generator] | None = None
        self._bookmark: tuple[Any, ...] | None = None
        self._before_opening: tuple[int | None, Any] | None = None
        """The last epoch and the source's state, until the next epoch has opened."""
        self._taken_over: schema.Share | None = None
        """In an epoch that other ranks began."""

    def prefetch(self, last_epoch: float) -> None:
        """Load across the ends of passes, in each loader that allows it. Call it before any."""
        self._prefetch(Passes(are_epochs=True, last=last_epoch))
        for feed in self._evals.values():
            feed.prefetch()

    @property
    def can_go_back(self) -> bool:
        data = self._source.data
        return not samplers.is_one_shot(data.dataset if isinstance(data, RankIterable) else data)

    def seed_afresh(self) -> None:
        """At the start of a run with `global_batches`."""
        if self.global_turns:
            self.global_turns.seed = self._ranks.gather(torch.initial_seed())[0]
            self.seed_alike()

    def note_skip(self) -> None:
        """Batches are being passed over, so the later epochs will be shuffled otherwise."""
        self.check.forget_after(self._epoch or 0)

    def restart(self) -> None:
        if self._epoch is None and not any(feed.taken for feed in self._evals.values()):
            return
        if self._epoch is not None and not self.can_go_back:
            raise ValueError(NO_GOING_BACK)
        super().restart()
        self._epoch = self._opening = self._look = self._generators = self._bookmark = None
        self.check.first = self._taken_over = None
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

    def close(self) -> None:
        super().close()
        if self._turns and not self.global_turns:  # That data is the user's own.
            self._move_turns(self._turns, 0)

    def open(self, epoch: int, start: int = 0) -> None:
        """`start` is the batch with which the first whole update begins."""
        stateful = isinstance(self._source, StatefulSource)
        self._before_opening = self._epoch, None if stateful else self._source.state_dict()
        self._epoch, self._look, self._opening, self._generators = epoch, None, None, None
        self._opening = self._moment()
        samplers.set_epoch(self._source.data, epoch)
        self._follow_edits()
        self._take_over(epoch, None)
        self._begin_turns(epoch, start)
        self._measure_again()
        self._source.open(epoch)
        self._prepare_evals()
        self.taken, self._before_opening, self._at_first_batch = 0, None, True
        self.check.first = None

    def _take_over(self, epoch: int, share: schema.Share | None) -> None:
        self._taken_over = share
        if isinstance(self._source, SamplerSource):
            self._source.follow(epoch, share)

    def share(self) -> schema.Share:
        order = order_of_new_pass(self._source.data, self._ranks.world)
        share = self._taken_over or {"order": order, "seed": torch.initial_seed(), "start": 0}
        return {**share, "seed": self._turns.seed} if self._turns else share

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
        moment = {"epoch": self._epoch or 0, "streams": streams, **self.loader_state.capture()}
        return cast(schema.EpochOpening, moment)

    def _fetch_in_turn(self) -> Any:
        """Each rank has its own copy of the dataset, so loading must change nothing in it."""
        if self._has_loaded or (loader := self.indexed_loader) is None:
            return self._fetch()
        held = LoaderState(held_by_workers(loader.dataset, loader.collate_fn))
        before, batch = held.checksums(), self._fetch()
        self._has_loaded = True
        changed = [path for path, now in held.checksums().items() if before.get(path) != now]
        for path in filter(None, changed[:1] or [self._source.state_dict()["changed"]]):
            warnings.warn(
                f"{path} changes as samples are loaded, so despite global_batches the run depends "
                "on the number of ranks. Draw from torch, random or numpy.random instead.",
                stacklevel=1,
            )
        return batch

    def _fetch(self) -> Any:
        try:
            batch = self._source.next()
        except StopIteration:
            batch = END
        return self._first_of_epoch(batch) if self._at_first_batch else batch

    def _first_of_epoch(self, batch: Any) -> Any:
        # A loader with no length, saved after an epoch, may first finish that epoch.
        spent, self._may_be_spent = self._may_be_spent and batch is END, False
        if spent and self._opening:
            rng.restore(self._opening["streams"], self._device.where)
            self._source.open(self._opening["epoch"])
            return self._fetch()
        self._at_first_batch = False
        if not self._has_loaded:
            self._has_loaded = True
            _warn_of_single_rows(self._source.data, batch)
            self.loader_state.search_again()
        if batch is not END:
            self.check.note_first(self._epoch or 0, batch)
        return batch

    def has_next(self) -> bool:
        """Whether any rank has another batch. This may load it, so ask only at the claimed end."""
        if self.taken == self._limit:
            return False
        if not self._true_length and not (self._look and self._look[0] == self.taken):
            self._look = self.taken, self._moment()
        with rng.forked(self._device.where) if self.global_turns else contextlib.nullcontext():
            return self._ranks.any_rank(self._source.has_next())[0]

    def exhausted(self) -> bool:
        """Whether the epoch is known to be over. Away from its length, only `next` finds out."""
        if self.taken != self.length or self.has_next():
            return False
        if self.taken != self._limit:
            with contextlib.suppress(StopIteration):  # A loader ends its workers here.
                self._source.next()
        return True

    @property
    def loading(self) -> str:
        """As `RunStart.loading` gives it."""
        if self.prefetches or self._source.kind != schema.SAMPLER_SOURCE:
            return "prefetch" if self.prefetches else "other"
        return "workers" if can_prefetch(self._source.data) else "no workers"

    def describe(self) -> dict[str, Any]:
        """What must be the same for a resume to be exact."""
        data = self._source.data
        seeded_alike = self.global_turns and self._source.kind == schema.SAMPLER_SOURCE
        return {
            schema.GLOBAL_BATCHES: bool(self.global_turns),
            schema.LOADER_KIND: self._source.kind,
            schema.BATCH_SIZE: getattr(data, "batch_size", None) or self.loader_state.first_size,
            schema.BATCHES: self._first_length,
            schema.WORKERS: bool(getattr(data, "num_workers", 0)) and not seeded_alike,
        }

    def state_dict(self, mid_epoch: bool) -> schema.FeedState:
        source = self._source
        state = cast(
            schema.FeedState, {"source": source.state_dict(), **self.loader_state.capture()}
        )
        state["share"] = self.share()
        self.check.save_into(state)
        if "first" in state and self._opening and not mid_epoch:
            state["first"].update({"opening": self._opening, "batches": self.taken})
        state["evals"] = {name: feed.state_dict() for name, feed in self._evals.items()}
        if self._any_prefetches():
            state["prefetch"] = True
        if mid_epoch and self._opening:
            state["opening"], state["taken"] = self._opening, self.taken
            state["length"], state["epoch_length"] = self._first_length, self.length
            if not self.is_padding:
                state["checksum"] = checksum(source.last)
            if self._look and self._look[0] == self.taken:
                state["look"] = self._look[1]
        elif self._epoch is not None:
            state["epoch"] = self._epoch
        return state

    def _load_evals(self, state: schema.FeedState) -> list[str]:
        saved = state["evals"]
        return [
            f"in evals[{name!r}], {problem}"
            for name, feed in self._evals.items()
            if name in saved
            for problem in feed.load_state_dict(saved[name])
        ]

    def load_state_dict(
        self, state: schema.FeedState, unchanged: dict[str, bool], is_new: bool
    ) -> list[str]:
        """Go back to the saved place, and return the reasons why that may not be exact.

        `unchanged` says which entries of `describe` are as they were, and `is_new` that no batch
        has been taken yet. The caller restores the global streams afterwards.
        """
        self.loader_state.search_again()
        self._follow_edits()
        self.check.load(state)
        if self._turns:
            self._turns.seed = state["share"]["seed"]
        if unchanged[schema.LOADER_KIND]:
            self._source.load_state_dict(state["source"])
        same_job = (
            all(unchanged.values()) and state.get("prefetch", False) == self._any_prefetches()
        )
        checks = same_job and self.can_go_back and self.check.can_compare
        self._opening = state.get("opening")
        if self._opening:
            symptoms = self._replay(state, self._opening, unchanged, checks)
            reread = self._source.reread
        else:
            reread = self._read_last_epoch_again(state) if checks and is_new else []
            symptoms = []
            self._stand_between_epochs(state)
        source = self._source
        causes = self.loader_state.mend(state)
        if isinstance(source, StatefulSource):  # It restores its own parts, when it sees fit.
            causes = []
        causes += self._load_evals(state)
        symptoms = self.check.differences(state, self._epoch, reread, symptoms)
        if reason := source.inexact_reason(mid_epoch=bool(self._opening)):
            causes.insert(0, reason)
        if (saved := state.get("prefetch", False)) != self._any_prefetches():
            why = f"the run had prefetch={saved}, which shuffles and seeds its loaders otherwise"
            causes, symptoms = [f"{why}. Pass prefetch={saved} to go on as it did"], []
        if self._opening:
            self._prepare_evals()
        return causes + symptoms

    def _read_last_epoch_again(self, state: schema.FeedState) -> list[int]:
        """Between epochs, the fingerprints of the last one's first batch, if it is safe to read.

        The pass is gone through to its end, where a sampler or an iterable may rewind itself. Of
        an indexed dataset, nothing else is loaded.
        """
        first, source = state["first"], self._source
        if (
            "opening" not in first
            or self.check.set_at_start
            or source.inexact_reason(mid_epoch=False)
        ):
            return []
        opening, batches = first["opening"], first["batches"]
        short = source.kind == schema.ITERABLE_SOURCE and batches + 1 < SHORT_EPOCH
        can_be_read = short or source.kind == schema.SAMPLER_SOURCE
        if not can_be_read or self.check.has_just_read(opening["epoch"]):
            return []
        try:
            self._go_to(opening)
            source.resumes_in_the_pass = False
            source.seeds_first = opening.get("seeds_first", False)
            source.open(opening["epoch"], batches + 1, self._same_moment)
            return source.reread
        except Exception:  # If the cause lasts, the next epoch raises it.
            return []
        finally:
            Batches.restart(self)
            self._source.load_state_dict(state["source"])

    @contextlib.contextmanager
    def _same_moment(self) -> Iterator[None]:
        moment = self._moment()
        yield
        self.loader_state.mend(moment)
        rng.restore(moment["streams"], self._device.where)

    def _go_to(self, opening: schema.EpochOpening) -> None:
        rng.restore(opening["streams"], self._device.where)
        self.loader_state.load(opening, parts=not isinstance(self._source, StatefulSource))
        samplers.set_epoch(self._source.data, opening["epoch"])
        if self._turns:
            self._turns.pass_number = opening["epoch"]

    def _stand_between_epochs(self, state: schema.FeedState) -> None:
        self._may_be_spent = isinstance(self._source, StatefulSource)
        self.loader_state.load(state, parts=not self._may_be_spent)
        self._epoch = state.get("epoch")
        self._begin_turns(self._epoch or 0)
        if self._epoch is not None:
            samplers.set_epoch(self._source.data, self._epoch)

    def _replay(
        self,
        state: schema.FeedState,
        opening: schema.EpochOpening,
        unchanged: dict[str, bool],
        checks: bool,
    ) -> list[str]:
        """Start the epoch as it was started, and pass over the batches that are done."""
        source, self._epoch = self._source, opening["epoch"]
        self._go_to(opening)
        share = state["share"]
        if share["start"]:
            self._take_over(self._epoch, share)
        # With `global_batches`, a save comes where an update is about to begin.
        start = state["taken"] if self.global_turns else share["start"]
        self._begin_turns(self._epoch, start)
        self._measure_again()
        self.taken, then, now = state["taken"], state["length"], self._first_length
        if "epoch_length" in state:
            then, now = state["epoch_length"], self.length
        elif then is None:  # The place has been carried over from other ranks.
            now = None
        if then and now and not unchanged[schema.BATCHES]:  # The same share counts as done.
            self.taken = self.taken * now // then
            self._begin_turns(self._epoch, self.taken if self.global_turns else start)
        own = self.global_turns.count(self.taken) if self.global_turns else self.taken
        source.seeds_first = opening.get("seeds_first", False)
        source.open(self._epoch, own, self._same_moment if checks else None)
        if isinstance(source, StatefulSource) and not unchanged[schema.LOADER_KIND]:
            source.pass_over(own)  # It was split, and so has no place of its own to go back to.
        self._at_first_batch = not (own or self._taken_over)

        problems = source.differences(state["source"]) if all(unchanged.values()) else []
        if look := state.get("look"):
            self.loader_state.mend(look)
            rng.restore(look["streams"], self._device.where)
            self._look = self.taken, look
            source.has_next()
        if then != now:
            problems.append(f"the epoch had {then} batches, and now has {now}. {REMEDY}")
        if "checksum" in state and state["checksum"] != checksum(source.last):
            problems.append(
                f"replaying the data did not lead to the batch last trained on. {OTHER_DATA}. If "
                "it shuffles in mid-epoch, as a cycled loader does, give it a seeded generator"
            )
        return problems


class RepeatFeed(Feed):
    """For `Repeat`. The run has one endless epoch, and what `Feed` calls an epoch is a pass."""

    def __init__(self, loader: Any, *arguments: Any) -> None:
        super().__init__(loader, *arguments)
        self._left, self._limit = self._limit or -1, None
        """In a dry run, how many more batches there are, over all passes."""

    def _measure(self) -> None:
        super()._measure()
        self.ends_at = None

    def prefetch(self, last_epoch: float) -> None:
        super().prefetch(math.inf)

    def open(self, epoch: int, start: int = 0) -> None:
        if turns := self.global_turns:  # The update that is under way goes on into this pass.
            start = turns.start - self.taken
        super().open((self._epoch or 0) + 1, start)

    def next(self) -> Any:
        if not self._left:
            return END
        if (batch := super().next()) is END:
            self._bookmark = None
            self.open(1)
            if (batch := super().next()) is END:
                raise ValueError(EMPTY_PASS)
        self._left -= self.width
        return batch

    def exhausted(self) -> bool:
        return False

    def go_back(self) -> str | None:
        return super().go_back() if self._bookmark else "a new pass over the data had begun"


def _warn_of_single_rows(data: object, batch: object) -> None:
    """Unlike torch's datasets, those of Hugging Face can be iterated, and so pass for batches."""
    if is_from_hugging_face(data) and isinstance(batch, Mapping):
        columns = batch.values()
        if any(isinstance(x, int | float | str) or getattr(x, "ndim", 1) == 0 for x in columns):
            warnings.warn(
                f"The training data is a {type(data).__name__}, so each step gets a single row, in "
                "a fixed order. Put it into a DataLoader, with a batch_size.",
                stacklevel=1,
            )
