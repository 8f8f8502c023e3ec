import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios
import threading
import time
from pathlib import Path
from types import SimpleNamespace

from tests.support import ENV, job
from trainbus import Every, IterEnd, Monitor, RunFolder, Stop
from trainbus.sinks import cli
from trainbus.sinks.live import watch
from trainbus.sinks.reports.curves import LogTail


def rows(steps, loss=1.0):
    found = ({"event": "iter_end", "step": n, "epoch": 1, "train/loss": loss} for n in steps)
    return "".join(json.dumps(row) + "\n" for row in found)


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


def test_only_what_is_new_is_read_and_a_cut_is_noticed(tmp_path):
    path, tail = tmp_path / "log.jsonl", LogTail(tmp_path / "log.jsonl")
    curves = tail.read([])
    path.write_text(rows(range(1, 20_001)) + rows([20_001])[:20])
    curves = tail.read([])
    with path.open("a") as file:
        file.write(rows([20_001, 20_002])[20:])
    before = bytes_read()
    curves = tail.read([])
    assert bytes_read() - before < path.stat().st_size / 20
    assert curves.by_name["train/loss"].steps.tolist() == list(range(1, 20_003))
    path.write_text(rows(range(1, 11)) + rows(range(11, 30_000), loss=2.0))
    curves = tail.read([])
    assert curves.by_name["train/loss"].values[9:11].tolist() == [1.0, 2.0]


def test_a_terminal_shows_a_live_run_until_it_ends(tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    wanted = ["steps/s", " left", "val/loss", "lr 0.01", "step-0000", "⣀"]
    screen, watchers = bytearray(), []

    def read():
        while not all(each in screen.decode(errors="replace") for each in wanted):
            screen.extend(os.read(ours, 1 << 16))

    reader, run = threading.Thread(target=read, daemon=True), job()

    @run.trainer.on(IterEnd)
    def pace(event):
        if event.step == 50:
            command = [sys.executable, "-m", "trainbus", "watch", tmp_path]
            env = {**ENV, "TERM": "xterm", "PYTHONUTF8": "1"}
            watchers.append(subprocess.Popen(command, stdin=theirs, stdout=theirs, env=env))
            reader.start()
        if event.step >= 50:
            reader.join(0.05)
            return None if reader.is_alive() else Stop("seen")

    folder = RunFolder(tmp_path, best=Monitor("val/loss", "min"), log_every=Every(steps=1))
    result = run.trainer.attach(folder).fit(run.data, steps=2000, evals=run.evals)
    while b"finished (seen)" not in screen and result.reason == "seen":
        screen.extend(os.read(ours, 1 << 16))
    threading.Thread(target=os.read, args=(ours, 1 << 20), daemon=True).start()
    assert result.reason == "seen" and watchers[0].wait(60) == 0


def test_a_run_that_has_ended_is_shown_once(tmp_path, capsys):
    run = job()
    run.trainer.attach(RunFolder(tmp_path, progress=False)).fit(run.data, epochs=2)
    assert cli.main(["watch", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count("finished") == 1


def test_it_waits_for_a_run_that_is_starting(tmp_path, monkeypatch, capsys):
    def start(seconds):
        run = job()
        run.trainer.attach(RunFolder(tmp_path / "a", progress=False)).fit(run.data, epochs=1)

    monkeypatch.setattr(watch, "time", SimpleNamespace(**{**vars(time), "sleep": start}))
    assert cli.main(["watch", str(tmp_path / "a")]) == 0
    assert "finished" in capsys.readouterr().out
    for wrong, hint in (("b", "not exist"), ("a/checkpoints", "run's folder is"), ("", "holds 1")):
        assert cli.main(["show", str(tmp_path / wrong)]) == 1 and hint in capsys.readouterr().err
