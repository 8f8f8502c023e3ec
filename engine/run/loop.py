"""The training loop: what happens, in what order. All of it runs on the training thread.

A *boundary* is the moment after a step's events have been sent. It is the only place where commands
are carried out, and so the only place where a run is saved or stopped. After an error,
`undo` goes back to one if it can.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from engine.bus.dispatch import Dispatcher
from engine.bus.signals import Bus
from engine.commands import Change, Stop, commands_in, merge_stops
from engine.data.feed import Feed
from engine.events import EpochEnd, EpochStart, Frozen, IterEnd, ValBatch, ValEnd
from engine.metrics.buffer import MetricBuffer
from engine.optim.learning_rates import LearningRates
from engine.run.agreement import Wishes, agree
from engine.run.checkpointing import Checkpointer
from engine.run.evaluation import Evaluator
from engine.run.journal import Journal
from engine.run.updater import Updater
from engine.run.validation_plan import ValidationPlan
from engine.runtime.channel import RankError
from engine.runtime.collectives import Collectives
from engine.runtime.timers import Timers
from engine.schema import Position

ROLLING_BACK = Stop("rolling back", final=False, save=False)
"""Ends this pass of the loop. The caller goes back to a checkpoint, and runs it again."""


@dataclass
class TrainLoop:
    position: Position
    last_step: float
    last_epoch: float
    whole_epochs: bool
    plan: ValidationPlan
    bus: Bus
    dispatcher: Dispatcher
    feed: Feed
    updater: Updater
    evaluator: Evaluator
    metrics: MetricBuffer
    rates: LearningRates
    checkpointer: Checkpointer
    journal: Journal
    ranks: Collectives
    timers: Timers
    doing: Literal["opening", "updating", "validating", "voting"] | None = field(
        init=False, default=None
    )
    """What an error would interrupt. None where it would leave events or commands half done."""
    _handler_failed: bool = field(init=False, default=False)

    def run(self) -> Stop:
        """Go from boundary to boundary until a limit or a command ends the run. Returns why."""
        position = self.position
        if self.is_over():
            return self._end_without_a_step()
        self.checkpointer.restore_data_and_rng()
        self.plan.start(position)
        self._first_step = position.step + 1

        stop = self.finish_boundary(save_on_stop=False)  # The commands given at RunStart.
        while stop is None:
            pause = True  # Whether the ranks wait for each other at this boundary in any case.
            if position.validation_due and not position.in_epoch:
                self.validate()  # Before the first step.
            elif not position.in_epoch:
                self.start_epoch()
            else:
                # A resumed run may first have to complete the boundary at which it was stopped.
                if not (position.validation_due or position.data_ended):
                    self.train_step()
                    pause = position.validation_due or self._at_an_end()
                if position.validation_due:
                    self.validate()
                if position.data_ended and not position.validation_due:
                    self.end_epoch()
            stop = self.finish_boundary(pause)
        return replace(stop, final=stop.final or self.finished())

    def _end_without_a_step(self) -> Stop:
        position, stop = self.position, self.dispatcher.commands.stop
        if any(entry.kind == "fork" for entry in self.journal.pending):
            self.journal.take_due(position.step)
            self.checkpointer.restore_data_and_rng()
            self.checkpointer.save()  # Its own folder has no checkpoint yet.
        if position.final_reason is not None:
            return Stop(position.final_reason)
        return Stop(stop.reason if stop else "finished")

    def start_epoch(self) -> None:
        position = self.position
        position.epoch += 1
        position.in_epoch = True
        self.bus.epoch_start.send(EpochStart(position.step, position.epoch))
        self._open_data()

    def _open_data(self) -> None:
        self.doing = "opening"
        self.feed.open(self.position.epoch)
        self.doing = None

    def train_step(self) -> None:
        """Make one update and send `IterEnd`, unless the data turns out to have ended."""
        position, rates = self.position, self.rates.current()
        if not self.feed.is_open:
            self._open_data()
        if self.journal.drops and position.dropped < self.journal.drops[position.step + 1]:
            return self._drop_step()
        self.doing = "updating"
        readings, position.data_ended = self.updater.update(position.step, position.epoch)
        self.doing = None
        if readings:
            position.step += 1
            position.dropped = 0
            self._announce_step(self.metrics.record(position.step, position.epoch, readings, rates))
        if self.plan.splits:
            self.plan.after_step(position, bool(readings), self._at_an_end())
        if self.updater.failure:
            self.doing = "updating"
            raise self.updater.failure

    def _drop_step(self) -> None:
        """Pass over one step's batches, for a roll-back."""
        position = self.position
        any_batch, position.data_ended = self.updater.drop()
        position.dropped += any_batch
        self.plan.after_step(position, False, self._at_an_end())

    def _announce_step(self, event: IterEnd) -> None:
        try:
            self.bus.iter_end.send(event)
            if event.step == self._first_step:
                self.checkpointer.after_first_step()
        except Exception as error:
            if not self.ranks.is_distributed or isinstance(error, RankError):
                raise
            # The other ranks may be in the next step already, and need this one's gradients.
            if not self._handler_failed:
                self.dispatcher.pool.errors.insert(0, error)
            self._handler_failed = True

    def _at_an_end(self) -> bool:
        return self.position.data_ended or self.position.step >= self.last_step

    def validate(self) -> None:
        """Evaluate the splits that are due and send `ValEnd`. If interrupted, they stay due."""
        position = self.position
        self.metrics.flush()
        splits = self.plan.due(position)
        mark, self.doing = self.timers.mark(), "validating"
        found = self.evaluator.run(self._announce_val_batch, self.feed.loader_state, splits)
        self.doing = None
        self.timers.charge("evaluation", mark)
        if found is not None:
            self.plan.note_done(position, dict(found))
            self.dispatcher.commands.logged.update(found.media)
            scores = Frozen(found), Frozen(found.records)
            self.bus.val_end.send(
                ValEnd(position.step, position.epoch, *scores, position.data_ended, splits)
            )

    def _announce_val_batch(self, split: str, batch: int, batches: int | None) -> bool:
        """Send `ValBatch`, and say whether to go on: a stop that is not final abandons the pass."""
        event = ValBatch(self.position.step, self.position.epoch, split, batch, batches)
        commands = commands_in([answer for _, answer in self.bus.val_batch.send(event)], "")
        stop = merge_stops(*(command for command in commands if isinstance(command, Stop)))
        abandon = bool(self.dispatcher.pool.errors or self.dispatcher.commands.rollbacks) or (
            stop is not None and not self._can_wait(stop) and not stop.final
        )
        return not self.ranks.any_rank(abandon)[0]

    def end_epoch(self) -> None:
        position = self.position
        validation = position.validation if position.validated_step == position.step else {}

        def keep(means: dict[str, float]) -> dict[str, float]:
            position.epoch_means = means
            return means | validation

        scores = self.metrics.close_epoch(keep)
        position.in_epoch = position.data_ended = False
        self.bus.epoch_end.send(EpochEnd(position.step, position.epoch, scores))

    def finish_boundary(self, pause: bool = True, save_on_stop: bool = True) -> Stop | None:
        """Carry out the commands given since the last boundary: rates, changes, a save, a stop.

        A writer's failure counts as a stop that is not final. `fit` raises it afterwards.
        """
        position, commands = self.position, self.dispatcher.commands
        self.rates.apply(commands.scales)
        save, stop, can_save = commands.save, commands.stop, True
        changes: Sequence[Change] = commands.changes
        if commands.rollbacks:
            stop = ROLLING_BACK
        elif stop is not None and self._can_wait(stop):
            stop = None
        if commands.save_when_free and not (self.whole_epochs and position.in_epoch):
            save = save or self.checkpointer.is_free()
        if errors := self.dispatcher.pool.errors:
            stop = merge_stops(stop, stop_for(errors[0]))
        if self.ranks.is_distributed:
            agreed = self._agree(save, stop, pause)
            save, stop, can_save = agreed.save, agreed.stop, not agreed.unsavable
            changes = agreed.changes
        elif self.metrics.transfer_due():
            self.metrics.start_transfer()
        if changes or self.journal.pending:
            self._change_the_run(changes)
        if stop is not None:
            can_save &= stop.save
            position.final_reason = stop.reason if stop.final and stop.save else None
        if stop is None and self.finished():
            stop = Stop("finished")
        if can_save and (save or (stop is not None and save_on_stop)):
            commands.save = commands.save_when_free = False
            self.checkpointer.save()  # This waits if the last checkpoint is still being written.
        return stop

    def _change_the_run(self, new: Sequence[Change]) -> None:
        """Put new changes in the journal, and carry out its entries that are due."""
        step, epoch, journal = self.position.step, self.position.epoch, self.journal
        for change in new:
            if change.kind == "lr" and not self.rates.steering.is_possible:
                why = "the rate cannot be changed, since Engine(state=...) names no torch optimizer"
                journal.refuse(step, epoch, why, change.details)
            else:
                journal.add(step, epoch, change.kind, change.text, change.details)
        if new:
            self.dispatcher.commands.changes = []
            journal.write()
            journal.announce()
        for entry in journal.take_due(step):
            if entry.kind == "settings":
                self.checkpointer.settings.apply(entry.details["edits"])
                self.rates.apply([])
            elif entry.kind == "lr":
                self.rates.steering.set(journal.factor())

    def _can_wait(self, stop: Stop) -> bool:
        """Whether a stop is put off until the epoch's end."""
        return self.whole_epochs and self.position.in_epoch and not stop.final

    def _agree(self, save: bool, stop: Stop | None, pause: bool) -> Wishes:
        position, errors = self.position, self.dispatcher.pool.errors
        own = Wishes(save, stop, self.plan.overdue, changes=tuple(self.dispatcher.commands.changes))
        if errors:
            own.stop = merge_stops(stop, stop_for(errors[0]))
            own.failure, own.unsavable = self.ranks.record(errors[0]), bool(self._unsavable())
        self.doing = "voting"
        agreed = agree(own, pause, self.ranks, self.metrics, self.timers)
        self.doing = None
        if agreed.failure and not own.failure:
            errors.append(RankError(agreed.failure))
        if agreed.validate:
            self.plan.make_due(position, agreed.validate)
        return agreed

    def _unsavable(self) -> str | None:
        if self._handler_failed:
            return "a handler raised"
        workers = self.dispatcher.pool.workers
        savers = (workers.get(owner) for owner, _ in self.bus.snapshot.async_handlers)
        if self.ranks.writes_shards and any(each and each.has_ended() for each in savers):
            return "a writer of shards has failed"  # The other ranks' writers would wait for it.
        return None

    def undo(self, error: Exception) -> str | None:
        """Go back to the last boundary after `error`. Returns why that cannot be done, or None."""
        if reason := self._unsavable():
            return reason
        if self.doing == "opening":
            return self.feed.go_back()
        if self.doing == "updating":
            return self.updater.undo()
        if self.doing == "validating" or (self.doing == "voting" and isinstance(error, RankError)):
            return None  # The evaluator has undone its own pass.
        return "its events and commands were not all carried out"

    def is_over(self) -> bool:
        return self.position.final_reason is not None or self.finished()

    def finished(self) -> bool:
        """Whether the run has reached a limit."""
        position = self.position
        if position.validation_due or position.data_ended:
            return False
        epochs_done = position.epoch - position.in_epoch
        return position.step >= self.last_step or epochs_done >= self.last_epoch


def stop_for(error: BaseException) -> Stop:
    return Stop(f"{type(error).__name__}: {error}".rstrip(": "), final=False)
