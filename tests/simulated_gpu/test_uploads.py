"""Batches of every kind reach the device in order, with no sync."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from tests.simulated_gpu import LOG, SIM, seen
from trainbus.engine.runtime.device import open_device


class Graph:
    """Its `to` knows nothing of `non_blocking`, and computes on the device."""

    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Graph(self.x.to(device) * 1)


KINDS = {
    "tensor": (lambda x: x, lambda batch: batch),
    "nested": (lambda x: {"a": [x, "text"]}, lambda batch: batch["a"][0]),
    "pinned": (lambda x: x.pin_memory(), lambda batch: batch),
    "packed": (lambda x: pack_sequence([x], enforce_sorted=False), lambda batch: batch.data),
    "graph": (lambda x: (Graph(x), x), lambda batch: batch[0].x),
    "sparse": (lambda x: x.to_sparse(1), lambda batch: batch._values()),
}
"""How to wrap a tensor in each kind of batch, and how to get it out again."""


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_staged_on_another_thread_arrives_with_no_sync(kind):
    (wrap, unwrap), device = KINDS[kind], open_device(torch.device(SIM))
    x = torch.randn(4, 3)
    with ThreadPoolExecutor(1) as pool:
        finish = pool.submit(device.stage, wrap(x)).result()
    doubled = unwrap(finish()) * 2
    del finish
    assert {entry.kind for entry in LOG} == {"pin"}
    assert kind == "graph" or not seen("pin")
    assert doubled.device == device.where
    assert torch.equal(doubled.cpu(), 2 * x)


def test_a_slice_of_a_host_buffer_is_pinned():
    slab = open_device(torch.device(SIM)).host_buffer(torch.empty(64, device="meta"))
    part = torch.empty(0).set_(slab.untyped_storage()[64:128])
    del slab
    assert part.is_pinned()
    assert not part.clone().is_pinned()
