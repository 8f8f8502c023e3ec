"""Whole jobs: loader workers, validation, a log and checkpoints, from the first step to the end.

The stand-in device computes by sleeping, so it shows where a GPU would stand idle.
"""

import functools
import gc
import itertools
import logging
import multiprocessing
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from benchmarks import peers, workloads
from benchmarks.trial import Row, disk, interleaved
from trainbus import Backprop, Checkpoints, EarlyStopping, Engine, Eval, IterEnd, Monitor, ValEnd

COMPUTE_SECONDS, LOAD_SECONDS, LOG_SECONDS = 0.02, 0.024, 0.005


@dataclass(frozen=True)
class Plan:
    name: str
    persistent: bool = True
    score_seconds: float = 0.0
    save_seconds: float = 0.3
    epochs: int = 6
    steps: int = 30
    real: bool = False


ORDINARY = Plan("an ordinary DataLoader", persistent=False)
OTHERS = (
    Plan("persistent workers"),
    Plan("those, and a 1.5 s checkpoint", save_seconds=1.5),
)
SCORED = Plan("persistent workers, and a 0.3 s score", score_seconds=0.3)
REAL = Plan("a CNN on digits", persistent=False, save_seconds=0, epochs=3, real=True)


class Slow(Dataset):
    def __init__(self, batches: int) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return self.batches

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        time.sleep(LOAD_SECONDS)
        return torch.ones(4), torch.tensor(index)


class Digits(Dataset):
    """Each image is shifted by up to a pixel, and gets some noise."""

    def __init__(self, batches: list[workloads.Batch]) -> None:
        self.images, self.labels = map(torch.cat, zip(*batches, strict=True))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.images[index].roll(torch.randint(-1, 2, (2,)).tolist(), (1, 2))
        return image + 0.05 * torch.randn_like(image), self.labels[index]


def busy_score(seconds: float, records: list[dict[str, float]]) -> dict[str, float]:
    """Computes in pure Python for so long, as BLEU does."""
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(1000))
    return {"score": sum(each["loss"] for each in records)}


