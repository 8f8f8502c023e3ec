"""Makes a run's steps again up to one of them, and watches that one."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from trainbus.engine.commands import Stop
from trainbus.engine.data.cursor import END
from trainbus.engine.debug.probe import Outcome, Probe, Taken, modules_of
from trainbus.engine.debug.tracing import Trace
from trainbus.engine.events import Changed, IterEnd
from trainbus.engine.run.build import build_attempt
from trainbus.engine.run.config import EngineConfig, FitConfig
from trainbus.engine.run.diagnostics import first_nan
from trainbus.engine.run.journal import passes_over
from trainbus.engine.run.run_state import contents_of
from trainbus.engine.run.trail import as_indices
from trainbus.engine.run.trial import Trial

FURTHEST_ROW = 100
"""The replay goes on to the log's next row if that is at most so many steps later."""


@dataclass
class History:
    """The run as it stands, or as it was before one of its roll-backs."""

    journal: list[Changed]
    holds_until: float = math.inf
    """The last step for which the checkpoints and the log are this history's."""

    def before_skipping(self, step: int, turn: int) -> "History":
        over = [entry for entry in self.journal if passes_over(entry, step)]
        if len(over) < turn:
            spans = [x.details["last"] for x in self.journal if x.kind == "rollback"]
            raise ValueError(
                f"The journal has {len(over)} roll-backs over step {step}, so skipped={turn} names "
                f"none. The run's roll-backs end at these steps: {spans}."
            )
        place = self.journal.index(over[turn - 1])
        later = self.journal[place:]
        ends = [x.details["first"] - 1 if x.kind == "rollback" else x.step for x in later]
        return History(self.journal[:place], min(ends))


