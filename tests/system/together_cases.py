"""The cases of test_together.py. Every rank runs `together_cases.py FOLDER CASE...`."""

import errno
import itertools
import os
import random
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint
from torch.utils.data import BatchSampler, DataLoader

from tests.support import StopAt, assert_same, seed
from trainbus import (
    Backprop,
    Checkpoint,
    Checkpoints,
    Engine,
    Eval,
    ResumeWarning,
    distribute,
    split,
)
from trainbus._checkpoint import shards
from trainbus._common.tensors import is_shard
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.ranks.groups import join

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def weights(*tensors):
    return [(each.full_tensor() if is_shard(each) else each).detach().clone() for each in tensors]


def assert_alike(tensors):
    everywhere = Collectives().gather(weights(*tensors))
    assert_same(everywhere, [everywhere[0]] * WORLD)


class Branches(nn.Module):
    """A batch's first number chooses a head. The last head is never used."""

    def __init__(self, reentrant=False):
        super().__init__()
        self.first, self.middle, self.reentrant = nn.Linear(3, 3), nn.Linear(3, 3), reentrant
        self.heads = nn.ModuleList(nn.Linear(3, 1) for _ in range(3))

    def forward(self, x):
        y = self.first(x)
        for _ in range(2):
            y = checkpoint(self.middle, y, use_reentrant=True) if self.reentrant else self.middle(y)
        return self.heads[int(x[0, 0] > 0)](y).square().mean()


def batches(count):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(1 + n % 3, 3, generator=generator) for n in range(count)]


def joined_gradients(folder):
    """However the model is run, the weights are those of one process that has every batch."""

    def build(start, way, wrap):
        seed(start)
        net = Branches(way == "reentrant" and wrap)
        scale, table = nn.Parameter(torch.rand(())), nn.Embedding(9, 1, sparse=True)
        net.first.requires_grad_(False)
        model = {"torch's": torchs_ddp}.get(way, distribute)(net) if wrap else net
        net.first.requires_grad_(True)
        trained = [*net.parameters(), scale, table.weight]

        def loss(x):
            looked_up = table(torch.tensor([0, 4])).sum() if len(x) == 3 else 0
            return (net if way == "bypassed" else model)(x) * scale + looked_up

        return model, torch.optim.SGD(trained, 0.05), loss, trained

    ways, data = ["plain", "reentrant", "bypassed", "torch's"], batches(3 * WORLD - 1)
    for way, accumulate in itertools.product(ways, (1, 2)):
        *parts, expected = build(0, way, False)
        _, optimizer, loss = parts
        for start in range(0, len(data), WORLD * accumulate):
            window = data[start : start + WORLD * accumulate]
            optimizer.zero_grad()
            (sum(loss(x) * len(x) for x in window) / sum(map(len, window))).backward()
            optimizer.step()
        *parts, trained = build(RANK, way, True)
        Engine(Backprop(*parts, accumulate=accumulate)).fit(split(iter(data)), epochs=1)
        torch.testing.assert_close(trained, expected, msg=f"{way}, accumulate={accumulate}")
        assert_alike(trained)
        assert trained[-3].grad is None


def torchs_ddp(module):
    return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)


def subgroups(folder):
    groups = [dist.new_group([0]), dist.new_group(list(range(1, WORLD)))]
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    net.register_buffer("home", torch.tensor(float(RANK)))
    model = distribute(net, process_group=groups[RANK > 0], cpu=True)

    def loss(x):
        return model(x).mean()

    step = Backprop(model, torch.optim.SGD(model.parameters(), 1), loss, accumulate=2)
    data = [torch.full((1 + RANK, 1), RANK + 1.0)]
    Engine(step).fit(iter(data * 3), epochs=1, evals={"val": Eval(data, loss)})
    sizes = range(2, WORLD + 1) if RANK else [1]
    assert net.weight.item() == pytest.approx(-2 * sum(n * n for n in sizes) / sum(sizes))
    assert net.home == min(RANK, 1)


