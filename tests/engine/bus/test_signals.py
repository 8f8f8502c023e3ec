import contextlib
import dataclasses
import gc
import threading

import blinker
import pytest

from tests.engine.runtime.test_device import remote
from tests.support import Rows, counter, job
from trainbus import (
    Change,
    Checkpoints,
    Engine,
    EpochEnd,
    EpochStart,
    Eval,
    Every,
    IterEnd,
    Log,
    Save,
    ScaleLR,
    Stop,
    ValBatch,
    ValEnd,
    Waiting,
)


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


def test_the_loop_sends_every_event_through_its_signal(monkeypatch, tmp_path):
    run, sent = job(), set()
    for kind, each in run.trainer.bus.signals.items():
        assert isinstance(each, blinker.Signal)
        monkeypatch.setattr(each, "send", lambda e, k=kind, s=each.send: sent.add(k) or s(e))
    run.trainer.on(IterEnd)(lambda event: [Log({"one": 1}), Change("note", "a note")])
    run.trainer.attach(Checkpoints(tmp_path)).fit(run.data, epochs=1, evals=run.evals)
    assert sent == set(run.trainer.bus.signals) - {Waiting}  # That needs a long wait.


def test_send_runs_receivers_in_order_and_their_commands_count():
    def step(batch):
        answers.extend(trainer.bus.val_end.send(ValEnd(7, 1)))

    trainer, answers, written = Engine(step), [], []
    receivers = [lambda event, n=n: Stop(str(n)) for n in range(9)]
    for receiver in receivers:
        trainer.bus.val_end.connect(receiver)

    @trainer.on(ValEnd)
    async def write(event):
        written.append((event.step, threading.current_thread().name))

    assert trainer.fit([1, 2], epochs=1).reason == "0"
    assert answers == [(receiver, Stop(str(n))) for n, receiver in enumerate(receivers)]
    assert written == [(7, "trainbus write")]


def test_connected_to_lasts_for_its_block():
    trainer, heard = counter(), []
    with trainer.bus.iter_end.connected_to(heard.append):
        trainer.fit([1], epochs=1)
    trainer.fit([2], epochs=1)
    assert [event.metrics["train/loss"] for event in heard] == [1]


@pytest.mark.parametrize("metric", [float, remote], ids=["on the host", "late"])
def test_muted_silences_just_the_events_sent_meanwhile(metric):
    def step(number):
        if number == 3:
            muting.enter_context(trainer.bus.iter_end.muted())
        if number == 5:
            muting.close()
        return metric(number)

    trainer, muting, log = Engine(step), contextlib.ExitStack(), Rows(every=Every(steps=1))
    trainer.attach(log).fit(range(1, 7), epochs=1)
    assert [row["step"] for row in log.of("iter_end")] == [1, 2, 5, 6]


@pytest.mark.parametrize("metric", [float, remote], ids=["on the host", "late"])
@pytest.mark.parametrize("kind", [EpochStart, IterEnd, ValBatch, ValEnd, EpochEnd])
def test_a_handler_that_raises_does_not_lose_the_event_for_writers(kind, metric):
    trainer, written = Engine(metric), []
    trainer.on(kind)(lambda event: 1 / 0)

    @trainer.on(kind)
    async def write(event):
        written.append(type(event))

    with pytest.raises(ZeroDivisionError):
        trainer.fit([1], epochs=2, evals={"val": Eval([1], float)})
    assert written == [kind]


def test_events_are_frozen():
    trainer, heard = counter(), []
    trainer.on(IterEnd)(heard.append)
    trainer.fit([1], epochs=1)
    assert heard == [IterEnd(1, 1, {"train/loss": 1.0}, {"train/loss": 1})]
    with pytest.raises(dataclasses.FrozenInstanceError):
        heard[0].step = 2
    with pytest.raises(TypeError):
        heard[0].metrics["train/loss"] = 2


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
