"""Reading any part of a tensor out of a `torch.distributed.checkpoint` folder, with no group."""

import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sinks.support import aio


class BlockReader(Protocol):
    def read(self, key: str, start: Sequence[int], shape: Sequence[int]) -> Tensor: ...


class ShardReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = _MetadataUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load()

    def read(self, key: str, start: Sequence[int], shape: Sequence[int]) -> Tensor:
        """The block of this shape that begins at `start`. Only pieces that overlap it are read."""
        from torch.distributed.checkpoint.metadata import MetadataIndex

        entry = self._index.state_dict_metadata[key]
        block = torch.empty(tuple(shape), dtype=entry.properties.dtype, device="cpu")
        for chunk in entry.chunks:
            if (overlap := _overlap(start, shape, chunk.offsets, chunk.sizes)) is not None:
                place = self._index.storage_data[MetadataIndex(key, chunk.offsets)]
                with (self._folder / place.relative_path).open("rb") as file:
                    file.seek(place.offset)
                    data = io.BytesIO(file.read(place.length))  # torch would hide an I/O error.
                piece = torch.load(data, map_location="cpu", weights_only=True)
                block[_slices(overlap, start)] = piece[_slices(overlap, chunk.offsets)]
        return block


class PieceReader:
    """One tensor, from pieces that are at hand: each with the index of its first element."""

    def __init__(self, pieces: Sequence[tuple[Sequence[int], Tensor]]) -> None:
        self._pieces = pieces

    def read(self, key: str, start: Sequence[int], shape: Sequence[int]) -> Tensor:
        block = self._pieces[0][1].new_empty(tuple(shape))
        for offsets, piece in self._pieces:
            if overlap := _overlap(start, shape, offsets, piece.shape):
                block[_slices(overlap, start)] = piece[_slices(overlap, offsets)]
        return block


def _slices(spans: Sequence[tuple[int, int]], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (a, b), at in zip(spans, origin, strict=True))


def _overlap(*starts_and_shapes: Sequence[int]) -> list[tuple[int, int]] | None:
    """What two blocks have in common in each dimension, or None if they do not meet."""
    spans = [(max(a, b), min(a + m, b + n)) for a, m, b, n in zip(*starts_and_shapes, strict=True)]
    return spans if all(first < end for first, end in spans) else None


class StoredTensor(Tensor):
    """A tensor that stays on disk. `narrow` gives another, and any other operation reads it."""

    on_disk = True
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any,
        reader: BlockReader,
        key: str,
        start: Sequence[int],
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> "StoredTensor":
        tensor: StoredTensor = Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=torch.device("cpu")
        )
        return tensor

    def __init__(self, reader: BlockReader, key: str, start: Sequence[int], *_: object) -> None:
        self._reader, self._key, self._start = reader, key, start

    def narrow(self, dim: int, start: Any, length: Any) -> "StoredTensor":
        corner, shape = list(self._start), list(self.shape)
        corner[dim], shape[dim] = corner[dim] + start, length
        return StoredTensor(self._reader, self._key, corner, shape, self.dtype)

    def _read(self) -> Tensor:
        return aio.retry(self._reader.read, self._key, self._start, self.shape)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._read, (args, kwargs or {}))
        return func(*args, **kwargs)


class _MetadataUnpickler(pickle.Unpickler):
    """The folder's index is a plain pickle. This admits the few harmless classes that one holds."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch.distributed.checkpoint.metadata":
            known = getattr(super().find_class(module, name), "__module__", None) == module
        elif module == "torch":
            known = name == "Size" or isinstance(getattr(torch, name, None), torch.dtype)
        else:
            known = (module.removesuffix("._local"), name) in {
                ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
                ("torch.serialization", "_get_layout"),
                ("pathlib", "PosixPath"),
            }
        if not known or "." in name:
            raise pickle.UnpicklingError(f"The shards' index names {module}.{name}: refused.")
        return super().find_class(module, name)
