import pytest
import torch

from trainbus.engine.ranks import groups


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (None, ("cpu", "gloo")),
        ("mps", ("cpu", "gloo")),
        ("cuda", ("cuda", "nccl")),
        ("xpu", ("xpu", "xccl")),
    ],
)
def test_ranks_use_the_accelerator_if_it_has_a_backend(monkeypatch, found, expected):
    device = found and torch.device(found)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: device)
    assert groups.accelerator() == expected
