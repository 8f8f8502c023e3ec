import collections
import dataclasses

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from engine import (
    Engine,
)
from engine.runtime.batches import map_tensors, size_of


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
    ],
)
def test_the_size_of_a_batch(batch):
    assert size_of(batch) == 5
