"""The real thing. Each test also runs on the CPU, where it checks the test's own plumbing."""

import copy
import gc

import pytest
import torch

from tests.support import At, Rows, StopAt, assert_same, job, state_of
from trainbus import (
    Backprop,
    Checkpoints,
    Engine,
    Every,
    IterEnd,
    RunFolder,
    Save,
    Snapshot,
    StopOnNonFinite,
    WarmupCosine,
)
from trainbus.engine.state.copying import Copy

pytestmark = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_no_step_makes_a_blocking_call(device, precision):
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


class Busy:
    """Queues a long kernel, and says whether the host got here without waiting for it.

    This sees every kind of wait, where `set_sync_debug_mode` misses `Event.synchronize`.
    """

    def __init__(self, device, cycles):
        self.behind = torch.cuda.Event() if device == "cuda" else None
        if self.behind:
            torch.cuda._sleep(cycles)
            self.behind.record()

    def still(self):
        return not (self.behind and self.behind.query())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_neither_a_step_nor_a_save_waits_for_the_newest_work(device, precision, tmp_path):
    run, busy, waited = job(device=device, size=240, precision=precision, fused=True), [], []
    saved = []

    @run.trainer.on(IterEnd)
    def watch(event):
        if busy and not busy.pop().still():
            waited.append(event.step)
        if 25 <= event.step < 55:  # The first steps and the first save allocate.
            busy.append(Busy(device, 200_000_000))

    @run.trainer.on(Snapshot)
    async def note(event):
        saved.append(event.step)

    saver = Checkpoints(tmp_path, every=Every(steps=20))
    run.trainer.attach(saver, Rows(every=Every(steps=1))).fit(run.data, epochs=1)
    assert 40 in saved
    assert not waited


def test_a_snapshot_racing_a_long_kernel(device):
    run, found = job(device=device, width=4096, fused=True), {}

    @run.trainer.on(IterEnd)
    def save(event):
        if event.step == 3:
            found["raced"] = found["busy"].still()
        if event.step == 2:
            copy.deepcopy(state_of(run))  # The copy below then finds its memory in the cache.
            found["busy"] = Busy(device, 4_000_000_000)
            for state in run.optimizer.state.values():
                state["exp_avg"].mul_(2)  # Queued behind the long kernel, yet part of the snapshot.
            found["live"] = copy.deepcopy(state_of(run))
            return Save()

    @run.trainer.on(Snapshot)
    async def note(event):
        found.setdefault("saved", copy.deepcopy(event.contents["state"]))

    run.trainer.fit(run.data, epochs=1)
    assert found["raced"], "The long kernel ended before the next update was queued"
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


@pytest.mark.parametrize("accumulate", [1, 2])
def test_compiled_models_give_each_steps_own_metrics(device, accumulate):
    losses = []
    for compiled in (False, True):
        run, log = job(device=device, size=24), Rows(every=Every(steps=1))
        run.model[2].eval()  # A compiled dropout draws other numbers.
        options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
        loss = torch.compile(run.loss, **options) if compiled else run.loss
        data = list(run.data)
        step = Backprop(run.model, run.optimizer, loss, accumulate=accumulate)
        Engine(step).attach(log, WarmupCosine()).fit(data, epochs=2)
        losses.append([row["train/loss"] for row in log.of("iter_end")])
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)


@pytest.mark.parametrize(
    ("options", "prefetch"),
    [
        ({"loader": {"num_workers": 2}}, False),
        ({"loader": {"num_workers": 2}}, True),
        ({"global_batches": 2}, False),
    ],
    ids=["workers", "prefetch", "global_batches"],
)
def test_each_way_of_loading_resumes_to_the_same_bits(device, options, prefetch, tmp_path):
    def fit(folder, start, stop):
        run, saver = job(device=device, start=start, **options), Checkpoints(folder)
        run.data.pin_memory = device == "cuda"
        run.trainer.attach(saver, StopAt(stop))
        run.trainer.fit(
            run.data, epochs=3, evals=run.evals, prefetch=prefetch, resume=saver.latest()
        )
        return saver.latest().load()["state"]

    fit(tmp_path / "b", 0, 4)
    assert_same(fit(tmp_path / "b", 1, None), fit(tmp_path / "a", 0, None))


def test_explain_names_a_poisoned_sample(device, tmp_path):
    run, folder = job(device=device, loader={"shuffle": False}), RunFolder(tmp_path, progress=False)
    run.data.dataset.x[9] = torch.nan
    run.trainer.attach(folder, StopOnNonFinite()).fit(run.data, epochs=1)
    again = job(device=device, data=run.data)
    found = again.trainer.attach(RunFolder(tmp_path, progress=False)).explain(3, run.data, epochs=1)
    assert list(found.culprits) == [9]


def test_a_compiled_optimizer_can_be_saved_at_every_step(device, tmp_path):
    run, saver = job(device=device), Checkpoints(tmp_path, every=Every(steps=1))
    run.optimizer.step = torch.compile(run.optimizer.step, backend="aot_eager")
    run.trainer.attach(saver).fit(run.data, epochs=1)
    saved = saver.latest().load()["state"]["model"]
    assert_same(saved, {name: each.cpu() for name, each in run.model.state_dict().items()})
