"""One pass over a sampler or a stream, read in such a way that a resume can read it again."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from trainbus._checkpoint import schema
from trainbus.engine.runtime import rng

END: Any = object()
TAPE_LENGTH = 256
"""The most entries on a `Tape`. Each takes up to 10 kB of a checkpoint."""


class OwnStreams:
    """Random streams that only the data draws from. Without a seed, they start as the global ones.

    `generators` are seeded too, and are restored whenever the data is not being read. Pass
    `torch_only` to save time, if the data is known to use neither `random` nor NumPy.
    """

    def __init__(
        self, seed: int | None, generators: Sequence[rng.Generator] = (), torch_only: bool = False
    ) -> None:
        self._generators = [torch.default_generator, *generators]
        self._torch_only = torch_only
        self._put_in_place = self._states()
        with self.in_use():
            for generator in self._generators if seed is not None else ():
                rng.reseed(generator, seed or 0)
            if seed is not None and not torch_only:
                rng.seed_host(seed)

    def _states(self) -> Callable[[], None]:
        """Return a function that restores the random states as they are now."""
        if not self._torch_only:
            return rng.Streams(torch.device("cpu"), self._generators[1:]).restore
        states = [rng.state_of(each) for each in self._generators]
        return lambda: rng.set_states(self._generators, states)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        put_back = self._states()
        try:
            self._put_in_place()
            yield
            self._put_in_place = self._states()
        finally:
            put_back()


class Tape:
    """Records global random states, so that data which is read again draws the same numbers.

    A stream's state is recorded when the data draws from it, if other code has drawn in between.
    """

    def __init__(self, entries: schema.Tape) -> None:
        self.entries, self._left = dict(entries), rng.host_states()

    def read(self, items: Iterator[Any], number: int, is_reread: bool) -> Any:
        if is_reread:
            rng.set_host_states(self.entries.get(number, {}))
        before, item = rng.host_states(), next(items, END)
        if (after := rng.host_states()) != before:
            drawn = [name for name in after if after[name] != before[name]]
            noted = {name: before[name] for name in drawn if before[name] != self._left[name]}
            self._left.update((name, after[name]) for name in drawn)
            if noted and not is_reread:
                self.entries[number] = noted
                if len(self.entries) > TAPE_LENGTH:
                    del self.entries[list(self.entries)[1]]  # The first may be the shuffle's.
        return item


class Cursor:
    """Gives the items of one pass by number, from 0. None is read before it is asked for.

    `start` opens the pass. With `streams`, opening and reading draw from those streams.
    """

    def __init__(
        self,
        start: Callable[[], Iterator[Any]],
        streams: OwnStreams | None = None,
        place: schema.Place | None = None,
        records: bool = False,
    ) -> None:
        self._apart = streams.in_use if streams else contextlib.nullcontext
        self._to_reread = place["asked"] if place else 0
        with self._apart():
            self._items = start()
            self.tape = Tape(place["tape"] if place else {}) if records else None
        self.asked = 0
        """How often the data was asked for an item, counting the time that it had none left."""
        self.has_ended = False
        self.held: dict[int, Any] = {}
        """The items that have been read and not released."""

    def get(self, number: int) -> Any:
        """The item of that number, or END."""
        self.read(number + 1)
        return self.held.get(number, END)

    def read(self, count: int) -> None:
        """Read on until the data has been asked for `count` items."""
        if self.has_ended or count <= self.asked:
            return
        with self._apart():
            for number in range(self.asked, count):
                if self.tape:
                    item = self.tape.read(self._items, number, number < self._to_reread)
                else:
                    item = next(self._items, END)
                self.asked, self.has_ended = number + 1, item is END
                if self.has_ended:  # Some iterators would start again if they were asked again.
                    return
                self.held[number] = item

    def release(self, count: int) -> None:
        """Let go of the items before that number."""
        while self.held and (first := next(iter(self.held))) < count:
            del self.held[first]

    def place(self) -> schema.Place:
        entries = self.tape.entries.items() if self.tape else ()
        return {"asked": self.asked, "tape": {k: v for k, v in entries if k < self.asked}}
