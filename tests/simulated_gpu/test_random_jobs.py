import pytest
import torch

from tests.random_jobs import check, compose
from tests.simulated_gpu import LOG, SIM
from tests.support import assert_same
from trainbus._common.trees import map_tensors


def runs_here(plan):
    """Not with sparse or lazy layers, which the simulation lacks, nor with data on the host."""
    on_host = plan.empty_batches or plan.loader == "arrays"
    return not (on_host or plan.body in ("sparse", "lazy") or plan.loader == "noisy stream")


def build_on_device(plan, attempt):
    with torch.device(SIM):
        return compose.build(plan, attempt)


@pytest.mark.parametrize("number", [n for n in range(12) if runs_here(compose.choose(n))])
def test_a_job_resumes_exactly_with_its_streams_in_order(monkeypatch, tmp_path, number):
    monkeypatch.setattr(check, "build", build_on_device)
    plan = compose.choose(number)
    unbroken = check.fit(plan, tmp_path / "unbroken")
    for attempt, stop in enumerate([*plan.stops, None]):
        resumed = check.fit(plan, tmp_path / "resumed", attempt, stop)
    assert not [entry for entry in LOG if entry.kind in ("race", "reuse")]
    assert_same(*map_tensors([resumed, unbroken], torch.Tensor.cpu))
