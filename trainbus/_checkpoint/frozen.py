"""Reading the shared files, which hold the tensors that several checkpoints have in common.

A shared file maps keys to tensors. A key is a hash of the tensor, so a checkpoint can never get
wrong values, even if another file has taken the shared file's name.
"""

import functools
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from torch import Tensor

from trainbus._checkpoint import archive, shards
from trainbus._checkpoint.shards import PieceReader
from trainbus._common.trees import leaves, map_leaves

NAME = r"frozen-[0-9a-f]{16}\.tensors"


class Reference(TypedDict):
    """Stands in a checkpoint in place of a tensor."""

    frozen: str
    """The shared file's name."""
    key: str
    tie: int
    """Tied tensors have the same number. Others are separate, even if their bytes are equal."""


class Pieces(TypedDict):
    """Stands in place of a sharded tensor. Each rank has put its piece into a file of its own."""

    pieces: list[tuple[list[int], Reference]]
    """Each piece, with the index of its first element."""
    shape: list[int]
    tie: int


def is_shared(path: str | Path) -> bool:
    return re.fullmatch(NAME, Path(path).name) is not None


def is_reference(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == Reference.__required_keys__


def keys_by_file(contents: Mapping[str, Any]) -> dict[str, set[str]]:
    """The tensors that a checkpoint takes from each shared file."""
    found: dict[str, set[str]] = {}
    for each in _references(contents) if "frozen" in contents else ():
        if not re.fullmatch(NAME, each["frozen"]):
            raise ValueError(f"{each['frozen']!r} is not the name of a shared file")
        found.setdefault(each["frozen"], set()).add(each["key"])
    return found


def _references(contents: Mapping[str, Any]) -> Iterator[Reference]:
    return (each for _, each in leaves(contents, is_reference) if is_reference(each))


def needed_by(path: Path) -> frozenset[str]:
    """The names of a checkpoint's shared files. It is cheap enough to ask beside training."""
    stat = path.stat()
    return _names_in(path, stat.st_size, stat.st_mtime_ns)


@functools.lru_cache(maxsize=1 << 14)
def _names_in(path: Path, size: int, changed: int) -> frozenset[str]:
    """Find the shared files' names in the pickle's bytes, since unpickling would hold the GIL."""

    def search(path: Path) -> list[bytes]:
        with zipfile.ZipFile(path) as members:
            name = next(name for name in members.namelist() if name.endswith("/data.pkl"))
            return re.findall(NAME.encode(), members.read(name))

    try:
        return frozenset(name.decode() for name in archive.read(search, path))
    except Exception as error:
        if not archive.means_damage(error):
            raise
        return frozenset()


def is_whole(path: Path) -> bool:
    """Whether a shared file is there and passes its checksums. An I/O error is raised."""
    try:
        archive.read(archive.check, path)
    except Exception as error:
        if not (archive.means_damage(error) or isinstance(error, FileNotFoundError)):
            raise
        return False
    return True


def verify(path: Path, contents: Mapping[str, Any]) -> None:
    """Check the shared files. An `OSError` means a disk error, and any other means damage."""
    for name, keys in keys_by_file(contents).items():
        file = path.with_name(name)
        if not file.is_file():
            raise ValueError(f"its shared file {name} is missing, and belongs beside it")
        if not is_whole(file):
            raise ValueError(f"its shared file {name} fails its checksum")
        if not keys <= archive.peek(file).keys():
            raise ValueError(f"its shared file {name} lacks some of its tensors")


def assemble(path: Path, contents: dict[str, Any], lazily: bool = False) -> dict[str, Any]:
    """The contents with their tensors. With `lazily`, a sharded one is read as it is used."""
    if "frozen" not in contents:
        return contents
    stored: dict[str, Tensor] = {}
    # A failed read of a mapped file kills the process, so files are mapped only to spare each rank
    # the others' shards.
    maps = lazily and any(
        _stands_in(each) and "pieces" in each for _, each in leaves(contents, _stands_in)
    )
    for file in map(path.with_name, keys_by_file(contents)):
        stored |= archive.peek(file) if maps else archive.load(file)
    handed_out: set[str] = set()
    ties: dict[int, Tensor] = {}

    def build(value: Any) -> Tensor:
        if is_reference(value):
            key = value["key"]
            tensor = stored[key].clone() if maps or key in handed_out else stored[key]
            handed_out.add(key)
            return tensor
        reader = PieceReader([(start, stored[each["key"]]) for start, each in value["pieces"]])
        block = "", [0] * len(value["shape"]), value["shape"]
        dtype = stored[value["pieces"][0][1]["key"]].dtype
        return shards.stored(reader, *block, dtype) if lazily else reader.read(*block)

    def fetch(value: Any) -> Any:
        if not _stands_in(value):
            return value
        if value["tie"] not in ties:
            ties[value["tie"]] = build(value)
        return ties[value["tie"]]

    whole: dict[str, Any] = map_leaves(contents, fetch, _stands_in)
    del whole["frozen"]
    return whole


def _stands_in(value: object) -> bool:
    kinds = (Reference.__required_keys__, Pieces.__required_keys__)
    return isinstance(value, dict) and value.keys() in kinds
