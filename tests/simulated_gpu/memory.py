"""Device memory, which knows the streams that have touched it, and pinned host memory."""

import functools
import os
import sys
import weakref

import torch
from torch.utils._device import _device_constructors

from tests.simulated_gpu.log import note
from tests.simulated_gpu.streams import HOST, LOCK, Api, Clock

SIM = "sim:0"
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Block:
    """One allocation on the device. Like CUDA's, it belongs to the stream that made it."""

    def __init__(self, host):
        self.host, self.home = host, Api.current_stream()
        self.written, self.used, self.recorded = Clock(), Clock(), set()
        self.process = os.getpid()

    def touch(self, stream, writes):
        if not stream.clock.covers(self.used if writes else self.written):
            note("race")
        self.used[stream.id] = stream.clock[stream.id]
        if writes:
            self.written = Clock({stream.id: stream.clock[stream.id]})

    def __del__(self, is_finalizing=sys.is_finalizing, os=os):
        if self.recorded and os.getpid() != self.process:
            os._exit(134)  # CUDA records an event here, which a forked process cannot.
        for stream, tick in () if is_finalizing() else self.used.items():
            done = max(self.home.clock.get(stream, 0), HOST.clock.get(stream, 0))
            if tick > done and stream not in self.recorded:
                note("reuse")


def is_simulated(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def point_at(tensor, host):
    """Make a device tensor a view of a host tensor's memory."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(SIM), memory.nbytes()
    )
    storage.block = Block(memory)
    place = host.storage_offset(), host.shape, host.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, tensor, storage, *place)
    return tensor


def device_view(host):
    return point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def host_view(tensor):
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(tensor.untyped_storage().block.host, *place)


class Pinned:
    """A range of pinned addresses. It lives as long as the storage that holds it."""

    def __init__(self, storage):
        self.addresses = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


_pinned = weakref.WeakSet()


def pinned_bytes():
    with LOCK:
        return sum(len(each.addresses) for each in _pinned)


def is_pinned(tensor):
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    storage = tensor.untyped_storage()
    address = storage.data_ptr()
    with LOCK:
        return hasattr(storage, "pinned") or any(address in each.addresses for each in _pinned)


def _pin(tensor):
    storage = tensor.untyped_storage()
    storage.pinned = Pinned(storage)
    with LOCK:
        _pinned.add(storage.pinned)
    note("pin")
    return tensor


def _pinning(factory):
    @functools.wraps(factory)
    def make(*args, pin_memory=False, **options):
        made = factory(*args, **options)
        return _pin(made) if pin_memory else made

    return make


def _record_stream(tensor, stream):
    tensor.untyped_storage().block.recorded.add(stream.id)


def offer_pinning():
    """A backend in Python cannot give torch a pinned allocator, so this wraps its functions."""
    _device_constructors()  # Caches the real ones, to which a default device applies.
    for name in ("empty", "empty_like", "empty_strided", "zeros", "zeros_like"):
        setattr(torch, name, _pinning(getattr(torch, name)))
    torch.Tensor.is_pinned, torch.Tensor.record_stream = is_pinned, _record_stream
    torch.Tensor.pin_memory = lambda tensor: tensor if is_pinned(tensor) else _pin(tensor.clone())
