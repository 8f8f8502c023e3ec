"""Counts the instructions of the tiny step with valgrind, which no noise on the machine moves.

Each contender is run at two lengths, on all its threads. The difference is the cost of the steps.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import loops, workloads
from benchmarks.trial import Row, Scenario, Task
from trainbus.engine.bus import workers

SHORT, LONG = 100, 500
SLOWDOWN = 50
"""About how many times slower a program is under valgrind."""


def bare(task: Task) -> None:
    """It clears its gradients as `Backprop` does."""
    (group,) = task.optimizer.param_groups
    for batch in task.batches:
        for parameter in group["params"]:
            parameter.grad = None
        task.loss(batch).backward()
        task.optimizer.step()


CONTENDERS = {
    "bare loop, grad = None": bare,
    "by hand, grad = None": functools.partial(loops.by_hand, zero_grad=False),
    "WarmupCosine + JsonlLog": loops.trainbus,
}


def counted() -> None:
    """Runs under valgrind, which starts a new count at each call of `getppid`."""
    torch.set_num_threads(1)
    workers.POLL_SECONDS *= SLOWDOWN  # So that a writer gets as many steps at a time as usual.
    work = workloads.find("mlp")
    with tempfile.TemporaryDirectory() as root:
        tasks = [
            (play, Task(work, Scenario("plain"), steps, Path(tempfile.mkdtemp(dir=root))))
            for steps in (20, SHORT, LONG)
            for play in CONTENDERS.values()
        ]
        for play, task in tasks[: len(CONTENDERS)]:
            play(task)
        print("warm", flush=True)
        input()
        for play, task in tasks[len(CONTENDERS) :]:
            os.getppid()
            play(task)
        os.getppid()


def run(quick: bool) -> Iterator[Row]:
    if quick or not shutil.which("valgrind"):
        yield {"note": "left out of a quick run" if quick else "valgrind is missing"}
        return
    with tempfile.TemporaryDirectory() as folder:
        options = [
            "--instr-atstart=no",
            "--dump-before=getppid",
            f"--callgrind-out-file={folder}/n",
        ]
        command = ["valgrind", "-q", "--tool=callgrind", *options, sys.executable, "-m", __name__]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(
            command, text=True, env=os.environ | {"PYTHONHASHSEED": "0"}, **pipes
        ) as child:
            child.stdout.readline()
            subprocess.run(
                ["callgrind_control", "-i", "on", str(child.pid)], capture_output=True, check=True
            )
            child.communicate("\n")
        dumps = sorted(Path(folder).glob("n.*"), key=lambda path: int(path.suffix[1:]))
        totals = [int(re.search(r"^totals: (\d+)", each.read_text(), re.M)[1]) for each in dumps]
    count = len(CONTENDERS)
    pairs = zip(totals[-2 * count : -count], totals[-count:], strict=True)
    per_step = [(long - short) / (LONG - SHORT) for short, long in pairs]
    for name, own in zip(CONTENDERS, per_step, strict=True):
        more = {"more than bare": own - per_step[0], "ratio": own / per_step[0]}
        yield {"contender": name, "instructions a step": own, **more}


if __name__ == "__main__":
    counted()
