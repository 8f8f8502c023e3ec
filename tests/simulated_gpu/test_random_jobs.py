import pytest
import torch

from engine.runtime.batches import map_tensors
from tests.random_jobs import check, compose
from tests.simulated_gpu import LOG, SIM
from tests.support import assert_same


def runs_here(plan):
    """The simulation has no sparse kernels, and an array in a batch stays on the host."""
    return plan.body != "sparse" and plan.loader not in ("arrays", "noisy stream")


def build_on_device(plan, attempt):
    with torch.device(SIM):
        return compose.build(plan, attempt)


@pytest.mark.parametrize("number", [n for n in range(24) if runs_here(compose.choose(n))])
def test_a_job_resumes_exactly_with_its_streams_in_order(monkeypatch, tmp_path, number):
    monkeypatch.setattr(check, "build", build_on_device)
    plan = compose.choose(number)
    unbroken = check.fit(plan, tmp_path / "unbroken")
    for attempt, stop in enumerate([*plan.stops, None]):
        resumed = check.fit(plan, tmp_path / "resumed", attempt, stop)
    assert not [entry for entry in LOG if entry.kind in ("race", "reuse")]
    assert_same(*map_tensors([resumed, unbroken], torch.Tensor.cpu))
