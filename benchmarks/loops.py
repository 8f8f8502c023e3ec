"""The contenders that need nothing but torch."""

import asyncio
import contextlib
import io
import time

import torch

from benchmarks.trial import Task
from trainbus import (
    Backprop,
    Checkpoints,
    Engine,
    Every,
    JsonlLog,
    MetricLog,
    RunFolder,
    WarmupCosine,
)


def bare(task: Task) -> None:
    """No schedule, no log and no saves: the floor."""
    optimizer, loss, device = task.optimizer, task.loss, task.device
    for batch in task.batches:
        if device.type != "cpu":
            batch = [each.to(device, non_blocking=True) for each in batch]
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()


def by_hand(task: Task, zero_grad: bool = True) -> None:
    """The same features as the engines, with no scheduler object and no fsync.

    Without `zero_grad`, it clears the gradients in the quicker way that `Backprop` does.
    """
    optimizer, scenario, device = task.optimizer, task.scenario, task.device
    (group,) = optimizer.param_groups
    base, saved_at = group["lr"], time.monotonic()
    for step, batch in enumerate(task.batches, 1):
        if device.type != "cpu":
            batch = [each.to(device, non_blocking=True) for each in batch]
        group["lr"] = base * task.factor(step - 1)
        if zero_grad:
            optimizer.zero_grad()
        else:
            for parameter in group["params"]:
                parameter.grad = None
        loss = task.loss(batch)
        loss.backward()
        optimizer.step()
        task.write(step, loss.item(), group["lr"])
        if (scenario.save_steps and step % scenario.save_steps == 0) or (
            scenario.save_seconds and time.monotonic() - saved_at >= scenario.save_seconds
        ):
            saved_at = time.monotonic()
            state = {"model": task.model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, task.folder / "last.pt")


class SlowLog(JsonlLog):
    seconds = 0.0

    async def write(self, rows: list[dict]) -> None:
        await super().write(rows)
        await asyncio.sleep(self.seconds)


class Tracker(MetricLog):
    """A client that blocks for 1.5 s in each call."""

    async def write(self, rows: list[dict]) -> None:
        time.sleep(1.5)  # noqa: ASYNC251


def scheduled(task: Task) -> Engine:
    trainer = Engine(Backprop(task.model, task.optimizer, task.loss))
    return trainer.attach(WarmupCosine(warmup_steps=task.warmup))


def trainbus(task: Task, log_steps: int = 1, tracker: bool = False) -> None:
    trainer, scenario = scheduled(task), task.scenario
    if tracker:
        trainer.attach(Tracker())
    log = (SlowLog if scenario.write_seconds else JsonlLog)(task.log, every=Every(steps=log_steps))
    log.seconds = scenario.write_seconds
    if scenario.save_steps or scenario.save_seconds:
        every = Every(steps=scenario.save_steps, seconds=scenario.save_seconds)
        trainer.attach(Checkpoints(task.folder / "checkpoints", every=every))
    trainer.attach(log).fit(task.batches, epochs=1)


def trainbus_without_log(task: Task) -> None:
    scheduled(task).fit(task.batches, epochs=1)


def run_folder(task: Task) -> None:
    """All that RunFolder does while training, and its last save. The report comes after the run."""
    with contextlib.redirect_stdout(io.StringIO()):
        folder = RunFolder(task.folder, log_every=Every(steps=1), report=False)
        scheduled(task).attach(folder).fit(task.batches, epochs=1)
