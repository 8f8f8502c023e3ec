"""A checkpoint that is still waiting for the disk gives way to the next, unless it is needed."""

import threading

import pytest

from tests.support import Once, scripted
from trainbus import Checkpoints, Every, IterEnd, Monitor, Save, Saved, Waiting
from trainbus.engine.bus import workers
from trainbus.engine.state import snapshot
from trainbus.sinks.checkpoints.store import Store

RISING = range(1, 9)


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Runs a step for each score, while the first write is held. Returns the steps on disk."""
    began, gate, commit = threading.Event(), threading.Event(), Store.commit
    monkeypatch.setattr(workers, "COMPLAIN_AFTER_SECONDS", 0.2)

    def held(*arguments):
        began.set()
        assert gate.wait(60)
        commit(*arguments)

    monkeypatch.setattr(Store, "commit", held)

    def run(scores, *subscribers, engine=None, **options):
        trainer, evals = scripted([{"val/acc": each} for each in scores], **engine or {})
        saver, steps, waited_at = Checkpoints(tmp_path, **options), [], []

        @trainer.on(Saved)
        async def note(event):
            steps.append(event.step)

        @trainer.on(Waiting)
        def open_the_gate(event):
            waited_at.append(trainer.step)
            gate.set()

        trainer.on(IterEnd)(lambda event: None if event.step < 2 or began.wait(60) else False)
        trainer.attach(saver, *subscribers).fit([0], epochs=len(scores), evals=evals)
        assert saver.latest().step == len(scores)
        return steps, waited_at[0], saver

    return run


def test_by_default_no_step_waits_and_the_last_two_are_kept(written):
    steps, waited_at, saver = written(RISING)
    assert (steps, waited_at) == ([1, 7, 8], 8)
    assert [each.step for each in saver.checkpoints()] == [7, 8]


def test_a_best_gives_way_only_to_a_better_one(written):
    steps, waited_at, saver = written([1, 2, 3, 9, 4, 4, 4, 4], best=Monitor("val/acc", "max"))
    assert (steps, waited_at, saver.best().step) == ([1, 4, 8], 8, 4)


def test_a_state_too_large_for_spare_buffers_holds_no_step_either(written):
    assert written(RISING, engine={"spare_mb": 0})[:2] == ([1, 8], 8)


def test_milestones_and_a_save_are_always_written(written):
    steps, waited_at, _ = written(RISING, Once(at5=Save()), keep_every=Every(steps=3))
    assert {3, 5, 6} <= set(steps) and waited_at == 5


@pytest.mark.parametrize("keep", [3, None])
def test_a_longer_history_is_written_whole(keep, written):
    assert written(RISING, keep=keep)[0] == list(RISING)


def test_a_write_that_never_ends_is_named(written, monkeypatch, caplog):
    monkeypatch.setattr(snapshot, "SLOW_WRITE_SECONDS", 0.0)
    written(RISING)
    assert caplog.text.count("No later step is saved yet") == 1
