"""Every rank runs `on_ranks.py FOLDER`, and asserts that each planted fault is named."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.engine.debug.planted import Gate, Rows
from trainbus import Backprop, Engine, RollBackOnSpike, RunFolder, distribute, split

CULPRIT = 45  # In the sixth batch of rank 1, so in step 3.


def build(fault, folder, shard):
    torch.manual_seed(0)
    rows, gate = Rows(96, augments=True), Gate()
    inner = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), gate, nn.Linear(8, 2))
    model = distribute(inner, shard=shard)
    step = Backprop(
        model,
        torch.optim.Adam(model.parameters(), 0.01),
        lambda batch: F.cross_entropy(model(batch["x"]), batch["label"]),
        accumulate=2,
    )
    trainer = Engine(step).attach(RunFolder(folder, progress=False, report=False))
    if fault == "nan input":
        rows.x[CULPRIT] = torch.nan
    elif fault == "label":
        rows.label[CULPRIT] = 5
    elif fault == "unreadable":
        rows.unreadable = CULPRIT
    elif fault == "raises in forward":
        rows.x[CULPRIT] = 1e6
        inner[0].register_forward_pre_hook(lambda _, x: [None][int(x[0].max() > 1e5)])
    else:
        gate.fault = lambda: fault if trainer.step == 2 else None
    return trainer, split(DataLoader(rows, 4))


torch.set_num_threads(1)
for shard in (False, True):
    for fault in ("nan input", "nan backward", "label", "unreadable", "raises in forward"):
        if shard and fault == "raises in forward":
            continue
        folder = f"{sys.argv[1]}/{fault} {shard}"
        trainer, data = build(fault, folder, shard)
        if heals := fault == "nan input":
            trainer.attach(RollBackOnSpike()).fit(data, epochs=1)
        found = trainer.explain(3, data, epochs=1, skipped=heals)
        assert found.verified is (heals or None), found
        if fault == "nan backward":
            assert (found.first_nonfinite, found.culprits) == ("2", []), found
            assert found.indices == [list(range(at, at + 4)) for at in range(32, 48, 4)]
        else:
            assert found.culprits == [CULPRIT] and bool(found.error) != heals, found
        print(f"named {fault}\n", end="", flush=True)
trainer, data = build(None, f"{sys.argv[1]}/rate", shard=True)
assert trainer.fit(data, epochs=1, dry_run=True).reason == "dry run"
assert len(trainer.find_lr(data, steps=20).losses) > 10
print("named a rate\n", end="", flush=True)
