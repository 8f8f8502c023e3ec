"""Puts a run's unchanging tensors into files that checkpoints share, and repairs those files.

A tensor is taken from a shared file only if its bytes are the same. Any other tensor moves into a
new file once two saves in a row have found it unchanged. The first save has nothing to compare
with, so it shares all that no optimizer is known to train. A wrong guess costs only disk space.
"""

import hashlib
import time
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from trainbus._checkpoint import archive, frozen, shards
from trainbus._checkpoint.weights import without_optimizers
from trainbus._common import torch_private
from trainbus._common.tensors import bytes_of, is_shard
from trainbus._common.trees import leaves, map_leaves
from trainbus.sinks.checkpoints.store import WHOLE, Store
from trainbus.sinks.support.console import logger

PARTS = ("state", "scored", "subscribers")
SMALLEST_BYTES = 256
NEW_FILE_SHARE = 0.002
"""Unchanged tensors get a file when they come to this share of the state."""
IN_USE_SHARE = 0.1
"""A file is given up when less than this share of its bytes is still in use."""
RECHECK_SECONDS = 600.0
"""A file that looks unchanged is read and verified again after this long."""

Tensors = dict[str, Tensor]
"""Tensors by key, which is a hash of the contents."""


class Sharing:
    """Shares tensors for the writer of one attempt. With a sharded model, each rank has its own."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._files: dict[str, set[str]] | None = None
        """The keys in each file that is in use. None until the folder has been looked at."""
        self._checked: dict[str, tuple[object, float]] = {}
        self._seen: dict[int, set[str]] = {}
        """The keys at the last two steps that were saved."""

    def share(self, contents: Mapping[str, Any], group: ProcessGroup | None) -> Mapping[str, Any]:
        """Write the shared files, and return the contents with references in place of tensors.

        With a `group`, all ranks must call this. If a file cannot be written, its tensors stay in
        the contents, and writing the checkpoint then shows whether the disk has failed.
        """
        parts = {name: contents[name] for name in PARTS if name in contents}
        found = {id(each): each for _, each in leaves(parts) if isinstance(each, Tensor)}
        own = {i: each for i, each in found.items() if self._store.lock.held and _can_share(each)}
        keys = {identity: _key_of(tensor) for identity, tensor in own.items()}
        sharded = {i: each for i, each in found.items() if _is_large_shard(each)}
        if group is not None:
            pieces = {identity: _own_piece(each) for identity, each in sharded.items()}
            everyones = shards.gather([_key_of(piece) for piece in pieces.values()], group)
            for (identity, piece), *sums in zip(pieces.items(), *everyones, strict=True):
                if piece.numel():  # Its key changes with any rank's piece, so the ranks agree.
                    own[identity], keys[identity] = piece, _hash(f"{group.rank()} {sums}")

        tensors = {keys[identity]: tensor for identity, tensor in own.items()}
        try:
            homes = self._place(contents, tensors, keys)
        except OSError as error:
            logger.warning("Step %d is saved without a shared file: %s", contents["step"], error)
            homes = {}
        ties = {identity: number for number, identity in enumerate(found)}
        references = {
            identity: frozen.Reference(frozen=homes[key], key=key, tie=ties[identity])
            for identity, key in keys.items()
            if key in homes
        }
        stand_ins: dict[int, object] = {i: r for i, r in references.items() if i not in sharded}
        if group is not None:
            mine = [
                [(torch_private.shard_offsets(t), references.get(i))] * (i in own)
                for i, t in sharded.items()
            ]
            for identity, *by_rank in zip(sharded, *shards.gather(mine, group), strict=True):
                placed, shape = [p for each in by_rank for p in each], list(found[identity].shape)
                if all(reference for _, reference in placed):
                    stand_ins[identity] = frozen.Pieces(
                        pieces=placed, shape=shape, tie=ties[identity]
                    )
        if homes:
            self._files = {}
            for identity in stand_ins.keys() & keys.keys():
                self._files.setdefault(homes[keys[identity]], set()).add(keys[identity])
        if not stand_ins:
            return contents
        parts = map_leaves(parts, lambda value: stand_ins.get(id(value), value))
        return {**contents, **parts, "frozen": True}

    def _place(
        self, contents: Mapping[str, Any], tensors: Tensors, keys: Mapping[int, str]
    ) -> dict[str, str]:
        """The file of each key that is to be shared. `keys` are by the ids in `contents`."""
        earlier = [step for step in self._seen if step < contents["step"]][-1:]
        self._seen = {step: self._seen[step] for step in earlier} | {contents["step"]: {*tensors}}
        homes = self._in_old_files(tensors)
        if earlier:
            steady = self._seen[earlier[0]]
        else:
            steady = set() if homes else {keys[i] for i in _untrained(contents) & keys.keys()}
        new = {key: tensors[key] for key in tensors if key in steady and key not in homes}
        if _size(new.values()) > NEW_FILE_SHARE * _size(tensors.values()):
            name = f"frozen-{_hash(''.join(new))[:16]}.tensors"
            self._write(name, new)
            homes |= dict.fromkeys(new, name)
        return homes

    def _in_old_files(self, tensors: Tensors) -> dict[str, str]:
        """The existing file that has each key. A damaged file is written again."""
        if self._files is None:
            self._files = self._files_of_newest_checkpoint()
        homes: dict[str, str] = {}
        for name, keys in self._files.items():
            used = {key: tensor for key, tensor in tensors.items() if key in keys}
            if used and not self._is_whole(name, keys):
                path = self._store.folder / name
                logger.warning("%s is missing or damaged, and is written again.", path)
                self._write(name, used)
            if used and _size(used.values()) >= IN_USE_SHARE * self._stamp(name)[0]:
                homes |= dict.fromkeys(used, name)
        self._files = {name: keys for name, keys in self._files.items() if name in homes.values()}
        return homes

    def _files_of_newest_checkpoint(self) -> dict[str, set[str]]:
        newest = next(iter(self._store.files(WHOLE).values()), None)
        if newest is None or not frozen.needed_by(newest):
            return {}
        return frozen.keys_by_file(archive.read(archive.peek, newest))

    def _stamp(self, name: str) -> tuple[int, ...]:
        stat = (self._store.folder / name).stat()
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino

    def _is_whole(self, name: str, keys: set[str]) -> bool:
        path = self._store.folder / name
        if not path.exists():
            return False
        stamp, (known, at) = self._stamp(name), self._checked.get(name, (None, 0.0))
        if stamp != known or time.monotonic() - at > RECHECK_SECONDS:
            if not (frozen.is_whole(path) and keys <= archive.read(archive.peek, path).keys()):
                return False
            self._checked[name] = stamp, time.monotonic()
        return True

    def _write(self, name: str, tensors: Tensors) -> None:
        archive.write(self._store.folder / name, tensors)
        self._checked[name] = self._stamp(name), time.monotonic()


def _can_share(value: object) -> TypeGuard[Tensor]:
    if type(value) is not Tensor or value.is_quantized or value.is_nested:
        return False
    return value.is_cpu and value.layout is torch.strided and value.nbytes >= SMALLEST_BYTES


def _is_large_shard(tensor: Any) -> bool:
    return is_shard(tensor) and tensor.numel() >= SMALLEST_BYTES


def _own_piece(shard: Any) -> Tensor:
    """This rank's piece. It is empty on all replicas but the first."""
    places = zip(shard.placements, shard.device_mesh.get_coordinate(), strict=True)
    is_spare = any(placement.is_replicate() and index for placement, index in places)
    piece: Tensor = shard.to_local()
    return piece.new_empty(0) if is_spare else piece


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _key_of(tensor: Tensor) -> str:
    """Hash a tensor's layout and bytes. hashlib releases the GIL while it reads the bytes."""
    digest = hashlib.sha256(repr((tensor.dtype, tensor.shape, tensor.stride())).encode())
    digest.update(bytes_of(tensor).numpy().data)
    return digest.hexdigest()[:32]


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _untrained(contents: Mapping[str, Any]) -> set[int]:
    """The ids of all but the optimizers' state and the parameters that have such state."""
    state, trained = contents["state"], set()
    for optimizer, groups in contents["loop"].get("layout", {}).get("parameters", {}).items():
        saved = state.get(optimizer, {})
        for names, group in zip(groups, saved.get("param_groups", ()), strict=False):
            pairs = zip(names, group["params"], strict=False)
            trained |= {name for name, index in pairs if index in saved.get("state", ())}
    weights = {f"{m}.{key}": each for m in contents["modules"] for key, each in state[m].items()}
    rest = without_optimizers({**contents, "scored": {}})
    return {id(each) for _, each in leaves(rest)} - {id(weights.get(n)) for n in trained}
