"""`global_batches` beside plain accumulation in one process, and beside DDP on two ranks."""

import copy
import functools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import workloads
from benchmarks.trial import Row, interleaved, ratios
from trainbus import Backprop, Engine, distribute, split
from trainbus.engine.ranks.ordered_sum import BUCKET_BYTES, IN_FLIGHT

SPAWN = multiprocessing.get_context("spawn")


def _seconds(work: workloads.Workload, batches: int, steps: int, **options: int) -> float:
    # DDP is at its fastest when it need not look for unused parameters.
    model = distribute(copy.deepcopy(work.model), cpu=True, find_unused_parameters=False)
    loss = functools.partial(work.loss, model)
    trainer = Engine(Backprop(model, work.optimizer(model.parameters()), loss, **options))
    ends: list[float] = []
    trainer.bus.iter_end.connect(lambda _: ends.append(time.perf_counter()))
    data = [work.batches[n % len(work.batches)] for n in range(batches * (steps + 2))]
    trainer.fit(split(data), epochs=1)
    return ends[-1] - ends[1]  # DDP arranges its buckets in the first two steps.


def _rows(world: int, quick: bool) -> Iterator[Row]:
    work = workloads.find("transformer")
    size = sum(each.nbytes for each in work.model.parameters())
    for batches in (4,) if world == 1 else (2, 8):
        steps, turns = (2 if quick else 32 * world // batches), batches // world
        plays = {
            name: functools.partial(_seconds, work, batches, steps, **{name: number})
            for name, number in (("accumulate", turns), ("global_batches", batches))
        }
        plain, ordered = interleaved(plays, 1 if quick else 11).values()
        share = size * (world - 1) / world / 1e6
        buffers = size / world + min(size, IN_FLIGHT * BUCKET_BYTES) if world > 1 else 0
        yield {
            "ranks": world,
            "batches an update": batches,
            "baseline": "DDP" if world > 1 else "accumulate",
            "its ms an update": statistics.median(plain) / steps * 1e3,
            **ratios(ordered, plain),
            "gradient MB": size / 1e6,
            "extra MB, from the sizes": buffers / 1e6,
            "MB sent by a rank": share * (turns + 1),
            "by DDP": share * 2,
        }


def _rank(rank: int, meeting: Path, quick: bool, results: "SimpleQueue[list[Row]]") -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(meeting), 2), rank=rank, world_size=2)
    rows = list(_rows(2, quick))
    if not rank:
        results.put(rows)
    dist.destroy_process_group()


def run(quick: bool) -> Iterator[Row]:
    yield from _rows(1, quick)
    results: SimpleQueue[list[Row]] = SPAWN.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (Path(folder, "ranks"), quick, results), nprocs=2)
    yield from results.get()
