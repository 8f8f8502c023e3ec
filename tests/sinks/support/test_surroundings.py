"""Passing I/O errors, odd file systems, closed output and odd values."""

import asyncio
import datetime
import errno
import io
import json
import os
import random
import stat
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.sinks.reports.test_results_table import finish, rows_of
from tests.support import ENV, job
from trainbus import Checkpoints, Engine, Every, RunFolder
from trainbus._common import aio, platform
from trainbus._common.text import to_json
from trainbus.sinks import cli
from trainbus.sinks.reports import html_report
from trainbus.sinks.support import spreadsheet


def error(code=errno.EIO):
    return OSError(code, os.strerror(code))


def fail_at_first(monkeypatch, owner, name, *errors):
    real, left = getattr(owner, name), list(errors)

    def call(*args, **kwargs):
        if left:
            raise left.pop()
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, call)
    return left


async def test_a_passing_error_is_retried_and_told_once(caplog):
    state = random.getstate()
    assert await aio.run(Mock(side_effect=[error(), error(errno.ENOSPC), 7])) == 7
    assert (len(caplog.records), random.getstate()) == (1, state)
    with pytest.raises(PermissionError):
        aio.retry(Mock(side_effect=[error(errno.EACCES), 7]))


def test_retries_end_once_however_they_are_nested(monkeypatch, caplog):
    monkeypatch.setattr(aio, "RETRY_SECONDS", 0.05)
    with pytest.raises(OSError, match="Input/output"):
        aio.retry(aio.retry, Mock(side_effect=error()))
    assert len(caplog.records) == 1


async def test_a_cancelled_writer_stops_retrying():
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(aio.run(Mock(side_effect=error())), 0.1)


def test_the_first_sync_of_each_file_fails_and_nothing_is_lost(tmp_path, monkeypatch):
    real, seen = os.fsync, set()

    def fsync(descriptor):
        if (name := os.readlink(f"/proc/self/fd/{descriptor}")) not in seen:
            seen.add(name)
            raise error()
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    finish(tmp_path / "t.csv", tmp_path / "run")
    assert len(rows_of(tmp_path / "t.csv")) == 1
    assert Checkpoints(tmp_path / "run").latest().step == 2


def test_an_io_error_is_never_damage(tmp_path, monkeypatch):
    run, saver = job(), Checkpoints(tmp_path)
    run.trainer.attach(saver).fit(run.data, epochs=2)

    def wrapped():
        outer = zipfile.BadZipFile("not a zip file")
        outer.__context__ = error(errno.ESTALE)
        return outer

    for errors in ([error(), error()], [wrapped(), wrapped()], [RuntimeError("file read failed")]):
        left = fail_at_first(monkeypatch, zipfile.ZipFile, "testzip", *errors)
        assert (saver.latest().epoch, left) == (2, [])
    latest = saver.latest()
    fail_at_first(monkeypatch, torch, "load", error())
    assert latest.load()["epoch"] == 2
    monkeypatch.setattr(aio, "RETRY_SECONDS", 0)
    monkeypatch.setattr(zipfile.ZipFile, "testzip", Mock(side_effect=wrapped()))
    with pytest.raises(OSError, match="Stale"):
        saver.latest()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_or_folder_sync(code, tmp_path, monkeypatch, caplog):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise error(errno.EINVAL)

    monkeypatch.setattr(platform, "_warned", {})
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=error(code)))
    monkeypatch.setattr(os, "fsync", fsync)
    for epochs in (1, 2):
        finish(tmp_path / "t.csv", tmp_path / "run", epochs=epochs)
    assert Checkpoints(tmp_path / "run").latest().epoch == 2
    assert [row["epoch"] for row in rows_of(tmp_path / "t.csv")] == ["1", "2"]
    assert [caplog.text.count(words) for words in ("no locks", "sync folders")] == [1, 1]


def test_any_folder_name_and_extreme_values(tmp_path, caplog):
    folder = tmp_path / os.fsdecode(b"caf\xe9 {a} [b]")
    for epochs in (1, 2):
        files = RunFolder(folder, log_every=Every(steps=1), config={"type": np.float32})
        trainer = Engine(float, state={"model": torch.nn.Linear(1, 1)}).attach(files)
        trainer.fit([1.7e308, -1.7e308], epochs=epochs, resume=files.latest())
    assert "canvas" in (folder / "report.html").read_text() and not caplog.text
    assert [cli.main([word, str(folder)]) for word in ("show", "export")] == [0, 0]


@pytest.mark.filterwarnings("ignore:.*hold no weights")
def test_a_report_that_fails_is_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(html_report, "curve_of", Mock(side_effect=ValueError("no ink")))
    assert Engine(float).attach(RunFolder(tmp_path)).fit([1], epochs=1).step == 1
    assert "no ink" in caplog.text
    assert cli.main(["report", str(tmp_path)]) == 1


CLOSED = """
import os, pty, sys
from trainbus import Engine
from trainbus import Progress
from tests.support import At

for ends in (os.pipe(), pty.openpty()):
    sys.stdout = open(ends[1], "w")
    trainer = Engine(float, queue_size=1).attach(Progress(), At(3, lambda: os.close(ends[0])))
    assert trainer.fit([1], epochs=6).step == 6
    print("the user's own line", flush=True)
"""


def test_a_closed_pipe_or_terminal_fails_nothing():
    done = subprocess.run(
        [sys.executable, "-c", CLOSED], env={**ENV, "TERM": "xterm"}, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("cannot be written")) == (0, 2), done.stderr


def test_any_value_is_written(tmp_path):
    class Mute:
        def __repr__(self):
            raise RuntimeError

    loop = [1]
    loop.append(loop)
    values = [Path("a"), datetime.date(2020, 1, 2), {"b", "a"}, b"x", np.float32, 1j, Mute()]
    texts = ["a", "2020-01-02", "{'a', 'b'}", "b'x'", "<class 'numpy.float32'>", "1j", "<Mute>"]
    assert json.loads(to_json(values)) == texts
    assert json.loads(to_json([*values, loop, np.array([1j])])) == [*texts, [1, "..."], ["1j"]]
    finish(tmp_path / "t.csv", **{f"c{n}": value for n, value in enumerate(values)})
    assert [rows_of(tmp_path / "t.csv")[0][f"c{n}"] for n in range(7)] == texts


def test_letter_case_only_decides_between_rival_columns():
    new = spreadsheet.extend(b"EPOCH,Step,f1\n", [{"epoch": 1, "step": 2, "F1": 3, "f1": 4}])
    assert new == b"EPOCH,Step,f1,F1\n1,2,4,3\n"


def test_loader_workers_start_while_the_output_is_a_closed_pipe(monkeypatch):
    class Closed(io.StringIO):
        def flush(self):
            raise BrokenPipeError

    run = job(loader={"num_workers": 1})
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", Closed())
        assert run.trainer.fit(run.data, epochs=2).step == 12
