"""Processes that hang for good, and what ends them."""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import time

import pytest

from tests.support import ROOT, At, assert_same, counter, read_log, torchrun, until
from tests.system import hanging
from trainbus import Closed, Engine, IterEnd, RunEnd, RunFolder, StopOnSignal, Watchdog
from trainbus.sinks.control import stuck_signals

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def start(tmp_path):
    """Starts `hanging.main`. Returns its process, and a function that reads its stderr."""
    started, output = [], tmp_path / "stderr"

    def main(options):
        with output.open("w", buffering=1) as file, contextlib.redirect_stderr(file):
            os.dup2(file.fileno(), 2)
            stuck_signals.logger.propagate = False  # Or pytest would take its lines.
            hanging.main(tmp_path / "run", **options)

    def start(**options):
        started.append(FORK.Process(target=main, args=(options,)))
        started[-1].start()
        until((tmp_path / "run/hangs").exists)
        return started[-1], output.read_text

    yield start
    for process in started:
        process.kill()
        process.join()


@pytest.mark.parametrize("hang", ["hang_in_python", "hang_in_c"])
def test_a_signal_in_a_stuck_step_is_answered_and_a_second_ends_the_process(hang, start):
    process, said = start(hang=hang)
    process.terminate()
    process.terminate()  # As when a launcher forwards it.
    until(lambda: "Received SIGTERM" in said())
    assert "waiting for the step. Send SIGTERM again" in said()
    os.kill(process.pid, signal.SIGUSR1)  # Another signal is no repeat.
    process.join(0.8)
    assert process.is_alive()
    process.terminate()
    process.join(60)
    assert process.exitcode == 143 and said().count("Received SIGTERM") == 2


def test_the_programs_own_wakeup_socket_still_hears_of_signals():
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    reader.settimeout(60)
    with reader, writer:
        before = signal.set_wakeup_fd(writer.fileno())
        try:
            send = At(1, lambda: signal.raise_signal(signal.SIGUSR1))
            with pytest.raises(SystemExit):
                counter().attach(StopOnSignal(), send).fit([1, 2, 3], epochs=1)
        finally:
            after = signal.set_wakeup_fd(before)
        assert after == writer.fileno() and reader.recv(8) == bytes([signal.SIGUSR1])


def test_a_signal_to_a_forked_child_is_not_taken_for_the_runs(monkeypatch, caplog):
    monkeypatch.setattr(stuck_signals, "SAY_SECONDS", 0.0)

    def signal_a_child():
        child = FORK.Process(target=signal.raise_signal, args=(signal.SIGTERM,))
        child.start()
        child.join()

    result = counter().attach(StopOnSignal(), At(1, signal_a_child)).fit([1, 2], epochs=1)
    assert result.reason == "finished" and not caplog.text


@pytest.mark.parametrize(
    ("hang", "words"),
    [
        ("hang_in_c", "has waited 1 s for the step"),
        ("hang_holding_the_interpreter", "Timeout (0:00:01.5"),
    ],
)
def test_the_watchdog_writes_the_stacks_and_ends_the_process(hang, words, start):
    process, said = start(hang=hang, seconds=1)
    process.join(60)
    assert process.exitcode == 1 and words in said() and f"in {hang}" in said()


@pytest.mark.slow
def test_the_watchdog_spares_a_run_that_advances_and_one_that_has_ended():
    def main():
        hanging.watchdog.SPARE_SECONDS = 0.2
        trainer = counter().attach(Watchdog(0.6))
        trainer.on(IterEnd)(lambda event: time.sleep(0.1))
        trainer.fit(range(15), epochs=1)
        time.sleep(1.2)

    (process := FORK.Process(target=main)).start()
    process.join(60)
    assert process.exitcode == 0


@pytest.mark.parametrize("seconds", [0, -1, float("inf"), "60"])
def test_the_watchdog_refuses_a_bad_time(seconds):
    with pytest.raises(ValueError, match="seconds must be"):
        Watchdog(seconds)


@pytest.mark.slow
def test_torchrun_brings_a_job_with_a_hung_rank_back_to_the_same_bits(tmp_path):
    script, hung, unbroken = ROOT / "tests/system/hanging.py", tmp_path / "a", tmp_path / "b"
    options = {"hang": "hang_in_c", "rank": 1, "seconds": 8}
    said = torchrun(2, "--max-restarts=1", script, hung, json.dumps(options)).stderr
    assert "Watchdog: Rank 1 has waited 8 s" in said and "in hang_in_c" in said
    assert len(json.loads((hung / "run.json").read_text())["attempts"]) == 2
    torchrun(2, script, unbroken, "{}")
    ends = [(RunFolder(f).latest().load(), read_log(f / "log.jsonl")) for f in (hung, unbroken)]
    assert_same(*ends)


@pytest.mark.parametrize("kind", [RunEnd, Closed])
def test_the_watchdog_ends_a_hang_in_a_later_handler_of_the_end(kind):
    def train():
        trainer = Engine(float).attach(Watchdog(1))
        trainer.on(kind)(lambda event: (hangs.set(), hanging.hang_in_python()))
        trainer.fit([1], epochs=1)

    hangs, process = FORK.Event(), FORK.Process(target=train)
    process.start()
    process.join(30)
    process.kill()
    assert hangs.is_set() and process.exitcode == 1
