"""Checks the data by what it gives: a restore must find each epoch's first batch again."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from trainbus._checkpoint import schema
from trainbus.engine.data.loader_state import LoaderState
from trainbus.engine.errors import warn_inexact
from trainbus.engine.runtime.checksums import fingerprint

EPOCHS_REMEMBERED = 1000
REMEDY = "If it has state of its own, give it state_dict and load_state_dict methods"
OTHER_DATA = (
    "If the script splits or shuffles its data at random, seed the split. If the data keeps a "
    "count or a place of its own, or a handler edits it, give it state_dict and "
    "load_state_dict methods"
)
_READ_HERE: Any = WeakIdKeyDictionary()
"""For each dataset that this process has trained on, its latest epoch and first batch."""


class DataCheck:
    """It also notes what handlers do to the loader, which may explain a batch that differs."""

    def __init__(self, data: object, loader: LoaderState) -> None:
        self._data, self._loader = data, loader
        self.first: schema.FirstBatch | None = None
        self.set_at_start = self._remembers = self._rereads = False
        self._first_settings: int | None = None
        """The loader's `settings` at the first batch, as far as they are known."""
        self._by_epoch: dict[int, int] = {}
        """The fingerprints of the first batches, to compare after a roll-back."""

    def expect_restores(self, can_be_read_again: bool) -> None:
        self._remembers, self._rereads = True, can_be_read_again

    @property
    def can_compare(self) -> bool:
        """Whether reading the first batch again must give the same one."""
        return bool(self.first) and self._rereads and not self._loader.follows_the_run()

    @contextlib.contextmanager
    def around_epoch_start(self) -> Iterator[None]:
        """What those handlers set need not outlive its epoch."""
        watches = self._remembers and not self.set_at_start
        before = self._loader.settings() if watches else None
        yield
        self.set_at_start |= watches and before != self._loader.settings()

    @contextlib.contextmanager
    def around_epoch_end(self) -> Iterator[None]:
        """No batch shows what those handlers set, so a resume looks at the settings themselves."""
        before = self._loader.settings_by_path() if self.first else {}
        yield
        if self.first:
            now = self._loader.settings_by_path()
            if edits := {path: x for path, x in now.items() if before.get(path, x) != x}:
                self.first["set_at_end"] = edits

    def note_first(self, epoch: int, batch: object) -> None:
        if not self._remembers:
            return
        now, known = fingerprint(batch), self._by_epoch
        self.first = {"fingerprint": now, "set_at_start": self.set_at_start}
        self._first_settings = self._loader.settings()
        with contextlib.suppress(TypeError):  # A list cannot be referred to weakly.
            _READ_HERE[getattr(self._data, "dataset", self._data)] = epoch, now
        known.pop(epoch - EPOCHS_REMEMBERED, None)
        before, known[epoch] = known.get(epoch, now), now
        if before != now:
            warn_inexact(
                f"after the roll-back, epoch {epoch} begins with another batch than before, so the "
                f"data was not put back. {REMEDY}. If it can be read only once, open it in "
                "__iter__."
            )

    def has_just_read(self, epoch: int) -> bool:
        """Whether an earlier `fit` left this very dataset after that epoch."""
        with contextlib.suppress(TypeError):
            found = _READ_HERE.get(getattr(self._data, "dataset", self._data))
            return self.first is not None and found == (epoch, self.first["fingerprint"])
        return False

    def forget_after(self, epoch: int) -> None:
        self._by_epoch = {each: x for each, x in self._by_epoch.items() if each <= epoch}

    def save_into(self, state: schema.FeedState) -> None:
        state["values"] = self._loader.selections()
        if self.first:
            state["first"] = self.first.copy()
            if (settings := self._loader.settings()) != self._first_settings:
                state["settings"] = settings

    def load(self, state: schema.FeedState) -> None:
        """Before any batch is read, which may change a tally."""
        self.first = first = state.get("first")
        self.set_at_start |= bool(first and first["set_at_start"])
        if first and (edits := first.get("set_at_end")):
            built = self._loader.settings_by_path()
            first["set_at_end"] = {path: x for path, x in edits.items() if built.get(path) != x}

    def differences(
        self, state: schema.FeedState, epoch: int | None, reread: list[int], seen: list[str]
    ) -> list[str]:
        """Once the place is found. `seen` has what the replay itself came upon."""
        loader, first, saved = self._loader, self.first, state["values"]
        self._first_settings = None if "settings" in state else loader.settings()
        for path, now in loader.selections().items():
            if saved.get(path, now) != now and ("opening" in state or not self.set_at_start):
                return [f"{path} are not those that the run trained on. {OTHER_DATA}"]
        if first and first.get("set_at_end") and not loader.follows_the_run():
            settings = loader.settings_by_path()
            for path, value in first["set_at_end"].items():
                if settings.get(path, value) != value:
                    return [f"a handler had set {path}, which is not saved. {REMEDY}"]
        if not (first and reread):
            return seen
        if len(set(reread)) > 1:
            return [
                "the same samples gave two different batches, so the dataset keeps state that is "
                f"not saved, or draws from a generator that is not. {REMEDY}"
                + ", and set num_workers=0"
                * bool(getattr(self._data, "num_workers", 0))
            ]
        # An edit since the first batch explains the difference, if that edit has come back.
        edited = state.get("settings") == loader.settings()
        if reread[0] == first["fingerprint"] or edited or seen:
            return seen
        return [f"epoch {epoch} now begins with another batch than it did. {OTHER_DATA}"]
