"""How the engine's costs grow, and the costs that come beside or around training."""

import compileall
import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.trial import interleaved, memory_mb
from engine import Backprop, Engine, Eval, Every, IterEnd, Stop
from sinks import Checkpoints, JsonlLog, Predictions, RunFolder, WarmupCosine
from sinks.reports.summary import summarise

Row = dict[str, Any]


class Decider:
    def on_iter_end(self, event: IterEnd) -> None:
        """Nothing, so that what is timed is the delivery."""


class Writer:
    async def on_iter_end(self, event: IterEnd) -> None:
        """Nothing, so that what is timed is the delivery."""


def _per_step(build: Callable[[Path], Engine], steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trainer, start = build(Path(folder)), time.perf_counter()
        trainer.fit(range(steps), epochs=1)
        return (time.perf_counter() - start) / steps * 1e6


def _logging(metrics: int) -> Callable[[Path], Engine]:
    output = {f"m{number}": 0.123 for number in range(metrics)}
    return lambda folder: Engine(lambda _: output).attach(
        JsonlLog(folder / "log", every=Every(steps=1))
    )


def _saving(tensors: int) -> Callable[[Path], Engine]:
    state = {"model": torch.nn.ParameterList(torch.ones(2000) for _ in range(tensors))}
    return lambda folder: Engine(float, state=state).attach(
        Checkpoints(folder, every=Every(steps=1))
    )


def growth(quick: bool) -> Iterator[Row]:
    """A step that does nothing, so the time is all the engine's, background and drain included."""
    steps = 100 if quick else 3000
    series: dict[str, dict[int, Callable[[], float]]] = {
        "def subscribers": {},
        "async subscribers": {},
        "metrics logged": {},
        "tensors saved": {},
        "steps": {},
    }
    for n in (1, 10, 100):
        for name, kind in (("def subscribers", Decider), ("async subscribers", Writer)):
            series[name][n] = lambda n=n, kind=kind: _per_step(
                lambda _: Engine(float).attach(*(kind() for _ in range(n))), steps
            )
    for n in (1, 10, 100, 1000):
        series["metrics logged"][n] = lambda n=n: _per_step(_logging(n), steps // 3)
    for n in (10, 100) if quick else (100, 1000, 10_000):
        series["tensors saved"][n] = lambda n=n: _per_step(_saving(n), 3)
    for n in (steps * 3, steps * 30):
        series["steps"][n] = lambda n=n: _per_step(_logging(1), n)
    for name, plays in series.items():
        for size, times in interleaved(plays, 1 if quick else 3).items():
            cost = statistics.median(times)
            each = {} if name == "steps" else {"µs for each": cost / size}
            yield {"growing": name, "size": size, "µs a step": cost, **each}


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
        rounds = [once(Path(folder, "p.json")) for _ in range(1 if quick else 5)]
    slowdown, seconds = map(statistics.median, zip(*rounds, strict=True))
    yield {
        "what": f"mlp step time while {count:,} records are written",
        "value": slowdown,
        "unit": "×",
    }
    yield {"what": "how long that write lasts", "value": seconds, "unit": "s"}


def importing(quick: bool) -> Iterator[Row]:
    for package in ("engine", "sinks"):  # As an install leaves them.
        compileall.compile_dir(Path(sys.modules[package].__file__).parent, quiet=1)
    code = (
        "import torch; from time import time; t = time(); import engine, sinks; print(time() - t)"
    )
    times = [
        float(subprocess.check_output([sys.executable, "-c", code]))
        for _ in range(1 if quick else 5)
    ]
    yield {
        "what": "import engine, sinks, after torch",
        "value": statistics.median(times) * 1e3,
        "unit": "ms",
    }


def around(quick: bool) -> Iterator[Row]:
    for part in (memory, predictions, importing):
        yield from part(quick)
