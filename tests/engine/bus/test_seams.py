"""What a subscriber can declare, publish and read, and the orderings that it can rely on."""

import asyncio
import copy
import threading
from dataclasses import dataclass

import pytest

from tests.support import At, Gate, Kill, Once, assert_same, counter, kill, read_log, until
from tests.system.test_journal import DATA, fit, folder, rate, trainer_for, without
from trainbus import (
    Checkpoint,
    Checkpoints,
    Engine,
    Eval,
    Every,
    Log,
    Rollback,
    RunEnd,
    RunStart,
    Save,
    Saved,
    SinkError,
    Stop,
    Traits,
    ValEnd,
    Waiting,
    heartbeat,
    publish,
)
from trainbus.engine.bus import workers
from trainbus.engine.metrics.buffer import MetricBuffer

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoints will hold no weights")


@dataclass(frozen=True)
class Note:
    number: int = 0


def rows_of(path, kind="iter_end"):
    return [row for row in read_log(path / "log.jsonl") if row["event"] == kind]


def test_what_is_logged_at_the_start_is_kept(tmp_path):
    trainer, _ = trainer_for(folder(tmp_path))
    trainer.on(RunStart)(lambda event: Log({"size": 3.0, "summary": "one layer"}))
    trainer.fit(DATA, steps=2)
    assert [row.get("size") for row in rows_of(tmp_path)] == [3.0, None]
    assert [each.read_text() for each in tmp_path.glob("media/**/*.txt")] == ["one layer"]


@pytest.mark.parametrize("order", [1, -1])
def test_attach_order_decides_neither_a_logged_value_nor_its_row(order, tmp_path):
    trainer, _ = trainer_for(folder(tmp_path))
    handlers = [
        lambda event: Log({"val/extra": 1.0}),
        lambda event: Log({"val/extra": 2.0}),
        lambda event: trainer.emit(Note()),
    ]
    for handler in handlers[::order]:
        trainer.on(ValEnd)(handler)
    trainer.fit(DATA[:2], epochs=1, evals={"val": Eval([0], lambda _: 1.0)})
    rows = [row for row in read_log(tmp_path / "log.jsonl") if "val/extra" in row]
    assert [(row["event"], row["val/extra"]) for row in rows] == [("val_end", 2.0)]


@pytest.mark.parametrize("late", [False, True])
def test_what_a_guard_logs_is_in_the_row_of_its_step(late, tmp_path, monkeypatch):
    class Guard(Once):
        rollback_reach = 1

        def on_iter_end(self, event):
            return Log({"seen": event.step}), super().on_iter_end(event)

    def build(self, *arguments, real=MetricBuffer.__init__, **options):
        real(self, *arguments, **options)
        self._always_late = late

    monkeypatch.setattr(MetricBuffer, "__init__", build)
    fit(tmp_path, Guard(at7=Rollback(7, 7)))
    assert [row.get("seen") for row in rows_of(tmp_path)] == list(range(1, 12))


@pytest.mark.parametrize(
    "name", ["outputs", "best_scores", "run_config", "rollback_reach", "traits"]
)
def test_a_member_of_another_type_is_refused_by_name(name):
    own = type("Own", (), {"on_iter_end": lambda self, event: None, name: ["mine"]})()
    with pytest.raises(TypeError, match=f"Own.{name} is .*rename it"):
        counter().attach(own)


@pytest.mark.parametrize("name", ["Saved", "SplitStart"])
@pytest.mark.parametrize("own_first", [False, True])
def test_an_event_with_the_name_of_a_built_in_one_is_refused(name, own_first):
    own, trainer = dataclass(type(name, (), {"__module__": "program"})), counter()
    with pytest.raises(TypeError, match=f"program.{name} has the name of trainbus's {name}"):
        for kind in (own, Saved) if own_first else (Saved, own):
            trainer.bus.signal(kind)


def test_saved_names_each_checkpoint_once_it_is_whole(tmp_path):
    trainer, _ = trainer_for(Checkpoints(tmp_path, every=Every(steps=4), keep=None))
    found = []

    @trainer.on(Saved)
    async def read(event):
        found.append((event.step, event.epoch, Checkpoint.read(event.path).step))

    trainer.fit(DATA, steps=10)
    assert found == [(4, 1, 4), (8, 1, 8), (10, 1, 10)]
    with pytest.raises(TypeError, match="must be `async def`"):
        trainer.on(Saved)(lambda event: None)


