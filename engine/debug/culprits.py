"""Finds the samples that make a step fail or jump, by putting them into a good batch.

A trial batch keeps its size, and each sample keeps its row. So batch norm, dropout masks and code
that depends on the shape all work as before.
"""

import contextlib
import copy
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from trainbus._common.trees import leaves, map_leaves, tensors_in
from trainbus.engine.debug.probe import GRAD_NORM, Outcome, Probe, Taken
from trainbus.engine.ranks.collectives import Collectives

Rows = Sequence[int]
Rebuild = Callable[[Rows], Any]
"""Makes a batch of these rows. Row numbers past the step's own batch refer to a good batch."""

DEVIATIONS, TIMES_A_HARD_BATCH = 12, 2.5
"""A spike is this many median deviations above other batches, or this many times a hard batch."""
LEAST_LOSS_RISE, LEAST_NORM_RISE = 0.5, 9.0
"""A spike must also exceed the other batches' median by at least this multiple of the median."""
DOUBTFUL, HIGH, FAR_ABOVE = 5, 10, 16
"""Multiples of a hard batch's mean loss, by which a sample's own loss is judged."""


@dataclass(frozen=True)
class Level:
    """What other batches give for a loss, or for the gradient's norm."""

    usual: float
    hard: float
    """About one batch in seven is above this."""
    spike: float


