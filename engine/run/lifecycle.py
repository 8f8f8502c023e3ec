"""Starts a run, and ends it in good order whatever goes wrong. For the training thread."""

import contextlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from time import time
from typing import cast

from engine.bus.dispatch import Dispatcher
from engine.bus.signals import Bus
from engine.commands import Stop, merge_stops
from engine.data.passes import Batches
from engine.errors import Abort
from engine.events import Closed, Frozen, RunEnd, RunStart
from engine.metrics.buffer import MetricBuffer
from engine.optim.learning_rates import LearningRates
from engine.run.checkpointing import Checkpointer
from engine.run.config import FitConfig
from engine.run.diagnostics import first_nan, warn_of_rnn_dropout
from engine.run.journal import Journal
from engine.run.loop import TrainLoop, stop_for
from engine.run.result import Result, bests_of
from engine.run.rollback import Rollbacks
from engine.runtime import platform
from engine.runtime.channel import RankError
from engine.runtime.collectives import Collectives
from engine.runtime.device import using
from engine.runtime.timers import Timers
from engine.schema import Contents, Position
from engine.state.snapshot import Snapshots


@dataclass
class Run:
    """One attempt at a run: from a fresh start or a checkpoint, to a stop."""

    start: RunStart
    loop: TrainLoop
    checkpointer: Checkpointer
    position: Position
    bus: Bus
    dispatcher: Dispatcher
    metrics: MetricBuffer
    rates: LearningRates
    ranks: Collectives
    timers: Timers
    feeds: list[Batches]
    snapshots: Snapshots
    journal: Journal
    rollbacks: Rollbacks
    fit: FitConfig
    writes: bool
    """False, on every rank, in a run that is only a trial."""

    def execute(self, saved: Contents | None, saved_at: Path | None = None) -> Result:
        resumed, where = saved is not None, self.checkpointer.device
        with using(where), self.ranks.failing_together():
            saved_at = self._restore(saved, saved_at)
        del saved  # It is as large as the state.
        errors, started, ruined = self.dispatcher.pool.errors, False, None
        with using(where), self.bus.running(self.dispatcher), platform.deferring_dead_workers():
            try:
                with self.metrics.running():
                    self._send_start(resumed, saved_at)
                    started = True
                    stop = self._train()
                    if ruined := first_nan(self.checkpointer.state, self.ranks):
                        stop = _diverged(stop, ruined)
            except BaseException as error:
                self._end_early(self.ranks.explain(error))
            if failed := bool(errors):
                stop = stop_for(errors[0])
            result = self._send_end(stop, started, failed, ruined)
        failures = (
            e for e in errors if failed or not isinstance(e, SystemExit | KeyboardInterrupt)
        )
        self.ranks.close(next(failures, None))  # Rank 0's files are whole before any rank goes on.
        raise_first(errors)
        return result

    def _restore(self, saved: Contents | None, saved_at: Path | None) -> Path | None:
        """Returns the path of the checkpoint that was loaded."""
        position, journal = self.position, self.journal
        if saved is None:
            self.checkpointer.restore(None)
            return None
        journal.open(saved, saved_at)
        saved, saved_at = self.rollbacks.resume_point(saved, saved_at)
        self.checkpointer.restore(saved, self.fit.apply_changes)
        warn_of_rnn_dropout(self.checkpointer.state)
        reopened = any(x.kind == "reopen" and x.step == position.step for x in journal.pending)
        if position.final_reason is not None and self.fit.reopen and not reopened:
            words = f"reopened after: {position.final_reason}"
            journal.add(position.step, position.epoch, "reopen", words, {})
        if reopened or self.fit.reopen:
            position.final_reason = None
        if journal.unannounced and self.loop.is_over():
            self._withdraw_changes()
        # What a script has changed is saved at once, so that no roll-back need undo it.
        self.dispatcher.commands.save = bool(journal.unannounced)
        return saved_at

    def _withdraw_changes(self) -> None:
        """No step would use them, and a later resume must not take them for the run's."""
        for entry in self.journal.withdraw("settings", "reopen"):
            self.checkpointer.unapplied += entry.details.get("edits", [])
        remedy = "Raise epochs or steps" if self.loop.finished() else "Pass fit(..., reopen=True)"
        if not self.ranks.rank:
            logging.getLogger("trainbus").warning(
                "The run had ended at step %d, so it makes no step and takes no edit. %s.",
                *(self.position.step, remedy),
            )

    def _train(self) -> Stop:
        """Run the loop, and again after each roll-back."""
        began_at, commands = self.position.step, self.dispatcher.commands
        while True:
            self.dispatcher.release()
            self.journal.write()
            self.journal.announce()
            self.rates.steering.set(self.journal.factor())
            stop = self.loop.run()
            self.metrics.flush()  # The guards hear of the last steps only now.
            if not (wanted := self.rollbacks.wanted()):
                return commands.stop if commands.stop and not commands.stop.save else stop
            if not self.writes:
                return Stop(f"step {wanted[-1].first} would be rolled back")
            saved_at = self.rollbacks.carry_out(wanted, began_at)
            self._send_start(True, saved_at, rolled_back=True)

    def _end_early(self, error: BaseException) -> None:
        """Tell the other ranks, and save the last whole step if that would resume exactly."""
        position, checkpointer, place, why_not = self.position, self.checkpointer, None, None
        worth_saving = isinstance(error, Exception) and checkpointer.saves and position.step > 0
        try:
            try:
                if worth_saving and not (why_not := self.loop.undo(cast(Exception, error))):
                    place = (
                        position.step,
                        position.epoch,
                        position.validation_due,
                        position.in_epoch,
                    )
            finally:
                together = self.ranks.fail(error, place, in_step=self.loop.doing == "updating")
            if together:
                self.rates.apply(self.dispatcher.commands.scales)
                if (
                    stop := merge_stops(*self.ranks.gather(self.dispatcher.commands.stop))
                ) and stop.final:
                    position.final_reason = stop.reason
                with self.metrics.running():
                    checkpointer.save()
            elif worth_saving and checkpointer.saved_step != position.step:
                why_not = why_not or "the ranks could not all go back to it"
                error.add_note(f"Step {position.step} is not saved, since {why_not}.")
        except BaseException as second:
            self.dispatcher.pool.errors.append(second)
            if isinstance(second, Abort):
                self.dispatcher.abandon()
        self._note_failure(error)

    def _send_start(self, resumed: bool, saved_at: Path | None, rolled_back: bool = False) -> None:
        """No rank goes on, and no writer touches a file, until every rank has accepted the run."""
        step, epoch, commands = self.position.step, self.position.epoch, self.dispatcher.commands
        start = replace(
            self.start,
            step=step,
            epoch=epoch,
            time=time(),
            resumed=resumed,
            resumed_from=saved_at,
            rolled_back=rolled_back,
            journal=tuple(self.journal.entries),
            pending=tuple(self.journal.pending),
            unapplied=tuple(self.checkpointer.unapplied),
        )
        for subscriber in self.bus.subscribers:
            subscriber.has_run = True
        with self.dispatcher.holding():
            self.bus.run_start.send(start)
            self.rates.apply(commands.scales)
            commands.stop = merge_stops(*self.ranks.gather(commands.stop))

    def _note_failure(self, error: BaseException) -> None:
        errors = self.dispatcher.pool.errors
        if error not in errors:  # This rank's own failure says more than word of another's.
            errors.insert(len(errors) if isinstance(error, RankError) else 0, error)
        if isinstance(error, Abort):
            self.dispatcher.abandon()
        elif not self.ranks.is_distributed:
            with contextlib.suppress(Exception):  # The device itself may be what failed.
                self.metrics.flush()

    def _send_end(self, stop: Stop, started: bool, failed: bool, ruined: str | None) -> Result:
        step, epoch, metrics = self.position.step, self.position.epoch, self.latest_metrics()
        self.rates.steering.set(1.0)
        saved = self.checkpointer.saved_step == step and stop.save
        if self.dispatcher.commands.rollbacks:  # The run has failed before it could go back.
            self.dispatcher.discard_held()
            saved = False
        try:
            for feed in self.feeds:
                feed.close()
        except BaseException as error:  # Ctrl-C, while a loader's workers are ending.
            self._note_failure(error)
        if started:
            waits = Frozen(self.timers.longest_first())
            end = RunEnd(step, epoch, stop.reason, stop.final, failed, Frozen(metrics), waits)
            self.bus.run_end.send(replace(end, saved=saved, ruined=ruined))
        self.bus.closed.send(Closed(step, epoch))
        self.dispatcher.drain()  # Those two signals may be muted, or their handlers may emit.
        self.snapshots.close()
        return Result(
            step,
            epoch,
            stop.reason,
            metrics,
            self.timers.longest_first(),
            bests_of(self.bus.subscribers),
        )

    def latest_metrics(self) -> dict[str, float]:
        position = self.position
        means = self.metrics.epoch.means() or position.epoch_means
        return means | position.earlier_validation | position.validation


def _diverged(stop: Stop, ruined: str) -> Stop:
    """Any other stop has a reason of its own, which its subscriber may look for."""
    return Stop(f"diverged: {ruined} is NaN") if stop.reason == "finished" else stop


def raise_first(errors: list[BaseException]) -> None:
    if errors:
        for other in errors[1:]:
            errors[0].add_note(f"While the run was ending, also: {type(other).__name__}: {other}")
        raise errors[0]