def test_what_is_published_during_the_drain_is_all_heard_in_order():
    trainer, heard = counter(), []

    def relay(parity):
        async def pass_on(event):
            if event.number % 2 == parity:
                heard.append(event.number)
                if event.number < 6:
                    await publish(Note(event.number + 1))

        return pass_on

    @trainer.on(RunEnd)
    async def begin(event):
        await publish(Note())

    for parity in (0, 1):
        trainer.on(Note)(relay(parity))
    trainer.fit([0], epochs=1)
    assert heard == list(range(7))


def test_publish_takes_only_events_and_outside_a_run_nobody_hears():
    assert asyncio.run(publish(Note())) is None
    for wrong in (Note, "text"):
        with pytest.raises(TypeError, match="instance of a dataclass"):
            asyncio.run(publish(wrong))


@pytest.mark.parametrize("phase", ["loading", "stepping", "handling", "validating"])
def test_another_thread_sees_where_the_loop_is_held(phase):
    held, gate, seen = threading.Event(), threading.Event(), []

    def hold(here):
        if here == phase and not held.is_set():
            held.set()
            assert gate.wait(60)

    class Data:
        def __iter__(self):
            yield 0
            hold("loading")
            yield 1

    def watch(beat):
        try:
            assert held.wait(60)
            before = beat.seconds
            until(lambda: beat.seconds > before + 0.02)
            seen.extend([beat, beat.phase])
        finally:
            gate.set()

    trainer = Engine(lambda batch: hold("stepping")).attach(At(1, lambda: hold("handling")))

    @trainer.on(RunStart)
    async def start(event):
        await asyncio.to_thread(watch, heartbeat())

    trainer.fit(Data(), epochs=1, evals={"val": Eval([0], lambda _: hold("validating") or 1.0)})
    assert seen[1] == phase and seen[0].phase == "ending"
    assert heartbeat() is None


@pytest.mark.parametrize("expendable", [False, True])
def test_only_an_expendable_writer_may_fail(expendable, caplog):
    class Chat:
        traits = Traits(expendable=expendable)

        async def on_iter_end(self, event):
            raise ConnectionError("the service is down")

    trainer = counter().attach(Chat())
    if expendable:
        assert trainer.fit([0, 1], epochs=1).reason == "finished"
        assert "The run goes on without it" in caplog.text
    else:
        with pytest.raises(SinkError, match="the service is down"):
            trainer.fit([0, 1], epochs=1)


def test_an_expendable_writer_that_is_stuck_loses_events_and_does_not_hold_the_loop(monkeypatch):
    monkeypatch.setattr(workers, "COMPLAIN_AFTER_SECONDS", 0.01)
    gate, steps = Gate(), []

    class Display:
        traits = Traits(expendable=True)

        async def on_iter_end(self, event):
            await gate.passed()
            steps.append(event.step)

    counter(queue_size=2).attach(Display(), At(20, gate.set)).fit(range(20), epochs=1)
    assert steps[0] == 1 and len(steps) < 10


class Tally:
    """Counts steps in the background, once its gate is open."""

    def __init__(self, gate=None):
        self.gate, self.count = gate, 0

    async def on_iter_end(self, event):
        if self.gate:
            await self.gate.passed()
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_checkpoint_takes_the_stand_ins_state_and_a_resume_loads_both(tmp_path):
    def tally(gate):
        owner = Tally(gate)
        owner.traits = Traits(stand_in=Tally())
        return owner

    saver, gate, saved = Checkpoints(tmp_path, every=Every(steps=3)), Gate(), []
    slow = tally(gate)

    def look():
        saved.extend([until(saver.latest).load()["subscribers"], slow.count])
        gate.set()

    counter().attach(saver, slow, At(4, look)).fit(range(9), steps=4)
    assert saved[0].keys() == {"Checkpoints", "Tally"}
    assert (saved[0]["Tally"], saved[1]) == ({"count": 3}, 0)
    again = tally(None)
    counter().attach(saver, again).fit(range(9), steps=6, resume=saver.latest())
    assert again.count == again.traits.stand_in.count == 6


