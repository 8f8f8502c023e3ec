"""One script for a laptop, a GPU or several ranks. Run it again to resume.

torchrun --standalone --nproc-per-node=2 examples/distributed.py [--shard]

`python examples/distributed.py --tour` starts on 4 ranks, is killed, goes on with 3, is killed
again, and finishes in one process. It ends on the same bits as a run that was left alone.
"""

import argparse
import hashlib
import os
import signal
import subprocess
import sys

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from trainbus import (
    Backprop,
    Engine,
    Eval,
    Every,
    IterEnd,
    Monitor,
    RunFolder,
    WarmupCosine,
    distribute,
    split,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shard", action="store_true", help="FSDP2 instead of DDP")
parser.add_argument("--folder", default="runs/distributed")
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--mirror", help="an fsspec URL to copy the run to")
parser.add_argument("--tour", action="store_true", help="move one run over 4, 3 and 1 ranks")
parser.add_argument("--kill-at", type=int, help="the step at which to kill -9 every rank")
args = parser.parse_args()


def launch(ranks: int, name: str, *more: str) -> None:
    """The bits depend on the number of threads too, so every process gets one."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    script = [__file__, f"--folder={args.folder}/{name}", f"--epochs={args.epochs}", *more]
    command = [sys.executable, *(torchrun if ranks > 1 else []), *script]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=not more)
    said = [line for line in done.stdout.splitlines() if line.startswith("Step")]
    print(f"{name}, on {ranks} rank{'s' * (ranks > 1)}: {said[-1] if said else done.stderr}")


if args.tour:
    steps = 12 * args.epochs
    launch(1, "unbroken")
    launch(4, "moved", f"--kill-at={steps // 3 + 1}")
    launch(3, "moved", f"--kill-at={2 * steps // 3 + 1}")
    launch(1, "moved")
    sys.exit()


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
best, every = Monitor("val/acc", "max"), Every(steps=5)
run = RunFolder(args.folder, best=best, save_every=every, mirror=args.mirror)
trainer = Engine(Backprop(model, optimizer, loss, clip_norm=1.0, global_batches=4), device="auto")
trainer.attach(run, WarmupCosine(warmup_epochs=1))


@trainer.on(IterEnd)
def kill(event: IterEnd) -> None:
    if event.step == args.kill_at:
        print(f"Step {event.step}: kill -9.\n", end="", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


result = trainer.fit(
    split(DataLoader(train, batch_size=32, shuffle=True)),
    epochs=args.epochs,
    evals={"val": Eval(split(DataLoader(val, batch_size=128)), loss)},
    resume=run.latest(),
)
if os.environ.get("RANK", "0") == "0":
    weights = run.latest().load()["state"]["model"].values()
    digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in weights)).hexdigest()
    print(f"Step {result.step}: the weights' hash is {digest[:16]}.")
