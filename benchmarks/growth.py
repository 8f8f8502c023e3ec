"""How the engine's costs grow with subscribers, metrics, tensors and steps."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.trial import Row, interleaved
from trainbus import Checkpoints, Engine, Every, IterEnd, JsonlLog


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


def run(quick: bool) -> Iterator[Row]:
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
    for n in (steps * 7, steps * 70):  # Both well past a queue's length, so that both wait for it.
        series["steps"][n] = lambda n=n: _per_step(_logging(1), n)
    for name, plays in series.items():
        for size, times in interleaved(plays, 1 if quick else 3).items():
            cost = statistics.median(times)
            each = {} if name == "steps" else {"µs for each": cost / size}
            yield {"growing": name, "size": size, "µs a step": cost, **each}
