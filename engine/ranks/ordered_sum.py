"""Adds up gradients in batch order, so that the sum is bit for bit that of one process.

Each rank owns one slice of every bucket of gradients. After each turn of batches it gets that slice
of every rank's gradient, by `all_to_all`, and adds them one after another. When the update is due,
the ranks gather the slices.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from trainbus.engine.ranks.groups import gloo_group

BUCKET_BYTES = 25 * 2**20
IN_FLIGHT = 2
"""How many buckets may be on their way. Each needs a buffer of its size."""
ALIGNMENT = 64
"""In elements. A GPU kernel may add in another order if its tensor is not aligned."""
NOTHING = -0.0
"""-0.0 changes no bit of any number that it is added to, whereas 0.0 changes -0.0."""

SPARSE = "global_batches cannot add up sparse gradients. Build the embedding with sparse=False."


_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
"""torch 2.13 has renamed it."""


def _aligned(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


class Bucket:
    """`flat` holds one batch's gradients while they are sent, and in the end the update's."""

    def __init__(self, parameters: Sequence[Tensor], world: int) -> None:
        self.parameters = parameters
        size = _aligned(sum(_aligned(each.numel()) for each in parameters), ALIGNMENT * world)
        self.flat = parameters[0].new_zeros(size)
        self.own_sum = self.flat.new_zeros(size // world)
        self.views, offset = {}, 0
        for each in parameters:
            strides = torch.empty_like(each, device="meta").stride()  # As autograd lays it out.
            self.views[each] = self.flat.as_strided(each.shape, strides, offset)
            offset += _aligned(each.numel())
        self.missing: set[Tensor] = set()
        """The parameters whose gradients this turn's backward pass has yet to give."""


def _buckets(parameters: Sequence[Tensor], world: int) -> list[Bucket]:
    """The last parameters come first, as the backward pass reaches them first."""
    groups: list[list[Tensor]] = []
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for each in reversed(parameters):
        group, size = filling.get(kind := (each.dtype, each.device), ([], 0))
        if not group or size >= BUCKET_BYTES:
            groups.append(group := [])
            size = 0
        group.append(each)
        filling[kind] = group, size + each.nbytes
    return [Bucket(group, world) for group in groups]


class OrderedSum:
    """Sums an update's gradients, with no device sync. All ranks must make the same calls."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group, self._world = group, dist.get_world_size(group)
        is_gloo = dist.get_backend(group) == "gloo"
        self._host_group = group if is_gloo else gloo_group("gradients")
        self._bucket_of: dict[Tensor, Bucket] = {}
        self._laid_out: list[object] = []
        self._in_flight: deque[tuple[dist.Work, Tensor, Bucket]] = deque()

    def begin(self, parameters: Sequence[Tensor]) -> None:
        """Prepare the buckets, before an update's first turn."""
        layout: list[object] = [
            (id(each), each.shape, each.dtype, each.device) for each in parameters
        ]
        if layout != self._laid_out:
            self._laid_out, self._buckets = layout, _buckets(parameters, self._world)
            self._bucket_of = {each: b for b in self._buckets for each in b.parameters}
        self._in_flight.clear()
        self._used: set[Tensor] = set()
        for bucket in self._buckets:
            bucket.own_sum.fill_(NOTHING)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Wrap one turn's backward pass, if there is one. Each bucket is sent once it is full."""
        self._receive(leaving=0)
        self._unsent = deque(self._buckets)
        for bucket in self._buckets:
            bucket.missing = set(bucket.parameters)
        with contextlib.ExitStack() as hooks:
            for each in self._bucket_of:
                hooks.enter_context(each.register_post_accumulate_grad_hook(self._take))
            yield
        while self._unsent:
            for each in self._unsent[0].missing:
                self._unsent[0].views[each].fill_(NOTHING)
            self._send_next()

    def _take(self, parameter: Tensor) -> None:
        bucket, gradient = self._bucket_of[parameter], parameter.grad
        if gradient is None:
            return
        if gradient.is_sparse:
            raise ValueError(SPARSE)
        if parameter not in bucket.missing:
            raise ValueError(
                "With global_batches, a parameter can get only one gradient from a batch. If it is "
                "shared between checkpointed blocks, pass use_reentrant=False to checkpoint."
            )
        bucket.views[parameter].copy_(gradient.detach())
        parameter.grad = None
        bucket.missing.remove(parameter)
        self._used.add(parameter)
        while self._unsent and not self._unsent[0].missing:
            self._send_next()

    def _send_next(self) -> None:
        self._receive(leaving=IN_FLIGHT - 1)
        bucket = self._unsent.popleft()
        slices = torch.empty_like(bucket.flat)
        work = dist.all_to_all_single(slices, bucket.flat, group=self._group, async_op=True)
        self._in_flight.append((work, slices, bucket))

    def _receive(self, leaving: int) -> None:
        while len(self._in_flight) > leaving:
            work, slices, bucket = self._in_flight.popleft()
            work.wait()
            for of_one_batch in slices.view(self._world, -1):
                bucket.own_sum += of_one_batch

    def finish(self) -> None:
        """Give each parameter its sum. One that no batch has used keeps a gradient of None."""
        used = torch.tensor(
            [each in self._used for each in self._bucket_of], dtype=torch.uint8, device="cpu"
        )
        works = [dist.all_reduce(used, dist.ReduceOp.MAX, self._host_group, async_op=True)]
        self._receive(leaving=0)
        for bucket in self._buckets:
            works.append(_all_gather(bucket.flat, bucket.own_sum, self._group, async_op=True))
        for work in works:
            work.wait()
        for (parameter, bucket), is_used in zip(
            self._bucket_of.items(), used.tolist(), strict=True
        ):
            parameter.grad = bucket.views[parameter] if is_used else None
