"""Real signals and kills."""

import asyncio
import json
import multiprocessing
import os
import signal
import sys
import time

import pytest

from tests.support import (
    ROOT,
    At,
    assert_same,
    job,
    python,
    read_log,
)
from tests.system import worker
from trainbus import (
    Checkpoints,
    Every,
    IterEnd,
    RunFolder,
    StopOnSignal,
)
from trainbus.sinks.reports.summary import summarise


def spawn(folder, **options):
    return python(
        ROOT / "tests/system/worker.py",
        folder,
        json.dumps(options),
        check=False,
        start_new_session=True,
    )


def assert_resumes_exactly(folder, **options):
    folders = [folder, folder.with_name("unbroken")]
    for each in folders:
        worker.main(each, **options)
    assert_same(*[(RunFolder(f).latest().load(), read_log(f / "log.jsonl")) for f in folders])


@pytest.mark.parametrize(
    ("sender", "send", "at", "step", "status"),
    [
        ("scheduler", "SIGTERM", ["IterEnd", 7], 8, 143),
        pytest.param("scheduler", "SIGTERM", ["ValBatch", 12], 12, 143, marks=pytest.mark.slow),
        pytest.param("scheduler", "SIGUSR1", ["IterEnd", 1], 2, 138, marks=pytest.mark.slow),
        pytest.param("trainer", "SIGUSR1", ["IterEnd", 1], 2, 138, marks=pytest.mark.slow),
    ],
)
def test_a_signal_to_the_whole_group_saves_and_drains(sender, send, at, step, status, tmp_path):
    done = spawn(tmp_path / "run", workers=2, sender=sender, send=send, at=at)
    assert done.returncode == status, done.stderr
    assert RunFolder(tmp_path / "run").latest().step == step
    assert read_log(tmp_path / "run/log.jsonl")[-1]["step"] == step
    assert summarise(tmp_path / "run").status == "stopped"
    assert_resumes_exactly(tmp_path / "run", workers=2)


@pytest.mark.parametrize(
    ("stage", "step"),
    [
        pytest.param("write", 6, marks=pytest.mark.slow),
        ("rename", 6),
        pytest.param("prune", 12, marks=pytest.mark.slow),
    ],
)
def test_a_kill_at_each_stage_of_a_write(stage, step, tmp_path):
    assert spawn(tmp_path / "run", workers=2, die_in=stage).returncode == -signal.SIGKILL
    assert RunFolder(tmp_path / "run").latest().step == step
    assert summarise(tmp_path / "run").status == "crashed"
    assert_resumes_exactly(tmp_path / "run", workers=2)
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == [
        ".lock",
        ".steps",
        "step-00000018.pt",
    ]


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def test_ctrl_c_once_saves_and_restores_the_users_handlers(tmp_path):
    def mine(number, frame):
        saved.append(folder.latest().step)

    saved = []
    before = signal.signal(signal.SIGINT, mine)
    try:
        run, folder = job(), RunFolder(tmp_path, report=False)
        with pytest.raises(KeyboardInterrupt):
            run.trainer.attach(At(8, press_ctrl_c), folder).fit(run.data, epochs=3)
        assert signal.getsignal(signal.SIGINT) is mine
    finally:
        signal.signal(signal.SIGINT, before)
    assert saved == [8]


def test_ctrl_c_twice_aborts_without_draining(tmp_path):
    run, folder = job(), RunFolder(tmp_path, save_every=Every(steps=3), report=False)

    @run.trainer.on(IterEnd)
    async def stuck(event):
        await asyncio.Event().wait()

    def twice():
        press_ctrl_c()
        time.sleep(0.06)  # Any closer counts as one key press.
        press_ctrl_c()

    with pytest.raises(KeyboardInterrupt):
        run.trainer.attach(folder, At(8, twice)).fit(run.data, epochs=3)
    assert Checkpoints(tmp_path / "checkpoints").latest().step in (3, 6)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


async def test_a_run_folder_works_off_the_main_thread(tmp_path):
    run = job()
    run.trainer.attach(RunFolder(tmp_path, report=False))
    assert (await asyncio.to_thread(run.trainer.fit, run.data, epochs=1)).step == 6


def test_two_signal_handlers_leave_none_behind(tmp_path):
    before, run = signal.getsignal(signal.SIGTERM), job()
    run.trainer.attach(StopOnSignal(), RunFolder(tmp_path, report=False)).fit(run.data, steps=1)
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize(("exits_with", "status"), [(None, 138), (99, 99)])
def test_the_scripts_handler_is_called_once_the_mirror_has_the_save(tmp_path, exits_with, status):
    def requeue(number, frame):
        found.extend(path.name for path in (tmp_path / "mirror").rglob("*.pt"))
        if exits_with:
            sys.exit(exits_with)

    pytest.importorskip("fsspec")
    found, before, run = [], signal.signal(signal.SIGUSR1, requeue), job()
    folder = RunFolder(tmp_path / "run", mirror=str(tmp_path / "mirror"), report=False)
    try:
        with pytest.raises(SystemExit) as stop:
            run.trainer.attach(At(2, lambda: signal.raise_signal(signal.SIGUSR1)), folder)
            run.trainer.fit(run.data, epochs=1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (found, stop.value.code) == (["step-00000002.pt"], status)


def test_a_forked_process_can_be_terminated_from_its_first_moment():
    def fork():
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=signal.pause)
            child.start()
            child.terminate()
            child.join(10)
            codes.append(child.exitcode)
            child.kill()

    codes, run = [], job()
    assert run.trainer.attach(StopOnSignal(), At(1, fork)).fit(run.data, steps=3).step == 3
    assert codes == [-signal.SIGTERM] * 5
