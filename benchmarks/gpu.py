"""The CUDA tests, then a training job beside a bare loop and the peers, within ten minutes.

Each round is one saving period and a little more. The device's own clock times the last period's
worth of steps, which holds one save and leaves the start-up out. It needs no network.
"""

import argparse
import dataclasses
import functools
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from benchmarks import loops, output, peers, workloads
from benchmarks.trial import Row, Scenario, Task
from trainbus import Backprop, Checkpoints, Engine, Every, JsonlLog, Snapshot, WarmupCosine
from trainbus._common.platform import process_start

TARGET = 99.5
"""The percentage of the bare loop's throughput that trainbus is to reach."""
BUDGET_SECONDS = 570
TAIL = 1 / 6
"""How long a round goes on after its save, in periods, so that the write is timed too."""
ROOT = Path(__file__).parent.parent
TESTS = "tests/engine/runtime/test_cuda.py", "tests/system/test_on_a_gpu.py"
DETERMINISTIC = "trainbus, deterministic kernels"

Sample = tuple[Tensor, Tensor]
Contender = Callable[[Task], list[int] | None]
"""It may return the steps at which it saved. Otherwise its folder is looked at."""


@dataclasses.dataclass
class Samples(Dataset):
    source: Tensor
    prepare: Callable[[Tensor], Sample]
    count: int = 0

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Sample:
        return self.prepare(self.source[index % len(self.source)])


def shifted(tokens: Tensor) -> Sample:
    return tokens[:-1], tokens[1:]


def cropped(image: Tensor) -> Sample:
    top, left = torch.randint(32, (2,)).tolist()
    return image[:, top : top - 32, left : left - 32] / 255, image[0, 0, 0].long()


@dataclasses.dataclass
class Job:
    work: workloads.Workload
    samples: Samples
    batch_size: int
    workers: int


def gpt2(small: bool) -> Job:
    words, width, layers, length = (100, 64, 2, 16) if small else (50257, 768, 12, 1024)
    model = workloads.Language(words, width, layers, length)
    samples = Samples(torch.randint(words, (512, length + 1)), shifted)
    return Job(workloads.Workload(model, workloads.fused_adamw, [()]), samples, 8, 2)


def resnet50(small: bool) -> Job:
    side, base, batch_size, workers = (96, 4, 2, 2) if small else (256, 64, 128, 8)
    samples = Samples(torch.randint(256, (256, 3, side, side), dtype=torch.uint8), cropped)
    return Job(workloads.resnet50(base, 1, 32), samples, batch_size, workers)


def trainbus(task: Task, overlap_saves: bool) -> list[int]:
    trainer = Engine(Backprop(task.model, task.optimizer, task.loss), overlap_saves=overlap_saves)
    every = Every(steps=task.scenario.save_steps, seconds=task.scenario.save_seconds)
    saved = []

    @trainer.on(Snapshot)
    async def note(event: Snapshot) -> None:
        saved.append(event.step)

    trainer.attach(
        WarmupCosine(warmup_steps=task.warmup),
        JsonlLog(task.log, every=Every(steps=1)),
        Checkpoints(task.folder / "checkpoints", every=every),
    ).fit(task.batches, epochs=1)
    return saved


def deterministic(task: Task) -> list[int]:
    """What an exact resume on a GPU needs. A model with a kernel that has no such form fails."""
    torch.use_deterministic_algorithms(True)
    try:
        return trainbus(task, overlap_saves=True)
    finally:
        torch.use_deterministic_algorithms(False)


def now(device: torch.device) -> torch.Event | float:
    """On a GPU, the time at which it gets to the work that is queued next."""
    if device.type == "cpu":
        return time.perf_counter()
    event = torch.Event(device, enable_timing=True)
    event.record()
    return event


def play(contender: Contender, job: Job, scenario: Scenario, first: int, steps: int) -> Row:
    """The seconds from the start of step `first` to that of the last, and what was left undone."""
    device, marks = next(job.work.model.parameters()).device, []

    def loss(model: nn.Module, batch: Sample) -> Tensor:
        if len(task.starts) in (first, steps):
            marks.append(now(device))
        inputs, targets = (each.to(device, non_blocking=True) for each in batch)
        return F.cross_entropy(model(inputs), targets.flatten())

    with tempfile.TemporaryDirectory() as folder:
        task = Task(dataclasses.replace(job.work, loss=loss), scenario, steps, Path(folder))
        task.batches = DataLoader(
            dataclasses.replace(job.samples, count=steps * job.batch_size),
            job.batch_size,
            shuffle=True,
            num_workers=job.workers,
            pin_memory=device.type != "cpu",
        )
        saved, rows = contender(task), task.rows()
        files = [each for each in task.folder.rglob("*") if each.is_file() and each != task.log]
        written = sum(each.stat().st_size for each in files)
    start, end = marks
    if device.type != "cpu":
        end.synchronize()
    seconds = end - start if device.type == "cpu" else start.elapsed_time(end) / 1000
    undone = None
    if contender is not loops.bare:
        in_time = saved is None or any(first <= step < steps for step in saved)
        if rows != steps:
            undone = f"{rows} rows of {steps}"
        elif not in_time or written < sum(each.nbytes for each in task.model.parameters()):
            undone = "no timed save"
    return {"seconds": seconds, "undone": undone}


