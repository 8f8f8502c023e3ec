"""Calls the step on any batch, always from the same state, and reports the outcome."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from trainbus._common import torch_private
from trainbus._common.modules import parameters_of, submodules
from trainbus.engine.data.indices import as_indices
from trainbus.engine.debug.replay import Bookmark
from trainbus.engine.metrics.values import bring_to_host, merge, read
from trainbus.engine.optim import update
from trainbus.engine.optim.backprop import STEP_CONTEXT, Backprop, StepContext, tapped
from trainbus.engine.ranks.collectives import RankError
from trainbus.engine.ranks.replicas import WRAPPERS
from trainbus.engine.run.attempt import Attempt
from trainbus.engine.runtime import rng
from trainbus.engine.state.registry import State

T = TypeVar("T")
GRAD_NORM = "the gradient's norm"


@dataclass(frozen=True)
class Taken:
    """A batch as the step got it, copied to the host."""

    batch: Any
    size: int
    indices: list[int] | None
    streams: dict[str, Any]
    """The random streams just before the step was called with it."""
    rank: int


@dataclass
class Outcome:
    metrics: dict[str, float] = field(default_factory=dict)
    grad_norms: dict[str, float] = field(default_factory=dict)
    error: Exception | None = None
    ruined: str | None = None
    """The name of a weight that is not finite afterwards."""

    @property
    def losses(self) -> dict[str, float]:
        return {name: value for name, value in self.metrics.items() if "loss" in name}

    @property
    def sizes(self) -> dict[str, float]:
        """The losses and the gradient's norm, which are the numbers that show a spike."""
        norm = {GRAD_NORM: math.hypot(*self.grad_norms.values())} if self.grad_norms else {}
        return self.losses | norm

    @property
    def fails(self) -> bool:
        return bool(self.error or self.ruined) or not all(map(math.isfinite, self.sizes.values()))


def _prefix(state: State, name: str) -> str:
    return "" if name == "model" or len(state.modules) == 1 else f"{name}."


def modules_of(state: State) -> dict[str, nn.Module]:
    """All submodules, by their names in their model. A model itself has its name in `state`."""
    found: dict[nn.Module, str] = {}
    for name, model in state.modules.items():
        for path, module in submodules(model).items():
            found.setdefault(module, _prefix(state, name) + path if path else name)
    return {name: module for module, name in found.items()}


def _named_parameters(state: State) -> dict[str, Tensor]:
    found = {}
    for key, tensor in state.named_tensors().items():
        name, _, path = key.partition(".")
        found[_prefix(state, name) + path if name in state.modules else key] = tensor
    return found


