"""The jobs of test_any_ranks.py. `any_ranks_cases.py FOLDER STEP` takes each to that step."""

import json
import os
import random
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tests.support import Noisy, StopAt, seed
from trainbus import (
    Backprop,
    Draws,
    EarlyStopping,
    Engine,
    EpochEnd,
    Eval,
    Every,
    Mean,
    Monitor,
    Repeat,
    ResumeWarning,
    RollBackOnSpike,
    RunFolder,
    WarmupCosine,
    distribute,
    split,
)
from trainbus.engine.optim.backprop import STEP_CONTEXT
from trainbus.engine.ranks import ordered_sum

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
LOSS, SIZE = Monitor("val/loss", "min"), 110  # 28 batches, of which the last is short.


class Net(nn.Module):
    """It has dropout, buffers that its output depends on, and tied, rare and unused parameters."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(40, 40), nn.Linear(40, 40)])
        self.norm, self.scaled = nn.BatchNorm1d(40), spectral_norm(nn.Linear(40, 40))
        self.head, self.tied, self.rare, self.unused = (nn.Linear(40, 3) for _ in range(4))
        self.tied.weight = self.head.weight

    def forward(self, x):
        is_rare = x[0, 0] > 1
        for block in self.blocks:
            x = F.dropout(block(x).relu(), 0.2, self.training)
        x = self.scaled(self.norm(x))
        return self.head(x) + self.tied(x) + (self.rare(x) if is_rare else 0)


class Stream(IterableDataset):
    def __iter__(self):
        rows = Noisy(SIZE)
        return (rows[index] for index in random.sample(range(SIZE), SIZE))


def loader(rows=None, **options):
    return DataLoader(rows or Noisy(SIZE), 4, shuffle=True, **options)


def poisoned():
    rows = Noisy(SIZE)
    rows.x[17] = torch.nan
    return loader(rows)


def listed():
    rows = Noisy(SIZE)
    return list(zip(rows.x.split(4), rows.y.split(4), strict=True))


SAME_BITS = {
    "plain": {},
    "everything": {"step": {"clip_norm": 0.5, "ema": 0.9, "precision": "bf16"}, "tokens": True},
    "fp16": {"step": {"precision": "fp16", "weigh_batches": False, "global_batches": 4}},
    "workers": {"data": lambda: loader(num_workers=1 + WORLD % 2)},
    "prefetch": {"data": lambda: loader(num_workers=1), "fit": {"prefetch": True}, "val": 1},
    "stream": {"data": lambda: DataLoader(Stream(), 4), "fit": {"steps": 18}},
    "list": {"data": listed, "custom": True},
    "draws": {"data": lambda: Draws(lambda: (torch.randn(4, 40), torch.randint(3, (4,))), 28)},
    "repeat": {
        "data": lambda: Repeat(loader()),
        "fit": {"epochs": None, "steps": 18, "eval_every": Every(steps=5)},
    },
    "roll-backs": {"data": poisoned, "attach": lambda: RollBackOnSpike(threshold=float("inf"))},
    "stops early": {
        "attach": lambda: EarlyStopping(LOSS, patience=3),
        "fit": {"epochs": 30},
    },
}
TO_ROUNDING = {"sharded": {"shard": True, "step": {"clip_norm": 0.5}}}


def build(folder, case):
    seed(RANK)  # As many scripts do.
    if case.get("shard"):
        net = nn.Sequential(nn.Linear(40, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Linear(9, 3))
    else:
        net = Net()
    model = distribute(net, shard=case.get("shard", False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)

    def loss(batch):
        logits = model(batch[0])
        if case.get("tokens"):
            return Mean(F.cross_entropy(logits, batch[1], ignore_index=0), (batch[1] > 0).sum())
        return {"loss": F.cross_entropy(logits, batch[1]), "acc": logits.argmax(1) == batch[1]}

    def validate(batch):
        logits = model(batch[0])
        losses = F.cross_entropy(logits, batch[1], reduction="none") + torch.rand(()) / 100
        return {"loss": losses, "mean": (losses,), "acc": (logits, batch[1])}

    step = Backprop(model, optimizer, loss, **{"global_batches": 5, **case.get("step", {})})
    trainer = (
        Engine(lambda x: step(x), state={"main": step}) if case.get("custom") else Engine(step)
    )
    run = RunFolder(
        folder, best=[LOSS], log_every=Every(steps=1), keep=None, progress=False, report=False
    )
    trainer.attach(run, WarmupCosine(warmup_steps=2))
    trainer.attach(*filter(None, [case.get("attach", lambda: None)()]))

    @trainer.on(EpochEnd)
    def draws_in_a_handler(event):
        optimizer.param_groups[0]["weight_decay"] = float(torch.rand(())) / 50

    objects = {
        "mean": torchmetrics.MeanMetric(),
        "acc": torchmetrics.Accuracy("multiclass", num_classes=3),
    }
    val = split(DataLoader(Noisy(20), 3, num_workers=case.get("val", 0)))
    seed(0)
    fit = {
        "epochs": 3,
        "evals": {"val": Eval(val, validate, metrics=objects)},
        **case.get("fit", {}),
    }
    return SimpleNamespace(
        trainer=trainer, run=run, data=split(case.get("data", loader)()), fit=fit
    )


def on_any_ranks(folder, case, stop):
    job = build(folder, case)
    job.trainer.attach(StopAt(stop)).fit(job.data, resume=job.run.latest(), **job.fit)


class Numbered(IterableDataset):
    def __iter__(self):
        return iter(range(240))


def by_sampler():
    return DataLoader(range(240), 4, sampler=DistributedSampler(range(240), WORLD, RANK))


EACH_SAMPLE_ONCE = {
    "shuffled": lambda: split(DataLoader(range(240), 4, shuffle=True)),
    "own generator": lambda: split(DataLoader(range(240), 4, True, generator=torch.Generator())),
    "workers": lambda: split(DataLoader(range(240), 4, shuffle=True, num_workers=1)),
    "prefetch": lambda: split(DataLoader(range(240), 4, shuffle=True, num_workers=1)),
    "stream": lambda: split(DataLoader(Numbered(), 4)),
    "list": lambda: split(list(torch.arange(240).split(4))),
    "sampler": by_sampler,
}


def without_global_batches(folder, name, stop):
    """Notes the samples that count in each epoch, and the warnings."""
    seed(stop or 0)
    model = distribute(nn.Linear(1, 1))
    seen, run = [], RunFolder(folder, progress=False, report=False)

    def loss(batch):
        if not STEP_CONTEXT.get().is_padding:
            seen.extend((trainer.epoch, each) for each in batch.tolist())
        return model(batch[:, None] / 240).square().mean()

    trainer = Engine(Backprop(model, torch.optim.SGD(model.parameters(), 0.01), loss))
    trainer.attach(run, StopAt(stop))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResumeWarning)
        data = EACH_SAMPLE_ONCE[name]()
        trainer.fit(data, epochs=2, resume=run.latest(), prefetch=name == "prefetch")
    said = [str(each.message) for each in caught if each.category is ResumeWarning]
    (folder / f"seen-{stop}-{RANK}.json").write_text(json.dumps([seen, said]))


def refusals():
    model = distribute(nn.Linear(1, 1))
    parts = model, torch.optim.SGD(model.parameters(), 0.1), lambda x: model(x).sum()
    with pytest.raises(ValueError, match=f"leaves some of the {WORLD} ranks without a batch"):
        Backprop(*parts, global_batches=WORLD - 1)
    trainer = Engine(Backprop(*parts, global_batches=WORLD))
    with pytest.raises(ValueError, match="every rank must read the same stream"):
        trainer.fit(DataLoader(Numbered(), 4), epochs=1)
    with pytest.raises(ValueError, match="ranks already, by the DistributedSampler"):
        trainer.fit(by_sampler(), epochs=1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("error", ResumeWarning)
    ordered_sum.BUCKET_BYTES = 4000
    root, stop = Path(sys.argv[1]), int(sys.argv[2]) or None
    for name, case in (SAME_BITS | TO_ROUNDING).items():
        on_any_ranks(root / "global" / name, case, stop)
    for name in EACH_SAMPLE_ONCE:
        without_global_batches(root / "local" / name, name, stop)
    if WORLD > 1:
        refusals()
