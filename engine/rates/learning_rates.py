"""Learning rates: each group's base rate, times every subscriber's latest factor.

A scaled group carries two extra keys, so they are saved and loaded with its optimizer:
`base_lr`, and `scaled_lr`, the value last written here.
"""

import inspect
import math
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from trainbus._common import torch_private
from trainbus.engine.bus.decisions import Scales
from trainbus.engine.bus.subscribers import Subscriber
from trainbus.engine.commands import ScaleLR
from trainbus.engine.runtime.device import detached_scalar

_LEFT_BY_A_SCHEDULER = (
    " If only the optimizer's loaded state is from a run with a scheduler, set "
    "group['lr'] = group.pop('initial_lr') in each of its param_groups."
)


class LearningRates:
    """The engine's only writer of rates. For the training thread.

    A torch scheduler or the user's code may set rates too, but not together with a `ScaleLR`.
    """

    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._optimizers = dict(optimizers)
        self._factors: dict[str, dict[Subscriber, float]] = {}
        """For each scaled optimizer, the latest factor of each subscriber."""
        self._steering = Steering(optimizers.values())
        self.can_be_steered = self._steering.is_possible
        self._started = False
        self._lone: dict[Subscriber, float] | None = None
        """The factors, while one subscriber scales the only optimizer."""
        self._only = next(iter(optimizers.values())) if len(optimizers) == 1 else None

    def state_dict(self) -> dict[str, dict[str, float]]:
        return {
            name: {subscriber.label: factor for subscriber, factor in factors.items()}
            for name, factors in self._factors.items()
        }

    def load_state_dict(
        self, state: Mapping[str, Mapping[str, float]], subscribers: Iterable[Subscriber]
    ) -> None:
        self._lone, self._started = None, False
        attached = {subscriber.label: subscriber for subscriber in subscribers}
        self._factors = {
            name: {attached[label]: value for label, value in factors.items() if label in attached}
            for name, factors in state.items()
            if name in self._optimizers
        }

    def _set_factor(self, subscriber: Subscriber, command: ScaleLR) -> None:
        wanted, found = command.optimizer, False
        for name, optimizer in self._optimizers.items():
            if wanted is None or wanted is optimizer or wanted == name:
                if subscriber not in self._factors.get(name, ()):
                    _warn_of_namesakes(subscriber, self._factors.setdefault(name, {}))
                self._factors[name][subscriber] = command.factor
                found = True
        if not found:
            raise ValueError(
                f"{subscriber.label} scales the rate of an optimizer that the engine does not "
                f"know. Name it in Engine(state=...). Known optimizers: {list(self._optimizers)}."
            )

    @property
    def is_scaled(self) -> bool:
        return any(self._factors.values())

    @property
    def is_steered_to_zero(self) -> bool:
        return not self._steering.factor

    def steer(self, factor: float) -> None:
        """Set the journal's factor on every rate."""
        self._steering.set(factor)

    @staticmethod
    def set_rate(group: dict[str, Any], rate: float, key: str = "lr") -> None:
        """Set a group's rate. A tensor is filled in place, so that a step is not recompiled."""
        group[key] = group[key].fill_(rate) if isinstance(group[key], Tensor) else rate

    def set_base_rate(self, group: dict[str, Any], rate: float, before: float) -> None:
        """Apply a script's edit of the rate. Any schedule then scales the new rate."""
        if "base_lr" in group:
            group["base_lr"] = rate
        elif "initial_lr" not in group:
            self.set_rate(group, rate)
        else:
            self.set_rate(group, rate * (float(group["lr"]) / before) if before else rate)
            self.set_rate(group, rate, "initial_lr")

    def initial(self) -> dict[str, float]:
        """The rate that each optimizer's first group was built with."""
        firsts = {name: each.param_groups[0] for name, each in self._optimizers.items()}
        rates = {k: g.get("initial_lr", g.get("base_lr", g.get("lr"))) for k, g in firsts.items()}
        return {name: float(rate or 0) for name, rate in rates.items()}

    def _unscale(self) -> None:
        """Restore the base rates of groups that were scaled, and that no subscriber scales now."""
        self._factors = {name: factors for name, factors in self._factors.items() if factors}
        for name in self._optimizers.keys() - self._factors.keys():
            for group in self._optimizers[name].param_groups:
                if "scaled_lr" in group and "initial_lr" not in group:
                    self._adopt(name, group)
                    self.set_rate(group, group.pop("base_lr"))
                    del group["scaled_lr"]

    def apply(self, scales: Scales) -> None:
        """Take the subscribers' new factors, and write every scaled group's rate."""
        if self._lone and len(scales) == 1 and self._rescale_lone_group(*scales[0]):
            return
        unscale = not self._started
        for subscriber, command in scales:
            if command is not None:
                self._set_factor(subscriber, command)
            else:
                unscale = True
                for factors in self._factors.values():
                    factors.pop(subscriber, None)
        if unscale:
            self._unscale()
        if not self._started:  # Adopt all first, since groups may share a rate tensor.
            for name in self._factors:
                for group in self._optimizers[name].param_groups:
                    self._adopt(name, group)
        for name, factors in self._factors.items():
            if len(factors) == 1:
                (factor,) = factors.values()
            else:  # Sorted, because a product of floats depends on their order.
                factor = math.prod(sorted(factors.values()))
            for group in self._optimizers[name].param_groups:
                rate = group["lr"]
                if type(rate) is not float and isinstance(rate, Tensor):
                    if "base_lr" not in group:
                        self._adopt(name, group)
                    group["scaled_lr"] = group["base_lr"] * factor
                    # In place, so a compiled step stays compiled.
                    group["lr"].fill_(group["scaled_lr"])
                else:
                    if self._started and rate != group.get("scaled_lr"):
                        self._adopt(name, group)
                    group["lr"] = group["scaled_lr"] = group["base_lr"] * factor
        self._started = True
        everyones = list(self._factors.values())
        self._lone = everyones[0] if self._only and everyones and len(everyones[0]) == 1 else None

    def _rescale_lone_group(self, subscriber: Subscriber, command: ScaleLR | None) -> bool:
        """The fast path, for one schedule and one group. Returns False if it does not apply."""
        lone: Any = self._lone
        groups = self._only.param_groups  # type: ignore[union-attr]
        if command is None or command.optimizer or len(groups) > 1 or subscriber not in lone:
            return False
        group = groups[0]
        if group["lr"] is not group.get("scaled_lr"):  # A tensor, or someone else has set it.
            return False
        lone[subscriber] = factor = command.factor
        group["lr"] = group["scaled_lr"] = group["base_lr"] * factor
        return True

    def _adopt(self, name: str, group: dict[str, Any]) -> None:
        """Take a base rate from a group that is new, or whose rate was set between two runs."""
        scalers = self._factors.get(name)
        if scalers and ("initial_lr" in group or (self._started and "scaled_lr" in group)):
            who = " and ".join(subscriber.label for subscriber in scalers)
            raise ValueError(
                f"{who} cannot scale the rate of {name!r}: a torch scheduler or other code sets "
                "it too, and each would undo the other. Keep either the torch scheduler or the "
                "ScaleLR subscribers (WarmupCosine, Plateau), which compose."
                + _LEFT_BY_A_SCHEDULER
                * ("initial_lr" in group)
            )
        rate, written = group["lr"], group.get("scaled_lr")
        if isinstance(rate, Tensor):
            if written is not None:
                written = torch.full_like(rate, written)
            elif (base := self._share_within(name, rate)) is not None:
                group["base_lr"] = base
                return
        if written is None or rate != written:
            group["base_lr"] = float(rate)

    def _share_within(self, name: str, rate: Tensor) -> float | None:
        """Return the base rate of a rate tensor that is scaled already, or None.

        torch gives one tensor to all groups that name no rate. Groups of one optimizer have the
        same base and factor, so they can go on sharing. Another optimizer may have another factor,
        so this optimizer then gets its own copy of the tensor.
        """
        sharing = {
            other: [group for group in optimizer.param_groups if group.get("lr") is rate]
            for other, optimizer in self._optimizers.items()
        }
        bases = [g["base_lr"] for groups in sharing.values() for g in groups if "base_lr" in g]
        if sum(map(bool, sharing.values())) > 1:
            own, defaults = rate.clone(), getattr(self._optimizers[name], "defaults", {})
            for group in (*sharing[name], *([defaults] if defaults.get("lr") is rate else [])):
                group["lr"] = own
        return bases[0] if bases else None

    def current(self) -> dict[str, Any]:
        """Each group's rate: `lr`, with the optimizer's name and group's index where needed."""
        groups: Any = () if self._only is None else self._only.param_groups
        if len(groups) == 1 and type(rate := groups[0].get("lr")) is float:  # The usual case.
            return {"lr": rate * self._steering.factor}
        rates = {}
        for name, optimizer in self._optimizers.items():
            key = "lr" if len(self._optimizers) == 1 else f"lr/{name}"
            groups = optimizer.param_groups
            for index, group in enumerate(groups):
                rate = group.get("lr")
                if type(rate) is not float:
                    if rate is None:  # Adafactor can work out its own.
                        continue
                    if not isinstance(rate, Tensor) or rate.is_cpu:
                        rate = float(rate)
                    else:
                        rate = group["scaled_lr"] if "scaled_lr" in group else detached_scalar(rate)
                rates[key if len(groups) == 1 else f"{key}/{index}"] = rate
        factor = self._steering.factor
        return rates if factor == 1 else {key: rate * factor for key, rate in rates.items()}


