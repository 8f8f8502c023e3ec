"""The one figure for where a run's time went."""

import json
import re
import shutil
import time

import pytest

from tests.support import ROOT, At, job
from trainbus import Engine, Every, Progress, RunFolder
from trainbus.sinks import cli
from trainbus.sinks.reports.summary import summarise
from trainbus.sinks.support.time_spent import TimeSpent, time_spent

KILLED = {
    "step": 0,
    "time": {
        "loading": "other",
        "start_up": 5.0,
        "seconds": 27.0,
        "saves": [[10, 10.0, 8.0], [20, 20.0, 16.0]],
        "waits": {"step": 10.0, "device": 4.0, "evaluation": 2.0, "data": 4.0},
    },
}


def ended(first, last, **waits):
    notes = {"start_up": 3.0, "seconds": sum(waits.values()), "saves": [], "waits": {}}
    notes["loading"] = "other"
    return {"step": first, "time": notes, "end": {"step": last, "final": True, "waits": waits}}


@pytest.mark.parametrize(
    ("attempts", "useful", "data", "start_up", "redone"),
    [
        ([KILLED], 16, 4, 5, 7),
        ([KILLED, ended(20, 30, step=8, data=2)], 24, 6, 8, 7),
        ([KILLED, ended(10, 30, step=16, data=4)], 24, 6, 8, 17),
        ([KILLED, ended(25, 30, step=4, data=1)], 24, 6, 8, 2),  # Its last save went unnoted.
        ([KILLED, ended(20, 30, step=8, data=2), ended(10, 20, step=8, data=2)], 16, 4, 11, 27),
        ([ended(0, 10, step=8, data=2), ended(10, 10, step=0)], 8, 2, 3, 0),
    ],
)
def test_the_attempts_add_up(attempts, useful, data, start_up, redone):
    spent = time_spent(attempts)
    found = [spent.useful, *(spent.lost.get(k, 0) for k in ("data", "start-up", "redone steps"))]
    assert found == pytest.approx([useful, data, start_up, redone])
    assert spent.total == pytest.approx(sum(found))


def test_a_live_attempt_counts_up_to_its_last_save():
    assert str(time_spent([KILLED], live=True)) == (
        "64% of 25.0 s went to kept steps and validation; start-up 5.00 s (20%), data 4.00 s (16%)"
    )


def test_the_largest_loss_has_a_remedy():
    assert "more workers" in TimeSpent(1, {"data": 1}).remedy
    assert 'frozen="once"' in TimeSpent(1, {"snapshot:writing:Checkpoints": 1}).remedy
    assert TimeSpent(1000, {"data": 1}).remedy == TimeSpent(0, {}).remedy == ""


@pytest.fixture
def any_loss_is_large(monkeypatch):
    for name in ("LARGE_SHARE", "LARGE_SECONDS", "LARGE_START_UP"):
        monkeypatch.setattr(f"trainbus.sinks.support.time_spent.{name}", 0)


@pytest.mark.usefixtures("any_loss_is_large")
def test_start_up_counts_from_the_last_fit(capsys):
    for _ in range(2):
        began = time.time()
        Engine(lambda _: time.sleep(0.1)).attach(Progress()).fit([0], epochs=1)
    total = re.findall(r"% of ([\d.]+) s", capsys.readouterr().out)[-1]
    assert 0.1 <= float(total) <= time.time() - began + 0.2


@pytest.mark.usefixtures("any_loss_is_large")
def test_a_killed_attempt_is_in_the_closing_line_the_command_and_the_report(tmp_path, capsys):
    def fit(name, *extra):
        run, folder = job(), RunFolder(tmp_path / name, save_every=Every(steps=3), keep=None)
        run.trainer.attach(folder, *extra).fit(run.data, steps=5, resume=folder.latest())

    def copy_as_a_kill_leaves_it():
        deadline, record = time.monotonic() + 60, tmp_path / "a/run.json"
        while time.monotonic() < deadline:
            if RunFolder(tmp_path / "a").latest():
                notes = json.loads(record.read_bytes())["attempts"][0]["time"]
                if notes["saves"] and notes["seconds"] > notes["saves"][0][1] + 0.4:
                    break
            time.sleep(0.05)
        shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns(".*"))

    fit("a", At(4, copy_as_a_kill_leaves_it))
    killed = summarise(tmp_path / "b").time
    assert killed.lost["redone steps"] > 0.4
    assert killed.useful > 0
    capsys.readouterr()
    fit("b")
    redone = f"redone steps {killed.lost['redone steps']:.2f} s"
    headline = summarise(tmp_path / "b").time.headline
    closing = capsys.readouterr().out
    assert cli.main(["show", str(tmp_path / "b")]) == 0
    for words in (closing, capsys.readouterr().out):
        assert redone in words and headline in words and "The most time was lost to" in words
    assert headline in (tmp_path / "b/report.html").read_text()


def test_a_folder_of_the_first_release_has_a_figure(tmp_path):
    run = summarise(shutil.copytree(ROOT / "tests/fixtures/format-1/run", tmp_path / "run"))
    assert run.time.total == pytest.approx(sum(run.ending["waits"].values()))
    assert 0 < run.time.useful < run.time.total