@dataclass
class Replay:
    """All ranks must make the same calls."""

    config: EngineConfig
    fit: FitConfig
    step: int
    events: list[IterEnd] = field(default_factory=list)
    """Those of all steps that were made again."""
    taken: list[Taken | None] = field(default_factory=list)
    """This rank's batches of the step."""
    unloaded: list[int] | None = None
    """If this rank's loader raised in the step, the indices of that batch."""
    ruined: tuple[str, int] | None = None
    """A weight that was NaN before the step, and the first step after which it was seen so."""
    verified_until: int = 0
    difference: str | None = None

    def __post_init__(self) -> None:
        self.attempt = build_attempt(self.config, self.fit, trial=True)
        self.outcome, self.trace = Outcome(), Trace(modules_of(self.config.state))
        self.probe: Probe | None = None
        self.began_at = self.epoch = 0
        self.earlier_means: dict[str, float] = {}
        """The training means that the checkpoint holds."""
        self._in_step = contextlib.ExitStack()

    def run(self, history: History, afterwards: Callable[[], None]) -> None:
        """`afterwards` is called while the data is still open, unless the step is never reached."""
        attempt, config = self.attempt, self.config
        checkpoint = attempt.journal.checkpoint_before(int(min(self.step, history.holds_until + 1)))
        saved = contents_of(checkpoint) if checkpoint else None
        if not config.position.epoch and config.as_built is None:
            config.as_built = attempt.run_state.capture()
        elif saved is None and config.as_built is not None:
            Trial(config, self.fit).put_back(config.as_built)
        elif saved is None:
            raise ValueError(
                f"No attached checkpoint is from before step {self.step}, and this engine's model "
                "has trained since it was built. Build the job again, and call explain in place of "
                "fit. Or keep more checkpoints, with RunFolder(..., keep=None)."
            )
        self.began_at = saved["step"] if saved else self.fit.start_at[0]
        attempt.journal.take_up(history.journal, saved)
        attempt.commands.is_deaf, attempt.loop.checks.speaks = True, False
        attempt.loop.updater.step = self._call_step

        def train() -> Stop:
            self._make_steps(history.holds_until)
            afterwards()
            return Stop("explained", final=False)

        try:
            attempt.execute(saved, getattr(checkpoint, "path", None), train)
        finally:
            if self.probe:
                self.probe.put_back()

    def _make_steps(self, log_holds_until: float) -> None:
        attempt, loop, ranks = self.attempt, self.attempt.loop, self.attempt.ranks
        logs = [log for each in attempt.bus.subscribers if (log := each.offers.traits.log)]
        rows = [log.next_row(self.step) or math.inf for log in logs]
        row = ranks.gather(min(rows, default=math.inf))[0]
        reaches = row <= min(self.step + FURTHEST_ROW, log_holds_until)
        loop.last_step = min(loop.last_step, row if reaches else self.step)
        self.earlier_means = attempt.position.epoch_means or attempt.metrics.epoch.means()
        attempt.position.reopen()
        loop.plan.scores_the_last_step = False
        loop.rates.steer(attempt.journal.factor)
        try:
            with self._in_step, attempt.bus.iter_end.connected_to(self._after_step):
                loop.run()
        except Exception as error:
            self._note_error(error)
        attempt.metrics.flush()
        if self.probe is None:
            raise ValueError(
                f"The run ends at step {attempt.position.step}, before step {self.step}. Give "
                "explain the data and the limits that fit had."
            )
        if self.outcome.error is None:
            self.outcome.metrics = dict(self.events[self.step - self.began_at - 1].metrics)
        steps = [each for each in self.events if each.step <= log_holds_until]
        verdicts = [log.compare(steps) for log in logs if steps and not ranks.rank]
        verdicts.append((self.verified_until, self.difference))
        verdict = max(verdicts, key=lambda each: (bool(each[1]), each[0]))
        self.verified_until, self.difference = ranks.gather(verdict)[0]

    def _is_due(self) -> bool:
        return self.attempt.position.step + 1 == self.step

    def _begin_step(self) -> Probe:
        if self.probe is None:
            self.probe, self.epoch = Probe(self.attempt), self.attempt.position.epoch
            self._in_step.enter_context(self.probe.measuring())
            self._look_at_weights(self.step - 1)
        return self.probe

    def _call_step(self, batch: Any) -> Any:
        if not self._is_due():
            return self.config.step(batch)
        probe = self._begin_step()
        probe.agree(None)
        self.taken.append(None if self.attempt.loop.feed.is_padding else probe.take(batch))
        with self.trace.watching():
            return self.config.step(batch)

    def _look_at_weights(self, step: int) -> None:
        if not self.ruined and (name := first_nan(self.config.state, self.attempt.ranks)):
            self.ruined = name, step

    def _after_step(self, event: IterEnd) -> None:
        self.events.append(event)
        if event.step < self.step:
            self._look_at_weights(event.step)
        elif event.step == self.step and self.probe:
            self._in_step.close()
            ruined = first_nan(self.config.state, self.attempt.ranks)
            self.outcome = replace(self.outcome, grad_norms=self.probe.grad_norms, ruined=ruined)

    def _note_error(self, error: Exception) -> None:
        attempt = self.attempt
        if len(self.events) >= self.step - self.began_at and not attempt.ranks.is_distributed:
            return  # It came after the step, on the way to the log's row.
        if not (self._is_due() and attempt.loop.is_in_a_step()):
            raise error
        if attempt.timers.phase == "loading":
            probe, is_kept = self._begin_step(), attempt.loop.trail.is_kept
            self._in_step.close()
            self.unloaded = (as_indices(attempt.loop.feed.indices_due()) if is_kept else []) or []
            with contextlib.suppress(type(error)):
                probe.agree(error)
        assert self.probe
        self.probe.require_agreement(error)
        self.outcome.error = error

    def later_batches(self, count: int) -> Iterator[Taken]:
        """Some of those that follow, for comparison. Every rank gets the first one's."""
        assert self.probe
        feed, ranks, epoch = self.attempt.loop.feed, self.attempt.ranks, self.attempt.position.epoch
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
