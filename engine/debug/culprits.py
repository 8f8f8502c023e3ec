"""Finds the samples that make a step fail or jump, by trying the step without them.

A trial batch keeps its size. The places of the samples that are left out are filled with copies of
others, so batch norm, dropout masks and code that counts on the shape all go on working.
"""

import copy
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import torch
from torch.utils.data import default_collate

from trainbus._common.trees import map_tensors, tensors_in
from trainbus.engine.debug.probe import GRAD_NORM, Outcome, Probe, Taken
from trainbus.engine.ranks.collectives import Collectives

Rows = Sequence[int]
Rebuild = Callable[[Rows], Any]
"""Makes a batch of these rows of the step's batch."""

DEVIATIONS = 12
"""A spike is so many median deviations above the other batches, or about 8 standard ones."""
LEAST_LOSS_RISE, LEAST_NORM_RISE = 0.5, 9.0
"""And it rises by at least this share of their level."""


def levels_of(outcomes: Sequence[Outcome]) -> dict[str, tuple[float, float]]:
    """For each loss and the gradient's norm: the usual value, and where a spike begins."""
    found, sizes = {}, [each.sizes for each in outcomes if not each.fails]
    for name in sizes[0] if sizes else ():
        level = statistics.median_low(values := [each[name] for each in sizes if name in each])
        noise = statistics.median_low(abs(each - level) for each in values)
        least = LEAST_NORM_RISE if name == GRAD_NORM else LEAST_LOSS_RISE
        found[name] = level, level + max(least * abs(level), DEVIATIONS * noise)
    return found


def _halves(rows: Rows) -> tuple[Rows, Rows]:
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def _parts(rows: Rows) -> Iterator[Rows]:
    """The halves, then the quarters, and so on down to single rows."""
    parts = [rows]
    while parts := [half for each in parts if len(each) > 1 for half in _halves(each)]:
        yield from parts


def bad_rows(size: int, is_bad: Callable[[Rows], bool]) -> list[int]:
    """The rows that each spoil a batch of good ones. `is_bad` tries a batch of `size` rows."""
    everything = range(size)

    def filled(kept: Rows, others: Rows) -> list[int]:
        spare, held = cycle(others), set(kept)
        return [row if row in held else next(spare) for row in everything]

    def search(rows: Rows, good: Rows) -> list[int]:
        if not is_bad(filled(rows, good)):
            return []
        return list(rows) if len(rows) == 1 else [x for h in _halves(rows) for x in search(h, good)]

    good = next((part for part in _parts(everything) if not is_bad(filled(part, part))), None)
    return [] if good is None else search(everything, good)


def _by_row(taken: Taken) -> Rebuild | None:
    tensors = [each for each in tensors_in(taken.batch) if each.ndim]
    if not any(len(each) == taken.size for each in tensors):
        return None

    def rebuild(rows: Rows) -> Any:
        index = torch.tensor(rows)
        return map_tensors(taken.batch, lambda x: x[index] if x.shape[:1] == (taken.size,) else x)

    return rebuild


def _by_loading(taken: Taken, loader: Any) -> Rebuild | None:
    """A `collate_fn` may sort, pad or pack, so its batch is made again from the samples."""
    if not taken.indices or loader.batch_sampler is None:
        return None
    try:
        samples = [loader.dataset[index] for index in taken.indices]
        loader.collate_fn(copy.deepcopy(samples))
    except Exception:  # It may need a worker's set-up.
        return None
    return lambda rows: loader.collate_fn([copy.deepcopy(samples[row]) for row in rows])


def culprits_in(
    taken: Taken, probe: Probe, is_bad: Callable[[Outcome], bool], loader: Any, ranks: Collectives
) -> list[int]:
    """The bad rows of a batch that is bad. Its own rank builds the trial batches for all."""
    size = len(taken.indices) if taken.indices else taken.size
    if size == 1:
        return [0]
    ways: list[Rebuild | None] = [None, None]
    if ranks.rank == taken.rank:
        plain = loader is None or loader.collate_fn is default_collate
        ways = [_by_row(taken) if size == taken.size else None, _by_loading(taken, loader)]
        ways = ways if plain else ways[::-1]

    def fails_with(way: Rebuild | None, rows: Rows) -> bool:
        batch = ranks.gather(way(rows) if way else None)[taken.rank]
        return is_bad(probe(replace(taken, batch=batch)))

    for way in ways:
        is_possible = ranks.gather(way is not None)[taken.rank]
        if is_possible and (rows := bad_rows(size, functools.partial(fails_with, way))):
            return rows
    return []


def unloadable(indices: Rows, loader: Any) -> list[int]:
    """Those of a batch that the loader raised on, which raise by themselves."""

    def raises(rows: Rows) -> bool:
        try:
            loader.collate_fn([loader.dataset[indices[row]] for row in rows])
        except Exception:
            return True
        return False

    rows = [0] if len(indices) == 1 else bad_rows(len(indices), raises)
    return [indices[row] for row in rows]
