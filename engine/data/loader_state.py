"""The state inside a loader: its random generators, and its parts, which have a `state_dict`.

Each is stored by its path. Nothing else in a loader is saved: `Feed` checks the batches instead.
"""

import contextlib
import copy
import random
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from trainbus._checkpoint import schema
from trainbus._common.trees import first_difference, map_tensors
from trainbus.engine.data import loaders
from trainbus.engine.data.search import (
    Found,
    are_in_place,
    attributes,
    has,
    installed_globals,
    search,
)
from trainbus.engine.protocols import Stateful, is_stateful
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.checksums import checksum

NEAR = 300
"""A loader that holds more objects than this is searched only once, unless a part is replaced."""
_PUT_ASIDE: Any = WeakIdKeyDictionary()
"""For a part that applies a loaded state only later: its `state_dict` now, and the loaded state."""


class LoaderState:
    def __init__(
        self,
        data: object,
        state: Collection[object] = (),
        trains: bool = False,
        is_part: bool = False,
        apart: Collection[object] = (),
    ) -> None:
        """`state` and `apart` are as for `search`. With `is_part`, `data` itself is saved here."""
        self._data, self._state, self._apart = data, state, apart
        near = loaders.parts_of(data) if trains and not is_stateful(data) else [data] * is_part
        self._required = {id(each) for each in near if is_stateful(each)}
        """The training dataset and samplers. If their state cannot be saved, that is an error."""
        self.first_size = loaders.batch_size_of(data) if trains else None
        self.search_again()

    def path_of(self, value: object) -> str | None:
        return self.holds(lambda each: each is value)

    def search_again(self) -> None:
        """Search the loader again, since loading may have created a generator."""
        self._found = search(self._data, self._state, apart=self._apart)
        self._installed = self._having_state(installed_globals(self._found))
        self._with_state = self._having_state(self._found) + self._installed

    def _having_state(self, found: list[Found]) -> list[Found]:
        return [each for each in found if _is_generator(each.value) or self._is_part(each.value)]

    def _search(self) -> list[Found]:
        """The generators and the parts."""
        if len(self._found) < NEAR and are_in_place(self._installed):
            self._found = search(self._data, self._state, apart=self._apart)
            self._with_state = self._having_state(self._found) + self._installed
        elif not are_in_place(self._with_state):
            self.search_again()
        return self._with_state

    def holds(self, test: Callable[[Any], bool]) -> str | None:
        """The path of the nearest object in the loader that passes a test."""
        return next((each.path for each in self._found if test(each.value)), None)

    def _ids_in_state(self) -> set[int]:
        return {*map(id, self._state), *(id(getattr(x, "value", x)) for x in self._state)}

    def follows_the_run(self) -> bool:
        """Whether its batches may depend on the model, on the rest of `state` or on the step."""
        ours = self._ids_in_state()

        def changes(value: object) -> bool:
            trained = type(value) is nn.Parameter and value.requires_grad
            is_engine = any(
                each.__module__ == "trainbus.engine.trainer" for each in type(value).__mro__
            )
            return trained or is_engine or id(value) in ours

        return self.holds(changes) is not None

    def generators(self) -> list[rng.Generator]:
        return [each.value for each in self._search() if _is_generator(each.value)]

    def has_parts(self) -> bool:
        return not all(_is_generator(each.value) for each in self._with_state)

    def seed_generators(self, seed: int, only_of_transforms: bool = False) -> None:
        """Seed the generators. `only_of_transforms` spares those that may share out a stream."""
        for each in self._with_state:
            if _is_generator(each.value) and (not only_of_transforms or _is_a_transforms(each)):
                rng.reseed(each.value, seed ^ zlib.crc32(each.path.encode()))

    def capture(self) -> schema.LoaderParts:
        by_path: dict[str, Any] = {}
        for each in self._search():
            if _is_generator(each.value):
                by_path[each.path] = {"generator": rng.state_of(each.value)}
            elif id(each.value) in self._required:
                by_path[each.path] = {"part": copy.deepcopy(_state_of(each.value))}
            elif self._is_part(each.value) and (own := _savable_state(each.value)) is not None:
                by_path[each.path] = {"part": copy.deepcopy(own)}
        state: schema.LoaderParts = {"by_path": by_path}
        if self.first_size and (size := loaders.batch_size_of(self._data)):
            state["batch_sizes"] = self.first_size, size
        return state

    def _load_batch_size(self, state: schema.LoaderParts) -> None:
        """Restore a batch size that a handler had set, unless the script has changed the size."""
        first, size = state.get("batch_sizes", (0, 0))
        if first == self.first_size and size != loaders.batch_size_of(self._data):
            with contextlib.suppress(AttributeError):  # It is a read-only property.
                self._data.batch_sampler.batch_size = size  # type: ignore[attr-defined]

    def _is_part(self, value: Any) -> bool:
        if id(value) in self._required:
            return True
        if not has(value, "state_dict", "load_state_dict") or value is self._data:
            return False
        # Asking a stateful DataLoader for its state starts it, which draws from the streams.
        if isinstance(value, DataLoader) or any(value is each for each in self._state):
            return False
        if isinstance(value, nn.Module) and not _defines_its_state(value):
            is_network = next(value.parameters(), None) is not None
            return not is_network and next(value.buffers(recurse=False), None) is not None
        return True

    def _match(self, state: schema.LoaderParts) -> Iterator[tuple[str, str, Any, Any]]:
        """Each saved entry's path, kind, live object (None if it has gone) and saved state."""
        values = {each.path: each.value for each in self._search()}
        for path, entry in state["by_path"].items():
            ((kind, its),) = entry.items()
            value = values.get(path)
            fits = _is_generator(value) if kind == "generator" else self._is_part(value)
            yield path, kind, value if fits else None, its

    def mend(self, state: schema.LoaderParts, parts: bool = True) -> list[str]:
        """Load each state that differs from the saved one, and return what still differs.

        A part that is already in its saved state, after the batches were read again, is left alone.
        Loading that part could make it skip the start of its next epoch.
        """
        self._load_batch_size(state)
        problems = []
        for path, kind, live, saved in self._match(state):
            if live is None:
                if path.startswith("data"):  # An installed package may not be imported yet.
                    problems.append(f"the saved state of {path} has no {kind} to go to")
            elif kind == "generator":
                rng.set_states([live], [saved])
            elif parts and _difference(_state_of(live), saved):
                live.load_state_dict(copy.deepcopy(saved))
                problems += (lost := read_back(path, live, saved))
                with contextlib.suppress(TypeError):  # It has slots.
                    _PUT_ASIDE.pop(live, None)
                    if not lost and _difference(said := live.state_dict(), saved):
                        _PUT_ASIDE[live] = copy.deepcopy((said, saved))
        return problems

    def note_reading(self) -> None:
        """Note that a pass has begun, so each part has applied the state that it was given."""
        for each in self._with_state if _PUT_ASIDE else ():
            with contextlib.suppress(TypeError):
                _PUT_ASIDE.pop(each.value, None)

    def moved_since(self, state: schema.LoaderParts) -> str | None:
        """The path of a part that has, or may have, changed since `capture` returned `state`."""
        for path, kind, live, saved in self._match(state):
            if kind == "part" and (live is None or _difference(live.state_dict(), saved)):
                return path
        apart = self._ids_in_state()
        return self.holds(lambda value: id(value) in apart and not isinstance(value, nn.Module))

    def checksums(self, with_generators: bool = False) -> dict[str, int]:
        """A checksum of each part's state, by path."""
        found = self.capture()["by_path"].items()
        return {path: checksum(each) for path, each in found if with_generators or "part" in each}


