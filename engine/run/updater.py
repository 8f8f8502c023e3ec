"""One update: fetching its batches, and calling the user's step on each."""

import math
from collections.abc import Callable
from typing import Any

from trainbus.engine.data.cursor import END
from trainbus.engine.data.feed import Feed
from trainbus.engine.metrics.values import Reading, joined, read
from trainbus.engine.optim.backprop import STEP_CONTEXT, StepContext
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.run.trail import Trail
from trainbus.engine.state.registry import State
from trainbus.engine.timers import Timers


class Updater:
    """Makes updates. After an error, `undo` says whether the run can still be saved."""

    def __init__(
        self,
        step: Callable[[Any], Any],
        state: State,
        context: StepContext,
        feed: Feed,
        trail: Trail,
        timers: Timers,
        saves: bool,
        ranks: Collectives,
    ) -> None:
        self.step, self._state, self._feed, self._timers = step, state, feed, timers
        self._note_batch = trail.note_batch if trail.is_kept else None
        self._alone, self._is_first_rank = not ranks.is_distributed, not ranks.rank
        self._bookmarks = saves and feed.can_fail
        self.context, self._batches_run = context, 0
        self._stepper = state.steppers[0] if state.steppers else None
        self._accumulate = state.batches_per_update()
        self.on_new_accumulate: Callable[[], None] = lambda: None
        self.output: object = None
        """What the step last returned, while `keeps_output` is set."""
        self.keeps_output = True
        self._cannot_undo: str | None = None
        self.failure: Exception | None = None
        """The loader's error, if it raised when asked for more data after a complete step."""
        self._updates_in_call = bool(state.steppers) and (not self._alone or state.step is None)
        """Whether an epoch's last, short update must be made inside the step's last call."""

    def update(self, epoch: int) -> tuple[list[Reading], bool]:
        """Make one update. Returns each batch's metrics, and whether the epoch's data has ended.

        Data without a length is found to have ended only here, so there may be no batch at all.
        """
        feed, timers, context = self._feed, self._timers, self.context
        readings: list[Reading] = []
        if self._stepper and self._stepper.accumulate != self._accumulate:
            self._accumulate = self._state.batches_per_update()
            self.on_new_accumulate()
        accumulate, ended, mark = self._accumulate, False, timers.mark()
        if self._bookmarks:
            feed.bookmark(accumulate)
        batches = feed.hash = 0
        while batches < accumulate:
            timers.phase, self._batches_run = "loading", batches
            batch = feed.next()
            if batch is END:
                ended = True
                break
            at_length, batches = feed.taken == feed.ends_at, batches + feed.width
            context.width, context.is_padding = feed.width, feed.is_padding
            context.is_last = at_length and self._closes_window(batches)
            timers.phase = "stepping"
            context.batch, context.size = batch, feed.size
            if self._note_batch:
                self._note_batch()
            timers.charge("data", mark)
            outer = STEP_CONTEXT.set(context)
            try:
                output = self.step(batch)
            finally:
                STEP_CONTEXT.reset(outer)
            readings.append(read(output, feed.size, "train", feed.is_padding))
            if self.keeps_output:
                self.output = output
            timers.charge("step", mark)
            if at_length and (ended := self._exhausted(batches)):
                break
            if self.failure:
                break
        timers.phase = "stepping"
        if not feed.taken:
            hint = "A generator can be read only once: pass a DataLoader or a list."
            if epoch == 1:
                hint = "Check the dataset's length and drop_last."
            raise ValueError(f"The training data gave no batch in epoch {epoch}. {hint}")
        if readings and accumulate > 1:
            readings += [read(step.finish_window(), 1, "train") for step in context.steppers]
        if feed.global_turns:
            self._finish_on_any_ranks(readings)
        elif context.reports:
            readings[-1] = joined(readings[-1], self._reported())
        return readings, ended

    def _finish_on_any_ranks(self, readings: list[Reading]) -> None:
        """Add the update's own metrics, on rank 0 only, since all ranks have the same values."""
        report = self._reported()
        if readings and self._is_first_rank:
            for name in report[0].keys() & readings[0][0].keys():  # The step's own metric wins.
                del report[0][name], report[1][name]
            readings.append(report)
        self._feed.seed_alike()

    def steps_per_epoch(self) -> int | None:
        batches = self._feed.ends_at
        return math.ceil(batches / self._state.batches_per_update()) if batches else None

    def skip(self) -> tuple[bool, bool]:
        """Skip one step's batches. Returns whether there were any, and whether the data ended."""
        self._timers.beat()
        feed, batches, ended = self._feed, 0, False
        feed.note_skip()
        while batches < self._state.batches_per_update() and not ended:
            if not (ended := feed.next() is END):
                batches, ended = batches + feed.width, feed.exhausted()
        feed.seed_alike()
        return bool(batches), ended

    def _reported(self) -> Reading:
        """Collect the update's metrics. With several `Backprop`s, names get prefixes like `d_`."""
        reports, prefixes = self.context.reports, self._state.prefixes
        several = len(prefixes) > 1
        metrics = {
            (prefixes.get(stepper, "") if several else "") + name: value
            for stepper, report in reports
            for name, value in report.items()
        }
        reports.clear()
        return read(metrics, 1, "train")

    def _exhausted(self, batches: int) -> bool:
        """Whether the data has ended. An error after the update is kept until `IterEnd` is sent."""
        updated = self.context.is_last
        if updated and self._bookmarks:
            self._feed.bookmark(1)
        self._timers.phase = "stepping" if updated else "loading"
        self._batches_run = 0 if updated else batches
        try:
            return self._feed.exhausted()
        except Exception as error:
            if not (updated and self._alone):
                raise
            self.failure = error
            self._cannot_undo = self._feed.go_back() if self._bookmarks else None
            return False

    def undo(self) -> str | None:
        """Go back to the end of the last whole step. Returns why that cannot be done, or None."""
        if self.failure:
            return self._cannot_undo
        if self._timers.phase != "loading":
            return "the error came in the middle of the next step"
        if self._batches_run and not self._only_gradients_change():
            return "some of the next step's batches had run, and may have changed buffers or state"
        return self._feed.go_back()

    def _only_gradients_change(self) -> bool:
        """Whether a batch that does not end its window leaves all saved state as it was."""
        step = self._state.step
        if step is None or self._state.parts.keys() - step.parts_to_save().keys():
            return False
        parameters = len(list(step.model.named_parameters(remove_duplicate=False)))
        return not list(step.model.buffers()) and len(step.model.state_dict()) == parameters

    def _closes_window(self, batches: int) -> bool:
        """Whether the last batch, by the data's length, must force the update inside the step.

        The length may be wrong, and looking ahead can change the order of random draws. So only a
        custom step and DDP, which need the update inside the call, look ahead.
        """
        if batches == self._accumulate:
            return True
        return self._updates_in_call and not self._feed.has_next()
