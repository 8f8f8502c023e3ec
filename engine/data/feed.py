"""Hands the loop its training batches. Its place in the data is a seed, a pass and a count."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from trainbus._checkpoint import schema
from trainbus._common.trees import leaves
from trainbus.engine.data import loaders, splitting
from trainbus.engine.data.batches import Batches, EvalFeed, Job
from trainbus.engine.data.check import OTHER_DATA, REMEDY, DataCheck
from trainbus.engine.data.cursor import END
from trainbus.engine.data.indexed import IndexedSource
from trainbus.engine.data.repeat import EMPTY_PASS
from trainbus.engine.data.sources import StatefulSource
from trainbus.engine.data.stream import Loaded
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.checksums import checksum

T = TypeVar("T")

SHORT_EPOCH = 100
"""A resume checks a finished epoch of an iterable only if it has fewer batches than this."""
NO_GOING_BACK = (
    "A roll-back reads the data again, and a generator can be read only once. Pass a DataLoader, "
    "a list, or an object whose __iter__ starts afresh."
)
NOT_SPLIT = (
    "Every rank has the same training data, so each would train on all of it. Pass split(data) to "
    "fit, or give each rank a share of its own."
)


class Feed(Batches):
    """The training data. Its state includes that of the validation splits in `evals`."""

    def __init__(self, data: Any, job: Job, evals: Mapping[str, EvalFeed]) -> None:
        super().__init__(data, job, trains=True)
        self._evals, self._first_length = evals, self.length
        self._seed_of_split = data.turns.seed if isinstance(data, splitting.Split) else None
        self.check = DataCheck(self.data, self.loader_state, job.state, job.loading.is_saved)
        self.can_go_back = not loaders.is_one_shot(self.data)
        self.last_pass = math.inf
        """The number of the run's last pass. No batch of a later pass is loaded early."""
        self.must_differ_by_rank = False
        """Whether to refuse data that is the same on all ranks, once its first batch is there."""
        self._has_loaded = self._loads_apart = False
        """`_loads_apart` says that a fetch draws nothing from the run's random streams."""
        self._forget()

    def _forget(self) -> None:
        self._number = self.taken = self._taken_over = 0
        """`_taken_over` is how many batches of the pass were done when this attempt resumed it."""
        self.is_open = self.is_padding = self._may_be_spent = False
        """Inside an epoch, `is_open` is False only if the data failed to open before the save."""
        self._opening: schema.Opening | None = None
        self._before_opening: tuple[Any, ...] | None = None
        self._bookmark: tuple[Any, ...] | None = None
        self._generators: list[rng.Generator] | None = None

    def restart(self) -> None:
        """Close the current pass and end any workers, so that a saved place can be loaded."""
        if self._number and not self.can_go_back:
            raise ValueError(NO_GOING_BACK)
        for feed in (self, *self._evals.values()):
            feed.close()
        self._forget()

    def _use_seed(self, seed: int | None) -> None:
        """Set the seed: the same on ranks that take turns, and different on all other ranks."""
        is_split, rank = self._turns.is_split, self._ranks.rank
        self._seed = self._ranks.gather(seed)[0] if is_split else seed
        self._turns.seed = rng.mix(seed or 0, rank) if rank and not is_split else self._seed or 0

    def choose_seed(self) -> None:
        """Choose the seed, if the data needs one. A loader without workers draws nothing here."""
        if self._seed is not None or not self._source.is_seeded:
            return
        if self.global_turns:
            self._use_seed(torch.initial_seed())
        elif self._turns.is_split:
            self._use_seed(self._seed_of_split)
        else:
            self._use_seed(loaders.draw_seed(self.data))

    def note_skip(self) -> None:
        """Note that batches are being skipped, so later epochs may be shuffled differently."""
        self.check.forget_after(self._number)

    def open(self, epoch: int, done: int = 0) -> None:
        """Open an epoch's pass, of which `done` batches have been trained on."""
        self.choose_seed()
        self._before_opening = self._number, self._opening, self._turns.start
        self._number, self.is_open, self._generators = epoch, False, None
        self._opening = {**self._moment(), "order": self._source.order_of_pass(epoch)}
        self._set_up_pass(done)
        self._open(self._opening)
        self._prepare_evals()
        self.taken = self._taken_over = 0
        self.is_open, self._before_opening, self.check.first = True, None, None

    def _set_up_pass(self, done: int) -> None:
        """Call `set_epoch` and measure the data. All ranks must call this."""
        loaders.set_epoch(self.data, self._number)
        self._begin_pass(self._number, done)

    def _open(self, opening: schema.Opening, place: schema.Place | None = None) -> None:
        source, number = self._source, self._number
        if isinstance(source, IndexedSource):
            following = number + 1, source.order_of_pass(number + 1)
            source.following = following if number < self.last_pass else None
            source.sets_epochs = True
        source.open(opening["order"], place)
        has_workers = isinstance(source, IndexedSource) and self.data.num_workers > 0
        self._loads_apart = has_workers and opening["order"]["seed"] is not None

    def _prepare_evals(self) -> None:
        for feed in self._evals.values():
            feed.prepare()

    def _moment(self) -> schema.Moment:
        return {**self.loader_state.capture(), "streams": rng.capture(self._device.where)}

    def _go_to(self, moment: schema.Moment) -> None:
        self.loader_state.mend(moment, parts=not self._keeps_its_place)
        rng.restore(moment["streams"], self._device.where)

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        moment = self._moment()
        yield
        self._go_to(moment)

    def _from_the_start(self, read: Callable[[], T], place: schema.Place | None = None) -> T:
        """Call `read`. If restored data only finishes its last pass, open it and read again."""
        found, cursor, opening = read(), self._source.cursor, self._opening
        if cursor.asked:
            self.loader_state.note_reading()
        was_spent, self._may_be_spent = self._may_be_spent, False
        if was_spent and opening and cursor.has_ended and cursor.asked == 1:
            self.loader_state.mend(opening, parts=False)
            rng.restore(opening["streams"], self._device.where)
            self._source.open(opening["order"], place)
            return read()
        return found

    def _fetch(self) -> Loaded | None:
        if self._source.taken or self._taken_over:
            return self._source.next()
        watches = self.global_turns and self.indexed_loader and not self._has_loaded
        before = self._datasets_state() if watches else {}
        loaded = self._from_the_start(self._source.next)
        if not self._has_loaded:
            self._has_loaded = True
            self._look_at_the_first_batch(loaded and loaded.batch, before)
        if loaded and self.check.is_active:
            self.check.note_first(self._number, loaded.batch)
        return loaded

    def _datasets_state(self) -> dict[str, int]:
        found = self.loader_state.checksums().items()
        return {path: each for path, each in found if "sampler" not in path}

    def _look_at_the_first_batch(self, batch: object, before: dict[str, int]) -> None:
        self.loader_state.search_again()  # Loading may have made a generator.
        _warn_of_single_rows(self.data, batch)
        now = self._datasets_state() if before else {}
        if path := next(
            (x for x in now if now[x] != before.get(x)), before and self._source.unsaved
        ):
            warnings.warn(
                f"{path} changes as samples are loaded, so despite global_batches the run depends "
                "on the number of ranks. Draw from torch, random or numpy.random instead.",
                stacklevel=1,
            )
        if self.must_differ_by_rank and not self.is_split:
            self._refuse_the_same_data(batch)

    def _refuse_the_same_data(self, batch: object) -> None:
        """Raise if all ranks have the same data. Plain numbers, as from a `range`, are allowed."""
        ranks, kinds = self._ranks, (torch.Tensor, np.ndarray, str)
        if all(ranks.gather(splitting.covers_its_dataset(self.data))):
            is_same = splitting.is_the_same_on_all(self.data.dataset, ranks, is_dataset=True)
        elif all(ranks.gather(type(self.data) in loaders.LISTS)):
            is_same = splitting.is_the_same_on_all(self.data, ranks, is_dataset=True)
        else:
            is_same = splitting.is_the_same_on_all(batch, ranks)
        if is_same and any(isinstance(each, kinds) for _, each in leaves(batch)):
            raise ValueError(NOT_SPLIT)

    def has_next(self) -> bool:
        """Whether any rank has another batch. This may load it, so ask only at the claimed end."""
        if self.taken == self._limit:
            return False
        with rng.forked(self._device.where) if self.global_turns else contextlib.nullcontext():
            return self._ranks.any_rank(self._source.has_next())[0]

    def exhausted(self) -> bool:
        """Whether the epoch has ended at its length. Only `next` finds an end elsewhere."""
        if self.taken != self.length or self.has_next():
            return False
        if self.taken != self._limit:
            self._source.next()  # A loader ends its workers here.
        return True

    def bookmark(self, batches: int) -> None:
        """Note the place, for `go_back`, before an update of that many batches."""
        source, streams = self._source, None
        if batches > 1 or self.global_turns or not self._loads_apart:
            if self._generators is None:
                self._generators = self.loader_state.generators()
            streams = rng.Streams(self._device.where, self._generators)
        self._bookmark = streams, self.taken, self.is_padding, source.last, source.cursor.asked

    def go_back(self) -> str | None:
        """After a failure, return to the bookmark, or to before the epoch that failed to open.

        The feed can then be saved, but not read further. Returns why it cannot go back, or None.
        """
        source, opening = self._source, self._opening
        if self._keeps_its_place:
            return "the loader keeps its own place, which may have moved past that step"
        if opening and self._before_opening:
            self._number, self._opening, self._turns.start = self._before_opening
            if self._number:
                loaders.set_epoch(self.data, self._number)
            self._go_to(opening)
        elif opening is None or self._bookmark is None:
            return "the place in the data is not known"
        elif path := self.loader_state.moved_since(opening):
            return f"{path} has state of its own, which may have moved past that step"
        else:
            streams, self.taken, self.is_padding, source.last, asked = self._bookmark
            if streams:
                streams.restore()
                source.cursor.asked = asked
        return None

    @property
    def loading(self) -> str:
        """The value of `RunStart.loading`."""
        if not loaders.is_indexed(self.data):
            return "other"
        return "workers" if self.data.num_workers else "no workers"

    def describe(self) -> dict[str, Any]:
        """What must be the same for a resume to be exact."""
        data, kind = self.data, self._source.kind
        is_seeded_alike = self.global_turns and kind == schema.SAMPLER_SOURCE
        return {
            schema.GLOBAL_BATCHES: bool(self.global_turns),
            schema.LOADER_KIND: kind,
            schema.BATCH_SIZE: getattr(data, "batch_size", None) or self.loader_state.first_size,
            schema.BATCHES: self._first_length,
            schema.WORKERS: bool(getattr(data, "num_workers", 0)) and not is_seeded_alike,
        }

    @property
    def sharing(self) -> schema.Sharing:
        """How the ranks share the data, which says whether a count of batches gives the place."""
        if self._turns.is_split:
            return schema.ONE_ORDER
        if splitting.is_dealt_out(self.data):
            return schema.BY_SAMPLER
        return schema.BY_THE_USER if self._ranks.is_distributed else schema.ONE_ORDER

    def state_dict(self, mid_epoch: bool) -> schema.FeedState:
        source, turns = self._source, self._turns
        done = self.taken if turns.window else turns.start + self.taken * self._ranks.world
        place = source.place() if mid_epoch and self.is_open else None
        if place and self.is_padding:
            place.pop("last", None)
        return {
            **self.loader_state.capture(),
            "seed": self._seed,
            "pass_number": self._number,
            "done": max(done, self._taken_over),
            "length": self._whole_length,
            "sharing": self.sharing,
            "opening": self._opening,
            "place": place,
            "own_place": source.state_dict() if isinstance(source, StatefulSource) else None,
            "unsaved": source.unsaved,
            "checks": self.check.state_dict(),
            "evals": {name: feed.state_dict() for name, feed in self._evals.items()},
        }

    def load_state_dict(self, state: schema.FeedState, checks: bool, is_new: bool) -> list[str]:
        """Go back to the saved place, and return the reasons why that may not be exact.

        With `checks`, the first batch is read again. `is_new` says that no batch has been taken
        yet. The caller restores the global streams afterwards.
        """
        source, place, own_place = self._source, state["place"], state["own_place"]
        self.loader_state.search_again()
        self.check.load_state_dict(state["checks"])
        self._use_seed(state["seed"])
        self._number, self._opening = state["pass_number"], state["opening"]
        if self._number or self.global_turns:
            self.choose_seed()
        source.unsaved, symptoms, reread = state["unsaved"], [], []
        if own_place and isinstance(source, StatefulSource):
            source.load_state_dict(own_place)
        checks &= bool(self.check.first) and self.can_go_back and not self._keeps_its_place
        checks &= not self.loader_state.follows_the_run()
        if place and self._opening:
            reread = self._find_the_place(self._opening, state, place, checks)
            symptoms = self._symptoms(state, place)
        else:
            reread = self._read_last_pass_again(state) if checks and is_new else []
            self._stand_between_passes(state)
        causes = self.loader_state.mend(state)
        if self._keeps_its_place:  # It restores its own parts, when it sees fit.
            causes = []
        if reason := source.inexact_reason(mid_epoch=self.is_open):
            causes.insert(0, reason)
        for name in (name for name in self._evals if name in state["evals"]):
            problems = self._evals[name].load_state_dict(state["evals"][name])
            causes += [f"in evals[{name!r}], {each}" for each in problems]
        if self.is_open:
            self._prepare_evals()
        where = state["checks"], self._number, self.is_open
        return causes + self.check.differences(*where, reread, symptoms)

    def _find_the_place(
        self, opening: schema.Opening, state: schema.FeedState, place: schema.Place, checks: bool
    ) -> list[int]:
        """Open the pass as before, and skip what is done. Returns the first batch's checksums."""
        source, turns, done, world = self._source, self._turns, state["done"], self._ranks.world
        self._go_to(opening)
        self._set_up_pass(done)
        then, now = self._ranks.gather((state["length"], self._whole_length))[0]
        if then and now and then != now:  # The same share of the epoch counts as done.
            done, place = done * now // then, {"asked": 0, "tape": {}}
            self._begin_pass(self._number, done)
        self._open(opening, place)
        self.is_open, self._taken_over = True, done
        self.taken = done if turns.window else done // world
        own = turns.count(done) if turns.is_split else self.taken
        self._may_be_spent = not self._keeps_its_place
        check = self._leaving_no_trace if checks else None
        reread = self._from_the_start(lambda: source.skip(own, check), place)
        self._may_be_spent = not own and not (self._keeps_its_place and state["own_place"])
        source.read_up_to(place)
        if isinstance(source, IndexedSource) and not turns.is_split:
            source.leave_out(done % world)
        return reread

    def _symptoms(self, state: schema.FeedState, place: schema.Place) -> list[str]:
        source, then, now = self._source, state["length"], self._whole_length
        if then and then != now:
            return [f"the epoch had {then} batches, and now has {now}. {REMEDY}"]
        if isinstance(source, StatefulSource) and state["own_place"]:
            return source.read_back(state["own_place"])
        if "last" in place and place["last"] != checksum(source.last):
            return [
                f"reading the data again did not lead to the batch last trained on. {OTHER_DATA}"
            ]
        return []

    def _read_last_pass_again(self, state: schema.FeedState) -> list[int]:
        """Between epochs, read the last epoch's first batch again, and return its fingerprints.

        The pass is read to its end, where a sampler or an iterable may rewind itself. An indexed
        dataset loads only that first batch. Where reading is not safe, the list is empty.
        """
        source, opening, is_indexed = self._source, self._opening, self.indexed_loader is not None
        is_short = source.kind == schema.ITERABLE_SOURCE and state["done"] + 1 < SHORT_EPOCH
        if not (opening and (is_indexed or is_short)) or source.inexact_reason(mid_epoch=False):
            return []
        if self.check.set_at_start or self.check.has_just_read(self._number):
            return []
        try:
            self._go_to(opening)
            loaders.set_epoch(self.data, self._number)
            self._turns.pass_number, self._turns.start = self._number, 0
            self._open(opening)
            self._may_be_spent, count = True, state["done"] + 1
            found = self._from_the_start(lambda: source.skip(count, self._leaving_no_trace))
        except Exception:  # If the cause lasts, the next epoch raises it.
            return []
        finally:
            source.close()
        has_new_workers = is_indexed and self.data.num_workers and not self.data.persistent_workers
        return found[:1] if has_new_workers else found

    def _stand_between_passes(self, state: schema.FeedState) -> None:
        turns, self._may_be_spent = self._turns, True
        self.taken = state["done"] if turns.window else state["done"] // self._ranks.world
        turns.pass_number = self._number
        turns.start = 0 if turns.window else state["done"] % turns.world
        if self._number:
            loaders.set_epoch(self.data, self._number)


class RepeatFeed(Feed):
    """The feed for `Repeat`: one endless epoch, which is made of many passes."""

    def __init__(self, loader: Any, job: Job, evals: Mapping[str, EvalFeed]) -> None:
        super().__init__(loader, job, evals)
        self._left, self._limit = self._limit or -1, None
        """In a dry run, how many more batches there are, over all passes."""

    def _measure(self) -> None:
        super()._measure()
        self.ends_at = None

    def open(self, epoch: int, done: int = 0) -> None:
        if turns := self.global_turns:  # The update that is under way goes on into this pass.
            done = turns.start - self.taken
        super().open(self._number + 1, done)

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
    """Warn if a Hugging Face dataset was passed without a loader, and so yields single rows."""
    if loaders.is_from_hugging_face(data) and isinstance(batch, Mapping):
        columns = batch.values()
        if any(isinstance(x, int | float | str) or getattr(x, "ndim", 1) == 0 for x in columns):
            warnings.warn(
                f"The training data is a {type(data).__name__}, so each step gets a single row, in "
                "a fixed order. Put it into a DataLoader, with a batch_size.",
                stacklevel=1,
            )