def measure(
    job: Job,
    period: float,
    rounds: int,
    deadline: float,
    keep: Callable[[list[Row]], object] = len,
) -> list[Row]:
    """The peers and the deterministic kernels play in the first round only.

    A round that would pass the deadline is left out. `keep` gets the results after each round.
    """
    ours = {
        "trainbus": functools.partial(trainbus, overlap_saves=True),
        "trainbus, overlap_saves=False": functools.partial(trainbus, overlap_saves=False),
    }
    installed = peers.installed()
    others = {DETERMINISTIC: deterministic, "by hand": loops.by_hand}
    others |= {name: installed[name] for name in ("Ignite", "Lightning")}
    contenders = {"bare loop": loops.bare, **ours, **others}
    present = {name: each for name, each in contenders.items() if each}
    failures: dict[str, str] = {}

    def attempt(name: str, scenario: Scenario, first: int, steps: int) -> list[Row]:
        try:
            return [] if name in failures else [play(present[name], job, scenario, first, steps)]
        except Exception as error:
            if name not in others:
                raise
            failures[name] = f"failed: {type(error).__name__}: {error}"[:200]
            return []

    for name in present:  # Imports, first calls, and the first save's allocations.
        attempt(name, Scenario("warm-up", save_steps=3), 1, 5)
    pace = play(loops.bare, job, Scenario("pace"), 10, 40)["seconds"] / 30
    timed_steps = max(round(period / pace), 12)
    first = round(timed_steps * TAIL)
    # Not every peer can save by the clock, so they save at the step that the period ends on.
    by_clock = Scenario("timed saves", save_seconds=period)
    by_step = Scenario("timed saves", save_steps=timed_steps)
    results, longest = {name: [] for name in contenders}, 0.0
    for number in range(rounds):
        names = list(present) if number == 0 else ["bare loop", *ours]
        if number and time.monotonic() + longest * len(names) > deadline:
            break
        for name in names[number:] + names[:number]:
            began, scenario = time.monotonic(), by_clock if name in ours else by_step
            for row in attempt(name, scenario, first, first + timed_steps):
                results[name].append(row)
                print(f"Round {number + 1}, {name}: {row['seconds']:.3f} s", flush=True)
            longest = max(longest, time.monotonic() - began)
        rows = [
            summary(name, own, results["bare loop"], timed_steps * job.batch_size)
            if own
            else {"contender": name, "same work": failures.get(name, "missing")}
            for name, own in results.items()
        ]
        keep(rows)
    return rows


def summary(name: str, own: list[Row], bare: list[Row], samples: int) -> Row:
    shares = [100 * b["seconds"] / a["seconds"] for a, b in zip(own, bare, strict=False)]
    return {
        "contender": name,
        "samples/s": samples / statistics.median(each["seconds"] for each in own),
        "% of bare": f"{statistics.median(shares):.2f}",
        "each round": " ".join(f"{share:.2f}" for share in shares),
        "same work": next((each["undone"] for each in own if each["undone"]), "yes"),
    }


def run_tests(marks: str) -> int:
    """Returns their exit status. It prints each test that is skipped, with the reason."""
    if importlib.util.find_spec("pytest") is None:
        print("The tests are skipped, since pytest is not installed.")
        return 0
    command = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--continue-on-collection-errors"]
    return subprocess.run([*command, "-m", marks, *TESTS], cwd=ROOT).returncode


def main() -> int:
    deadline = time.monotonic() + BUDGET_SECONDS - (time.time() - process_start())
    jobs = {"gpt2": gpt2, "resnet50": resnet50}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--model", choices=jobs, default="gpt2")
    parser.add_argument("--cpu", action="store_true", help="try the path, small, without a GPU")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results/gpu"))
    options = parser.parse_args()
    if not (options.cpu or torch.cuda.is_available()):
        parser.error("torch sees no GPU. --cpu tries this command's path without one.")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Deterministic kernels need it.
    failed = run_tests("not cuda" if options.cpu else "cuda")

    job = jobs[options.model](options.cpu)
    if options.cpu:
        torch.set_num_threads(1)
    else:
        torch.set_float32_matmul_precision("high")
        job.work.model.cuda()
    period, rounds = (1, 2) if options.cpu else (30, 3)
    rows = measure(
        job, period, rounds, deadline, lambda rows: output.save({options.model: rows}, options.out)
    )
    print(output.table(rows))
    if options.cpu:
        print("This tried the path on the CPU, so there is no verdict.")
        return failed
    ours = next(row for row in rows if row["contender"] == "trainbus")
    met = ours["same work"] == "yes" and float(ours["% of bare"]) >= TARGET
    print(
        f"Target {'met' if met else 'missed'}: {ours['% of bare']}% of a bare loop, against "
        f"{TARGET}%. Same work: {ours['same work']}. The tests {'failed' if failed else 'passed'}."
    )
    return failed or not met


if __name__ == "__main__":
    sys.exit(main())
