import argparse
import csv
import io
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from engine import Backprop, Engine, Eval, Every
from sinks import (
    Checkpoints,
    EarlyStopping,
    Monitor,
    Predictions,
    ResultsTable,
    RunFolder,
    TensorBoardLog,
    cli,
)
from sinks.reports import spreadsheet
from tests.support import At, StopAt, cases, job, python, scripted

X = Monitor("val/x", "max")


def rows_of(path):
    return list(csv.DictReader(io.StringIO(path.read_text())))


@cases("r2gen")
def test_r2gens_recorded_runs(case, tmp_path):
    metric = case["monitor_metric"]
    logs = case.get("epoch_logs") or [
        {f"{s}_{metric}": v for s, v in row.items()} for row in case["history"]
    ]
    history = [{name.replace("_", "/", 1): value for name, value in row.items()} for row in logs]
    val, test = (
        Monitor(f"{split}/{metric}", case["mode"], ties="last") for split in ("val", "test")
    )
    wanted = case.get("results_csv_after_second_run", case["results_csv"])
    for number in range(len(wanted["rows"]) // 2):
        trainer, evals = scripted(history)
        saver = Checkpoints(
            tmp_path / str(number), every=Every(epochs=case["save_period"]), best=val, keep_best=99
        )
        trainer.attach(
            saver, EarlyStopping(val, patience=case["early_stop"] + 1, check_finite=False)
        )
        trainer.attach(
            ResultsTable(
                tmp_path / "t.csv", best=[val, test], extra={"seed": case["seed"] + number}
            )
        )
        assert trainer.fit([0], epochs=len(history), evals=evals).epoch == case["epochs_run"]
        assert (saver.latest().epoch, saver.best().epoch) == (
            case["epochs_run"],
            case["best_by_val_epoch"],
        )
        kept = {int(path.stem[5:]) for path in (tmp_path / str(number)).glob("*.pt")}
        assert kept >= set(case["improved_epochs"])
    for ours, cells in zip(rows_of(tmp_path / "t.csv"), wanted["rows"], strict=True):
        theirs = dict(zip(wanted["columns"], cells, strict=True))
        assert ours["best_by"] == f"{theirs.pop('best_model_from')}/{metric}"
        assert ours["time"] and theirs.pop("time")
        assert {name: float(ours[name.replace("_", "/", 1)]) for name in theirs} == theirs
    if examples := case.get("report_examples"):
        evals = {
            name.partition("reports")[0]: Eval([found], list) for name, found in examples.items()
        }
        writer = Predictions(tmp_path / "{split}reports/mixed-{epoch}.json")
        Engine(float).attach(writer).fit([0], epochs=case["epochs_run"], evals=evals)
        assert (
            sorted(str(p.relative_to(tmp_path)) for p in tmp_path.glob("*reports/*"))
            == case["report_files"]
        )
        assert {name: json.loads((tmp_path / name).read_text()) for name in examples} == examples


def test_predictions_keep_ids_and_text(tmp_path):
    texts = ["心脏大小正常", "قلب", '🫁\n"', "\udc80"]
    records = [
        {"id": torch.tensor(i), "n": np.arange(2), "p": math.nan, "text": t}
        for i, t in enumerate(texts * 150)
    ]
    Engine(float).attach(Predictions(tmp_path / "{split}/{step:03d}.json")).fit(
        [0], epochs=1, evals={"..": Eval([records], list)}
    )
    assert json.loads((tmp_path / "%2E./001.json").read_bytes()) == [
        {"id": i, "n": [0, 1], "p": "nan", "text": text} for i, text in enumerate(texts * 150)
    ]
    with pytest.raises(ValueError, match="may use"):
        Predictions("{name}.json")


def finish(table, folder=None, *extra_subscribers, epochs=2, **extra):
    trainer, evals = scripted([{"val/x": 0.25}, {"val/x": 0.5}, {"val/x": 0.125}])
    trainer.attach(ResultsTable(table, best=X, extra=extra), *extra_subscribers)
    if folder:
        trainer.attach(Checkpoints(folder))
    trainer.fit([0], epochs=epochs, evals=evals, resume=folder and Checkpoints(folder).latest())


def test_runs_that_finish_together_each_get_their_row(tmp_path):
    code = (
        "import os, sys; from tests.test_reports import finish\n"
        "finish(sys.argv[1] + '.warm'); children = []\n"
        "for n in range(6):\n"
        "    if (pid := os.fork()) == 0: finish(sys.argv[1], **{f'c{n}': n}); os._exit(0)\n"
        "    children.append(pid)\n"
        "sys.exit(any(os.waitpid(pid, 0)[1] for pid in children))"
    )
    python("-c", code, tmp_path / "t.csv")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: finish(tmp_path / "t.csv", **{f"c{n}": n}), range(6, 10)))
    rows = rows_of(tmp_path / "t.csv")
    assert sorted(row[f"c{n}"] for row in rows for n in range(10) if row[f"c{n}"]) == list(
        "0123456789"
    )


