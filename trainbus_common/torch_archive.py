"""What `torch.save` writes, written in a third of its time.

Most of that time goes on asking each tensor and each number, in Python, what it might be. A
snapshot holds little but plain tensors on the host, and those are described here at once.
"""

import io
import pickle
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainbus_common import torch_private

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


class _NotPlain(Exception):
    """Only `torch.save` knows how to write this."""


class _Reference(tuple[Any, ...]):
    """How the pickle names a storage, whose bytes are a member of the archive."""

    __slots__ = ()


class _NoHooks:
    """Stands for an empty `OrderedDict`, which is slow to pickle. Each tensor needs its own."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.storages: dict[torch.UntypedStorage, _Reference] = {}

    @staticmethod
    def persistent_id(value: object) -> object:
        return value[:] if type(value) is _Reference else None

    def reducer_override(self, value: Any) -> Any:
        """Called for all but numbers, text and the built-in containers."""
        if type(value) is _NoHooks:
            return OrderedDict, ()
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
        if (reference := self.storages.get(storage)) is None:
            key, length = str(len(self.storages)), storage.nbytes() // value.itemsize
            reference = self.storages[storage] = _Reference(("storage", kind, key, "cpu", length))
        elif reference[1] is not kind:
            raise _NotPlain
        start, shape, stride = value.storage_offset(), tuple(value.shape), value.stride()
        return torch_private.REBUILD_TENSOR, (reference, start, shape, stride, False, _NoHooks())


def save(value: object, path: Path) -> None:
    pickler = _Pickler(pickled := io.BytesIO())
    try:
        if not torch_private.writes_archives_as_known():
            raise _NotPlain
        pickler.dump(value)
    except _NotPlain:
        return torch.save(value, path)
    with torch_private.archive_writer(path) as write:
        write("data.pkl", pickled.getvalue(), pickled.tell())
        for name, text in _NOTES.items():
            write(name, text, len(text))
        for storage, reference in pickler.storages.items():
            write(f"data/{reference[2]}", storage, storage.nbytes())
