"""Small real jobs, and the tools that the tests share."""

import asyncio
import json
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainbus import Backprop, Checkpoints, Engine, Eval, MetricLog, Stop
from trainbus._common.trees import first_difference

ROOT = Path(__file__).parent.parent
ENV = {**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT}/tests/startup", "OMP_NUM_THREADS": "1"}
ENV.pop("PYTHONDONTWRITEBYTECODE", None)  # Or else each process would compile the source again.


def cases(name):
    found = json.loads((ROOT / "tests/conformance" / f"{name}.json").read_text())["cases"]
    return pytest.mark.parametrize("case", found, ids=[case["name"] for case in found])


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


class Noisy(Dataset):
    """Augments from all three global streams, and notes what it loads in `trace`."""

    def __init__(self, size=22, trace=None):
        source = torch.Generator().manual_seed(1)
        self.x = torch.randn(size, 40, generator=source)
        self.y = torch.randint(3, (size,), generator=source)
        self.trace = trace

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if self.trace:
            with open(self.trace, "a") as file:
                file.write(f"{index}\n")
        noise = torch.randn(40) + random.random() + np.random.standard_normal()
        return self.x[index] + 0.1 * noise, self.y[index]


def job(*, start=0, size=22, width=48, data=None, engine=None, device="cpu", loader=None, **step):
    """A model with dropout and buffers, Adam, and a shuffled loader of 6 batches."""
    seed(start)
    model = nn.Sequential(
        nn.Linear(40, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 3)
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=step.pop("fused", None))

    def loss(batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    if data is None:
        data = DataLoader(Noisy(size), **{"batch_size": 4, "shuffle": True, **(loader or {})})
    trainer = Engine(Backprop(model, optimizer, loss, **step), **(engine or {}))
    evals = {"val": Eval(DataLoader(Noisy(7), batch_size=3), lambda batch: {"loss": loss(batch)})}
    return SimpleNamespace(
        model=model, optimizer=optimizer, loss=loss, data=data, trainer=trainer, evals=evals
    )


def state_of(run):
    return {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}


def assert_same(one, other):
    difference = first_difference(one, other)
    assert difference is None, difference


def scripted(history, **options):
    """An engine of one step an epoch, and evals that report `history`, one dict a step."""
    model = nn.Linear(1, 1)
    model.register_buffer("steps", torch.tensor(0))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    def step(batch):
        model.steps += 1
        return float(history[int(model.steps) - 1].get("train/loss", 1.0))

    def scores(split):
        now = history[int(model.steps) - 1].items()
        return {k.partition("/")[2]: float(v) for k, v in now if k.startswith(f"{split}/")}

    splits = dict.fromkeys(name.partition("/")[0] for row in history for name in row)
    evals = {s: Eval([0], lambda _, s=s: scores(s)) for s in splits if s != "train"}
    return Engine(step, state={"model": model, "optimizer": optimizer}, **options), evals


class StopAt:
    def __init__(self, step, final=False):
        self.step, self.final = step, final

    def on_iter_end(self, event):
        return Stop("test", self.final) if event.step == self.step else None


class At:
    """Calls `action()` on the training thread at one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_iter_end(self, event):
        if event.step == self.step:
            self.action()


class Kill(BaseException):
    """Like `kill -9`, it leaves no last save."""


def kill():
    raise Kill


class Once:
    """`Once(at9=command)` gives that command the first time that step 9 ends."""

    def __init__(self, **at):
        self.at = {int(step[2:]): command for step, command in at.items()}

    def on_iter_end(self, event):
        return self.at.pop(event.step, None)


class Gate(threading.Event):
    async def passed(self):
        assert await asyncio.to_thread(self.wait, 60), "the gate was never opened"


class Rows(MetricLog):
    def __init__(self, gate=None, **options):
        super().__init__(**options)
        self.gate, self.rows, self.writes = gate, [], 0

    async def write(self, rows):
        if self.gate:
            await self.gate.passed()
        self.rows += rows
        self.writes += 1

    def of(self, kind):
        return [row for row in self.rows if row["event"] == kind]


def until(condition):
    """Wait for another process or thread, and return what `condition` then gives."""
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def read_log(path):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_bytes().splitlines()]


def python(*arguments, check=True, timeout=600, **options):
    options.setdefault("env", ENV)
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def torchrun(ranks, *arguments, **options):
    launch = ["--nnodes=1", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {**ENV, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return python("-m", "torch.distributed.run", *launch, *arguments, env=env, **options)


def assert_resumes(build, folder, stops=(3, 6, 8, 12)):
    def fit(name, stop):
        run, saver = build(), Checkpoints(folder / name)
        run.trainer.attach(saver, StopAt(stop)).fit(run.data, epochs=3, resume=saver.latest())
        return state_of(run)

    for stop in stops:
        fit("b", stop)
    assert_same(fit("b", None), fit("a", None))


class Holder:
    def __init__(self, value):
        self.value = value

    def on_iter_end(self, event):
        pass

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def counter(**options):
    return Engine(lambda batch: float(batch), **options)
