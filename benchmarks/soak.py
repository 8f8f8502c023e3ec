"""Inflicts faults on training runs at random, and checks that each still ends exactly.

Every attempt is a process of its own, forked from this one so as to skip importing torch. The jobs
with `global_batches` get a random number of ranks in each attempt.
"""

import argparse
import contextlib
import functools
import json
import logging
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Subset

from benchmarks.faults import OUTAGE, PASSING, Faults
from trainbus import (
    Backprop,
    Change,
    CsvLog,
    EarlyStopping,
    Engine,
    Eval,
    Every,
    IterEnd,
    Monitor,
    Plateau,
    ResultsTable,
    RollBackOnSpike,
    RunEnd,
    RunFolder,
    WarmupCosine,
    distribute,
)
from trainbus._common.trees import first_difference
from trainbus.sinks.live.sender import send

FORK = multiprocessing.get_context("fork")
KINDS = [*PASSING, OUTAGE]
STOPS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1]
MOST_STEPS = 100
ASKED_TO_STOP = 3
GLOBAL_BATCHES = 3


@dataclass
class Attempt:
    folder: Path
    mirror: Path
    job: int
    faults: dict[int, tuple[str, float]]
    """The kind and seconds of a fault, by the number of steps that this attempt makes before it."""
    rate_changes: list[tuple[int, float]] = field(default_factory=list)
    """For the unbroken twin: the step and factor of each `trainbus lr` that the run was given."""
    ranks: int = 1

    @property
    def on_any_ranks(self) -> bool:
        return self.job % 7 in (1, 4)

    @property
    def is_poisoned(self) -> bool:
        return self.job % 5 in (1, 3)

    def __post_init__(self) -> None:
        self.trained = FORK.RawArray("i", MOST_STEPS + 1)
        """How often it trained each step."""
        self.ended_unsignalled = FORK.RawValue("b")
        """If so, a signal can only have come afterwards, and cuts the last upload short."""


class Augmented(torch.utils.data.TensorDataset):
    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        x, y = super().__getitem__(index)
        return x + 0.1 * (torch.randn(64) + random.random() + np.random.rand()), y


def start_ranks(attempt: Attempt) -> None:
    """The first rank leads a process group, which is what gets the signals."""
    os.setpgid(0, 0)
    meeting = attempt.folder.parent / f"ranks {os.getpid()}"
    for rank in range(1, attempt.ranks):
        FORK.Process(target=train, args=(attempt, rank, meeting)).start()
    train(attempt, 0, meeting)


def train(attempt: Attempt, rank: int, meeting: Path) -> None:
    if attempt.ranks > 1:
        store = dist.FileStore(str(meeting), attempt.ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=attempt.ranks)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    folder, number = attempt.folder, attempt.job
    faults = Faults(folder, attempt.mirror, can_limit_files=number % 3 == 0)
    logging.getLogger("trainbus").setLevel(logging.ERROR)
    warnings.simplefilter("error", UserWarning)  # Damage or inexactness is a failure.
    warnings.filterwarnings("ignore", ".* is later than step|This DataLoader will create")
    torch.manual_seed(number), random.seed(number), np.random.seed(number)
    data = Augmented(torch.randn(200, 64), torch.randint(5, (200,)))
    data.tensors[0][0] *= torch.nan if attempt.is_poisoned else 1
    model = nn.Sequential(
        nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Dropout(0.2), nn.Linear(512, 5)
    )
    model = distribute(model, cpu=True)
    optimizer = torch.optim.AdamW(model.parameters())

    def loss(batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    best = Monitor("val/loss", "min")
    cadences = {"save_every": Every(steps=1 + number % 4), "log_every": Every(steps=3)}
    run = RunFolder(folder, best=best, keep=1, report=False, mirror=str(attempt.mirror), **cadences)
    batches = {"accumulate": 1 + number % 2}
    if attempt.on_any_ranks:
        batches = {"global_batches": GLOBAL_BATCHES}
    trainer = Engine(Backprop(model, optimizer, loss, **batches))
    trainer.attach(run, CsvLog(folder / "log.csv"), ResultsTable(folder / "results.csv", best=best))
    trainer.attach(
        WarmupCosine(warmup_steps=5),
        Plateau(best, factor=0.8, patience=2),
        EarlyStopping(best, patience=20),
    )

    if attempt.is_poisoned:
        trainer.attach(RollBackOnSpike(skip=1 + number % 2 * 2, threshold=math.inf, tries=5))

    @trainer.on(IterEnd)
    def repeat_commands(event: IterEnd) -> list[Change]:
        factors = [factor for step, factor in attempt.rate_changes if step == event.step]
        attempt.rate_changes = [each for each in attempt.rate_changes if each[0] != event.step]
        return [Change("lr", "as in the broken run", {"factor": x}, outside=True) for x in factors]

    @trainer.attach(faults.tracker).on(IterEnd)
    def inflict(event: IterEnd | None) -> None:
        if rank:  # Only the first writes files.
            return
        if event:
            attempt.trained[event.step] += 1
        if fault := attempt.faults.get(sum(attempt.trained)):
            faults.begin(*fault)

    @trainer.on(RunEnd)
    async def training_is_over(event: RunEnd) -> None:
        faults.tracker.answers.set()

    @trainer.on(RunEnd)
    def note_cause(event: RunEnd) -> None:
        if not rank:
            attempt.ended_unsignalled.value = not event.reason.startswith("received")

    inflict(None)
    workers = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}][number % 3]
    evals = {"val": Eval(DataLoader(Subset(data, range(1, 200)), 100), loss)}
    with contextlib.suppress(KeyboardInterrupt):
        result = trainer.fit(
            DataLoader(data, 8, shuffle=True, **workers),
            epochs=4,
            evals=evals,
            eval_every=Every(steps=7),
            resume=run.latest(),
        )
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # The exit still waits for the other ranks.
        sys.exit(0 if result.reason == "finished" else ASKED_TO_STOP)
    sys.exit(128 + signal.SIGINT)


