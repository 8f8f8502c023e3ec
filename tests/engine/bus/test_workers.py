import asyncio
import dataclasses
import logging
import os
import signal
import threading

import pytest
import torch

from tests.support import At, Gate, Rows, counter
from trainbus import (
    Engine,
    EpochEnd,
    Eval,
    Every,
    IterEnd,
    RunEnd,
    RunStart,
    SinkError,
    Stop,
    ValEnd,
    pause,
)
from trainbus.engine.bus import outbox, workers


def test_a_held_writer_gets_each_steps_own_values():
    tensor, gate = torch.zeros(()), Gate()
    output, log = {"loss": tensor}, Rows(gate, every=Every(steps=1))

    def step(batch):
        tensor.fill_(batch)
        return output

    Engine(step).attach(log, At(10, gate.set)).fit(range(1, 11), epochs=1)
    assert [(r["step"], r["train/loss"]) for r in log.of("iter_end")] == [
        (n, n) for n in range(1, 11)
    ]
    assert log.writes <= 3


async def test_fit_inside_a_running_event_loop():
    log = Rows()
    counter().attach(log).fit([1, 3], epochs=1)
    assert log.rows[0]["train/loss"] == 2


async def test_fit_on_another_thread_with_writers_in_event_order():
    trainer, order, threads = counter(), [], set()

    async def note(event):
        await asyncio.sleep(0)
        order.append((type(event), event.step))
        threads.add(threading.current_thread().name)

    for kind in (EpochEnd, IterEnd, RunEnd):
        trainer.on(kind)(note)
    await asyncio.to_thread(trainer.fit, [1], epochs=2)
    assert order == [(IterEnd, 1), (EpochEnd, 1), (IterEnd, 2), (EpochEnd, 2), (RunEnd, 2)]
    assert threads == {"trainbus note"}


def test_an_object_with_an_async_call_is_awaited():
    heard = []

    class Callable:
        async def __call__(self, event):
            await pause()
            heard.append(event.step)

    trainer = counter()
    trainer.bus.iter_end.connect(Callable())
    trainer.fit([1], epochs=1)
    assert heard == [1]


def test_a_blocked_sink_delays_neither_the_loop_nor_another_sink():
    trainer, other_done, seen = counter(), threading.Event(), []

    @trainer.on(IterEnd)
    async def blocking(event):
        seen.append(other_done.wait(60))

    @trainer.on(EpochEnd)
    async def other(event):
        other_done.set()

    trainer.fit(range(50), epochs=1)
    assert seen == [True] * 50


def test_a_full_queue_holds_the_loop_and_drops_nothing():
    trainer, written, lead = counter(queue_size=4), [], []

    @trainer.on(IterEnd)
    async def sink(event):
        written.append(event.step)

    trainer.on(IterEnd)(lambda event: lead.append(event.step - len(written)))
    result = trainer.fit(range(100), epochs=1)
    assert written == list(range(1, 101))
    assert max(lead) <= 4
    assert result.waits["queue:sink"] > 0


@pytest.mark.parametrize("failing_step", [1, 30], ids=["queue full", "last write"])
def test_a_sinks_error_is_raised_and_others_drain(failing_step):
    trainer, log, steps = counter(queue_size=3), Rows(every=Every(steps=1)), []
    trainer.attach(log).on(IterEnd)(lambda event: steps.append(event.step))

    @trainer.on(IterEnd)
    async def upload(event):
        if event.step == failing_step:
            raise OSError("no route")

    with pytest.raises(SinkError, match="upload failed: OSError: no route") as caught:
        trainer.fit(range(30), epochs=1)
    assert isinstance(caught.value.__cause__, OSError)
    assert len(steps) < failing_step + 5
    assert {row["step"] for row in log.rows} >= set(steps)


def test_the_steps_error_stays_the_main_one():
    trainer, log = Engine(lambda batch: 1 / batch), Rows()

    @trainer.attach(log).on(RunEnd)
    async def broken(event):
        raise OSError(event.reason)

    with pytest.raises(ZeroDivisionError) as caught:
        trainer.fit([1, 1, 0], epochs=1)
    assert "broken failed" in caught.value.__notes__[-1]
    assert log.rows[0]["step"] == 2


def test_a_handler_that_never_returns_is_named_and_ctrl_c_ends_the_drain(monkeypatch):
    monkeypatch.setattr(workers, "COMPLAIN_AFTER_SECONDS", 0.05)
    trainer, said = counter(), []

    class PressCtrlC(logging.Handler):
        def emit(self, record):
            said.append(record.getMessage())
            os.kill(os.getpid(), signal.SIGINT)

    @trainer.on(IterEnd)
    async def stuck(event):
        await asyncio.Event().wait()

    monkeypatch.setattr(logging.getLogger("trainbus"), "handlers", [PressCtrlC()])
    with pytest.raises(KeyboardInterrupt):
        trainer.fit([1], epochs=1)
    assert "waiting for stuck" in said[0]


@pytest.mark.parametrize("answer", [Stop("now"), [None, [Stop("now")]]])
def test_a_writer_cannot_command(answer):
    trainer = Engine(float)

    @trainer.on(IterEnd)
    async def stop(event):
        return answer

    with pytest.raises(SinkError, match="only a `def` handler"):
        trainer.fit([1], steps=1)


def test_a_backlog_is_bounded_in_bytes(monkeypatch):
    @dataclasses.dataclass
    class Picture:
        pixels: torch.Tensor

    monkeypatch.setattr(outbox, "BACKLOG_BYTES", 1_000_000)
    trainer, written, leads = counter(), [], []

    @trainer.on(Picture)
    async def store(event):
        written.append(event.pixels.nbytes)

    @trainer.on(IterEnd)
    def draw(event):
        trainer.emit(Picture(torch.zeros(100_000)))
        leads.append(event.step - len(written))

    assert trainer.fit(range(30), epochs=1).waits["queue:store"] > 0
    assert written == [400_000] * 30 and max(leads) <= 4


def test_a_writer_that_is_behind_does_not_pause(monkeypatch):
    monkeypatch.setattr(workers, "PAUSED_SHARE", 1e-9)  # One pause would last for days.
    trainer, gate, first_done = counter(), Gate(), threading.Event()

    @trainer.on(ValEnd)
    async def write(event):
        await gate.passed()
        await pause()
        first_done.set()

    evals = {"val": Eval([0], lambda _: [{"text": "x" * 20_000}])}
    trainer.attach(At(3, lambda: (gate.set(), first_done.wait(60))))
    trainer.attach(At(4, lambda: first_done.is_set() or 1 / 0))
    assert trainer.fit([0], epochs=4, evals=evals).step == 4


@pytest.mark.parametrize("hangs", [False, True])
def test_a_fork_waits_briefly_for_a_writers_call_and_charges_it(hangs, monkeypatch):
    monkeypatch.setattr(workers, "FORK_WAIT_SECONDS", 0.05 if hangs else 60)
    trainer, lock, inside, gate, seen = counter(), threading.Lock(), Gate(), Gate(), []

    @trainer.on(RunStart)
    async def store(event):
        with lock:
            inside.set()
            while not (
                gate.is_set() if hangs else threading.current_thread().shared.no_calls_until
            ):
                await asyncio.sleep(0.001)

    def fork():
        assert inside.wait(60)
        if not (child := os.fork()):
            os._exit(lock.locked())
        seen.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        gate.set()

    assert trainer.attach(At(1, fork)).fit([0], epochs=1).waits["fork:store"] > 0
    assert seen == [hangs]
