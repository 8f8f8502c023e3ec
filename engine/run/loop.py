"""The training loop: what happens, in what order. All of it runs on the training thread.

A *boundary* is the moment after a step's events have been sent. It is the only place where commands
are carried out, and so the only place where a run is saved or stopped. After an error, `undo` goes
back to the last boundary if it can.
"""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from trainbus._common.trees import ReadOnlyDict
from trainbus.engine.bus.decisions import NOTHING, Decision, merged
from trainbus.engine.bus.dispatch import Dispatcher
from trainbus.engine.bus.signals import Bus
from trainbus.engine.commands import Change, Log, Save, Stop, commands_in, merge_stops
from trainbus.engine.data.feed import Feed
from trainbus.engine.events import (
    EpochEnd,
    EpochStart,
    IterEnd,
    SplitEnd,
    SplitStart,
    ValBatch,
    ValEnd,
)
from trainbus.engine.metrics.buffer import MetricBuffer, SharedMetrics
from trainbus.engine.ranks.collectives import Collectives, RankError
from trainbus.engine.rates.learning_rates import LearningRates
from trainbus.engine.rates.settings import Settings
from trainbus.engine.run import split_marks
from trainbus.engine.run.divergence import Divergence
from trainbus.engine.run.epoch_start import EpochSettings
from trainbus.engine.run.evaluation import Eval, Evaluator, Listener, Record, Scores
from trainbus.engine.run.journal import Journal
from trainbus.engine.run.learning import LearningChecks
from trainbus.engine.run.position import Position, ValidationPlan
from trainbus.engine.run.run_state import RunState
from trainbus.engine.run.scoring import Scorer
from trainbus.engine.run.trail import Trail
from trainbus.engine.run.updater import Updater
from trainbus.engine.timers import Timers


