"""`Repeat`, against `while True: yield from loader`."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tests.support import Noisy, Once, StopAt, assert_same, job, state_of
from trainbus import (
    Checkpoints,
    Engine,
    EpochEnd,
    Eval,
    Every,
    IterEnd,
    Repeat,
    Rollback,
    verify_resume,
)


def cycled(loader):
    while True:
        yield from loader


class ShuffledStream(IterableDataset):
    def __iter__(self):
        rows = Noisy()
        return ((rows.x[index], rows.y[index]) for index in torch.randperm(22))


LOADERS = {
    "indexed": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "stream": lambda: DataLoader(ShuffledStream(), 4),
    "list": lambda: list(DataLoader(Noisy(), 4)),
}


def repeated(kind, **step):
    torch.manual_seed(0)
    run = job(**step)
    run.data = LOADERS[kind]()
    return run


@pytest.mark.parametrize(("kind", "accumulate"), [("indexed", 4), ("stream", 7), ("list", 1)])
def test_it_gives_the_bits_of_a_cycling_generator_through_any_stops(kind, accumulate, tmp_path):
    plain = repeated(kind, accumulate=accumulate)
    plain.trainer.fit(cycled(plain.data), steps=7)
    for stop in (1, 3, 6, None):
        run, saver = repeated(kind, accumulate=accumulate), Checkpoints(tmp_path, every=None)
        run.trainer.attach(saver, StopAt(stop))
        result = run.trainer.fit(Repeat(run.data), steps=7, resume=saver.latest())
    assert (result.step, result.epoch) == (7, 1)
    assert_same(state_of(run), state_of(plain))


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [False, True])
def test_it_resumes_exactly_with_workers(prefetch, tmp_path):
    def fit(name, stop):
        run, saver = (
            job(loader={"num_workers": 1}, accumulate=4),
            Checkpoints(tmp_path / name, every=None),
        )
        run.trainer.attach(saver, StopAt(stop))
        run.trainer.fit(Repeat(run.data), steps=5, resume=saver.latest(), prefetch=prefetch)
        return state_of(run)

    fit("a", 2), fit("a", 3)
    assert_same(fit("a", None), fit("b", None))


def test_a_resume_reads_no_earlier_pass(tmp_path):
    for steps in (62, 63):
        trace, saver = tmp_path / f"{steps}.txt", Checkpoints(tmp_path / "saves", every=None)
        data = Repeat(DataLoader(Noisy(trace=trace), 4))
        job().trainer.attach(saver).fit(data, steps=steps, resume=saver.latest())
    assert len(trace.read_text().split()) < 22


def test_each_pass_gets_set_epoch_in_a_run_and_in_a_plain_loop():
    def loader():
        return DataLoader(range(8), 4, sampler=DistributedSampler(range(8), 1, 0))

    wanted, plain, seen, ends = [], loader(), [], []
    for epoch in range(3):
        plain.sampler.set_epoch(epoch)
        wanted += [batch.tolist() for batch in plain]
    trainer = Engine(lambda batch: seen.append(batch.tolist()))
    trainer.on(EpochEnd)(ends.append)
    trainer.fit(Repeat(loader()), steps=6)
    assert seen == wanted == [x.tolist() for x in itertools.islice(Repeat(loader()), 6)]
    assert not ends


def test_a_roll_back_skips_batches_across_the_end_of_a_pass(tmp_path):
    seen = {}
    trainer = Engine(float).attach(Checkpoints(tmp_path, every=Every(steps=2)))
    trainer.on(IterEnd)(lambda event: seen.update({event.step: event.metrics["train/loss"]}))
    trainer.attach(Once(at5=Rollback(4, 5))).fit(Repeat([0, 1, 2, 3]), steps=8)
    assert list(seen.values()) == [0, 1, 2, 1, 2, 3, 0, 1]


@pytest.mark.parametrize("size", [4, 22])
def test_a_dry_run_ends_validates_and_changes_no_bit(size):
    def fit(dry_first):
        run = job(size=size, accumulate=2)
        options = {"steps": 8, "evals": run.evals, "eval_every": Every(steps=4)}
        if dry_first:
            assert "val/loss" in run.trainer.fit(Repeat(run.data), dry_run=True, **options).metrics
        run.trainer.fit(Repeat(run.data), **options)
        return state_of(run)

    assert_same(fit(True), fit(False))


def test_verify_resume_takes_it():
    verify_resume(lambda: ((run := job(size=8)).trainer, Repeat(run.data)))


def test_what_could_not_work_is_refused():
    for data in (iter([1]), 3, Repeat([1])):
        with pytest.raises(TypeError, match="can be read again"):
            Repeat(data)
    with pytest.raises(ValueError, match="gave no batch"):
        Engine(float).fit(Repeat(DataLoader(range(3), 4, drop_last=True)), steps=2)
    with pytest.raises(ValueError, match="never end"):
        Eval(Repeat([1]), float)
    with pytest.warns(UserWarning, match="one endless epoch"):
        Engine(float).fit(Repeat([1]), epochs=2, steps=3)
