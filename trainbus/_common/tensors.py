"""Tensors that are not plain: sharded ones, and those that are still on disk."""

from typing import Any

import torch
from torch import Tensor


def is_shard(value: object) -> bool:
    return type(value).__name__ == "DTensor"


def is_on_disk(value: object) -> bool:
    """Whether this is one of the tensors that `LoadableLazily` describes."""
    return hasattr(type(value), "on_disk")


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
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    return tensor.to_dense().resolve_conj().resolve_neg().flatten().contiguous().view(torch.uint8)
