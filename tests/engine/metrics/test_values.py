import numpy as np
import pytest
import torch

from tests.support import Rows
from trainbus import (
    Engine,
    Mean,
)


@pytest.mark.parametrize(
    "value",
    [
        np.float32(1.5),
        np.array([1.5]),
        torch.tensor(1.5),
        torch.tensor([1.5]),
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.tensor(1.5, requires_grad=True) * 1,
        Mean(1.5, torch.tensor(3)),
    ],
)
def test_kinds_of_scalar(value):
    log = Rows()
    Engine(lambda batch: {"x": value}).attach(log).fit([0], epochs=1)
    assert type(log.rows[0]["train/x"]) is float
    assert log.rows[0]["train/x"] == 1.5


@pytest.mark.parametrize("value", [torch.ones(1, 5), "high", None])
def test_a_metric_that_is_no_number_fails_at_once(value):
    calls = []
    with pytest.raises(TypeError, match="'bad' must be one number"):
        Engine(lambda batch: calls.append(batch) or {"bad": value}).fit([0, 1], epochs=1)
    assert calls == [0]


def test_training_means_are_weighted_and_ignore_empty_batches():
    data = [(0.0, 1), (float("nan"), 0), (10.0, 3)]
    assert Engine(lambda batch: Mean(*batch)).fit(data, epochs=1).metrics == {"train/loss": 7.5}
