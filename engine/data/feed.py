"""Hands the loop its batches, and knows the place in the data. For the training thread.

Only workers load a batch before the step that needs it, so loading and the step draw from the
random streams in the same order as in a plain loop. A length only says where to look for the end.
"""

import contextlib
import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, cast

from torch.utils.weak import WeakIdKeyDictionary

from engine import schema
from engine.data import loader_workers, samplers
from engine.data.ahead import is_accelerator
from engine.data.draws import Draws
from engine.data.loader_state import LoaderState
from engine.data.prefetch import Passes, PrefetchSource, can_prefetch
from engine.data.repeat import EMPTY_PASS, Repeat
from engine.data.sources import (
    DrawsSource,
    IterableSource,
    ListSource,
    SamplerSource,
    StatefulSource,
    has_true_length,
    is_from_hugging_face,
    keeps_its_place,
)
from engine.errors import warn_inexact
from engine.protocols import is_stateful
from engine.ranks.collectives import Collectives
from engine.runtime import rng
from engine.runtime.batches import size_of
from engine.runtime.checksums import checksum, fingerprint, mark_of
from engine.runtime.device import Device
from engine.runtime.rng import Streams

END: Any = object()


class Batches:
    """Passes over some data, with the same number of batches on every rank."""

    def __init__(self, data: Any, device: Device, ranks: Collectives, limit: int | None) -> None:
        self._source = _source_for(data, device, ranks.rank)
        self._prefetched: Passes | None = None
        self._device, self._ranks = device, ranks
        self._limit = limit
        """In a dry run, the number of batches after which a pass is cut short."""
        self.can_fail = type(data) not in (list, tuple) or ranks.is_distributed
        """False where a fetch runs no code that could raise."""
        self._true_length = all(ranks.gather(has_true_length(data)))
        self._measure()
        self._fields = _fields_of(data)
        self.taken = 0
        self.size = 1
        """The number of samples in the last batch."""
        self.is_padding = False
        """Whether the last batch was borrowed from another rank, and so counts for nothing."""

    def _prefetch(self, passes: Passes) -> None:
        if can_prefetch(data := self._source.data):
            self._source = PrefetchSource(data, self._device, self._ranks.rank, passes)
            self._prefetched = passes

    @property
    def prefetches(self) -> bool:
        return self._prefetched is not None

    @property
    def knows_size(self) -> bool:
        """Whether the loader has counted the last batch's samples."""
        return not self.is_padding and self._source.samples is not None

    def restart(self) -> None:
        """Let go of the pass in hand and of any workers, so that a saved place can be loaded."""
        self._source.close()
        self._source = _source_for(self._source.data, self._device, self._ranks.rank)
        self.taken, self.is_padding = 0, False
        if self._prefetched:
            self._prefetch(self._prefetched)

    def _follow_edits(self) -> None:
        """Before a pass. A source works on a copy of a `DataLoader`, which a handler may edit."""
        before, self._fields = self._fields, _fields_of(self._source.data)
        if any(before.get(name) is not value for name, value in self._fields.items()):
            state = self._source.state_dict()
            Batches.restart(self)
            self._source.load_state_dict(state)

    def _measure(self) -> None:
        self._measured_with = samplers.batch_size_of(self._source.data)
        lengths = self._ranks.gather(_length(self._source.data))
        known = [] if None in lengths else [length or 0 for length in lengths]
        self.length = max(known, default=None)
        """The number of batches that the data claims, on the rank that has most, or None."""
        self.ends_at = self.length
        """The value of `taken` at which the epoch claims to end."""
        self._even = min(known) if known and self._true_length else 0
        """The number of batches that every rank is sure to have."""

    def _measure_again(self) -> None:
        # A user's own `__len__` may be slow, or may shuffle, so it is called only for a reason.
        if self._true_length or self._measured_with != samplers.batch_size_of(self._source.data):
            self._measure()

    def next(self) -> Any:
        """The next batch, on the device, or END."""
        if self.taken == self._limit:
            return END
        if loader_workers.dead_workers and self.can_fail:
            raise loader_workers.dead_workers.pop()
        batch, self.is_padding = self._fetch(), False
        if self._ranks.is_distributed and self.taken >= self._even:
            batch, self.is_padding = self._even_out(batch)
        if batch is END:
            return END
        self.taken += 1
        staged = self._source.staged
        batch = staged() if staged and not self.is_padding else self._device.upload(batch)
        self.size = size_of(batch, None if self.is_padding else self._source.samples)
        return batch

    def _fetch(self) -> Any:
        try:
            return self._source.next()
        except StopIteration:
            return END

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


