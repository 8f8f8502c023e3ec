import csv
import math

import pytest
import torch
from torch import nn

from tests.support import At, job, python, scripted
from trainbus import Backprop, Engine, Every, Monitor, RunFolder
from trainbus.sinks import cli


def test_commands_read_finished_live_and_failed_runs(tmp_path, capsys):
    def say(*arguments):
        capsys.readouterr()
        assert cli.main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    def look():
        assert "live" in python("-m", "trainbus.sinks.cli", "show", tmp_path / "b").stdout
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


def test_compare_aligns_wide_text_and_neither_cuts_nor_interprets_it(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    long = "[red]:smile: " * 40 + "end"
    for name, config in {"a": {"x": "名名名名名", "y": "1"}, "b": {"x": long, "y": "2"}}.items():
        folder = RunFolder(name, config=config, report=False, progress=False)
        scripted([{}])[0].attach(folder).fit([0], epochs=1)
    assert cli.main(["compare", "a", "b"]) == 0
    assert capsys.readouterr().out.splitlines()[-2:] == [
        f"config x         名名名名名  {long}",
        "config y         1           2",
    ]


def test_a_sweep_gets_a_row_for_each_run_sorted_and_as_csv(tmp_path, capsys, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, score in enumerate([0.5, math.nan, 0.9, 0.1, 0.7, 0.3]):
        trainer, evals = scripted([{"val/acc": score}])
        config = {"adam": {"lr": 10.0**-number, "eps": 1}, "note": f"={number}"}
        options = {"best": Monitor("val/acc", "max"), "config": config, "report": False}
        trainer.attach(RunFolder(f"sweep/n/{number}", **options)).fit([0], epochs=1, evals=evals)
    (tmp_path / "sweep/n/5/run.json").write_text("{")

    def order(*options):
        capsys.readouterr()
        assert cli.main(["compare", "sweep", *options]) == 0
        return "".join(line.split()[0][-1] for line in capsys.readouterr().out.splitlines()[1:])

    assert order("--sort", "val/acc", "--csv", "table.csv") == "24031"
    assert order("--sort", "val/acc", "--reverse") == "30421"
    assert order("--sort", "adam.lr") == "43210" and "5/run.json is damaged" in caplog.text
    best, *_ = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert (best["run"], best["best val/acc"], best["config note"]) == ("sweep/n/2", "0.9", "'=2")
    assert "config adam.eps" not in best
    assert cli.main(["compare", "sweep", "--sort", "acc"]) == 1
    assert "The columns are" in capsys.readouterr().err


def test_show_says_where_a_diverged_runs_loss_was_first_not_finite(tmp_path, capsys):
    batches = list(job().data)
    batches[2][0].fill_(float("nan"))
    run = job(data=batches)
    folder = RunFolder(tmp_path, log_every=Every(steps=2), report=False)
    run.trainer.attach(folder).fit(run.data, epochs=1)
    cli.main(["show", str(tmp_path)])
    assert "in train/loss of step 3." in capsys.readouterr().out
