"""The runs behind the fixtures that were steered, killed or forked. They must stay as they are.

They compute with whole numbers and halves, so any processor reaches the same bits.
"""

import json
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset

from tests.compat.released_jobs import Samples
from trainbus import (
    Backprop,
    Change,
    CsvLog,
    Engine,
    Eval,
    Every,
    IterEnd,
    Monitor,
    ResultsTable,
    RollBackOnSpike,
    RunFolder,
    Stop,
    TensorBoardLog,
)

GAP = Monitor("val/gap", "min")
HALVE = Change("lr", "the rate is halved", {"factor": 0.5})
NOTE = Change("note", "a kind of one's own", {"count": 3, "word": "three"})


class Counter:
    calls = 0

    def __call__(self):
        self.calls += 1
        return self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Augmented(Dataset):
    """It has each kind of generator, a part with a `state_dict`, and plain attributes."""

    def __init__(self, stride):
        self.torch, self.numpy = torch.Generator().manual_seed(4), np.random.default_rng(5)
        self.python, self.transforms = random.Random(6), {"count": [Counter()]}
        self.stride, self.shift, self.offsets = stride, 0, [0, 0]

    def set_epoch(self, epoch):
        self.shift, self.offsets = self.stride * epoch, [epoch, 2 * epoch]

    def __len__(self):
        return 14

    def __getitem__(self, index):
        value = 100 * index + self.shift + self.offsets[index % 2] + self.transforms["count"][0]()
        value += int(torch.randint(9, (), generator=self.torch)) + int(self.numpy.integers(9))
        return torch.tensor(value + self.python.randrange(9), dtype=torch.float64)


def augmented(stride=10):
    return DataLoader(Subset(Augmented(stride), list(range(1, 13))), 2, shuffle=True)


def shuffled(workers=0):
    return DataLoader(Samples(), 2, shuffle=True, num_workers=workers)


def spiked():
    """The fourth batch of each epoch makes the loss jump."""
    values = [100, 200, 300, -(2**20), 500, 600, 700]
    return [torch.tensor([each, 2 * each], dtype=torch.float64) for each in values]


def train(folder, *extra, seed=0, data=shuffled, lr=1.0, ema=None, frozen="each", **options):
    """One attempt, of a run of three epochs. Returns the `Result`."""
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    model = torch.nn.Linear(2, 1, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(model.weight)
    model.table = torch.nn.Parameter(torch.randint(1, 4, (64,)).double(), requires_grad=False)
    optimizer = torch.optim.SGD([model.weight], lr=lr, momentum=0.5)

    def loss(batch):
        return model(batch).sum() * model.table[torch.randint(64, ())]

    def score(batch):
        output = model(batch).sum()
        return {"gap": (output + 30_000).abs(), "records": [{"output": output.item()}]}

    def command(event):
        return Stop("pause", final=False) if event.step == stop else changes.pop(event.step, None)

    stop, changes = options.pop("stop", None), dict(options.pop("changes", {}))
    files = RunFolder(
        folder,
        best=GAP,
        config={"lr": lr},
        log_every=Every(steps=1),
        keep=1,
        best_weights_only=True,
        progress=False,
        report=False,
        frozen=frozen,
        mirror=str(folder.with_name("mirror")) if options.pop("mirror", False) else None,
    )
    trainer = Engine(Backprop(model, optimizer, loss, ema=ema))
    trainer.attach(files, CsvLog(folder / "log.csv", every=Every(steps=4)), *extra)
    trainer.attach(*options.pop("parts", lambda folder: ())(folder))
    trainer.on(IterEnd)(command)
    start, parent = files.latest(), options.pop("parent", None)
    if parent and not start:
        start = RunFolder(folder.with_name(parent)).latest()
    evals = {"val": Eval([torch.ones(2, dtype=torch.float64)], score)}
    return trainer.fit(data(), epochs=3, evals=evals, resume=start, **options)


def _logs(folder):
    table = ResultsTable(folder / "results.csv", best=GAP)
    return TensorBoardLog(folder / "board", every=Every(steps=4)), table


SCRIPTS = {
    "steered": {"lr": 2.0},
    "edited": {"lr": 0.25, "ema": 0.5},
    "healed": {"data": spiked, "parts": lambda folder: [RollBackOnSpike()]},
    "frozen": {"frozen": "once", "ema": 0.5, "mirror": True},
    "fork": {"frozen": "once", "ema": 0.5, "lr": 0.5, "parent": "frozen"},
    "prefetch": {"data": lambda: shuffled(workers=2), "prefetch": True},
    "augmented": {"data": augmented, "parts": _logs},
}
"""The arguments of `train` with which each stored run is resumed."""

ATTEMPTS = {
    "steered": [
        {"lr": 1.0, "shell": {2: "lr 0.5", 4: "stop"}},
        {"apply_changes": True, "changes": {5: NOTE, 7: HALVE}, "shell": {9: "lr 2"}, "kill": 11},
    ],
    "edited": [
        {"lr": 1.0, "ema": None, "changes": {3: HALVE}, "stop": 8},
        {"apply_changes": True, "kill": 11},
    ],
    "healed": [{"kill": 11}],
    "frozen": [{"stop": 8}],
    "fork": [{"apply_changes": True, "stop": 14}],
    "prefetch": [{"stop": 8}],
    "augmented": [{"stop": 8}],
}
"""What else each attempt was given. `shell` has the `trainbus` commands that it got, by step."""


def unbroken(name):
    """The attempts of the same run, if the last one is neither stopped nor killed."""
    *earlier, last = ATTEMPTS[name]
    return [*earlier, {key: last[key] for key in last.keys() - {"stop", "kill"}}]


def journal_of(folder):
    path = folder / "journal.jsonl"
    entries = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [[each["step"], each["kind"]] for each in entries]


def state_of(folder):
    """All of a run's folder that does not depend on its attempts, as JSON would give it back."""
    files = RunFolder(folder, best=GAP)
    latest, best = files.latest(), files.best()
    model = torch.nn.Linear(2, 1, bias=False, dtype=torch.float64)
    model.table = torch.nn.Parameter(torch.zeros(64, dtype=torch.float64))

    def scored(checkpoint):
        checkpoint.load_into(model)
        return [checkpoint.step, dict(checkpoint.metrics), model.weight.tolist()]

    saved = latest.load()["state"]
    return {
        "weights": saved["model"]["weight"].tolist(),
        "table": "".join(f"{each:g}" for each in saved["model"]["table"].tolist()),
        "momentum": saved["optimizer"]["state"][0]["momentum_buffer"].tolist(),
        "latest": scored(latest),
        "best": scored(best),
        "journal": journal_of(folder),
        "log.jsonl": (folder / "log.jsonl").read_text(),
        "log.csv": (folder / "log.csv").read_text(),
        "predictions": {p.name: json.loads(p.read_text()) for p in folder.glob("predictions/*")},
    }
