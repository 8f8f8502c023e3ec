"""What each release stored still opens, and resumes to the bits that it would have reached."""

import json
import pickle
import shutil

import pytest
import torch

from engine import Result
from sinks import (
    Checkpoints,
    CsvLog,
    EarlyStopping,
    Monitor,
    Plateau,
    RunFolder,
    WarmupCosine,
    cli,
)
from sinks.reports.summary import summarise
from tests.compat import released_jobs
from tests.support import ROOT, assert_same, job

LOSS = Monitor("val/loss", "min")


@pytest.fixture(params=["format-1", "release-0.2", "release-0.3"])
def stored(request, tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures" / request.param, tmp_path / "stored")


@pytest.mark.parametrize("kind", released_jobs.LOADERS)
def test_each_kind_of_loader_resumes_in_mid_epoch(kind, stored, tmp_path):
    saver, end = (
        Checkpoints(stored / "loaders" / kind),
        json.loads((stored / "ends.json").read_text()),
    )
    assert saver.latest().step == released_jobs.STOP
    assert released_jobs.train(kind, saver, seed=1) == end[kind]
    assert released_jobs.train(kind, Checkpoints(tmp_path / "fresh")) == end[kind]


def test_a_mirror_resumes_on_an_empty_disk(stored, tmp_path):
    pytest.importorskip("fsspec")
    files = released_jobs.mirrored(tmp_path / "run", str(stored / "mirror"))
    assert (files.latest().step, files.best().step) == (released_jobs.STOP, 6)
    end = json.loads((stored / "ends.json").read_text())["sampler"]
    assert released_jobs.train("sampler", files, seed=1) == end
    assert (files.path / "log.jsonl").read_bytes() == (stored / "whole-log.jsonl").read_bytes()
    assert released_jobs.mirrored(tmp_path / "next", str(stored / "mirror")).latest().step == 18


def released_job(folder, *extra):
    """The job behind the fixture `run`. It must stay as it is."""
    run, saver = job(width=2), RunFolder(folder, best=LOSS, keep=1, report=False)
    parts = [
        WarmupCosine(warmup_steps=2),
        Plateau(LOSS, factor=0.5, patience=1),
        EarlyStopping(LOSS, patience=9),
    ]
    run.trainer.attach(saver, CsvLog(folder / "log.csv"), *parts, *extra)
    return run.trainer.fit(run.data, epochs=3, evals=run.evals, resume=saver.latest())


def test_a_run_folder_resumes(stored, tmp_path):
    folders = stored / "run", tmp_path / "new"
    assert summarise(folders[0]).status == "stopped"
    resumed, unbroken = map(released_job, folders)
    # Another processor may round differently from the one that wrote the fixture.
    assert dict(resumed.metrics) == pytest.approx(dict(unbroken.metrics), rel=0.05)
    for name in ("log.jsonl", "log.csv"):
        assert len({len((each / name).read_text().splitlines()) for each in folders}) == 1


def test_a_sharded_checkpoint_exports(stored, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    assert cli.main(["export", str(stored / "sharded"), "-o", str(tmp_path / "w.safetensors")]) == 0
    weights = safetensors.load_file(tmp_path / "w.safetensors")
    assert_same(weights, {"weight": torch.arange(6.0).view(3, 2), "bias": torch.ones(3)})


def test_a_pickled_result_loads(stored):
    result = pickle.loads((stored / "result.pickle").read_bytes())
    assert result == Result(2, 1, "finished", {"train/loss": 1.5}, {"step": 0.25})
