"""Tensors that are not plain: sharded, wrapped or expanded ones, and those still on disk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainbus._common import torch_private


def is_shard(value: object) -> bool:
    return type(value).__name__ == "DTensor"


def is_on_disk(value: object) -> bool:
    """Whether this tensor's data is still on disk. See `Loadable` in `engine/protocols.py`."""
    return hasattr(type(value), "on_disk")


def is_wrapper(value: object) -> bool:
    """Whether this is a tensor that keeps its values in other tensors, as torchao's do."""
    is_subclass = type(value) is not Tensor and isinstance(value, Tensor)
    return is_subclass and torch_private.can_be_taken_apart(value) and not is_shard(value)  # type: ignore[arg-type]


def is_opaque(tensor: Tensor) -> bool:
    """Whether this is a subclass that has no memory, and does not say where its values are."""
    answers_itself = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if not answers_itself or is_on_disk(tensor) or torch_private.can_be_taken_apart(tensor):
        return False
    return bool(tensor.numel()) and not tensor.data_ptr()


def is_expanded(tensor: Tensor) -> bool:
    """Whether several of its elements are one place in memory, as after `expand`."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not plain or tensor.is_nested or tensor.is_contiguous():
        return False
    return any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def inner_tensors(wrapper: Tensor) -> dict[str, Tensor]:
    return torch_private.wrapper_parts(wrapper)[0]


def map_inner(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`change(tensor)`, or for a wrapper a new one around its changed inner tensors."""
    if not is_wrapper(tensor):
        return change(tensor)
    inner, settings = torch_private.wrapper_parts(tensor)
    inner = {name: map_inner(each, change) for name, each in inner.items()}
    return torch_private.wrapper_from(type(tensor), inner, settings, tensor.shape, tensor.stride())


def fill(tensor: Tensor, source: Tensor) -> None:
    """Copy `source` into `tensor` bit for bit, also into a wrapper or an expanded tensor."""
    if is_wrapper(tensor) and is_wrapper(source):
        for name, each in inner_tensors(source).items():
            fill(getattr(tensor, name), each)
        vars(tensor).update({k: v for k, v in vars(source).items() if not isinstance(v, Tensor)})
    elif is_expanded(tensor):
        once = tuple(slice(None if step else 1) for step in tensor.stride())
        tensor.detach()[once].copy_(source[once])
    else:
        tensor.detach().copy_(source)


def local_part(tensor: Any) -> Tensor:
    local: Tensor = tensor.detach().to_local() if is_shard(tensor) else tensor
    return local


def share_of(saved: Tensor, live: Any) -> Tensor:
    """This rank's share of a saved tensor, whole or sharded alike, laid out like `live`."""
    from torch.distributed.tensor import DTensor

    mesh, local = live.device_mesh, local_part(saved)
    for axis, placement in enumerate(() if is_shard(saved) else live.placements):
        if placement.is_shard():
            chunk = -(-local.shape[placement.dim] // mesh.size(axis))
            start = min(chunk * mesh.get_local_rank(axis), local.shape[placement.dim])
            local = local.narrow(
                placement.dim, start, min(chunk, local.shape[placement.dim] - start)
            )
    local = local.to(live.device, copy=True)
    return DTensor.from_local(local, mesh, live.placements, shape=live.shape, stride=live.stride())


def bytes_of(tensor: Tensor) -> Tensor:
    if is_wrapper(tensor):
        return torch.cat([bytes_of(each) for each in inner_tensors(tensor).values()])
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    flat = tensor.to_dense().resolve_conj().resolve_neg().flatten().contiguous()
    # A lone element counts as contiguous whatever its stride, which `view` then refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
