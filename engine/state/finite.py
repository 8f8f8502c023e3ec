"""Checks that a snapshot's tensors are finite, since a ruined state must not replace a good one."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trainbus._common import torch_private
from trainbus._common.tensors import inner_tensors, is_opaque, is_wrapper, local_part

JOINED_BYTES = 2**15
"""Tensors up to this size are quicker to copy into one than to look at one by one."""
JOINED_AT_ONCE = 256


def all_finite(tensors: Iterable[Tensor]) -> bool:
    small = []
    for each in tensors:
        is_usual = type(each) is Tensor and each.dtype is torch.float32 and each.is_cpu
        if is_usual and each.layout is torch.strided and each.nbytes <= JOINED_BYTES:
            small.append(each)
        elif not is_finite(each):
            return False
    starts = range(0, len(small), JOINED_AT_ONCE)
    return all(is_finite(torch_private.joined(small[n : n + JOINED_AT_ONCE])) for n in starts)


def is_finite(tensor: Any) -> bool:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return True
    tensor = local_part(tensor)
    if is_wrapper(tensor):
        return all(map(is_finite, inner_tensors(tensor).values()))
    if is_opaque(tensor):
        return True
    if tensor.is_sparse:
        tensor = torch_private.sparse_parts(tensor)[1]
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() or tensor.layout is not torch.strided:
        return True
    if tensor.itemsize < 2:  # The 8-bit floats have no sum, and the 4-bit ones no NaN.
        return "float8" not in str(tensor.dtype) or is_finite(tensor.float())
    # A sum is the quickest look at every element, but a large one can overflow.
    return abs(tensor.sum().item()) < float("inf") or bool(tensor.isfinite().all())
