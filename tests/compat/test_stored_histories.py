"""Stored runs that were steered, killed, rolled back or forked open, and reach the same bits."""

import csv
import json
import runpy
import shutil
import sys

import pytest

from tests.compat.released_histories import ATTEMPTS, SCRIPTS, state_of, train
from tests.support import ROOT, read_log
from trainbus import Checkpoint, RunFolder, replay

each_run = pytest.mark.parametrize("name", SCRIPTS)


@pytest.fixture(params=["release-0.2", "release-0.3", "release-0.4"])
def stored(request, tmp_path):
    for package in ("fsspec", "tensorboard"):
        pytest.importorskip(package)
    return shutil.copytree(ROOT / "tests/fixtures" / request.param / "histories", tmp_path / "old")


@pytest.fixture
def opened(stored):
    """What the release itself read from each folder."""
    return json.loads((stored / "opened.json").read_text())


@pytest.fixture
def ends(stored):
    """What each run came to under the release, when its last attempt was left to finish."""
    return json.loads((stored / "ends.json").read_text())


@pytest.fixture
def trainbus(monkeypatch, capsys):
    """Runs the command, and returns what it printed."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["trainbus", *map(str, arguments)])
        with pytest.raises(SystemExit, match="^0$"):
            runpy.run_module("trainbus", run_name="__main__")
        return capsys.readouterr().out

    return run


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@each_run
def test_a_run_opens_whole(name, stored, opened):
    assert state_of(stored / name) == opened[name]
    paths = list((stored / name).glob("checkpoints/*.pt"))
    steps = {Checkpoint.read(path).load()["step"] for path in paths}
    assert steps == {opened[name]["latest"][0], opened[name]["best"][0]}
    assert replay(stored / name).step == read_log(stored / name / "log.jsonl")[-1]["step"]


@each_run
def test_show_and_report_tell_of_a_run(name, stored, opened, trainbus):
    shown = trainbus("show", stored / name)
    lines = {line[:12].strip(): line[13:] for line in shown.splitlines()}
    assert lines["status"].startswith("crashed" if "kill" in ATTEMPTS[name][-1] else "stopped")
    assert lines["config"] == f"lr={SCRIPTS[name].get('lr', 1.0)}"
    assert lines["best"].endswith(f"step {opened[name]['best'][0]}")
    assert f"step-{opened[name]['latest'][0]:08}.pt" in lines["checkpoints"]
    trainbus("report", stored / name)
    page = (stored / name / "report.html").read_text()
    assert "val/gap" in page
    for entry in read_log(stored / name / "journal.jsonl") if opened[name]["journal"] else ():
        assert f"at step {entry['step']}: {entry['text']}" in shown
        assert max(entry["text"].split("'"), key=len) in page  # The page escapes quotes.


def test_the_runs_compare(stored, opened, trainbus, tmp_path, monkeypatch):
    monkeypatch.chdir(stored)
    trainbus("compare", *SCRIPTS, "--csv", tmp_path / "runs.csv")
    bests = {row["run"]: float(row["best val/gap"]) for row in read_csv(tmp_path / "runs.csv")}
    assert bests == {name: each["best"][1]["val/gap"] for name, each in opened.items()}
    trainbus("report", *SCRIPTS, "-o", tmp_path / "runs.html")
    assert [name for name in SCRIPTS if name not in (tmp_path / "runs.html").read_text()] == []


@each_run
def test_a_run_resumes_to_the_bits_of_the_unbroken_one(name, stored, opened, ends):
    result = train(stored / name, seed=1, **SCRIPTS[name])
    assert state_of(stored / name) == ends[name]
    assert result.best["val/gap"] == (ends[name]["best"][1]["val/gap"], ends[name]["best"][0])
    verdict = json.loads((stored / name / "run.json").read_text())["attempts"][-1]["verified"]
    assert verdict["complete"] and not verdict["difference"]


@pytest.mark.parametrize("name", ["steered", "healed"])
def test_a_killed_run_has_changes_that_its_checkpoint_lacks(name, stored, opened):
    saved = RunFolder(stored / name).latest().load()["loop"]["journal"]
    assert 0 < len(saved) < len(opened[name]["journal"])


def test_a_fork_needs_no_parent(stored, ends):
    shutil.rmtree(stored / "frozen")
    train(stored / "fork", seed=1, **SCRIPTS["fork"])
    assert state_of(stored / "fork") == ends["fork"]


def test_a_mirror_with_shared_files_resumes_on_an_empty_disk(stored, opened, ends):
    def download(name):
        RunFolder(stored / name, mirror=str(stored / "mirror")).latest()
        return state_of(stored / name)

    assert download("empty") == opened["frozen"]
    train(stored / "empty", seed=1, **SCRIPTS["frozen"])
    assert download("next") == state_of(stored / "empty") == ends["frozen"]
    assert download("frozen") == ends["frozen"]


def test_the_board_and_the_results_table_go_on(stored, ends):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = stored / "augmented"
    train(folder, seed=1, **SCRIPTS["augmented"])
    points = EventAccumulator(str(folder / "board")).Reload().Scalars("val/gap")
    rows = [row for row in read_log(folder / "log.jsonl") if row["event"] == "val_end"]
    assert {each.step: each.value for each in points} == pytest.approx(
        {row["step"]: row["val/gap"] for row in rows}
    )
    (row,), (step, metrics, _) = read_csv(folder / "results.csv"), ends["augmented"]["best"]
    assert (int(row["step"]), float(row["val/gap"])) == (step, metrics["val/gap"])
