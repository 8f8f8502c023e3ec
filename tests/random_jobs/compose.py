"""Chooses a job's parts from a seed, and builds them."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import schedulefree
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from tests.engine.data.samplers import SAMPLERS
from tests.engine.state.parts import Bank, Borrowing, Merging, Precise, Several
from tests.support import seed
from trainbus import Mean, engine

WIDTH, BATCH, BATCHES, EPOCHS = 6, 4, 5, 3
ROWS = torch.randn(BATCH * BATCHES, WIDTH, generator=torch.Generator().manual_seed(0))


class Jitter(nn.Module):
    def __init__(self):
        super().__init__()
        self.source = np.random.default_rng(1)

    def forward(self, x):
        return x + self.source.random()


class Samples(Dataset):
    def __init__(self, transform=None):
        self.transform = transform

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return self.transform(ROWS[index]) if self.transform else ROWS[index]


class Curriculum(Samples):
    seen = 0

    def __getitem__(self, index):
        self.seen += 1
        return ROWS[index] * (1 + self.seen / 100)

    def state_dict(self):
        return {"seen": np.array(self.seen)}

    def load_state_dict(self, state):
        self.seen = int(state["seen"])


class ByEpoch(Samples):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(ROWS) - BATCH * (EPOCHS - 1 - self.epoch)

    def __getitem__(self, index):
        return ROWS[index] + self.epoch


class Stream(IterableDataset):
    def __init__(self, transform=None):
        self.transform = transform or (lambda x: x)

    def __iter__(self):
        return (self.transform(ROWS[i]) for i in random.sample(range(len(ROWS)), len(ROWS)))


class Estimate:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(torch.randperm(len(ROWS)).view(-1, BATCH).tolist())


class Cursor:
    place = 0

    def __iter__(self):
        while self.place < BATCHES:
            self.place += 1
            yield noisy(ROWS.split(BATCH)[self.place - 1])
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def noisy(x):
    return x + 0.1 * torch.randn(WIDTH) + random.random() + float(np.random.rand())


LOADERS = {
    "list": lambda: list(ROWS.split(BATCH)),
    "arrays": lambda: DataLoader(ROWS.numpy(), BATCH, True, collate_fn=np.stack),
    "shuffled": lambda: DataLoader(Samples(noisy), BATCH, True),
    "generator": lambda: DataLoader(Samples(noisy), BATCH, True, generator=torch.Generator()),
    "transform": lambda: DataLoader(Samples(nn.Sequential(Jitter())), BATCH, True),
    "subset": lambda: DataLoader(Subset(Curriculum(), range(16)), BATCH, True),
    "growing": lambda: DataLoader(ByEpoch(), BATCH, True),
    "too short": lambda: DataLoader(Samples(noisy), batch_sampler=Estimate(3)),
    "too long": lambda: DataLoader(Samples(noisy), batch_sampler=Estimate(7)),
    "stream": lambda: DataLoader(Stream(), BATCH),
    "noisy stream": lambda: DataLoader(Stream(noisy), BATCH),
    "own state": Cursor,
    "draws": lambda: engine.Draws(lambda: noisy(ROWS[torch.randint(20, (BATCH,))]), BATCHES),
    **{
        f"{name} sampler": lambda kind=kind: DataLoader(Samples(noisy), batch_sampler=kind())
        for name, kind in SAMPLERS.items()
    },
    "repeated stream": lambda: engine.Repeat(DataLoader(Stream(noisy), BATCH)),
}


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, WIDTH, sparse=True)

    def forward(self, x):
        return x + self.table(x[:, 0].detach().nan_to_num().mul(3).long() % 5)


def tied():
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


BODIES = {
    "norm": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2)),
    "tied": tied,
    "lazy": lambda: nn.Sequential(nn.LazyLinear(WIDTH), nn.LazyBatchNorm1d()),
    "sparse": Lookup,
    "merging": lambda: Merging(WIDTH),
    **{
        f"bank {how}": lambda how=how: nn.Sequential(nn.Linear(WIDTH, WIDTH), Bank(WIDTH, how))
        for how in ("in place", "replaced", "from none")
    },
}

OPTIMIZERS = {
    "sgd": lambda groups, lr: torch.optim.SGD(groups, lr),
    "momentum": lambda groups, lr: torch.optim.SGD(groups, lr, momentum=0.9, weight_decay=0.01),
    "adamw": lambda groups, lr: torch.optim.AdamW(groups, lr),
    "fused": lambda groups, lr: torch.optim.AdamW(groups, lr, fused=True),
    "nadam": lambda groups, lr: torch.optim.NAdam(groups, lr),
    "rmsprop": lambda groups, lr: torch.optim.RMSprop(groups, lr, centered=True),
    "schedule-free": lambda groups, lr: schedulefree.AdamWScheduleFree(groups, lr, foreach=False),
    "precise": Precise,
    "several": lambda groups, lr: Several(*(Precise([each], lr) for each in groups)),
    "borrowing": lambda groups, lr: Borrowing(torch.optim.Adam(groups, lr)),
}

SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.7),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, 2),
}


@dataclass
class Plan:
    body: str
    dtype: torch.dtype
    optimizer: str
    groups: str
    tensor_rate: bool
    schedule: str | None
    precision: str
    accumulate: int
    clip: dict
    empty_batches: bool
    loader: str
    modes: str
    extra: str | None
    validation: str | None
    dry_run: bool
    stops: list
    """(event, n) for each attempt but the last, which stops at the nth such event that it sees."""
    workers: list | None
    """For each attempt, the number of workers, whether they persist, and `prefetch`."""
    ema: float | None
    skip_nonfinite: bool
    eval_first: bool
    as_a_list: bool
    bad_step: int | None
    """The step that is rolled back, two steps later."""
    huge_gradient: bool
    """Whether some batches overflow an optimizer's second moment."""
    second_fit: bool
    """Whether each attempt's `fit` is called again on its engine, as in a notebook."""


