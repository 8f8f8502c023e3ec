"""Starts a run, rolls it back, and ends it in good order whatever goes wrong.

Only the training thread uses this module, and all ranks must make the same calls.
"""

import contextlib
import logging
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from time import time
from typing import cast

from trainbus._checkpoint.schema import Contents
from trainbus._common.trees import ReadOnlyDict
from trainbus.engine.commands import Rollback, Save, Stop, merge_stops
from trainbus.engine.data import worker_signals
from trainbus.engine.errors import Abort
from trainbus.engine.events import Closed, RunEnd, RunStart
from trainbus.engine.ranks.collectives import RankError
from trainbus.engine.run.config import EngineConfig, FitConfig
from trainbus.engine.run.diagnostics import (
    explain_first_failure,
    tell_of_unscored_weights,
    warn_of_rnn_dropout,
)
from trainbus.engine.run.loop import TrainLoop, stop_for
from trainbus.engine.run.parts import Restore
from trainbus.engine.run.result import Result
from trainbus.engine.run.run_state import contents_of
from trainbus.engine.run.witness import witness_step
from trainbus.engine.runtime.device import Device, using

ROLLED_BACK = "rolled back"
"""The key in `waits` for the time spent on undone steps, and on the roll-back itself."""


@dataclass
class Attempt:
    """One call of `fit`: from a fresh start or a checkpoint, to a stop."""

    config: EngineConfig
    fit: FitConfig
    start: RunStart
    loop: TrainLoop
    device: Device
    is_trial: bool

    def __post_init__(self) -> None:
        loop = self.loop
        self.position, self.journal, self.run_state = loop.position, loop.journal, loop.run_state
        self.ranks, self.timers, self.metrics = loop.ranks, loop.timers, loop.metrics
        self.bus, self.dispatcher = loop.bus, loop.dispatcher
        self.commands, self.failures = loop.commands, loop.failures
        self.dispatcher.final_bests = self.run_state.bests
        self._witness: ReadOnlyDict[float] | None = None
        self._ruined: str | None = None
        self.stop = Stop("finished")

    def execute(self, saved: Contents | None, source: Path | None = None) -> Result:
        with self.running(saved, source):
            del saved  # It is as large as the state.
            self.stop, self._ruined = self.loop.divergence.at_the_end(self._train())
        return self._result

    @contextlib.contextmanager
    def running(self, saved: Contents | None, source: Path | None) -> Iterator[None]:
        """Send `RunStart` on entry, and `RunEnd` and `Closed` on exit. The loop sets `stop`."""
        resumed, where = saved is not None, self.device.where
        self.config.position, self.config.feed = self.position, weakref.ref(self.loop.feed)
        with using(where), self.ranks.failing_together():
            if saved is None:
                self.position.start_at(*self.fit.start_at)
                self.run_state.start_afresh()
            else:
                source = self._resume(saved, source)
        del saved
        if not self.is_trial:
            self.loop.scorer.start()
        started = False
        with (
            using(where),
            contextlib.closing(self.loop.scorer),
            self.bus.running(self.dispatcher),
            worker_signals.deferring_dead_workers(),
        ):
            try:
                with self.metrics.running():
                    self._send_start(resumed, source)
                    started = True
                    yield
            except BaseException as error:
                self._end_early(self.ranks.explain(error))
            if (main := self.failures.main) is not None:
                self.stop = stop_for(main)
            failed = main is not None
            self._result = self._send_end(self.stop, started, failed, self._ruined)
        # A signal that is raised again after a clean end does not count as a failure.
        failure = self.failures.first_besides(() if failed else (SystemExit, KeyboardInterrupt))
        self.ranks.close(failure)  # Rank 0 finishes its files before any rank goes on.
        self.failures.raise_any()

    def _resume(self, saved: Contents, source: Path | None) -> Path | None:
        """Load a checkpoint, and return the path of the file that was really used."""
        if not self.journal.is_open:
            self.journal.open(saved, source, stored=source is not None or not self.is_trial)
        first = self.journal.first_bad_step()
        if first is not None and first <= saved["step"]:
            # A kill came between a roll-back's entry and the deletion of the later checkpoints.
            saved, source = self._checkpoint_before(first)
        restore = self.run_state.restore(saved, self.fit.apply_changes)
        warn_of_rnn_dropout(self.config.state)
        self._take_changes(restore)
        self._save_changes()
        return source

    def _take_changes(self, restore: Restore) -> None:
        """Add the script's edits to the journal. The loop applies them like any other entry."""
        position, journal = self.position, self.journal
        reopened_after = position.final_reason if self.fit.reopen else None
        if reopened_after is not None:
            position.reopen()
        new = restore.new_in(self.config.state) if restore.to_apply else []
        words = [self.loop.settings.words_for(edit) for edit in restore.edits]
        words += [*restore.swaps, *(f"{name!r} is new in state" for name in new)]
        if self.loop.makes_no_step():
            self._refuse_edits([*words, *restore.edited_data])
            if (reopened_after is not None or journal.pending_of("fork")) and not self.ranks.rank:
                logging.getLogger("trainbus").warning(
                    "The run had ended at step %d, so it makes no step. %s.",
                    *(position.step, self._how_to_go_on()),
                )
            return
        if restore.to_apply:
            journal.add_edits(position.step, position.epoch, "; ".join(words), restore.edits, new)
        if reopened_after is not None:
            text = f"reopened after: {reopened_after}"
            journal.add(position.step, position.epoch, "reopen", text, {})

    def _refuse_edits(self, edits: list[str]) -> None:
        """Raise if the script has changed since the run ended, as the result would mislead."""
        if edits and not (self.is_trial or self.loop.on_save):
            raise ValueError(
                f"This run had ended at step {self.position.step}, and the script has changed "
                f"since: {'; '.join(edits)}. Nothing was trained. For a new run, choose another "
                f"folder. {self._how_to_go_on()} to continue this one with the change. To use its "
                "weights, leave out fit and call run.latest().load_into(model)."
            )

    def _how_to_go_on(self) -> str:
        is_stopped = self.position.final_reason is not None
        return "Pass fit(..., reopen=True)" if is_stopped else "Raise epochs or steps"

    def _save_changes(self) -> None:
        """Ask for a save after a script's changes, so that no roll-back has to undo them."""
        changes = self.journal.pending_of("settings", "reopen", "fork")
        if any(entry.step <= self.position.step for entry in changes):
            self.commands.ask(Save())

    def _train(self) -> Stop:
        """Run the loop, and again after each roll-back."""
        began_at = self.position.step
        while True:
            self.dispatcher.release()
            self.journal.write_and_announce()
            self.loop.rates.steer(self.journal.factor)
            stop = self.loop.run()
            self.loop.catch_up()  # The guards get the last steps' metrics only now.
            if not (wanted := self._rollbacks_wanted()):
                self._name_the_samples(stop)
                if self.commands.forbids_saving:
                    return cast(Stop, self.commands.stop)
                if self.position.step > began_at:
                    self._after_the_last_step(stop, self.position.step - began_at)
                return stop
            if self.is_trial:
                return Stop(f"step {wanted[-1].first} would be rolled back")
            source = self._roll_back(wanted, began_at)
            self._send_start(True, source, rolled_back=True)

    def _name_the_samples(self, stop: Stop) -> None:
        own = stop.blames or (self.commands.stop and self.commands.stop.blames)
        if step := next(filter(None, self.ranks.gather(own)), None):
            words = self.loop.trail.about(step, together=True)
            is_new = self.ranks.is_distributed or step != self.loop.checks.blamed
            if is_new and not self.ranks.rank:
                logging.getLogger("trainbus").warning("%s", words)

    def _after_the_last_step(self, stop: Stop, steps_made: int) -> None:
        if self.loop.finished():
            self.loop.checks.at_the_limit(self.is_trial)
        if stop.final and not (self.is_trial or self.ranks.rank):
            tell_of_unscored_weights(self.position)
        elif stop.witness and not stop.final:
            self._witness = witness_step(
                self.loop, self.device, self.journal.checkpoint_before, steps_made
            )

    def _rollbacks_wanted(self) -> list[Rollback]:
        """All ranks' roll-backs, latest steps first. The list is empty if the run is failing."""
        everyone = self.ranks.gather((self.commands.rollbacks, self.failures.main is not None))
        if any(failing for _, failing in everyone):
            return []
        return _joined(each for rollbacks, _ in everyone for each in rollbacks)

    def _roll_back(self, wanted: list[Rollback], began_at: int) -> Path | None:
        """Add the roll-backs to the journal, load the checkpoint, and return its path.

        `began_at` is the step from which the time in "step" has been counted.
        """
        step, epoch, snapshots = self.position.step, self.position.epoch, self.run_state.snapshots
        mark, self.timers.phase = self.timers.mark(), "starting"
        snapshots.settle()
        self.ranks.barrier()  # Rank 0's checkpoints are on disk.
        try:
            saved, source = self._checkpoint_before(wanted[-1].first)
        except ValueError:
            self.commands.drop_rollbacks()
            self.dispatcher.release()
            self.run_state.save()
            raise
        for each in wanted:
            self.journal.add_rollback(step, epoch, each, saved["step"], self.loop.trail)
        self.loop.trail.clear()
        self.journal.write()
        if not self.journal.wait_until_written():  # Only then may later checkpoints be deleted.
            raise self.failures.main or RuntimeError("Cannot write the roll-back to the journal.")
        self.dispatcher.forget_undone_steps()
        snapshots.forget_unsent()
        self.run_state.restore(saved)
        self._save_changes()
        self.timers.charge(ROLLED_BACK, mark)
        undone = (step - saved["step"]) / max(step - began_at, 1)
        self.timers.move("step", ROLLED_BACK, share=min(undone, 1.0))
        return source

    def _checkpoint_before(self, step: int) -> tuple[Contents, Path | None]:
        if (newest := self.journal.checkpoint_before(step)) is None:
            remedy = "Keep more, with keep=..., or give the subscriber a rollback_reach."
            raise ValueError(
                f"Cannot roll back over step {step}: there is no checkpoint before it. "
                + (remedy if self.journal.stores else "Attach a RunFolder or Checkpoints.")
            )
        return contents_of(newest), getattr(newest, "path", None)

    def _end_early(self, error: BaseException) -> None:
        """Tell the other ranks, and save the last whole step if that would resume exactly."""
        position, run_state, place, why_not = self.position, self.run_state, None, None
        is_ours = isinstance(error, Exception) and self.loop.on_save is None
        worth_saving = is_ours and run_state.saves and position.step > 0
        in_step = self.loop.is_in_a_step()
        if in_step and is_ours and not isinstance(error, RankError):
            error.add_note(self.loop.trail.about_an_error(self.timers.phase == "loading"))
            if not position.step:
                explain_first_failure(cast(Exception, error), self.config.step, self.fit.data)
        try:
            try:
                if worth_saving and not (why_not := self.loop.undo(cast(Exception, error))):
                    stage = position.validation_due, position.in_epoch
                    place = position.step, position.epoch, *stage
            finally:
                together = self.ranks.fail(error, place, in_step)
            if together:
                self.loop.rates.apply(self.commands.take_scales())
                stop = merge_stops(*self.ranks.gather(self.commands.stop))
                if stop and stop.final:
                    position.note_stop(stop)
                with self.metrics.running():
                    run_state.save()
            elif worth_saving and run_state.saved_step != position.step:
                why_not = why_not or "not all ranks could undo the unfinished step"
                error.add_note(f"Step {position.step} is not saved, since {why_not}.")
        except BaseException as second:
            self.failures.add(second)
            if isinstance(second, Abort):
                self.dispatcher.abandon()
        self._note_failure(error)

    def _send_start(self, resumed: bool, source: Path | None, rolled_back: bool = False) -> None:
        """Send `RunStart`. Writers get the event only after every rank has accepted the run."""
        start = replace(
            self.start,
            step=self.position.step,
            epoch=self.position.epoch,
            time=time(),
            resumed=resumed,
            resumed_from=source,
            rolled_back=rolled_back,
            journal=tuple(self.journal.entries.values()),
            pending=tuple(self.journal.pending),
            total_steps=self._total_steps(),
            first_steps_per_epoch=self.position.first_epoch_steps or self.start.steps_per_epoch,
            paced_step=self.position.paced_step(),
        )
        for subscriber in self.bus.subscribers:
            subscriber.has_run = True
        with self.dispatcher.holding():
            with self.config.state.modes.staying_in_train_mode():
                self.bus.run_start.send(start)
            if resumed and self.loop.makes_no_step():
                self._refuse_edits([each.text for each in self.commands.changes_of("config")])
            self.loop.rates.apply(self.commands.take_scales())
            self.commands.ask(merge_stops(*self.ranks.gather(self.commands.stop)))

    def _total_steps(self) -> int | None:
        """The run's length in steps. Past epochs may differ in length from those to come."""
        start, position = self.start, self.position
        first, now, paced = position.first_epoch_steps, start.steps_per_epoch, position.paced_step()
        if not (first and now and start.total_epochs) or (paced is None and first == now):
            return start.total_steps
        if now == first:  # A handler, and not the script, has changed the length.
            now = position.epoch_steps or now
        left = start.total_epochs - (position.step if paced is None else paced) / first
        by_epochs = position.step + max(0, round(left * now))
        return min(by_epochs, start.step_limit or by_epochs)

    def _note_failure(self, error: BaseException) -> None:
        # This rank's own error is more useful than a report of another rank's.
        self.failures.add(error, main=not isinstance(error, RankError))
        if isinstance(error, Abort):
            self.dispatcher.abandon()
            return
        with contextlib.suppress(Exception):  # The device itself may be what failed.
            if not self.ranks.is_distributed:
                self.metrics.flush()
        if isinstance(error, Exception):
            try:
                self.loop.scorer.wait()
            except BaseException as interrupt:  # Ctrl-C, while a score hangs.
                self.failures.add(interrupt)

    def _send_end(self, stop: Stop, started: bool, failed: bool, ruined: str | None) -> Result:
        position, self.timers.phase = self.position, "ending"
        step, epoch, means = position.step, position.epoch, self.metrics.epoch.means()
        metrics = (
            (means or position.epoch_means) | position.earlier_validation | position.validation
        )
        self.loop.rates.steer(1.0)
        saved = self.run_state.saved_step == step and stop.save
        if self.commands.rollbacks:  # The run failed before it could roll back.
            self.dispatcher.forget_undone_steps()
            saved = False
        try:
            for feed in (self.loop.feed, *self.loop.evaluator.feeds.values()):
                feed.close()
        except BaseException as error:  # Ctrl-C, while a loader's workers are ending.
            self._note_failure(error)
        if started:
            numbers = ReadOnlyDict(metrics), ReadOnlyDict(self.timers.longest_first())
            ending = stop.reason, stop.final, failed, *numbers, saved, ruined
            self.bus.run_end.send(RunEnd(step, epoch, *ending, witness=self._witness))
        self.bus.closed.send(Closed(step, epoch))
        self.dispatcher.drain()  # Those signals may be muted, or their handlers may send events.
        self.run_state.snapshots.close()
        waits, bests = self.timers.longest_first(), self.run_state.bests()
        return Result(step, epoch, stop.reason, metrics, waits, bests)


def _joined(rollbacks: Iterable[Rollback]) -> list[Rollback]:
    """Merge overlapping ranges. The latest comes first, so none renumbers the next."""
    joined: list[Rollback] = []
    for each in sorted(rollbacks, key=lambda each: (each.first, each.last, each.reason)):
        if joined and each.first <= joined[-1].last:
            joined[-1] = replace(joined[-1], last=max(joined[-1].last, each.last))
        else:
            joined.append(each)
    return joined[::-1]
