"""Makes a run's steps again, and checks them against its record. `revisit` and `explain` use it."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trainbus._checkpoint.checkpoint import DamagedCheckpoint
from trainbus._checkpoint.schema import Contents
from trainbus._common import steps
from trainbus._common.trees import map_tensors
from trainbus.engine.errors import ResumeWarning
from trainbus.engine.events import Changed, IterEnd
from trainbus.engine.ranks import parallel
from trainbus.engine.run.attempt import Attempt
from trainbus.engine.run.build import build_attempt
from trainbus.engine.run.config import EngineConfig, FitConfig
from trainbus.engine.run.journal import passes_over
from trainbus.engine.run.run_state import contents_of
from trainbus.engine.run.trial import Trial

T = TypeVar("T")
REMEDY = "Build and seed the job as it was, and pass the arguments that fit had."
TRIES = 10


class ReplayFailed(ValueError):
    """A step raised before the replay had reached the step that was asked for."""


@dataclass
class History:
    """The run as it stands, or as it was before one of its roll-backs."""

    journal: list[Changed]
    holds_until: float = math.inf
    """The last step for which the checkpoints and the record are this history's."""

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


class Bookmark:
    """The job's state at one moment of a replay. It can be put back any number of times."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._state = attempt, attempt.config.state
        self._contents, self._position = attempt.run_state.capture(), copy.copy(attempt.position)
        # A custom step may accumulate gradients over several calls.
        held = () if self._state.step else self._state.named_tensors().values()
        self._gradients = {each: each.grad.clone() for each in held if each.grad is not None}

    def put_back(self) -> None:
        for module in self._state.modules.values():
            parallel.reshard(parallel.parallel_modules(module))
        self._attempt.run_state.undo_update(self._contents)
        for each in self._state.named_tensors().values():
            if each.is_leaf:
                each.grad = self._gradients[each].clone() if each in self._gradients else None

    def stay(self) -> None:
        """Once the replay is over, leave the engine at this moment."""
        self.put_back()
        self._attempt.config.position = self._position


class Replay:
    """Makes a run's steps again, from a checkpoint. All ranks must make the same calls."""

    def __init__(
        self, config: EngineConfig, fit: FitConfig, history: History | None = None
    ) -> None:
        self.attempt = attempt = build_attempt(config, fit, trial=True)
        self.history = history or History(attempt.journal.stored())
        self.events: dict[int, IterEnd] = {}
        """The events of the steps that were made again, by step."""
        self.began_at, self.tolerance = 0, steps.tolerance_on(attempt.device.where.type)
        self._limit = attempt.loop.last_step

    @contextlib.contextmanager
    def running(self, step: int) -> Iterator[None]:
        """Start from the newest checkpoint up to that step, or else from the model as built."""
        attempt, config, loop = self.attempt, self.attempt.config, self.attempt.loop
        saved, source = self._load(int(min(step, self.history.holds_until)))
        if not config.position.epoch and config.as_built is None:
            config.as_built = attempt.run_state.capture()
        elif saved is None and config.as_built is not None:
            Trial(config, attempt.fit).put_back(config.as_built)
        elif saved is None:
            raise ValueError(
                f"No attached checkpoint is from step {step} or before, and this engine's model "
                "has trained since it was built. Build the job again, and make this call in place "
                "of fit. Or keep more checkpoints, with RunFolder(..., keep_every=...)."
            )
        self.began_at = saved["step"] if saved else attempt.fit.start_at[0]
        attempt.journal.take_up(self.history.journal, saved)
        attempt.commands.is_deaf, loop.checks.speaks = True, False
        loop.plan.scores_the_last_step = False
        with attempt.running(saved, source), attempt.bus.iter_end.connected_to(self._note):
            del saved  # It is as large as the state.
            attempt.position.reopen()
            loop.rates.steer(attempt.journal.factor)
            loop.begin()
            yield

    def _load(self, step: int) -> tuple[Contents | None, Path | None]:
        """Load the newest checkpoint up to a step. Try again if a live run deletes it meanwhile."""
        for tries in reversed(range(TRIES)):
            if (checkpoint := self.attempt.journal.checkpoint_before(step + 1)) is None:
                break
            path = getattr(checkpoint, "path", None)
            try:
                return contents_of(checkpoint), path
            except (FileNotFoundError, DamagedCheckpoint):
                if not tries or path is None or path.exists():
                    raise
        return None, None

    def _note(self, event: IterEnd) -> None:
        self.events[event.step] = event

    def has_nearer_checkpoint(self, step: int) -> bool:
        nearest = getattr(self.attempt.journal.checkpoint_before(step + 1), "step", 0)
        return self.attempt.ranks.gather(nearest > self.attempt.position.step)[0]

    def make_steps(self, last: int) -> None:
        """Make steps up to the end of step `last`. A step's error is raised as it is."""
        attempt, loop = self.attempt, self.attempt.loop
        loop.last_step = min(last, self._limit)
        loop.go_on()
        attempt.metrics.flush()
        if attempt.position.step != last:
            raise ValueError(
                f"The run ends at step {attempt.position.step}, before step {last}. Pass the data "
                "and the limits that fit had."
            )

    def go_to(self, step: int) -> None:
        """As `make_steps`, but a step's error becomes `ReplayFailed`, since the run had none."""
        try:
            self.make_steps(step)
        except Exception as error:
            if not self.attempt.loop.is_in_a_step() or self.attempt.ranks.is_distributed:
                raise
            failed, self.attempt.timers.phase = self.attempt.position.step + 1, "handling"
            raise ReplayFailed(
                f"The replay cannot reach the end of step {step:,}, since step {failed:,} raises "
                f"{type(error).__name__}: {str(error).strip()[-200:]}\n"
                f"If the run came through that step, this is not the same job. {REMEDY}"
            ) from error

    def recorded(self, after: int, last: int) -> dict[int, steps.Row]:
        """The record's rows of those steps, without a witness step."""
        attempt, rows = self.attempt, dict[int, steps.Row]()
        for each in () if attempt.ranks.rank else attempt.bus.subscribers:
            if path := each.offers.traits.steps:
                rows |= steps.read_rows(path, after, int(min(last, self.history.holds_until)))
        return attempt.ranks.gather({k: v for k, v in rows.items() if v.samples != steps.WITNESS})[
            0
        ]

    def compare(self) -> tuple[int, str | None]:
        """The last step that matches the record, or 0, and the first difference in words."""
        matches, rows = 0, self.recorded(self.began_at, max(self.events, default=0))
        for step, before in rows.items():
            event = self.events[step]
            now = steps.row_of(event.metrics, event.samples, {})
            if before.has_other_loss(now, self.tolerance):
                name = " + ".join(steps.loss_names(event.metrics))
                words = f"{name} at step {step:,} is {now.loss!r}, and was {before.loss!r}"
                words += ", with other samples" * bool(before.has_other_samples(now))
                if self.tolerance:
                    words += f" (a difference of {self.tolerance:.1%} was allowed for the kernels)"
                return matches, words
            matches = step if steps.NO_LOSS not in (before.loss, now.loss) else matches
        return matches, None


def revisit(
    config: EngineConfig, fit: FitConfig, wanted: Iterable[int], probe: Callable[[], T] | None
) -> dict[int, T | None]:
    found: dict[int, T | None] = {}
    left, difference = sorted(set(wanted), reverse=True), None
    while left:
        replay = Replay(config, fit)
        with replay.running(left[-1]):
            while True:
                replay.go_to(step := left.pop())
                found[step] = probe and _without_a_trace(probe, replay.attempt)
                if not left or replay.has_nearer_checkpoint(left[-1]):
                    break
            difference = difference or replay.compare()[1]
    if difference:
        words = f"The replay differs from the run's record: {difference}. {REMEDY}"
        warnings.warn(words, ResumeWarning, stacklevel=3)
    return found


def _without_a_trace(probe: Callable[[], T], attempt: Attempt) -> T:
    bookmark, in_loader = Bookmark(attempt), attempt.loop.feed.loader_state
    before = in_loader.capture()
    with attempt.bus.unheard():
        answer = probe()
    # The answer may be a view of the weights, such as a state dict, and those are about to change.
    found: T = map_tensors(answer, lambda each: each.detach().clone())
    bookmark.put_back()
    in_loader.mend(before)
    return found
