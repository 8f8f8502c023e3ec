"""The state inside a loader: its random generators, and its parts, which have a `state_dict`.

Those close to the loader are stored by position, as the first release stored them. All others are
stored by path, and looked for afresh each time, since a run may replace them.
"""

import copy
import random
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

from engine import schema
from engine.data import samplers, unsaved
from engine.data.rank_split import RankSampler
from engine.data.search import Found, attributes, has, search
from engine.protocols import Stateful, is_stateful
from engine.runtime import rng
from engine.runtime.checksums import checksum
from trainbus_common.trees import first_difference, map_tensors

_SAVABLE = {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size}


class LoaderState:
    def __init__(
        self, data: object, state: Collection[object] = (), by_position: bool = False
    ) -> None:
        """`state` holds the entries of the engine's `state`, which are saved apart."""
        self._data, self._state = data, state
        self._generators = rng.generators_in(data) if by_position else []
        near = samplers.parts_of(data) if by_position and not is_stateful(data) else []
        self._parts: list[Stateful] = list(filter(is_stateful, near))
        self.positions = len(self._generators) + len(self._parts)
        self._as_built: dict[str, int] = {}

    def _search(self) -> list[Found]:
        return search(self._data, self._state)

    def generators(self) -> list[rng.Generator]:
        found = [each.value for each in self._search() if _is_generator(each.value)]
        return [*self._generators, *found]

    def capture(self) -> schema.LoaderParts:
        state: schema.LoaderParts = {
            "generators": [rng.state_of(each) for each in self._generators],
            "parts": copy.deepcopy([each.state_dict() for each in self._parts]),
        }
        placed = set(map(id, (*self._generators, *self._parts)))
        by_path: dict[str, Any] = {}
        for each in self._search():
            if id(each.value) in placed:
                continue
            if _is_generator(each.value):
                by_path[each.path] = {"generator": rng.state_of(each.value)}
            elif self._is_part(each.value) and (own := _savable_state(each.value)) is not None:
                by_path[each.path] = {"part": copy.deepcopy(own)}
        if by_path:
            state["by_path"] = by_path
        return state

    def _is_part(self, value: Any) -> bool:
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
        found = self._search()
        paths = {id(each.value): each.path for each in found}
        for kind, live, saved in (
            ("generator", self._generators, state["generators"]),
            ("part", self._parts, state["parts"]),
        ):
            if len(live) == len(saved):
                for one, its in zip(live, saved, strict=True):
                    yield paths.get(id(one), type(one).__name__), kind, one, its
        values = {each.path: each.value for each in found}
        for path, entry in state.get("by_path", {}).items():
            ((kind, its),) = entry.items()
            value = values.get(path)
            fits = _is_generator(value) if kind == "generator" else self._is_part(value)
            yield path, kind, value if fits else None, its

    def load(self, state: schema.LoaderParts, parts: bool = True) -> None:
        for _, kind, live, saved in self._match(state):
            if live is not None and kind == "generator":
                rng.set_states([live], [saved])
            elif live is not None and parts:
                live.load_state_dict(copy.deepcopy(saved))

    def mend(self, state: schema.LoaderParts) -> list[str]:
        """Load what is not as saved, read it back, and say what still differs.

        A part that a replay has brought to its place is left alone. Loading it could make it skip
        the start of its next epoch.
        """
        problems = []
        for path, kind, live, saved in self._match(state):
            if live is None:
                problems.append(f"the saved state of {path} has no {kind} to go to")
            elif kind == "generator":
                rng.set_states([live], [saved])
            elif _difference(live.state_dict(), saved):
                live.load_state_dict(copy.deepcopy(saved))
                problems += read_back(path, live, saved)
        return problems

    def moved_since(self, state: schema.LoaderParts) -> str | None:
        """The path of a part that has, or may have, changed since `capture` returned `state`."""
        for path, kind, live, saved in self._match(state):
            if kind == "part" and (live is None or _difference(live.state_dict(), saved)):
                return path
        apart = {id(getattr(each, "value", each)) for each in self._state} | {*map(id, self._state)}
        held = (each for each in self._search() if not isinstance(each.value, nn.Module))
        return next((each.path for each in held if id(each.value) in apart), None)

    def watch(self) -> None:
        """Note the plain values as they are now, for `unsaved_values`."""
        self._as_built = unsaved.checksums(self._search())

    def unsaved_values(self) -> dict[str, int]:
        """Checksums, by path, of the plain values that a resume must meet again."""
        found = self._search()
        owners = {id(each.owner): each.owner for each in found}
        trusted = {key for key, owner in owners.items() if self._saves_itself(owner)}
        watched = [each for each in found if id(each.owner) not in trusted]
        # A split that is drawn without a seed is another split in each process.
        splits = [x for x in found if isinstance(x.owner, Subset) and x.path.endswith(".indices")]
        return unsaved.checksums(splits) | unsaved.changed(self._as_built, found, watched)

    def _saves_itself(self, owner: Any) -> bool:
        if isinstance(owner, RankSampler):  # Its source saves its seed.
            return True
        if isinstance(owner, nn.Module) and not _defines_its_state(owner):
            return False
        if owner is self._data or any(owner is each for each in self._parts):
            return is_stateful(owner)
        return self._is_part(owner) and _savable_state(owner) is not None

    def check_values(self, saved: Mapping[str, int]) -> list[str]:
        """Names the values that are not as they were when `unsaved_values` returned `saved`."""
        now = unsaved.checksums(each for each in self._search() if each.path in saved)
        if not (paths := [path for path, value in saved.items() if now.get(path) != value]):
            return []
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        return [
            f"the run had another value in {', '.join(paths[:3])}{more}, which no checkpoint "
            "holds. Give the object that keeps it state_dict and load_state_dict methods"
        ]

    def checksums(self) -> dict[str, int]:
        """One for each generator and each part that is stored by path."""
        return {path: checksum(each) for path, each in self.capture().get("by_path", {}).items()}


def read_back(path: str, part: Stateful, saved: Any) -> list[str]:
    """Says so if a part's `state_dict` is not what it was just given."""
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
    """None if a checkpoint could not hold it. The part's attributes are then watched instead."""
    try:
        state = part.state_dict()
    except Exception:  # It is some library's object, which the user never asked to have saved.
        return None
    return state if _is_savable(state) else None


def _is_savable(value: Any) -> bool:
    kind = type(value)
    if kind in (dict, OrderedDict, Counter):
        return all(map(_is_savable, value)) and all(map(_is_savable, value.values()))
    if kind in (list, tuple, set):
        return all(map(_is_savable, value))
    if kind is np.ndarray:
        return value.dtype.kind in "biufc"
    plain = kind in _SAVABLE or (kind is bytes and bool(value))
    return plain or isinstance(value, torch.Tensor) or _is_number(value)
