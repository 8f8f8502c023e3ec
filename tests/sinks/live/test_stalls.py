"""A run that stands still says so, and one that is only slow does not."""

import json
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import At, Gate, counter, until
from trainbus import Engine, EpochEnd, Eval, Every, IterEnd, RunFolder, heartbeat
from trainbus.engine.bus import workers
from trainbus.sinks import cli
from trainbus.sinks.live import stalls, watch
from trainbus.sinks.reports import record
from trainbus.sinks.reports.summary import summarise

LIMIT = 0.3
pytestmark = pytest.mark.filterwarnings("ignore:Checkpoints will hold no weights")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(stalls, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(stalls, "REGULAR_SECONDS", LIMIT)


def attached(trainer, folder):
    return trainer.attach(RunFolder(folder, log_every=Every(steps=1), report=False, progress=False))


def status(folder):
    return summarise(folder).status if (folder / "run.json").exists() else None


@pytest.fixture
def in_background():
    """Runs a call on a thread. The gate opens when the test ends, however it does."""
    gate = Gate()
    with ThreadPoolExecutor() as pool:
        yield pool.submit, gate
        gate.set()


def test_every_command_says_that_a_stuck_step_has_stalled(
    in_background, tmp_path, capsys, caplog, monkeypatch
):
    (submit, gate), second_gate = in_background, Gate()

    def stuck_step(batch):
        return float(batch != 5 or gate.wait(60))

    trainer = attached(Engine(stuck_step), tmp_path).attach(At(8, lambda: second_gate.wait(60)))
    fit = submit(trainer.fit, range(10), epochs=1)
    try:
        until(lambda: status(tmp_path) == "stalled" and summarise(tmp_path).step == 5)
        stacks = (tmp_path / "stacks.txt").read_text().split("\n\n")
        assert stacks[1].startswith("The training thread") and "in stuck_step" in stacks[1]
        assert cli.main(["show", str(tmp_path)]) == 0
        with monkeypatch.context() as patch:
            patch.setattr(watch, "FRAME_SECONDS", None)
            with pytest.raises(TypeError):  # It has come to its first sleep, so it has not left.
                watch.watch(tmp_path)
        shown = capsys.readouterr().out
        assert shown.count("stalled for 0:00:") >= 2 and "waiting for the step" in shown
        assert "steps/s" not in shown
        for command in ("save", "stop", "profile"):
            assert cli.main([command, str(tmp_path)]) == 1
            assert "is stalled for 0:00:" in capsys.readouterr().err
        gate.set()
        until(lambda: status(tmp_path) == "live")
    finally:
        second_gate.set()
    assert fit.result().reason == "finished"
    assert caplog.text.count("has stalled") == caplog.text.count("goes on, after a stall") == 1


def test_a_command_that_is_waiting_hears_of_the_stall(in_background, tmp_path, capsys, monkeypatch):
    submit, gate = in_background
    monkeypatch.setattr(stalls, "REGULAR_SECONDS", 60)
    trainer = attached(Engine(lambda batch: float(not batch or gate.wait(60))), tmp_path)
    submit(trainer.fit, range(3), epochs=1)
    until(lambda: status(tmp_path) and summarise(tmp_path).step == 1)
    sent = submit(cli.main, ["save", str(tmp_path)])
    until(lambda: list(tmp_path.glob("commands/*/*.json")))
    monkeypatch.setattr(stalls, "REGULAR_SECONDS", LIMIT)
    assert sent.result(60) == 1 and "may still carry out" in capsys.readouterr().err


def test_the_stacks_show_where_a_loaders_worker_hangs(in_background, tmp_path):
    submit, _ = in_background
    gate = multiprocessing.get_context("fork").Event()

    class Data:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return read_from_a_dead_mount() if index == 5 else 1.0

    def read_from_a_dead_mount():
        return float(gate.wait(60))

    data = DataLoader(Data(), num_workers=2, multiprocessing_context="fork")
    fit = submit(attached(counter(), tmp_path).fit, data, epochs=1)
    try:
        until(lambda: status(tmp_path) == "stalled")
        assert "waiting for data" in summarise(tmp_path).status_in_full
    finally:
        gate.set()
    stacks = (tmp_path / "stacks.txt").read_text()
    assert stacks.count("Worker process") == 2 and stacks.count("in read_from_a_dead_mount") == 1
    assert fit.result().step == 8


def test_a_stuck_writer_is_named(in_background, tmp_path, monkeypatch):
    submit, gate = in_background
    monkeypatch.setattr(workers, "COMPLAIN_AFTER_SECONDS", 0.0)
    monkeypatch.setattr(stalls, "REGULAR_SECONDS", 1.0)
    trainer = attached(counter(), tmp_path)

    @trainer.on(IterEnd)
    async def upload(event):
        await gate.passed()

    submit(trainer.fit, range(3), epochs=1)
    until(lambda: status(tmp_path) == "stalled")
    assert "waiting for a writer (upload)" in summarise(tmp_path).status_in_full


@pytest.mark.slow
def test_work_that_is_only_slow_is_no_stall(tmp_path, caplog):
    def slowly(*_):
        time.sleep(2 * LIMIT)
        return 1.0

    trainer = attached(Engine(lambda batch: slowly() if batch in (0, 3) else 1.0), tmp_path)
    trainer.on(EpochEnd)(lambda event: slowly() and None)
    trainer.fit(range(5), epochs=1, evals={"val": Eval([0], slowly)})
    assert "stall" not in caplog.text and not (tmp_path / "stacks.txt").exists()


@pytest.mark.slow
def test_a_late_compilation_is_no_stall(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(stalls, "REGULAR_SECONDS", 2 * LIMIT)

    def backend(graph, inputs):
        compiled.append(time.sleep(5 * LIMIT))
        return graph

    compiled, double = [], torch.compile(lambda x: 2 * x, backend=backend)
    double(torch.ones(()))
    trainer = attached(Engine(lambda batch: double(batch).sum()), tmp_path)
    trainer.fit([torch.ones(()), torch.ones(()), torch.ones(2)], epochs=1)
    assert len(compiled) == 2 and "stall" not in caplog.text


def test_a_process_whose_threads_cannot_run_shows_as_stalled():
    def status_after(seconds):
        attempt = {"time": {"began": time.time() - 500, "seconds": 500 - seconds}}
        return record.status_of({"attempts": [attempt]}, live=True)

    assert status_after(40) == ("live", "live")
    assert status_after(180)[1].startswith("stalled for 0:03:00, and its process is suspended")


def test_a_run_that_was_killed_in_a_stall_says_so(tmp_path):
    attached(counter(), tmp_path).fit([1], epochs=1)
    stored = json.loads((tmp_path / "run.json").read_text())
    stored["attempts"][-1] |= {"stall": {"since": 0, "waiting_for": "data"}}
    del stored["attempts"][-1]["end"]
    (tmp_path / "run.json").write_text(json.dumps(stored))
    assert summarise(tmp_path).status_in_full == "crashed (it had stalled, waiting for data)"


def test_a_writer_that_works_through_its_backlog_keeps_the_heartbeat_going():
    trainer, beats = Engine(float), []

    @trainer.on(IterEnd)
    async def write(event):
        until(lambda: heartbeat().phase == "waiting")
        if event.step == 1:
            until(lambda: heartbeat().seconds > 0.5)
        else:
            until(lambda: heartbeat().seconds < 0.5)
            beats.append(heartbeat().phase)

    trainer.fit([1, 2], epochs=1)
    assert beats == ["waiting"]
