import dataclasses
import threading

import numpy as np
import pytest
import torch

from tests.engine.runtime.test_device import remote
from tests.support import At, Gate, counter
from trainbus import Engine, Eval, Event, IterEnd, RunEnd, Stop


@dataclasses.dataclass
class Found:
    value: object


@dataclasses.dataclass(frozen=True)
class GANSampled(Event):
    text: str


def listen(trainer, *kinds, gate=None):
    heard = []

    async def note(event):
        if gate:
            await gate.passed()
        heard.append(event)

    for kind in kinds:
        trainer.on(kind)(note)
    return heard


def test_a_held_writer_gets_a_copy_of_all_that_the_step_reuses():
    tensor, array, gate = torch.zeros(2, requires_grad=True), np.zeros(2), Gate()
    event = Found({"tensor": tensor, "array": array, "list": []})

    def step(number):
        tensor.data.fill_(number), array.fill(number), event.value["list"].append(number)
        trainer.emit(event)

    trainer, at_once = Engine(step).attach(At(3, gate.set)), []
    trainer.on(Found)(at_once.append)
    heard = listen(trainer, Found, gate=gate)
    trainer.fit([1, 2, 3], epochs=1)
    got = [(e.value["tensor"].numpy()[0], e.value["array"][0], e.value["list"]) for e in heard]
    assert got == [(1, 1, [1]), (2, 2, [1, 2]), (3, 3, [1, 2, 3])]
    assert [each is event for each in at_once] == [True] * 3


@pytest.mark.parametrize("metric", [float, remote], ids=["on the host", "late"])
def test_writers_get_events_in_the_order_of_sending(metric):
    trainer = Engine(lambda n: trainer.emit(Found(f"in {n}")) or metric(n))
    trainer.on(IterEnd)(lambda event: trainer.emit(Found(f"after {event.step}")))
    heard = listen(trainer, Found, IterEnd)
    trainer.fit(range(1, 41), epochs=1)
    assert [e.value if isinstance(e, Found) else e.step for e in heard] == [
        each for n in range(1, 41) for each in (f"in {n}", n, f"after {n}")
    ]


def test_commands_in_answer_count():
    trainer = Engine(lambda n: trainer.emit(Found(n)))
    trainer.on(Found)(lambda event: Stop("found") if event.value == 2 else None)
    result = trainer.fit([1, 2, 3], epochs=1)
    assert (result.step, result.reason) == (2, "found")


def test_methods_are_found_by_the_events_name():
    class Listener(list):
        def on_gan_sampled(self, event):
            self.append(event.text)

        def on_found(self, event):
            self.append(event.value)

    trainer, listener = counter(), Listener()
    with pytest.raises(TypeError, match=r"on_found matches no event.*bus.signal\(MyEvent\)"):
        trainer.attach(listener)
    trainer.bus.signal(Found)
    trainer.attach(listener).emit(GANSampled(0, 0, "a"))
    trainer.emit(dataclasses.make_dataclass("Found", ["value"])("b"))  # Its cell was run again.
    assert listener == ["a", "b"]


def test_events_from_the_last_handlers_and_from_evaluate_are_written():
    trainer = counter()
    trainer.on(RunEnd)(lambda event: trainer.emit(Found("end")))
    heard = listen(trainer, Found)
    trainer.fit([1], epochs=1)
    trainer.evaluate({"val": Eval([1], lambda _: trainer.emit(Found("evaluate")))})
    assert heard == [Found("end"), Found("evaluate")]


def test_what_cannot_be_sent_says_why():
    trainer, errors = counter(), []
    listen(trainer, Found)
    for event, words in [(Found, "not the class"), ({}, "dataclass"), (Found(1), "during fit")]:
        with pytest.raises((TypeError, RuntimeError), match=words):
            trainer.emit(event)
    with pytest.raises(TypeError, match="sends a IterEnd"):
        trainer.bus.iter_end.send(Found(1))

    def elsewhere():
        with pytest.raises(RuntimeError, match="only the training thread") as caught:
            trainer.emit(Found(1))
        errors.append(caught)

    thread = threading.Thread(target=elsewhere)
    trainer.attach(At(1, lambda: (thread.start(), thread.join()))).fit([1], epochs=1)
    assert len(errors) == 1
