"""A small language model meets poisoned data, heals, is killed, and ends on a clean run's bits.

The script starts itself three times: on clean data, on poisoned data with a `kill -9`, and again.
Then it explains the first roll-back, and so names the poisoned sample.
"""

import argparse
import os
import signal
import subprocess
import sys
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainbus import Backprop, Engine, Every, IterEnd, RollBackOnSpike, RunFolder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/healing")
parser.add_argument("--part", choices=["clean", "killed", "resumed"], help="run only this part")
args = parser.parse_args()
STEPS, CONTEXT, POISONED_AT, KILLED_AT = 500, 8, (170, 171, 340), 420


def build(part: str) -> tuple[Engine, DataLoader, RunFolder]:
    torch.manual_seed(0)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    windows = text.unfold(0, CONTEXT + 1, 1)  # Python's language reference, as bytes.
    order = torch.randint(len(windows), (STEPS, 256)).tolist()
    weights = torch.ones(len(windows) + 1)
    windows = torch.cat([windows, windows[:1]])
    weights[-1] = 5000  # One sample's weight is corrupt. Only the poisoned run meets it.
    for place in POISONED_AT:
        order[place:place] = [] if part == "clean" else [[*order[place][:-1], len(windows) - 1]]
    data = DataLoader(TensorDataset(windows, weights), batch_sampler=order)
    layers = nn.Linear(CONTEXT * 16, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 256)
    model = nn.Sequential(nn.Embedding(256, 16), nn.Flatten(), *layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def loss(batch: list[torch.Tensor]) -> torch.Tensor:
        x, weight = batch
        return (weight * F.cross_entropy(model(x[:, :-1]), x[:, -1], reduction="none")).mean()

    # The trainbus part.
    folder = f"{args.folder}/{'clean' if part == 'clean' else 'poisoned'}"
    run = RunFolder(folder, save_every=Every(steps=50), keep=None, progress=False)
    return Engine(Backprop(model, optimizer, loss)).attach(run, RollBackOnSpike()), data, run


def train(part: str) -> None:
    trainer, data, run = build(part)
    if part == "killed":
        trainer.on(IterEnd)(lambda event: die() if event.step == KILLED_AT else None)
    trainer.fit(data, epochs=1, resume=run.latest())


def die() -> None:
    print(f"Step {KILLED_AT}: kill -9.", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


if args.part:
    train(args.part)
    sys.exit()
for part in ("clean", "killed", "resumed"):
    print(f"The {part} run:", flush=True)
    subprocess.run([sys.executable, __file__, "--folder", args.folder, "--part", part])
clean, healed = (RunFolder(f"{args.folder}/{name}").latest() for name in ("clean", "poisoned"))
ours, theirs = healed.load()["state"]["model"], clean.load()["state"]["model"]
assert all(torch.equal(ours[name], theirs[name]) for name in theirs), "The weights differ."
print(f"After {healed.step} steps, every weight has the clean run's bits.")
trainer, data, _ = build("resumed")
found = trainer.explain(POISONED_AT[0] + 1, data, epochs=1, skipped=True)
assert found.culprits == [len(data.dataset) - 1], "Another sample is blamed."
print(found)
print(f"See: trainbus show {args.folder}/poisoned, or trainbus report {args.folder}")
