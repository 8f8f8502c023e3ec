"""The jobs behind the fixtures of each kind of loader and of a mirror. They must stay as they are.

They compute with whole numbers, so any processor reaches the same bits. To record a new format,
run this file with that release on the path: `python released_jobs.py FOLDER`.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from trainbus import Backprop, Checkpoints, Engine, Eval, Every, IterEnd, Monitor, RunFolder, Stop

STOP = 8  # The second of six batches in epoch 2.
DUE_WITH_WORKERS = {
    **dict.fromkeys(("format-1", "release-0.2", "release-0.3"), (3, 8, 5, 10, 0, 6, 9, 11)),
    "release-0.4": (0, 2, 11, 6, 5, 4, 7, 10),
}
"""The samples with which the releases themselves finished that epoch."""


def noise():
    return int(torch.randint(9, ())) + random.randrange(9) + int(np.random.randint(9))


class Samples(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor(100.0 * index + noise(), dtype=torch.float64)


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.tensor(float(n), dtype=torch.float64) for n in random.sample(range(99), 12))


class Cursor:
    """A loader with its own state."""

    place = 0

    def __len__(self):
        return 6

    def __iter__(self):
        while self.place < len(self):
            self.place += 1
            yield torch.tensor([self.place, noise()], dtype=torch.float64)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


LOADERS = {
    "sampler": lambda: DataLoader(Samples(), 2, shuffle=True),
    "generator": lambda: DataLoader(Samples(), 2, True, generator=torch.Generator().manual_seed(3)),
    "workers": lambda: DataLoader(Samples(), 2, True, num_workers=2, persistent_workers=True),
    "iterable": lambda: DataLoader(Stream(), 2),
    "stateful": Cursor,
}


def train(kind, files, stop=None, seed=0, seen=None):
    """Notes the samples in `seen`. Returns the weights and the momentum, as lists."""
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    model = torch.nn.Linear(2, 1, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)

    def loss(batch):
        if seen is not None and torch.is_grad_enabled():
            seen.extend(int(each) // 100 for each in batch)
        return model(batch).sum() * int(torch.randint(1, 4, ()))

    trainer = Engine(Backprop(model, optimizer, loss)).attach(files)
    trainer.on(IterEnd)(lambda event: Stop("pause", final=False) if event.step == stop else None)
    evals = {"val": Eval([torch.ones(2, dtype=torch.float64)], loss)}
    trainer.fit(LOADERS[kind](), epochs=3, evals=evals, resume=files.latest())
    return [model.weight.tolist(), optimizer.state[model.weight]["momentum_buffer"].tolist()]


def mirrored(folder, mirror):
    options = {"log_every": Every(steps=1), "progress": False, "report": False}
    return RunFolder(folder, best=Monitor("val/loss", "min"), keep=1, mirror=mirror, **options)


def record(folder):
    ends = {}
    for kind in LOADERS:
        train(kind, Checkpoints(folder / "loaders" / kind, keep=1), STOP)
        with tempfile.TemporaryDirectory() as scratch:
            ends[kind] = train(kind, Checkpoints(scratch))
    with tempfile.TemporaryDirectory() as scratch:
        sys.orig_argv = ["python", "train.py"]
        train("sampler", mirrored(Path(scratch, "a"), str(folder / "mirror")), STOP)
        train("sampler", mirrored(Path(scratch, "b"), None))
        (folder / "whole-log.jsonl").write_bytes(Path(scratch, "b/log.jsonl").read_bytes())
    for lock in folder.glob("loaders/*/.lock"):
        lock.unlink()
    rows = ",\n".join(f"{json.dumps(key)}: {json.dumps(row)}" for key, row in ends.items())
    (folder / "ends.json").write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