@dataclass
class TrainLoop(Listener):
    position: Position
    last_step: float
    last_epoch: float
    whole_epochs: bool
    plan: ValidationPlan
    bus: Bus
    dispatcher: Dispatcher
    feed: Feed
    epoch_settings: EpochSettings
    updater: Updater
    trail: Trail
    divergence: Divergence
    evaluator: Evaluator
    scorer: Scorer
    metrics: MetricBuffer
    rates: LearningRates
    settings: Settings
    run_state: RunState
    journal: Journal
    ranks: Collectives
    timers: Timers
    checks: LearningChecks

    def __post_init__(self) -> None:
        self.commands, self.failures = self.dispatcher.commands, self.dispatcher.failures
        self._handler_failed = self._told_of_mid_epoch_save = False
        self.updater.on_new_accumulate = self._note_length
        self.metrics.on_not_finite = self._note_not_finite
        self._modes = self.run_state.state.modes
        self.on_save: Callable[[Stop | None], None] | None = None
        """Set when another engine runs the loop. It saves the job, and gets the `Stop` if any."""

    def _note_not_finite(self, step: int, values: Mapping[str, float]) -> None:
        self.checks.name_bad_loss(step, values)
        self.divergence.note_not_finite(step, values)

    def run(self) -> Stop:
        """Go from boundary to boundary until a limit or a command ends the run. Returns why."""
        if self.is_over():
            self.divergence.start()
            return self._end_without_a_step()
        self.begin()
        return self.go_on()

    def begin(self) -> None:
        """Get ready for the first step, after a start, a resume or a roll-back."""
        position = self.position
        self.divergence.start()
        self.run_state.finish_restore()
        if self.feed.is_open or not position.epoch:
            self._note_length()
        self.plan.start(position)
        self._first_step, self.timers.phase = position.step + 1, "handling"
        self._modes.remember()

    def go_on(self) -> Stop:
        """Make steps until a stop. Call `begin` first. A replay calls this again for more steps."""
        with self.checks.watching():
            stop = self._run_to_a_stop()
        self.updater.context.batch = None  # A reference cycle would keep it on the GPU.
        return stop

    def _run_to_a_stop(self) -> Stop:
        position = self.position
        stop = self.finish_boundary(save_on_stop=False)  # The commands given at RunStart.
        while stop is None:
            pause = True  # False between two steps of an epoch, where no rank need wait.
            if position.validation_due and not position.in_epoch:
                self.validate()
            elif self._at_the_limit():
                pass  # Only the last score is left.
            elif not position.in_epoch:
                self.start_epoch()
            else:
                # A resumed run may first have to complete the boundary at which it was stopped.
                if not (position.validation_due or position.data_ended):
                    self.train_step()
                    at_an_end = position.data_ended or position.step >= self.last_step
                    pause = position.validation_due or at_an_end
                if position.validation_due:
                    self.validate()
                if position.data_ended and not position.validation_due:
                    self.end_epoch()
            if pause:
                self._take_validate()
                if self._at_the_limit() and self.plan.unscored(position):
                    self.score_the_last_step()
            stop = self.finish_boundary(pause)
        return replace(stop, final=stop.final or self.finished())

    def _end_without_a_step(self) -> Stop:
        position, stop = self.position, self.commands.stop
        if any(entry.kind == "fork" for entry in self.journal.pending):
            self.journal.take_due(position.step)
            self.run_state.finish_restore()
            self.run_state.save()  # The fork's own folder has no checkpoint yet.
        if position.final_reason is not None:
            return Stop(position.final_reason)
        return Stop(stop.reason if stop else "finished")

    def start_epoch(self) -> None:
        self.announce_epoch()
        self._open_data()

    def announce_epoch(self) -> None:
        self.position.start_epoch()
        self.run_state.snapshots.before_handlers()
        with self.epoch_settings.around_handlers(), self._modes.staying_in_train_mode():
            self.bus.epoch_start.send(EpochStart(self.position.step, self.position.epoch))

    def _open_data(self) -> None:
        self.timers.phase = "opening"
        self.feed.open(self.position.epoch)
        self.timers.phase = "handling"
        self._note_length()

    def _note_length(self) -> None:
        self.position.note_length(self.updater.steps_per_epoch())

    def train_step(self) -> None:
        """Make one update and send `IterEnd`, unless the data turns out to have ended."""
        position, rates = self.position, self.rates.current()
        if position.step < self._first_step and not self.feed.is_open:
            self._open_data()
        if self.journal.skips and position.dropped < self.journal.skips[position.step + 1]:
            return self._skip_step()
        readings, data_ended = self.updater.update(position.epoch)
        self.timers.phase = "handling"
        position.note_update(bool(readings), data_ended)
        if readings:
            event = self.metrics.record(
                position.step, position.epoch, readings, rates, self.feed.hash
            )
            if position.length_changed_at:
                vars(event)["paced_step"] = position.paced_step()
            self.announce_step(event, rates)
        if self.plan.splits:
            self.plan.after_step(position, bool(readings), self._at_an_end())
            if self.commands.validate:
                self._take_validate()
        if self.updater.failure:
            self.timers.phase = "loading"
            raise self.updater.failure

    def _take_validate(self) -> None:
        if self.commands.validate:
            self.commands.validate = False
            self.plan.make_due(self.position, self.plan.splits)

    def _skip_step(self) -> None:
        """Skip one step's batches, as a roll-back has asked."""
        self.position.note_skip(*self.updater.skip())
        self.plan.after_step(self.position, False, self._at_an_end())

    def announce_step(self, event: IterEnd, rates: Mapping[str, object]) -> None:
        try:
            in_training = [each for each in self._modes.trained if each.training]
            self.bus.iter_end.send(event)
            for module in in_training:
                if not module.training:
                    self._modes.put_back(module)
            if self.checks.is_active:
                self.checks.after_step(rates)
                if event.step == self._first_step:
                    self.run_state.after_first_step()
        except Exception as error:
            if not self.ranks.is_distributed or isinstance(error, RankError):
                raise
            # The other ranks may be in the next step already, and need this one's gradients.
            if not self._handler_failed:
                self.failures.add(error, main=True)
            self._handler_failed = True

    def _at_an_end(self) -> bool:
        return self.position.data_ended or self.position.step >= self.last_step

    def validate(self) -> None:
        """Evaluate the splits that are due and send `ValEnd`. If interrupted, they stay due."""
        splits = self.plan.due(self.position)
        if (found := self._evaluate(splits, is_last=False)) is not None:
            self._announce_scores(splits, found)
            marks, forks = self.position.split_marks, self.journal.forks
            measures = found.measures.items()
            self.position.note_marks(
                {k: split_marks.updated(marks.get(k), v, forks) for k, v in measures}
            )

    def score_the_last_step(self) -> None:
        """Validate at a limit that falls between two validations, for the log and the bests."""
        splits = self.plan.unscored(self.position)
        self.catch_up()  # A guard may still roll back the last steps.
        self.rates.apply(self.commands.take_scales())
        with self.run_state.around_the_last_score():
            if (found := self._evaluate(splits, is_last=True)) is not None:
                with self.commands.keeping_the_course():
                    self._announce_scores(splits, found)

    def catch_up(self) -> None:
        """Wait for the metrics and the scores that are still on their way."""
        self.metrics.flush()
        self.scorer.wait()

    def _evaluate(self, splits: tuple[str, ...], is_last: bool) -> Scores | None:
        """Score the splits. Returns None if that was abandoned, or the weights are not finite."""
        self.catch_up()
        self.run_state.snapshots.before_handlers()
        mark, self.timers.phase = self.timers.mark(), "validating"
        if ruined := self.divergence.ruined_weight():
            found = None
            self.position.note_due([])
            if is_last or not self.divergence.rollback_reach:
                self.commands.ask(self.divergence.stop_for(ruined))
            self.divergence.suspect(self.position.step)
        else:
            marks, forks = self.position.split_marks, self.journal.forks
            to_measure = [x for x in splits if split_marks.is_to_be_measured(marks.get(x), forks)]
            to_measure = to_measure if self.run_state.saves else []
            found = self.evaluator.run(self, self.feed.loader_state, splits, to_measure, is_last)
        self.timers.phase = "handling"
        self.timers.charge("evaluation", mark)
        return found

    def _announce_scores(self, splits: tuple[str, ...], found: Scores) -> None:
        position = self.position
        self.plan.note_done(position, splits, dict(found))
        scores = ReadOnlyDict(found), ReadOnlyDict(self.evaluator.records_to_write(found))
        new_data = self._forked_to_other_data(found)
        event = ValEnd(
            position.step, position.epoch, *scores, position.data_ended, splits, new_data=new_data
        )
        self.scorer.expect(found)
        self.scorer.send_later(event)
        if found.media:
            self.dispatcher.log_ahead_of(event, found.media)
        with self._modes.staying_in_train_mode():
            self.bus.val_end.send(event)
        self._save_a_new_best()

    def _forked_to_other_data(self, found: Scores) -> tuple[str, ...]:
        """The splits that were last measured in the run's parent, and hold other data now."""
        marks, forks = self.position.split_marks, self.journal.forks
        measures = found.measures.items()
        splits = tuple(k for k, v in measures if split_marks.has_other_data(marks.get(k), v, forks))
        if splits:
            text = f"the fork has other data for {' and '.join(splits)}, so its bests start afresh"
            self._change_the_run([Change("bests", text)])
        return splits

    def _save_a_new_best(self) -> None:
        """Ask for a save if any subscriber has a new best, or may have once the score arrives."""
        step, run_state = self.position.step, self.run_state
        may_be_best = self.scorer.pending and any(
            x.offers.best_scores for x in self.bus.subscribers
        )
        if may_be_best or any(best.step == step for best in run_state.bests().values()):
            self.commands.ask(Save(needed=lambda _: run_state.holds_a_best(step)))

    def split_start(self, split: str) -> None:
        self.bus.split_start.send(SplitStart(self.position.step, self.position.epoch, split))

    def score(self, split: str, spec: Eval, records: list[Record]) -> object:
        position = self.position
        in_last_epoch = position.epoch >= self.last_epoch and (
            position.data_ended or not position.in_epoch
        )
        is_last = position.step >= self.last_step or in_last_epoch
        return self.scorer.score(
            split, spec, records, is_last or bool(self.bus.split_end.receivers)
        )

    def split_end(self, split: str, metrics: Mapping[str, float]) -> Mapping[str, object]:
        event = SplitEnd(self.position.step, self.position.epoch, split, ReadOnlyDict(metrics))
        commands = commands_in([answer for _, answer in self.bus.split_end.send(event)], "")
        scores = [item for x in commands if isinstance(x, Log) for item in x.values.items()]
        if len(dict(scores)) < len(scores):
            raise ValueError(
                f"Two answers to SplitEnd log one name: {sorted(n for n, _ in scores)}"
            )
        return dict(sorted(scores))

    def before_batch(self, split: str, batch: int, batches: int | None) -> bool:
        """Send `ValBatch`. Returns False to abandon the validation, as for a non-final stop."""
        self.timers.beat()
        event = ValBatch(self.position.step, self.position.epoch, split, batch, batches)
        commands = commands_in([answer for _, answer in self.bus.val_batch.send(event)], "")
        stop = merge_stops(*(command for command in commands if isinstance(command, Stop)))
        pauses = stop is not None and not stop.final and self._may_pause()
        abandon = pauses or self.failures.main is not None or bool(self.commands.rollbacks)
        return not self.ranks.any_rank(abandon)[0]

    def close_epoch(self) -> EpochEnd:
        position = self.position
        validation = position.validation_here()

        def keep(means: dict[str, float]) -> dict[str, float]:
            position.note_means(means)
            return means | validation

        scores = self.metrics.close_epoch(keep)
        position.end_epoch()
        return EpochEnd(position.step, position.epoch, scores)

    def end_epoch(self) -> None:
        if self.position.validated_step != self.position.step:
            self.scorer.wait()
        event = self.close_epoch()
        self.scorer.send_later(event)
        self.run_state.snapshots.before_handlers()
        has_handlers = bool(self.bus.epoch_end.users_handlers)
        edits = self.feed.check.around_handlers(False) if has_handlers else contextlib.nullcontext()
        with edits, self._modes.staying_in_train_mode():
            self.bus.epoch_end.send(event)
        self._save_a_new_best()
        self.checks.watch_the_rates()

    def finish_boundary(self, pause: bool = True, save_on_stop: bool = True) -> Stop | None:
        """Carry out the commands given since the last boundary: rates, changes, a save, a stop.

        A writer's failure counts as a stop that is not final. `fit` raises it afterwards.
        """
        commands, decision = self.commands, NOTHING
        if self.scorer.pending:
            self.scorer.poll()
        self.rates.apply(commands.take_scales())
        if self.divergence.is_active and not commands.stop:
            commands.ask(self.divergence.look())
        if not commands.is_empty:
            if not self._may_pause() and self.position.validated_step != self.position.step:
                commands.put_off_save()  # A best can be saved only at its own step.
            decision = commands.decide(self._may_pause(), self.run_state.snapshots.is_free())
        if (error := self.failures.main) is not None:
            decision = replace(decision, stop=merge_stops(decision.stop, stop_for(error)))
        if self.ranks.is_distributed:
            decision = self._agree(decision, error, pause)
        elif self.metrics.held and self.metrics.transfer_due():
            self.metrics.start_transfer()
        if decision.changes or self.journal.pending:
            self._change_the_run(decision.changes)
        if (stop := decision.stop) is not None:
            self.position.note_stop(stop)
        elif pause and not self.on_save and self.finished():
            stop = Stop("finished")
        wanted = decision.save if stop is None else stop.save and (save_on_stop or decision.save)
        if wanted and not decision.unsavable:
            needed = commands.note_saved(decision.insists)
            if stop is None and not self._may_pause():
                self._tell_of_mid_epoch_save()
            if self.on_save:
                self.on_save(stop)
            else:
                self.run_state.save(None if stop else needed)
        return stop

    def _tell_of_mid_epoch_save(self) -> None:
        if self.run_state.saves and not self._told_of_mid_epoch_save:
            self._told_of_mid_epoch_save = True
            warnings.warn(
                f"Step {self.position.step} is saved for its validation, in mid-epoch, although "
                "whole_epochs=True. A resume from there may not be exact. Validate by epoch.",
                stacklevel=1,
            )

    def _change_the_run(self, new: Sequence[Change]) -> None:
        """Put new changes in the journal, and carry out its entries that are due."""
        step, epoch, journal = self.position.step, self.position.epoch, self.journal
        for change in new:
            if change.kind == "lr" and not self.rates.can_be_steered:
                why = "the rate cannot be changed, since Engine(state=...) names no torch optimizer"
                journal.refuse(step, epoch, why, change.details)
            else:
                journal.add_change(step, epoch, change)
        if new:
            self.commands.note_changed(new)
            journal.write_and_announce()
        for entry in journal.take_due(step):
            if entry.kind == "settings":
                self.settings.apply(entry.details["edits"])
            elif entry.kind == "lr":
                self.rates.steer(journal.factor)

    def _may_pause(self) -> bool:
        """Whether to save or pause here. With `whole_epochs`, those wait for the epoch's end."""
        return not (self.whole_epochs and self.position.in_epoch)

    def _agree(self, own: Decision, error: BaseException | None, pause: bool) -> Decision:
        """Agree with the other ranks on what to do. `pause` must be the same on all ranks.

        A rank waits for this step's vote only if it has a decision to share. If all ranks wait,
        they agree at this step. Otherwise the rest have gone on, and all agree at the next
        boundary.
        """
        ranks, timers = self.ranks, self.timers
        assert isinstance(self.metrics, SharedMetrics)
        if self.plan.overdue:
            own = replace(own, validate=self.plan.overdue)
        if error is not None:
            own = replace(own, failure=ranks.record(error), unsavable=bool(self._unsavable()))
        mark, timers.phase = timers.mark(), "voting"
        called = ranks.called_to_meet()
        timers.charge("ranks", mark)
        self.metrics.receive()
        mark = timers.mark()
        met = ranks.vote(called or pause or own != NOTHING, self.metrics.transfer_due())
        agreed = merged(ranks.gather(own)) if met else NOTHING
        timers.charge("ranks", mark)
        timers.phase = "handling"
        if agreed.failure and not own.failure:
            self.failures.add(RankError(agreed.failure))
        if agreed.validate:
            self.plan.make_due(self.position, agreed.validate)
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
        phase = self.timers.phase
        if reason := self._unsavable():
            return reason
        if phase == "opening":
            return self.feed.go_back()
        if self.is_in_a_step():
            return self.updater.undo()
        if phase == "validating" or (phase == "voting" and isinstance(error, RankError)):
            return None  # The evaluator has undone its own pass.
        return "the error came before its events and commands were all carried out"

    def is_in_a_step(self) -> bool:
        return self.timers.phase in ("loading", "stepping")

    def makes_no_step(self) -> bool:
        return self.position.final_reason is not None or self._at_the_limit()

    def is_over(self) -> bool:
        return self.position.final_reason is not None or self.finished()

    def finished(self) -> bool:
        """Whether the run has reached a limit, and its last step has been scored."""
        return self._at_the_limit() and not self.plan.unscored(self.position)

    def _at_the_limit(self) -> bool:
        position = self.position
        if position.validation_due or position.data_ended:
            return False
        epochs_done = position.epoch - position.in_epoch
        return position.step >= self.last_step or epochs_done >= self.last_epoch


def stop_for(error: BaseException) -> Stop:
    return Stop(f"{type(error).__name__}: {error}".rstrip(": "), final=False)
