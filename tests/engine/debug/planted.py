"""Random jobs, each with a planted fault. `python -m` counts right, wrong and unsure answers."""

import contextlib
import logging
import math
import random
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainbus import Backprop, Engine, Every, IterEnd, RunFolder, Stop, WarmupCosine

SAMPLE_FAULTS = ("nan input", "infinite target", "label out of range", "outlier", "unreadable")
LAYER_FAULTS = ("nan forward", "infinite forward", "nan backward")
HARD_FAULTS = ("several outliers", "delayed blow-up", "high rate", "pairwise loss", "batch of one")


class Rows(Dataset):
    def __init__(self, size, augments):
        self.x = torch.randn(size, 12, generator=torch.Generator().manual_seed(size))
        self.label, self.target = (self.x[:, 0] > 0).long(), self.x[:, 1].clone()
        self.augments, self.unreadable = augments, None

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if index == self.unreadable:
            raise OSError("the file is truncated")
        x = self.x[index] + 0.05 * torch.randn(12) if self.augments else self.x[index]
        return {"x": x, "label": self.label[index], "target": self.target[index], "index": index}


def by_label(samples):
    return torch.utils.data.default_collate(sorted(samples, key=lambda each: int(each["label"])))


class Gate(nn.Module):
    """Passes its input on, unless `fault` returns a fault."""

    def __init__(self):
        super().__init__()
        self.fault = lambda: None

    def forward(self, x):
        fault = self.fault() if self.training else None
        if fault == "nan backward":
            return x + (x - x.detach()).abs().sqrt()
        return x * {"nan forward": torch.nan, "infinite forward": torch.inf, None: 1.0}[fault]


class Block(nn.Module):
    def __init__(self, choose):
        super().__init__()
        norm = choose([nn.Identity, nn.LayerNorm, nn.BatchNorm1d])(16)
        act = choose([nn.ReLU(inplace=True), nn.GELU(), nn.Tanh()])
        self.layers = nn.Sequential(nn.Linear(16, 16), norm, Gate(), nn.Linear(16, 16), act)
        self.drop = nn.Dropout(choose([0.0, 0.1]))

    def forward(self, x):
        return x + self.drop(self.layers(x))


def build(seed, folder):
    pick = random.Random(seed)
    choose = pick.choice
    torch.manual_seed(seed)
    blocks = [Block(choose) for _ in range(pick.randint(1, 3))]
    model = nn.Sequential(nn.Linear(12, 16), *blocks, nn.Linear(16, 3))
    fault = choose(SAMPLE_FAULTS + LAYER_FAULTS + HARD_FAULTS)
    if fault == "batch of one":
        model.insert(1, nn.BatchNorm1d(16))
    blows_up = fault in ("delayed blow-up", "high rate")
    kind = torch.optim.SGD if blows_up else choose([torch.optim.AdamW, torch.optim.SGD])
    optimizer = kind(model.parameters(), lr=choose([2.0, 5.0]) if fault == "high rate" else 0.01)
    size, workers = choose([4, 8, 16]), choose([0, 0, 0, 0, 0, 1])
    rows = Rows(
        size * pick.randint(5, 12) + (fault == "batch of one"), augments=choose([False, True])
    )
    collate = choose([None, None, by_label])
    data = DataLoader(rows, size, shuffle=True, num_workers=workers, collate_fn=collate)
    seen = []

    def loss(batch):
        seen.extend(batch["index"].tolist())
        out = model(batch["x"])
        if fault == "pairwise loss":  # A repeated row has a distance of 0, and so a NaN gradient.
            return ((out[:, None] - out).square().sum(-1) + torch.eye(len(out))).sqrt().mean()
        return F.cross_entropy(out[:, :2], batch["label"]) + F.mse_loss(out[:, 2], batch["target"])

    def by_hand(batch):
        value = loss(batch)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": value}

    options = {"accumulate": choose([1, 1, 2, 3]), "ema": choose([None, 0.9])}
    clip = None if blows_up else choose([None, 1.0])
    trainer = Engine(Backprop(model, optimizer, loss, clip_norm=clip, **options))
    if pick.random() < 0.25:
        trainer = Engine(by_hand, state={"model": model, "optimizer": optimizer})
    cadences = {"log_every": Every(steps=choose([1, 4, 10])), "save_every": Every(steps=3)}
    trainer.attach(RunFolder(folder, progress=False, report=False, **cadences))
    trainer.attach(*choose([(), (WarmupCosine(warmup_steps=2),)]))
    fit = {"epochs": 4, "prefetch": bool(workers) and choose([False, True])}

    culprit, layer = pick.randrange(len(rows)), None
    culprits = [culprit]
    at = pick.randint(1, 8)
    if fault in LAYER_FAULTS:
        gates = {name: each for name, each in model.named_modules() if isinstance(each, Gate)}
        culprits, layer = [], choose(list(gates))
        gates[layer].fault = lambda: fault if trainer.step + 1 == at else None
    elif fault in ("high rate", "batch of one"):
        culprits = []
    elif fault == "several outliers":
        data = DataLoader(rows, size, num_workers=workers, collate_fn=collate)
        first = culprit // size * size
        culprits = sorted(pick.sample(range(first, first + size), 2 + (size > 4)))
        culprit = culprits[0]
        rows.target[culprits] = torch.tensor([pick.uniform(25, 60) for _ in culprits])
    elif fault == "delayed blow-up":
        rows.target[culprit] = -99999.0
    elif fault in ("nan input", "pairwise loss"):
        rows.x[culprit, 3] = torch.nan
    elif fault == "label out of range":
        rows.label[culprit] = 7
    elif fault == "unreadable":
        rows.unreadable = culprit
    else:
        rows.target[culprit] = torch.inf if fault == "infinite target" else choose([40.0, 1e3])

    def is_reached(event):
        if blows_up:
            return not math.isfinite(event.metrics["train/loss"])
        return trainer.step == at if layer else bool(culprits) and culprit in seen

    return SimpleNamespace(**locals())


def explained(seed, folder):
    """Returns the job's fault, and whether a new process's `explain` is right, wrong or unsure."""
    job = build(seed, folder)
    job.trainer.on(IterEnd)(lambda event: Stop("planted") if job.is_reached(event) else None)
    step = None
    with (
        contextlib.suppress(IndexError, OSError, ValueError),
        warnings.catch_warnings(action="ignore"),
    ):
        step = job.trainer.fit(job.data, **job.fit).step
    step = step or job.trainer.step + 1
    job = build(seed, folder)
    found = job.trainer.explain(step, job.data, **job.fit)
    blames_the_rate = "the rate is too high" in str(found)
    is_right = found.culprits == job.culprits and blames_the_rate == (job.fault == "high rate")
    is_right = is_right and job.layer in (None, found.first_nonfinite)
    names_nothing = not (found.culprits or blames_the_rate) and "Unsure" in str(found)
    verdict = "right" if is_right else "unsure" if names_nothing else "wrong"
    return job.fault, "wrong" if found.verified is False else verdict, found


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    counts = defaultdict(Counter)
    first, count = map(int, sys.argv[1:3]) if sys.argv[1:] else (0, 200)
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder:
            fault, verdict, found = explained(seed, folder)
        counts[fault][verdict] += 1
        if verdict != "right":
            print(f"Seed {seed}, {fault}, {verdict}:\n{found}\n")
    counts["in all"] = sum(counts.values(), Counter())
    for fault, own in counts.items():
        print(f"{fault}: {own['right']} right, {own['wrong']} wrong, {own['unsure']} unsure")
    sys.exit(counts["in all"]["wrong"] > 0)