def choose(number):
    pick = random.Random(number).choice
    plan = Plan(
        body=pick(list(BODIES)),
        dtype=pick([torch.float32, torch.float32, torch.float64, torch.bfloat16]),
        optimizer=pick(list(OPTIMIZERS)),
        groups=pick(["one", "by shape", "added later"]),
        tensor_rate=pick([False, False, True]),
        schedule=pick([None, "factor", "factor", *SCHEDULERS]),
        precision=pick(["fp32", "fp32", "bf16", "fp16"]),
        accumulate=pick([1, 1, 2, 3]),
        clip=pick([{}, {"clip_norm": 0.3}, {"clip_value": 0.1, "clip_norm": 0.3}]),
        empty_batches=pick([False, True]),
        loader=pick(list(LOADERS)),
        modes=pick(["train", "eval", "frozen body"]),
        extra=pick([None, "loose", "named", "carry", "memory"]),
        validation=pick([None, "isolated", "shared"]),
        dry_run=pick([False, False, True]),
        stops=[
            (pick(["iter_end", "iter_end", "epoch_start", "val_batch"]), pick([1, 2, 3, 4, 5]))
            for _ in range(pick([1, 2, 3]))
        ],
        workers=pick(
            [None] * 4 + [[tuple(map(pick, ([1, 2], [0, 1], [0, 1, 1]))) for _ in range(4)]]
        ),
        ema=pick([None, 0.75]),
        skip_nonfinite=pick([False, False, True]),
        eval_first=pick([False, False, True]),
        as_a_list=pick([False, True]),
        bad_step=pick([None, None, None, 2, 3]),
        huge_gradient=pick([False, True]),
        second_fit=pick([False, False, True]),
    )
    # What follows takes out the combinations that torch itself refuses.
    if plan.body == "sparse":
        plan.optimizer, plan.tensor_rate, plan.dtype = "sgd", False, torch.float32
    if plan.dtype is not torch.float32:
        plan.precision = "fp32"
    if plan.optimizer in ("several", "borrowing") and plan.groups == "added later":
        plan.groups = "by shape"
    wrapper = plan.optimizer in ("several", "borrowing")
    if plan.schedule in SCHEDULERS and (wrapper or plan.groups == "added later"):
        plan.schedule = "factor"
    if plan.optimizer == "schedule-free":
        plan.tensor_rate = False
    if plan.body == "merging" or plan.optimizer == "schedule-free":
        plan.ema = None  # Their switch of modes rounds, and the hand loop scores no average.
    plan.eval_first &= plan.validation is not None and plan.body != "lazy"
    divides_by_it = plan.optimizer in ("adamw", "fused", "nadam", "borrowing") and not plan.clip
    plan.huge_gradient &= divides_by_it and plan.precision != "fp16" and not plan.skip_nonfinite
    plan.second_fit &= plan.loader != "growing"
    if plan.loader == "repeated stream":  # It has no epochs.
        plan.validation, plan.eval_first = None, False
    plan.as_a_list &= plan.optimizer == "several"
    return plan


