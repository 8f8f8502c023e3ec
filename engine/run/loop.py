"""The training loop: what happens, in what order. All of it runs on the training thread.

A *boundary* is the moment after a step's events have been sent. It is the only place where commands
are carried out, and so the only place where a run is saved or stopped.
"""

from dataclasses import dataclass

from engine.bus.dispatch import Dispatcher
from engine.bus.signals import Bus
from engine.cadence import Every
from engine.commands import Stop, commands_in, merge_stops
from engine.data.feed import Feed
from engine.events import EpochEnd, EpochStart, Frozen, ValBatch, ValEnd
from engine.metrics.buffer import MetricBuffer
from engine.optim.learning_rates import LearningRates
from engine.run.checkpointing import Checkpointer
from engine.run.evaluation import Evaluator
from engine.run.updater import Updater
from engine.runtime.collectives import Collectives
from engine.runtime.timers import Timers
from engine.schema import Position


@dataclass
class TrainLoop:
    position: Position
    last_step: float
    last_epoch: float
    eval_every: Every | None
    bus: Bus
    dispatcher: Dispatcher
    feed: Feed
    updater: Updater
    evaluator: Evaluator
    metrics: MetricBuffer
    rates: LearningRates
    checkpointer: Checkpointer
    ranks: Collectives
    timers: Timers

    def run(self) -> Stop:
        """Go from boundary to boundary until a limit or a command ends the run. Returns why."""
        position, commands = self.position, self.dispatcher.commands
        if position.final_reason is not None:
            return Stop(position.final_reason)
        if self.finished():
            return Stop(commands.stop.reason if commands.stop else "finished")
        self.checkpointer.restore_data_and_rng()
        self._clock = self.eval_every.start() if self.eval_every else None
        self._first_step = position.step + 1

        stop = self.finish_boundary(save_on_stop=False)  # The commands given at RunStart.
        while stop is None:
            if not position.in_epoch:
                self.start_epoch()
            else:
                # A resumed run may first have to complete the boundary at which it was stopped.
                if not (position.validation_due or position.data_ended):
                    self.train_step()
                if position.validation_due:
                    self.validate()
                if position.data_ended and not position.validation_due:
                    self.end_epoch()
            stop = self.finish_boundary()
        return Stop(stop.reason, stop.final or self.finished())

    def start_epoch(self) -> None:
        position = self.position
        position.epoch += 1
        position.in_epoch = True
        self.bus.epoch_start.send(EpochStart(position.step, position.epoch))
        self.feed.open(position.epoch)

    def train_step(self) -> None:
        """Make one update and send `IterEnd`, unless the data turns out to have ended."""
        position, rates = self.position, self.rates.current()
        readings, position.data_ended = self.updater.update(position.step, position.epoch)
        if readings:
            position.step += 1
            self.bus.iter_end.send(
                self.metrics.record(position.step, position.epoch, readings, rates)
            )
            if position.step == self._first_step:
                self.checkpointer.after_first_step()
        if self._clock and self.eval_every:
            due = bool(readings) and self._clock.at_step(position.step)
            due = due or (position.data_ended and self._clock.at_epoch(position.epoch))
            if self.eval_every.seconds:  # Each rank has a clock of its own.
                (due,) = self.ranks.any_rank(due)
            position.validation_due = due and position.validated_step != position.step

    def validate(self) -> None:
        """Evaluate every split and send `ValEnd`. If interrupted, the validation stays due."""
        position = self.position
        self.metrics.flush()
        mark = self.timers.mark()
        found = self.evaluator.run(self._announce_val_batch, self.feed.loader_state)
        self.timers.charge("evaluation", mark)
        if found is not None:
            position.validation, records = found
            position.validation_due, position.validated_step = False, position.step
            scores = Frozen(position.validation), Frozen(records)
            self.bus.val_end.send(
                ValEnd(position.step, position.epoch, *scores, position.data_ended)
            )

    def _announce_val_batch(self, split: str, batch: int, batches: int | None) -> bool:
        """Send `ValBatch`, and say whether to go on: a stop that is not final abandons the pass."""
        self.dispatcher.pool.raise_if_failed()
        event = ValBatch(self.position.step, self.position.epoch, split, batch, batches)
        commands = commands_in([answer for _, answer in self.bus.val_batch.send(event)], "")
        stop = merge_stops(*(command for command in commands if isinstance(command, Stop)))
        return not self.ranks.any_rank(stop is not None and not stop.final)[0]

    def end_epoch(self) -> None:
        position = self.position
        self.metrics.flush()
        position.epoch_means = self.metrics.epoch.means()
        self.metrics.epoch.sums.clear()
        position.in_epoch = position.data_ended = False
        self.bus.epoch_end.send(EpochEnd(position.step, position.epoch, Frozen(position.scores())))

    def finish_boundary(self, save_on_stop: bool = True) -> Stop | None:
        """Carry out the commands given since the last boundary: rates, one snapshot, a stop."""
        commands = self.dispatcher.commands
        self.dispatcher.pool.raise_if_failed()
        self.rates.apply(commands.scales)
        save, stop, transfer = commands.save, commands.stop, self.metrics.transfer_due()
        if self.ranks.is_distributed:
            mark = self.timers.mark()
            save, stopping, transfer = self.ranks.any_rank(save, stop is not None, transfer)
            if stopping:
                stop = merge_stops(*self.ranks.gather(stop))
            self.timers.charge("ranks", mark)
        if transfer:
            self.metrics.start_transfer()
        if stop is not None and stop.final:
            self.position.final_reason = stop.reason
        if stop is None and self.finished():
            stop = Stop("finished")
        if save or (stop is not None and save_on_stop):
            commands.save = False
            self.checkpointer.save()  # This waits if the last checkpoint is still being written.
        return stop

    def finished(self) -> bool:
        position = self.position
        if position.validation_due or position.data_ended:
            return False
        epochs_done = position.epoch - position.in_epoch
        return position.step >= self.last_step or epochs_done >= self.last_epoch
