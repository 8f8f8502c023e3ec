"""Sends the events of another engine's loop to subscribers, and takes their commands.

The other engine's checkpoints hold the job. A snapshot here has only the subscribers' state.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from trainbus._checkpoint.schema import Contents
from trainbus.engine.commands import Save, Stop, commands_in
from trainbus.engine.events import EpochEnd, ValEnd
from trainbus.engine.metrics.values import read
from trainbus.engine.rates.learning_rates import LearningRates
from trainbus.engine.run.attempt import Attempt
from trainbus.engine.run.build import build_attempt
from trainbus.engine.run.config import EngineConfig, FitConfig
from trainbus.engine.runtime import rng


class Host:
    """Stands in for the loop. All ranks make the same calls, which draw no random numbers."""

    def __init__(self, config: EngineConfig, fit: FitConfig, save: Callable[[], None]) -> None:
        """`save` makes the other engine write a checkpoint, which must call `note_save`."""
        self._attempt: Attempt = build_attempt(config, fit)
        self._loop = loop = self._attempt.loop
        self.position, self.beat, self._save = loop.position, loop.timers.beat, save
        self._snapshot, self._optimizers = loop.run_state.save, list[Any]()
        self._mark, self._is_resumed_here = 0.0, False
        loop.on_save, loop.checks.nan_remedies = self._on_save, ""

    @contextlib.contextmanager
    def running(self, earlier: Mapping[str, Any] | None, source: Path | None) -> Iterator[None]:
        """Send `RunStart` on entry and `Closed` on exit. `earlier` is a snapshot to resume from."""
        attempt, loop = self._attempt, self._loop
        with contextlib.ExitStack() as stack:
            with rng.forked(attempt.device.where):
                saved = self._as_ours(earlier) if earlier else None
                stack.enter_context(attempt.running(saved, source))
                loop.journal.write_and_announce()
                loop.run_state.finish_restore()
            loop.position.reopen()
            self._is_resumed_here, self._mark = earlier is not None, loop.timers.mark()
            loop.timers.phase = "handling"
            yield
            loop.metrics.flush()

    def _as_ours(self, earlier: Mapping[str, Any]) -> Contents:
        """Build a checkpoint with only the snapshot's progress, journal and subscribers' states."""
        now = cast(dict[str, Any], self._loop.run_state.capture())
        now["loop"] |= {key: earlier["loop"][key] for key in ("sums", "journal")}
        known = {k: v for k, v in earlier["loop"]["position"].items() if v is not None}
        now["loop"]["position"] |= known | {"validation_due": False, "final_reason": None}
        subscribers = {k: earlier["subscribers"].get(k, v) for k, v in now["subscribers"].items()}
        where = {"step": earlier["step"], "epoch": earlier["epoch"], "subscribers": subscribers}
        return cast(Contents, now | where)

    def use(self, optimizers: list[Any]) -> None:
        """Report and steer the rates of these optimizers. A job may replace them as it goes."""
        loop = self._loop
        if list(map(id, optimizers)) != list(map(id, self._optimizers)):
            loop.rates.steer(1.0)
            names = ["optimizer", *(f"optimizer_{n + 1}" for n in range(1, len(optimizers)))]
            loop.rates = LearningRates(dict(zip(names, optimizers, strict=False)))
            loop.rates.steer(loop.journal.factor)
            self._optimizers = optimizers

    def start_epoch(self) -> None:
        if not self.position.in_epoch:
            self._loop.announce_epoch()

    def start_batch(self) -> None:
        """Call this when a batch has been loaded, just before its step."""
        timers = self._loop.timers
        timers.charge("data", self._mark)
        timers.phase, self._rates = "stepping", self._loop.rates.current()

    def end_batch(self) -> None:
        self._loop.timers.charge("step", self._mark)

    def end_step(self, step: int, batches: Sequence[Mapping[str, Any]]) -> None:
        """Send `IterEnd`. `batches` has the metrics of each batch of the update."""
        loop, position = self._loop, self.position
        loop.timers.phase, position.step, self._is_resumed_here = "handling", step, False
        readings = [read(each, 1, "train") for each in batches]
        event = loop.metrics.record(step, position.epoch, readings, self._rates, samples=0)
        loop.announce_step(event, self._rates)

    def goes_on_validating(self, split: str, batch: int, batches: int | None) -> bool:
        """False if a signal or a command wants the run saved and stopped at once."""
        self._loop.timers.phase = "validating"
        return self._loop.before_batch(split, batch, batches)

    def end_validation(self, split: str, scores: Mapping[str, float]) -> None:
        loop, position = self._loop, self.position
        loop.timers.charge("evaluation", self._mark)
        loop.timers.phase = "handling"
        if self._is_resumed_here and position.validated_step == position.step:
            return  # The snapshot already has this validation, which the job is repeating.
        loop.metrics.flush()
        named = {f"{split}/{name}": value for name, value in scores.items()}
        loop.plan.note_done(position, (split,), named)
        event = ValEnd(position.step, position.epoch, named, splits=(split,))
        self._send(event)

    def end_epoch(self) -> None:
        if self.position.in_epoch:
            self._send(self._loop.close_epoch())

    def _send(self, event: ValEnd | EpochEnd) -> None:
        """Send the event. If only a run folder asks for a save, take a snapshot and no more."""
        commands = self._loop.commands
        was_wanted, answers = commands.wants_a_save, self._loop.bus.signal(type(event)).send(event)
        askers = [by for by, given in answers if Save in map(type, commands_in(given, ""))]
        owners = [self._loop.bus.find(getattr(by, "__self__", None)) for by in askers]
        savers = {x for store in self._loop.journal.stores for x in (store, store.parent) if x}
        are_stores = [owner in savers for owner in owners]
        if any(self._loop.ranks.gather(any(are_stores))):
            self._snapshot()
        if all(are_stores) and not was_wanted:
            commands.note_saved()

    def ask_for_a_save(self) -> None:
        self._loop.commands.ask(Save())

    def note_save(self) -> None:
        """Take a snapshot. Call this while the other engine saves the job."""
        self._snapshot()

    def _on_save(self, stop: Stop | None) -> None:
        if stop is None or not stop.final:
            self._save()

    def boundary(self, all_meet: bool = False) -> Stop | None:
        """Carry out the commands given so far, at a point where the job can be saved."""
        loop = self._loop
        if loop.commands.rollbacks:
            loop.commands.drop_rollbacks()
            raise ValueError(
                "A handler has returned a Rollback, which cannot be done in another engine's loop. "
                "Stop the run, and resume it from an earlier checkpoint."
            )
        stop = loop.finish_boundary(all_meet)
        loop.timers.phase, self._mark = "loading", loop.timers.mark()
        self._attempt.stop = stop or self._attempt.stop
        return stop

    def end(self, stop: Stop) -> None:
        """Say why the loop has ended, unless a subscriber has stopped it."""
        if self._attempt.stop.reason == "finished":
            self._attempt.stop = stop
