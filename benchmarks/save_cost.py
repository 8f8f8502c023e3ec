"""The processor time of a small save, which holds the interpreter against the training thread."""

import functools
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

from benchmarks.trial import Row, interleaved, ratios
from trainbus import Checkpoints, Engine, Every, IterEnd, Saved

SKIPPED = 3
"""The first saves of a round, which are not timed."""


class Bench:
    """Layers of 32 by 32 under AdamW, so eight tensors each. A step does nothing but save."""

    def __init__(self, tensors: int, saves: int) -> None:
        self.model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(tensors // 8)))
        self.optimizer, self.saves = torch.optim.AdamW(self.model.parameters()), saves
        self.model(torch.randn(4, 32)).sum().backward()
        self.optimizer.step()

    def torch_save(self, folder: Path, clocks: list[tuple[float, float]]) -> None:
        for step in range(SKIPPED + self.saves):
            clocks.append((time.process_time(), time.thread_time()))
            state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save(state, folder / f"{step % 2}.pt")

    def trainbus(self, folder: Path, clocks: list[tuple[float, float]]) -> None:
        state = {"model": self.model, "optimizer": self.optimizer}
        trainer = Engine(lambda batch: {}, state=state)
        written = threading.Semaphore()

        @trainer.on(Saved)
        async def release(event: Saved) -> None:
            written.release()

        @trainer.on(IterEnd)
        def wait(event: IterEnd) -> None:  # As a real step would, it outlasts the save.
            written.acquire()
            clocks.append((time.process_time(), time.thread_time()))

        trainer.attach(Checkpoints(folder, every=Every(steps=1)))
        trainer.fit(range(SKIPPED + self.saves), epochs=1)

    def play(self, way: Callable[[Path, list[tuple[float, float]]], None]) -> tuple[float, ...]:
        """The seconds of one save: on all threads, and on the training thread."""
        clocks: list[tuple[float, float]] = []
        with tempfile.TemporaryDirectory() as folder:
            way(Path(folder), clocks)
        pairs = zip(clocks[SKIPPED], clocks[-1], strict=True)
        return tuple((last - first) / (self.saves - 1) for first, last in pairs)


def run(quick: bool) -> Iterator[Row]:
    for tensors in (320,) if quick else (8, 80, 320, 3200):
        bench = Bench(tensors, 5 if quick else min(32_000 // tensors, 100))
        plays = {
            "ours": functools.partial(bench.play, bench.trainbus),
            "theirs": functools.partial(bench.play, bench.torch_save),
        }
        results = interleaved(plays, 1 if quick else 7)
        ours, theirs = ([each[0] for each in results[name]] for name in plays)
        held = statistics.median(each[1] for each in results["ours"])
        yield {
            "tensors": tensors,
            "trainbus ms": statistics.median(ours) * 1e3,
            "torch.save ms": statistics.median(theirs) * 1e3,
            **ratios(ours, theirs),
            "training thread, µs a tensor": held / tensors * 1e6,
        }
