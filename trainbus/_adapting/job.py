"""Another engine's training loop, cut into a step and handlers for trainbus's loop."""

import math
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainbus import (
    Checkpoint,
    Engine,
    EpochEnd,
    EpochStart,
    Eval,
    Every,
    Explanation,
    Monitor,
    Result,
    ResumeWarning,
    RunEnd,
    RunStart,
    Save,
    Stop,
    Traits,
    ValBatch,
    ValEnd,
    Validate,
)
from trainbus._adapting.background import AdapterSave, CheckpointFiles, Loggers
from trainbus._adapting.passes import Passes, set_streams, streams_now

STATE = "job"
"""The name of the job's own entry in a checkpoint's `state`."""


@dataclass(frozen=True)
class Question:
    """A call of `explain`, which takes the place of training."""

    step: int
    skipped: int


@dataclass(frozen=True)
class OptionalMonitor(Monitor):
    """The other engine may monitor a value that is no score of a validation."""

    def check(self, event: RunStart) -> None:
        pass

    def read(self, event: ValEnd | EpochEnd) -> float | None:
        return event.metrics.get(self.name) if isinstance(event, ValEnd) else None


def plain_name(name: str, split: str) -> str:
    """`loss` for `val_loss` and `val/loss`, since the engine puts the split before each name."""
    return name[len(split) + 1 :] or name if name.startswith((f"{split}_", f"{split}/")) else name


def save_cadence(has_epochs: bool) -> Every:
    """How often the run folder saves, besides whenever the other engine does."""
    return Every(epochs=1) if has_epochs else Every(seconds=600)


