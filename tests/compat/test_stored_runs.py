"""What each release stored still opens, and its runs go on from their step."""

import copy
import json
import shutil

import pytest
import torch

from tests.compat import released_jobs
from tests.support import ROOT, assert_same, job
from trainbus import (
    Checkpoint,
    Checkpoints,
    CsvLog,
    EarlyStopping,
    Monitor,
    Plateau,
    RunFolder,
    WarmupCosine,
)
from trainbus._checkpoint import schema
from trainbus.sinks import cli
from trainbus.sinks.reports.summary import summarise

LOSS = Monitor("val/loss", "min")


@pytest.fixture(params=["format-1", "release-0.2", "release-0.3", "release-0.4"])
def stored(request, tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures" / request.param, tmp_path / "stored")


@pytest.mark.parametrize("kind", [kind for kind in released_jobs.LOADERS if kind != "workers"])
def test_a_job_without_workers_resumes_to_its_bits(kind, stored):
    saver = Checkpoints(stored / "loaders" / kind)
    assert saver.latest().step == released_jobs.STOP
    end = json.loads((stored / "ends.json").read_text())[kind]
    assert released_jobs.train(kind, saver, seed=1) == end


def test_a_job_with_workers_finishes_its_epoch_with_the_samples_still_due(stored, request):
    seen = []
    released_jobs.train("workers", Checkpoints(stored / "loaders/workers"), seed=1, seen=seen)
    assert tuple(seen[:8]) == released_jobs.DUE_WITH_WORKERS[request.node.callspec.params["stored"]]
    assert sorted(seen[8:]) == list(range(12))


def test_every_checkpoint_loads_in_the_current_layout(stored):
    for path in stored.rglob("step-*.pt"):
        contents = Checkpoint.read(path).load()
        assert (contents["format"], f"step-{contents['step']:08}.pt") == (schema.FORMAT, path.name)
        assert schema.Contents.__required_keys__ <= contents.keys()
        assert schema.Loop.__required_keys__ <= contents["loop"].keys()


def test_the_contents_of_an_old_file_resume_and_are_left_as_they_are(stored):
    path = Checkpoints(stored / "loaders/generator").latest().path
    contents, saver = torch.load(path), Checkpoints(path.parent)
    saver.latest = lambda: contents
    end = json.loads((stored / "ends.json").read_text())["generator"]
    original = copy.deepcopy(contents)
    assert released_jobs.train("generator", saver, seed=1) == end
    assert_same(contents, original)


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
