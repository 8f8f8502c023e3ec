"""Warns when a run cannot be learning as intended. These checks never sync the device."""

import contextlib
import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from trainbus._common import torch_private
from trainbus.engine.bus.signals import Bus
from trainbus.engine.metrics.values import Mean, named
from trainbus.engine.optim.update import leaves_of
from trainbus.engine.rates.learning_rates import LearningRates
from trainbus.engine.rates.settings import Settings
from trainbus.engine.run.diagnostics import NAME_THEM
from trainbus.engine.run.position import Position
from trainbus.engine.run.trail import Trail
from trainbus.engine.run.updater import Updater
from trainbus.engine.state.registry import State

TRIES = 10
"""How many updates are checked, since the first ones may have no gradient."""
ZERO_RATE_STEPS, SCHEDULED_ZERO_RATE_STEPS = 10, 1000


class Gradients:
    """Checks that the first update's gradients reach the optimizers' parameters, and no others."""

    def __init__(self, state: State, updater: Updater, saves: bool) -> None:
        self._state, self._updater, self._saves = state, updater, saves
        self._before = {id(p): _marks(p) for p in (*state.named_tensors().values(), *self._held())}
        self._tries, self._stepped, self._reached = TRIES, False, False
        self._hooks = contextlib.ExitStack()
        self.is_unstepped = False
        """Whether there are gradients, and no optimizer has used them yet."""
        hooks = [torch_private.runs_hooks(each) for each in state.optimizers.values()]
        self._awaits_a_step = all(hooks) and not state.steppers
        # A custom step may clear the gradients before it returns.
        for each in () if state.step else state.optimizers.values():
            if torch_private.runs_hooks(each):
                self._hooks.enter_context(each.register_step_pre_hook(self._note_step))
                self._hooks.enter_context(each.register_step_post_hook(self._note_step))

    def _held(self) -> list[Tensor]:
        return self._state.trained_parameters()

    def _note_step(self, optimizer: Any, *_: object) -> None:
        self._awaits_a_step = False
        self._stepped |= type(optimizer).__module__.startswith("torch.optim")
        self._reached = self._reached or any(each.grad is not None for each in self._held())

    def _has_moved(self, parameter: Tensor) -> bool:
        return (
            id(parameter) in self._before and _marks(parameter)[0] != self._before[id(parameter)][0]
        )

    def _has_new_gradient(self, parameter: Tensor) -> bool:
        now = _marks(parameter)[1]
        return now is not None and now != self._before.get(id(parameter), (0, None))[1]

    def check(self) -> bool:
        """Check one update, after its handlers. Returns whether to check the next update too."""
        loss = named(self._updater.output).get("loss")
        loss = loss.value if isinstance(loss, Mean) else loss
        leaves = leaves_of(loss) if isinstance(loss, Tensor) and loss.grad_fn else []
        backward = any(each.grad is not None for each in leaves)
        state, self._tries = self._state, self._tries - 1
        if not state.optimizers:
            if leaves and not backward:
                _warn(f"{_NO_BACKWARD} If the step does train, use {NAME_THEM}.")
            elif leaves and self._saves and state.parts:
                _warn(f"Checkpoints will hold no optimizer. Name it: {NAME_THEM}.")
        elif self._reached or any(
            self._has_new_gradient(p) or self._has_moved(p) for p in self._held()
        ):
            # A step may accumulate by hand, over any number of batches.
            self.is_unstepped = self._awaits_a_step and not any(map(self._has_moved, self._held()))
            if self.is_unstepped:
                return True
            self._name_those_left_out(leaves)
        elif backward and (state.step or self._stepped or not state.steppers):
            _warn(
                "No weight can move: the loss does not depend on the optimizer's parameters. Is it "
                "computed by an older copy of the model? Build the optimizer and the loss from the "
                "same model."
            )
        elif leaves and not backward and not state.steppers:
            _warn(_NO_BACKWARD)
        elif self._tries > 0:
            return True
        elif self._stepped and not any(each.state for each in state.optimizers.values()):
            _warn(
                f"No weight has moved in {TRIES} steps: the optimizer finds no gradient. Call "
                "backward between its zero_grad and its step, on a loss from its own parameters."
            )
        return False

    def _name_those_left_out(self, leaves: list[Tensor]) -> None:
        names = {id(each): name for name, each in reversed(self._state.named_tensors().items())}
        found = {id(each): each for each in self._state.named_tensors().values()}
        if self._state.step:  # A custom step may have optimizers and modules that are not named.
            found |= {id(each): each for each in leaves}
        for each in self._held():
            found.pop(id(each), None)
        left_out = [
            names.get(key, f"one of shape {tuple(each.shape)} outside the model")
            for key, each in found.items()
            if isinstance(each, nn.Parameter)
            and self._has_new_gradient(each)
            and not self._has_moved(each)
        ]
        if left_out:
            more = f" and {len(left_out) - 3} more" * (len(left_out) > 3)
            # A parameter outside `state` may be trained by code that the engine does not see.
            is_sure = any(not each.endswith("outside the model") for each in left_out)
            (_warn if is_sure else logging.getLogger("trainbus").warning)(
                f"Some parameters get gradients and are in no optimizer: {', '.join(left_out[:3])}"
                f"{more}. To train them, build the optimizer after the last change to the model. "
                "To keep them fixed, call requires_grad_(False) on them."
            )

    def close(self) -> None:
        self._hooks.close()
        self._updater.keeps_output, self._updater.output = False, None


_NO_BACKWARD = (
    "The step's loss left no gradient, and the engine does not call backward. Use "
    "Engine(Backprop(model, optimizer, loss))."
)