class Job:
    """The engine's step, and a subscriber. A subclass has the other engine's loop.

    That loop validates when it sees fit. So the one split has no cadence, and its one batch stands
    for the whole of such a validation.
    """

    model: nn.Module
    split: str
    resume_call: str
    data: Iterable[object]

    def __init__(self, question: Question | None, resume: Checkpoint | None) -> None:
        self.question, self.resume = question, resume
        self.explanation: Explanation | None = None
        self.start_at = 0, 0
        self.save_is_due = self.is_running = self.was_paused = False
        self.scores: dict[str, Any] = {}
        """Those of the latest validation, until the engine has them."""
        self.loaded: dict[str, Any] | None = None
        """The state that was last loaded, until the job goes on. It holds clocks, such as a
        timer's, so the engine would take a new dump for a state that did not come back."""

    def optimizers(self) -> Sequence[object]:
        raise NotImplementedError

    def dump(self) -> dict[str, Any]:
        """What the other engine keeps, besides the model and the optimizers."""
        raise NotImplementedError

    def load(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def validate(self) -> None:
        """Go on with the other engine's loop through its validation, and leave `scores`."""
        raise NotImplementedError

    def stop_reason(self) -> str | None:
        raise NotImplementedError

    def __call__(self, batch: object) -> Mapping[str, object]:
        raise NotImplementedError

    def parts_to_save(self) -> dict[str, Any]:
        first, *others = self.optimizers()
        parts = {"model": self.model, "optimizer": first, STATE: _JobState(self)}
        return parts | {f"optimizer_{n}": each for n, each in enumerate(others, 2)}

    def finish_window(self) -> dict[str, Any]:
        return {}

    def user_function(self) -> Callable[[object], object]:
        return self

    def run_on_the_engine(
        self,
        subscribers: Iterable[object],
        wrapped: nn.Module,
        explain_call: str,
        epochs: int | None,
        steps: int | None,
        validates: bool,
        prefetch: bool = False,
    ) -> Result | None:
        """`wrapped` is the model as it is called, so perhaps in DDP."""
        self.traits = Traits(explain_call=explain_call)
        self._device = next(self.model.parameters()).device
        self._first_streams = streams_now(self._device)
        self._note_modes()
        self.engine = Engine(self).attach(self, CheckpointFiles(), Loggers(), *subscribers)
        options: dict[str, Any] = {
            "epochs": epochs or (None if steps else math.inf),
            "steps": steps,
            "evals": {self.split: Eval([0], self._score, isolate=False)} if validates else {},
            "eval_every": None,
            "seed_batches": prefetch,
            "start_at": self.start_at,
        }
        if self.question:
            step, skipped = self.question.step, self.question.skipped
            self.explanation = self.engine.explain(step, self.data, skipped=skipped, **options)
            return None
        if self.resume:
            _warn_of_regrouping(wrapped)
        try:
            return self.engine.fit(self.data, resume=self.resume, reopen=True, **options)
        except FileExistsError as error:
            error.add_note(f"Here that is {self.resume_call}.")
            raise
        finally:
            self.is_running = False
            if self.was_paused and not (dist.is_initialized() and dist.get_rank()):
                print(f"To go on from a checkpoint, call {self.resume_call}.", file=sys.stderr)

    def on_run_start(self, event: RunStart) -> None:
        self.is_running = True
        if event.resumed:
            self._note_modes()
        self._put_back_modes()

    def _note_modes(self) -> None:
        """The engine switches modes at the start and around a validation, and so does the job."""
        self._modes = [(each, each.training) for each in self.model.modules()]

    def _put_back_modes(self) -> None:
        for module, training in self._modes:
            vars(module)["training"] = training

    def ask_for_validation(self) -> Validate:
        self._note_modes()
        return Validate()

    def begin_epoch(self, event: EpochStart) -> bool:
        """Returns whether it is the run's first."""
        self.loaded = None
        if is_first := event.epoch == self.start_at[1] + 1:
            set_streams(self._first_streams, self._device)  # The engine has set the ranks apart.
        return is_first

    def _score(self, _: object) -> dict[str, Any]:
        self.loaded = None
        self._put_back_modes()
        self.validate()
        self._note_modes()
        scores, self.scores = self.scores, {}
        return {plain_name(name, self.split): value for name, value in scores.items()}

    def tell_of_val_batch(self, batch: int, batches: int | None) -> None:
        """For the progress display, and so that a long validation is not taken for a stall."""
        if self.is_running:
            engine = self.engine
            engine.emit(ValBatch(engine.step, engine.epoch, self.split, batch, batches))

    def on_val_end(self, event: ValEnd) -> list[Save | Stop]:
        self._put_back_modes()
        return self.commands()

    def on_run_end(self, event: RunEnd) -> None:
        self.is_running, self.was_paused = False, not event.final

    def commands(self) -> list[Save | Stop]:
        found: list[Save | Stop] = [Save()] if self.save_is_due else []
        self.save_is_due = False
        return [*found, Stop(reason)] if (reason := self.stop_reason()) else found

    def later(
        self, kind: type[AdapterSave], function: Callable[..., object], *given: object
    ) -> None:
        """Call a function in the background, or at once if the engine is not running."""
        if self.is_running:
            self.engine.emit(kind(self.engine.step, self.engine.epoch, function, given))
        elif not self.question:
            function(*given)

    def state_dict_of_job(self) -> dict[str, Any]:
        if self.loaded is not None:
            return self.loaded
        state = self.dump() | {"start_at": self.start_at, "first_streams": self._first_streams}
        return state | {"fetches": self.data.streams if isinstance(self.data, Passes) else {}}

    def load_state_of_job(self, state: dict[str, Any]) -> None:
        self.start_at, self._first_streams = state["start_at"], state["first_streams"]
        if isinstance(self.data, Passes):
            self.data.streams = dict(state["fetches"])
        self.load(state)
        self.loaded, self.save_is_due, self.scores = state, False, {}


class _JobState:
    """An entry of `state`, which each rank saves. A subscriber's state is the first rank's."""

    def __init__(self, job: Job) -> None:
        self.state_dict, self.load_state_dict = job.state_dict_of_job, job.load_state_of_job


def _warn_of_regrouping(model: nn.Module) -> None:
    is_ddp = isinstance(model, DistributedDataParallel)
    if is_ddp and not model.find_unused_parameters and dist.get_world_size() > 2:
        warnings.warn(
            "This resume is exact only up to rounding: on more than two ranks, DDP adds the "
            "gradients in another order in its first step. Turn on its find_unused_parameters.",
            ResumeWarning,
            stacklevel=1,
        )
