"""The accelerator path, on the CPU: no hidden sync, and the order of streams."""

import collections

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import Rows
from trainbus import (
    Backprop,
    Engine,
    Every,
    IterEnd,
    JsonlLog,
    Mean,
    Progress,
    StopOnNonFinite,
    WarmupCosine,
)
from trainbus.engine.runtime import device

READS = {
    "item",
    "tolist",
    "cpu",
    "numpy",
    "__bool__",
    "__float__",
    "__int__",
    "__repr__",
    "__format__",
}


class Reads(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.count = kind, collections.Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in READS and (isinstance(args[0], self.kind) or args[0].is_meta):
            self.count[function.__name__] += 1
        return function(*args, **(kwargs or {}))


class Remote(torch.Tensor):
    """Has real values, but is not a plain host tensor, so it takes the accelerator's path."""


def remote(value):
    return torch.tensor(float(value)).as_subclass(Remote)


def test_no_step_reads_the_device(monkeypatch, tmp_path):
    """A meta tensor has no values, so any read outside the batched transfer raises."""
    transfers = []

    def download(self, scalars):
        transfers.append(len(scalars))
        return lambda: [1.0] * len(scalars)

    monkeypatch.setattr(device.Device, "download", download)
    monkeypatch.setattr("trainbus.engine.metrics.buffer.BATCH_SECONDS", 1e9)
    model = nn.Linear(4, 1, device="meta")

    def loss(x):
        return {"loss": Mean(model(x).mean(), (x > 0).sum()), "peak": x.max()}

    step = Backprop(
        model, torch.optim.SGD(model.parameters(), 0.1), loss, accumulate=2, clip_norm=1
    )
    trainer = Engine(step).attach(
        WarmupCosine(), StopOnNonFinite(), JsonlLog(tmp_path / "l"), Progress()
    )
    with Reads(Remote) as reads:
        trainer.fit([torch.ones(2, 4)] * 128, epochs=1)
    assert not reads.count
    assert collections.Counter(transfers) == {16 * (2 * 3 + 1): 4, 1: 64}  # And each count.


@pytest.mark.parametrize(("fused", "syncs"), [(True, 0), (False, 5)])
def test_fp16_syncs_only_with_an_optimizer_that_is_not_fused(fused, syncs):
    class Scalars(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), fused=fused)
    step = Backprop(model, optimizer, lambda x: model(x).mean(), precision="fp16", clip_norm=1)
    with Scalars() as scalars:
        for _ in range(5):
            step(torch.ones(1, 2))
    assert scalars.count == syncs


def test_late_metrics_are_each_steps_own_and_reading_one_early_is_the_handlers_choice(monkeypatch):
    monkeypatch.setattr("trainbus.engine.metrics.buffer.BATCH_SECONDS", 1e9)
    tensor, log, early = remote(0), Rows(every=Every(steps=1)), []
    trainer = Engine(lambda n: Mean(tensor.fill_(n), remote(2))).attach(log)
    trainer.on(IterEnd)(
        lambda e: early.append((e.ready, dict(e.metrics))) if e.step == 40 else None
    )
    with Reads(Remote) as reads:
        result = trainer.fit(range(1, 101), epochs=1)
    assert [row["train/loss"] for row in log.of("iter_end")] == list(range(1, 101))
    assert early == [(False, {"train/loss": 40})]
    assert result.metrics["train/loss"] == 50.5
    assert reads.count == {"tolist": 7}


@pytest.mark.parametrize("bad", [1, 16, 17])
def test_a_nan_on_the_device_stops_the_run_within_32_steps(bad):
    trainer = Engine(lambda n: remote("nan" if n == bad else 1)).attach(StopOnNonFinite())
    result = trainer.fit(range(1, 100), epochs=1)
    assert bad < result.step <= bad + 32
    assert result.reason.endswith(f"at step {bad}")


def test_a_compiled_step_is_not_recompiled_as_the_rate_moves(tmp_path):
    graphs, ends = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for compiled in (True, False):
        torch.manual_seed(0)
        model = nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1))
        if compiled:
            optimizer.step = torch.compile(optimizer.step, backend=backend)
        counts = []
        trainer = Engine(Backprop(model, optimizer, lambda x, m=model: m(x).square().mean()))
        trainer.attach(WarmupCosine(warmup_steps=3)).on(IterEnd)(
            lambda e, c=counts: c.append(len(graphs))
        )
        ends.append(dict(trainer.fit([torch.ones(1, 2)], steps=10).metrics))
        assert counts[1] == counts[-1] > 0
    assert ends[0] == pytest.approx(ends[1], rel=1e-4)