def launch(
    attempt: Attempt,
    ending: int | None = None,
    after: int = 0,
    delay: float = 0,
    command: Callable[[], None] | None = None,
) -> int:
    """After `after` steps, give `command`. `delay` seconds later, send the group `ending`."""
    process = FORK.Process(target=start_ranks, args=(attempt,))
    process.start()
    while ending and process.is_alive() and sum(attempt.trained) < after:
        time.sleep(0.001)
    if command:
        command()
    process.join(delay)
    with contextlib.suppress(ProcessLookupError):
        if ending and process.is_alive():
            os.killpg(process.pid, ending)
    process.join(120)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # A run that hangs, and any orphaned worker.
    if process.is_alive():
        sys.exit(f"An attempt hung: {attempt}")
    return process.exitcode or 0


def outcome(folder: Path) -> dict[str, Any]:
    run = RunFolder(folder)
    last = run.latest().load()
    del last["subscribers"]["ResultsTable(results.csv)"]["run"]  # Each run's own random name.
    last["loop"].pop("journal", None)  # It has the times, and the commands to save and stop.
    if last["loop"]["setup"]["the use of global_batches"]:
        del last["loop"]["ranks"], last["loop"]["setup"]["the number of ranks"]
    return {
        "checkpoint": last,
        "best": run.best().load()["state"],
        "logs": [(folder / name).read_bytes() for name in ("log.jsonl", "log.csv")],
        "result rows": len((folder / "results.csv").read_text().splitlines()),
    }


def journal_of(folder: Path) -> list[dict[str, Any]]:
    return json.loads((folder / "run.json").read_bytes()).get("changes", [])


def steer(folder: Path, chance: random.Random, counts: Counter[str]) -> None:
    action, factor = chance.choice(["lr", "lr", "save", "stop"]), chance.choice([0.3, 0.7, 1.5])
    with contextlib.suppress(ValueError, FileNotFoundError):  # It is starting, or has ended.
        send(folder, action, factor if action == "lr" else None)
        counts[f"trainbus {action}"] += 1


def survive(root: Path, job: int, chance: random.Random, counts: Counter[str]) -> Path:
    """Take one run to its end through faults, and return the folder in which it ended."""
    here, there = root / "a", root / "b"
    ranks = None
    done: set[int] = set()
    """The steps that were trained since the last kill."""
    while True:
        plan = {
            chance.randrange(30): (chance.choice(KINDS), chance.uniform(0.05, 0.5))
            for _ in range(4)
        }
        attempt = Attempt(here, root / "mirror", job, plan)
        if attempt.on_any_ranks:
            attempt.ranks = chance.randint(1, GLOBAL_BATCHES)
            counts["another number of ranks"] += ranks not in (None, attempt.ranks)
            ranks = attempt.ranks
        ending = chance.choice([signal.SIGKILL, signal.SIGKILL, *STOPS])
        first = 0 if ending == signal.SIGKILL else 1  # A kill may also come during the start.
        command = functools.partial(steer, here, chance, counts) if chance.random() < 0.4 else None
        status = launch(
            attempt,
            ending,
            chance.randint(first, 12 if attempt.on_any_ranks else 35),
            chance.uniform(0, 0.05),
            command,
        )
        steps = {step for step, times in enumerate(attempt.trained) if times}
        met = [kind for after, (kind, _) in plan.items() if after <= len(steps)]
        counts.update(met)
        if status not in (0, ASKED_TO_STOP, -ending, 128 + ending):
            sys.exit(f"A run ended with status {status} after {ending.name}: {attempt}")
        if (twice := steps & done) and not attempt.is_poisoned:
            sys.exit(f"Step {min(twice)} was trained twice with no kill: {attempt}")
        if not status:
            return here
        counts[ending.name] += status != ASKED_TO_STOP
        done = set() if ending == signal.SIGKILL else done | steps
        # After these the mirror may lag, so a move would rightly cost steps.
        upload_cut = attempt.ended_unsignalled.value and status != ASKED_TO_STOP
        if not (OUTAGE in met or upload_cut) and chance.random() < 0.4:
            here, there = there, here
            counts["move"] += 1


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.ones(1)])  # Its first use imports a good deal.
    chance, counts, runs = random.Random(options.seed), Counter[str](), 0
    while counts.total() < options.faults:
        with tempfile.TemporaryDirectory() as root:
            whole, broken = Path(root, "whole"), survive(Path(root), runs, chance, counts)
            entries = journal_of(broken)
            rates = [(x["step"], x["details"]["factor"]) for x in entries if x["kind"] == "lr"]
            counts["roll-back"] += sum(each["kind"] == "rollback" for each in entries)
            if launch(Attempt(whole, Path(root, "unbroken mirror"), runs, {}, rates)):
                sys.exit("The unbroken run failed.")
            if difference := first_difference(outcome(whole), outcome(broken)):
                sys.exit(f"Run {runs} differs from the unbroken one: {difference}")
        runs += 1
        print(f"\r{counts.total()} of {options.faults} faults", end="", file=sys.stderr)
    print(file=sys.stderr)
    kinds = ", ".join(f"{kind} {count}" for kind, count in counts.most_common())
    print(f"{counts.total()} faults over {runs} runs: {kinds}.")
    print("No passing fault ended a run, and only SIGKILL or a roll-back made a step be redone.")
    print("Every run ended on the unbroken run's bits and logs.")


if __name__ == "__main__":
    main()
