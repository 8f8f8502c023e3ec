import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import At, Gate, job, python
from trainbus import IterEnd, RunFolder, Stop
from trainbus.sinks import cli
from trainbus.sinks.live import wait


@pytest.mark.parametrize(
    ("action", "status", "words"),
    [
        (lambda run: None, 0, "finished"),
        (lambda run: Stop("good enough"), 0, "finished (good enough)"),
        (lambda run: Stop("time is up", final=False), 1, "stopped (time is up)"),
        (lambda run: 1 / 0, 1, "failed (ZeroDivisionError"),
        (lambda run: run.model[0].weight.data.fill_(math.nan).any() and None, 1, "diverged"),
    ],
)
def test_the_exit_status_says_whether_the_run_finished(action, status, words, tmp_path, capsys):
    run = job()
    run.trainer.on(IterEnd)(lambda event: action(run) if event.step == 2 else None)
    with contextlib.suppress(ZeroDivisionError):
        run.trainer.attach(RunFolder(tmp_path, report=False, progress=False)).fit(run.data, steps=3)
    assert cli.main(["wait", str(tmp_path)]) == status
    assert capsys.readouterr().out.startswith(words)


def test_it_waits_for_a_run_to_start_and_then_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(wait, "POLL_SECONDS", 0.01)
    run, held = job(), Gate()
    with ThreadPoolExecutor() as pool:
        waited = pool.submit(cli.main, ["wait", str(tmp_path / "a")])

        def hold():
            with pytest.raises(TimeoutError):
                waited.result(0.6)
            held.set()

        run.trainer.attach(RunFolder(tmp_path / "a", report=False), At(2, hold))
        run.trainer.fit(run.data, epochs=1)
        assert held.is_set() and waited.result(60) == 0


def test_a_folder_with_no_run_is_an_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(wait, "START_SECONDS", 0.0)
    assert cli.main(["wait", str(tmp_path)]) == 1 and "has no run.json" in capsys.readouterr().err


def test_it_does_not_import_torch(tmp_path):
    run = job()
    run.trainer.attach(RunFolder(tmp_path, report=False)).fit(run.data, steps=1)
    code = "import sys; from trainbus.sinks.cli import main; print(main(), 'torch' in sys.modules)"
    assert python("-c", code, "wait", tmp_path).stdout == "finished\n0 False\n"
