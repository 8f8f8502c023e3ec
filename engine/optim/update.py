"""What follows the backward pass: one clip, each optimizer's step, and the weight average.

Gradients may be sparse or sharded.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainbus._common import torch_private
from trainbus._common.tensors import is_shard, local_part
from trainbus.engine.metrics.values import Mean
from trainbus.engine.optim.ema import WeightAverage
from trainbus.engine.ranks.replicas import graph_of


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
    before_clip: list[Callable[[], object]] = field(default_factory=list)
    """Called when the gradients are whole and unscaled."""
    places: dict[int, int] = field(default_factory=dict)
    _statistics: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def is_a_bare_step(self) -> bool:
        clips = self.clip_norm or self.clip_value
        has_extras = clips or self.skip_nonfinite or self.average or self.before_clip
        return len(self.optimizers) == 1 and not has_extras

    def parameters(self) -> list[Tensor]:
        groups = [group for each in self.optimizers for group in each.param_groups]
        return [each for group in groups for each in group["params"] if each.requires_grad]

    def note_statistics(self) -> None:
        """Copy the norm layers' statistics, so that a skipped update leaves no NaN in them."""
        layers: list[Any] = [
            m for m in self.model.modules() if isinstance(m, torch_private.NormLayer) and m.training
        ]
        found = [each for m in layers for each in (m.running_mean, m.running_var)]
        made = [each for each in found if each is not None and not nn.parameter.is_lazy(each)]
        self._statistics = [(each, each.clone()) for each in made]

    def __call__(self, scaler: torch.amp.GradScaler | None) -> dict[str, Mean]:
        """Make the update. Returns its metrics: `grad_norm` and `skipped`."""
        clips, parameters = self.clip_norm or self.clip_value, self._in_order()
        if all(each.grad is None for each in parameters):
            scaler = None
        # A scaler decides for each optimizer separately, so with several the decision is made here.
        checks = len(self.optimizers) > 1 if scaler else self.skip_nonfinite
        for optimizer in (
            self.optimizers if scaler and (clips or checks or self.before_clip) else ()
        ):
            scaler.unscale_(optimizer)  # type: ignore[union-attr]
        for hook in self.before_clip:
            hook()
        norm = None
        if (checks and not self.clip_norm) or (self.clip_value and (checks or self.clip_norm)):
            norm = total_norm(parameters, self.sharded)
        if clips:
            found = clip(parameters, self.clip_value, self.clip_norm, self.sharded)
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
        return (scaler.scale(one) < before) | (before == 0)  # A scale of 0 cannot fall further.

    def _step_unless(self, skip: Tensor) -> None:
        """Step unless `skip` is set. Only a fused optimizer can do that without a sync."""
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
        """The parameters, in the model's order, so that the norm has a plain loop's bits."""
        parameters, places = self.parameters(), self.places
        if self.clip_norm:
            if not places.keys() >= set(map(id, parameters)):
                places.clear()
                for each in (*self.model.parameters(), *parameters):
                    places.setdefault(id(each), len(places))
            parameters.sort(key=lambda each: places[id(each)])
        return parameters


def _skips_on_the_device(optimizer: Optimizer) -> bool:
    # Fused SGD fills its momentum buffers in its first step, even one that is skipped.
    unready = bool(optimizer.param_groups[0].get("momentum")) and not optimizer.state
    return torch_private.skips_on_the_device(optimizer) and not unready


def clear(optimizer: Optimizer) -> None:
    """What `zero_grad` does, without its profiler and compiler wrappers: 7% of a small step."""
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()  # The optimizer has its own, which may do more.
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def outlive_graphs(parameters: Iterable[Tensor]) -> None:
    """Copy the gradients out of any CUDA graph's memory, which the graph's next run overwrites."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()


def rescale(parameters: Iterable[Tensor], factor: Tensor | float) -> None:
    with torch.no_grad():
        for parameter in parameters:
            if parameter.grad is not None:
                local_part(parameter.grad).mul_(factor)


def _by_kind(tensors: list[Tensor], sharded: bool) -> list[list[Tensor]]:
    """Put DTensors in a list of their own, since torch cannot mix them with plain tensors."""
    shards = list(filter(is_shard, tensors)) if sharded else []
    plain = [each for each in tensors if not is_shard(each)] if shards else tensors
    return [kind for kind in (shards, plain) if kind]


def _whole(norm: Any) -> Tensor:
    whole: Tensor = norm.full_tensor() if is_shard(norm) else norm
    return whole


def total_norm(parameters: Sequence[Tensor], sharded: bool) -> Tensor | None:
    """The norm of all gradients together, the same on every rank. None if there is no gradient.

    A sparse gradient is left as it is: an optimizer rounds differently once it is coalesced.
    """
    found = [each.grad for each in parameters if each.grad is not None]
    dense = [each.coalesce().values() if each.is_sparse else each for each in found]
    norms = [_whole(nn.utils.get_total_norm(kind)) for kind in _by_kind(dense, sharded)]
    return functools.reduce(torch.hypot, norms) if norms else None


def clip(
    parameters: Sequence[Tensor], value: float | None, norm: float | None, sharded: bool
) -> Tensor | None:
    """Clip by value and then by norm, to the bits of torch's own two functions.

    Returns the norm that was clipped. With `sharded`, some of the parameters may be DTensors.
    """
    kinds = _by_kind([_dense_holder(each) for each in parameters if each.grad is not None], sharded)
    for kind in kinds if value else ():
        nn.utils.clip_grad_value_(kind, value or 0)
    if norm and len(kinds) == 1:
        return _whole(nn.utils.clip_grad_norm_(kinds[0], norm))
    if norm and (total := total_norm(parameters, sharded)) is not None:
        rescale([*kinds[0], *kinds[1]], (norm / (total + 1e-6)).clamp(max=1))
        return total
    return None


def _dense_holder(parameter: Tensor) -> Tensor:
    """A tensor whose `grad` is dense, and shares its memory with this parameter's."""
    gradient: Any = parameter.grad
    if not gradient.is_sparse:
        return parameter
    parameter.grad = gradient.coalesce()  # A row that was looked up twice is there twice.
    values: Tensor = parameter.grad.values()
    holder = values.detach()
    holder.grad = values
    return holder


@contextlib.contextmanager
def zeroed_unless(counts: Tensor | bool, leaves: Iterable[Tensor]) -> Iterator[None]:
    """Unless `counts` is true, a backward pass made inside adds zeros to the leaves' gradients.

    A weight of 0 on the loss is not enough: the mean of nothing is NaN, and NaN times 0 is NaN.
    """
    hook = functools.partial(_masked, ~counts if isinstance(counts, Tensor) else not counts)
    handles = [leaf.register_hook(hook) for leaf in leaves]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _masked(empty: Tensor | bool, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if isinstance(empty, Tensor):
        mask = empty.to(gradient.device, non_blocking=True)
    else:
        mask = torch.full((), empty, device=gradient.device)
    if not gradient.is_sparse:
        return gradient.masked_fill(mask, 0)
    gradient = gradient.clone()
    torch_private.sparse_parts(gradient)[1].masked_fill_(mask, 0)
    return gradient


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors that a backward pass from `loss` gives a gradient."""
    return [node.variable for node in graph_of([loss]) if hasattr(node, "variable")]
