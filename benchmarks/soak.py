"""Kills training runs with SIGKILL at random moments, and checks that each still ends exactly.

Every attempt is a process of its own, forked from this one so as to skip importing torch.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from engine import Backprop, Engine, Eval, Every
from engine.runtime.trees import first_difference
from sinks import CsvLog, EarlyStopping, Monitor, Plateau, ResultsTable, RunFolder, WarmupCosine


class Augmented(torch.utils.data.TensorDataset):
    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        x, y = super().__getitem__(index)
        return x + 0.1 * (torch.randn(64) + random.random() + np.random.rand()), y


def attempt(folder: Path, number: int) -> None:
    os.setpgid(0, 0)
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    warnings.simplefilter("error", UserWarning)  # Damage or inexactness is a failure.
    warnings.filterwarnings("ignore", ".* is later than step|This DataLoader will create")
    torch.manual_seed(number), random.seed(number), np.random.seed(number)
    data = Augmented(torch.randn(200, 64), torch.randint(5, (200,)))
    model = nn.Sequential(
        nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Dropout(0.2), nn.Linear(512, 5)
    )
    optimizer = torch.optim.AdamW(model.parameters())

    def loss(batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    best = Monitor("val/loss", "min")
    run = RunFolder(
        folder, best=best, keep=1, save_every=Every(steps=1), log_every=Every(steps=3), report=False
    )
    trainer = Engine(Backprop(model, optimizer, loss, accumulate=1 + number % 2))
    trainer.attach(run, CsvLog(folder / "log.csv"), ResultsTable(folder / "results.csv", best=best))
    trainer.attach(
        WarmupCosine(warmup_steps=5),
        Plateau(best, factor=0.8, patience=2),
        EarlyStopping(best, patience=20),
    )
    workers = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}][number % 3]
    evals = {"val": Eval(DataLoader(data, 100), loss)}
    trainer.fit(
        DataLoader(data, 8, shuffle=True, **workers),
        epochs=4,
        evals=evals,
        eval_every=Every(steps=7),
        resume=run.latest(),
    )


def launch(folder: Path, number: int, kill_after: float) -> int | None:
    process = multiprocessing.get_context("fork").Process(target=attempt, args=(folder, number))
    process.start()
    deadline = time.monotonic() + kill_after
    while process.is_alive() and time.monotonic() < deadline:
        time.sleep(0.001)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # With its loader workers.
    process.kill()  # In case it had no group of its own yet.
    process.join()
    return process.exitcode


def outcome(folder: Path) -> dict[str, Any]:
    run = RunFolder(folder)
    last = run.latest().load()
    del last["subscribers"]["ResultsTable(results.csv)"]["run"]  # Each run's own random name.
    return {
        "checkpoint": last,
        "best": run.best().load()["state"],
        "logs": [(folder / name).read_bytes() for name in ("log.jsonl", "log.csv")],
        "result rows": len((folder / "results.csv").read_text().splitlines()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.ones(1)])  # Its first use imports a good deal.
    chance, kills, torn, runs = random.Random(options.seed), 0, 0, 0
    while kills < options.kills:
        with tempfile.TemporaryDirectory() as root:
            whole, broken, start = Path(root, "whole"), Path(root, "broken"), time.monotonic()
            if launch(whole, runs, 120) != 0:
                sys.exit("The unbroken run failed.")
            length = time.monotonic() - start
            while status := launch(
                broken, runs, chance.uniform(0, length / 3) if kills < options.kills else 120
            ):
                if status != -signal.SIGKILL or kills >= options.kills:
                    sys.exit(f"A resume failed after {kills} kills, with status {status}.")
                kills += 1
                torn += any((broken / "checkpoints").glob("*.partial"))
            if difference := first_difference(outcome(whole), outcome(broken)):
                sys.exit(f"Run {runs} differs from the unbroken one: {difference}")
        runs += 1
    print(f"{kills} kills over {runs} runs, {torn} of them leaving a checkpoint half written.")
    print("No resume failed, and every run ended on the unbroken run's bits and logs.")


if __name__ == "__main__":
    main()
