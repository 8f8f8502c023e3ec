"""Makes one step of a replay with tracing on, and keeps the step's batches."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainbus.engine.data.cursor import END
from trainbus.engine.data.indices import as_indices
from trainbus.engine.debug.probe import Outcome, Probe, Taken, modules_of
from trainbus.engine.debug.replay import Replay
from trainbus.engine.debug.tracing import Trace
from trainbus.engine.events import IterEnd


class WatchedStep:
    """Makes the step in `__init__`, inside a running replay. All ranks make the same calls."""

    def __init__(self, replay: Replay, step: int) -> None:
        self.replay, self.step, self._attempt = replay, step, replay.attempt
        self.outcome, self.trace = Outcome(), Trace(modules_of(replay.attempt.config.state))
        self.taken: list[Taken | None] = []
        """This rank's batches of the step."""
        self.unloaded: list[int] | None = None
        """If this rank's loader raised in the step, the indices of that batch."""
        self.ruined: tuple[str, int] | None = None
        """A weight that was not finite before the step, and the step that made it so."""
        self._ruined_weight = self._attempt.loop.divergence.ruined_weight
        self._probe: Probe | None = None
        self._in_step = contextlib.ExitStack()
        with self._in_step, self._attempt.bus.iter_end.connected_to(self._after_step):
            replay.go_to(step - 1)
            self._attempt.loop.updater.step = self._call_step
            try:
                replay.make_steps(step)
                self.outcome.metrics = dict(replay.events[step].metrics)
            except Exception as error:
                self._note_error(error)

    @property
    def probe(self) -> Probe:
        """The step's `Probe`, which is built just before the step's first batch."""
        if self._probe is None:
            self._probe, self.epoch = Probe(self._attempt), self._attempt.position.epoch
            self._in_step.enter_context(self._probe.measuring())
            self._look_at_weights(self.step - 1)
        return self._probe

    def _call_step(self, batch: Any) -> Any:
        self.probe.agree(None)
        self.taken.append(None if self._attempt.loop.feed.is_padding else self.probe.take(batch))
        with self.trace.watching():
            return self._attempt.config.step(batch)

    def _look_at_weights(self, step: int) -> None:
        if not self.ruined and (name := self._ruined_weight()):
            self.ruined = name, step

    def _after_step(self, event: IterEnd) -> None:
        if event.step < self.step:
            return self._look_at_weights(event.step)
        norms = self.probe.grad_norms
        self._in_step.close()
        self.outcome = replace(self.outcome, grad_norms=norms, ruined=self._ruined_weight())

    def _note_error(self, error: Exception) -> None:
        attempt = self._attempt
        if self.step in self.replay.events and not attempt.ranks.is_distributed:
            attempt.metrics.flush()  # The error came after the step, as in a validation.
            self.outcome.metrics = dict(self.replay.events[self.step].metrics)
            return
        if not attempt.loop.is_in_a_step():
            raise error
        probe = self.probe
        if attempt.timers.phase == "loading":
            self._in_step.close()
            due = attempt.loop.feed.indices_due() if attempt.loop.trail.is_kept else []
            self.unloaded = as_indices(due) or []
            with contextlib.suppress(type(error)):
                probe.agree(error)
        probe.require_agreement(error)
        self.outcome.error = error

    def later_batches(self, count: int) -> Iterator[Taken]:
        """Yield up to `count` of the next batches, for comparison. All ranks get rank 0's."""
        attempt = self._attempt
        feed, ranks, epoch = attempt.loop.feed, attempt.ranks, attempt.position.epoch
        for _ in range(2 * count):
            taken, batch = None, None
            with contextlib.suppress(Exception):  # These may hold a bad sample too.
                if (batch := feed.next()) is not END:
                    taken = self.probe.take(batch)
                elif feed.can_go_back:
                    feed.open(epoch := epoch + 1)
            everyone = ranks.gather((taken, batch is None))
            if any(raised for _, raised in everyone):
                return
            if first := everyone[0][0]:
                yield first
                if not (count := count - 1):
                    return
