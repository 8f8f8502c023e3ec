"""Checkpoints that share their unchanged tensors."""

import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support import At, assert_same, seed, torchrun
from trainbus import (
    Backprop,
    Checkpoint,
    Checkpoints,
    DamagedCheckpoint,
    Engine,
    Eval,
    Every,
    IterEnd,
    Monitor,
    RunFolder,
    Save,
    SinkError,
    distribute,
    split,
)
from trainbus.sinks import cli
from trainbus.sinks.mirror.remote import Remote

LOSS = Monitor("val/loss", "min")


class Adapted(nn.Module):
    """A frozen base with tied weights, two equal ones that are not tied, and a small head."""

    def __init__(self):
        super().__init__()
        self.base = nn.Sequential(*(nn.Linear(640, 640) for _ in range(4)))
        self.base[1].weight = self.base[0].weight
        self.base[3].weight.data.copy_(self.base[2].weight)
        self.base.requires_grad_(False)
        self.head = nn.Linear(640, 1)

    def forward(self, x):
        return self.head(self.base(x)).square().mean()


def fit(folder, steps, *extra, frozen="once", resume=None, act=None, **options):
    """`act(model, step)` runs after each step. Every step is validated and saved."""
    seed(0)
    model, data = Adapted(), list(torch.randn(9, 2, 640))
    run = RunFolder(folder, frozen=frozen, progress=False, report=False, **options)
    trainer = Engine(Backprop(model, torch.optim.Adam(model.parameters()), model))
    trainer.attach(run, Each(model, act), *extra)
    evals = {"val": Eval(data[:1], model)}
    trainer.fit(
        data, steps=steps, evals=evals, eval_every=Every(steps=1), resume=resume or run.latest()
    )
    return run


class Each:
    def __init__(self, model, act):
        self.model, self.act = model, act

    def on_iter_end(self, event):
        if self.act:
            self.act(self.model, event.step)
        return Save()


def shared(folder):
    return sorted(Path(folder, "checkpoints").glob("frozen-*.tensors"))


def at(run, step):
    return run.path / "checkpoints" / f"step-{step:08d}.pt"


def flip(path):
    with zipfile.ZipFile(path) as archive:  # Between two members lie bytes that nothing reads.
        largest = max(archive.infolist(), key=lambda member: member.file_size)
    data = bytearray(path.read_bytes())
    data[largest.header_offset + largest.file_size // 2] ^= 1
    path.write_bytes(data)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("whole"), 5, frozen="each", keep=None)


def test_checkpoints_are_small_and_load_whole_with_their_ties(tmp_path, whole):
    fit(tmp_path, 2, keep=None)
    written = [(path, path.stat().st_mtime_ns) for path in shared(tmp_path)]
    run = fit(tmp_path, 5, keep=None)
    assert [(path, path.stat().st_mtime_ns) for path in shared(tmp_path)] == written
    for step in range(1, 6):
        assert at(run, step).stat().st_size < at(whole, step).stat().st_size / 100
        assert_same(
            Checkpoint.read(at(run, step)).load()["state"],
            Checkpoint.read(at(whole, step)).load()["state"],
        )
    weights = run.latest().load()["state"]["model"]
    places = [weights[f"base.{layer}.weight"].data_ptr() for layer in range(4)]
    assert places[0] == places[1] and len(set(places)) == 3


def test_the_option_can_change_between_attempts(tmp_path, whole):
    for steps, frozen in ((1, "each"), (2, "once"), (5, "each")):
        run = fit(tmp_path, steps, frozen=frozen)
        assert len(shared(tmp_path)) == (frozen == "once")
    assert_same(run.latest().load()["state"], whole.latest().load()["state"])
    with pytest.raises(ValueError, match='"each" or "once"'):
        Checkpoints(tmp_path, frozen=True)


def test_bytes_decide_what_is_shared(tmp_path):
    def act(model, step):
        if step == 2:
            model.base[2].weight.data[0, 0] += 1
            model.base[0].requires_grad_(True)

    once, each = (fit(tmp_path / f, 5, frozen=f, act=act, keep=None) for f in ("once", "each"))
    for step in range(1, 6):
        assert_same(
            Checkpoint.read(at(once, step)).load()["state"],
            Checkpoint.read(at(each, step)).load()["state"],
        )
    assert len(shared(once.path)) == 2  # The edited weight has settled in a file of its own.


def test_a_shared_file_stays_while_an_old_file_needs_it(tmp_path):
    def act(model, step):
        if step == 3:
            model.base.apply(lambda layer: getattr(layer, "reset_parameters", int)())

    run = fit(tmp_path, 5, act=act, keep=None)
    with pytest.warns(UserWarning, match="is kept as"):
        fit(tmp_path, 3, resume=Checkpoint.read(at(run, 2)), act=act, keep=1)
    assert Checkpoint.read(f"{at(run, 5)}.old").load()["step"] == 5
    for path in tmp_path.glob("checkpoints/*.old"):
        path.unlink()
    assert len(shared(tmp_path)) == 1
    fit(tmp_path, 4, keep=1, frozen="each")
    assert shared(tmp_path) == []


