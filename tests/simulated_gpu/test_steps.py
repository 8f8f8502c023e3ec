"""A step never leaves the device idle, and gives the numbers that it gives on the CPU."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.simulated_gpu import LOG, SIM, Api, kernels, seen
from tests.simulated_gpu.test_uploads import KINDS
from tests.support import At, Rows
from trainbus import Backprop, Engine, Eval, Every, Mean, StopOnNonFinite, WarmupCosine
from trainbus.engine.ranks import ordered_sum
from trainbus.engine.runtime.device import Device, open_device, widest_float


def linear(device=SIM):
    torch.manual_seed(0)
    model = nn.Linear(3, 1).to(device)
    return model, torch.optim.Adam(model.parameters(), 0.1, fused=True)


def waits_in_steps(step, data, steps):
    """The syncs and races from the second step to the one before the last."""
    found = []
    trainer = Engine(step).attach(Rows(every=Every(steps=1)), WarmupCosine(), StopOnNonFinite())
    trainer.bus.iter_end.connect(lambda event: LOG.clear() if event.step == 1 else None)
    trainer.attach(At(steps - 1, lambda: found.extend(LOG)))
    assert trainer.fit(data, epochs=1).step == steps
    return [entry for entry in found if entry.kind in ("sync", "race", "reuse")]


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_makes_no_sync_whatever_the_batch(kind):
    (wrap, unwrap), (model, optimizer) = KINDS[kind], linear()
    step = Backprop(model, optimizer, lambda batch: model(unwrap(batch)).square().mean())
    assert not waits_in_steps(step, [wrap(torch.randn(4, 3))] * 6, 6)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("accumulate", "steps"), [(1, 36), (2, 5)])
def test_a_step_makes_no_sync_with_its_count_on_the_device(precision, accumulate, steps):
    model, optimizer = linear()

    def loss(x):
        return {"loss": Mean(model(x).square().mean(), (x != 0).sum()), "peak": x.max()}

    options = {"precision": precision, "accumulate": accumulate, "clip_norm": 1}
    step = Backprop(model, optimizer, loss, **options)
    assert not waits_in_steps(step, [torch.randn(4, 3)] * accumulate * steps, steps)


@pytest.mark.parametrize("accumulate", [1, 2, 4])
def test_an_empty_batch_changes_nothing_and_makes_no_sync(accumulate):
    full, empty = torch.randn(4, 3), torch.zeros(4, 3)

    def train(data, device):
        model, optimizer = linear(device)

        def loss(x):
            valid = x[:, :1] != 0
            return Mean((model(x).square() * valid).sum() / valid.sum(), valid.sum())

        Engine(Backprop(model, optimizer, loss, accumulate=accumulate)).fit(data, epochs=1)
        return model.weight.detach().cpu(), int(optimizer.state[model.weight]["step"])

    # The windows: an empty one, one that begins with empty batches, and a short one.
    weight, updates = train([empty] * (2 * accumulate - 1) + [full, full], SIM)
    assert not seen("sync", "updater.py")
    assert updates == 2
    assert torch.allclose(weight, train([full] * 2 * accumulate, "cpu")[0])


def test_accumulated_gradients_leave_the_memory_of_a_cuda_graph(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._inductor.cudagraph_trees", sys)
    model, output = nn.Linear(1, 1, bias=False).to(SIM), torch.zeros(1, 1, device=SIM)

    class Graphed(torch.autograd.Function):
        """Each replay writes its gradient to the same memory."""

        @staticmethod
        def forward(context, weight, x):
            output.copy_(x)
            return (weight * x).sum()

        @staticmethod
        def backward(context, gradient):
            return output.mul_(gradient).detach(), None

    optimizer = torch.optim.SGD(model.parameters())
    step = Backprop(model, optimizer, lambda x: Graphed.apply(model.weight, x), accumulate=2)
    Engine(step).fit([torch.full((1, 1), 2.0), torch.full((1, 1), 8.0)], epochs=1)
    assert model.weight.grad.item() == 5


@pytest.mark.parametrize("streams", [True, False], ids=["like an XPU", "like MPS"])
def test_a_device_without_float64_takes_batches_and_gives_metrics(monkeypatch, request, streams):
    monkeypatch.setattr(kernels, "REFUSED", {torch.float64})
    widest_float.cache_clear()
    request.addfinalizer(widest_float.cache_clear)
    if not streams:
        monkeypatch.delattr(Api, "Stream")
    assert (type(open_device(torch.device(SIM))) is Device) != streams
    model, optimizer = linear()
    x = torch.full((2, 3), 0.5, dtype=torch.float64)
    data = [{"x": x, "graph": KINDS["graph"][0](x)}] * 2

    def loss(batch):
        return {"loss": model(batch["x"]).mean(), "peak": batch["graph"][0].x.max()}

    evals = {"val": Eval(data, lambda batch: {"first": batch["x"][:, 0]})}
    metrics = Engine(Backprop(model, optimizer, loss)).fit(data, epochs=1, evals=evals).metrics
    assert metrics["train/peak"] == metrics["val/first"] == 0.5


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    """A group of one, in which the device's collectives are copies on its stream."""

    def copy(to, source, group=None, async_op=False):
        to.copy_(source)
        return SimpleNamespace(wait=lambda: None)

    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    monkeypatch.setattr(dist, "all_to_all_single", copy)
    monkeypatch.setattr(ordered_sum, "_all_gather", copy)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_global_batches_make_no_sync_and_the_ordered_sum_changes_no_bit(precision, one_rank):
    data, weights = list(torch.randn(20, 4, 3)), []
    for sums in (False, True):
        model, optimizer = linear()
        model.register_buffer("seen", torch.zeros((), device=SIM))

        def loss(x, model=model):
            model.seen += 1
            noisy = x + torch.rand(x.shape, device=SIM)
            return Mean(model(noisy).square().mean(), (x > 0).sum())

        step = Backprop(model, optimizer, loss, global_batches=3, clip_norm=1, precision=precision)
        if sums:
            step._any_ranks._sum = ordered_sum.OrderedSum(None)
        assert not waits_in_steps(step, data, 7)
        assert model.seen.item() == 7
        weights.append(model.weight.detach().cpu())
    assert torch.equal(*weights)
