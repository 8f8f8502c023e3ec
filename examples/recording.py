"""Fills in a metric that a run forgot to log, and finds where a second run went another way."""

import argparse
import subprocess
import sys

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainbus import Backprop, Engine, Eval, RunFolder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/recording")
args = parser.parse_args()
digits = load_digits()
images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)


def build(name: str, labels: torch.Tensor) -> tuple[Engine, nn.Module, DataLoader, RunFolder]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    step = Backprop(model, optimizer, lambda batch: F.cross_entropy(model(batch[0]), batch[1]))
    data = DataLoader(TensorDataset(images[:1440], labels[:1440]), 32, shuffle=True)
    run = RunFolder(f"{args.folder}/{name}", progress=False)
    return Engine(step).attach(run), model, data, run


# The first run has no validation.
trainer, model, data, run = build("first", labels)
trainer.fit(data, epochs=4, resume=run.latest())

# Its accuracy can still be had, at any step. The job is built again, as a later script would.
trainer, model, data, run = build("first", labels)
held_out = [(images[1440:], labels[1440:])]
evals = {"val": Eval(held_out, lambda batch: {"acc": model(batch[0]).argmax(1) == batch[1]})}
found = trainer.revisit([10, 30, 90, 180], data, lambda: trainer.evaluate(evals), epochs=4)
for step, scores in found.items():
    run.add_scores(scores, step=step)
    print(f"step {step}: val/acc {scores['val/acc']:.3f}", flush=True)

# The second run has the same script and seed, but someone has edited one label.
edited = labels.clone()
edited[700] = 0
trainer, model, data, second = build("second", edited)
trainer.fit(data, epochs=4, resume=second.latest())
subprocess.run([sys.executable, "-m", "trainbus", "diff", run.path, second.path])
