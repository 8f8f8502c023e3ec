import asyncio
import dataclasses
import gc
import logging
import os
import signal
import threading

import blinker
import pytest
import torch

from engine import (
    Engine,
    EpochEnd,
    Every,
    IterEnd,
    RunEnd,
    Save,
    ScaleLR,
    SinkError,
    Stop,
    ValEnd,
    background,
    pause,
)
from tests.support import At, Gate, Rows


def counter(**options):
    return Engine(lambda batch: float(batch), **options)


def test_inline_handlers_survive_garbage_collection():
    heard = []

    class Inline:
        def on_iter_end(self, event):
            heard.append("object")

    trainer = counter().attach(Inline())
    trainer.bus.iter_end.connect(lambda event: heard.append("lambda"))
    gc.collect()
    trainer.fit([1, 2], epochs=1)
    assert heard == ["object", "lambda"] * 2


def test_two_engines_do_not_hear_each_other():
    one, other, heard = counter(), counter(), []
    one.on(IterEnd)(heard.append)
    other.fit([1], epochs=1)
    assert heard == []
    one.fit([1], epochs=1)
    assert len(heard) == 1


def test_signals_are_blinkers_and_can_be_muted_or_left():
    trainer, heard = counter(), []
    assert isinstance(trainer.bus.iter_end, blinker.Signal)

    def note(event):
        heard.append(event.step)

    with trainer.bus.iter_end.connected_to(note):
        trainer.bus.iter_end.connect(note)
        trainer.fit([1], epochs=1)
        with trainer.bus.iter_end.muted():
            trainer.fit([1], epochs=1)
    trainer.fit([1], epochs=1)
    assert heard == [1]


def test_events_are_frozen():
    trainer, heard = counter(), []
    trainer.on(IterEnd)(heard.append)
    trainer.fit([1], epochs=1)
    assert heard == [IterEnd(1, 1, {"train/loss": 1.0}, {"train/loss": 1})]
    with pytest.raises(dataclasses.FrozenInstanceError):
        heard[0].step = 2
    with pytest.raises(TypeError):
        heard[0].metrics["train/loss"] = 2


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


async def test_an_object_with_an_async_call_is_awaited():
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
    assert "broken failed" in caught.value.__notes__[0]
    assert log.rows[0]["step"] == 2


def test_a_handler_that_never_returns_is_named_and_ctrl_c_ends_the_drain(monkeypatch):
    monkeypatch.setattr(background, "COMPLAIN_AFTER_SECONDS", 0.05)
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


def test_commands_merge_whatever_the_order():
    for answers in ([Stop("b", False), Stop("c")], [Stop("c"), Stop("b", False)]):
        trainer = counter()
        trainer.on(IterEnd)(lambda event, answers=answers: [None, Save(), *answers])
        result = trainer.fit([1, 2], epochs=1)
        assert (result.step, result.reason) == (1, "c")


@pytest.mark.parametrize(
    ("answer", "words"), [(True, "returns Stop"), (Stop, "returns Stop"), (ScaleLR(0.5), "state=")]
)
def test_a_wrong_answer_names_the_handler(answer, words):
    trainer = counter()

    @trainer.on(IterEnd)
    def decide(event):
        return answer

    with pytest.raises((TypeError, ValueError), match=f"decide.*{words}"):
        trainer.fit([1], epochs=1)


def subscriber(**methods):
    return type("Mine", (), methods)()


async def writer(self, event):
    pass


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (subscriber(on_epoch_ended=writer), "Did you mean on_epoch_end"),
        (subscriber(on_iter_end=lambda self, trainer, event: None), "exactly one argument"),
        (subscriber(), "no handler"),
        (subscriber(on_snapshot=lambda self, event: None), "must be `async def`"),
        (subscriber(on_closed=writer), "must be a plain `def`"),
        (subscriber(on_iter_end=writer, state_dict=lambda self: {}), "both state_dict"),
        (Rows, "not the class"),
        ([Rows()], "Unpack"),
        (lambda event: None, "decorator"),
    ],
)
def test_attach_refuses_mistakes_and_attaches_nothing(target, words):
    trainer = counter()
    with pytest.raises(TypeError, match=words):
        trainer.attach(Rows(), target)
    assert not trainer.bus.iter_end.receivers


def test_on_needs_an_event_class():
    with pytest.raises(TypeError, match=ValEnd.__name__):
        counter().on("val_end")
