import os
import pty
import re
import sys
import threading

from tests.support import scripted
from trainbus import Engine, Monitor, Progress
from trainbus.sinks.logs import progress


def test_progress_is_plain_when_piped(capsys):
    name = "val/[red]\x1b[2J"
    trainer, evals = scripted([{name: 1}, {name: 2}])
    trainer.attach(Progress(best=Monitor(name, "min"))).fit([0], epochs=2, evals=evals)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == r"epoch 1  step 1  train/loss 1  val/[red]\x1b[2J 1"
    assert lines[2].endswith("finished")
    assert lines[3] == r"  best val/[red]\x1b[2J 1 at epoch 1, step 1"
    assert len(lines) == 4


def test_progress_draws_a_bar_on_a_terminal(monkeypatch):
    ours, theirs = pty.openpty()
    screen = bytearray()

    def watch():
        while b"finished" not in screen:
            screen.extend(os.read(ours, 1 << 16))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    with open(theirs, "w", encoding="utf-8") as terminal:
        monkeypatch.setattr(sys, "stdout", terminal)
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(progress, "FRAME_SECONDS", 0)
        Engine(float, queue_size=1).attach(Progress()).fit([1, 2], epochs=2)
        watcher.join(60)
    os.close(ours)
    assert re.search(r"━.*step 2/4 .*steps/s .*left .*train/loss 2", screen.decode())
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l")  # The cursor is back.
