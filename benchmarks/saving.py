"""What one large checkpoint costs the loop, with each way of saving it."""

import ctypes
import functools
import gc
import importlib.util
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.trial import Row, interleaved, memory_mb, reset_peak
from trainbus import Backprop, Checkpoints, Engine, Every, IterEnd, Stop

SAVES = 3


def per_save(waits: Mapping[str, float], cause: str) -> float:
    return sum(seconds for name, seconds in waits.items() if name.startswith(cause)) / SAVES


class Bench:
    """A round is SAVES saves, `gap` steps apart, and about `gap` more steps after the last."""

    def __init__(self, megabytes: float, seconds_apart: float) -> None:
        self.work = workloads.deep(megabytes)
        self.model = self.work.model
        self.optimizer = self.work.optimizer(self.model.parameters())
        self.step = Backprop(self.model, self.optimizer, lambda b: self.work.loss(self.model, b))
        for _ in range(3):
            start = time.perf_counter()
            self.step(self.work.batches[0])
        self.gap = max(round(seconds_apart / (time.perf_counter() - start)), 2)
        self.steps = self.gap * SAVES + self.gap - 1
        self.waits: list[Mapping[str, float]] = []
        """Those of each round of trainbus."""

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def loop(
        self, save: Callable[[int], object], finish: Callable[[], object] = list
    ) -> tuple[float, float]:
        held, start = [], time.perf_counter()
        for step in range(1, self.steps + 1):
            self.step(self.work.batches[0])
            if step % self.gap == 0:
                before = time.perf_counter()
                save(step)
                held.append(time.perf_counter() - before)
        finish()
        return time.perf_counter() - start, statistics.mean(held)

    def no_saves(self, folder: Path) -> tuple[float, float]:
        return self.loop(lambda step: None)

    def torch_save(self, folder: Path) -> tuple[float, float]:
        return self.loop(lambda step: torch.save(self.state(), folder / f"{step}.pt"))

    def lightning(self, folder: Path) -> tuple[float, float]:
        from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

        saver = AsyncCheckpointIO(TorchCheckpointIO())
        return self.loop(
            lambda step: saver.save_checkpoint(self.state(), folder / f"{step}.pt"), saver.teardown
        )

    def async_save(self, folder: Path) -> tuple[float, float]:
        import torch.distributed.checkpoint as dcp

        warnings.filterwarnings("ignore", "torch.distributed is")
        pending = []

        def finish() -> None:  # One save at a time, as its recipe advises.
            while pending:
                pending.pop().result()

        def save(step: int) -> None:
            finish()
            pending.append(
                dcp.async_save(self.state(), checkpoint_id=folder / str(step), no_dist=True)
            )

        return self.loop(save, finish)

    def trainbus(self, folder: Path) -> tuple[float, float]:
        trainer = Engine(self.step).attach(
            Checkpoints(folder, every=Every(steps=self.gap), keep=None)
        )

        class Enough(Exception):
            """Ends the run with a drain, but without the closing save that no peer makes."""

        marks: dict[str, Any] = {}

        @trainer.on(IterEnd)
        def end(event: IterEnd) -> Stop | None:
            if event.step == self.steps:
                raise Enough

        trainer.bus.run_start.connect(lambda event: marks.update(start=time.perf_counter()))
        trainer.bus.run_end.connect(
            lambda event: marks.update(end=time.perf_counter(), waits=event.waits)
        )
        try:
            trainer.fit(self.work.batches * (self.steps + 1), epochs=1)
        except Enough:
            assert len(list(folder.glob("*.pt"))) == SAVES
        self.waits.append(marks["waits"])
        return marks["end"] - marks["start"], per_save(marks["waits"], "snapshot")

    def causes_of_hold(self) -> Row:
        causes = {"held for the copy": "snapshot:copying", "for the disk": "snapshot:writing"}
        return {
            column: statistics.median(per_save(waits, cause) for waits in self.waits) * 1e3
            for column, cause in causes.items()
        }

    def play(self, way: Callable[[Path], tuple[float, float]]) -> tuple[float, float, float]:
        folder = Path(tempfile.mkdtemp())
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Or one way would inherit the pages that another freed.
        self.step(self.work.batches[0])
        before = reset_peak()
        try:
            return *way(folder), memory_mb("VmHWM") - before
        finally:
            shutil.rmtree(folder)


def run(quick: bool) -> Iterator[Row]:
    for megabytes, apart, rounds in [(5, 0.1, 1)] if quick else [(50, 0.4, 5), (500, 2.0, 2)]:
        bench = Bench(megabytes, apart)
        ways = {
            "no saves": bench.no_saves,
            "trainbus": bench.trainbus,
            "torch.save": bench.torch_save,
            "Lightning AsyncCheckpointIO": bench.lightning,
            "DCP async_save": bench.async_save,
        }
        if importlib.util.find_spec("lightning"):
            importlib.import_module("lightning.pytorch")
        else:
            del ways["Lightning AsyncCheckpointIO"]
            yield {"MB": megabytes, "saver": "Lightning AsyncCheckpointIO", "note": "missing"}
        importlib.import_module("torch.distributed.checkpoint")
        results = interleaved(
            {n: functools.partial(bench.play, w) for n, w in ways.items()}, rounds
        )
        floor = results.pop("no saves")
        blocking = statistics.median(held for _, held, _ in results["torch.save"])
        for name, own in results.items():
            held = statistics.median(held for _, held, _ in own)
            lost = [(a[0] - b[0]) / SAVES * 1e3 for a, b in zip(own, floor, strict=True)]
            yield {
                "MB": megabytes,
                "saver": name,
                "held ms": held * 1e3,
                "torch.save / held": blocking / held,
                "lost ms": statistics.median(lost),
                "least": min(lost),
                "most": max(lost),
                "peak MB": max(peak for *_, peak in own),
                **(bench.causes_of_hold() if name == "trainbus" else {}),
            }
