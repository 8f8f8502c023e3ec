"""A save or an epoch's end never leaves the device idle, and saves what a wait would have."""

import pytest
import torch
from torch import nn

from tests.simulated_gpu import LOG, SIM, pinned_bytes, seen
from tests.support import At, assert_same, read_log
from trainbus import (
    Backprop,
    Checkpoint,
    Checkpoints,
    Engine,
    EpochEnd,
    Every,
    IterEnd,
    RunFolder,
    Snapshot,
)
from trainbus._common.trees import tensors_by_path


def build(width=16, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Linear(width, 1)).to(SIM)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    step = Backprop(model, optimizer, lambda x: model(x).square().mean(), **options)
    return Engine(step), list(torch.randn(5, 4, 8))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("every", [Every(steps=1), Every(steps=3), Every(epochs=1)])
def test_saves_and_epoch_ends_make_no_sync_and_pin_no_buffer_in_the_loop(
    precision, every, tmp_path
):
    (trainer, data), found = build(precision=precision), []
    trainer.attach(RunFolder(tmp_path, save_every=every, report=False), At(1, LOG.clear))
    trainer.attach(At(15, lambda: found.extend([seen("sync"), seen("pin", "copying.py")])))
    trainer.fit(data, epochs=3)
    assert found == [{}, {}] and not seen("race", thread=None)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_late_metrics_make_the_checkpoints_and_rows_that_early_ones_do(precision, tmp_path):
    def fit(folder, reads):
        trainer, data = build(precision=precision)
        cadences = {"save_every": Every(steps=1), "log_every": Every(steps=2)}
        trainer.attach(RunFolder(folder, keep=None, report=False, progress=False, **cadences))
        for kind in (IterEnd, EpochEnd) if reads else ():
            trainer.on(kind)(lambda event: dict(event.metrics) and None)
        trainer.fit(data, epochs=2)
        files = sorted(folder.glob("checkpoints/*.pt"))
        return [Checkpoint.read(each).load() for each in files], read_log(folder / "log.jsonl")

    late = fit(tmp_path / "late", reads=False)
    assert len(late[0]) == 10 and late[0][4]["metrics"].keys() >= {"train/loss"}
    assert_same(late, fit(tmp_path / "early", reads=True))


def test_buffers_come_from_a_few_slabs_of_about_the_states_size(tmp_path):
    (trainer, data), sizes = build(width=3000), []

    @trainer.attach(Checkpoints(tmp_path, every=Every(steps=1))).on(Snapshot)
    async def measure(event):
        tensors = tensors_by_path(event.contents["state"]).values()
        sizes.append((sum(each.nbytes for each in tensors), pinned_bytes()))

    before = pinned_bytes()
    trainer.fit(data, steps=1)
    ((state, pinned),) = sizes
    assert pinned - before <= 1.1 * state
    assert sum(seen("pin", "copying.py", thread=None).values()) <= 6
    assert (tmp_path / "step-00000001.pt").stat().st_size < 1.2 * state


def test_state_that_grows_gets_pinned_buffers_beside_a_host_tensor_of_its_shape(tmp_path):
    state, found = {"host": [torch.zeros(40, 40)], "later": []}, []
    trainer = Engine(
        lambda _: state["later"].append(torch.ones(40, 40, device=SIM)), state=state, device=SIM
    )
    trainer.attach(saver := Checkpoints(tmp_path, every=Every(steps=1)), At(1, LOG.clear))
    trainer.attach(At(5, lambda: found.extend([seen("sync"), seen("pin", "copying.py")])))
    trainer.fit(range(5), epochs=1)
    assert found == [{}, {}]
    assert_same(saver.latest().load()["state"]["later"], [torch.ones(40, 40)] * 5)
