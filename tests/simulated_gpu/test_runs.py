"""Whole runs on the device: resumes, and what a run leaves behind."""

import contextlib
import gc

import pytest
import torch
from torch import nn

from tests.simulated_gpu import SIM, Api, Event, memory
from tests.support import StopAt, assert_same, job, state_of
from trainbus import Backprop, Checkpoints, Engine, Eval, Mean, ResumeWarning, verify_resume
from trainbus._common.trees import map_tensors


def on_host(run):
    return map_tensors(state_of(run), torch.Tensor.cpu)


class Resident:
    """Data that lives on the device, and is shuffled there."""

    def __init__(self):
        source = torch.Generator().manual_seed(0)
        self.x = torch.randn(16, 40, generator=source).to(SIM)
        self.y = torch.randint(3, (16,), generator=source).to(SIM)

    def __len__(self):
        return 4

    def __iter__(self):
        for rows in torch.randperm(16, device=SIM).split(4):
            yield self.x[rows], self.y[rows]


@pytest.mark.parametrize(
    "options",
    [lambda: {"data": Resident()}, lambda: {"precision": "fp16", "accumulate": 2, "size": 24}],
    ids=["shuffled on the device", "fp16"],
)
def test_a_run_resumes_exactly(tmp_path, options):
    def fit(name, start, stop):
        run, saver = job(device=SIM, start=start, fused=True, **options()), tmp_path / name
        saver = Checkpoints(saver)
        run.trainer.attach(saver, StopAt(stop))
        run.trainer.fit(run.data, epochs=2, evals=run.evals, resume=saver.latest())
        return on_host(run)

    fit("b", 0, 5)
    assert_same(fit("b", 1, None), fit("a", 0, None))


def test_resuming_an_rnn_with_dropout_warns(tmp_path):
    def fit(steps, **options):
        model = nn.GRU(2, 2, **options).to(SIM)
        saver = Checkpoints(tmp_path / str(len(options)))
        trainer = Engine(float, state={"model": model}).attach(saver)
        return trainer.fit(range(4), steps=steps, resume=saver.latest()).step

    assert [fit(steps, num_layers=2) for steps in (1, 2)] == [1, 2]
    fit(1, num_layers=2, dropout=0.5)
    with pytest.warns(ResumeWarning, match="model has dropout between its layers"):
        fit(2, num_layers=2, dropout=0.5)


def test_verify_resume_leaves_the_devices_stream_alone():
    def build():
        run = job(device=SIM, fused=True)
        return run.trainer, run.data

    torch.manual_seed(7)
    before = Api().get_rng_state()
    verify_resume(build, steps=2)
    assert torch.equal(Api().get_rng_state(), before)


def test_the_run_makes_its_device_the_current_one(monkeypatch):
    current, noted = [], []

    @contextlib.contextmanager
    def device_index(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(torch.accelerator, "device_index", device_index)
    trainer = Engine(lambda x: noted.append(current[:]), state={"model": nn.Linear(1, 1).to(SIM)})
    trainer.fit([0], epochs=1)
    trainer.evaluate({"val": Eval([0], lambda x: noted.append(current[:]))})
    assert (noted, current) == ([[0], [0]], [])


@pytest.mark.parametrize("dry_run", [False, True])
def test_no_pinned_memory_or_event_is_left_to_the_garbage_collector(dry_run):
    """A loader's forked worker may be the one to collect it, and would then abort."""

    def fit():
        run = job(device=SIM, fused=True)
        step = Backprop(run.model, run.optimizer, lambda b: Mean(run.loss(b), (b[1] >= 0).sum()))
        run.cycle, run.trainer = run, Engine(step)
        run.trainer.fit(run.data, epochs=1, evals=run.evals, dry_run=dry_run)

    def alive():
        return memory.pinned_bytes(), sum(type(each) is Event for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        fit()
        before = alive()
    finally:
        gc.enable()
    gc.collect()
    assert alive() == before


def test_auto_moves_the_job_to_the_device():
    run = job(engine={"device": "auto"})
    run.trainer.fit(run.data, steps=1)
    assert run.optimizer.state[run.model[0].weight]["exp_avg"].device == torch.device(SIM)
