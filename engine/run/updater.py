"""One update: fetching its batches, and calling the user's step on each."""

from collections.abc import Callable
from typing import Any

from engine.data.feed import END, Feed
from engine.metrics.values import Reading, read
from engine.optim.backprop import STEP_CONTEXT, StepContext
from engine.run.diagnostics import warn_of_first_output
from engine.runtime.batches import size_of
from engine.runtime.timers import Timers
from engine.state.registry import State


class Updater:
    def __init__(
        self, step: Callable[[Any], Any], state: State, feed: Feed, timers: Timers, saves: bool
    ) -> None:
        self._step, self._state, self._feed, self._timers = step, state, feed, timers
        self._saves = saves
        self._context = StepContext(state.backprops, state.optimizers.values() if saves else None)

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
            context.is_last, context.is_padding = feed.taken == feed.length, feed.is_padding
            size = size_of(batch)
            context.batch, context.size = batch, size
            timers.charge("data", mark)
            outer = STEP_CONTEXT.set(context)
            try:
                output = self._step(batch)
            finally:
                STEP_CONTEXT.reset(outer)
            readings.append(read(None if feed.is_padding else output, size, "train"))
            if not steps_done and feed.taken == 1:
                warn_of_first_output(self._state, self._saves, output)
            timers.charge("step", mark)
            if context.is_last:
                ended = feed.exhausted()
                break
        if not feed.taken:
            hint = "A generator can be read only once: pass a DataLoader or a list."
            if epoch == 1:
                hint = "Check the dataset's length and drop_last."
            raise ValueError(f"The training data gave no batch in epoch {epoch}. {hint}")
        if readings and accumulate > 1:
            readings += [read(step.finish_window(), 1, "train") for step in context.backprops]
        return readings, ended