def levels_of(outcomes: Sequence[Outcome]) -> dict[str, Level]:
    found, sizes = {}, [each.sizes for each in outcomes if not each.fails]
    for name in sizes[0] if sizes else ():
        values = sorted(each[name] for each in sizes if name in each)
        usual = statistics.median_low(values)
        # In a short epoch, the bad samples come again among the other batches.
        plain = [each for each in values if each <= 20 * usual or usual <= 0]
        hard = plain[len(plain) * 6 // 7]
        rise = DEVIATIONS * statistics.median_low(abs(each - usual) for each in values)
        rise = min(rise, TIMES_A_HARD_BATCH * hard - usual) if usual > 0 else rise
        least = LEAST_NORM_RISE if name == GRAD_NORM else LEAST_LOSS_RISE
        found[name] = Level(usual, hard, usual + max(least * abs(usual), rise))
    return found


def _halves(rows: Rows) -> tuple[Rows, Rows]:
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def _parts(rows: Rows) -> Iterator[Rows]:
    """The halves, then the quarters, and so on down to single rows."""
    parts = [rows]
    while parts := [half for each in parts if len(each) > 1 for half in _halves(each)]:
        yield from parts


def _filled(size: int, kept: Rows, others: Rows) -> list[int]:
    """A batch with the `kept` rows in their places, and some of the `others` in the rest."""
    held = set(kept)
    return [row if row in held else x for row, x in zip(range(size), cycle(others), strict=False)]


def _good_rows(size: int, spare: int, is_bad: Callable[[Rows], bool]) -> Rows | None:
    """Rows that make a good batch: the `spare` ones of another batch, or copies of its own."""
    tries = [range(size, size + spare)] * bool(spare) + list(_parts(range(size)))
    return next((rows for rows in tries if not is_bad(_filled(size, (), rows))), None)


def _failing(size: int, rows: Rows, good: Rows, is_bad: Callable[[Rows], bool]) -> list[int]:
    """Find by bisection the rows that each spoil a good batch."""
    if not is_bad(_filled(size, rows, good)):
        return []
    if len(rows) == 1:
        return list(rows)
    return [row for half in _halves(rows) for row in _failing(size, half, good, is_bad)]


def standing_out(own_losses: Sequence[float], hard: float) -> tuple[list[int], list[int]]:
    """The rows whose own loss is surely too high, and the rows for which that is in doubt.

    A row is sure if its loss is high and near the worst, or far above both a hard batch's and the
    next row's. Good samples have high losses too, so a smaller margin would often blame them.
    """
    ranked, hard = sorted(range(len(own_losses)), key=lambda row: -own_losses[row]), abs(hard)
    values, count = [own_losses[row] for row in ranked] + [0.0], 0
    for place, value in enumerate(values[:-1]):
        is_near_the_worst = value > max(HIGH * hard, values[0] / 3)
        if is_near_the_worst or value > max(
            FAR_ABOVE * hard, values[0] / 20, 2 * values[place + 1]
        ):
            count = place + 1
    return ranked[:count], [row for row in ranked[count:] if own_losses[row] > DOUBTFUL * hard]


def _by_row(taken: Taken, donor: Taken | None) -> tuple[Rebuild, int] | None:
    """Rebuild batches by indexing. Also returns how many rows the donor adds, if its shapes fit."""

    def has_rows(value: object, size: int) -> bool:
        return isinstance(value, Tensor) and value.shape[:1] == (size,)

    if not any(has_rows(each, taken.size) for each in tensors_in(taken.batch)):
        return None
    own = {path: x for path, x in leaves(taken.batch) if has_rows(x, taken.size)}
    joined, spare = {id(x): x for x in own.values()}, 0
    with contextlib.suppress(LookupError, RuntimeError, TypeError):
        theirs = dict(leaves(donor.batch)) if donor else {}
        if donor and all(has_rows(theirs[path], donor.size) for path in own):
            joined = {id(x): torch.cat([x, theirs[path]]) for path, x in own.items()}
            spare = donor.size

    def rebuild(rows: Rows) -> Any:
        index = torch.tensor(rows)
        return map_leaves(taken.batch, lambda x: joined[id(x)][index] if id(x) in joined else x)

    return rebuild, spare


def _by_loading(taken: Taken, donor: Taken | None, loader: Any) -> tuple[Rebuild, int] | None:
    """Rebuild batches from the dataset's samples, since a `collate_fn` may sort, pad or pack."""
    if not taken.indices or loader.batch_sampler is None:
        return None
    spare = (donor and donor.indices) or []
    try:
        samples = [loader.dataset[index] for index in (*taken.indices, *spare)]
        loader.collate_fn(copy.deepcopy(samples))
    except Exception:  # It may need a worker's set-up.
        return None
    return lambda rows: loader.collate_fn([copy.deepcopy(samples[x]) for x in rows]), len(spare)


@dataclass
class Search:
    """Looks for the bad rows of a bad batch. That batch's rank builds the trial batches for all."""

    probe: Probe
    is_bad: Callable[[Outcome], bool]
    levels: dict[str, Level]
    donor: Taken | None
    """A good batch."""
    loader: Any
    ranks: Collectives
    doubtful: Rows = ()
    """The latest batch's rows that have a high loss, and may still be good."""

    def culprits_in(self, taken: Taken, outcome: Outcome) -> list[int]:
        size, self.doubtful = len(taken.indices) if taken.indices else taken.size, ()
        for way in self._ways(taken, size):
            if (spare := self.ranks.gather(way and way[1])[taken.rank]) is None:
                continue
            trial = functools.partial(self._try, taken, way and way[0])
            if rows := self._search(size, spare, trial, outcome):
                return rows
        # A batch that cannot be taken apart is one sample, if good batches have size 1 too.
        return [0] if size == 1 and self.donor and self.donor.size == 1 and outcome.fails else []

    def _ways(self, taken: Taken, size: int) -> list[tuple[Rebuild, int] | None]:
        if self.ranks.rank != taken.rank:
            return [None, None]
        by_loading = _by_loading(taken, self.donor, self.loader)
        if self.loader is None or self.loader.collate_fn is default_collate:
            return [_by_row(taken, self.donor) if size == taken.size else None, by_loading]
        return [by_loading, None]  # Its rows may be in another order than its indices.

    def _try(self, taken: Taken, rebuild: Rebuild | None, rows: Rows) -> Outcome:
        batch = self.ranks.gather(rebuild(rows) if rebuild else None)[taken.rank]
        return self.probe(replace(taken, batch=batch))

    def _search(
        self, size: int, spare: int, trial: Callable[[Rows], Outcome], outcome: Outcome
    ) -> list[int]:
        def is_bad(rows: Rows) -> bool:
            return self.is_bad(trial(rows))

        if (good := _good_rows(size, spare, is_bad)) is None:
            return []
        if outcome.fails:
            return _failing(size, range(size), good, is_bad)
        # A sample's own loss shows in how far it raises a good batch's mean.
        name = next(k for k, v in self.levels.items() if outcome.sizes.get(k, v.spike) > v.spike)
        with self.probe.without_dropout():  # It would add noise to each.
            without, *each = (
                trial(_filled(size, rows, good)).sizes.get(name, math.nan)
                for rows in ((), *([row] for row in range(size)))
            )
        own = [without + size * (x - without) if math.isfinite(x) else 0.0 for x in each]
        sure, self.doubtful = standing_out(own, self.levels[name].hard)
        return sure


def unloadable(indices: Rows, loader: Any) -> list[int]:
    """The indices, in a batch that the loader raised on, that each raise by themselves."""

    def raises(rows: Rows) -> bool:
        try:
            loader.collate_fn([loader.dataset[indices[row]] for row in rows])
        except Exception:
            return True
        return False

    if len(indices) == 1:
        return list(indices)
    good = _good_rows(size := len(indices), 0, raises)
    return [] if good is None else [indices[x] for x in _failing(size, range(size), good, raises)]
