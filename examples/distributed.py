"""One script for a laptop, a GPU or several ranks. Run it again to resume.

torchrun --standalone --nproc-per-node=2 examples/distributed.py [--shard]
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from trainbus import Backprop, Engine, Eval, Monitor, RunFolder, WarmupCosine, distribute, split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shard", action="store_true", help="FSDP2 instead of DDP")
parser.add_argument("--folder", default="runs/distributed")
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--mirror", help="an fsspec URL to copy the run to")
args = parser.parse_args()


class Rows(nn.Module):
    """A transformer that reads a digit's eight rows as tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.places, self.head = (
            nn.Linear(8, 48),
            nn.Embedding(8, 48),
            nn.Linear(384, 10),
        )
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(48, 4, 96, batch_first=True) for _ in range(2)
        )

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.embed(images) + 0.1 * self.places.weight
        for block in self.blocks:
            tokens = block(tokens)
        return self.head(tokens.flatten(1))


def loss(batch: list[Tensor]) -> dict[str, Tensor]:
    logits = model(batch[0])
    return {
        "loss": F.cross_entropy(logits, batch[1]),
        "acc": (logits.argmax(1) == batch[1]).float().mean(),
    }


torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32) / 16
train, val = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])

model = distribute(Rows(), shard=args.shard)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
run = RunFolder(args.folder, best=[Monitor("val/acc", "max")], config=args, mirror=args.mirror)
trainer = Engine(Backprop(model, optimizer, loss, clip_norm=1.0), device="auto")
trainer.attach(run, WarmupCosine(warmup_epochs=1))
trainer.fit(
    split(DataLoader(train, batch_size=32, shuffle=True)),
    epochs=args.epochs,
    evals={"val": Eval(split(DataLoader(val, batch_size=128)), loss)},
    resume=run.latest(),
)
