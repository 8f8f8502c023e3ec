import collections
import copy
import itertools
import threading

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import At, Gate, Holder, assert_same, job, scripted
from trainbus import (
    Backprop,
    Checkpoints,
    Engine,
    Every,
    IterEnd,
    Monitor,
    Save,
    SinkError,
    Snapshot,
    Stop,
)
from trainbus._common import torch_private
from trainbus.engine.state import copying
from trainbus.engine.state.snapshot import Snapshots
from trainbus.sinks.checkpoints.store import Store


class Restless(nn.Module):
    """Changes its own weights in forward, in ways that no version counter notices."""

    def __init__(self, storage):
        super().__init__()
        self.table = nn.Embedding(64, 64, max_norm=0.5)
        self.norm = nn.BatchNorm1d(2048)
        self.wide = nn.Linear(64, 2048)
        self.view = self.wide.weight.detach().numpy() if storage == "numpy" else None
        if storage == "shared":
            self.share_memory()

    def forward(self, ids):
        self.wide.bias.data.mul_(0.9)
        if self.view is not None:
            self.view += 0.01
        return self.norm(self.wide(self.table(ids))).sin().mean()


@pytest.mark.parametrize("storage", ["plain", "numpy", "shared", "loaded", "untested torch", "off"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_snapshot_never_tears(storage, fused, monkeypatch, tmp_path):
    """The copy itself is held back until three more steps have written to everything."""
    model, gate, found = Restless(storage), Gate(), {}
    if storage == "loaded":
        torch.save(model.state_dict(), tmp_path / "w")
        model.load_state_dict(torch.load(tmp_path / "w"), assign=True)
    if storage == "untested torch":
        monkeypatch.setattr(torch_private, "IS_TESTED", False)
    complete = copying.Copy.complete
    monkeypatch.setattr(copying.Copy, "complete", lambda self: (gate.wait(60), complete(self)))
    monkeypatch.setattr(Snapshots, "before_update", lambda self: None)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    trainer = Engine(Backprop(model, optimizer, model), overlap_saves=storage != "off")

    @trainer.attach(At(4, gate.set)).on(IterEnd)
    def save_first(event):
        if event.step == 1:
            found["live"] = copy.deepcopy(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            )
            return Save()

    @trainer.on(Snapshot)
    async def note(event):
        found.setdefault("saved", copy.deepcopy(event.contents["state"]))

    result = trainer.fit(torch.arange(64).split(16), epochs=1)
    assert_same(found["saved"], found["live"])
    assert not torch.equal(found["saved"]["model"]["wide.bias"], model.wide.bias)
    assert ("snapshot:copied at once" in result.waits) == (storage != "plain")


def test_saving_stays_overlapped_after_a_resume(tmp_path):
    for epochs in (1, 3):
        run, saver = job(), Checkpoints(tmp_path, every=Every(steps=1))
        result = run.trainer.attach(saver).fit(run.data, epochs=epochs, resume=saver.latest())
        assert "snapshot:copied at once" not in result.waits


@pytest.mark.parametrize(("spare_mb", "sets"), [(0, 1), (500, 2)])
def test_a_stalled_disk_holds_few_snapshots_and_drops_no_best(
    spare_mb, sets, tmp_path, monkeypatch
):
    trainer, evals = scripted([{"val/x": step} for step in range(20)], spare_mb=spare_mb)
    commit, trained, leads, saved = Store.commit, [], [], []
    moved_on = threading.Condition()

    def stalled(store, kind, contents, group):
        with moved_on:  # Hold each write until the loop has reached its next save.
            assert moved_on.wait_for(lambda: len(trained) >= min(contents["step"] + sets, 20), 60)
        commit(store, kind, contents, group)
        leads.append(len(trained) - contents["step"])
        saved.append(contents["step"])

    @trainer.on(IterEnd)
    def note(event):
        with moved_on:
            trained.append(event.step)
            moved_on.notify_all()

    monkeypatch.setattr(Store, "commit", stalled)
    trainer.attach(Checkpoints(tmp_path, every=None, best=Monitor("val/x", "max"), keep_best=2))
    result = trainer.fit([0], epochs=20, evals=evals)
    assert (saved, max(leads)) == (list(range(1, 21)), sets)
    assert result.waits["snapshot:writing:Checkpoints"] > 0


def test_buffers_are_reused():
    run, places = job(engine={"spare_mb": 0}), set()
    run.trainer.on(IterEnd)(lambda event: Save())

    @run.trainer.on(Snapshot)
    async def note(event):
        places.add(event.contents["state"]["model"]["0.weight"].data_ptr())

    run.trainer.fit(run.data, epochs=1)
    assert len(places) == 1


@pytest.mark.parametrize(
    "value", [np.array([print]), collections.deque(), collections.defaultdict(int), b"", print]
)
def test_unloadable_state_is_refused_after_the_first_step_by_name(value, tmp_path):
    run = job()
    with pytest.raises(TypeError, match=f"Holder.value: a {type(value).__name__}"):
        run.trainer.attach(Checkpoints(tmp_path), Holder(value)).fit(run.data, epochs=1)
    assert run.optimizer.state[run.model[0].weight]["step"] == 1


def test_numpy_scalars_are_converted(tmp_path):
    run, saver = job(), Checkpoints(tmp_path)
    run.trainer.attach(saver, Holder([np.float64(1.5), {np.int64(2)}])).fit(run.data, epochs=1)
    assert saver.latest().load()["subscribers"]["Holder"] == {"value": [1.5, {2}]}


@pytest.mark.parametrize("also_decides", [False, True])
def test_a_writers_state_is_saved_as_of_the_boundary(also_decides, tmp_path):
    class Counting(Holder):
        async def on_iter_end(self, event):
            self.value += 1

    if also_decides:
        Counting.on_epoch_end = lambda self, event: None
    run, saver = job(), Checkpoints(tmp_path, keep=None)
    run.trainer.attach(saver, Counting(0)).fit(run.data, epochs=3)
    saved = [
        torch.load(path)["subscribers"]["Counting"]["value"]
        for path in sorted(tmp_path.glob("*.pt"))
    ]
    assert saved == [6, 12, 18]


@pytest.mark.parametrize("kind", [nn.Buffer, nn.Parameter])
def test_a_tensor_that_is_infinite_on_purpose_ruins_nothing(kind, tmp_path):
    run, saver = job(), Checkpoints(tmp_path)
    run.model.mask = kind(torch.tensor([0, -torch.inf]))
    run.trainer.attach(saver).fit(run.data, epochs=1)
    assert saver.latest().step == 6


@pytest.mark.parametrize("where", ["complex", "loose", "named", "in a list"])
def test_a_nan_in_anything_trained_is_not_saved(where, tmp_path):
    model, saver = nn.Linear(1, 1), Checkpoints(tmp_path, every=Every(steps=1))
    extra = nn.Parameter(torch.ones(2, dtype=torch.cfloat if where == "complex" else None))
    if where == "complex":
        model.extra = extra
    state = {"named": {"extra": extra}, "in a list": {"extras": [extra]}}.get(where)
    optimizer = torch.optim.SGD([model.weight, extra])
    step = Backprop(model, optimizer, lambda k: (extra * k).abs().sum())
    Engine(step, state=state).attach(saver).fit([1.0, 1.0, torch.nan, 1.0], epochs=1)
    assert saver.latest().step == 2


def test_a_writers_unsavable_state_ends_the_run_before_any_save(tmp_path):
    class Writer(Holder):
        async def on_iter_end(self, event):
            pass

    trainer = Engine(float, state={"n": []}).attach(
        Checkpoints(tmp_path, every=None), Writer(print)
    )
    with pytest.raises(SinkError, match="Cannot save Writer.value"):
        trainer.fit(itertools.count(), epochs=1)


def test_views_of_one_buffer_are_told_apart_and_equal_ones_stay_tied():
    whole = torch.arange(12.0).view(4, 3)
    state = [*whole, whole[0], whole[:, 0], whole.T, whole]
    saved = copying.Copy().take(state)
    assert_same(saved, state)
    assert saved[0] is saved[4] and len(set(map(id, saved))) == 7


def test_a_save_that_need_not_wait_is_taken_when_the_last_write_has_ended():
    run, gate, written, saved = job(), Gate(), Gate(), []
    run.trainer.on(IterEnd)(lambda e: Save(wait=e.step == 1) if e.step <= 3 else None)
    run.trainer.attach(At(5, lambda: (gate.set(), written.wait(60))))
    run.trainer.on(IterEnd)(lambda event: Stop("enough") if len(saved) == 2 else None)

    @run.trainer.on(Snapshot)
    async def write(event):
        await gate.passed()
        saved.append(event.step)
        written.set()

    result = run.trainer.fit(run.data, steps=10**9)
    assert saved[0] == 1 and 5 <= saved[1] < result.step
