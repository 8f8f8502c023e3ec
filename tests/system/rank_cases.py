"""The cases of test_ranks.py. Every rank runs `rank_cases.py FOLDER CASE...`, and asserts."""

import dataclasses
import os
import queue
import resource
import signal
import sys
import threading
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.support import At, Noisy, Once, Rows, StopAt, assert_same, read_log, seed
from trainbus import (
    Backprop,
    Checkpoints,
    EarlyStopping,
    Engine,
    EpochEnd,
    Eval,
    Every,
    IterEnd,
    Mean,
    Monitor,
    ResumeWarning,
    Rollback,
    RollBackOnSpike,
    RunEnd,
    RunFolder,
    RunStart,
    SinkError,
    Stop,
    ValEnd,
    WarmupCosine,
    distribute,
    split,
)
from trainbus._common import aio
from trainbus._common.tensors import is_shard
from trainbus.engine.ranks import collectives
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.ranks.groups import join
from trainbus.sinks.live.sender import send

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
LOSS = Monitor("val/loss", "min")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(40, 40), nn.Linear(40, 40)])
        self.norm, self.head, self.tied = nn.BatchNorm1d(40), nn.Linear(40, 3), nn.Linear(40, 3)
        self.tied.weight = self.head.weight

    def forward(self, x):
        for block in self.blocks:
            x = F.dropout(block(x).tanh(), 0.1, self.training)
        x = self.norm(x)
        return self.head(x) + self.tied(x * x)


