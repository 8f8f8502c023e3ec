"""An exponential moving average of a model's trained weights."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from trainbus._common import torch_private
from trainbus._common.tensors import is_shard, local_part, share_of


class WeightAverage:
    """Weights are known by their place in `model.parameters()`, which no wrapper changes.

    A weight's average starts when the weight is first trained. A 16-bit weight's average is kept in
    float32, since each small change would otherwise be rounded away.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay, self._share = model, decay, 1 - decay
        self._averages: dict[int, Tensor] = {}

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each averaged parameter with its average."""
        parameters = list(self.model.parameters())
        return [(parameters[place], average) for place, average in self._averages.items()]

    def before_update(self) -> None:
        for place, each in enumerate(self.model.parameters()):
            if each.grad is not None and place not in self._averages:
                dtype = torch.float32 if each.itemsize < 4 else each.dtype
                self._averages[place] = each.detach().to(dtype, copy=True)

    @torch.no_grad()
    def move(self, skipped: Tensor | None) -> None:
        """Move the averages towards the weights, unless the device's flag `skipped` is set."""
        if not (pairs := [tuple(map(local_part, pair)) for pair in self.pairs()]):
            return
        weights, averages = [w.to(a.dtype) for w, a in pairs], [a for _, a in pairs]
        if skipped is None:
            torch_private.lerp_all(averages, weights, self._share)
            return
        for weight, average in zip(weights, averages, strict=True):
            average.copy_(average.where(skipped, average.lerp(weight, self._share)))

    @contextlib.contextmanager
    def in_the_model(self) -> Iterator[None]:
        pairs = [(parameter.detach(), average) for parameter, average in self.pairs()]
        kept = [weight.clone() for weight, _ in pairs]
        try:
            for weight, average in pairs:
                weight.copy_(average)
            yield
        finally:
            for (weight, _), own in zip(pairs, kept, strict=True):
                weight.copy_(own)

    def state_dict(self) -> dict[int, Tensor]:
        return dict(self._averages)

    def load_state_dict(self, state: Mapping[int, Tensor]) -> None:
        parameters = list(self.model.parameters())
        self._averages = {
            place: _beside(saved, parameters[place]) for place, saved in state.items()
        }


def _beside(saved: Tensor, parameter: Tensor) -> Tensor:
    if is_shard(parameter):
        return share_of(saved, parameter)
    return saved.clone().to(parameter.device)
