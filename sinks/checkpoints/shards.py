"""The sharded tensors of a checkpoint, in a `torch.distributed.checkpoint` folder beside it.

The `.pt` file holds everything else, a reference in place of each sharded tensor, and a checksum of
each file in the folder. It is committed last, so it marks the whole checkpoint as complete.
"""

import copy
import pickle
import secrets
import warnings
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from sinks.support.platform import fsync


def write(path: Path, contents: Mapping[str, Any], group: dist.ProcessGroup) -> dict[str, Any]:
    """Write this rank's shards. Returns what belongs in `path`, once every rank has written."""
    import torch.distributed.checkpoint as dcp

    tensors: dict[str, Any] = {}
    keys: dict[int, str] = {}

    def refer(value: Any, where: str) -> Any:
        if type(value).__name__ != "DTensor":
            return value
        key = keys.setdefault(id(value), where)  # Tied weights are written once.
        tensors[key] = value
        return {"sharded": key, "shape": list(value.shape), "dtype": value.dtype}

    rest = _replace(dict(contents), refer)
    # A fresh name, since writing into the folder of a committed checkpoint would not be atomic.
    name = _gather(f"{path.stem}.{secrets.token_hex(4)}.shards", group)[0]
    folder, rank = path.with_name(name), dist.get_rank(group)
    dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder), process_group=group)  # type: ignore[attr-defined]
    own = [*folder.glob(f"__{rank}_*"), *([folder / ".metadata"] if rank == 0 else [])]
    fsync(folder)
    sums = _gather({file.name: _crc(file) for file in own}, group)
    return {**rest, "shards": {"folder": name, "crc32": {k: v for s in sums for k, v in s.items()}}}


def folder_of(path: Path, contents: Mapping[str, Any]) -> Path | None:
    """The folder of a checkpoint's shards, or None if it has none."""
    return path.with_name(contents["shards"]["folder"]) if "shards" in contents else None


def verify(path: Path, contents: Mapping[str, Any]) -> None:
    if folder := folder_of(path, contents):
        for name, crc in contents["shards"]["crc32"].items():
            if not (folder / name).is_file() or _crc(folder / name) != crc:
                raise ValueError(f"{folder.name}/{name} is missing or fails its checksum")


def assemble(path: Path, contents: dict[str, Any]) -> dict[str, Any]:
    """The contents with whole tensors, however many ranks wrote them. Needs no process group."""
    folder = folder_of(path, contents)
    if folder is None:
        return contents
    import torch.distributed.checkpoint as dcp

    with (folder / ".metadata").open("rb") as file:  # Read here, since torch would hide an error.
        metadata = _MetadataUnpickler(file).load()

    class Reader(dcp.FileSystemReader):  # type: ignore[name-defined,misc]
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return metadata

    tensors: dict[str, torch.Tensor] = {}

    def allocate(value: Any, where: str) -> Any:
        if not _is_reference(value):
            return value
        empty = torch.empty(value["shape"], dtype=value["dtype"])
        return tensors.setdefault(value["sharded"], empty)

    whole: dict[str, Any] = _replace(contents, allocate)
    del whole["shards"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.load(tensors, storage_reader=Reader(folder), no_dist=True)  # type: ignore[attr-defined]
    return whole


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


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"sharded", "shape", "dtype"}


def _replace(value: Any, change: Callable[[Any, str], Any], where: str = "") -> Any:
    if type(value) in (list, tuple):
        return type(value)(_replace(each, change, f"{where}.{i}") for i, each in enumerate(value))
    if not isinstance(value, dict) or _is_reference(value):
        return change(value, where.lstrip("."))
    new = copy.copy(value)
    for key, each in value.items():
        new[key] = _replace(each, change, f"{where}.{key}")
    return new


def _gather(value: Any, group: dist.ProcessGroup) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def _crc(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc
