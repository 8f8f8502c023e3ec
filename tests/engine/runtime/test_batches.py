import collections
import dataclasses

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from trainbus import (
    Engine,
)
from trainbus._common.trees import map_tensors
from trainbus.engine.runtime.batches import size_of


def test_objects_move_themselves():
    class Graph:
        num_graphs = 4

        def to(self, device):
            return device.type

    got = []
    Engine(got.append, device="meta").fit([(Graph(), pack_sequence([torch.ones(2)]))], steps=1)
    assert (got[0][0], got[0][1].data.is_meta, got[0][1].batch_sizes.is_cpu) == ("meta", True, True)


def test_batches_of_any_shape_move_to_the_device():
    transformers = pytest.importorskip("transformers")

    @dataclasses.dataclass(frozen=True)
    class Box:
        x: torch.Tensor

    one, pair = torch.ones(3), collections.namedtuple("Pair", "a b")
    batch = {
        "p": pair(one, "text"),
        "l": [Box(one)],
        "hf": transformers.BatchEncoding({"ids": one}),
    }
    got = []
    Engine(got.append, device="meta").fit([batch], steps=1)
    (moved,) = got
    assert [t.is_meta for t in (moved["p"].a, moved["l"][0].x, moved["hf"].ids)] == [True] * 3
    assert moved["p"].b == "text"
    assert batch["hf"].ids.is_cpu
    assert map_tensors(batch, lambda tensor: tensor) is batch


@pytest.mark.parametrize(
    "batch",
    [
        torch.ones(5, 2),
        {"name": "x", "x": torch.ones(5)},
        (("a",) * 5, torch.ones(5, 2)),
        [[torch.ones(5, 2), torch.ones(5, 2)]],
        ([torch.ones(3, 8, 8)] * 5, [{"boxes": torch.ones(2, 4)}] * 5),
        [{"x": torch.ones(9)}] * 5,
        ["text"] * 5,
        ([torch.ones(3, 4 + n, 6) for n in range(5)], [torch.ones(4 + n, 6) for n in range(5)]),
        [[torch.ones(3, 8, 8)] * 5, [torch.ones(1, 8, 8)] * 5],
        [torch.ones(1 + n, 2) for n in range(5)],
        {"edges": torch.ones(2, 9), "x": torch.ones(5, 3), "y": torch.ones(5)},
        (torch.ones(7, 5, 3), torch.ones(5).long()),
        (torch.ones(7, 5).long(), torch.ones(9, 5).long()),
        (torch.ones(5, 3), torch.ones(3)),
        (torch.ones(5, 3), torch.ones(8, 3)),
        (torch.ones(5, 7, 3), torch.ones(7)),
        {"x": torch.ones(5, 3), "shape": (4, 4)},
    ],
)
def test_the_size_of_a_batch(batch):
    assert size_of(batch) == 5


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ((torch.ones(7, 4), torch.ones(7, 4)), 4),
        (torch.ones(7, 4, 2), 4),
        ([torch.ones(3, 8, 8)] * 4, 4),
        ({"points": torch.ones(90, 3), "offsets": torch.ones(5)}, 4),
        ([object()] * 4, 4),
        ((torch.ones(3, 4), torch.ones(3)), 3),
        (["kept"] * 3, 3),
        ((torch.ones(8, 2), torch.ones(8)), 8),
    ],
)
def test_the_sampler_decides_unless_the_whole_batch_says_otherwise(batch, size):
    assert size_of(batch, 4) == size