def _source_for(data: Any, device: Device, rank: int) -> IterableSource:
    if type(data) in (list, tuple) and is_accelerator(device):
        return ListSource(data, device)
    if keeps_its_place(data):
        return StatefulSource(data)
    if isinstance(data, Draws):
        return DrawsSource(data)
    return SamplerSource(data, device, rank) if samplers.is_indexed(data) else IterableSource(data)


def _fields_of(data: Any) -> dict[str, object]:
    if not samplers.is_plain_loader(data) or is_stateful(data):
        return {}
    return {name: value for name, value in vars(data).items() if not name.startswith("_")}


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except Exception:  # Libraries have their own ways to say that it is not known.
        return None


class EvalFeed(Batches):
    """A validation split. Unless it is isolated, each pass goes on from the one before."""

    def __init__(
        self,
        data: Any,
        device: Device,
        ranks: Collectives,
        limit: int | None,
        state: Collection[object],
        isolate: bool,
    ) -> None:
        super().__init__(data, device, ranks, limit)
        self.loader_state, self._isolate = LoaderState(data, state), isolate
        self._passes = 0

    def prefetch(self) -> None:
        self._prefetch(Passes(are_epochs=False, repeat=self._isolate))

    def prepare(self) -> None:
        """Have the first batches loaded before the first pass opens."""
        if isinstance(self._source, PrefetchSource):
            self._source.prepare(1 if self._isolate else self._passes + 1)

    def open(self) -> None:
        self._passes = 1 if self._isolate else self._passes + 1
        self._follow_edits()
        self._measure_again()
        self._source.open(self._passes)
        self.taken = 0

    def state_dict(self) -> schema.EvalFeedState:
        state = cast(schema.EvalFeedState, self.loader_state.capture())
        if not self._isolate:
            state["passes"] = self._passes
        if self._saves_source():
            state["source"] = self._source.state_dict()
        return state

    def _saves_source(self) -> bool:
        return self.prefetches or (not self._isolate and self._source.kind == schema.SAMPLER_SOURCE)

    def load_state_dict(self, state: schema.EvalFeedState) -> list[str]:
        """Returns what could not be restored, if that bears on training."""
        problems = self.loader_state.mend(state)
        if "source" in state and self._saves_source():
            self._source.load_state_dict(state["source"])
        if self._isolate:
            return []
        self._passes = state.get("passes", 0)
        return problems


