"""What `torch.save` writes, written in a fraction of its time.

Most of that time goes on pickling each tensor's description, which is the same in every save of a
run. So each description is pickled once and cached. A save pickles the rest, with a marker in the
place of each description, and then replaces the markers.
"""

import functools
import io
import pickle
import secrets
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainbus._common import torch_private

_STORAGE_CLASSES = {
    torch.float32: torch.FloatStorage,
    torch.float64: torch.DoubleStorage,
    torch.float16: torch.HalfStorage,
    torch.bfloat16: torch.BFloat16Storage,
    torch.int64: torch.LongStorage,
    torch.int32: torch.IntStorage,
    torch.int16: torch.ShortStorage,
    torch.int8: torch.CharStorage,
    torch.uint8: torch.ByteStorage,
    torch.bool: torch.BoolStorage,
}
_NOTES = {".format_version": "1", ".storage_alignment": "64", "byteorder": sys.byteorder}
_MARKER = secrets.randbits(128)
"""A number, since text would be pickled only once and then referred to."""


class _NotPlain(Exception):
    """Only `torch.save` knows how to write this."""


class _Outline(pickle.Pickler):
    """Pickles all but the tensors' descriptions, which it lists in their order."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.descriptions: list[bytes] = []
        self.storages: dict[torch.UntypedStorage, tuple[int, type]] = {}
        """Each one's number in the archive, and the class that it is loaded as."""

    def reducer_override(self, value: Any) -> Any:
        """Called for all but numbers, text and the built-in containers."""
        if type(value) is not Tensor:
            if isinstance(value, Tensor) or torch.is_storage(value):
                raise _NotPlain
            return NotImplemented
        kind = _STORAGE_CLASSES.get(value.dtype)
        if not (kind and value.is_cpu and value.layout is torch.strided) or (
            value.requires_grad or value.is_nested or value.is_neg() or vars(value)
        ):
            raise _NotPlain
        storage = value.untyped_storage()
        number, first_kind = self.storages.setdefault(storage, (len(self.storages), kind))
        if first_kind is not kind:
            raise _NotPlain
        length = storage.nbytes() // value.itemsize
        place = value.storage_offset(), value.shape, value.stride()
        self.descriptions.append(_description(number, kind, length, place))
        return torch_private.REBUILD_TENSOR, (_MARKER,)


@functools.lru_cache(maxsize=1 << 15)
def _description(number: int, kind: type, length: int, place: tuple[Any, ...]) -> bytes:
    """The pickled arguments with which torch rebuilds a tensor."""
    start, shape, stride = place
    storage = _pickled(("storage", kind, str(number), "cpu", length)) + pickle.BINPERSID
    others = map(_pickled, (start, tuple(shape), stride, False, OrderedDict()))
    return b"".join([pickle.MARK, storage, *others, pickle.TUPLE])


def _pickled(value: object) -> bytes:
    """As a piece of a larger pickle: with no header, no end and no entries in the memo."""
    pickler = pickle.Pickler(file := io.BytesIO(), protocol=2)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()[2:-1]


def save(value: object, path: Path) -> None:
    outline = _Outline(file := io.BytesIO())
    try:
        if not torch_private.writes_archives_as_known():
            raise _NotPlain
        outline.dump(value)
    except _NotPlain:
        return torch.save(value, path)
    pieces = file.getvalue().split(_pickled(_MARKER) + pickle.TUPLE1)
    whole = b"".join(map(bytes.__add__, pieces, [*outline.descriptions, b""]))
    with torch_private.archive_writer(path) as write:
        write("data.pkl", whole, len(whole))
        for name, text in _NOTES.items():
            write(name, text, len(text))
        for storage, (number, _) in outline.storages.items():
            write(f"data/{number}", storage, storage.nbytes())