def build(shard, start=0, **options):
    seed(start)
    model = distribute(Net(), shard=shard)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def loss(batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    return SimpleNamespace(
        model=model,
        trainer=Engine(Backprop(model, optimizer, loss, clip_norm=1, **options)),
        data=split(DataLoader(Noisy(26), 4, shuffle=True)),
        evals={"val": Eval(split(DataLoader(Noisy(4), 2)), loss)},
    )


def fit(folder, shard, *extra, start=0, epochs=3, every=Every(steps=1), **options):
    run = build(shard, start, **options)
    files = RunFolder(
        folder, best=LOSS, save_every=every, log_every=Every(steps=2), report=False, progress=False
    )
    run.trainer.attach(files, WarmupCosine(total_steps=20), EarlyStopping(LOSS, patience=9), *extra)
    run.trainer.fit(run.data, epochs=epochs, evals=run.evals, resume=files.latest())
    return files


def outcome(files):
    return files.latest().load(), read_log(files.path / "log.jsonl")


def everywhere(value):
    return Collectives().gather(value)


def means(folder):
    values = torch.tensor([0.0, 0, 0, 0, 10])
    metric = pytest.importorskip("torchmetrics").MeanMetric()
    for size in (2, 5):  # With 5, only rank 0 has a batch.
        trainer, seen = Engine(torch.mean), []
        trainer.on(ValEnd)(seen.append)
        data = split(DataLoader(values, size))
        evals = {
            "val": Eval(data, lambda x: {"x": x, "m": x}, metrics={"m": metric}),
            "ids": Eval(split(DataLoader(range(5), size)), lambda x: [{"id": i} for i in x]),
        }
        result = trainer.fit(data, epochs=1, evals=evals)
        assert result.metrics == {"train/loss": 2, "val/x": 2, "val/m": 2}
        assert [record["id"] for record in seen[0].records["ids"]] == [0, 1, 2, 3, 4]


def gradients(folder):
    seed(0)
    data = [torch.randn(size, 3) for size in (1, 9, 2, 5, 3, 4, 7)]
    for shard, accumulate, sized in [(s, a, z) for s in (0, 1) for a in (1, 2) for z in (1, 0)]:
        seed(0)
        plain = nn.Linear(3, 2)
        optimizer = torch.optim.SGD(plain.parameters(), 0.1)
        for start in range(0, len(data), WORLD * accumulate):
            optimizer.zero_grad()
            plain(torch.cat(data[start : start + WORLD * accumulate])).square().mean().backward()
            optimizer.step()

        seed(RANK)
        model, syncs = distribute(nn.Linear(3, 2), shard=bool(shard)), []
        if not shard:
            model.register_comm_hook(None, counting(syncs))
        step = Backprop(
            model,
            torch.optim.SGD(model.parameters(), 0.1),
            lambda x, m=model: Mean(m(x).square().mean(), torch.tensor(len(x))),
            accumulate=accumulate,
        )
        result = Engine(step).fit(split(data if sized else iter(data)), epochs=1)
        ours = [p.full_tensor() if is_shard(p) else p for p in model.parameters()]
        torch.testing.assert_close(ours, list(plain.parameters()))
        assert shard or not sized or len(syncs) == result.step


def counting(syncs):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    def hook(state, bucket):
        syncs.append(1)
        return allreduce_hook(None, bucket)

    return hook


def shuffling(folder):
    seed(0)
    epochs, draws = [], []
    trainer = Engine(lambda x: epochs[-1].extend(x.tolist()) or draws.append(torch.rand(()).item()))
    data = split(DataLoader(range(12), 2, shuffle=True))
    epochs.append([])
    trainer.bus.epoch_end.connect(lambda event: epochs.append([]))
    trainer.fit(data, epochs=2)
    first, second = (sum(everywhere(epoch), []) for epoch in epochs[:2])  # noqa: RUF017
    assert first != second and sorted(first) == sorted(second) == list(range(12))
    assert len(set(everywhere(draws[0]))) == WORLD


def agreement(folder):
    run, read, log = build(False), [], Rows(every=Every(steps=1))
    saver = Checkpoints(folder, every=Every(steps=1), keep=None)

    @run.trainer.attach(saver, log).on(IterEnd)
    def only_rank_1(event):
        if RANK == 1:
            read.append(event.metrics["train/loss"])
            return Stop("rank 1 asked") if event.step == 2 else None

    result = run.trainer.fit(run.data, epochs=3)
    assert (result.step, result.reason) == (2, "rank 1 asked")
    assert sorted(path.name for path in folder.glob("*.pt")) == [
        "step-00000001.pt",
        "step-00000002.pt",
    ]
    assert everywhere(read)[1] == [row["train/loss"] for row in everywhere(log.rows)[0]]
    assert bool(log.rows) == (RANK == 0)

    with pytest.raises(SystemExit) as caught:
        fit(
            folder / "signal",
            False,
            At(2, lambda: RANK == 1 and signal.raise_signal(signal.SIGTERM)),
        )
    assert (caught.value.code, RunFolder(folder / "signal").latest().step) == (143, 2)


@dataclasses.dataclass
class Seen:
    batch: torch.Tensor


def emitting(folder):
    """A user's event keeps its place among steps whose metrics come late, on rank 0 alone."""
    trainer, heard = Engine(lambda x: trainer.emit(Seen(x)) or x), []

    async def note(event):
        heard.append(event.step if isinstance(event, IterEnd) else -event.batch.item())

    trainer.on(Seen)(note), trainer.on(IterEnd)(note)
    trainer.fit(torch.arange(1.0, 41), epochs=1)
    assert heard == [n for step in range(1, 41) for n in (-step, step) if RANK == 0]


def resuming(folder):
    groups = {True: set(), False: set()}
    for name in ("all_reduce", "all_gather", "broadcast", "gather", "scatter"):
        real = getattr(dist.distributed_c10d, name)

        def spy(*arguments, real=real, **options):
            group = options.get("group") or dist.group.WORLD
            groups[threading.current_thread() is threading.main_thread()].add(group)
            return real(*arguments, **options)

        setattr(dist, name, spy)
        setattr(dist.distributed_c10d, name, spy)

    for shard, options in (
        (False, {}),
        (False, {"accumulate": 2, "precision": "fp16"}),
        (True, {}),
    ):
        here = folder / f"{shard}-{len(options)}"
        unbroken = fit(here / "a", shard, **options)
        for start, stop in enumerate((1, 2, 3, 5, None)):
            resumed = fit(here / "b", shard, StopAt(stop), start=start, **options)
        assert_same(outcome(resumed), outcome(unbroken))
        assert_same(resumed.best().load()["state"], unbroken.best().load()["state"])
    assert groups[False] and not groups[False] & groups[True]


def leave_for_other_ranks(folder):
    for shard in (False, True):
        fit(folder.parent / f"handed-{shard}", shard, StopAt(4))


def take_over(folder):
    for shard in (False, True):
        for source in (False, True):
            latest = RunFolder(folder.parent / f"handed-{source}").latest()
            run = build(shard)
            with pytest.warns(ResumeWarning, match=f"number of ranks was 3 and is {WORLD}"):
                run.trainer.fit(run.data, steps=4, resume=latest)
            plain = Net()
            plain.load_state_dict(latest.load()["state"]["model"])
            ours = getattr(run.model, "module", run.model).state_dict()
            assert_same(
                {k: v.full_tensor() if is_shard(v) else v for k, v in ours.items()},
                dict(plain.state_dict()),
            )
            with pytest.warns(ResumeWarning):
                assert run.trainer.fit(run.data, epochs=3, resume=latest).epoch == 3


def empty_batches(folder):
    """The mean of nothing is NaN: on every rank but the first, and then on all."""
    for shard in (False, True):
        seed(0)
        model = distribute(nn.Linear(1, WORLD, bias=False), shard=shard)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)

        def loss(count, model=model):
            return Mean(model(torch.ones(1)).sum() * count / count, count)

        def whole(weight):
            return (weight.full_tensor() if is_shard(weight) else weight).detach().clone()

        before = whole(next(model.parameters()))
        data = [torch.tensor(float(RANK == 0)), torch.tensor(0.0)]
        Engine(Backprop(model, optimizer, loss)).fit(data, epochs=1)
        torch.testing.assert_close(whole(next(model.parameters())), before - 1)