_REMEDY = "If it has state of its own, give it state_dict and load_state_dict methods"
EPOCHS_REMEMBERED = 1000
SHORT_EPOCH = 100
"""An epoch of an iterable that has ended is read again only if it has fewer batches than this."""
_OTHER_DATA = (
    "If the script splits or shuffles its data at random, seed the split. If the data keeps a "
    "count or a place of its own, or a handler edits it, give it state_dict and "
    "load_state_dict methods"
)
_READ_HERE: Any = WeakIdKeyDictionary()
"""For each dataset that this process has trained on, its latest epoch and first batch."""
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
        self._evals, self._first_length = evals or {}, self.length
        self._epoch: int | None = None
        self._opening: schema.EpochOpening | None = None
        self._look: tuple[int, schema.EpochOpening] | None = None
        """After how many batches the data was last asked for more, and how things stood then."""
        self._may_be_spent = self._at_first_batch = False
        self._remembers = self._rereads = self._set_at_start = self._has_loaded = False
        self._first: schema.FirstBatch | None = None
        self._first_settings: int | None = None
        """The loader's `settings` at that batch, as far as they are known."""
        self._first_batches: dict[int, int] = {}
        """By epoch, the fingerprint of its first batch, to compare after a roll-back."""
        self._generators: list[rng.Generator] | None = None
        self._bookmark: tuple[Any, ...] | None = None
        self._before_opening: tuple[int | None, Any] | None = None
        """The last epoch and the source's state, until the next epoch has opened."""

    def prefetch(self, last_epoch: float) -> None:
        """Load across the ends of passes, in each loader that allows it. Call it before any."""
        self._prefetch(Passes(are_epochs=True, last=last_epoch))
        for feed in self._evals.values():
            feed.prefetch()

    def expect_restores(self, can_be_read_again: bool) -> None:
        """Keep a fingerprint of each epoch's first batch, by which a restore checks the data."""
        self._remembers, self._rereads = True, can_be_read_again

    @contextlib.contextmanager
    def noting_edits(self) -> Iterator[None]:
        """Around the `EpochStart` handlers. What they set need not outlive its epoch."""
        watches = self._remembers and not self._set_at_start
        before = self.loader_state.settings() if watches else None
        yield
        self._set_at_start |= watches and before != self.loader_state.settings()

    @contextlib.contextmanager
    def noting_last_edits(self) -> Iterator[None]:
        """Around the `EpochEnd` handlers. No batch shows what they set, so a resume looks at it."""
        before = self.loader_state.settings_by_path() if self._first else {}
        yield
        if self._first:
            now = self.loader_state.settings_by_path()
            if edits := {path: x for path, x in now.items() if before.get(path, x) != x}:
                self._first["set_at_end"] = edits

    @property
    def can_go_back(self) -> bool:
        return not samplers.is_one_shot(self._source.data)

    def note_skip(self) -> None:
        """Batches are being passed over, so the later epochs will be shuffled otherwise."""
        known = self._first_batches.items()
        self._first_batches = {epoch: x for epoch, x in known if epoch <= (self._epoch or 0)}

    def restart(self) -> None:
        if self._epoch is None and not any(feed.taken for feed in self._evals.values()):
            return
        if self._epoch is not None and not self.can_go_back:
            raise ValueError(NO_GOING_BACK)
        super().restart()
        self._epoch = self._opening = self._look = self._generators = self._bookmark = None
        self._first = None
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
        self._follow_edits()
        self._measure_again()
        self._source.open(epoch)
        self._prepare_evals()
        self.taken, self._before_opening, self._at_first_batch, self._first = 0, None, True, None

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
        if self._remembers and batch is not END:
            self._note_first(fingerprint(batch))
        return batch

    def _note_first(self, now: int) -> None:
        epoch, known = self._epoch or 0, self._first_batches
        self._first = {"fingerprint": now, "set_at_start": self._set_at_start}
        self._first_settings = self.loader_state.settings()
        with contextlib.suppress(TypeError):  # A list cannot be referred to weakly.
            _READ_HERE[_dataset_of(self._source.data)] = epoch, now
        known.pop(epoch - EPOCHS_REMEMBERED, None)
        before, known[epoch] = known.get(epoch, now), now
        if before != now:
            warn_inexact(
                f"after the roll-back, epoch {epoch} begins with another batch than before, so the "
                f"data was not put back. {_REMEDY}. If it can be read only once, open it in "
                "__iter__."
            )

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

    @property
    def loading(self) -> str:
        """As `RunStart.loading` gives it."""
        if self.prefetches or self._source.kind != schema.SAMPLER_SOURCE:
            return "prefetch" if self.prefetches else "other"
        return "workers" if can_prefetch(self._source.data) else "no workers"

    def describe(self) -> dict[str, Any]:
        """What must be the same for a resume to be exact."""
        data = self._source.data
        return {
            schema.LOADER_KIND: self._source.kind,
            schema.BATCH_SIZE: getattr(data, "batch_size", None) or self.loader_state.first_size,
            schema.BATCHES: self._first_length,
            schema.WORKERS: bool(getattr(data, "num_workers", 0)),
            schema.LOADER_PARTS: self.loader_state.positions,
        }

    def state_dict(self, mid_epoch: bool) -> schema.FeedState:
        source = self._source
        state = cast(
            schema.FeedState, {"source": source.state_dict(), **self.loader_state.capture()}
        )
        state["values"] = self.loader_state.selections()
        if self._first:
            state["first"] = self._first.copy()
            if (settings := self.loader_state.settings()) != self._first_settings:
                state["settings"] = settings
            if self._opening and not mid_epoch:
                state["first"].update({"opening": self._opening, "batches": self.taken})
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
            state["epoch"] = self._epoch
        return state

    def _load_evals(self, state: schema.FeedState) -> list[str]:
        saved = state.get("evals", {})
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
        self._first = first = state.get("first")
        self._set_at_start |= bool(first and first["set_at_start"])
        if first and (edits := first.get("set_at_end")):  # Now, before reading changes a tally.
            built = self.loader_state.settings_by_path()
            first["set_at_end"] = {path: x for path, x in edits.items() if built.get(path) != x}
        if unchanged[schema.LOADER_KIND]:
            self._source.load_state_dict(state["source"])
        same_job = (
            all(unchanged.values()) and state.get("prefetch", False) == self._any_prefetches()
        )
        checks = bool(first) and self._rereads and same_job and self.can_go_back
        checks = checks and not self.loader_state.follows_the_run()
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
        self._first_settings = None if "settings" in state else self.loader_state.settings()
        symptoms = self._check_data(state, reread, symptoms)
        if reason := source.inexact_reason(mid_epoch=bool(self._opening)):
            causes.insert(0, reason)
        if (saved := state.get("prefetch", False)) != self._any_prefetches():
            why = f"the run had prefetch={saved}, which shuffles and seeds its loaders otherwise"
            causes, symptoms = [f"{why}. Pass prefetch={saved} to go on as it did"], []
        if self._opening:
            self._prepare_evals()
        return causes + symptoms

    def _check_data(self, state: schema.FeedState, reread: list[int], seen: list[str]) -> list[str]:
        """Compare what the data gives now with what it gave. The replay has `seen` some of that."""
        saved, first = state.get("values", {}), state.get("first")
        for path, now in self.loader_state.selections().items():
            if saved.get(path, now) != now and (self._opening or not self._set_at_start):
                return [f"{path} are not those that the run trained on. {_OTHER_DATA}"]
        if first and first.get("set_at_end") and not self.loader_state.follows_the_run():
            settings = self.loader_state.settings_by_path()
            for path, value in first["set_at_end"].items():
                if settings.get(path, value) != value:
                    return [f"a handler had set {path}, which is not saved. {_REMEDY}"]
        if not (first and reread):
            return seen
        if len(set(reread)) > 1:
            return [
                "the same samples gave two different batches, so the dataset keeps state that is "
                f"not saved, or draws from a generator that is not. {_REMEDY}"
                + ", and set num_workers=0"
                * bool(getattr(self._source.data, "num_workers", 0))
            ]
        # An edit since the first batch explains the difference, if that edit has come back.
        edited = state.get("settings") == self.loader_state.settings()
        if reread[0] == first["fingerprint"] or edited or seen:
            return seen
        return [f"epoch {self._epoch} now begins with another batch than it did. {_OTHER_DATA}"]

    def _read_last_epoch_again(self, state: schema.FeedState) -> list[int]:
        """Between epochs, the fingerprints of the last one's first batch, if it is safe to read.

        The pass is gone through to its end, where a sampler or an iterable may rewind itself. Of
        an indexed dataset, nothing else is loaded.
        """
        first, source = state["first"], self._source
        if "opening" not in first or self._set_at_start or source.inexact_reason(mid_epoch=False):
            return []
        opening, batches, read_here = first["opening"], first["batches"], None
        with contextlib.suppress(TypeError):
            read_here = _READ_HERE.get(_dataset_of(source.data))
        short = source.kind == schema.ITERABLE_SOURCE and batches + 1 < SHORT_EPOCH
        can_be_read = short or source.kind == schema.SAMPLER_SOURCE
        if not can_be_read or read_here == (opening["epoch"], first["fingerprint"]):
            return []
        try:
            self._go_to(opening)
            source.resumes_in_the_pass = False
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

    def _stand_between_epochs(self, state: schema.FeedState) -> None:
        self._may_be_spent = isinstance(self._source, StatefulSource)
        self.loader_state.load(state, parts=not self._may_be_spent)
        self._epoch = state.get("epoch")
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
        self._measure_again()
        self.taken, then, now = state["taken"], state["length"], self._first_length
        if "epoch_length" in state:
            then, now = state["epoch_length"], self.length
        if then and now and not unchanged[schema.BATCHES]:  # The same share counts as done.
            self.taken = self.taken * now // then
        source.open(self._epoch, self.taken, self._same_moment if checks else None)
        self._at_first_batch = not self.taken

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
            met = state["mark"] in (None, mark_of(source.last))
        if not met:
            problems.append(
                f"replaying the data did not lead to the batch last trained on. {_OTHER_DATA}. If "
                "it shuffles in mid-epoch, as a cycled loader does, give it a seeded generator"
            )
        return problems


class RepeatFeed(Feed):
    """For `Repeat`. The run has one endless epoch, and what `Feed` calls an epoch is a pass."""

    def __init__(self, data: Repeat[Any], *arguments: Any) -> None:
        super().__init__(data.loader, *arguments)
        self._left, self._limit = self._limit or -1, None
        """In a dry run, how many more batches there are, over all passes."""

    def _measure(self) -> None:
        super()._measure()
        self.ends_at = None

    def prefetch(self, last_epoch: float) -> None:
        super().prefetch(math.inf)

    def open(self, epoch: int) -> None:
        super().open((self._epoch or 0) + 1)

    def next(self) -> Any:
        if not self._left:
            return END
        self._left -= 1
        if (batch := super().next()) is END:
            self._bookmark = None
            self.open(1)
            if (batch := super().next()) is END:
                raise ValueError(EMPTY_PASS)
        return batch

    def exhausted(self) -> bool:
        return False

    def go_back(self) -> str | None:
        return super().go_back() if self._bookmark else "a new pass over the data had begun"


def _dataset_of(data: object) -> object:
    return getattr(data, "dataset", data)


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
