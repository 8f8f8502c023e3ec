"""Keeps replicas alike where DDP alone would not: it averages the gradients that DDP misses."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import PackedSequence

from trainbus._common import torch_private
from trainbus._common.trees import leaves

_NONE, _SPARSE, _DENSE = range(3)
WRAPPERS: "WeakSet[Replicated]" = WeakSet()


class Replicated(torch_private.InterceptedDDP):
    """DDP that also supports parameters unfrozen later, and reentrant activation checkpointing.

    DDP knows only the parameters that were trainable when it was built. Its search for unused
    parameters also cannot see into a reentrant checkpoint, and reports those inside as unused. In
    both cases the gradients are averaged here, when the backward pass ends.
    """

    def __init__(self, module: nn.Module, **options: Any) -> None:
        # Looking for unused parameters also keeps DDP from regrouping its gradients after the
        # first step, which would make a resumed run add them up in another order.
        options.setdefault("find_unused_parameters", not options.get("static_graph"))
        super().__init__(module, **options)
        self.synced = False
        """Set by each forward pass whose backward pass will average the gradients."""
        self.may_fail_alone = False
        """Set by `explain`. No collective then follows a forward pass, since one rank may raise."""
        self._known = torch_private.parameters_of_ddp(self)
        self._frozen = [each for each in self._known if not each.requires_grad]
        self._reentrant: dict[bool, bool] = {}
        """For train and eval mode, whether any rank's first forward pass was reentrant."""
        WRAPPERS.add(self)

    def after_forward(self, output: Any, finish: Callable[[Any], Any]) -> Any:
        if not (torch.is_grad_enabled() and self.require_backward_grad_sync):
            return finish(output)
        self.synced = True
        if self.find_unused_parameters and not self.static_graph and self._is_reentrant(output):
            with self.no_sync():
                output = finish(output)
            self.require_forward_param_sync, missed = True, self._known
        else:
            output, missed = finish(output), self._frozen
        if trained := [each for each in missed if each.requires_grad]:
            self._average_after_backward(output, trained)
        return output

    def _is_reentrant(self, output: Any) -> bool:
        mode = self.module.training
        if mode not in self._reentrant:
            names = {type(node).__name__ for node in graph_of(_tensors_in(output))}
            found = torch.tensor(int("CheckpointFunctionBackward" in names), device=self.device)
            if self.may_fail_alone:
                return bool(found)
            dist.all_reduce(found, group=self.process_group)
            self._reentrant[mode] = bool(found)
        return self._reentrant[mode]

    def _average_after_backward(self, output: Any, parameters: Sequence[Tensor]) -> None:
        self._queued = False  # Several forward passes may share one backward pass.

        def average() -> None:
            self._queued = False
            average_gradients(parameters, self.process_group)

        def queue(_: Tensor) -> None:
            if not self._queued:
                self._queued = True
                torch_private.after_backward(average)

        for tensor in _tensors_in(output):
            tensor.register_hook(queue)


def _tensors_in(output: Any) -> list[Tensor]:
    found = (x.data if isinstance(x, PackedSequence) else x for _, x in leaves(output))
    return [each for each in found if isinstance(each, Tensor) and each.grad_fn]


def graph_of(tensors: Iterable[Tensor]) -> list[Any]:
    """The autograd nodes that a backward pass from these tensors goes through."""
    nodes: list[Any] = [each.grad_fn for each in tensors if each.grad_fn]
    seen = set(nodes)
    for node in nodes:
        new = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= new
        nodes += new
    return nodes


@torch.no_grad()
def average_gradients(parameters: Sequence[Tensor], group: dist.ProcessGroup | None) -> None:
    """Average gradients over the ranks, which must all pass the same parameters.

    Collectives pair by their order alone, so the ranks first agree on which gradients exist. A
    parameter that no rank has used keeps a gradient of None.
    """
    if not parameters:
        return
    gradients = [each.grad for each in parameters]
    kinds = [_NONE if g is None else _SPARSE if g.is_sparse else _DENSE for g in gradients]
    agreed = torch.tensor(kinds).to(parameters[0].device, non_blocking=True)
    dist.all_reduce(agreed, dist.ReduceOp.MAX, group)
    if min(kinds) != _DENSE:  # Otherwise the answer is known without waiting for the device.
        kinds = agreed.tolist()
    for parameter, gradient, kind in zip(parameters, gradients, kinds, strict=True):
        if kind == _NONE:
            continue
        if gradient is None:
            gradient = torch.zeros_like(parameter)
            gradient = gradient.to_sparse(1) if kind == _SPARSE else gradient
        elif kind == _DENSE:
            gradient = gradient.to_dense()
        dist.all_reduce(gradient.div_(dist.get_world_size(group)), group=group)
        parameter.grad = gradient


def regroups_gradients(part: nn.Module) -> bool:
    """Whether DDP has yet to regroup its gradients, on enough ranks for that to change a sum."""
    return (
        isinstance(part, DistributedDataParallel)
        and (part.static_graph or not part.find_unused_parameters)
        and not torch_private.has_regrouped(part)
        and part.process_group.size() > 2
    )
