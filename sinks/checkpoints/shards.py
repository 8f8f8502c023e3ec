"""The sharded tensors of a checkpoint, in a `torch.distributed.checkpoint` folder beside it.

The `.pt` file holds everything else, a reference in place of each sharded tensor, and a checksum of
each file in the folder. It is committed last, so it marks the whole checkpoint as complete.
"""

import secrets
import shutil
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from sinks.checkpoints import archive
from sinks.checkpoints.shard_reader import ShardReader, StoredTensor
from sinks.support import aio
from sinks.support.platform import fsync

_written: Any = WeakIdKeyDictionary()
"""For the first tensor of each live snapshot, its shards' entry by the checkpoint's path."""


def write(path: Path, contents: Mapping[str, Any], group: dist.ProcessGroup) -> dict[str, Any]:
    """Write this rank's shards. Returns what belongs in `path`, once every rank has written.

    No rank may repeat a collective alone, though a caller may retry after an `OSError`. So this
    never raises one, and a second call for the same contents and path writes nothing.
    """
    tensors: dict[str, Any] = {}
    keys: dict[int, str] = {}

    def refer(value: Any, where: str) -> Any:
        if type(value).__name__ != "DTensor":
            return value
        key = keys.setdefault(id(value), where)  # Tied weights are written once.
        tensors[key] = value
        return {"sharded": key, "shape": list(value.shape), "dtype": value.dtype}

    rest = archive.replace(dict(contents), refer)
    if not tensors:
        return dict(contents)
    done = _written.setdefault(next(iter(tensors.values())), {})
    if path not in done:
        done[path] = _write_together(path, tensors, group)
    return {**rest, "shards": done[path]}


def _write_together(
    path: Path, tensors: dict[str, Any], group: dist.ProcessGroup
) -> dict[str, Any]:
    """If any rank meets a passing error, all ranks try again, or all give up."""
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
    """An `OSError` means that the disk could not be read. Any other error means damage."""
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

    def fetch(value: Any, where: str) -> Any:
        if not _is_reference(value):
            return value
        key, shape = value["sharded"], value["shape"]
        if key not in tensors:
            block = key, [0] * len(shape), shape
            tensors[key] = (
                StoredTensor(reader, *block, value["dtype"]) if lazily else reader.read(*block)
            )
        return tensors[key]

    whole: dict[str, Any] = archive.replace(contents, fetch, _is_reference)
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
