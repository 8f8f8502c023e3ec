"""All that depends on the device: batches up, numbers and snapshots down.

`Device` copies in the plain, blocking way, which suits the CPU and a device without streams (MPS).
`Accelerator` never blocks the host, and orders its copies by stream waits. It uses only what the
device modules of torch have in common, so it serves CUDA, XPU and the tests' simulated GPU alike.
"""

import contextlib
import functools
import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from trainbus._common import torch_private
from trainbus._common.trees import map_leaves, map_tensors

T = TypeVar("T")
Wait = Callable[[], None]

_SPARE_NUMBERS: defaultdict[torch.dtype, deque[Tensor]] = defaultdict(deque)
"""Pinned buffers for `download`. They belong to the process, and not to a run that may end up as
garbage: freeing pinned memory calls the driver, which aborts a loader's forked worker."""
_READING = threading.Lock()


def choose(wanted: str | torch.device) -> torch.device:
    found = torch.accelerator.current_accelerator
    if wanted == "auto":
        if (device := found(check_available=True)) is None:
            logging.getLogger("trainbus").warning('device="auto" found no GPU, so it uses the CPU.')
        return device or torch.device("cpu")
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError):
        raise ValueError(f'device={wanted!r} is unknown. Try "auto", "cpu" or "cuda".') from None
    if not getattr(_module(device), "is_available", lambda: True)():
        raise ValueError(f'device={wanted!r}, but torch sees no GPU. "auto" falls back to the CPU.')
    return device


def open_device(where: torch.device) -> "Device":
    return Accelerator(where) if _has_streams(where) else Device(where)


def using(where: torch.device) -> contextlib.AbstractContextManager[None]:
    """Make this the calling thread's current device.

    Each thread starts on device 0, and its first call there would cost that GPU hundreds of MB.
    """
    if _has_streams(where):
        return torch.accelerator.device_index(where.index)
    return contextlib.nullcontext()


def _module(where: torch.device) -> Any:
    try:
        return torch.get_device_module(where.type)
    except RuntimeError:
        return None


def _has_streams(where: torch.device) -> bool:
    return where.type != "cpu" and hasattr(_module(where), "Stream")


@functools.cache
def _side_streams(where: torch.device) -> tuple[Any, Any]:
    """The upload and download streams. They are separate, so no batch queues behind a snapshot.

    torch hands out a few streams in turn, and inductor captures its graphs on one of them. So these
    two are taken only once, and from the high-priority pool.
    """
    make = _module(where).Stream
    return make(where, priority=-1), make(where, priority=-1)


def detached_scalar(value: Tensor) -> Tensor:
    """A private 0-d copy on the same device. The step or a CUDA graph may reuse the original."""
    return value.detach().reshape(()).to(widest_float(value.device), copy=True)


@functools.cache
def widest_float(where: torch.device) -> torch.dtype:
    """float64, or float32 on a device that lacks it, such as MPS and some XPUs."""
    try:
        torch.ones((), dtype=torch.float64, device=where).mul(2)
    except (TypeError, RuntimeError) as error:
        if not any(name in str(error).lower() for name in ("float64", "fp64", "double")):
            raise
        return torch.float32
    return torch.float64