def everyday(folder):
    """Two optimizers and an average, with one rank's gradient poisoned, across a resume."""

    def train(name, shard, stop):
        seed(0)
        model, saver = distribute(nn.Linear(4, 6), shard=shard), Checkpoints(folder / name)
        both = [torch.optim.Adam([each], 0.1) for each in model.parameters()]
        options = {"clip_norm": 1, "skip_nonfinite": True, "ema": 0.5}
        trainer = Engine(Backprop(model, both, lambda x: model(x).square().mean(), **options))
        data = [
            torch.full((2, 4), torch.nan if (n, RANK) == (1, 1) else n + RANK)
            for n in (0.0, 1.0, 2.0, 3.0)
        ]
        evals = {"val": Eval([torch.ones(1, 4)], lambda x: model(x).sum(), every=Every(steps=1))}
        trainer.attach(saver, StopAt(stop))
        result = trainer.fit(data, epochs=1, evals=evals, resume=saver.latest())
        rows = split(list(torch.arange(5.0).split(1)))
        assert trainer.predict(rows, lambda x: x * 2) == [0, 2, 4, 6, 8]
        contents = saver.latest().load()
        return contents["state"], contents["scored"], result.metrics

    for shard in (False, True):
        train(f"b{shard}", shard, 3)
        resumed = train(f"b{shard}", shard, None)
        assert_same(resumed, train(f"a{shard}", shard, None))
        assert resumed[2]["train/skipped"] == 0.25


def healing(folder):
    """One rank's batch is poisoned, and later one rank alone asks for a roll-back."""

    def train(name, shard, steps, *extra):
        run = build(shard)
        data = [(rows.x[n : n + 4], rows.y[n : n + 4]) for n in steps]
        data = [
            (x * torch.nan, y) if (n, RANK) == (9, 1) else (x + RANK, y)
            for n, (x, y) in zip(steps, data, strict=True)
        ]
        saver = Checkpoints(folder / name, every=Every(steps=4), keep=None)
        run.trainer.attach(saver, *extra).fit(data, epochs=1)
        return saver.latest().load()["state"]

    rows = Noisy(40)
    for shard in (False, True):
        alone = Once(at20=Rollback(2, 3) if RANK == 1 else None)
        healed = train(f"a{shard}", shard, range(1, 31), RollBackOnSpike(), alone)
        assert_same(
            healed, train(f"b{shard}", shard, [n for n in range(1, 31) if n not in (2, 3, 9)])
        )


def steering(folder):
    """Only rank 0 reads the commands, and every rank's rate changes at the same step."""
    run, files, rates = build(False), RunFolder(folder, report=False, progress=False), []
    answers = []
    sender = threading.Thread(
        target=lambda: answers.extend([send(folder, "lr", 0.5), send(folder, "stop")])
    )
    run.trainer.on(IterEnd)(lambda event: rates.append(event.rates))
    run.trainer.attach(files, At(2, lambda: RANK or sender.start())).fit(run.data, epochs=10**6)
    RANK or sender.join()
    changed, stopped = everywhere(answers)[0]
    assert [each["lr"] for each in rates] == [0.01] * changed + [0.005] * (stopped - changed)
    assert len({float(each) for each in everywhere(run.model.module.head.bias.sum().item())}) == 1
    assert files.latest().step == stopped


