"""Runs each operator on the CPU, as one kernel of the current stream."""

import contextlib

import torch
from torch.utils._pytree import tree_map

from tests.simulated_gpu.memory import CPU_KEYS, device_view, host_view, is_simulated, point_at
from tests.simulated_gpu.streams import GENERATOR, HOST, LOCK, Api

SYNCING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"}
"""Operators whose result, or its shape, is needed on the host."""
REFUSED: set[torch.dtype] = set()
"""The dtypes that the device does not have."""
_libraries = []


def _launch(reads, writes):
    if refused := REFUSED.intersection(each.dtype for each in (*reads, *writes)):
        raise TypeError(f"The simulated device has no {refused.pop()}")
    with LOCK:
        stream = Api.current_stream()
        stream.tick()
        for tensors, writing in ((reads, False), (writes, True)):
            for tensor in tensors:
                tensor.untyped_storage().block.touch(stream, writing)
        return stream


def _copy(source, target, non_blocking=False):
    """Only a non-blocking copy from or to pinned memory leaves the host free."""
    reads, writes = ([each] if is_simulated(each) else [] for each in (source, target))
    values = host_view(source) if reads else source
    host = target if not writes else source if not reads else None
    blocks = host is not None and not (non_blocking and host.is_pinned())
    with LOCK:
        stream = _launch(reads, writes)
        if writes or blocks:
            (host_view(target) if writes else target).copy_(values)
        else:
            HOST.downloads.append(
                ({stream.id: stream.clock[stream.id]}, target.data, values.clone())
            )
            target.fill_(float("nan") if target.is_floating_point() else 1)
    if blocks:
        stream.synchronize()
    return target


@contextlib.contextmanager
def _device_generator():
    kept = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(kept)


def _kernel(op, *args, **kwargs):
    name, schema = op._schema.name.partition("::")[2], op._schema.arguments
    if op.is_view or name in ("is_set_to", "set_"):
        return op.redispatch(CPU_KEYS, *args, **kwargs)
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    written = {each.name for each in schema if each.alias_info and each.alias_info.is_write}
    views, reads, writes = [], [], []

    def lower(value, group):
        if is_simulated(value):
            group.append(value)
            views.append((value, host_view(value)))
            return views[-1][1]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        for tensor, host in views:
            if host is value:  # The operator worked in place, and may have resized it.
                return tensor if tensor.shape == host.shape else point_at(tensor, host)
        made = device_view(value)
        if not name.startswith("empty"):
            writes.append(made)
        return made

    lowered = {
        key: tree_map(lambda each, key=key: lower(each, writes if key in written else reads), value)
        for key, value in given.items()
    }
    positional = [lowered.pop(each.name) for each in schema[: len(args)]]
    draws = torch.Tag.nondeterministic_seeded in op.tags
    with _device_generator() if draws else contextlib.nullcontext():
        result = tree_map(lift, op(*positional, **lowered))
    if reads or writes:
        stream = _launch(reads, writes)
        if name in SYNCING:
            stream.synchronize()
    return result


def _sparse_kernel(op, *args, **kwargs):
    """Enough to build a COO tensor from its parts and to take it apart, but not to compute."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU), *args, **kwargs)


def register():
    fallbacks, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallbacks.fallback(_kernel, "PrivateUse1")
    fallbacks.fallback(_sparse_kernel, "SparsePrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    aten.impl("_copy_from", _copy, "PrivateUse1")
    _libraries.extend((fallbacks, aten))  # A library takes its kernels away when it is freed.
