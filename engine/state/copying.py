"""Copies state to the host so that it cannot tear, holding the loop as briefly as is safe.

A parameter or moment on the CPU gets a copy-on-write clone, which takes microseconds and keeps its
values whatever is written to the original. The bytes are then copied out of the clone in the
background. A CUDA tensor is copied in stream order. Anything else is copied at once.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine import arrays
from engine.runtime import parallel
from engine.runtime.device import Wait
from engine.state.buffers import Buffers

LAZY_CLONE_TESTED = (2, 11) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 14)
"""`Tensor._lazy_clone` is private to torch, so it is used only where the tests have passed."""

SMALL_BYTES = 4096
"""Up to this size, a plain clone is as quick as a lazy one."""

_PLAIN = {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size}


class Unsavable(TypeError):
    def __init__(self, value: object) -> None:
        self.kind, self.path = type(value).__name__, ""

    def __str__(self) -> str:
        return (
            f"Cannot save {self.path.lstrip('.')}: a {self.kind} could not be loaded safely. Keep "
            "to tensors, arrays, numbers, text, None, lists, tuples, sets and dicts in its state."
        )


class Copy:
    """One copy of some state. Build it on the thread that owns the state; `complete` it on any.

    Without `buffers`, everything is cloned at once. Only the storage of the `fixed` tensors may be
    cloned lazily, since torch crashes when a tensor that shares its storage so is resized.
    """

    def __init__(
        self, buffers: Buffers | None = None, lazy: bool = False, fixed: Iterable[Tensor] = ()
    ) -> None:
        self._buffers, self._lazy = buffers, lazy and LAZY_CLONE_TESTED
        self._seen: dict[tuple[object, ...], Tensor] = {}
        self._storages = [
            each.untyped_storage() for each in map(local_part, fixed) if _is_plain(each)
        ]
        """Kept alive, so that their ids stay their own."""
        self._fixed = set(map(id, self._storages))
        self.shared: list[Tensor] = []
        """The originals of the lazy clones."""
        self._clones: list[Tensor] = []
        self._streamed: list[tuple[Tensor, Tensor]] = []
        self.shards: dict[int, Any] = {}
        """The layout of each copied DTensor, by the id of its local part."""
        self.seconds_at_once, self.nbytes = 0.0, 0

    def take(self, value: Any, path: str = "") -> Any:
        """The same structure, with copies that are complete once `complete` has returned."""
        try:
            return self._take(value)
        except Unsavable as error:
            error.path = path + error.path
            raise error from None

    def _take(self, value: Any) -> Any:
        kind = type(value)
        if kind is Tensor:
            return self._tensor(value)
        if kind in _PLAIN or (kind is bytes and value):
            return value
        if kind in (dict, OrderedDict, Counter):
            copy: Any = kind()
            for key, item in value.items():
                try:
                    if type(key) not in _PLAIN:
                        key = self._take(key)
                    if type(item) is Tensor:
                        copy[key] = self._tensor(item)
                    else:
                        copy[key] = item if type(item) in _PLAIN else self._take(item)
                except Unsavable as error:
                    error.path = f".{key}{error.path}"
                    raise
            if hasattr(value, "_metadata"):  # Module versions: fresh from each state_dict().
                copy._metadata = value._metadata
            return copy
        if kind in (list, tuple, set):
            return kind([item if type(item) in _PLAIN else self._take(item) for item in value])
        if parallel.is_shard(value):
            return self._shard(value)
        if parallel.is_on_disk(value):
            return self._tensor(value)
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return self._take(arrays.encode(value))
        if isinstance(value, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(value):
            return self._take(value.detach())
        if isinstance(value, np.generic) and type(value.item()) in _PLAIN:
            return value.item()
        if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value):
            return self._tensor(value.as_subclass(Tensor))
        raise Unsavable(value)

    def _shard(self, shard: Any) -> Tensor:
        local = self._tensor(shard.to_local())
        self.shards[id(local)] = (shard.device_mesh, shard.placements, shard.shape, shard.stride())
        return local

    def _tensor(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            tensor = tensor.detach()
        if tensor.layout is not torch.strided or tensor.is_quantized:
            return tensor.to("cpu", copy=True)
        # Tied weights are distinct objects over one storage. They get one copy, and stay tied.
        storage = tensor.untyped_storage()
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        key = id(storage), tensor.dtype, tensor.is_conj(), place
        copy = self._seen.get(key)
        if copy is None:
            self._storages.append(storage)
            self.nbytes += tensor.nbytes
            copy = self._seen[key] = self._copy(tensor, storage)
        return copy

    def _copy(self, tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
        if self._buffers is None:
            return tensor.to("cpu", copy=True)
        if tensor.is_cpu and tensor.nbytes <= SMALL_BYTES:
            return tensor.clone()
        if self._buffers.device.streams(tensor):
            buffer = self._buffers.take(tensor)
            self._streamed.append((buffer, tensor))
            return buffer
        # Storage that is not resizable came from torch.load or is shared with NumPy. A lazy clone
        # of the first segfaults on the next write, and one of the second misses writes.
        fixed = id(storage) in self._fixed
        if self._lazy and fixed and tensor.is_cpu and storage.resizable():
            try:
                clone: Tensor = tensor._lazy_clone()
            except RuntimeError:
                pass  # Shared or pinned memory.
            else:
                self._clones.append(clone)
                self.shared.append(tensor)
                return clone
        start = perf_counter()
        buffer = self._buffers.take(tensor).copy_(tensor)
        if fixed:
            self.seconds_at_once += perf_counter() - start
        return buffer

    def launch(self, untouched: Collection[int] = ()) -> Wait:
        """Queue the device's copies. Returns the wait that must precede the next update.

        `untouched` holds the ids of the storages that nothing writes to before that update.
        """
        assert self._buffers is not None
        before_update, self._arrive = self._buffers.device.copy_out(
            [pair for pair in self._streamed if id(pair[1].untyped_storage()) not in untouched],
            [pair for pair in self._streamed if id(pair[1].untyped_storage()) in untouched],
        )
        return before_update

    def complete(self) -> None:
        assert self._buffers is not None
        for clone in self._clones:
            # Pointing the clone at its buffer lets go of the shared storage, so the next write to
            # the original need not copy it.
            clone.data = self._buffers.take(clone).copy_(clone)
        self._arrive()
        self._seen, self._storages, self._streamed = {}, [], []


class _NoCopy(Copy):
    def _tensor(self, tensor: Tensor) -> Tensor:
        return tensor

    def _shard(self, shard: Any) -> Any:
        return shard


def savable(value: object, path: str) -> Any:
    """The form in which `value` would be saved, around its own tensors. Raises `Unsavable`."""
    return _NoCopy().take(value, path)


def local_part(tensor: Any) -> Tensor:
    local: Tensor = tensor.detach().to_local() if parallel.is_shard(tensor) else tensor
    return local


def _is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter)
    return plain and tensor.layout is torch.strided and tensor.is_cpu


def is_finite(tensor: Any) -> bool:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return True
    if parallel.is_shard(tensor):
        tensor = tensor.to_local()
    if tensor.is_sparse:
        tensor = tensor._values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() or tensor.layout is not torch.strided:
        return True
    if tensor.itemsize < 2:  # The 8-bit floats have no sum, and the 4-bit ones no NaN.
        return "float8" not in str(tensor.dtype) or is_finite(tensor.float())
    # A sum is the quickest look at every element, but a large one can overflow.
    return abs(tensor.sum().item()) < float("inf") or bool(tensor.isfinite().all())
