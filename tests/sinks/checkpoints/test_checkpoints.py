import math
import os
import resource
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support import At, Gate, assert_same, cases, job, python, scripted, state_of
from trainbus import (
    Backprop,
    Checkpoint,
    Checkpoints,
    DamagedCheckpoint,
    Engine,
    Every,
    IterEnd,
    JsonlLog,
    Monitor,
    SinkError,
    Validate,
)
from trainbus.sinks.checkpoints.store import Store

LOSS = Monitor("val/loss", "min")


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name not in (".lock", ".steps"))


@pytest.fixture
def commits(monkeypatch):
    steps, commit = [], Store.commit
    monkeypatch.setattr(
        Store, "commit", lambda s, k, c, g: (steps.append(c["step"]), commit(s, k, c, g))
    )
    return steps


@cases("best_checkpoints")
@pytest.mark.parametrize("ties", ["first", "last"])
def test_recorded_bests(case, ties, tmp_path, commits):
    history = [{f"val/{name}": value for name, value in row.items()} for row in case["history"]]
    best = [Monitor(f"val/{name}", mode, ties=ties) for name, mode in case["metrics"].items()]
    saver = Checkpoints(tmp_path, every=None, keep=1, best=best)
    trainer, evals = scripted(history)
    trainer.attach(saver).on(IterEnd)(lambda event: Validate() if history[event.step - 1] else None)
    trainer.fit([0], epochs=len(history), evals=evals, eval_every=None)
    for name, epoch in case["best_epoch" if ties == "first" else "best_epoch_latest_tie"].items():
        found = saver.best(f"val/{name}")
        assert found.epoch == found.load()["state"]["model"]["steps"] == epoch
    if ties == "first":
        assert commits == sorted({len(history)}.union(*case["saved_epochs"].values()))


@pytest.mark.parametrize("weights_only", [False, True])
def test_retention_keeps_the_newest_and_the_best(weights_only, tmp_path):
    (tmp_path / "notes.pt").write_text("mine")
    trainer, evals = scripted([{"val/loss": x} for x in (math.nan, 0.5, math.nan, 0.4, 0.6, 0.7)])
    saver = Checkpoints(tmp_path, keep=1, best=LOSS, keep_best=2, best_weights_only=weights_only)
    trainer.attach(saver).fit([0], epochs=6, evals=evals)
    kind = "best" if weights_only else "step"
    assert set(names(tmp_path)) == {
        "notes.pt",
        f"{kind}-00000002.pt",
        f"{kind}-00000004.pt",
        "step-00000006.pt",
    }
    reader = Checkpoints(tmp_path)
    assert (reader.latest().epoch, reader.best().metrics["val/loss"]) == (6, 0.4)
    assert ("optimizer" in reader.best("val/loss").load()["state"]) != weights_only
    with pytest.raises(ValueError, match=r"ranks by \['val/loss'\]"):
        reader.best("val/acc")
    if weights_only:
        with pytest.raises(ValueError, match="weights only"):
            trainer.fit([0], epochs=7, resume=reader.best())


def test_each_best_holds_the_weights_that_earned_its_score(tmp_path):
    run = job()
    evals = {"val": type(run.evals["val"])(list(run.evals["val"].data), run.loss)}
    saver = Checkpoints(tmp_path, every=Every(steps=3), keep=None, best=LOSS)
    run.trainer.attach(saver).fit(run.data, steps=30, evals=evals, eval_every=Every(steps=5))
    scored = [c for c in map(Checkpoint.read, tmp_path.glob("*.pt")) if "val/loss" in c.metrics]
    assert saver.best() in scored
    for checkpoint in scored:
        run.model.load_state_dict(checkpoint.load()["state"]["model"])
        assert run.trainer.evaluate(evals)["val/loss"] == checkpoint.metrics["val/loss"]