class Device:
    """Copies to and from a device. Only `stage`, `host_buffer` and the waits suit any thread."""

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self.moves = True
        """False once the batches are known to be where the model is."""

    def upload(self, batch: Any) -> Any:
        """The batch on the device."""
        return self.stage(batch)() if self.moves else batch

    def stage(self, batch: Any) -> Callable[[], Any]:
        """Begin an upload, on any thread. The training thread calls the result to get the batch."""
        return functools.partial(self._move, batch)

    def _move(self, batch: Any) -> Any:
        if not self.moves:
            return batch
        moved = map_tensors(batch, self._move_tensor, self._move_object)
        if self.where.type == "cpu" and moved is batch:
            self.moves = False  # Host data for a host model: later batches need no look.
        return moved

    def _move_tensor(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype_for(tensor)).to(self.where)

    def _move_object(self, value: Any) -> Any:
        """Move what is no container but has a `to` method, like a graph."""
        if self.where.type == "cpu" or not hasattr(value, "to"):
            return value
        return move_object(value, self.where, self.upload)

    def _dtype_for(self, tensor: Tensor) -> torch.dtype:
        dtype = tensor.dtype
        if dtype in (torch.float64, torch.complex128):
            real = widest_float(self.where)
            return real.to_complex() if dtype.is_complex else real
        return dtype

    def download(self, scalars: Sequence[Tensor]) -> Callable[[], list[float]]:
        """Start one transfer of detached scalars. The result waits for it, and gives them."""
        return torch.stack([self._move_tensor(scalar) for scalar in scalars]).tolist

    def copy_to_host(self, value: T) -> tuple[T, Wait | None]:
        """A copy of a nested value that shares no tensor, array or container with it.

        Tied tensors stay tied. If a wait function is returned too, the copy is complete once that
        function has returned. Any thread may call it.
        """
        pairs: list[tuple[Tensor, Tensor]] = []
        tied: dict[object, Tensor] = {}

        def copy_tensor(tensor: Tensor) -> Tensor:
            is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
            key: object = id(tensor)
            if is_plain and not tensor.is_nested:
                place = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.is_conj()
                key = tensor.untyped_storage(), tensor.dtype, place
            if key not in tied:
                if tensor.layout is torch.strided and self.streams(tensor):
                    pairs.append((self.host_buffer(tensor), tensor.detach()))
                    tied[key] = pairs[-1][0]
                else:
                    tied[key] = tensor.detach().to("cpu", copy=True)
            return tied[key]

        def copy_leaf(leaf: object) -> object:
            if isinstance(leaf, Tensor):
                return copy_tensor(leaf)
            return leaf.copy() if isinstance(leaf, np.ndarray | set | deque | bytearray) else leaf

        copied = map_leaves(value, copy_leaf, rebuild=True)
        return copied, self.copy_out(pairs, ())[1] if pairs else None

    def streams(self, tensor: Tensor) -> bool:
        """Whether `copy_out` can copy this tensor without holding the host."""
        return False

    def host_buffer(self, like: Tensor) -> Tensor:
        return torch.empty_like(like, device="cpu")

    def copy_out(
        self, now: Sequence[tuple[Tensor, Tensor]], beside: Sequence[tuple[Tensor, Tensor]]
    ) -> tuple[Wait, Wait]:
        """Copy (buffer, tensor) pairs: `now` before any later work, `beside` alongside it.

        Returns two waits. The first must precede any write to a tensor in `beside`. The second,
        for any thread, returns when the buffers are complete.
        """
        for buffer, tensor in (*now, *beside):
            buffer.copy_(tensor)
        return (lambda: None), (lambda: None)


