"""Tells whether anything in a dataset has changed, by a checksum of all that it refers to."""

import functools
import pickle
import types
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainbus._common import torch_private
from trainbus._common.tensors import bytes_of
from trainbus.engine.data.search import is_installed, is_users, references
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.checksums import checksum

QUICK, PATIENT = 2**26, 2**31
"""Limits on reading, in bytes of arrays. `QUICK` takes about as long as starting workers does."""
_PICKLED_BYTE, _OBJECT = 16, 4000
"""The time to read a pickled byte and an object, each in bytes of an array."""
_SCALARS = (bool, int, float, str)
_PLUMBING = ("_thread", "threading", "queue", "multiprocessing")


class Outline(NamedTuple):
    checksum: int
    is_whole: bool
    """False if there is something that cannot be read, such as an open file or shared memory."""


def outline_of(value: object, limit: int, samples_arrays: bool = False) -> Outline | None:
    """Checksum all that a value refers to, except random generators. None if over `limit`."""
    total = _Total(limit)
    try:
        _Reader(total, samples_arrays).dump(value)
    except Exception:  # Reading runs the code of whichever libraries the dataset uses.
        return None
    return Outline(total.checksum, total.is_whole)


class _Total:
    def __init__(self, limit: int) -> None:
        self.checksum, self.is_whole, self._left = 0, True, limit

    def write(self, data: bytes) -> None:
        self.spend(len(data) * _PICKLED_BYTE)
        self.checksum = zlib.crc32(data, self.checksum)

    def spend(self, cost: int) -> None:
        self._left -= cost
        if self._left < 0:
            raise OverflowError


class _Reader(pickle.Pickler):
    """Walks an object. pickle reads plain containers in C, and hands all else to this class."""

    def __init__(self, total: _Total, samples_arrays: bool) -> None:
        super().__init__(total, protocol=5)
        self._total, self._samples_arrays = total, samples_arrays

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        self._total.spend(_OBJECT)
        return tuple, (), [self._contents(value)]  # As a state, the contents may refer to `value`.

    def _contents(self, value: Any) -> object:
        kind = type(value)
        if kind is types.FunctionType:
            return _of_function(value)
        if issubclass(kind, type | types.ModuleType):
            return _of_namespace(value)
        if issubclass(kind, rng.Generator) or _is_a_lock_or_queue(kind):
            return kind
        if issubclass(kind, Tensor) and not value.is_cpu:
            return id(value), 0 if value.is_inference() else torch_private.write_count(value)
        if issubclass(kind, np.memmap) or kind.__module__.startswith("multiprocessing"):
            return self._unreadable(value)
        if issubclass(kind, np.ndarray) or _is_dense(value):
            return self._of_array(value), getattr(value, "__dict__", None)
        if kind in (property, staticmethod, classmethod):
            return getattr(value, "fget", None) or getattr(value, "__func__", None)
        if kind is functools.cached_property:
            return value.func
        if hasattr(kind, "cache_info"):
            return value.cache_info().currsize, value.__wrapped__
        if is_users(str(getattr(getattr(kind, "__getstate__", None), "__module__", "builtins"))):
            return kind, object.__getstate__(value)  # The user's method may leave things out.
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            return self._unreadable(value)
        return kind, reduced[:3], [list(each or ()) for each in reduced[3:5]]

    def _of_array(self, array: Any) -> object:
        if self._samples_arrays:
            return array.shape, checksum(array)
        self._total.spend(array.nbytes)
        if isinstance(array, Tensor):
            return array.shape, str(array.dtype), zlib.crc32(bytes_of(array).numpy().data)
        if array.dtype.hasobject:
            return array.tolist()
        flat = np.ascontiguousarray(array).reshape(-1)
        return array.shape, array.dtype.str, zlib.crc32(flat.view(np.uint8).data)

    def _unreadable(self, value: object) -> object:
        self._total.is_whole = False
        return id(value)


def _of_function(function: types.FunctionType) -> object:
    code, scope = function.__code__, function.__globals__
    named = code.co_names if is_installed(str(function.__module__)) else ()
    settings = [scope[x] for x in named if type(scope.get(x)) in (*_SCALARS, np.ndarray, Tensor)]
    constants = [each for each in code.co_consts if type(each) in _SCALARS]
    text = code.co_qualname, code.co_firstlineno, code.co_code, code.co_names, constants
    return text, settings, list(references(function))


def _of_namespace(holder: type | types.ModuleType) -> object:
    """The members of a class or a module. For Python's, torch's and NumPy's, only the name."""
    if isinstance(holder, type):
        name = str(holder.__module__)
        is_read, bases = is_users(name) or is_installed(name), holder.__bases__
    else:
        is_read, bases = is_users(holder.__name__), ()
    members = {
        key: each
        for key, each in (vars(holder).copy().items() if is_read else ())
        if type(each) is types.FunctionType or not key.startswith(("__", "_abc_"))
    }
    return holder.__name__, members, bases


def _is_dense(value: Any) -> bool:
    is_plain = type(value) in (Tensor, torch.nn.Parameter)
    return is_plain and value.layout is torch.strided and not value.is_nested


def _is_a_lock_or_queue(kind: type) -> bool:
    is_named_so = kind.__name__.lower().endswith(("lock", "queue"))
    return is_named_so and kind.__module__.partition(".")[0] in _PLUMBING
