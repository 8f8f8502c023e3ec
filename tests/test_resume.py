import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from engine import Every, ResumeWarning, Stop, ValBatch
from sinks import (
    Checkpoints,
    CsvLog,
    EarlyStopping,
    JsonlLog,
    Monitor,
    Plateau,
    WarmupCosine,
)
from tests.support import At, Noisy, Rows, StopAt, assert_same, job, scripted, state_of

LOSS = Monitor("val/loss", "min")
cadences = st.one_of(
    st.builds(lambda n: Every(steps=n), st.integers(1, 5)),
    st.builds(lambda n: Every(epochs=n), st.integers(1, 2)),
)


@settings(max_examples=12)
@given(
    accumulate=st.integers(1, 4),
    precision=st.sampled_from(["fp32", "fp16"]),
    every=st.tuples(cadences, cadences, cadences),
    per_epoch=st.booleans(),
    drop_last=st.booleans(),
    order=st.randoms(use_true_random=True),
)
def test_interrupted_at_every_step(accumulate, precision, every, per_epoch, drop_last, order):
    """Each step is followed by a stop or a crash, and each attempt attaches in another order."""

    def attempt(folder, start, *extra):
        saver = Checkpoints(folder, every=every[0], best=LOSS)
        window = {"every": every[1], "per_epoch": per_epoch, "drop_last": drop_last}
        parts = [saver, JsonlLog(folder / "j", **window), CsvLog(folder / "c", **window), *extra]
        parts += [WarmupCosine(warmup_steps=2), Plateau(LOSS, factor=0.7, patience=1)]
        parts += [EarlyStopping(LOSS, patience=4)]
        order.shuffle(parts)
        latest = saver.latest()
        run = job(start=start if latest else 0, accumulate=accumulate, precision=precision)
        result = run.trainer.attach(*parts).fit(
            run.data, epochs=3, evals=run.evals, eval_every=every[2], resume=latest
        )
        return result.step, {
            "result": (result.step, result.epoch, result.reason, dict(result.metrics)),
            "checkpoint": saver.latest().load(),
            "logs": [(folder / name).read_bytes() for name in "jc"],
        }

    with tempfile.TemporaryDirectory() as root:
        last, unbroken = attempt(Path(root, "a"), 0)
        for step in range(1, last + 1):
            if order.random() < 0.4:
                with pytest.raises(ZeroDivisionError):
                    attempt(Path(root, "b"), step, At(step, lambda: 1 / 0))
            attempt(Path(root, "b"), step, StopAt(step))
        assert_same(attempt(Path(root, "b"), 99)[1], unbroken)


class Stream(IterableDataset):
    def __iter__(self):
        data = Noisy()
        order = list(range(len(data)))
        random.shuffle(order)
        return ((data.x[i], data.y[i]) for i in order)


class OwnGenerator(Noisy):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(3)

    def __getitem__(self, index):
        return self.x[index] + self.rng.random(), self.y[index]


class Cursor:
    """A loader with its own state, which stays at the end until it is iterated again."""

    def __init__(self):
        data = Noisy()
        self.batches, self.place = list(zip(data.x.split(4), data.y.split(4), strict=True)), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        while self.place < len(self):
            self.place += 1
            yield self.batches[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def stateful_loader(**options):
    torchdata = pytest.importorskip("torchdata.stateful_dataloader")
    return torchdata.StatefulDataLoader(Noisy(), 4, shuffle=True, **options)


LOADERS = {
    "no workers": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "workers": lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(
        Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "generator": lambda: DataLoader(Noisy(), 4, True, num_workers=1, generator=torch.Generator()),
    "weighted": lambda: DataLoader(Noisy(), 4, sampler=WeightedRandomSampler(range(1, 23), 22)),
    "unbatched": lambda: DataLoader(Cursor().batches, None, shuffle=True, num_workers=1),
    "dataset generator": lambda: DataLoader(OwnGenerator(), 4, shuffle=True),
    "iterable": lambda: DataLoader(Stream(), 4),
    "iterable, workers": lambda: DataLoader(Stream(), 8, num_workers=2),
    "list": lambda: Cursor().batches,
    "own state": Cursor,
    "torchdata": stateful_loader,
}


def fit(make, folder, *extra, start=0, epochs=3, **options):
    torch.manual_seed(start)
    run, saver = job(start=start, data=make(), **options), Checkpoints(folder)
    run.trainer.attach(saver, *extra).fit(
        run.data, epochs=epochs, evals=run.evals, resume=saver.latest()
    )
    return state_of(run)


@pytest.mark.parametrize("kind", LOADERS)
def test_loaders_resume_to_the_same_bits(kind, tmp_path):
    for start, stop in enumerate([2, 6, 7, 9, 12, None]):
        resumed = fit(LOADERS[kind], tmp_path / "b", StopAt(stop), start=start)
    assert_same(resumed, fit(LOADERS[kind], tmp_path / "a"))


def test_the_number_of_workers_does_not_matter(tmp_path):
    states = [
        fit(lambda n=n: DataLoader(Noisy(), 4, True, num_workers=n), tmp_path / str(n))
        for n in (1, 2)
    ]
    assert_same(*states)


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_samples_are_not_loaded(workers, tmp_path):
    def make(trace=None):
        return DataLoader(Noisy(2000, trace), 2, shuffle=True, num_workers=workers)

    unbroken = fit(make, tmp_path / "a", epochs=1)
    fit(make, tmp_path / "b", StopAt(900), epochs=1)
    assert_same(fit(lambda: make(tmp_path / "trace"), tmp_path / "b", start=1, epochs=1), unbroken)
    assert len((tmp_path / "trace").read_text().split()) == 200


class Unseeded:
    def __iter__(self):
        x = torch.tensor(np.random.default_rng().random((4, 4, 40)), dtype=torch.float32)
        return zip(x, torch.zeros(4, 4).long(), strict=True)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (Unseeded, "replaying the data"),
        (lambda: DataLoader(OwnGenerator(), 4, num_workers=1), "generator of its own"),
        (lambda: stateful_loader(num_workers=1), "random streams of its workers"),
    ],
)
def test_one_warning_says_why_a_resume_is_inexact(make, words, tmp_path):
    fit(make, tmp_path, StopAt(2))
    with pytest.warns(ResumeWarning, match=words) as caught:
        fit(make, tmp_path, epochs=1)
    assert sum(each.category is ResumeWarning for each in caught) == 1