class Probe:
    """Tries batches at one state. Build it just before a step. All ranks make the same calls."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._state, self._ranks = attempt, attempt.config.state, attempt.ranks
        self.bookmark = Bookmark(attempt)
        self._context: StepContext | None = None
        self.grad_norms: dict[str, float] = {}
        self.agreed_on: Exception | None = None
        """The latest error that all ranks have raised together."""

    def on_host(self, batch: T) -> T:
        found, arrived = self._attempt.device.copy_to_host(batch)
        if arrived:
            arrived()
        return found

    def take(self, batch: object) -> Taken:
        """Keep the batch that the feed has just given."""
        attempt, feed = self._attempt, self._attempt.loop.feed
        indices = as_indices(feed.indices()) if attempt.loop.trail.is_kept else None
        streams = rng.capture(attempt.device.where)
        return Taken(self.on_host(batch), feed.size, indices, streams, self._ranks.rank)

    def agree(self, error: Exception | None) -> None:
        """Raise on every rank if any has an error, so that none waits for the others' gradients."""
        own = error and f"rank {self._ranks.rank} raised {type(error).__name__}: {error}"
        if first := next(filter(None, self._ranks.gather(own)), None):
            for wrapper in WRAPPERS:  # Only the ranks that finished the forward pass have set it.
                wrapper.require_forward_param_sync = True
            self.agreed_on = error or RankError(first)
            raise self.agreed_on

    def _call_loss(self, loss: Callable[[Any], T], batch: object) -> T:
        try:
            output = loss(batch)
        except Exception as error:
            self.agree(error)
        self.agree(None)
        return output

    def _around_step(
        self,
        is_over: bool,
        optimizer: Optimizer,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> None:
        """Note the norms before the optimizer's step, or after it if the step has a closure."""
        if is_over == any(map(callable, (*args, *kwargs.values()))):
            self._note_norms([optimizer])

    def _note_norms(self, held: Sequence[Optimizer]) -> None:
        ours = set(map(id, parameters_of(held)))
        for name, parameter in _named_parameters(self._state).items():
            if id(parameter) in ours and parameter.grad is not None:
                self.grad_norms[name] = float(update.total_norm([parameter], True) or 0)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Inside, each update sets `grad_norms`. A `Backprop` does so before it clips."""
        steps = [each for each in self._state.steppers if isinstance(each, Backprop)]
        covered = {id(each) for step in steps for each in step.optimizers}
        with contextlib.ExitStack() as stack:
            for step in steps:
                note = functools.partial(self._note_norms, step.optimizers)
                stack.enter_context(tapped(step, self._call_loss, note))
            for each in self._state.optimizers.values():
                if id(each) not in covered and torch_private.runs_hooks(each):
                    before, after = (functools.partial(self._around_step, x) for x in (False, True))
                    stack.enter_context(each.register_step_pre_hook(before))
                    stack.enter_context(each.register_step_post_hook(after))
            for wrapper in WRAPPERS:
                wrapper.may_fail_alone = True
                stack.callback(setattr, wrapper, "may_fail_alone", False)
            yield

    def require_agreement(self, error: Exception) -> None:
        """Raise an error that only this rank has had. It ends `explain`, as it would end `fit`."""
        if self._ranks.is_distributed and error is not self.agreed_on:
            raise error

    def __call__(self, taken: Taken) -> Outcome:
        """Make an update on this batch alone. Every rank gets rank 0's outcome."""
        self.bookmark.put_back()
        return self._try(taken, updates=True)

    @contextlib.contextmanager
    def without_dropout(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in modules_of(self._state).values():
                if isinstance(module, nn.Dropout):
                    hooks.enter_context(module.register_forward_hook(lambda _, x, __: x[0]))
            yield

    def train_on(self, batches: Sequence[Taken], factor: float) -> list[Outcome]:
        """Train on these batches in order, with every rate times `factor`. Returns the outcomes."""
        attempt, per_update = self._attempt, self._state.batches_per_update()
        self.bookmark.put_back()
        attempt.loop.rates.steer(attempt.journal.factor * factor)
        try:
            return [
                self._try(each, updates=number % per_update == 0 or number == len(batches))
                for number, each in enumerate(batches, 1)
            ]
        finally:
            attempt.loop.rates.steer(attempt.journal.factor)

    def _try(self, taken: Taken, updates: bool) -> Outcome:
        attempt, state, outcome = self._attempt, self._state, Outcome()
        rng.restore(taken.streams, attempt.device.where)
        batch, self.grad_norms = attempt.device.upload(self.on_host(taken.batch)), {}
        context = self._context or StepContext(state.steppers)  # A new context begins a new update.
        context.batch, context.size, context.is_last = batch, taken.size, updates
        self._context, outer = None if updates else context, STEP_CONTEXT.set(context)
        try:
            with self.measuring(), attempt.bus.muted():
                readings = [read(attempt.config.step(batch), taken.size, "train")]
                for stepper in state.steppers if updates else ():
                    stepper.finish_window()
            bring_to_host(readings, attempt.device)
            outcome.metrics, outcome.grad_norms = merge(readings)[0], self.grad_norms
        except Exception as error:
            self.require_agreement(error)
            outcome.error = RankError(str(error))  # Its traceback would keep the graph alive.
        finally:
            STEP_CONTEXT.reset(outer)
        outcome.ruined = attempt.loop.divergence.ruined_weight()
        return self._ranks.gather(outcome)[0]