def test_a_checkpoint_waits_for_a_lagging_log(tmp_path):
    gate, committed, seen = Gate(), threading.Event(), []

    async def note(event):
        committed.set()

    class Slow(JsonlLog):
        async def write(self, rows):
            await gate.passed()
            await super().write(rows)

    def look():
        seen.append(committed.wait(0.5))  # Ample time for a commit that did not wait.
        gate.set()

    run, saver = job(), Checkpoints(tmp_path / "k", every=Every(steps=3))
    run.trainer.attach(saver, Slow(tmp_path / "log", every=Every(steps=1)), At(5, look))
    run.trainer.bus.snapshot.connect(note)
    run.trainer.fit(run.data, epochs=1)
    assert (seen, committed.is_set()) == ([False], True)


@pytest.mark.parametrize("good_saves", [0, 1])
def test_a_full_disk(good_saves, tmp_path, monkeypatch):
    monkeypatch.setattr("trainbus._common.aio.RETRY_SECONDS", 0.1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    run, saver = job(width=4000), Checkpoints(tmp_path, keep=1)
    run.trainer.attach(saver)
    if good_saves:
        run.trainer.fit(run.data, epochs=1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(SinkError, match="Checkpoints failed.*disk full"):
            run.trainer.fit(run.data, epochs=10**6, resume=saver.latest())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names(tmp_path) == ["step-00000006.pt"] * good_saves
    assert (saver.latest() is not None) == good_saves


def test_the_order_of_a_commit_and_no_use_of_the_temp_folder(tmp_path, monkeypatch):
    run, calls = job(), []
    monkeypatch.setattr(tempfile, "tempdir", "/nonexistent")

    def spy(name, label):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, **k: (calls.append(label(*a)), real(*a, **k))[1])

    spy("fsync", lambda fd: "fsync " + Path(os.readlink(f"/proc/self/fd/{fd}")).name)
    spy("replace", lambda old, new: f"rename {Path(old).parent.name}")
    spy("unlink", lambda path: "prune" if str(path).endswith(".pt") else None)
    run.trainer.attach(Checkpoints(tmp_path / "k", keep=1)).fit(run.data, epochs=2)
    assert list(filter(None, calls))[3:] == [
        "fsync .step-00000012.pt.partial",
        "rename k",
        "fsync k",
        "prune",
    ]


def test_damage_falls_back_with_a_warning_and_never_starts_afresh(tmp_path):
    whole = job()
    whole.trainer.attach(saver := Checkpoints(tmp_path, keep=3)).fit(whole.data, epochs=3)
    oldest, middle, newest = sorted(tmp_path.glob("*.pt"))
    newest.write_bytes(newest.read_bytes()[:-100])
    data = bytearray(middle.read_bytes())
    data[data.index(torch.load(middle)["state"]["model"]["3.bias"].numpy().tobytes())] ^= 4
    middle.write_bytes(data)
    with pytest.warns(UserWarning, match="00018.*00012.*checksum.*Using step-00000006"):
        latest = saver.latest()
    run = job(start=1)
    with pytest.warns(UserWarning, match="kept as"):
        run.trainer.attach(saver).fit(run.data, epochs=3, resume=latest)
    assert_same(state_of(run), state_of(whole))
    for path in (oldest, middle, newest):
        path.write_bytes(b"")
    with pytest.raises(DamagedCheckpoint, match="no other to fall back on"):
        saver.latest()


@pytest.mark.slow
def test_no_flipped_bit_in_a_file_loads_as_other_values(tmp_path):
    contents = {"format": 2, "step": 1, "epoch": 1, "metrics": {}, "state": torch.arange(4.0)}
    torch.save(contents, path := tmp_path / "a.pt")
    good, refused = path.read_bytes(), 0
    for place in range(len(good)):
        path.write_bytes(good[:place] + bytes([good[place] ^ 16]) + good[place + 1 :])
        try:
            assert_same(Checkpoint.read(path).load(), contents)
        except DamagedCheckpoint:
            refused += 1
    assert refused > len(good) / 2


def test_objects_are_never_unpickled_and_newer_formats_are_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format": 1, "x": Trap()}, tmp_path / "step-00000001.pt")
    with pytest.raises(DamagedCheckpoint, match="not safe"):
        Checkpoints(tmp_path).latest()
    assert not (tmp_path / "ran").exists()
    torch.save({"format": 99}, tmp_path / "step-00000002.pt")
    with pytest.raises(ValueError, match="format 99.*Upgrade"):
        Checkpoints(tmp_path).latest()
    with pytest.raises(ValueError, match="format 99.*Upgrade"):
        job().trainer.fit([0], steps=1, resume={"format": 99})


def test_another_runs_folder_is_refused_untouched(tmp_path):
    def fit(folder, resume=None):
        run = job()
        run.trainer.attach(JsonlLog(folder / "log"), Checkpoints(folder)).fit(
            run.data, epochs=1, resume=resume
        )

    fit(tmp_path / "a")
    fit(tmp_path / "b")
    before = {path: path.read_bytes() for path in (tmp_path / "a").iterdir()}
    for resume in (None, Checkpoints(tmp_path / "b").latest()):
        with pytest.raises(FileExistsError, match=r"resume=run.latest\(\)"):
            fit(tmp_path / "a", resume)
    assert {path: path.read_bytes() for path in (tmp_path / "a").iterdir()} == before


@pytest.mark.slow
def test_a_live_folder_refuses_a_second_run_but_can_be_read(tmp_path):
    code = (
        "import sys; from tests.support import *; from trainbus import Checkpoints\n"
        "run, saver = job(), Checkpoints(sys.argv[1]); print(saver.latest().step)\n"
        "run.trainer.attach(saver).fit(run.data, epochs=9, resume=saver.latest())"
    )

    def intrude():
        with pytest.raises(RuntimeError, match="another engine in this process"):
            job().trainer.attach(Checkpoints(tmp_path)).fit([0], steps=1)
        done = python("-c", code, tmp_path, check=False)
        assert (done.stdout, "Another run is writing" in done.stderr) in (
            ("6\n", True),
            ("12\n", True),
        )

    run = job()
    assert (
        run.trainer.attach(Checkpoints(tmp_path), At(13, intrude)).fit(run.data, epochs=3).step
        == 18
    )


@pytest.mark.parametrize("wrap", ["whole", "inner"])
def test_ties_survive_and_compiled_models_save_plain_keys(wrap, tmp_path):
    def build():
        model = nn.Sequential(nn.Embedding(50, 40), nn.Linear(40, 50))
        model[1].weight = model[0].weight
        return model

    for epochs in (1, 2):
        model, saver = build(), Checkpoints(tmp_path)
        if wrap == "whole":
            model = torch.compile(model, backend="eager")
        else:
            model[1] = torch.compile(model[1], backend="eager")
        step = Backprop(model, torch.optim.Adam(model.parameters()), lambda x, m=model: m(x).mean())
        Engine(step).attach(saver).fit([torch.arange(3)], epochs=epochs, resume=saver.latest())
    saved = torch.load(saver.latest().path, weights_only=True)["state"]["model"]
    assert saved["0.weight"].data_ptr() == saved["1.weight"].data_ptr()
    build().load_state_dict(saved, strict=True)
    assert torch.equal(saved["0.weight"], next(model.parameters()))


def test_a_folder_attached_twice_blames_no_other_run(tmp_path):
    run = job()
    with pytest.raises(ValueError, match="given twice, for the same files") as caught:
        run.trainer.attach(Checkpoints(tmp_path), Checkpoints(tmp_path)).fit(run.data, epochs=1)
    assert "Another run" not in str(caught.value)
    assert job().trainer.attach(Checkpoints(tmp_path)).fit(run.data, epochs=1).step == 6
