"""A small CNN on scikit-learn's handwritten digits. Run it again to resume."""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from trainbus import Backprop, EarlyStopping, Engine, Eval, Monitor, RunFolder, WarmupCosine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/digits")
parser.add_argument("--epochs", type=int, default=40)
args = parser.parse_args()

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
train, val, test = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.6, 0.2, 0.2])

model = nn.Sequential(
    *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
    *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(64 * 4 * 4, 10)),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


def loss(batch: list[Tensor]) -> Tensor:
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def accuracy(batch: list[Tensor]) -> dict[str, Tensor]:
    images, labels = batch
    logits = model(images)
    return {"loss": F.cross_entropy(logits, labels), "acc": logits.argmax(1) == labels}


acc = Monitor("val/acc", "max")
run = RunFolder(args.folder, best=[acc], config=args)
trainer = Engine(Backprop(model, optimizer, loss, clip_norm=1.0))
trainer.attach(run, WarmupCosine(warmup_epochs=1), EarlyStopping(acc, patience=8))
trainer.fit(
    DataLoader(train, batch_size=32, shuffle=True),
    epochs=args.epochs,
    evals={"val": Eval(DataLoader(val, batch_size=256), accuracy)},
    resume=run.latest(),
)

best = run.best("val/acc")
assert best is not None
best.load_into(model)
scores = trainer.evaluate({"test": Eval(DataLoader(test, batch_size=256), accuracy)})
print(f"Held-out accuracy of the best weights: {scores['test/acc']:.1%}")
print(f"The log, checkpoints and report.html are in {args.folder}. For a new run, pass --folder.")
