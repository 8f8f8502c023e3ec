"""What follows the backward pass: one clip, each optimizer's step, and the weight average."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer

from engine.metrics.values import Mean
from engine.optim import gradients
from engine.optim.average import WeightAverage


@dataclass
class Update:
    model: nn.Module
    optimizers: Sequence[Optimizer]
    clip_norm: float | None
    clip_value: float | None
    skip_nonfinite: bool
    average: WeightAverage | None
    sharded: bool
    """Whether some of the parameters may be DTensors."""
    in_model_order: bool = True
    """False in a run that was begun by a release which summed the norms group by group."""
    places: dict[int, int] = field(default_factory=dict)
    _statistics: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def is_a_bare_step(self) -> bool:
        extras = self.clip_norm, self.clip_value, self.skip_nonfinite, self.average
        return len(self.optimizers) == 1 and not any(extras)

    def parameters(self) -> list[Tensor]:
        groups = [group for each in self.optimizers for group in each.param_groups]
        return [each for group in groups for each in group["params"] if each.requires_grad]

    def note_statistics(self) -> None:
        """Before a window. A batch that is to be skipped must not leave NaN in a norm layer."""
        layers = [m for m in self.model.modules() if isinstance(m, _NormBase) and m.training]
        found = [each for m in layers for each in (m.running_mean, m.running_var)]
        made = [each for each in found if each is not None and not nn.parameter.is_lazy(each)]
        self._statistics = [(each, each.clone()) for each in made]

    def __call__(self, scaler: torch.amp.GradScaler | None) -> dict[str, Mean]:
        """Returns what there is to report: `grad_norm` and `skipped`."""
        clips, parameters = self.clip_norm or self.clip_value, self._in_order()
        if all(each.grad is None for each in parameters):
            scaler = None
        # A scaler skips each optimizer apart, so with several the decision is made here.
        checks = len(self.optimizers) > 1 if scaler else self.skip_nonfinite
        for optimizer in self.optimizers if scaler and (clips or checks) else ():
            scaler.unscale_(optimizer)  # type: ignore[union-attr]
        norm = None
        if (checks and not self.clip_norm) or (self.clip_value and (checks or self.clip_norm)):
            norm = gradients.total_norm(parameters, self.sharded)
        if clips:
            found = gradients.clip(parameters, self.clip_value, self.clip_norm, self.sharded)
            norm = found if norm is None else norm
        if self.average:
            self.average.before_update()

        skipped: Tensor | None = None
        if checks and norm is not None:
            self._step_unless(skipped := ~norm.isfinite())
            if scaler:
                scaler.update()
        elif scaler:
            skipped = self._step_scaled(scaler, parameters[0].device)
        else:
            for optimizer in self.optimizers:
                optimizer.step()
        return self._finish(norm, skipped)

    def _finish(self, norm: Tensor | None, skipped: Tensor | None) -> dict[str, Mean]:
        on_device = skipped is not None and not skipped.is_cpu
        if self.average and (on_device or not skipped):
            self.average.move(skipped if on_device else None)
        for live, before in self._statistics if self._statistics and (on_device or skipped) else ():
            live.copy_(live.where(live.isfinite(), before))
        report = {}
        if self.clip_norm and norm is not None:  # A skipped update's norm is no number.
            report["grad_norm"] = Mean(norm, 1 if skipped is None else ~skipped)
        if skipped is not None:
            report["skipped"] = Mean(skipped, 1)
        return report

    def _step_scaled(self, scaler: torch.amp.GradScaler, device: torch.device) -> Tensor:
        one = torch.ones((), device=device)
        before = scaler.scale(one)  # The scale as a tensor: get_scale() would sync.
        scaler.step(self.optimizers[0])
        scaler.update()
        return scaler.scale(one) < before

    def _step_unless(self, skip: Tensor) -> None:
        """A fused optimizer can skip on the device. For any other, the host has to look."""
        optimizer: Any
        if skip.is_cpu or not all(map(_skips_on_the_device, self.optimizers)):
            for optimizer in () if skip else self.optimizers:
                optimizer.step()
            return
        for optimizer in self.optimizers:
            optimizer.grad_scale, optimizer.found_inf = None, skip.float()
            try:
                optimizer.step()
            finally:
                del optimizer.grad_scale, optimizer.found_inf

    def _in_order(self) -> list[Tensor]:
        """A sum of floats depends on its order, and a plain loop clips `model.parameters()`."""
        parameters, places = self.parameters(), self.places
        if self.in_model_order and self.clip_norm:
            if not places.keys() >= set(map(id, parameters)):
                places.clear()
                for each in (*self.model.parameters(), *parameters):
                    places.setdefault(id(each), len(places))
            parameters.sort(key=lambda each: places[id(each)])
        return parameters


def _skips_on_the_device(optimizer: Optimizer) -> bool:
    # Fused SGD fills its momentum buffers in its first step, even one that is skipped.
    unready = bool(optimizer.param_groups[0].get("momentum")) and not optimizer.state
    return getattr(optimizer, "_step_supports_amp_scaling", False) and not unready
