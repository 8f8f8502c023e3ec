import copy
import dataclasses
import json
import pickle
import time

import pytest

from tests.engine.runtime.test_device import remote
from trainbus import Engine, Eval, Event, IterEnd, Snapshot, engine

KINDS = [
    kind
    for kind in map(vars(engine).get, engine.__all__)
    if isinstance(kind, type) and issubclass(kind, Event) and kind is not Event
]


@pytest.mark.filterwarnings("ignore:Checkpoints will hold no weights")
@pytest.mark.parametrize("step", [float, remote], ids=["on the host", "late"])
def test_every_event_can_be_pickled_copied_and_made_a_dict(step):
    trainer, heard, before = Engine(step), [], time.time()

    async def note_later(event):
        heard.append(dataclasses.replace(event, contents={}) if type(event) is Snapshot else event)

    for kind in KINDS:
        writers_only = kind in (Snapshot, engine.Logged, engine.Changed)
        trainer.on(kind)(note_later if writers_only else heard.append)
    trainer.on(IterEnd)(lambda event: [engine.Log({"one": 1}), engine.Change("note", "a note")])
    result = trainer.fit([1, 2], epochs=1, evals={"val": Eval([1], lambda _: [{"id": 1}])})
    assert {type(event) for event in heard} == set(KINDS) - {engine.Waiting}
    for event in heard:
        assert pickle.loads(pickle.dumps(event)) == copy.deepcopy(event) == event
        assert before <= json.loads(json.dumps(dataclasses.asdict(event)))["time"] <= time.time()
    assert pickle.loads(pickle.dumps(result)) == result


def test_time_is_no_part_of_equality():
    assert IterEnd(1, 1, time=5.0) == IterEnd(1, 1, time=6.0) != IterEnd(2, 1, time=6.0)
