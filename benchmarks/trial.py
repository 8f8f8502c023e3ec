"""One contender's round: the task that it is given, and the clocks around it."""

import contextlib
import copy
import functools
import json
import math
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.workloads import Batch, Workload
from trainbus._common import torch_archive

Row = dict[str, Any]
"""One line of a table of results."""


@dataclass(frozen=True)
class Scenario:
    """Every scenario has a warm-up and cosine schedule, and a log row for every step."""

    name: str
    write_seconds: float = 0.0
    """What each call to the log's backend takes."""
    save_steps: int | None = None
    save_seconds: float | None = None
    disk_mb_per_second: float | None = None


class Task:
    """What a contender needs. It must call `loss` once a step, and `write` for every step's row."""

    def __init__(self, work: Workload, scenario: Scenario, steps: int, folder: Path) -> None:
        self.model = copy.deepcopy(work.model)
        self.optimizer = work.optimizer(self.model.parameters())
        self.scenario, self.steps, self.folder = scenario, steps, folder
        self.batches = [work.batches[n % len(work.batches)] for n in range(steps)]
        self.warmup = steps // 10
        self.device = next(self.model.parameters()).device
        self.log = folder / "log.jsonl"
        self.starts: list[float] = []
        self._loss, self._file = work.loss, None

    def loss(self, batch: Batch) -> torch.Tensor:
        self.starts.append(time.perf_counter())
        return self._loss(self.model, batch)

    def factor(self, done: int) -> float:
        if done <= self.warmup:
            return done / self.warmup if self.warmup else 1.0
        return 0.5 * (1 + math.cos(math.pi * (done - self.warmup) / (self.steps - self.warmup)))

    def scheduler(self) -> torch.optim.lr_scheduler.LambdaLR:
        return torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda done: self.factor(done))

    def write(self, step: int, loss: float, rate: float) -> None:
        """The blocking log that the loops without one of their own use: a flushed line a row."""
        self._file = self._file or self.log.open("a")
        row = {"event": "iter_end", "step": step, "epoch": 1, "train/loss": loss, "lr": rate}
        self._file.write(json.dumps(row) + "\n")
        self._file.flush()
        if self.scenario.write_seconds:
            time.sleep(self.scenario.write_seconds)

    def rows(self) -> int:
        if self._file:
            self._file.close()
        return self.log.read_text().count('"iter_end"') if self.log.exists() else 0


@dataclass
class Round:
    seconds: float
    """From the start of the first step until the contender returns with everything written."""
    gaps: list[float]
    """From the start of each step to the start of the next."""
    weights: torch.Tensor
    rows: int
    saves: int
    peak_mb: float


@contextlib.contextmanager
def disk(mb_per_second: float | None) -> Iterator[list[int]]:
    """Counts the files that are saved, and holds each call as one shared slow disk would."""
    sizes, head = [], threading.Lock()

    def save(real: Callable[..., None], value: Any, target: Any, *arguments, **options) -> None:
        real(value, target, *arguments, **options)
        sizes.append(target.tell() if hasattr(target, "tell") else os.path.getsize(target))
        if mb_per_second:
            with head:
                time.sleep(sizes[-1] / 1e6 / mb_per_second)

    with (
        mock.patch.object(torch, "save", functools.partial(save, torch.save)),
        mock.patch.object(torch_archive, "save", functools.partial(save, torch_archive.save)),
    ):
        yield sizes


def memory_mb(field: str) -> float:
    """VmRSS is this process's resident memory, and VmHWM its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000


def reset_peak() -> float:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return memory_mb("VmRSS")


def play(
    contender: Callable[[Task], object], work: Workload, scenario: Scenario, steps: int
) -> Round:
    with tempfile.TemporaryDirectory() as folder, disk(scenario.disk_mb_per_second) as sizes:
        task = Task(work, scenario, steps, Path(folder))
        before = reset_peak()
        contender(task)
        if task.device.type == "cuda":
            torch.cuda.synchronize()
        seconds, peak = time.perf_counter() - task.starts[0], memory_mb("VmHWM") - before
        weights = torch.cat([each.detach().flatten().cpu() for each in task.model.parameters()])
        gaps = [b - a for a, b in zip(task.starts, task.starts[1:], strict=False)]
        # A contender may spread one checkpoint over several files. The largest comes once a save.
        saves = sum(size > 0.5 * max(sizes) for size in sizes)
        return Round(seconds, gaps, weights, task.rows(), saves, peak)


def interleaved(plays: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    """Each round plays every entry once, starting one further along than the round before."""
    names, results = list(plays), {name: [] for name in plays}
    for number in range(rounds):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            results[name].append(plays[name]())
    return results


def ratios(rounds: list[float], baseline: list[float]) -> dict[str, float]:
    """The median of each round's ratio to the baseline's, and the quartiles."""
    each = [ours / theirs for ours, theirs in zip(rounds, baseline, strict=True)]
    low, middle, high = statistics.quantiles(each, method="inclusive") if each[1:] else each * 3
    return {"ratio": middle, "q1": low, "q3": high}
