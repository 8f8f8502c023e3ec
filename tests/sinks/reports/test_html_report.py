"""What the saved pages hold. test_in_a_browser.py has what they show."""

import argparse
import json
import math
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import At, StopAt, job, python, scripted, until
from trainbus import Eval, Every, Monitor, RunFolder
from trainbus.sinks import cli
from trainbus.sinks.reports import html_report, samples
from trainbus.sinks.reports.curves import Curve
from trainbus.sinks.reports.page_data import curve_of
from trainbus.sinks.reports.summary import overview, summarise
from trainbus.sinks.support.time_spent import in_words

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
        until(lambda: "no report has been made" in (tmp_path / "report.html").read_text())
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

    fit("parent/fork", resume=fit("parent", StopAt(3)).latest())
    fit("pruned", StopAt(2, final=True))
    (fit("torn").path / "log.jsonl").write_text("{\n")
    (fit("lost").path / "run.json").unlink()
    assert cli.main(["report", str(tmp_path)]) == 0
    runs = {each["name"]: each for each in data_of(tmp_path / "comparison.html")["runs"]}
    assert [runs[x]["bests"]["val/acc"]["inherited"] for x in ("parent", "parent/fork")] == [
        False,
        True,
    ]
    assert (runs["pruned"]["words"], runs["pruned"]["report"]) == (
        "finished (test)",
        "./pruned/report.html",
    )
    assert runs["torn"]["status"] == runs["lost"]["status"] == "damaged"
    assert cli.main(["compare", str(tmp_path)]) == 0
    assert re.search("inherited best.*val/acc", capsys.readouterr().out)


def test_compare_sorts_the_best_first_whatever_the_metric_is_called(tmp_path, capsys):
    for name, score in (("worse", 0.1), ("better", 0.9)):
        trainer, evals = scripted([{"val/top 1": score}])
        folder = RunFolder(tmp_path / name, best=Monitor("val/top 1", "max"), progress=False)
        trainer.attach(folder).fit([0], epochs=1, evals=evals)
    assert cli.main(["compare", str(tmp_path), "--sort", "val/top 1"]) == 0
    assert re.search(r"best val/top 1 +0\.9 +0\.1", capsys.readouterr().out)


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
    for each in items.values():
        assert each["cut"].startswith("These 8 rows are the first 1,000 of the file's 7,")


def test_large_images_leave_room_for_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "PAGE_BYTES", 10_000)
    (tmp_path / "media").mkdir()
    for step in range(1, 11):
        (tmp_path / f"media/large-step{step}.png").write_bytes(bytes(3600))
        (tmp_path / f"media/small-step{step}.txt").write_text("x" * 300)
    items = samples.items_for_a_page(tmp_path, samples.series_in(tmp_path), best_step=4)
    assert [name for name in items if "large" in name] == ["media/large-step4.png"]
    assert sum("small" in name for name in items) == 10


def test_the_closing_report_skims_a_long_log_and_keeps_what_matters(tmp_path, monkeypatch):
    def rows(step):
        loss = {30_011: 12.5, 40_013: -3.25, 50_021: "nan"}.get(step, 2 + math.sin(step))
        seldom = {"train/seldom": 7.5} if step == 45_007 else {}
        yield {"event": "iter_end", "step": step, "epoch": 1, "train/loss": loss, **seldom}
        if step % 9001 == 0:
            yield {"event": "val_end", "step": step, "epoch": 1, "val/loss": abs(step - 36_000)}

    scripted([{}])[0].attach(RunFolder(tmp_path, progress=False)).fit([0], epochs=1)
    lines = (json.dumps(row) + "\n" for step in range(1, 90_001) for row in rows(step))
    (tmp_path / "log.jsonl").write_text("".join(lines))
    monkeypatch.setattr(html_report, "CLOSING_LOG_BYTES", 100_000)
    html_report.write_report(tmp_path)
    skimmed = data_of(tmp_path / "report.html")
    (whole,) = data_of(html_report.render_report(tmp_path))["runs"]
    (entry,), (curves,) = skimmed["runs"], skimmed["curves"].values()
    assert entry["skipped"] > 40_000 and not whole["skipped"]
    assert entry | {"skipped": 0} == whole and entry["bests"]["val/loss"]["step"] == 36_004
    assert {12.5, -3.25, "nan"} <= set(curves["train/loss"]["values"])


def test_a_signal_leaves_the_report_to_the_command(tmp_path):
    run, stop = job(), At(3, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        run.trainer.attach(RunFolder(tmp_path, progress=False), stop).fit(run.data, epochs=2)
    assert not (tmp_path / "report.html").exists()
    assert data_of(html_report.render_report(tmp_path))["runs"][0]["status"] == "stopped"


def test_a_failure_in_the_first_epoch_lies_at_its_share_of_it(tmp_path):
    run = job()
    with pytest.raises(ZeroDivisionError):
        run.trainer.attach(RunFolder(tmp_path), At(4, lambda: 1 / 0)).fit(run.data, epochs=10)
    assert data_of(tmp_path / "report.html")["runs"][0]["epochs"] == [[0, 0], [6, 1]]


def test_smoothing_and_whole_numbers_do_not_change_with_the_zoom(tmp_path):
    trainer, _ = scripted([{"train/loss": 123457001 + n % 7} for n in range(300)])
    folder = RunFolder(tmp_path, log_every=Every(steps=1), progress=False, report=False)
    trainer.attach(folder).fit(range(300), epochs=1)
    run = summarise(tmp_path)
    far, near = (curve_of(run, "train/loss", 20, first, smoothing=0.9) for first in (0, 295))
    assert far["smooth"][-1] == near["smooth"][-1] == pytest.approx(123457004.16, abs=0.1)
    assert near["values"][-1] == 123457006 and "123457006" in dict(overview(run, 0))["last logged"]


def test_the_causes_of_lost_time_are_in_plain_words():
    assert in_words("drain:Inbox") == "waiting for the run folder to finish writing"
    assert in_words("subscriber:prune") == "the handlers of prune"
    assert in_words("score:waiting") == "waiting for scores from the background"


@pytest.mark.parametrize("command", ["show", "watch", "compare", "report", "wait"])
def test_the_commands_that_read_do_not_import_torch(command, tmp_path):
    scripted([{}])[0].attach(RunFolder(tmp_path, progress=False)).fit([0], epochs=1)
    done = python("-X", "importtime", "-m", "trainbus", command, tmp_path)
    assert (
        not done.returncode and "trainbus.sinks.cli" in done.stderr and "torch" not in done.stderr
    )
