"""One update: fetching its batches, and calling the user's step on each."""

from collections.abc import Callable
from typing import Any

from engine.data.feed import Feed
from engine.data.passes import END
from engine.metrics.values import Reading, read
from engine.optim.backprop import STEP_CONTEXT, Backprop, StepContext
from engine.run.diagnostics import warn_of_first_output
from engine.runtime.timers import Timers
from engine.state.registry import State


class Updater:
    def __init__(
        self,
        step: Callable[[Any], Any],
        state: State,
        feed: Feed,
        timers: Timers,
        saves: bool,
        ranks: int,
    ) -> None:
        self._step, self._state, self._feed, self._timers = step, state, feed, timers
        self._saves = saves
        self._context = StepContext(state.backprops, state.optimizers.values() if saves else None)
        self._updates_in_call = bool(state.backprops) and (
            ranks > 1 or not isinstance(step, Backprop)
        )
        """Whether a short window's update must come inside its last call: a custom step goes on
        with the new weights, and DDP reduces during the backward pass."""

    def update(self, steps_done: int, epoch: int) -> tuple[list[Reading], bool]:
        """Each batch's metrics, and whether the epoch's data has ended.

        Data without a length is found to have ended only here, so there may be no batch at all.
        """
        feed, timers, context = self._feed, self._timers, self._context
        readings: list[Reading] = []
        accumulate, ended, mark = self._state.accumulate, False, timers.mark()
        while len(readings) < accumulate:
            batch = feed.next()
            if batch is END:
                ended = True
                break
            at_length, size = feed.taken == feed.length, feed.size
            context.is_last = at_length and self._closes_window(len(readings) + 1)
            context.batch, context.size, context.is_padding = batch, size, feed.is_padding
            timers.charge("data", mark)
            outer = STEP_CONTEXT.set(context)
            try:
                output = self._step(batch)
            finally:
                STEP_CONTEXT.reset(outer)
            readings.append(read(output, size, "train", feed.is_padding))
            if not steps_done and feed.taken == 1:
                warn_of_first_output(self._state, self._saves, output)
            timers.charge("step", mark)
            if at_length and (ended := feed.exhausted()):
                break
        if not feed.taken:
            hint = "A generator can be read only once: pass a DataLoader or a list."
            if epoch == 1:
                hint = "Check the dataset's length and drop_last."
            raise ValueError(f"The training data gave no batch in epoch {epoch}. {hint}")
        if readings and accumulate > 1:
            readings += [read(step.finish_window(), 1, "train") for step in context.backprops]
        return readings, ended

    def _closes_window(self, batches: int) -> bool:
        """Whether the batch at which the data claims to end is to force the update.

        The claim may be wrong. To test it before the step can change the order of random draws, so
        where it makes no difference, the window is closed after the step instead.
        """
        if batches == self._state.accumulate:
            return True
        return self._updates_in_call and not self._feed.has_next()