class Shelf:
    """A run's store in memory."""

    def __init__(self):
        self.traits, self.saves, self.entries = Traits(store=self), {}, {}

    async def on_snapshot(self, event):
        self.saves[event.step] = Kept(event.step, copied(event.contents))

    def on_iter_end(self, event):
        return Save() if event.step % 4 == 0 else None

    def checkpoint_before(self, step):
        return self.saves.get(max((each for each in self.saves if each < step), default=None))

    def read_journal(self, step, source):
        return list(self.entries.values())

    def add_to_journal(self, entries):
        self.entries |= {entry.number: entry for entry in entries}


@dataclass
class Kept:
    step: int
    contents: dict

    def load(self):
        return copied(self.contents)


def copied(contents):
    return copy.deepcopy(dict(contents))


def test_a_store_of_ones_own_serves_rollbacks_and_repeats_changes_after_a_kill(tmp_path):
    shelf, change = Shelf(), rate(0.5, outside=True)
    with pytest.raises(Kill):
        commands = Once(at5=change, at6=Rollback(6, 6))
        trainer_for(shelf, commands, At(7, kill))[0].fit(DATA, epochs=1)
    assert [entry.kind for entry in shelf.entries.values()] == ["lr", "rollback"]
    trainer, model = trainer_for(shelf)
    trainer.fit(DATA, epochs=1, resume=shelf.saves[4])
    assert_same(model.state_dict(), fit(tmp_path, Once(at5=change), data=without(6))[0])


def when_the_loop_waits(trainer, monkeypatch, look, gate):
    """Returns a list that gets `look()` once the loop has waited a while. The gate then opens."""
    monkeypatch.setattr(workers, "COMPLAIN_AFTER_SECONDS", 0.3)
    seen = []

    @trainer.on(Waiting)
    def note(event):
        if not gate.is_set():
            seen.append(look(event))
            gate.set()

    return seen


def test_a_checkpoint_waits_for_a_writer_of_files_that_has_no_state(tmp_path, monkeypatch):
    gate, saver = Gate(), Checkpoints(tmp_path / "saves")

    class Notes:
        outputs = (tmp_path / "notes",)

        async def on_iter_end(self, event):
            await gate.passed()

    trainer = counter().attach(saver, Notes())
    seen = when_the_loop_waits(trainer, monkeypatch, lambda e: (e.writers, saver.latest()), gate)
    trainer.fit([0], epochs=1)
    assert seen == [(("Notes",), None)] and saver.latest().step == 1


def test_a_rollback_deletes_no_checkpoint_before_its_entry_is_durable(tmp_path, monkeypatch):
    gate, saver = Gate(), Checkpoints(tmp_path, every=Every(steps=2), keep=None)
    journal, _ = saver.subscribers

    def held(entries, write=journal.add_to_journal):
        assert gate.wait(60)
        write(entries)

    journal.add_to_journal = held
    trainer, _ = trainer_for(saver, Once(at5=Rollback(3, 5)))
    trainer.on(RunStart)(lambda event: Stop("back", save=False) if event.rolled_back else None)
    seen = when_the_loop_waits(trainer, monkeypatch, lambda _: saver.latest().step, gate)
    trainer.fit(DATA, epochs=1)
    assert seen == [4] and saver.latest().step == 2


def test_the_end_of_a_run_gives_up_on_an_expendable_writer_that_hangs(monkeypatch, caplog):
    monkeypatch.setattr(workers, "COMPLAIN_AFTER_SECONDS", 0.01)
    monkeypatch.setattr(workers, "EXPENDABLE_SECONDS", 0.02)
    gate = Gate()

    class Display:
        traits = Traits(expendable=True)

        async def on_iter_end(self, event):
            await gate.passed()

    assert counter().attach(Display()).fit(range(3), epochs=1).reason == "finished"
    gate.set()
    until(lambda: not any("Display" in each.name for each in threading.enumerate()))
    assert "Gave up on Display" in caplog.text
