"""Which splits are due for validation. For the training thread."""

from collections.abc import Collection, Mapping

from engine.cadence import Every
from engine.runtime.collectives import Collectives
from engine.schema import Position


class ValidationPlan:
    def __init__(self, cadences: Mapping[str, Every], first: bool, ranks: Collectives) -> None:
        """With `first`, a fresh run validates every split before its first step."""
        self.splits, self._cadences, self._ranks = tuple(cadences), cadences, ranks
        self._first = first
        self._by_vote = {
            name for name, every in cadences.items() if every.seconds and ranks.is_distributed
        }
        """Each rank has a clock of its own, so these splits go to the vote."""
        self.overdue: frozenset[str] = frozenset()
        """Those that this rank's clock has called for, and the others have yet to hear of."""

    def start(self, position: Position) -> None:
        self._clocks = {every: every.start() for every in self._cadences.values()}
        if self._first and not position.epoch:
            self.make_due(position, self.splits)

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
        """No split is validated twice at one step."""
        done = (
            self._known(position.validated_splits)
            if position.validated_step == position.step
            else ()
        )
        waiting = self.due(position) if position.validation_due else ()
        due = [s for s in self.splits if s in waiting or (s in splits and s not in done)]
        position.validation_due, position.due_splits = bool(due), due or None
        self.overdue = self.overdue.difference(splits)
        for name in self._by_vote.intersection(splits):
            self._clocks[self._cadences[name]] = self._cadences[name].start()

    def due(self, position: Position) -> tuple[str, ...]:
        return self._known(position.due_splits)

    def _known(self, splits: list[str] | None) -> tuple[str, ...]:
        """None stands for all, as in a checkpoint from before splits had cadences."""
        return tuple(name for name in self.splits if splits is None or name in splits)

    def note_done(self, position: Position, metrics: dict[str, float]) -> None:
        splits = list(self.due(position))
        if position.validated_step == position.step:
            splits += self._known(position.validated_splits)
            metrics = position.validation | metrics
        latest = (position.earlier_validation | position.validation).items()
        position.earlier_validation = {k: v for k, v in latest if k.partition("/")[0] not in splits}
        position.validation, position.validated_splits = metrics, splits
        position.validation_due, position.due_splits = False, None
        position.validated_step = position.step