def _warn_of_namesakes(new: Subscriber, scalers: Iterable[Subscriber]) -> None:
    if not inspect.isroutine(new.target) and any(other.name == new.name for other in scalers):
        warnings.warn(
            f"{new.label} and another {new.name} scale one optimizer, so their factors multiply. "
            f"To keep only the newest, call trainer.detach({new.name!r}) before attaching it.",
            stacklevel=1,
        )


class Steering:
    """A factor on every rate that comes from outside the script.

    It must work whoever sets the rates: a subscriber, a torch scheduler or the user's own code. So
    the rates are scaled only while an optimizer makes its step, and nothing else sees them changed.
    """

    def __init__(self, optimizers: Collection[Any]) -> None:
        self._optimizers = [each for given in optimizers for each in _with_hooks(given)]
        self.is_possible = bool(optimizers) and all(map(_with_hooks, optimizers))
        self.factor = 1.0
        self._hooks: list[RemovableHandle] = []
        self._unscaled: list[tuple[dict[str, Any], Any, Tensor | None]] = []
        """During a step: each group, its own rate, and a copy of that if it is a tensor."""
        self._depth = 0
        """An optimizer's step may call that of its base class, which runs the hooks again."""

    def set(self, factor: float) -> None:
        self._put_back()  # A step that raised has left its rates scaled.
        for hook in self._hooks:
            hook.remove()
        self.factor, self._hooks, self._depth = factor, [], 0
        for optimizer in self._optimizers if factor != 1 else ():
            self._hooks.append(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))

    def _before_step(self, optimizer: Any, *_: object) -> None:
        self._depth += 1
        for group in optimizer.param_groups if self._depth == 1 else ():
            rate = group.get("lr")
            if not isinstance(rate, Tensor):
                self._unscaled.append((group, rate, None))
                group["lr"] = rate and rate * self.factor
            elif not any(rate is other for _, other, _ in self._unscaled):  # Groups may share one.
                self._unscaled.append((group, rate, rate.clone()))
                rate.mul_(self.factor)

    def _after_step(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._put_back()

    def _put_back(self) -> None:
        while self._unscaled:
            group, rate, value = self._unscaled.pop()
            group["lr"] = rate if value is None else rate.copy_(value)


def _with_hooks(optimizer: object) -> list[Any]:
    """The optimizer itself, or if it is a wrapper that runs no hooks, those that it holds."""
    if torch_private.runs_hooks(optimizer):
        return [optimizer]
    values = vars(optimizer).values()
    held = [x for v in values for x in (v if isinstance(v, list | tuple) else [v])]
    return [each for x in held if hasattr(x, "param_groups") for each in _with_hooks(x)]
