"""Where a run stands, and which validations are due there. For the training thread."""

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import cast

from trainbus._checkpoint.schema import SplitMark, StoredPosition
from trainbus.engine.cadence import Every
from trainbus.engine.commands import Stop
from trainbus.engine.ranks.collectives import Collectives


@dataclass
class Position:
    """The run's step, epoch and latest scores. Change them only through the methods."""

    step: int = 0
    epoch: int = 0
    in_epoch: bool = False
    """True from an epoch's `EpochStart` until its `EpochEnd`."""
    data_ended: bool = False
    """The epoch has no more batches, and its `EpochEnd` is still to be sent."""
    validation_due: bool = False
    validated_step: int = -1
    validation: dict[str, float] = field(default_factory=dict)
    epoch_means: dict[str, float] = field(default_factory=dict)
    final_reason: str | None = None
    due_splits: list[str] = field(default_factory=list)
    validated_splits: list[str] = field(default_factory=list)
    """The splits whose metrics are in `validation`."""
    earlier_validation: dict[str, float] = field(default_factory=dict)
    """The latest metrics of the other splits."""
    dropped: int = 0
    """How many steps' batches a roll-back has skipped since the last step."""
    first_epoch_steps: int | None = None
    epoch_steps: int | None = None
    """The steps in an epoch, by the data's length: at the run's start, and now."""
    length_changed_at: tuple[int, float] | None = None
    """The step at which `epoch_steps` last changed, and `paced_step` there."""
    split_marks: dict[str, SplitMark] = field(default_factory=dict)
    last_bests: dict[str, tuple[float, int]] = field(default_factory=dict)
    """The bests set by the score at the run's limit. They count until the run is continued."""

    def state_dict(self) -> StoredPosition:
        return cast(
            StoredPosition, {key: getattr(self, key) for key in StoredPosition.__annotations__}
        )

    def load_state_dict(self, state: StoredPosition) -> None:
        vars(self).update(copy.deepcopy(state))

    def start_at(self, step: int, epoch: int) -> None:
        self.step, self.epoch = step, epoch

    @contextlib.contextmanager
    def as_at(self, step: int) -> Iterator[None]:
        """Inside, `Engine.step` gives an earlier step."""
        now, self.step = self.step, step
        try:
            yield
        finally:
            self.step = now

    def start_epoch(self) -> None:
        self.epoch += 1
        self.in_epoch = True

    def note_length(self, steps: int | None) -> None:
        if steps and self.epoch_steps not in (None, steps):
            paced = self.paced_step()
            self.length_changed_at = self.step, self.step if paced is None else paced
        self.epoch_steps = steps or self.epoch_steps
        self.first_epoch_steps = self.first_epoch_steps or steps

    def paced_step(self) -> float | None:
        """The value of `IterEnd.paced_step` at this step."""
        if not (self.length_changed_at and self.first_epoch_steps and self.epoch_steps):
            return None
        step, paced = self.length_changed_at
        return paced + (self.step - step) * self.first_epoch_steps / self.epoch_steps

    def note_update(self, stepped: bool, data_ended: bool) -> None:
        self.data_ended = data_ended
        if stepped:
            self.step += 1
            self.dropped = 0

    def note_skip(self, any_batch: bool, data_ended: bool) -> None:
        self.dropped += any_batch
        self.data_ended = data_ended

    def note_due(self, splits: list[str]) -> None:
        self.validation_due, self.due_splits = bool(splits), splits

    def note_validation(self, splits: list[str], metrics: dict[str, float]) -> None:
        """Store a validation's metrics. `splits` are all that were validated at this step."""
        latest = (self.earlier_validation | self.validation).items()
        self.earlier_validation = {k: v for k, v in latest if k.partition("/")[0] not in splits}
        self.validation = self.validation_here() | metrics
        self.validated_step, self.validated_splits = self.step, splits
        self.note_due([])

    def complete_validation(self, metrics: dict[str, float]) -> None:
        self.validation = metrics

    def note_marks(self, marks: Mapping[str, SplitMark]) -> None:
        self.split_marks = {**self.split_marks, **marks}

    def end_epoch(self) -> None:
        self.in_epoch = self.data_ended = False

    def note_means(self, means: dict[str, float]) -> None:
        """Store the last epoch's training means, which may arrive after the epoch's end."""
        self.epoch_means = means

    def note_stop(self, stop: Stop) -> None:
        self.final_reason = stop.reason if stop.final and stop.save else None

    def reopen(self) -> None:
        self.final_reason = None

    def validation_here(self) -> dict[str, float]:
        """The validation metrics of the current step, if it has any."""
        return self.validation if self.validated_step == self.step else {}

    def scores(self) -> dict[str, float]:
        """The epoch means and the validation metrics that belong to the current step."""
        return ({} if self.in_epoch else self.epoch_means) | self.validation_here()


class ValidationPlan:
    """Says which splits are due."""

    def __init__(
        self,
        cadences: Mapping[str, Every | None],
        first: tuple[int, int] | None,
        ranks: Collectives,
    ) -> None:
        """`first` is the step and epoch at which the run began, if it is to validate there."""
        self.splits, self._first, self._ranks = tuple(cadences), first, ranks
        self._cadences = {name: every for name, every in cadences.items() if every}
        self._by_vote = {
            name for name, every in self._cadences.items() if every.seconds and ranks.is_distributed
        }
        """The splits with a cadence in seconds. The ranks' clocks differ, so the ranks vote."""
        self.scores_the_last_step = True
        self.overdue: frozenset[str] = frozenset()
        """The splits that are due by this rank's clock, until the other ranks are told."""

    def start(self, position: Position) -> None:
        self._clocks = {every: every.start() for every in self._cadences.values()}
        if self._first is not None and (position.step, position.epoch) == self._first:
            self.make_due(position, self.splits)

    def unscored(self, position: Position) -> tuple[str, ...]:
        """The splits that have a cadence, and have not been validated at this step."""
        wanted = self._cadences if self.scores_the_last_step else ()
        return tuple(name for name in wanted if name not in self._done(position))

    def after_step(self, position: Position, stepped: bool, at_an_end: bool) -> None:
        struck = [
            every
            for every, clock in self._clocks.items()
            if (stepped and clock.at_step(position.step))
            or (position.data_ended and clock.at_epoch(position.epoch))
        ]
        if not (struck or self._by_vote):
            return
        due = {name for name, every in self._cadences.items() if every in struck}
        self.overdue |= due & self._by_vote
        due -= self._by_vote
        if self._by_vote and at_an_end:
            due = due.union(*self._ranks.gather(self.overdue))
        self.make_due(position, due)

    def make_due(self, position: Position, splits: Collection[str]) -> None:
        """Mark these splits as due, except those already validated at this step."""
        done = self._done(position)
        waiting = self.due(position) if position.validation_due else ()
        due = [s for s in self.splits if s in waiting or (s in splits and s not in done)]
        position.note_due(due)
        self.overdue = self.overdue.difference(splits)
        for name in self._by_vote.intersection(splits):
            self._clocks[self._cadences[name]] = self._cadences[name].start()

    def due(self, position: Position) -> tuple[str, ...]:
        return self._known(position.due_splits)

    def _known(self, splits: list[str]) -> tuple[str, ...]:
        return tuple(name for name in self.splits if name in splits)

    def _done(self, position: Position) -> tuple[str, ...]:
        here = position.validated_step == position.step
        return self._known(position.validated_splits) if here else ()

    def note_done(
        self, position: Position, splits: Collection[str], metrics: dict[str, float]
    ) -> None:
        position.note_validation([*splits, *self._done(position)], metrics)
