"""Scores that arrive while training goes on. For the training thread.

`ValEnd` is sent at its usual step, with metrics that are still pending. A `def` handler that reads
them waits, and the writers get the event once it is complete. At most one validation is pending.
"""

import logging
import pickle
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, Future, wait
from dataclasses import dataclass, field
from threading import get_ident
from time import monotonic
from typing import Any

from trainbus._common.trees import ReadOnlyDict
from trainbus.engine.bus import workers
from trainbus.engine.bus.dispatch import Dispatcher
from trainbus.engine.commands import Stop, commands_in
from trainbus.engine.events import EpochEnd, ValEnd
from trainbus.engine.metrics.buffer import PendingMetrics
from trainbus.engine.run.evaluation import Eval, Record, Scores, numbers_in
from trainbus.engine.run.position import Position
from trainbus.engine.run.score_process import ScoreProcess
from trainbus.engine.runtime.device import Device
from trainbus.engine.timers import Timers

TIMES_THE_LONGEST = 3
"""A score is overdue once it has taken this many times as long as the slowest before it."""


@dataclass
class Validation:
    """A validation whose scores are still being computed."""

    step: int
    found: Scores
    events: list[ValEnd | EpochEnd] = field(default_factory=list)
    """The events that were sent without the scores."""
    calls: list[tuple[object, Callable[[], object]]] = field(default_factory=list)
    """The subscribers that wait for the scores, each with the function to call."""
    arrived: Future[dict[str, float]] = field(default_factory=Future)
    """Gets the scores once those functions have been called."""
    failure: Exception | None = None

    def joined(self, known: Mapping[str, float], scores: Mapping[str, float]) -> dict[str, float]:
        """Merge the scores in, grouped by split, in the same order as without `background`."""
        places, pairs = {x: n for n, x in enumerate(self.found.splits)}, {**known, **scores}.items()
        return dict(sorted(pairs, key=lambda pair: places.get(pair[0].partition("/")[0], -1)))


class PendingScores(PendingMetrics):
    """An event's metrics while its validation's scores are still being computed."""

    def __init__(
        self, known: Mapping[str, float], validation: Validation, fetch: Callable[[], None]
    ) -> None:
        super().__init__(fetch)
        self.known, self._validation, self._thread = known, validation, get_ident()

    def when_scored(self, subscriber: object, call: Callable[[], object]) -> None:
        """Make the call when the scores arrive. Of its commands, only a `Stop` is carried out."""
        self._validation.calls.append((subscriber, call))

    def __contains__(self, name: object) -> bool:
        """Wait for the scores. If they failed, raise that error in a `def` handler."""
        numbers, failure = self._get(), self._validation.failure
        if failure and name not in numbers and get_ident() == self._thread:
            raise failure
        return name in numbers

    def __getitem__(self, name: str) -> float:
        if name not in self:
            raise KeyError(name)
        return self._get()[name]


class Scorer:
    def __init__(
        self,
        evals: Mapping[str, Eval],
        position: Position,
        dispatcher: Dispatcher,
        device: Device,
        timers: Timers,
    ) -> None:
        self._scores = {k: v.score for k, v in evals.items() if v.background and v.score}
        self._position, self._dispatcher = position, dispatcher
        self._device, self._timers = device, timers
        self._processes: dict[str, ScoreProcess] = {}
        self._began: dict[str, float] = {}
        self._longest: dict[str, float] = {}
        self.pending: Validation | None = None

    def start(self) -> None:
        """Fork the processes, before the run has threads or signal handlers."""
        self._processes = {name: ScoreProcess(score) for name, score in self._scores.items()}

    def close(self) -> None:
        while self._processes:
            self._processes.popitem()[1].close()

    def score(self, split: str, spec: Eval, records: list[Record], at_once: bool) -> object:
        """Compute the split's scores, or start that in the background and return a future."""
        assert spec.score
        if split not in self._processes:
            mark = self._timers.mark()
            scored = spec.score(records)
            self._timers.charge("score", mark)
            return scored
        try:
            job = self._processes[split].submit(records)
        except Exception as error:
            error.add_note(f"The records of {split!r} could not be sent to its scoring process.")
            raise
        began = self._began[split] = monotonic()

        def note_time(_: object) -> None:
            self._longest[split] = max(self._longest.get(split, 0.0), monotonic() - began)

        job.add_done_callback(note_time)
        return self._result(split, job, self._position.step) if at_once else job

    def expect(self, found: Scores) -> None:
        self.pending = Validation(self._position.step, found) if found.under_way else None

    def send_later(self, event: ValEnd | EpochEnd) -> None:
        """Make the event's metrics wait for the pending scores, if there are any."""
        if validation := self.pending:
            vars(event)["metrics"] = PendingScores(event.metrics, validation, self.wait)
            validation.events.append(event)

    def poll(self) -> None:
        if self.pending and all(job.done() for job in self.pending.found.under_way.values()):
            self.wait()

    def wait(self) -> None:
        """Complete the pending validation. A failed score is left out, and ends the run."""
        if (validation := self.pending) is None:
            return
        found, scores, media = validation.found, dict[str, float](), dict[str, Any]()
        for split, job in found.under_way.items():
            try:
                scored = self._result(split, job, validation.step)
                scores |= numbers_in(scored, split, media, self._device)
            except Exception as error:
                validation.failure = error
                self._dispatcher.failures.add(error)
        self.pending = None
        self._position.complete_validation(validation.joined(self._position.validation, scores))
        for event in validation.events:
            pending: Any = event.metrics
            pending.receive(whole := validation.joined(pending.known, scores))
            if not validation.failure:
                vars(event)["metrics"] = ReadOnlyDict(whole)
        if media:
            self._dispatcher.log_ahead_of(validation.events[0], media)
        try:
            for _, call in () if validation.failure else validation.calls:
                for command in commands_in(call(), ""):
                    self._dispatcher.commands.ask(command if isinstance(command, Stop) else None)
        except Exception as error:  # For example, a monitor's metric is not in the score.
            self._dispatcher.failures.add(error)
        validation.arrived.set_result(scores)
        self._dispatcher.release()

    def _result(self, split: str, job: Future[bytes], step: int) -> object:
        name, timers = f"score of {split!r} at step {step:,}", self._timers
        mark, began, patience = timers.mark(), monotonic(), workers.COMPLAIN_AFTER_SECONDS
        phase, timers.phase = timers.phase, "validating"
        try:
            while not wait([job], workers.POLL_SECONDS).done:
                seconds, taken = monotonic() - began, monotonic() - self._began[split]
                is_overdue = taken > TIMES_THE_LONGEST * self._longest.get(split, 0.0)
                if not is_overdue or seconds < workers.COMPLAIN_AFTER_SECONDS:
                    continue
                if self._dispatcher.is_told_to_give_up((f"the {name}",), seconds):
                    raise TimeoutError(f"The {name} was given up on, after {taken:.0f} s.")
                if seconds >= patience:
                    patience = 4 * seconds
                    logging.getLogger("trainbus").warning(
                        "Still waiting for the %s, after %.0f s.", name, taken
                    )
        finally:
            timers.phase = phase
            timers.charge("score:waiting", mark)
        try:
            return pickle.loads(job.result())
        except BrokenExecutor as error:
            raise RuntimeError(f"The process for the {name} has died.") from error
        except Exception as error:
            error.add_note(f"Raised by the {name}, in its own process.")
            raise
