"""What `Backprop(global_batches=N)` does so that the number of ranks changes no result."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainbus._common import torch_private
from trainbus.engine.ranks import groups, parallel
from trainbus.engine.ranks.ordered_sum import SPARSE, OrderedSum


class AnyRanks:
    """Makes an update independent of the ranks. All ranks must make the same calls.

    Every batch starts from the buffers as they were before the update. The update keeps the buffers
    that its first batch leaves. Non-persistent buffers are usually caches, and are left alone.
    """

    def __init__(self, model: nn.Module, parts: Sequence[nn.Module], batches: int) -> None:
        self._model, self.world = model, dist.get_world_size() if parts and groups.joined() else 1
        self.rank = dist.get_rank() if self.world > 1 else 0
        self.group = parallel.group_of(parts[0]) if parts else None
        self._wrappers = [each for each in parts if isinstance(each, DistributedDataParallel)]
        self._refuse_what_depends_on_the_ranks(batches)
        sums = self.world > 1 and len(self._wrappers) == len(parts)
        self._sum = OrderedSum(self.group) if sums else None
        self.is_sharded = self.world > 1 and not sums
        """FSDP2 averages the gradients itself, in an order of its own."""
        self.find_buffers()

    def _refuse_what_depends_on_the_ranks(self, batches: int) -> None:
        if self.world > batches:
            raise ValueError(
                f"global_batches={batches} leaves some of the {self.world} ranks without a batch "
                f"in every update. Use at most {batches} ranks, or more and smaller batches."
            )
        for name, module in self._model.named_modules():
            if isinstance(module, nn.SyncBatchNorm):
                raise ValueError(
                    f"{name} is a SyncBatchNorm, whose statistics depend on the number of ranks. "
                    "With global_batches, use BatchNorm or GroupNorm."
                )
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                raise ValueError(f"{name} is sparse. {SPARSE}")
        for wrapper in self._wrappers:
            if wrapper.static_graph or wrapper.process_group.size() != self.world:
                raise ValueError("global_batches takes DDP over all ranks, and no static_graph.")

    def begin_run(self, in_an_engine: bool) -> None:
        if groups.joined() and (self.world == 1 or not in_an_engine):
            raise ValueError(
                "On several ranks, global_batches needs a model from distribute(), and an Engine."
            )
        self.find_buffers()

    def find_buffers(self) -> None:
        self._places = [
            (module, name)
            for module in self._model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if torch_private.saves_buffer(module, name)
        ]

    def _buffers(self) -> list[Tensor]:
        return [getattr(module, name).detach() for module, name in self._watched]

    def before_forward(self, first: bool, parameters: Sequence[Tensor]) -> None:
        for wrapper in self._wrappers:  # It would broadcast, and a rank may have no batch.
            wrapper.require_forward_param_sync = False
        if first:
            for each in parameters:
                each.grad = None
            if self._sum:
                self._sum.begin(parameters)
            self._watched = [x for x in self._places if not nn.parameter.is_lazy(getattr(*x))]
            self._found = [each.clone() for each in self._buffers()]
            self._after_first: list[Tensor] | None = None
            return
        if self._after_first is None:
            self._after_first = [each.clone() for each in self._buffers()]
        self._set_buffers(self._found)

    def backward(self) -> contextlib.AbstractContextManager[None]:
        return self._sum.turn() if self._sum else contextlib.nullcontext()

    def finish(self) -> None:
        if self._sum:
            self._sum.finish()
        self._set_buffers(self._after_first or self._buffers())
        by_kind = defaultdict(list)
        for each in self._buffers() if self.world > 1 else ():
            by_kind[each.dtype, each.device].append(each)
        for alike in by_kind.values():
            joined = torch.cat([each.reshape(-1) for each in alike])
            dist.broadcast(joined, group=self.group, group_src=0)
            for each, values in zip(alike, joined.split([x.numel() for x in alike]), strict=True):
                each.copy_(values.view(each.shape))

    def _set_buffers(self, values: Sequence[Tensor]) -> None:
        for (module, name), live, found, value in zip(
            self._watched, self._buffers(), self._found, values, strict=True
        ):
            if live.shape != found.shape:
                raise ValueError(
                    f"The buffer {name!r} of a {type(module).__name__} has changed its shape, "
                    "which global_batches cannot follow. If it is a cache, pass persistent=False."
                )
            live.copy_(value)