def test_a_weights_only_best_loads_and_exports(tmp_path, whole):
    safetensors = pytest.importorskip("safetensors.torch")
    run = fit(tmp_path, 3, best=LOSS, best_weights_only=True, keep=1)
    best, model = run.best(), Adapted()
    expected = Checkpoint.read(at(whole, best.step)).load()["state"]["model"]
    best.load_into(model)
    assert best.path.name.startswith("best") and best.path.stat().st_size < 20_000
    assert_same(model.state_dict(), expected)
    assert cli.main(["export", str(tmp_path)]) == 0
    exported = safetensors.load_file(tmp_path / "model.safetensors")
    assert all(torch.equal(exported[key], expected[key]) for key in expected)


@pytest.mark.parametrize("harm", [flip, Path.unlink])
def test_a_damaged_shared_file_is_named_and_a_live_run_mends_it(tmp_path, whole, caplog, harm):
    fit(tmp_path, 2)
    (file,) = shared(tmp_path)
    run = fit(tmp_path, 5, At(4, lambda: harm(file)), keep=None)
    assert f"{file.name} is missing or damaged" in caplog.text
    for step in (1, 5):
        assert_same(
            Checkpoint.read(at(run, step)).load()["state"],
            Checkpoint.read(at(whole, step)).load()["state"],
        )
    harm(file)
    with pytest.raises(DamagedCheckpoint, match=file.name):
        run.latest()


@pytest.mark.parametrize("name", ["frozen-", "step-00000001", "step-00000002"])
def test_a_run_that_dies_at_a_rename_resumes(tmp_path, whole, monkeypatch, name):
    def replace(path, target, real=Path.replace):
        if target.name.startswith(name):
            shutil.copytree(tmp_path / "a/checkpoints", tmp_path / "b/checkpoints")
            raise ZeroDivisionError
        return real(path, target)

    with monkeypatch.context() as patch, pytest.raises(SinkError):
        patch.setattr(Path, "replace", replace)
        fit(tmp_path / "a", 2)
    assert_same(fit(tmp_path / "b", 5).latest().load()["state"], whole.latest().load()["state"])
    assert len(shared(tmp_path / "b")) == 1 and not list(tmp_path.glob("b/*/.*.partial"))


def test_only_a_save_by_the_clock_is_put_off(tmp_path):
    for every, wait in ((Every(seconds=1e-9), False), (Every(steps=1), True)):
        assert Checkpoints(tmp_path, every=every).on_iter_end(IterEnd(1, 1)) == [Save(wait=wait)]


def test_the_mirror_sends_a_shared_file_once_and_deletes_it_last(tmp_path, whole, monkeypatch):
    pytest.importorskip("fsspec")
    url, moved = tmp_path / "mirror", []
    for way in ("write", "download"):
        real = getattr(Remote, way)
        monkeypatch.setattr(Remote, way, lambda s, n, *a, f=real: (moved.append(n), f(s, n, *a))[1])
    for folder, steps in (("a", 1), ("b", 2), ("a", 5)):
        run = fit(tmp_path / folder, steps, mirror=url)
    assert sum("frozen-" in name for name in moved) == 2  # Up from a, and down to b.
    assert_same(run.latest().load()["state"], whole.latest().load()["state"])
    fit(tmp_path / "a", 7, frozen="each", mirror=url)
    assert shared(url) == []


def test_the_mirror_and_the_folder_mend_each_others_shared_file(tmp_path, whole):
    pytest.importorskip("fsspec")
    url, here = tmp_path / "mirror", tmp_path / "a"
    fit(here, 2, mirror=url)
    (file,), good = shared(here), shared(url)[0].read_bytes()
    fit(here, 3, At(3, lambda: flip(file)), frozen="each", mirror=url)
    assert shared(url)[0].read_bytes() == good
    at(RunFolder(here), 3).unlink()
    assert RunFolder(here, mirror=url).latest().step == 3 and file.read_bytes() == good

    fit(here, 4, mirror=url, keep=1)
    flip(shared(url)[0])
    with pytest.raises(DamagedCheckpoint, match=file.name):
        RunFolder(tmp_path / "b", mirror=url).latest()
    shared(url)[0].unlink()
    fit(here, 5, mirror=url)
    assert_same(
        RunFolder(tmp_path / "b", mirror=url).latest().load()["state"],
        whole.latest().load()["state"],
    )


@pytest.mark.slow
def test_a_sharded_model_shares_its_frozen_shards(tmp_path):
    torchrun(2, "-m", __name__, tmp_path)
    once, each = (Checkpoints(tmp_path / name).latest() for name in ("once", "each"))
    assert_same(once.load()["state"], each.load()["state"])
    assert len(list(tmp_path.glob("once/frozen-*"))) == 2
    own = [once.path, *tmp_path.glob(f"once/{once.path.stem}.*.shards/*")]
    assert sum(path.stat().st_size for path in own) < 150_000


def fit_sharded(folder, frozen, steps):
    seed(0)
    model, data = distribute(Adapted(), shard=True), split(list(torch.randn(18, 2, 640)))
    saver = Checkpoints(folder / frozen, every=Every(steps=1), frozen=frozen)
    if resume := saver.latest():
        for weight in model.parameters():
            weight.detach().zero_()
    trainer = Engine(Backprop(model, torch.optim.Adam(model.parameters()), model))
    trainer.attach(saver).fit(data, steps=steps, resume=resume)


if __name__ == "__main__":
    for job in (("each", 4), ("once", 2), ("once", 4)):
        fit_sharded(Path(sys.argv[1]), *job)
