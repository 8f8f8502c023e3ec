import io

import PIL.Image
import pytest
import torch

from tests.sinks.reports.test_html_report import data_of
from tests.support import job, read_log
from trainbus import EpochEnd, Eval, Image, Log, RunFolder, TensorBoardLog
from trainbus.sinks import cli


def fit(*subscribers, classes=300):
    run = job()
    values = {
        "../picture": Image(torch.rand(3, 5, 7)),
        "words": "<b>hi",
        "n": 2,
        "rows": [{"a": "<i>"}],
    }
    run.trainer.attach(*subscribers).on(EpochEnd)(lambda event: Log(values))
    scores = {"matrix": torch.eye(classes), "each": torch.ones(classes)}
    evals = {"val": Eval([0], lambda _: [{}], lambda _: scores)}
    run.trainer.fit(run.data, epochs=2, evals=evals)
    return run


def test_the_report_shows_media_and_the_progress_line_stays_short(tmp_path, capsys):
    fit(RunFolder(tmp_path / "run"))
    items = data_of(tmp_path / "run/report.html")["items"]
    assert sum("image" in each for each in items.values()) == 2
    assert items["media/words-step6.txt"] == {"text": "<b>hi"}
    assert items["media/rows-step6.json"]["rows"] == [["<i>"]]
    assert items["media/val%2Fmatrix-step12.json"]["matrix"]
    assert max(map(len, capsys.readouterr().out.splitlines())) < 300
    assert read_log(tmp_path / "run/log.jsonl")[-1]["n"] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_tensorboard_gets_each_kind_as_what_it_is(tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    fit(TensorBoardLog(tmp_path), classes=60)
    events = reading.EventAccumulator(str(tmp_path)).Reload()
    sizes = {
        tag: PIL.Image.open(io.BytesIO(events.Images(tag)[-1].encoded_image_string)).size
        for tag in events.Tags()["images"]
    }
    assert sizes == {"../picture": (7, 5), "val/matrix": (60, 60)}
    assert events.Tensors("words")[0].tensor_proto.string_val == [b"<pre>&lt;b&gt;hi</pre>"]
    assert b"<td>&lt;i&gt;</td>" in events.Tensors("rows")[0].tensor_proto.string_val[0]
    assert [(point.step, point.value) for point in events.Scalars("n")] == [(6, 2), (12, 2)]


def test_a_test_score_and_nan_weights_are_shown(tmp_path, capsys):
    run, folder = job(), RunFolder(tmp_path, progress=False)
    run.trainer.attach(folder).fit(
        [(torch.full((4, 40), torch.nan), torch.zeros(4).long())], epochs=1
    )
    folder.add_scores(run.trainer.evaluate({"test": Eval([1.5], float)}))
    assert cli.main(["show", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    assert "test/loss 1.5" in said and "diverged" in said and "finished" not in said
    assert data_of(tmp_path / "report.html")["runs"][0]["scores"] == {"test/loss": 1.5}


def test_long_names_that_differ_at_their_ends_keep_their_own_files(tmp_path):
    run, values = job(), {"类" * 40 + end: end for end in "ab"}
    run.trainer.attach(RunFolder(tmp_path)).on(EpochEnd)(lambda event: Log(values))
    run.trainer.fit(run.data, epochs=1)
    assert sorted(x["text"] for x in data_of(tmp_path / "report.html")["items"].values()) == [*"ab"]
