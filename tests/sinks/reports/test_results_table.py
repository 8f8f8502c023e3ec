import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import StopAt, cases, python, scripted
from trainbus import (
    Checkpoints,
    EarlyStopping,
    Engine,
    Eval,
    Every,
    Monitor,
    Predictions,
    ResultsTable,
)
from trainbus.sinks.support import spreadsheet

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


def finish(table, folder=None, *extra_subscribers, epochs=2, **extra):
    trainer, evals = scripted([{"val/x": 0.25}, {"val/x": 0.5}, {"val/x": 0.125}])
    trainer.attach(ResultsTable(table, best=X, extra=extra), *extra_subscribers)
    if folder:
        trainer.attach(Checkpoints(folder))
    trainer.fit([0], epochs=epochs, evals=evals, resume=folder and Checkpoints(folder).latest())


@pytest.mark.slow
def test_runs_that_finish_together_each_get_their_row(tmp_path):
    code = (
        "import os, sys; from tests.sinks.reports.test_results_table import finish\n"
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


@pytest.mark.parametrize(
    ("folder", "extra"),
    [("run", {}), ("a", {"interval": "step"}), ("b", {"monitor": "val/x", "unit": "Epoch"})],
)
def test_values_that_are_also_column_names_do_not_make_a_row_a_header(folder, extra, tmp_path):
    for epochs in (1, 2):
        finish(tmp_path / "t.csv", tmp_path / folder, epochs=epochs, **extra)
    assert [row["val/x"] for row in rows_of(tmp_path / "t.csv")] == ["0.25", "0.5"]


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
        (b"epoch,val/x,2024\n1,0.5,a\nval/x,epoch,2025\n", "more than one header"),
        (b"epoch,3,val/x,0.9\nepoch,step,val/x,time\n", "more than one header"),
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "cell", ["€x", "Ã", "Müller", "×÷¤¦", "–“x”", "\x01" * 30, "coding: ascii"]
)
def test_a_short_table_keeps_its_encoding(encoding, cell):
    old = f"epoch,note\n1,{cell}\n"
    new = spreadsheet.extend(old.encode(encoding), [{"epoch": 2, "note": "é"}])
    assert new == f"{old}2,é\n".encode(
        "utf-8" if old.isascii() and encoding == "cp1252" else encoding
    )


def test_a_big_endian_table_keeps_its_cells():
    old = "\ufeffepoch,note\n1,名\n".encode("utf-16-be")
    new = spreadsheet.extend(old, [{"epoch": 2, "note": "é"}])
    assert new.decode("utf-16") == "epoch,note\n1,名\n2,é\n"
