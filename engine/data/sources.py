"""Chooses the source for any data, and has the sources that read no batch again on a resume."""

import copy
from typing import Any

from trainbus._checkpoint import schema
from trainbus.engine.data import loaders
from trainbus.engine.data.ahead import ListUploader, is_accelerator
from trainbus.engine.data.draws import Draws
from trainbus.engine.data.indexed import IndexedSource
from trainbus.engine.data.loader_state import read_back
from trainbus.engine.data.stream import Check, Loaded, Loading, Source
from trainbus.engine.data.turns import Turns
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.checksums import fingerprint


def source_for(data: Any, turns: Turns, loading: Loading) -> Source:
    if type(data) in loaders.LISTS:
        return ListSource(data, turns, loading)
    if isinstance(data, Draws):
        return DrawsSource(data, turns, loading)
    if loaders.keeps_its_place(data) and not turns.is_split:
        return StatefulSource(data, turns, loading)
    if loaders.is_indexed(data) and (
        loading.seed_batches or turns.is_split or not data.num_workers
    ):
        return IndexedSource(data, turns, loading)
    return Source(data, turns, loading)


class ListSource(Source):
    """A list of batches. On an accelerator, the next few are uploaded ahead."""

    _uploader: ListUploader | None = None

    def open(self, order: schema.Order, place: schema.Place | None = None) -> None:
        self.close()
        self.taken, self.last = 0, None
        if (device := self._loading.device) and is_accelerator(device):
            self._uploader = ListUploader(self.data, self.turns.number, device)

    def next(self) -> Loaded | None:
        if (number := self.turns.number(self.taken)) >= len(self.data):
            return None
        staged = self._uploader.take(self.taken) if self._uploader else None
        self.last = batch = self.data[number]
        self.taken += 1
        return Loaded(batch, None, staged)

    def has_next(self) -> bool:
        return self.turns.number(self.taken) < len(self.data)

    def skip(self, count: int, check: Check | None = None) -> list[int]:
        self.taken = min(count, self.turns.count(len(self.data)))
        if not self.taken:
            return []
        self.last = self.data[self.turns.number(self.taken - 1)]
        return [fingerprint(self.data[self.turns.number(0)])] if check else []

    def close(self) -> None:
        if self._uploader:
            self._uploader.close()
        self._uploader = None


class DrawsSource(Source):
    """`Draws`. Its place is a count of batches, and the global random streams."""

    kind = schema.DRAWS_SOURCE

    def open(self, order: schema.Order, place: schema.Place | None = None) -> None:
        self.taken = 0

    def next(self) -> Loaded | None:
        if not self.has_next():
            return None
        if self.turns.window:
            self.turns.seed_streams(self.turns.number(self.taken))
        self.taken += 1
        return Loaded(self.data.fn())

    def has_next(self) -> bool:
        return self.data.count is None or self.turns.number(self.taken) < self.data.count

    def skip(self, count: int, check: Check | None = None) -> list[int]:
        self.taken = count
        return []


class StatefulSource(Source):
    """A loader with its own `state_dict`, which is trusted to find its place."""

    kind = schema.STATEFUL_SOURCE
    _before_looking: Any = None
    _has_its_place = False

    def open(self, order: schema.Order, place: schema.Place | None = None) -> None:
        self._before_looking = None
        super().open(order)

    def next(self) -> Loaded | None:
        if loaded := super().next():
            self._before_looking = self.last = None
        return loaded

    def has_next(self) -> bool:
        # When an exhausted loader is restored, some start the next epoch and some yield nothing.
        # So save the state from before this look, and look again on a resume.
        if self._before_looking is None:
            self._before_looking = copy.deepcopy(self.data.state_dict())
            self._look = {self.taken: rng.host_states()}
        return super().has_next()

    def place(self) -> schema.Place:
        return {"asked": self.cursor.asked, "tape": self._look if self.cursor.held else {}}

    def read_up_to(self, place: schema.Place) -> None:
        if streams := place["tape"].get(self.taken):
            rng.set_host_states(streams)
            self.has_next()

    def skip(self, count: int, check: Check | None = None) -> list[int]:
        if not self._has_its_place:  # The ranks shared this loader when the run was saved.
            return super().skip(count)
        self.taken = self.cursor.asked = count
        return []

    def inexact_reason(self, mid_epoch: bool) -> str | None:
        if mid_epoch and loaders.has_shuffle_buffer(getattr(self.data, "dataset", None)):
            return (
                "the state of a shuffled Hugging Face stream leaves out its buffer, whose samples "
                "are lost for this epoch. A plain DataLoader reads the stream again, and loses "
                "none"
            )
        if not getattr(self.data, "num_workers", 0):
            return None
        return (
            "a loader with its own state_dict restores its place, but not the random streams of "
            "its workers. If it augments at random, use a plain DataLoader"
        )

    def state_dict(self) -> schema.OwnPlace:
        if self._before_looking is None:
            return {"loader": self.data.state_dict(), "at_end": False}
        return {"loader": self._before_looking, "at_end": not self.cursor.held}

    def load_state_dict(self, state: schema.OwnPlace) -> None:
        self.data.load_state_dict(state["loader"])
        self._has_its_place = True
        if state["at_end"]:
            next(self._start(), None)
            self._before_looking = state["loader"]

    def read_back(self, state: schema.OwnPlace) -> list[str]:
        if loaders.is_from_hugging_face(getattr(self.data, "dataset", None)):
            return []  # A stream takes up its state only with its next sample.
        return read_back("data", self.data, state["loader"])
