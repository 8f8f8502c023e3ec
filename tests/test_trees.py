import weakref

import numpy as np
import pytest
import torch

from trainbus._common.trees import first_difference, tensors_in

NAN = float("nan")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (torch.ones(2), torch.ones(2).bfloat16()),
        (torch.zeros(2), -torch.zeros(2)),
        (torch.ones(2, 1), torch.ones(1, 2)),
        (torch.eye(2).to_sparse(), torch.ones(2, 2).to_sparse()),
        (np.ones(2), np.ones(2, dtype=np.float32)),
        (np.ones(2), 1.0),
        (0.0, -0.0),
        (1, 1.0),
        ([1], [1, 2]),
        ({"a": 1}, {"b": 1}),
    ],
)
def test_any_difference_in_dtype_or_bits_is_named(one, other):
    assert "(x).0" in first_difference({"x": [one]}, {"x": [other]})
    assert first_difference(one, one) is None


def test_equal_bits_are_the_same_whatever_the_layout():
    one, other = torch.tensor([[NAN, 1], [2, 3]]), torch.tensor([[NAN, 2], [1, 3]]).T
    assert first_difference([one, NAN, torch.ones(0)], [other, NAN, torch.ones(0)]) is None


def test_listing_tensors_keeps_none_of_them_alive():
    value = {"a": [torch.ones(1), 2], "b": (torch.zeros(1),)}
    assert list(map(id, tensors_in(value))) == [id(value["a"][0]), id(value["b"][0])]
    reference = weakref.ref(value["a"][0])
    del value
    assert reference() is None