def build(plan, attempt=0):
    """A later attempt has other seeds, and lists its parameters in another order."""
    seed(attempt)
    model = nn.Sequential(BODIES[plan.body](), nn.Dropout(0.1), nn.Linear(WIDTH, 1)).to(plan.dtype)
    gain = nn.Parameter(torch.ones((), dtype=plan.dtype))
    state = {
        "named": {"gain": gain},
        "carry": {"carry": {"last": None}},
        "memory": {"total": np.zeros(2), "history": []},
    }.get(plan.extra, {}) | {"samples": []}

    body = [each for each in model[0].parameters() if each.requires_grad]
    head = [*model[2].parameters(), *[gain] * (plan.extra in ("loose", "named"))]
    groups = {
        "one": [body + head],
        "by shape": [[head[0], *body[:1]], [*head[1:], *body[1:]]],
        "added later": [head],
    }[plan.groups]
    groups = [{"params": each[:: -1 if attempt % 2 else 1]} for each in groups]
    optimizer = OPTIMIZERS[plan.optimizer](groups, torch.tensor(0.02) if plan.tensor_rate else 0.02)
    if plan.modes == "eval":
        model.eval()
    frozen = plan.modes == "frozen body" or plan.groups == "added later"
    for each in body if frozen else ():
        each.requires_grad = False
    if plan.modes == "frozen body":
        model[0].eval()

    def after_epoch(epoch):
        if epoch == 1 and frozen:
            model[0].train()
            for each in body:
                each.requires_grad = True
            if plan.groups == "added later":
                optimizer.add_param_group({"params": body})

    def forward(batch):
        x = torch.as_tensor(batch).to(plan.dtype)
        return (gain * model(x)[:, 0] - x[:, 1]).float().square()

    def loss(batch):
        state["samples"].append(float(torch.as_tensor(batch).double().sum()))
        errors = forward(batch)
        if plan.extra == "carry":
            last, state["carry"]["last"] = state["carry"]["last"], errors.detach().tanh()
            errors = errors if last is None else errors * (1 + last)
        if plan.extra == "memory":
            state["total"] += float(batch[0, 0])
            state["history"].append(float(np.sin(state["total"][0])))
            errors = errors * (2 + np.mean(state["history"]))
        if plan.skip_nonfinite and batch[0, 3] * 100 % 1 > 0.8:
            errors = errors * torch.inf
        if plan.huge_gradient and batch[0, 4] * 100 % 1 > 0.8:
            errors = errors + 1e25 * model[2].bias.float()
        if not plan.empty_batches:
            return errors.mean()
        valid = torch.full((BATCH,), bool(batch[0, 2] * 100 % 1 > 0.3))
        return Mean((errors * valid).sum() / valid.sum(), valid.sum())

    return SimpleNamespace(
        model=model,
        gain=gain,
        optimizer=optimizer,
        scheduler=SCHEDULERS[plan.schedule](optimizer) if plan.schedule in SCHEDULERS else None,
        state=state,
        loss=loss,
        score=lambda batch: forward(batch).mean(),
        after_epoch=after_epoch,
        data=with_workers(LOADERS[plan.loader](), plan, attempt),
        val_data=with_workers(DataLoader(Subset(Samples(noisy), range(8)), BATCH), plan, attempt),
    )


def with_workers(data, plan, attempt):
    """The subset has state that workers would change."""
    indexed = isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)
    if plan.workers and indexed and plan.loader != "subset":
        count, persistent, _ = plan.workers[attempt]
        persistent &= plan.validation != "shared"  # There, it changes what a loader draws.
        vars(data).update(num_workers=count, prefetch_factor=2, persistent_workers=bool(persistent))
    return data


def factor(steps_done):
    return 1 / (1 + steps_done % 4)
