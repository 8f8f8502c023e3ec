"""Makes sure that every gradient of an update is averaged over the ranks, even outside DDP."""

from collections.abc import Iterable, Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from trainbus._common import torch_private
from trainbus._common.modules import parameters_of
from trainbus._common.tensors import is_shard
from trainbus.engine.ranks import parallel
from trainbus.engine.ranks.replicas import WRAPPERS, Replicated, average_gradients


class Reduction:
    """For the training thread. All ranks must make the same calls."""

    def __init__(self, parts: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self.group = parallel.group_of(parts[0])
        self._wrappers = [each for each in parts if isinstance(each, DistributedDataParallel)]
        self._held = {id(p) for each in (*self._wrappers, *WRAPPERS) for p in _held_by(each)}
        self._outside: list[Tensor] = []
        """What the optimizer trains beside the wrapped modules, such as a loss's temperature."""

    def forget(self) -> None:
        """Forget the outside parameters, since a new run may have loaded them differently."""
        self._outside = []

    def before_forward(self, first: bool) -> None:
        """Call this before each micro-batch. `first` is True for the first of an update."""
        if first:
            self._find_outside()
        for wrapper in self._wrappers:
            if isinstance(wrapper, Replicated):
                wrapper.synced = False

    def _find_outside(self) -> None:
        """Find the parameters outside the wrappers, and give new ones rank 0's values."""
        known, held = set(map(id, self._outside)), self._held
        self._outside = [
            each
            for each in parameters_of(self._optimizers)
            if id(each) not in held and not is_shard(each) and not is_lazy(each)
        ]
        if new := [each for each in self._outside if id(each) not in known]:
            shapes: list[object] = [None] * dist.get_world_size(self.group)
            dist.all_gather_object(shapes, [tuple(each.shape) for each in new], self.group)
            if any(each != shapes[0] for each in shapes):
                raise ValueError(
                    "The optimizer's parameters outside the distributed model differ in shape "
                    f"between the ranks: {shapes}. Build the same ones on every rank."
                )
            for each in new:
                parallel.broadcast(each.detach(), each.device.type, self.group)

    def finish(self, after_no_sync: bool) -> None:
        """After a window's last backward pass, average whatever that pass has left local."""
        for wrapper in self._wrappers:
            if after_no_sync or (isinstance(wrapper, Replicated) and not wrapper.synced):
                ours = self._held & set(map(id, parameters_of(self._optimizers)))
                left = [
                    each for each in torch_private.parameters_of_ddp(wrapper) if id(each) in ours
                ]
                average_gradients(_trainable(left), wrapper.process_group)
        average_gradients(_trainable(self._outside), self.group)


def _trainable(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [each for each in parameters if each.requires_grad]


def _held_by(wrapper: DistributedDataParallel) -> list[Tensor]:
    """The parameters that DDP averages, and those that it was told to leave to the user."""
    named = wrapper.module.named_parameters()
    ignored: list[Tensor] = [p for name, p in named if name in wrapper.parameters_to_ignore]
    known = torch_private.parameters_of_ddp(wrapper)
    if isinstance(wrapper, Replicated):
        return [*ignored, *known]
    # torch's DDP keeps only a count. If that count has changed, any parameter may be new to it.
    count = torch_private.count_reduced_by(wrapper)
    return ignored + (_trainable(known) if count == len(_trainable(known)) else [])