def overflow(folder):
    """One rank's infinite gradient, in one shard or outside the model, skips the step on all."""
    for shard, outside in itertools.product((False, True), repeat=2):
        model = distribute(nn.Linear(3, WORLD, bias=False), shard=shard)
        extra = nn.Parameter(torch.ones(()))
        trained = [*model.parameters(), *([extra] if outside else [])]

        def loss(x, model=model, extra=extra, outside=outside):
            y = model(torch.ones(3)).float()
            return (y.sum() + extra * x if outside else y[0] * x + y.sum()) * 1e-3

        step = Backprop(model, torch.optim.SGD(trained, 1), loss, precision="fp16", clip_norm=1e-4)
        before = weights(*trained)
        bad = torch.tensor(float("inf") if RANK == 1 else 1.0)
        assert Engine(step).fit([bad], epochs=1).metrics["train/skipped"] == 1
        assert_same(weights(*trained), before)
        good = split([torch.tensor(1.0)] * WORLD)
        assert Engine(step).fit(good, epochs=1).metrics["train/skipped"] == 0
        moved = torch.cat(
            [(a - b).flatten() for a, b in zip(weights(*trained), before, strict=True)]
        )
        assert moved.norm().item() == pytest.approx(1e-4, rel=0.01)
        assert_alike(trained)


