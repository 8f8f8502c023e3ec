"""Notices state that a loader keeps in plain attributes, which no checkpoint restores.

Putting such values back could do harm: a flag may say that a file is open. So a checkpoint holds a
checksum of each one that the run has changed, and a resume names those that it does not meet again.
What starts as None, and what is added to a dict, is taken for a cache.
"""

import dis
import functools
import inspect
import itertools
import operator
import types
from collections import deque
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from engine.data.search import FEW, Found, has, instructions
from engine.runtime.checksums import SAMPLE, WHOLE, checksum, spread

BATCHES_READ = 4
"""How many items of a list of batches or samples are read at each save. That shows a shuffle."""
_ITEMS_READ = {int: SAMPLE, float: SAMPLE, str: FEW}
_ADDING = ("+=", "append", "extend")


def checksums(found: Iterable[Found]) -> dict[str, int]:
    """One for each number, text, array, list and iterator, by path."""
    sums = ((each.path, _checksum(each.value)) for each in found if not each.in_state)
    return {path: value for path, value in sums if value is not None}


def changed(before: dict[str, int], found: list[Found], watched: Iterable[Found]) -> dict[str, int]:
    """The checksums of the watched values that differ from `before` and can shape a batch."""
    names = {each.path: each for each in watched if each.path in before}
    moved = {path: now for path, now in checksums(names.values()).items() if now != before[path]}
    if not moved:
        return {}
    used = _names_in_use(found)
    return {path: now for path, now in moved.items() if names[path].name in used}


def _checksum(value: object) -> int | None:
    kind = type(value)
    if issubclass(kind, int | float | str | np.generic | np.ndarray | Tensor):
        # A vector may be an order or sampling weights, in which few elements change.
        budget = WHOLE if getattr(value, "ndim", 1) == 1 else SAMPLE
        return None if issubclass(kind, np.memmap) else checksum(value, budget)
    if type(value) is list or type(value) is deque:
        items = spread(value, _ITEMS_READ.get(type(value[0]), BATCHES_READ) if value else 1)
        if any(item is None for item in items):
            return None
        # Loading may add entries to a sample that is a dict, so its first entry stands for it.
        heads = [next(iter(item.values()), 0) if type(item) is dict else item for item in items]
        return checksum((len(value), heads), 2 * SAMPLE * FEW)
    if type(value) is types.GeneratorType:
        return checksum(inspect.getgeneratorstate(value))
    if kind is itertools.count:
        return checksum(repr(value))
    if kind.__module__ == "builtins" and has(value, "__next__"):
        return operator.length_hint(value)
    return None


def _names_in_use(found: Iterable[Found]) -> set[str]:
    """The names that the loader's code reads. What it only adds to is a tally, and not state."""
    values = [each.value for each in found]
    classes = {base for kind in set(map(type, values)) for base in kind.__mro__}
    members = [member for each in classes for member in vars(each).values()]
    members += [each.fget for each in members if type(each) is property]
    names = {"", "args", "keywords", "_buffers", "_parameters"}  # Python and torch read these.
    for each in (*values, *members):
        if type(each) is types.FunctionType:
            names |= _names_read(each.__code__)
    return names


@functools.lru_cache(maxsize=4096)
def _names_read(code: types.CodeType) -> frozenset[str]:
    def start(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    # In `self.loads += 1` and `seen.append(i)`, the target starts where the statement does.
    steps = instructions(code)
    adding = {start(step) for step in steps if step.argrepr in _ADDING or step.argval in _ADDING}
    loads = (s for s in steps if "LOAD" in s.opname and s.opname != "LOAD_CLOSURE")
    read = (step.argval for step in loads if start(step) not in adding)
    pairs = (each if type(each) is tuple else (each,) for each in read)
    return frozenset(name for pair in pairs for name in pair if type(name) is str)
