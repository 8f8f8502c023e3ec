"""The costs that come beside or around training."""

import compileall
import functools
import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks import workloads
from benchmarks.trial import Row, interleaved, memory_mb
from trainbus import (
    Backprop,
    Checkpoint,
    Checkpoints,
    Engine,
    Eval,
    Every,
    IterEnd,
    Predictions,
    RunFolder,
    Stop,
    WarmupCosine,
)
from trainbus.sinks.reports.summary import summarise


def memory(quick: bool) -> Iterator[Row]:
    last = 20_000 if quick else 1_000_000
    weight = torch.nn.Parameter(torch.ones(()))
    trainer = Engine(lambda _: weight * 2, state={"optimizer": torch.optim.SGD([weight])})
    seen = {}

    @trainer.on(IterEnd)
    def look(event: IterEnd) -> None:
        if event.step in (last // 10, last):
            gc.collect()
            seen[event.step] = memory_mb("VmRSS")

    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(folder, log_every=Every(steps=1), progress=False, report=False)
        trainer.attach(run, WarmupCosine()).fit(range(last // 100), steps=last)
        start = time.perf_counter()
        assert summarise(folder).step == last
        reading = time.perf_counter() - start
    yield {
        "what": f"memory gained from step {last // 10:,} to {last:,}",
        "value": seen[last] - seen[last // 10],
        "unit": "MB",
    }
    yield {"what": f"reading a log of {last:,} rows", "value": reading, "unit": "s"}


def predictions(quick: bool) -> Iterator[Row]:
    """The steps made while the file is being written, against those just before and after."""
    count = 5000 if quick else 100_000
    text = "the heart is normal in size and the lungs are clear ."
    records = [{"id": number, "text": text, "reference": text} for number in range(count)]
    work = workloads.find("mlp")
    step = Backprop(
        work.model, work.optimizer(work.model.parameters()), lambda b: work.loss(work.model, b)
    )
    calm = 500 if quick else 6000

    def once(path: Path) -> tuple[float, float]:
        marks, written = {}, []  # When each step ended, and the step at which the file was whole.

        class Timed(Predictions):
            async def on_val_end(self, event: Any) -> None:
                await super().on_val_end(event)
                written.append(len(marks))

        trainer = Engine(step).attach(Timed(path))

        @trainer.on(IterEnd)
        def mark(event: IterEnd) -> Stop | None:
            marks[event.step] = time.perf_counter()
            return Stop("done") if written and event.step >= written[0] + calm else None

        data = [*work.batches * (calm // 100)]
        evals = {"val": Eval([0], lambda _: [] if len(marks) > calm else records)}
        trainer.fit(data, epochs=10**6, evals=evals)
        assert len(json.loads(path.read_bytes())) == count
        done = written[0]
        during = (marks[done] - marks[calm + 1]) / (done - calm - 1)
        around = (marks[calm] - marks[1] + marks[done + calm] - marks[done]) / (2 * calm - 1)
        return during / around, marks[done] - marks[calm + 1]

    with tempfile.TemporaryDirectory() as folder:
        rounds = [once(Path(folder, "p.json")) for _ in range(1 if quick else 3)]
    slowdown, seconds = map(statistics.median, zip(*rounds, strict=True))
    yield {
        "what": f"mlp step time while {count:,} records are written",
        "value": slowdown,
        "unit": "×",
    }
    yield {"what": "how long that write lasts", "value": seconds, "unit": "s"}


class Decoded(torch.utils.data.Dataset):
    """1,000 batches of 32 samples, each of which takes some work to load."""

    def __len__(self) -> int:
        return 32_000

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.randn(64, 64).mean(0)


def resuming(quick: bool) -> Iterator[Row]:
    def fit(folder: Path, steps: int, every: Every | None = None, resume: Any = None) -> float:
        """The seconds from the call of `fit` to the end of its last step."""
        model, ends = torch.nn.Linear(64, 1), []
        step = Backprop(model, torch.optim.SGD(model.parameters()), lambda x: model(x).mean())
        trainer = Engine(step).attach(Checkpoints(folder, every=every, keep=None))
        trainer.bus.iter_end.connect(lambda event: ends.append(time.perf_counter()))
        start = time.perf_counter()
        trainer.fit(DataLoader(Decoded(), 32, shuffle=True), steps=steps, resume=resume)
        return ends[-1] - start

    def resume_at(step: int) -> float:
        with tempfile.TemporaryDirectory() as fresh:
            saved = Checkpoint.read(Path(folder, f"step-{step:08}.pt"))
            return fit(Path(fresh), step + 1, resume=saved)

    late = 90 if quick else 900
    with tempfile.TemporaryDirectory() as folder:
        fit(Path(folder), late, Every(steps=9))
        plays = {step: functools.partial(resume_at, step) for step in (9, late)}
        for step, times in interleaved(plays, 1 if quick else 9).items():
            what = f"resuming at batch {step} of 1,000, and one step"
            yield {"what": what, "value": statistics.median(times) * 1e3, "unit": "ms"}


def importing(quick: bool) -> Iterator[Row]:
    for package in ("trainbus", "trainbus.engine", "trainbus.sinks"):  # As an install leaves them.
        compileall.compile_dir(Path(sys.modules[package].__file__).parent, quiet=1)
    code = (
        "import torch; from time import time; t = time(); "
        "from trainbus import Engine, RunFolder; print(time() - t)"
    )
    times = [
        float(subprocess.check_output([sys.executable, "-c", code]))
        for _ in range(1 if quick else 5)
    ]
    yield {
        "what": "import trainbus, after torch",
        "value": statistics.median(times) * 1e3,
        "unit": "ms",
    }


def run(quick: bool) -> Iterator[Row]:
    for part in (memory, predictions, resuming, importing):
        yield from part(quick)