def test_a_row_is_added_once_whatever_is_resumed(tmp_path, monkeypatch):
    table, replace = tmp_path / "t.csv", Path.replace
    finish(table, tmp_path / "run", StopAt(1))
    assert not table.exists()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            Path, "replace", lambda old, new: 1 / 0 if new == table else replace(old, new)
        )
        finish(table, tmp_path / "run")
    for epochs in (2, 2, 3):
        finish(table, tmp_path / "run", epochs=epochs)
        assert [row["val/x"] for row in rows_of(table)] == ["0.5"]


NEW = [{"epoch": 2, "val/x": 0.5, "note": "=é;1"}]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"", "epoch,val/x,note\n2,0.5,'=é;1\n".encode()),
        (b"val/x,epoch\n0.10,01", "val/x,epoch,note\n0.10,01,\n0.5,2,'=é;1\n".encode()),
        (
            b'\xef\xbb\xbfRuns;;\r\n\r\nepoch;val/x;note\r\n1;0,25;"a\r\nb"\r\n;;\r\n',
            '\ufeffRuns;;\r\n\r\nepoch;val/x;note\r\n1;0,25;"a\r\nb"\r\n2;0,5;"\'=é;1"\r\n;;\r\n'.encode(),
        ),
        (
            b'epoch,val/x,note\n1,"0,25",\xfc\n',
            b'epoch,val/x,note\n1,"0,25",\xfc\n2,"0,5",\'=\xe9;1\n',
        ),
        (
            "epoch\tval/x\tnote\r\n1\t1E-05\t\r\n".encode("utf-16"),
            "epoch\tval/x\tnote\r\n1\t1E-05\t\r\n2\t0.5\t'=é;1\r\n".encode("utf-16"),
        ),
    ],
)
def test_a_table_is_extended_as_a_spreadsheet_saved_it(old, new):
    assert spreadsheet.extend(old, NEW) == new


def test_text_that_windows_1252_cannot_hold_turns_the_file_into_utf_8():
    new = spreadsheet.extend(b"epoch,note\n1,\xfc\n", [{"epoch": 2, "note": "名"}])
    assert new.decode("utf-8-sig") == "epoch,note\n1,ü\n2,名\n"


