"""What the saved pages hold. test_in_a_browser.py has what they show."""

import argparse
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import At, StopAt, job, python, scripted, until
from trainbus import Eval, Every, Monitor, RunFolder
from trainbus.sinks import cli
from trainbus.sinks.reports import samples
from trainbus.sinks.reports.curves import Curve

EVIL = "</script><script>$\\frac{$<!--"


def data_of(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text())[1])


def test_the_report_is_self_contained_and_escapes_text(tmp_path):
    run = job()
    texts = Eval([0], lambda _: [{"id": EVIL, "text": EVIL}], lambda records: {EVIL: 1})
    config = argparse.Namespace(name=EVIL, data=Path("images"), rate=np.float32(0.5))
    folder = RunFolder(tmp_path / "{a}", best=Monitor(f"val/{EVIL}", "max"), config=config)
    run.trainer.attach(folder).fit(run.data, epochs=3, evals={"val": texts})
    page = (folder.path / "report.html").read_text()
    assert "<script>" not in page and "://" not in page and page.count("</script>") == 2
    assert list(data_of(folder.path / "report.html")["curves"]["{a}"]) == [
        *("train/loss", "lr", f"val/{EVIL}")
    ]
    for words in ("Made 20", "step-00000018.pt", "images", torch.__version__):
        assert words in page


def test_thinning_keeps_a_spike_beside_a_gap_and_both_ends():
    curve = Curve("iter_end")
    curve.steps.extend(range(100_003))
    curve.values.extend([0.0] * 100_003)
    curve.values[50_001], curve.values[50_002] = 9, math.nan
    steps, kept, means, rows = curve.thinned(200)
    assert len(steps) <= 204 and {0, 50_001, 50_002, 100_002} <= set(steps) and 9 in kept
    assert rows == 100_003 and 0 < means.max() < 0.01
    assert curve.thinned(200, 50_000, 50_002).steps.tolist() == list(range(49_999, 50_004))


def test_a_run_that_goes_on_does_not_keep_its_old_page(tmp_path):
    def fit(epochs, *more):
        run, folder = job(), RunFolder(tmp_path, progress=False)
        run.trainer.attach(folder, *more).fit(run.data, epochs=epochs, resume=folder.latest())

    def look_and_fail():
        until(lambda: "has not ended" in (tmp_path / "report.html").read_text())
        raise ZeroDivisionError

    fit(1)
    with pytest.raises(ZeroDivisionError):
        fit(3, At(14, look_and_fail))
    (entry,) = data_of(tmp_path / "report.html")["runs"]
    assert (entry["status"], entry["step"]) == ("failed", 14)
    assert [mark["kind"] for mark in entry["marks"]] == ["resume", "failed"]


def test_a_comparison_marks_an_inherited_best_each_reason_and_damage(tmp_path, capsys):
    history = [{"val/acc": x} for x in (0.1, 0.9, 0.2, 0.3, 0.3)]

    def fit(name, *more, resume=None):
        trainer, evals = scripted(history)
        folder = RunFolder(tmp_path / name, best=Monitor("val/acc", "max"), progress=False)
        trainer.attach(folder, *more).fit([0], epochs=5, evals=evals, resume=resume)
        return folder

    fit("fork", resume=fit("parent", StopAt(3)).latest())
    fit("pruned", StopAt(2, final=True))
    (fit("torn").path / "log.jsonl").write_text("{\n")
    (fit("lost").path / "run.json").unlink()
    assert cli.main(["report", str(tmp_path)]) == 0
    runs = {each["name"]: each for each in data_of(tmp_path / "comparison.html")["runs"]}
    assert [runs[x]["bests"]["val/acc"]["inherited"] for x in ("parent", "fork")] == [False, True]
    assert (runs["pruned"]["words"], runs["pruned"]["report"]) == (
        "finished (test)",
        "./pruned/report.html",
    )
    assert runs["torn"]["status"] == runs["lost"]["status"] == "damaged"
    assert cli.main(["compare", str(tmp_path)]) == 0
    assert re.search("inherited best.*val/acc", capsys.readouterr().out)


def test_a_page_that_is_full_keeps_the_best_validation_and_says_what_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "PAGE_BYTES", 4000)
    monkeypatch.setattr(samples, "ITEM_BYTES", 1000)
    trainer, _ = scripted([{}] * 20)
    records = [{"step": "x" * 100}] * 64
    evals = {"val": Eval([0], lambda _: records, lambda _: {"acc": -abs(trainer.step - 7)})}
    folder = RunFolder(tmp_path, best=Monitor("val/acc", "max"), log_every=Every(steps=1))
    trainer.attach(folder).fit([0], epochs=20, evals=evals)
    items = data_of(tmp_path / "report.html")["items"]
    assert [int(re.findall(r"\d+", name)[-1]) for name in items][:3] == [7, 20, 1] and len(
        items
    ) < 6
    assert all(each["cut"] == "These are 8 of 64 rows." for each in items.values())


@pytest.mark.parametrize("command", ["show", "watch", "compare", "report", "wait"])
def test_the_commands_that_read_do_not_import_torch(command, tmp_path):
    scripted([{}])[0].attach(RunFolder(tmp_path, progress=False)).fit([0], epochs=1)
    done = python("-X", "importtime", "-m", "trainbus", command, tmp_path)
    assert (
        not done.returncode and "trainbus.sinks.cli" in done.stderr and "torch" not in done.stderr
    )
