"""Copies a consistent state to the host, and blocks the loop as briefly as is safe.

A parameter or moment on the CPU gets a copy-on-write clone, which takes microseconds and keeps its
values whatever is written to the original. The bytes are then copied out of the clone in the
background. A CUDA tensor is copied in stream order. Anything else is copied at once.
"""

import functools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainbus._checkpoint import schema, wrappers
from trainbus._checkpoint.schema import SCALARS
from trainbus._common import torch_private
from trainbus._common.tensors import is_on_disk, is_opaque, is_shard, is_wrapper, local_part
from trainbus.engine.runtime.device import Device, Wait

SMALL_BYTES = 4096
"""Up to this size, a plain clone is as quick as a lazy one."""

_UNSAFE = (
    "could not be loaded safely. Keep to tensors, arrays, numbers, text, None, lists, tuples, sets "
    "and dicts in its state."
)


class Unsavable(TypeError):
    def __init__(self, value: object, reason: str = _UNSAFE) -> None:
        self.kind, self.path, self._reason = type(value).__name__, "", reason

    def __str__(self) -> str:
        return f"Cannot save {self.path.lstrip('.')}: a {self.kind} {self._reason}"


class Copy:
    """One copy of some state. Build it on the thread that owns the state; `complete` it on any.

    Without `buffers`, everything is cloned at once. Only the storage of the `fixed` tensors may be
    cloned lazily, since torch crashes when a copy-on-write tensor is resized.
    """

    def __init__(
        self, buffers: "Buffers | None" = None, lazy: bool = False, fixed: Iterable[Tensor] = ()
    ) -> None:
        self._buffers, self._lazy = buffers, lazy
        self._seen: dict[tuple[torch.UntypedStorage, object], list[tuple[Tensor, Tensor]]] = {}
        """The tensors that start at each place in a storage, with their copies."""
        self._unread_fixed = fixed
        self.shared: list[Tensor] = []
        """The originals of the lazy clones."""
        self._clones: list[Tensor] = []
        self._streamed: list[tuple[Tensor, Tensor]] = []
        self.shards: dict[int, Any] = {}
        """The layout of each copied DTensor, by the id of its local part."""
        self.seconds_at_once, self.nbytes = 0.0, 0

    @functools.cached_property
    def _fixed(self) -> set[torch.UntypedStorage]:
        """The storages of the `fixed` tensors, found only when a large CPU tensor is copied."""
        local = map(local_part, self._unread_fixed)
        return {each.untyped_storage() for each in local if _is_plain(each)}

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
        if kind in SCALARS or (kind is bytes and value):
            return value
        if kind in (dict, OrderedDict, Counter):
            copy: Any = kind()
            for key, item in value.items():
                try:
                    if type(key) not in SCALARS:
                        key = self._take(key)
                    if type(item) is Tensor:
                        copy[key] = self._tensor(item)
                    else:
                        copy[key] = item if type(item) in SCALARS else self._take(item)
                except Unsavable as error:
                    error.path = f".{key}{error.path}"
                    raise
            if kind is OrderedDict:  # The versions are fresh from each state_dict().
                torch_private.set_module_versions(copy, torch_private.module_versions(value))
            return copy
        if kind in (list, tuple, set):
            return kind([item if type(item) in SCALARS else self._take(item) for item in value])
        if is_shard(value):
            if is_wrapper(local := value.to_local()):
                raise Unsavable(local, "cannot be saved in shards. Shard only plain tensors.")
            return self._shard(value)
        if is_on_disk(value):
            return self._tensor(value)
        if is_wrapper(value):
            return self._take(wrappers.encode(value))
        if isinstance(value, Tensor) and is_opaque(value):
            raise Unsavable(value, "hides its values. Give its class a __tensor_flatten__ method.")
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return self._take(schema.encode_array(value))
        if isinstance(value, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(value):
            return self._take(value.detach())
        if isinstance(value, np.generic) and type(value.item()) in SCALARS:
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
        same_start = self._seen.setdefault((storage, tensor.storage_offset()), [])
        for other, copy in same_start:
            if _view_of(other) == _view_of(tensor):
                return copy
        self.nbytes += tensor.nbytes
        copy = self._copy(tensor, storage)
        same_start.append((tensor, copy))
        return copy

    def _copy(self, tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
        if self._buffers is None:
            return tensor.to("cpu", copy=True)
        if tensor.is_cpu and tensor.nbytes <= SMALL_BYTES:
            return tensor.clone()
        if not tensor.nbytes:  # In a slab it would share an address, which torch.save refuses.
            return torch.empty_like(tensor, device="cpu")
        if self._buffers.device.streams(tensor):
            buffer = self._buffers.take(tensor)
            self._streamed.append((buffer, tensor))
            return buffer
        # Storage that is not resizable came from torch.load or is shared with NumPy. A lazy clone
        # of loaded storage segfaults on the next write, and a lazy clone of NumPy's misses writes.
        fixed = storage in self._fixed
        lazily = self._lazy and fixed and tensor.is_cpu and storage.resizable()
        if lazily and (clone := torch_private.lazy_clone(tensor)) is not None:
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

    @property
    def needs_the_copier(self) -> bool:
        return bool(self._clones or self._streamed)

    def complete(self) -> None:
        assert self._buffers is not None
        for clone in self._clones:
            # Pointing the clone at its buffer lets go of the shared storage, so the next write to
            # the original need not copy it.
            clone.data = self._buffers.take(clone).copy_(clone)
        self._arrive()
        self._seen, self._streamed, self._unread_fixed = {}, [], ()
        vars(self).pop("_fixed", None)


class _NoCopy(Copy):
    def _tensor(self, tensor: Tensor) -> Tensor:
        return tensor

    def _shard(self, shard: Any) -> Any:
        return shard


class _WithShards(Copy):
    def _shard(self, shard: Any) -> Any:
        return shard.detach().to("cpu", copy=True)


def loadable_copy(value: object, path: str) -> Any:
    """A copy on the host that this process can load again: a DTensor stays one."""
    return _WithShards().take(value, path)


def savable(value: object, path: str) -> Any:
    """Return `value` as it would be saved, without copying its tensors. Raises `Unsavable`."""
    return _NoCopy().take(value, path)


def _view_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.is_conj(), tensor.shape, tensor.stride()


def _is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter)
    return plain and tensor.layout is torch.strided and tensor.is_cpu


ALIGNMENT = 64


class Buffers:
    """Hands out the last snapshot's buffers again, since fresh memory is many times slower."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._spare: dict[object, list[Tensor]] = {}
        self._used: dict[object, list[Tensor]] = defaultdict(list)
        self.unpinned: list[tuple[Tensor, Tensor]] = []
        """Buffers that have no memory until `pin` is called, each with the layout that it needs."""

    def recycle(self) -> None:
        """Begin a snapshot. Buffers that the last one had no use for are freed."""
        self._spare, self._used = self._used, defaultdict(list)
        for buffers in self._spare.values():
            buffers.reverse()

    def take(self, like: Tensor) -> Tensor:
        streamed = self.device.streams(like)
        key = like.shape, like.stride(), like.dtype, streamed
        if spare := self._spare.get(key):
            buffer = spare.pop()
        elif streamed:
            buffer = torch.empty(0, dtype=like.dtype, device="cpu")
            self.unpinned.append((buffer, torch.empty_like(like, device="meta")))
        else:
            buffer = torch.empty_like(like, device="cpu")
        self._used[key].append(buffer)
        return buffer

    def reserve(self, likes: Iterable[Tensor]) -> None:
        """Allocate and touch memory ahead of the first snapshot, which then meets no page fault."""
        for like in likes:
            self.take(like).zero_()
        self.pin()

    def pin(self) -> None:
        """Cut the new buffers from a few pinned slabs. It takes about a second a gigabyte."""
        waiting, self.unpinned = self.unpinned, []
        sizes = [-(-like.nbytes // ALIGNMENT) * ALIGNMENT for _, like in waiting]
        for size, places in plan_slabs(sizes):
            slab = self.device.host_buffer(torch.empty(size, dtype=torch.uint8, device="meta"))
            memory = slab.untyped_storage()
            for index, start in places:
                # A storage of its own, or torch.save would write the whole slab for each.
                buffer, like = waiting[index]
                buffer.set_(memory[start : start + like.nbytes], 0, like.shape, like.stride())


Slab = tuple[int, list[tuple[int, int]]]
"""A slab's size in bytes, and the index and offset of each piece in it."""


def plan_slabs(sizes: Sequence[int]) -> list[Slab]:
    """Pack pieces into slabs whose sizes are powers of two, since torch rounds up to those.

    Each slab is the largest that the remaining pieces nearly fill, or else the fullest.
    """
    left, little = sorted(range(len(sizes)), key=lambda index: -sizes[index]), sum(sizes) / 50
    slabs: list[Slab] = []
    while left:
        size, tries = _round_up(sum(sizes[index] for index in left)), []
        while size >= max(sizes[left[0]], 1):
            places, used = [], 0
            for index in left:
                if used + sizes[index] <= size:
                    places.append((index, used))
                    used += sizes[index]
            tries.append((1 if size - used <= little else used / size, (size, places)))
            size //= 2
        slabs.append(max(tries, key=lambda each: each[0])[1])
        placed = {index for index, _ in slabs[-1][1]}
        left = [index for index in left if index not in placed]
    return slabs


def _round_up(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