class Accelerator(Device):
    def __init__(self, where: torch.device) -> None:
        self._api = _module(where)
        if where.index is None:
            where = torch.device(where.type, self._api.current_device())
        super().__init__(where)
        self._up, self._down = _side_streams(where)
        # With this, a thread sleeps in `synchronize` and does not spin. Only CUDA offers it.
        self._event_options = {"blocking": True} if where.type == "cuda" else {}

    def stage(self, batch: Any) -> Callable[[], Any]:
        """Copy on a side stream, which overlaps the kernels of the steps that are still queued.

        An object's own `to` method is the user's code, so it is left to the training thread.
        """
        sent: list[Tensor] = []
        left: list[object] = []

        def send(tensor: Tensor) -> Tensor:
            dtype = self._dtype_for(tensor)
            if type(tensor) is not Tensor:  # Only its own `to` is sure to keep a subclass.
                tensor = tensor.to(dtype)
            elif dtype != tensor.dtype or not tensor.is_pinned():  # A pageable source would block.
                tensor = torch.empty_like(tensor, dtype=dtype, pin_memory=True).copy_(tensor)
            sent.append(tensor.to(self.where, non_blocking=True))
            return sent[-1]

        def begin(leaf: Any) -> Any:
            if (moved := move_parts(leaf, send)) is not None:
                return moved
            if hasattr(leaf, "to"):
                left.append(leaf)
            return leaf

        with torch.accelerator.device_index(self.where.index), self._api.stream(self._up):
            staged = map_tensors(batch, begin, begin)
            arrived = self._mark(self._up) if sent else None

        def finish() -> Any:
            if arrived is not None:
                compute = self._api.current_stream(self.where)
                compute.wait_event(arrived)
                for tensor in sent:  # Or the next upload could get its memory while it is in use.
                    tensor.record_stream(compute)
            return self._move(staged) if left else staged

        return finish

    def download(self, scalars: Sequence[Tensor]) -> Callable[[], list[float]]:
        stacked = torch.stack([scalar.to(self.where, non_blocking=True) for scalar in scalars])
        count, spare = len(stacked), _SPARE_NUMBERS[stacked.dtype]
        buffer = spare.pop() if spare else None
        if buffer is None or len(buffer) < count:
            like = torch.empty(max(2 * count, 1024), dtype=stacked.dtype, device="meta")
            buffer = self.host_buffer(like)
        buffer[:count].copy_(stacked, non_blocking=True)
        held, arrive = [buffer], self._waiter(self._mark(self._api.current_stream(self.where)))
        numbers: list[float] = []

        def read() -> list[float]:
            arrive()
            with _READING:
                if held:
                    numbers.extend(held[0][:count].tolist())
                    spare.append(held.pop())
            return numbers

        return read

    def streams(self, tensor: Tensor) -> bool:
        return tensor.device == self.where

    def host_buffer(self, like: Tensor) -> Tensor:
        with torch.accelerator.device_index(self.where.index):
            return torch.empty_like(like, device="cpu", pin_memory=True)

    def copy_out(
        self, now: Sequence[tuple[Tensor, Tensor]], beside: Sequence[tuple[Tensor, Tensor]]
    ) -> tuple[Wait, Wait]:
        compute = self._api.current_stream(self.where)
        for buffer, tensor in now:
            buffer.copy_(tensor, non_blocking=True)
        self._down.wait_stream(compute)  # The update that made these values may still be queued.
        with self._api.stream(self._down):
            for buffer, tensor in beside:
                buffer.copy_(tensor, non_blocking=True)
        arrived = self._mark(self._down)
        return (lambda: compute.wait_event(arrived)), self._waiter(arrived)

    def _mark(self, stream: Any) -> Any:
        event = self._api.Event(**self._event_options)
        event.record(stream)
        return event

    def _waiter(self, event: Any) -> Wait:
        """A wait for any thread, which lets go of the event once that has passed."""
        index = self.where.index

        def wait() -> None:
            nonlocal event
            if (pending := event) is not None:
                with torch.accelerator.device_index(index):
                    pending.synchronize()
                event = None

        return wait


Send = Callable[[Tensor], Tensor]


def move_parts(leaf: object, send: Send) -> Tensor | PackedSequence | None:
    """A host tensor, dense or sparse, or a PackedSequence, with `send` applied to its dense parts.

    None for anything else.
    """
    if isinstance(leaf, PackedSequence) and leaf.data.is_cpu:
        orders = [each if each is None else send(each) for each in leaf[2:]]
        return type(leaf)(send(leaf.data), leaf.batch_sizes, *orders)
    if not isinstance(leaf, Tensor) or not leaf.is_cpu:
        return None
    if leaf.layout is torch.strided:
        return send(leaf)
    if leaf.requires_grad:
        return None
    if leaf.layout is torch.sparse_coo:
        indices, values = map(send, torch_private.sparse_parts(leaf))
        return torch.sparse_coo_tensor(
            indices,
            values,
            leaf.shape,
            device=values.device,
            is_coalesced=leaf.is_coalesced(),
            check_invariants=False,
        )
    if leaf.layout in (torch.sparse_csr, torch.sparse_bsr):
        starts, indices = leaf.crow_indices(), leaf.col_indices()
    elif leaf.layout in (torch.sparse_csc, torch.sparse_bsc):
        starts, indices = leaf.ccol_indices(), leaf.row_indices()
    else:
        return None
    starts, indices, values = send(starts), send(indices), send(leaf.values())
    return torch.sparse_compressed_tensor(
        starts,
        indices,
        values,
        leaf.shape,
        layout=leaf.layout,
        device=values.device,
        check_invariants=False,
    )


def move_object(value: Any, where: torch.device, send: Send) -> Any:
    """`value.to(where)`, in which `send` makes each copy of a host tensor to that device."""
    with _Redirect(where, send):
        return value.to(where)


class _Redirect(TorchFunctionMode):
    def __init__(self, where: torch.device, send: Send) -> None:
        self._names, self._send = (str(where), where.type), send

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.to and args[0].is_cpu:
            target = args[1] if len(args) > 1 else kwargs.get("device")
            if isinstance(target, str | torch.device) and str(target) in self._names:
                args = (self._send(args[0]), *args[1:])
        return function(*args, **kwargs)
