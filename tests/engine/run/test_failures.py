"""What is saved when something other than the step fails."""

import multiprocessing
import os
import queue
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support import Noisy, assert_same, job, seed, state_of
from trainbus import Backprop, Checkpoints, Draws, Engine, Eval, Every, IterEnd, RunEnd, SinkError
from trainbus.engine.data import worker_signals

pytestmark = pytest.mark.filterwarnings("error::trainbus.ResumeWarning")


def fuse(calls):
    """Draws from the streams and raises, on its nth call. A resume cannot see its count."""
    made = queue.SimpleQueue()

    def check():
        made.put(None)
        if made.qsize() == calls:
            torch.rand(1), random.random(), np.random.standard_normal()
            raise OSError("the share has gone")

    return check


def indexed(check):
    class Data(Noisy):
        def __getitem__(self, index):
            check()
            return super().__getitem__(index)

    return DataLoader(Data(12), 4, shuffle=True)


def iterable(check):
    class Data:
        def __len__(self):
            return 3

        def __iter__(self):
            check()
            return self.batches()

        def batches(self):
            source = Noisy(12)
            for batch in DataLoader(TensorDataset(source.x, source.y), 4, shuffle=True):
                yield batch
                check()

    return Data()


def drawn(check):
    return Draws(lambda: check() or (torch.randn(4, 40), torch.randint(3, (4,))), 3)


def without_buffers(data):
    seed(0)
    run = job(data=data)
    del run.model[1]
    run.optimizer = torch.optim.Adam(run.model.parameters())
    run.trainer = Engine(Backprop(run.model, run.optimizer, run.loss, accumulate=2))
    return run


def fit(run, folder):
    saver = Checkpoints(folder)
    run.trainer.attach(saver).fit(run.data, epochs=3, evals=run.evals, resume=saver.latest())
    return state_of(run)


@pytest.mark.parametrize(
    ("kind", "calls", "step", "build"),
    [
        (indexed, 7, 1, job),
        (indexed, 14, 3, job),  # An epoch's first batch, after its shuffle.
        (iterable, 4, 3, job),  # At an epoch's end.
        (iterable, 5, 3, job),  # At an epoch's opening.
        (iterable, 7, 5, job),
        (drawn, 5, 4, job),
        (indexed, 18, 2, without_buffers),  # In mid-window.
    ],
)
def test_a_failed_loader_leaves_the_last_whole_step(kind, calls, step, build, tmp_path):
    run, ends = build(data=kind(fuse(calls))), []
    run.trainer.on(RunEnd)(ends.append)
    with pytest.raises(OSError, match="share has gone"):
        fit(run, tmp_path / "b")
    assert (ends[0].step, ends[0].failed, ends[0].saved) == (step, True, True)
    resumed = fit(build(data=kind(fuse(0))), tmp_path / "b")
    assert_same(resumed, fit(build(data=kind(fuse(0))), tmp_path / "a"))


def test_a_window_that_moved_buffers_is_not_saved(tmp_path):
    run = job(data=DataLoader(indexed(fuse(8)).dataset, 2), accumulate=2)
    with pytest.raises(OSError, match="share has gone") as caught:
        fit(run, tmp_path)
    assert "Step 1 is not saved" in caught.value.__notes__[-1]
    assert Checkpoints(tmp_path).latest() is None


def test_a_step_that_raises_is_not_saved(tmp_path):
    run, check = job(), fuse(3)
    run.model.register_forward_hook(lambda *_: check())
    with pytest.raises(OSError, match="share has gone"):
        fit(run, tmp_path)
    assert Checkpoints(tmp_path).latest() is None


def test_a_worker_that_dies_in_a_step_lets_the_step_finish(tmp_path):
    run, calls = job(loader={"num_workers": 1}), []

    def kill(*_):
        calls.append(1)
        if len(calls) == 2:
            (worker,) = set(multiprocessing.active_children()) - before
            os.kill(worker.pid, 9)
            while not worker_signals.dead_workers:
                threading.Event().wait(0.01)

    before = set(multiprocessing.active_children())
    run.optimizer.register_step_pre_hook(kill)
    with pytest.raises(RuntimeError, match="killed"):
        fit(run, tmp_path / "b")
    assert Checkpoints(tmp_path / "b").latest().step == 2
    resumed = fit(job(loader={"num_workers": 1}), tmp_path / "b")
    assert_same(resumed, fit(job(loader={"num_workers": 1}), tmp_path / "a"))


def test_a_failed_validation_is_saved_as_due(tmp_path):
    run, check = job(), fuse(2)
    run.evals = {"val": Eval(run.evals["val"].data, lambda batch: check() or run.loss(batch))}
    with pytest.raises(OSError, match="share has gone"):
        fit(run, tmp_path / "b")
    assert Checkpoints(tmp_path / "b").latest().step == 6
    assert_same(fit(job(), tmp_path / "b"), fit(job(), tmp_path / "a"))


def test_a_failed_writer_stops_the_run_with_a_save(tmp_path):
    model, saver, ends = nn.Linear(1, 1), Checkpoints(tmp_path, every=Every(seconds=999)), []
    trainer = Engine(float, state={"model": model}).attach(saver)
    trainer.on(RunEnd)(ends.append)

    @trainer.on(IterEnd)
    async def tracker(event):
        raise ConnectionError

    with pytest.raises(SinkError, match="ConnectionError"):
        trainer.fit(Draws(lambda: 1.0), steps=10**9)
    assert ends[0].failed and not ends[0].final
    assert saver.latest().step == ends[0].step
