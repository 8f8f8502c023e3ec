"""Taking apart what is not a plain tensor, so that its tensors can be uploaded like any other."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

Send = Callable[[Tensor], Tensor]


def move_parts(leaf: object, send: Send) -> Tensor | PackedSequence | None:
    """A host tensor, dense or sparse, or a PackedSequence, with `send` applied to its dense parts.

    None for anything else.
    """
    if isinstance(leaf, PackedSequence) and leaf.data.is_cpu:
        orders = [each if each is None else send(each) for each in leaf[2:]]
        return type(leaf)(send(leaf.data), leaf.batch_sizes, *orders)
    if not isinstance(leaf, Tensor) or not leaf.is_cpu:
        return None
    if leaf.layout is torch.strided:
        return send(leaf)
    if leaf.requires_grad:
        return None
    if leaf.layout is torch.sparse_coo:
        indices, values = send(leaf._indices()), send(leaf._values())
        return torch.sparse_coo_tensor(
            indices,
            values,
            leaf.shape,
            device=values.device,
            is_coalesced=leaf.is_coalesced(),
            check_invariants=False,
        )
    if leaf.layout in (torch.sparse_csr, torch.sparse_bsr):
        starts, indices = leaf.crow_indices(), leaf.col_indices()
    elif leaf.layout in (torch.sparse_csc, torch.sparse_bsc):
        starts, indices = leaf.ccol_indices(), leaf.row_indices()
    else:
        return None
    starts, indices, values = send(starts), send(indices), send(leaf.values())
    return torch.sparse_compressed_tensor(
        starts,
        indices,
        values,
        leaf.shape,
        layout=leaf.layout,
        device=values.device,
        check_invariants=False,
    )


def move_object(value: Any, where: torch.device, send: Send) -> Any:
    """`value.to(where)`, in which `send` makes each copy of a host tensor to that device."""
    with _Redirect(where, send):
        return value.to(where)


class _Redirect(TorchFunctionMode):
    def __init__(self, where: torch.device, send: Send) -> None:
        self._names, self._send = (str(where), where.type), send

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.to and args[0].is_cpu:
            target = args[1] if len(args) > 1 else kwargs.get("device")
            if isinstance(target, str | torch.device) and str(target) in self._names:
                args = (self._send(args[0]), *args[1:])
        return function(*args, **kwargs)
