"""The real thing. Each test also runs on the CPU, where it checks the test's own plumbing."""

import copy
import gc

import pytest
import torch

from engine import Backprop, Engine, Every, IterEnd, Save, Snapshot
from engine.state.copying import Copy
from sinks import Checkpoints, StopOnNonFinite, WarmupCosine
from tests.support import At, Rows, StopAt, assert_same, job, state_of

pytestmark = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_100_steps_without_a_sync(device, precision):
    def forbid(mode):
        return lambda: device == "cuda" and torch.cuda.set_sync_debug_mode(mode)

    run = job(device=device, size=880, precision=precision, accumulate=2, clip_norm=1, fused=True)
    log = Rows(every=Every(steps=1))
    run.trainer.attach(
        log, WarmupCosine(), StopOnNonFinite(), At(3, forbid("error")), At(103, forbid("default"))
    )
    try:
        run.trainer.fit(run.data, epochs=1)
    finally:
        forbid("default")()
    assert [row["step"] for row in log.of("iter_end")] == list(range(1, 111))


def test_a_snapshot_racing_a_long_kernel(device):
    run, found = job(device=device, width=4096, fused=True), {}

    @run.trainer.on(IterEnd)
    def save(event):
        if event.step == 2:
            if device == "cuda":
                torch.cuda._sleep(500_000_000)
            for state in run.optimizer.state.values():
                state["exp_avg"].mul_(2)  # Queued behind the long kernel, yet part of the snapshot.
            found["live"] = copy.deepcopy(state_of(run))
            return Save()

    @run.trainer.on(Snapshot)
    async def note(event):
        found.setdefault("saved", copy.deepcopy(event.contents["state"]))

    run.trainer.fit(run.data, epochs=1)
    assert_same(found["saved"], Copy().take(found["live"]))


def test_a_save_takes_no_device_memory(device):
    peaks = []
    for saving in (False, False, True):
        run, held = job(device=device, width=65536), []
        if saving:

            @run.trainer.on(Snapshot)
            async def note(event, held=held):
                held.append(event.contents["state"]["model"]["0.weight"].device.type)

        run.trainer.on(IterEnd)(lambda event: Save())
        if device == "cuda":
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
        run.trainer.fit(run.data, epochs=1)
        peaks.append(torch.cuda.max_memory_allocated() if device == "cuda" else 0)
    assert held == ["cpu"] * 6
    assert peaks[2] < peaks[1] + 1_000_000


def test_fp16_resumes_to_the_same_bits(device, tmp_path):
    def fit(folder, start, stop):
        run, saver = (
            job(device=device, start=start, precision="fp16", fused=True),
            Checkpoints(folder),
        )
        run.trainer.attach(saver, StopAt(stop)).fit(
            run.data, epochs=3, evals=run.evals, resume=saver.latest()
        )
        return saver.latest().load()["state"]

    fit(tmp_path / "b", 0, 8)
    assert_same(fit(tmp_path / "b", 1, None), fit(tmp_path / "a", 0, None))


def test_compiled_models_give_each_steps_own_metrics(device):
    losses = []
    for compiled in (False, True):
        run, log = job(device=device, size=24), Rows(every=Every(steps=1))
        run.model[2].eval()  # A compiled dropout draws other numbers.
        options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
        loss = torch.compile(run.loss, **options) if compiled else run.loss
        data = list(run.data)
        Engine(Backprop(run.model, run.optimizer, loss)).attach(log, WarmupCosine()).fit(
            data, epochs=2
        )
        losses.append([row["train/loss"] for row in log.of("iter_end")])
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)