@pytest.mark.parametrize(
    ("old", "words"),
    [
        (b"epoch;val/x\n1;0,5\n2;0.5\n", "both decimal"),
        (b"epoch;val/x\n1;1,234\n", "which decimal mark"),
        (b"epoch,val/x,val/x\n", "two columns named"),
        (b"epoch,val/x\n1,0,5\n", "more cells"),
        (b'epoch,val/x\n1,"0.5\n', "quotes"),
        (b"1,2\n", "header"),
        (b"epoch,val/x\nepoch,val/x\n", "more than one header"),
        (b"PK\3\4\0\0", "not text"),
        pytest.param(b"epoch,val/x\n" + b"1,2\n" * 5_000_000, "larger than 20 MB", id="huge"),
    ],
)
def test_an_unclear_table_is_left_alone_and_the_rows_are_kept_beside_it(old, words, tmp_path):
    (table := tmp_path / "t.csv").write_bytes(old)
    with pytest.warns(UserWarning, match=words):
        finish(table, tmp_path / "run")
    assert table.read_bytes() == old
    (beside,) = tmp_path.glob("t.unmerged-*.csv")
    assert rows_of(beside)[0]["val/x"] == "0.5"
    table.unlink()
    finish(table, tmp_path / "run")
    assert len(rows_of(table)) == 1
    assert not beside.exists()


def test_the_report_is_self_contained_and_escapes_text(tmp_path):
    pytest.importorskip("matplotlib")
    evil, run = "<script>$\\frac{$", job()
    texts = Eval([0], lambda _: [{"id": evil, "text": evil}], lambda records: {evil: 1})
    config = argparse.Namespace(name=evil, data=Path("images"), rate=np.float32(0.5))
    folder = RunFolder(tmp_path / "{a}", best=Monitor(f"val/{evil}", "max"), config=config)
    run.trainer.attach(folder).fit(run.data, epochs=3, evals={"val": texts})
    page = (folder.path / "report.html").read_text()
    assert "<script" not in page and "http" not in page.replace("base64", "")[: page.index("<img")]
    assert page.count('src="data:image/svg+xml') == 3
    for words in (
        "Finished at step 18",
        "step-00000018.pt",
        "val: &lt;script&gt;",
        "images",
        torch.__version__,
    ):
        assert words in page


def test_commands_read_finished_live_and_failed_runs(tmp_path, capsys):
    def say(*arguments):
        capsys.readouterr()
        assert cli.main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    def look():
        assert "live" in python("-m", "sinks.cli", "show", tmp_path / "b").stdout
        for command in ("report", "export"):
            assert str(tmp_path / "b") in say(command, tmp_path / "b")
        raise ZeroDivisionError

    pytest.importorskip("safetensors")
    loss = Monitor("val/loss", "min")
    for name, extra in (("a", []), ("b", [At(14, look)])):
        run, folder = (
            job(),
            RunFolder(tmp_path / name, best=loss, config={"n": name, "same": 1}, report=False),
        )
        try:
            run.trainer.attach(folder, *extra).fit(run.data, epochs=3, evals=run.evals)
        except ZeroDivisionError:
            assert name == "b"
    best = RunFolder(tmp_path / "a").best()
    assert f"val/loss {best.metrics['val/loss']:.4g} at epoch {best.epoch}" in say(
        "show", tmp_path / "a"
    )
    table = [line.split() for line in say("compare", tmp_path / "a", tmp_path / "b").splitlines()]
    assert ["status", "finished", "failed"] in table
    assert [cells for cells in table if cells[0] == "config"] == [["config", "n", "a", "b"]]
    assert cli.main(["show", str(tmp_path)]) == 1
    assert "has no run.json" in capsys.readouterr().err


def test_export_writes_the_best_weights_with_their_ties(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    folder = RunFolder(
        tmp_path, best=Monitor("train/loss", "max"), best_weights_only=True, report=False
    )
    step = Backprop(model, torch.optim.SGD(model.parameters(), 0.1), lambda x: model(x).mean())
    Engine(step).attach(folder).fit([torch.arange(5)], epochs=3)
    assert cli.main(["export", str(tmp_path)]) == 0
    model.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"), strict=True)
    assert folder.best().step == 1
    assert torch.equal(model[1].weight, folder.best().load()["state"]["model"]["0.weight"])


def test_a_missing_package_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(ImportError, match=r"\.\[tensorboard\]"):
        TensorBoardLog(tmp_path)
