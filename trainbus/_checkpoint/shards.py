"""The sharded tensors of a checkpoint, in a `torch.distributed.checkpoint` folder beside it.

The `.pt` file holds everything else, a reference in place of each sharded tensor, and a checksum of
each file in the folder. It is committed last, so it marks the whole checkpoint as complete.
"""

import io
import pickle
import secrets
import shutil
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainbus._common import aio, torch_private
from trainbus._common.platform import fsync
from trainbus._common.tensors import is_shard
from trainbus._common.trees import dotted, leaves, map_leaves

_written: Any = WeakIdKeyDictionary()
"""For the first tensor of each live snapshot, its shards' entry by the checkpoint's path."""


def write(path: Path, contents: Mapping[str, Any], group: dist.ProcessGroup) -> dict[str, Any]:
    """Write this rank's shards. Returns what belongs in `path`, once every rank has written.

    No rank may repeat a collective alone, though a caller may retry after an `OSError`. So this
    never raises one, and a second call for the same contents and path writes nothing.
    """
    tensors: dict[str, Any] = {}
    references: dict[int, object] = {}
    for where, value in leaves(contents):
        if is_shard(value) and id(value) not in references:  # Tied weights are written once.
            tensors[key := dotted(where)] = value
            references[id(value)] = {"sharded": key, "shape": [*value.shape], "dtype": value.dtype}
    rest = map_leaves(contents, lambda value: references.get(id(value), value))
    if not tensors:
        return dict(contents)
    done = _written.setdefault(next(iter(tensors.values())), {})
    if path not in done:
        done[path] = _write_together(path, tensors, group)
    return {**rest, "shards": done[path]}


def _write_together(
    path: Path, tensors: dict[str, Any], group: dist.ProcessGroup
) -> dict[str, Any]:
    """Write the shards. If any rank has a temporary error, all try again or all give up."""
    deadline = None
    while True:
        # A fresh name, since writing into the folder of a committed checkpoint would not be atomic.
        folder = path.with_name(gather(f"{path.stem}.{secrets.token_hex(4)}.shards", group)[0])
        sums, errors = _write_once(folder, tensors, group)
        deadline = deadline or time.monotonic() + aio.RETRY_SECONDS
        # torch reports a failed write as a RuntimeError.
        hopeless = time.monotonic() > deadline or not all(
            aio.may_pass(e) if isinstance(e, OSError) else isinstance(e, RuntimeError)
            for e in errors
        )
        reports = gather((sums, {f"{type(e).__name__}: {e}" for e in errors}, hopeless), group)
        causes = sorted({cause for _, found, _ in reports for cause in found})
        if not causes:
            return {
                "folder": folder.name,
                "crc32": {k: v for s, *_ in reports for k, v in s.items()},
            }
        shutil.rmtree(folder, ignore_errors=True)
        if any(hopeless for *_, hopeless in reports):
            raise RuntimeError(
                f"Could not write the shards of {path} ({'; '.join(causes)}). See that the disk "
                "has room, and that every rank can write to that folder."
            )
        time.sleep(0.5)


def _write_once(
    folder: Path, tensors: dict[str, Any], group: dist.ProcessGroup
) -> tuple[dict[str, int], list[BaseException]]:
    """The checksums of this rank's files, or what went wrong."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    rank = dist.get_rank(group)
    # To copy ahead, torch would use CUDA from this thread, although the tensors are on the host.
    writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
    try:
        save(tensors, storage_writer=writer, process_group=group)
        own = [file for file in folder.iterdir() if file.name.startswith(f"__{rank}_")]
        own += [folder / ".metadata"] if rank == 0 else []
        fsync(folder)
        return {file.name: _crc(file) for file in own}, []
    except CheckpointException as failed:  # torch raises it on every rank.
        return {}, [error for error, _ in failed.failures.values()]
    except OSError as error:
        return {}, [error]


def folder_of(path: Path, contents: Mapping[str, Any]) -> Path | None:
    """The folder of a checkpoint's shards, or None if it has none."""
    return path.with_name(contents["shards"]["folder"]) if "shards" in contents else None


def verify(path: Path, contents: Mapping[str, Any]) -> None:
    """Check the shards. An `OSError` means a disk error, and any other means damage."""
    if folder := folder_of(path, contents):
        for name, crc in contents["shards"]["crc32"].items():
            if not (folder / name).is_file() or _crc(folder / name) != crc:
                raise ValueError(f"{folder.name}/{name} is missing or fails its checksum")
        ShardReader(folder)  # A resume would refuse an index that cannot be unpickled.


def assemble(path: Path, contents: dict[str, Any], lazily: bool = False) -> dict[str, Any]:
    """The contents with whole tensors, however many ranks wrote them. Needs no process group."""
    folder = folder_of(path, contents)
    if folder is None:
        return contents
    reader = ShardReader(folder)
    tensors: dict[str, torch.Tensor] = {}

    def fetch(value: Any) -> Any:
        if not _is_reference(value):
            return value
        key, shape = value["sharded"], value["shape"]
        if key not in tensors:
            block = key, [0] * len(shape), shape
            tensors[key] = stored(reader, *block, value["dtype"]) if lazily else reader.read(*block)
        return tensors[key]

    whole: dict[str, Any] = map_leaves(contents, fetch, _is_reference)
    del whole["shards"]
    return whole


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"sharded", "shape", "dtype"}


def gather(value: Any, group: dist.ProcessGroup) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def _crc(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc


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
    __torch_function__ = torch_private.NO_TORCH_FUNCTION
    place: tuple[BlockReader, str, Sequence[int]]
    """Its reader, its key there, and the index of its first element."""

    def narrow(self, dim: int, start: Any, length: Any) -> Tensor:
        reader, key, first = self.place
        corner, shape = list(first), list(self.shape)
        corner[dim], shape[dim] = corner[dim] + start, length
        return stored(reader, key, corner, shape, self.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def read(value: object) -> object:
            if not isinstance(value, StoredTensor):
                return value
            reader, key, start = value.place
            return aio.retry(reader.read, key, start, value.shape)

        args, kwargs = map_leaves((args, kwargs or {}), read)
        return func(*args, **kwargs)


def stored(
    reader: BlockReader, key: str, start: Sequence[int], shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """A block as a `StoredTensor`. If torch cannot make one, the block is read now."""
    tensor = torch_private.tensor_without_storage(StoredTensor, shape, dtype)
    if not isinstance(tensor, StoredTensor):
        return reader.read(key, start, shape)
    tensor.place = reader, key, start
    return tensor


class _MetadataUnpickler(pickle.Unpickler):
    """The folder's index is a plain pickle. This admits the few harmless classes that one holds."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch.distributed.checkpoint.metadata":
            known = getattr(super().find_class(module, name), "__module__", None) == module
        elif module == "torch":
            known = name == "Size" or isinstance(getattr(torch, name, None), torch.dtype)
        else:
            known = (module.removesuffix("._local"), name) in {
                *torch_private.SHARD_INDEX_CLASSES,
                ("pathlib", "PosixPath"),
            }
        if not known or "." in name:
            raise pickle.UnpicklingError(f"The shards' index names {module}.{name}: refused.")
        return super().find_class(module, name)
