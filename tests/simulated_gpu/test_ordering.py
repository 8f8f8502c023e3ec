"""A whole job has its streams in order, and the simulation notices each safeguard's removal."""

import math
import traceback
from dataclasses import dataclass

import pytest
import torch

from tests.simulated_gpu import COMPUTE, HOST, LOG, SIM, Event, Stream, seen
from tests.support import job
from trainbus import Engine, Save, Snapshot
from trainbus._common.trees import tensors_by_path


def faults(monkeypatch):
    monkeypatch.setattr(HOST, "orders_kernels", False)
    run, numbers = job(device=SIM, size=32, fused=True), []

    @run.trainer.on(Snapshot)
    async def read(event):
        tensors = tensors_by_path(event.contents["state"], "state").values()
        numbers.extend(each.sum().item() for each in tensors)

    run.trainer.bus.iter_end.connect(lambda event: Save() if event.step % 3 == 0 else None)
    numbers.append(run.trainer.fit(run.data, epochs=1).metrics["train/loss"])
    found = {entry.kind for entry in LOG} & {"race", "reuse"}
    return found | ({"garbage"} if any(map(math.isnan, numbers)) else set())


def drop_waits(monkeypatch, dropped):
    """Take out the stream waits for which `dropped(waiting stream, engine's call stack)` holds."""

    def wait(stream, other):
        if not dropped(stream, {frame.name for frame in traceback.extract_stack()}):
            stream.clock.advance_to(other.clock)

    monkeypatch.setattr(Stream, "wait_event", wait)
    monkeypatch.setattr(Stream, "wait_stream", wait)


def test_the_streams_are_in_order(monkeypatch):
    assert not faults(monkeypatch)


WAITS = {
    "for a batch": lambda stream, calls: stream is COMPUTE and "finish" in calls,
    "before an update": lambda stream, calls: stream is COMPUTE and "finish" not in calls,
    "before a snapshot's copies": lambda stream, calls: stream is not COMPUTE,
}


@pytest.mark.parametrize("wait", WAITS)
def test_each_stream_wait_is_needed(monkeypatch, wait):
    drop_waits(monkeypatch, WAITS[wait])
    assert "race" in faults(monkeypatch)


def test_record_stream_is_needed(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    assert "reuse" in faults(monkeypatch)


def test_the_hosts_wait_is_needed(monkeypatch):
    monkeypatch.setattr(Event, "synchronize", lambda event: None)
    monkeypatch.setattr(HOST, "downloads", [])
    assert "garbage" in faults(monkeypatch)


@dataclass
class Found:
    value: list


def test_a_writer_gets_an_events_tensors_with_no_sync_in_the_step():
    model, got = torch.nn.Linear(1, 1).to(SIM), []

    def step(x):
        trainer.emit(Found([x]))
        x.zero_()

    trainer = Engine(step, state={"model": model})

    @trainer.on(Found)
    async def note(event):
        got.append(event.value[0].tolist())

    trainer.fit([torch.ones(2)] * 3, epochs=1)
    assert got == [[1, 1]] * 3
    assert not seen("sync", "dispatch.py")