def _state_of(part: Stateful) -> Any:
    state = part.state_dict()
    if _PUT_ASIDE and part in _PUT_ASIDE and not _difference(state, _PUT_ASIDE[part][0]):
        return _PUT_ASIDE[part][1]
    return state


def _is_a_transforms(generator: Found) -> bool:
    """Whether a generator belongs to a transform: a callable that is not the dataset's method."""
    holder, is_called = generator.parent, False
    while holder and holder.parent:
        if callable(holder.value) and not has(holder.value, "__iter__"):
            owner = holder.parent.value
            if has(owner, "__iter__", holder.step):
                return False
            is_called = True
        holder = holder.parent
    return is_called


def read_back(path: str, part: Stateful, saved: Any) -> list[str]:
    """Return a message if a part's `state_dict` is not the state that it has just loaded."""
    live = part.state_dict()
    difference = _difference(live, saved)
    if difference is None:
        return []
    # Many loaders put what they are given aside, and use it when the next batch is asked for.
    held = list(attributes(part).values())
    held += [item for each in held if type(each) is dict for item in list(each.values())[:32]]
    wanted = [saved]
    if isinstance(live, Mapping) and isinstance(saved, Mapping):
        wanted = [value for key, value in saved.items() if _difference(live.get(key), value)]
    if all(any(_is_same(each, value) for each in held) for value in wanted):
        return []
    return [f"{path}.load_state_dict did not bring back what was saved: {difference}"]


def _is_same(held: object, saved: object) -> bool:
    if isinstance(held, list | tuple | dict) and not (
        isinstance(saved, list | tuple | dict) and len(held) == len(saved)
    ):
        return False  # It may be a whole dataset.
    return _difference(held, saved) is None


def _difference(live: object, saved: object) -> str | None:
    def as_stored(state: object) -> object:
        return map_tensors(state, lambda x: x, lambda x: x.item() if _is_number(x) else x)

    return first_difference(as_stored(saved), as_stored(live))


def _is_number(value: object) -> bool:
    return isinstance(value, np.number | np.bool_ | np.str_)


def _is_generator(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, rng.Generator) and not issubclass(kind, random.SystemRandom)


def _defines_its_state(module: nn.Module) -> bool:
    names = ("state_dict", "get_extra_state")
    return any(getattr(type(module), name) is not getattr(nn.Module, name) for name in names)


def _savable_state(part: Stateful) -> Any:
    """The part's state, or None if a checkpoint cannot hold it. The part is then not saved."""
    try:
        state = _state_of(part)
    except Exception:  # It is a library's object, which the user never asked to have saved.
        return None
    return state if is_savable(state) else None


def is_savable(value: Any) -> bool:
    kind = type(value)
    if kind in (dict, OrderedDict, Counter):
        return all(map(is_savable, value)) and all(map(is_savable, value.values()))
    if kind in (list, tuple, set):
        return all(map(is_savable, value))
    if kind is np.ndarray:
        return value.dtype.kind in "biufc"
    plain = kind in schema.SCALARS or (kind is bytes and bool(value))
    return plain or isinstance(value, torch.Tensor) or _is_number(value)