def own_state(folder):
    for steps in (2, 4):
        state, saver = {"carry": torch.zeros(()), "same": [0]}, Checkpoints(folder)
        trainer = Engine(state["carry"].add_, state=state).attach(saver)
        trainer.fit([RANK], steps=steps, resume=saver.latest())
    assert state["carry"] == 4 * RANK


def slack(folder):
    """Rank 0 is a step ahead, and in DDP's all-reduce, when rank 1 reads the metrics or stops."""
    for reads in (False, True):
        run, ahead, seen = build(False), folder.with_name(f"ahead-{WORLD}-{reads}"), []
        run.model.register_forward_pre_hook(
            lambda *_, seen=seen, ahead=ahead: ahead.touch() if seen and RANK == 0 else None
        )

        @run.trainer.on(IterEnd)
        def lag(event, reads=reads, ahead=ahead, seen=seen):
            seen.append(event)
            if RANK == 1 and event.step == 1:
                while not ahead.exists():
                    time.sleep(0.01)
                assert not reads or event.metrics["train/loss"] > 0
                return Stop("late")

        assert run.trainer.fit(run.data, epochs=3).step == 2
        assert len({*everywhere(seen[0].metrics["train/loss"])}) == 1

    run, scored = build(False), []
    run.trainer.on(ValEnd)(lambda event: scored.append(event.step))
    run.trainer.fit(
        run.data, steps=7, evals=run.evals, eval_every=Every(seconds=1e-9 if RANK else 1e9)
    )
    assert scored and all(each == scored for each in everywhere(scored))


class Breaks(Noisy):
    def __init__(self, at):
        super().__init__(24)
        self.at, self.loads = [at].__contains__, queue.SimpleQueue()  # Hidden from the resume.

    def __getitem__(self, index):
        self.loads.put(index)
        return 1 / 0 if self.at(self.loads.qsize()) else super().__getitem__(index)


def failures(folder):
    """Every process lives on after each of them, and fits again."""

    def fails(rank):
        name = "ZeroDivisionError"
        if rank == RANK:
            return pytest.raises((ZeroDivisionError, SinkError))
        return pytest.raises(RuntimeError, match=f"rank {rank} failed: .*{name}")

    for kind in (RunStart, IterEnd, EpochEnd, RunEnd):
        run = build(False)
        run.trainer.on(kind)(lambda event: 1 / 0 if RANK == 1 else None)
        with fails(1):
            run.trainer.fit(run.data, epochs=2)

    run = build(False)
    with fails(1):
        unread = SimpleNamespace(load=lambda: 1 / 0)
        run.trainer.fit(run.data, epochs=1, resume=unread if RANK == 1 else None)

    @run.trainer.on(RunEnd)
    async def last_write(event):
        raise ZeroDivisionError

    with fails(0):
        run.trainer.fit(run.data, epochs=1)

    def train(name, loads):
        run, saver, data = build(False), Checkpoints(folder / name), Breaks(loads)
        run.trainer.attach(saver).fit(split(DataLoader(data, 2)), epochs=1, resume=saver.latest())
        return saver.latest().load()["state"]

    with pytest.raises(ZeroDivisionError):
        train("b", 6)
    assert Checkpoints(folder / "b").latest().step == 2
    assert_same(train("b", -1), train("a", -1))


def step_raises(folder):
    collectives.GRACE_SECONDS = 0.5
    run, left = build(False), folder.with_name("left")
    run.model.register_forward_pre_hook(lambda *_: 1 / 0 if RANK else None)
    with pytest.raises(ZeroDivisionError if RANK else RuntimeError, match="division by zero"):
        run.trainer.fit(run.data, epochs=1)
    while RANK and not left.exists():
        time.sleep(0.01)
    left.touch()


def one_rank_raises(folder):
    fit(folder, True, At(2, lambda: RANK == 1 and 1 / 0), epochs=10**6)


def full_disk(folder):
    aio.RETRY_SECONDS = 0.1
    if RANK == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    fit(folder, False, epochs=10**6)


def restart(folder):
    first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    resumed = fit(
        folder / "b", True, At(6, lambda: first and RANK == 1 and os.kill(os.getpid(), 9))
    )
    assert not first
    assert_same(outcome(resumed), outcome(fit(folder / "a", True)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("error", ResumeWarning)
    join()
    for case in sys.argv[2:]:
        globals()[case](Path(sys.argv[1], case))
        print(f"passed {case}\n", end="", flush=True)