@pytest.mark.parametrize("where", ["before", "inside", "crash inside", "after"])
@pytest.mark.parametrize("step", [4, 12], ids=["mid-epoch", "last batch"])
def test_each_validation_counts_once_over_the_whole_set(where, step, tmp_path):
    def attempt(folder, interrupt):
        run, saver = job(), Checkpoints(folder, every=Every(steps=1))
        run.trainer.attach(saver, JsonlLog(folder / "log"), EarlyStopping(LOSS, patience=99))
        if interrupt and where in ("before", "after"):
            run.trainer.attach(StopAt(step - (where == "before")))
        elif interrupt:

            @run.trainer.on(ValBatch)
            def halfway(event):
                if (event.step, event.batch) == (step, 2):
                    return Stop("test", final=False) if where == "inside" else 1 / 0

        run.trainer.fit(
            run.data, epochs=3, evals=run.evals, eval_every=Every(steps=4), resume=saver.latest()
        )
        return saver.latest().load(), (folder / "log").read_text()

    if where == "crash inside":
        with pytest.raises(ZeroDivisionError):
            attempt(tmp_path / "b", True)
    else:
        saved, _ = attempt(tmp_path / "b", True)
        assert saved["loop"]["position"]["validation_due"] == (where == "inside")
    resumed = attempt(tmp_path / "b", False)
    assert resumed[0]["subscribers"]["EarlyStopping(val/loss)"]["seen"] == 4
    assert_same(resumed, attempt(tmp_path / "a", False))


def test_patience_survives_restarts_and_a_final_stop_holds(tmp_path):
    ends = []
    for stop in range(1, 7):
        (trainer, evals), saver = (
            scripted([{"val/loss": x} for x in (1, 2, 2, 2, 0)]),
            Checkpoints(tmp_path),
        )
        trainer.attach(saver, EarlyStopping(LOSS, patience=3), StopAt(stop))
        result = trainer.fit([0], epochs=5, evals=evals, resume=saver.latest())
        ends.append((result.step, result.reason[:5]))
    assert ends == [(1, "test"), (2, "test"), (3, "test"), *[(4, "early")] * 3]


def test_a_finished_run_stays_finished_until_its_limit_is_raised(tmp_path):
    make = LOADERS["no workers"]
    first = fit(make, tmp_path / "b", epochs=2)
    changed = (tmp_path / "b/step-00000012.pt").stat().st_mtime_ns
    assert_same(fit(make, tmp_path / "b", At(13, pytest.fail), start=1, epochs=2), first)
    assert (tmp_path / "b/step-00000012.pt").stat().st_mtime_ns == changed
    assert_same(fit(make, tmp_path / "b", start=2), fit(make, tmp_path / "a"))


@pytest.mark.parametrize(
    ("options", "extra", "words"),
    [
        ({"width": 9}, [], r"model.0.weight is \(48, 40\) there and \(9, 40\) here"),
        ({"loader": {"batch_size": 2}}, [], "batch size was 4 and is 2"),
        ({"accumulate": 2}, [], "accumulate was 1 and is 2"),
        ({}, [Rows()], "Rows is new"),
    ],
)
def test_differences_are_named_before_anything_changes(options, extra, words, tmp_path):
    fit(LOADERS["no workers"], tmp_path, StopAt(3))
    run, saver = job(start=1, **options), Checkpoints(tmp_path)
    before = run.model[3].bias.clone()
    with pytest.raises((ValueError, ResumeWarning), match=words):
        run.trainer.attach(saver, *extra).fit(run.data, epochs=1, resume=saver.latest())
    assert torch.equal(run.model[3].bias, before)


def test_another_batch_size_goes_on_from_the_same_share_of_the_epoch(tmp_path):
    fit(lambda: DataLoader(Noisy(24), 4), tmp_path, StopAt(3))
    with pytest.warns(ResumeWarning):
        fit(lambda: DataLoader(Noisy(24, tmp_path / "trace"), 2), tmp_path, epochs=1)
    assert (tmp_path / "trace").read_text().split() == [str(n) for n in range(12, 24)]