def _marks(parameter: Tensor) -> tuple[int, tuple[int, int] | None]:
    """Two values: one changes when the parameter is written to, and one with its gradient."""
    if nn.parameter.is_lazy(parameter) or parameter.is_inference():
        return 0, None
    gradient, count = parameter.grad if parameter.is_leaf else None, torch_private.write_count
    return count(parameter), None if gradient is None else (id(gradient), count(gradient))


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


class LearningChecks:
    """Warns of missing gradients, zero rates and NaN losses. `is_active` soon turns false."""

    nan_remedies = (
        " Backprop(skip_nonfinite=True) leaves such updates out, and RollBackOnSpike() goes back "
        "and skips their batches."
    )

    def __init__(
        self,
        state: State,
        updater: Updater,
        trail: Trail,
        rates: LearningRates,
        settings: Settings,
        position: Position,
        bus: Bus,
        saves: bool,
        speaks: bool,
    ) -> None:
        self._state, self._updater, self._rates, self._settings = state, updater, rates, settings
        self._position, self._bus, self._saves, self.speaks = position, bus, saves, speaks
        self._trail = trail
        self.blamed: int | None = None
        """The step whose loss was reported as not finite."""
        self._gradients: Gradients | None = None
        self._zero_since: tuple[int, int] | None = None
        """The step and the epoch after which every rate has been 0."""
        self.is_active = self._has_stepped = self._told_of_rates = self._told_of_nan = False
        self._is_unstepped = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Check the steps made inside. Enter this after a start, a resume or a roll-back."""
        if not self._has_stepped:
            self._gradients = Gradients(self._state, self._updater, self._saves)
        self._zero_since = None
        self.watch_the_rates()
        try:
            yield
        finally:
            self._stop_watching_gradients()

    def _stop_watching_gradients(self) -> None:
        if self._gradients:
            self._is_unstepped = self._gradients.is_unstepped
            self._gradients.close()
        self._gradients = None

    def watch_the_rates(self) -> None:
        self._zero_since = self._zero_since or (self._position.step, self._position.epoch)
        self.is_active = True

    def after_step(self, rates: Mapping[str, object]) -> None:
        """Run the checks while `is_active`. `rates` are the learning rates that the step used."""
        if not self._has_stepped:
            self._has_stepped = True
            self._state.modes.warn_of_modes()
        if self._gradients and not self._gradients.check():
            self._stop_watching_gradients()
        if not self._all_zero(rates):
            self._zero_since = None
        elif self._zero_since and self._has_waited_enough(*self._zero_since):
            self._tell_of_rates()
        self.is_active = bool(self._gradients or self._zero_since)

    def _all_zero(self, rates: Mapping[str, object]) -> bool:
        asked_for = self._told_of_rates or self._rates.is_steered_to_zero
        zeros = (type(each) is float and not each for each in rates.values())
        return bool(rates) and not asked_for and all(zeros)

    def _is_scheduled(self) -> bool:
        return self._rates.is_scaled or self._settings.has_schedulers

    def _has_waited_enough(self, step: int, epoch: int) -> bool:
        """Whether the rates have been 0 for longer than a warm-up or a schedule could explain."""
        steps, epochs = self._position.step - step, self._position.epoch - epoch
        if self._is_scheduled():
            return steps >= SCHEDULED_ZERO_RATE_STEPS and epochs > 2
        handlers = (*self._bus.epoch_start.sync_handlers, *self._bus.epoch_end.sync_handlers)
        by_epoch = not self._state.step or any(not each.writes_files for each, _ in handlers)
        return steps >= ZERO_RATE_STEPS and (epochs > 1 or not by_epoch)

    def _tell_of_rates(self) -> None:
        assert self._zero_since
        remedy = (
            "Check the schedule's length against the run's."
            if self._is_scheduled()
            else "A warm-up scheduler sets it to 0 as it is built. Attach it, with "
            "TorchScheduler(scheduler, Every(steps=1)), or give the optimizer a rate."
        )
        first, self._zero_since, self._told_of_rates = self._zero_since[0] + 1, None, True
        _warn(f"Every learning rate has been 0 since step {first}, so no weight moves. {remedy}")

    def at_the_limit(self, is_dry: bool) -> None:
        """Give the remaining warnings, once the run has made its last step."""
        if self._is_unstepped and not is_dry:
            _warn("No weight has moved: the step calls backward, and never optimizer.step().")
        if not (self._zero_since and self._has_stepped and self._all_zero(self._rates.current())):
            return
        since = self._zero_since[0]
        if is_dry:  # A handler may be about to raise the rate, at the second epoch's start.
            handlers = self._bus.epoch_start.sync_handlers
            if not self._is_scheduled() and all(each.writes_files for each, _ in handlers):
                self._tell_of_rates()
        elif not since or self._position.step - since >= ZERO_RATE_STEPS:
            self._tell_of_rates()

    def name_bad_loss(self, step: int, values: Mapping[str, float]) -> None:
        """Warn of the first loss that is not finite, and name its samples."""
        bad = [name for name, x in values.items() if "loss" in name and not math.isfinite(x)]
        if bad and not (self._told_of_nan or values.get("train/skipped")):
            self._told_of_nan = True
            if self.speaks and not any(x.offers.rollback_reach for x in self._bus.subscribers):
                self.blamed = step
                logging.getLogger("trainbus").warning(
                    "%r is %s at step %d. %s%s",
                    *(bad[0], values[bad[0]], step, self._trail.about(step, together=False)),
                    self.nan_remedies,
                )