class Job:
    """What a contender is given. It counts the work that is done with it."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan, self.folder = plan, folder
        if plan.real:
            work = workloads.find("cnn")
            self.model, size = work.model, 64
            train, val = Digits(work.batches[:22]), Digits(work.batches[22:])
        else:
            self.model, size = nn.Linear(4, 1), 1
            self.model.register_buffer("megabyte", torch.zeros(250_000))
            train, val = Slow(plan.steps), Slow(plan.steps // 3)
        options = {"num_workers": 2, "persistent_workers": plan.persistent}
        self.train: Any = DataLoader(train, size, shuffle=True, **options)
        self.val: Any = DataLoader(val, size, **options)
        self.optimizer = workloads.sgd(self.model.parameters())
        self.done: Counter[str] = Counter()
        self.spans: list[tuple[float, float]] = []

    def loss(self, batch: Any) -> Tensor:
        start = time.perf_counter()
        if not self.plan.real:
            time.sleep(COMPUTE_SECONDS)
        self.spans.append((start, time.perf_counter()))
        kind = "training" if self.model.training else "validation"
        self.done.update({f"{kind} batches": 1, f"{kind} labels": int(batch[1].sum())})
        output = self.model(batch[0])
        return nn.functional.cross_entropy(output, batch[1]) if self.plan.real else output.mean()

    def update(self, batch: Any) -> float:
        self.model.train()
        self.optimizer.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def check(self, batch: Any) -> list[dict[str, float]]:
        if self.model.training:
            self.model.eval()
        return [{"loss": self.loss(batch).item()}]

    def log(self, loss: float) -> None:
        self.done["log calls"] += 1
        if not self.plan.real:
            time.sleep(LOG_SECONDS)

    def score(self) -> None:
        self.done["scores"] += 1
        busy_score(self.plan.score_seconds, [])


def limit(job: Job) -> None:
    """Its batches are in memory, and it neither scores nor writes."""
    train, val = list(job.train), list(job.val)
    for _ in range(job.plan.epochs):
        for batch in train:
            job.update(batch)
        for batch in val:
            job.check(batch)


def by_hand(job: Job) -> None:
    for _ in range(job.plan.epochs):
        for batch in job.train:
            job.log(job.update(batch))
        for batch in job.val:
            job.check(batch)
        job.score()
        state = {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}
        torch.save(state, job.folder / "last.pt")


def trainbus(job: Job, background: bool = False) -> None:
    trainer = Engine(Backprop(job.model, job.optimizer, job.loss))

    @trainer.on(IterEnd)
    async def log(event: IterEnd) -> None:
        job.log(event.metrics["train/loss"])

    @trainer.on(ValEnd)
    async def count(event: ValEnd) -> None:
        job.done["scores"] += "val/score" in event.metrics

    if job.plan.score_seconds:
        monitor = Monitor("val/score", "min")
        trainer.attach(Checkpoints(job.folder, best=monitor), EarlyStopping(monitor))
    else:
        trainer.attach(Checkpoints(job.folder))
    score = functools.partial(busy_score, job.plan.score_seconds)
    evals = {"val": Eval(job.val, job.check, score, background=background)}
    trainer.fit(job.train, epochs=job.plan.epochs, evals=evals)


def ignite(job: Job) -> None:
    from ignite.engine import Engine, Events
    from ignite.handlers import Checkpoint, DiskSaver

    trainer = Engine(lambda _, batch: job.update(batch))
    evaluator = Engine(lambda _, batch: job.check(batch))
    parts = {"model": job.model, "optimizer": job.optimizer, "trainer": trainer}
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: job.log(trainer.state.output))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(job.val))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: job.score())
    trainer.add_event_handler(Events.EPOCH_COMPLETED, Checkpoint(parts, DiskSaver(job.folder)))
    trainer.run(job.train, max_epochs=job.plan.epochs)


def lightning(job: Job, on_trainbus: bool = False) -> None:
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.io import AsyncCheckpointIO

    from trainbus.lightning import Trainer

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = job.model

        def training_step(self, batch: Any, index: int) -> Tensor:
            self.log("loss", loss := job.loss(batch))
            return loss

        def validation_step(self, batch: Any, index: int) -> None:
            job.check(batch)

        def on_validation_epoch_end(self) -> None:
            job.score()

        def configure_optimizers(self) -> Any:
            return job.optimizer

    class Logger(pl.loggers.CSVLogger):
        def log_metrics(self, metrics: Any, step: int | None = None) -> None:
            job.log(metrics["loss"])

        def save(self) -> None:
            pass

    (Trainer if on_trainbus else functools.partial(pl.Trainer, plugins=[AsyncCheckpointIO()]))(
        accelerator="cpu",
        max_epochs=job.plan.epochs,
        num_sanity_val_steps=0,
        logger=Logger(job.folder),
        log_every_n_steps=1,
        callbacks=[pl.callbacks.ModelCheckpoint(job.folder)],
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), job.train, job.val)


BACKGROUND = "trainbus, background=True"
CONTENDERS: dict[str, Callable[[Job], None]] = {
    "limit": limit,
    "trainbus": trainbus,
    BACKGROUND: functools.partial(trainbus, background=True),
    "by hand": by_hand,
    "Ignite": ignite,
    "Lightning": lightning,
    "Lightning's job on trainbus": functools.partial(lightning, on_trainbus=True),
}


@dataclass
class Round:
    busy: float
    to_last_step: float
    to_end: float
    done: Counter[str]


def play(contender: Callable[[Job], None], plan: Plan) -> Round:
    gc.collect()  # Or a forked worker would try to end the last contender's workers.
    megabytes_a_second = 1 / plan.save_seconds if plan.save_seconds else None
    with tempfile.TemporaryDirectory() as folder, disk(megabytes_a_second) as sizes:
        contender(job := Job(plan, Path(folder)))
        end, start = time.perf_counter(), job.spans[0][0]
    # The plug-in's run folder has small files too, without weights.
    job.done["saves"] = min(sum(size > 0.5 * max(sizes) for size in sizes), plan.epochs)
    busy = sum(after - before for before, after in job.spans)
    return Round(busy, job.spans[-1][1] - start, end - start, job.done)


def measure(plan: Plan, rounds: int) -> list[Row]:
    """Busy shares count from the first step. `% of limit` compares the times up to the last."""
    missing = {name for name, run in peers.installed().items() if run is None}
    names = [name for name in CONTENDERS if name != BACKGROUND or plan.score_seconds]
    present = {name: CONTENDERS[name] for name in names if name not in missing}
    results = interleaved({k: functools.partial(play, v, plan) for k, v in present.items()}, rounds)
    floor, rows = results["limit"], []
    batches = floor[0].done["training batches"]
    extras = Counter({"log calls": batches, "scores": plan.epochs})
    for name in names:
        row: Row = {"job": plan.name, "contender": name}
        rows.append(row)
        if not (own := results.get(name)):
            row["same work"] = "missing"
            continue
        row["seconds"] = statistics.median(each.to_end for each in own)
        row["% of limit"] = statistics.median(
            100 * best.to_last_step / each.to_last_step
            for best, each in zip(floor, own, strict=True)
        )
        if not plan.real:
            row["busy % to last step"] = statistics.median(
                100 * each.busy / each.to_last_step for each in own
            )
            row["busy % until written"] = statistics.median(100 * r.busy / r.to_end for r in own)
        row["saves"] = min(each.done["saves"] for each in own)
        wanted = floor[0].done + (Counter() if own is floor else extras)  # It drops zero counts.
        wrong = (
            f"{r.done[key]} {key}" for r in own for key in wanted if r.done[key] != wanted[key]
        )
        row["same work"] = next(wrong, "yes")
    return rows


def run(quick: bool) -> Iterator[Row]:
    """Two of the jobs, which mostly sleep, run side by side to save time."""
    short: dict[str, Any] = {"epochs": 2, "steps": 9} if quick else {}
    yield from measure(replace(ORDINARY, **short), 1 if quick else 3)
    plans = [replace(plan, **short) for plan in OTHERS]
    with ProcessPoolExecutor(len(plans), multiprocessing.get_context("fork")) as pool:
        yield from itertools.chain(*pool.map(measure, plans, itertools.repeat(1)))
    yield from measure(replace(SCORED, **short), 1)
    yield from measure(replace(REAL, epochs=1) if quick else REAL, 1 if quick else 3)
