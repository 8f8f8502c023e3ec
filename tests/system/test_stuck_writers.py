"""A writer that is slow, hangs or fails costs no step, and can be given up on."""

import os
import signal
import threading

import pytest

from tests.support import At, Gate, Rows, StopAt, assert_same, counter, job, state_of
from trainbus import (
    Checkpoints,
    Every,
    IterEnd,
    JsonlLog,
    RunEnd,
    SinkError,
    Stop,
    StopOnSignal,
    Waiting,
)
from trainbus._common import torch_archive
from trainbus.engine.bus import workers
from trainbus.engine.state import subscriber_states
from trainbus.sinks.control import signals


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(workers, "COMPLAIN_AFTER_SECONDS", 0.05)


@pytest.fixture
def never():
    """A gate that stays shut until the test is over."""
    gate = Gate()
    yield gate
    gate.set()
    for thread in threading.enumerate():
        if thread.name.startswith("trainbus"):
            thread.join(60)


class Blocking(Rows):
    """Its client blocks the thread, as most do."""

    def __init__(self, gate, **options):
        super().__init__(**options)
        self.client, self.entered = gate, threading.Event()

    async def write(self, rows):
        self.entered.set()
        assert self.client.wait(60)
        await super().write(rows)

    def held_from(self, step):
        return At(step, lambda: self.entered.wait(60))


def test_checkpoints_go_on_beside_a_held_tracker_and_hold_its_window(tmp_path):
    def fit(folder, stop, held):
        run = job(engine={"spare_mb": 0})
        saver = Checkpoints(tmp_path / folder, every=Every(steps=1))
        log, saved = Blocking(Gate(), every=Every(steps=4)), []
        release = At(9, lambda: (saved.append(saver.latest().step), log.client.set()))
        if held:
            run.trainer.attach(log.held_from(5), release)
        else:
            log.client.set()
        run.trainer.attach(saver, log, StopAt(stop)).fit(run.data, epochs=3, resume=saver.latest())
        return log.rows, saved

    rows, saved = fit("b", 9, held=True)
    assert saved[0] >= 7
    assert rows + fit("b", None, held=False)[0] == fit("a", None, held=False)[0]


def test_a_hung_writer_with_state_of_its_own_is_named_and_passed_over(
    tmp_path, monkeypatch, caplog
):
    class WithId(Blocking):
        def state_dict(self):
            return super().state_dict() | {"id": "abc"}

    monkeypatch.setattr(subscriber_states, "HUNG_SECONDS", 0.05)
    run, seen = job(engine={"spare_mb": 0}), []
    saver = Checkpoints(tmp_path, every=Every(steps=2), keep=3)
    log = WithId(Gate(), every=Every(steps=1))
    release = At(5, lambda: (seen.append(saver.latest().load()), log.client.set()))
    run.trainer.attach(saver, log, log.held_from(2), release).fit(run.data, epochs=1)
    assert seen[0]["subscribers"]["WithId"]["id"] == "abc"
    assert caplog.text.count("WithId has failed or hangs") == 1


def test_a_tracker_that_may_lose_rows_never_holds_the_loop_for_good(impatient, caplog):
    log = Blocking(Gate(), every=Every(steps=1), errors="warn")
    trainer = counter(queue_size=5).attach(log, log.held_from(2), At(50, log.client.set))
    assert trainer.fit(range(60), epochs=1).step == 60
    assert 5 < len(log.rows) < 50 and "Blocking is too far behind" in caplog.text


def test_a_tracker_that_may_lose_rows_fails_no_run(caplog):
    class Offline(Rows):
        async def on_run_start(self, event):
            raise ConnectionError("no route")

    assert counter().attach(Offline(errors="warn")).fit(range(5), epochs=1).step == 5
    assert "no route. The run goes on without it" in caplog.text


@pytest.mark.parametrize("kind", ["tracker", "file log"])
def test_a_writers_failure_saves_the_last_step_before_fit_raises(kind, tmp_path):
    class Failing(Rows if kind == "tracker" else JsonlLog):
        async def write(self, rows):
            if broken:
                raise ValueError("no good")
            await super().write(rows)

    def fit(folder, steps, ends):
        run, saver = job(), Checkpoints(tmp_path / folder, every=None)
        log = Failing(*[tmp_path / folder / "log"] * (kind != "tracker"))
        run.trainer.attach(saver, log).on(RunEnd)(ends.append)
        run.trainer.fit(run.data, steps=steps, resume=saver.latest())
        return state_of(run)

    broken, ends = True, []
    with pytest.raises(SinkError, match="no good"):
        fit("b", 10**9, ends)
    assert ends[0].failed and Checkpoints(tmp_path / "b").latest().step == ends[0].step > 0
    broken, steps = False, ends[0].step + 5
    assert_same(fit("b", steps, []), fit("a", steps, []))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT"])
@pytest.mark.parametrize("when", ["queue", "drain"])
def test_a_signal_gives_up_on_a_stuck_writer_and_saves(
    name, when, tmp_path, impatient, never, monkeypatch, caplog
):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 60 if name == "SIGINT" else 0.3)
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    run = job(engine={"queue_size": 3 if when == "queue" else 100})
    log, saver, steps, sent = Blocking(never, every=Every(steps=1)), Checkpoints(tmp_path), [], []
    run.trainer.attach(saver, log, StopOnSignal()).on(IterEnd)(lambda e: steps.append(e.step))

    @run.trainer.on(Waiting)
    def send(event):
        if event.writers == ("Blocking",) and not sent:
            sent.append(os.kill(os.getpid(), signal.Signals[name]))

    with pytest.raises(KeyboardInterrupt if name == "SIGINT" else SystemExit):
        run.trainer.fit(run.data, epochs=2)
    signal.signal(signal.SIGHUP, before)
    assert saver.latest().step == steps[-1] and (steps[-1] < 12) == (when == "queue")
    assert "Still waiting for Blocking" in caplog.text and "Gave up on Blocking" in caplog.text


def test_a_stalled_save_is_named_and_a_stop_gives_up_on_it(tmp_path, impatient, never, monkeypatch):
    monkeypatch.setattr(torch_archive, "save", lambda *_: never.wait(60))
    run, heard = job(), []
    run.trainer.attach(Checkpoints(tmp_path, every=Every(steps=1), keep=3))
    run.trainer.on(Waiting)(lambda event: heard.append(event) or Stop("stalled", final=False))
    result = run.trainer.fit(run.data, epochs=9)
    assert (result.reason, heard[0].writers) == ("stalled", ("Checkpoints",)) and result.step <= 4
    assert heard[0].saving_bytes > 20_000 and result.waits["snapshot:writing:Checkpoints"] > 0


def test_sighup_stays_ignored_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    trainer = counter().attach(StopOnSignal(), At(1, lambda: os.kill(os.getpid(), signal.SIGHUP)))
    try:
        assert trainer.fit(range(5), epochs=1).reason == "finished"
    finally:
        signal.signal(signal.SIGHUP, before)