def padding(folder):
    torchmetrics = pytest.importorskip("torchmetrics")
    model = distribute(nn.Linear(3, WORLD), shard=True)

    def size(batch):
        return {"size": model.weight.detach().abs().sum()}

    data = split(batches(WORLD + 1))
    found = Engine(size, state={"model": model}).fit(
        data, epochs=1, evals={"val": Eval(data, size)}
    )
    expected = pytest.approx(weights(model.weight)[0].abs().sum().item())
    assert found.metrics == {"train/size": expected, "val/size": expected}

    def metrics(**options):
        three = {"task": "multiclass", "num_classes": 3, **options}
        both = [torchmetrics.AUROC(**three), torchmetrics.AveragePrecision(**three)]
        return {
            "all": torchmetrics.MetricCollection([*both, torchmetrics.Accuracy(**three)]),
            "mrr": torchmetrics.retrieval.RetrievalMRR(**options),
        }

    def arguments(x):
        labels = torch.arange(6) % 3
        return {"all": (x.softmax(1), labels), "mrr": (x[:, 0], labels == 0, torch.arange(6) // 3)}

    ours = metrics()
    for count in (1, WORLD + 1, 1):
        seed(count)
        data = [torch.randn(6, 3) for _ in range(count)]
        alone = metrics(sync_on_compute=False)
        for x, name in itertools.product(data, alone):
            alone[name].update(*arguments(x)[name])
        expected = {f"val/all/{name}": float(v) for name, v in alone["all"].compute().items()}
        found = Engine(float).evaluate({"val": Eval(split(data), arguments, metrics=ours)})
        assert found == pytest.approx(expected | {"val/mrr": float(alone["mrr"].compute())})


def fit(folder, stop=None, net=lambda: nn.Sequential(nn.Linear(3, 7), nn.Linear(7, 2)), **options):
    seed(0)
    model, saver = distribute(net(), **options), Checkpoints(folder)
    step = Backprop(model, torch.optim.Adam(model.parameters()), lambda x: model(x).square().mean())
    trainer = Engine(step).attach(saver, StopAt(stop))
    trainer.fit(split(batches(4 * WORLD)), epochs=1, resume=saver.latest())
    return model, saver


def resuming(folder):
    sides = (2, WORLD // 2) if WORLD % 2 == 0 else (1, WORLD)
    ways = [{"net": lambda: Branches(reentrant=True)}]
    for shape in (sides, (WORLD, 1)):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards"))
        ways.append({"shard": True, "mesh": mesh, "reshard_after_forward": False})
    for number, options in enumerate(ways):
        unbroken, _ = fit(folder / f"a{number}", **options)
        fit(folder / f"b{number}", 2, **options)
        resumed, saver = fit(folder / f"b{number}", **options)
        assert_same(weights(*resumed.parameters()), weights(*unbroken.parameters()))
        saved = saver.latest().load()["state"]["model"]
        assert_same(list(saved.values()), weights(*resumed.parameters()))
    with pytest.raises(ValueError, match="shard=True"):
        distribute(nn.Linear(1, 1), mesh=mesh)

    fit(folder / "static", 2, static_graph=True)
    with pytest.warns(ResumeWarning, match="regroups its gradients"):
        fit(folder / "static", static_graph=True)


def own_share(folder):
    def net():
        return nn.Sequential(nn.Linear(3, 6000, bias=False))

    fit(folder, 2, net, shard=True)
    sizes, real = [], torch.load

    def load(source, **options):
        loaded = real(source, **options)
        sizes.extend([loaded.numel()] if isinstance(loaded, torch.Tensor) else [])
        return loaded

    with mock.patch("torch.load", load):
        fit(folder, None, net, shard=True)
    # A weight and its two moments, each read once to load it and at most twice to check it.
    assert set(sizes) == {18000 // WORLD} and len(sizes) <= 9


def failing_disk(folder):
    real, failures = os.fsync, [OSError(errno.EIO, "flaky")] * (2 if RANK == 1 else 0)

    def fsync(descriptor):
        if failures:
            raise failures.pop()
        real(descriptor)

    with mock.patch("os.fsync", fsync):
        _, saver = fit(folder, shard=True)
    assert not failures and len(list(folder.glob("*.shards"))) == 1
    path = saver.latest().path
    contents = {"w": distribute(nn.Linear(2, 4), shard=True).weight.detach()}
    group, odd = Collectives().shard_group(), folder / os.fsdecode(b"caf\xe9[1]") / "a.pt"
    written = shards.write(odd, contents, group)
    assert_same(shards.assemble(odd, written)["w"], contents["w"].full_tensor())
    assert RANK or shards.write(odd, contents, group) == written  # Alone, as a retry is.

    failures += [OSError(errno.EIO, "dead")] * (99 if RANK == 1 else 0)
    with (
        mock.patch("os.fsync", fsync),
        mock.patch("trainbus._common.aio.RETRY_SECONDS", -1),
        pytest.raises(RuntimeError, match=r"shards of .*dead"),
    ):
        shards.write(folder / "b.pt", contents, group)
    lazy = Checkpoint.read(path).load_lazily()["state"]["model"]["0.weight"]
    with mock.patch.object(Path, "open", side_effect=OSError(errno.EIO, "unreadable")):
        with pytest.raises(OSError, match="unreadable"):
            shards.verify(odd, written)
        with mock.patch("trainbus._common.aio.RETRY_SECONDS", -1), pytest.raises(OSError):
            lazy.clone()


class Random:
    """Draws from every kind of stream, for each index."""

    def __init__(self):
        self.own, self.array = torch.Generator(), np.random.default_rng(0)

    def __iter__(self):
        for number in itertools.count():
            assert number < 20_000
            drawn = torch.randint(99, ()) + torch.randint(99, (), generator=self.own)
            yield int(drawn + random.randrange(99) + self.array.integers(99)) % 99


def lazy_split(folder):
    def loader():
        return split(DataLoader(range(99), batch_sampler=BatchSampler(Random(), 1, False)))

    def run(name, steps):
        seed(0)
        seen, saver = [], Checkpoints(folder / name)
        trainer = Engine(lambda x: seen.append((int(x), random.random())), state={"seen": seen})
        trainer.attach(saver).fit(loader(), steps=steps, resume=saver.latest())
        return seen

    run("b", 100)
    assert run("b", 180) == run("a", 180)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("error", ResumeWarning)
    join()
    for case in sys.argv[2:]:
        try:
            globals()[case](Path(sys.argv[1], case))
        except BaseException:
            traceback.print_exc()
            continue
        print(f"passed {case}\n", end="", flush=True)
