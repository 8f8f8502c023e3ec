import multiprocessing
import os
import signal
import subprocess
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from tests.support import At, Noisy, StopAt, assert_same, job, seed, state_of
from trainbus import (
    Checkpoints,
    Engine,
    EpochEnd,
    Eval,
    ResumeWarning,
    Stop,
    StopOnSignal,
    ValBatch,
)
from trainbus.engine.runtime import rng


class Rows:
    """A sample is its index, the process that loaded it, and the dataset's `level`."""

    level = 0

    def __init__(self, size=6):
        self.size, self.change = size, lambda level: level

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index, os.getpid(), self.change(self.level)])


class ByEpoch(Noisy):
    def set_epoch(self, epoch):
        self.x = Noisy().x + epoch


class OwnGenerator(Noisy):
    def __init__(self):
        super().__init__()
        self.source = np.random.default_rng(3)

    def __getitem__(self, index):
        return self.x[index] + self.source.random(), self.y[index]


class Lazy:
    """Draws each of more indices than are drawn at a time, and carries state over epochs."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return ((int(torch.randint(22, ())) + self.passes) % 22 for _ in range(80))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


def workers(dataset, size=4, **options):
    return DataLoader(dataset, size, **{"num_workers": 1, **options})


def seen_in(data, subscribers=(), **options):
    seed(0)
    seen = []
    trainer = Engine(seen.append).attach(*subscribers)
    trainer.fit(data, **{"epochs": 3, **options})
    return torch.cat(seen).view(3, -1, 3)


def fit(folder, loader, *subscribers, start=0, isolate=True, prefetch=True, dry=False, **step):
    run, saver = job(start=start, data=loader(), **step), Checkpoints(folder)
    val = Eval(workers(Noisy(7), 3, shuffle=True), run.loss, isolate=isolate)
    options = {"epochs": 3, "evals": {"val": val}, "prefetch": prefetch}
    if dry:
        run.trainer.fit(run.data, dry_run=True, **options)
    result = run.trainer.attach(saver, *subscribers).fit(run.data, resume=saver.latest(), **options)
    return state_of(run), result.metrics


def shuffled():
    return workers(Noisy(), shuffle=True, num_workers=2)


def test_workers_start_once_and_each_epoch_has_its_own_shuffle():
    checked = []
    evals = {"val": Eval(workers(Rows(2)), lambda batch: checked.append(batch))}
    seen = seen_in(workers(Rows(12), shuffle=True), evals=evals)
    assert len(seen[..., 1].unique()) == len(torch.cat(checked)[:, 1].unique()) == 1
    assert len({tuple(order) for order in seen[..., 0].tolist()}) == 3
    assert seen[..., 0].sort().values.tolist() == [list(range(12))] * 3


def test_the_next_epoch_is_loaded_early_but_none_after_the_last():
    loaded, waited = torch.multiprocessing.Queue(), []
    loader = workers(range(4), 2, collate_fn=lambda rows: loaded.put(rows) or rows)
    trainer = Engine(lambda batch: None)
    trainer.on(EpochEnd)(
        lambda event: waited.extend(loaded.get(timeout=20) for _ in range(4 * (event.epoch == 1)))
    )
    trainer.fit(loader, epochs=2)
    assert waited == [[0, 1], [2, 3]] * 2 and loaded.empty()


def test_only_the_runs_seed_is_drawn_from_trainings_streams():
    seen_in(workers(Rows(), shuffle=True), evals={"val": Eval(workers(Rows()), lambda _: None)})
    after = rng.capture()
    seed(0)
    torch.empty((), dtype=torch.int64).random_()
    assert_same(after, rng.capture())


def test_a_sampler_is_told_each_epoch():
    sampler = DistributedSampler(Rows(), 1, 0)
    seen = seen_in(workers(Rows(), sampler=sampler))
    assert sampler.epoch == 2 and len(seen[..., 1].unique()) == 1
    assert_same(seen[..., 0], seen_in(DataLoader(Rows(), sampler=sampler), prefetch=False)[..., 0])


@pytest.mark.parametrize("what", ["number", "function", "weights"])
def test_what_a_handler_changes_between_epochs_counts_from_the_next(what):
    rows, sampler = Rows(), WeightedRandomSampler([1.0, 0.0], 6)
    changes = {
        "number": lambda: setattr(rows, "level", 1),
        "function": lambda: setattr(rows, "change", lambda level: 1),
        "weights": lambda: setattr(sampler, "weights", sampler.weights.flip(0)),
    }
    seen = seen_in(workers(rows, 2, sampler=sampler), [At(3, lambda *_: changes[what]())])
    assert seen[..., 0 if what == "weights" else 2].tolist() == [[0] * 6, [1] * 6, [1] * 6]


@pytest.mark.parametrize(
    ("loader", "stops", "options"),
    [
        (shuffled, (1, 5, 6, 12), {}),
        (shuffled, (1, 2), {"accumulate": 4, "isolate": False, "dry": True}),
        (lambda: workers(Noisy(), shuffle=True, generator=torch.Generator()), (5, 12), {}),
        (lambda: workers(ByEpoch(), shuffle=True), (8,), {}),
        (lambda: workers(OwnGenerator(), shuffle=True), (6, 8), {}),
        (lambda: workers(Noisy(), 2, sampler=Lazy()), (31, 40, 75), {}),
    ],
)
def test_a_resume_is_exact(tmp_path, loader, stops, options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        for start, stop in enumerate([*stops, None]):
            resumed = fit(tmp_path / "b", loader, StopAt(stop), start=start, **options)
    assert_same(resumed, fit(tmp_path / "a", loader, **{**options, "dry": False}))


def test_of_the_skipped_batches_a_resume_loads_only_the_first(tmp_path):
    trace = tmp_path / "trace"
    for stop in (15, None):
        trace.write_text("")
        fit(tmp_path / "run", lambda: workers(Noisy(trace=trace), shuffle=True), StopAt(stop))
    assert len(trace.read_text().split()) == 22 - 3 * 4 + 2 * 4  # It is read twice.


def test_interruptions_of_each_kind_resume_exactly(tmp_path):
    fault = tmp_path / "fault"

    class Faulty(Noisy):
        def __getitem__(self, index):
            if fault.exists() and fault.read_text() == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault.exists():
                raise OSError("a bad file")
            return super().__getitem__(index)

    class Abandon:
        def on_val_batch(self, event: ValBatch):
            return Stop("pause", final=False) if event.batch == 2 else None

    def loader():
        return workers(Faulty(), shuffle=True)

    fit(tmp_path / "b", loader, Abandon())
    for step, kind, error in ((7, "raise", OSError), (13, "die", RuntimeError)):
        with pytest.raises(error, match=r"a bad file|DataLoader worker"):
            fit(
                tmp_path / "b",
                loader,
                At(step, lambda *_, kind=kind: fault.write_text(kind) and None),
            )
        fault.unlink()
        assert Checkpoints(tmp_path / "b").latest().step >= step
    assert_same(fit(tmp_path / "b", loader), fit(tmp_path / "a", loader))


def test_neither_early_loading_nor_the_number_of_workers_changes_a_bit(tmp_path):
    def end(count, prefetch, **options):
        def loader():
            return workers(OwnGenerator(), shuffle=True, num_workers=count, **options)

        return fit(tmp_path / f"{count}{prefetch}", loader, prefetch=prefetch)

    assert_same(end(1, True), end(2, False))
    assert_same(end(1, False), end(2, True, persistent_workers=True))


def test_prefetch_takes_no_number():
    with pytest.raises(TypeError, match="prefetch_factor"):
        seen_in(DataLoader(Rows()), prefetch=2)


class Jittered(torch.utils.data.IterableDataset):
    """Its workers share the samples out by a shuffle that they all draw alike."""

    def __init__(self):
        self.order, self.transform = np.random.default_rng(0), np.random.RandomState(3).uniform

    def __iter__(self):
        own = self.order.permutation(8)[torch.utils.data.get_worker_info().id :: 2]
        return (torch.tensor([index, self.transform(), 0]) for index in own)


def test_a_transforms_generator_draws_anew_in_each_worker_and_epoch():
    seen = seen_in(workers(Jittered(), 2, num_workers=2))
    assert len(seen[..., 1].unique()) == 24
    assert seen[..., 0].sort().values.tolist() == [list(range(8))] * 3
    rows, source = Rows(8), np.random.RandomState(3)
    rows.change = lambda level: source.uniform()
    assert len(seen_in(workers(rows, 2, num_workers=2))[..., 2].unique()) == 24


def test_a_program_that_a_worker_starts_can_be_terminated():
    def status_of_a_decoder(rows):
        with subprocess.Popen(["sleep", "20"]) as decoder:
            decoder.terminate()
            return decoder.wait()

    seen = []
    loader = workers([0], collate_fn=status_of_a_decoder)
    Engine(seen.append).attach(StopOnSignal()).fit(loader, epochs=1)
    assert seen == [-signal.SIGTERM]


def test_a_worker_that_ignores_signals_still_ends_when_it_is_terminated():
    def terminate(*_):
        (worker,) = set(multiprocessing.active_children()) - others
        worker.terminate()
        worker.join(20)
        ended.append(worker.exitcode)

    others, ended = set(multiprocessing.active_children()), []
    Engine(len).attach(StopOnSignal(), At(1, terminate)).fit(workers(Rows()), steps=1)
    assert ended == [0]


def test_a_signal_that_reaches_the_workers_too_stops_the_run_in_good_order(tmp_path):
    def signal_all(*_):
        workers = set(multiprocessing.active_children()) - others
        assert len(workers) == 3
        for pid in (*(each.pid for each in workers), os.getpid()):
            os.kill(pid, signal.SIGUSR1)

    others = set(multiprocessing.active_children())
    with pytest.raises(SystemExit):
        fit(tmp_path / "b", shuffled, At(5, signal_all), StopOnSignal())
    assert Checkpoints(tmp_path / "b").latest().step == 5
    assert set(multiprocessing.active_children()) <= others
    assert_same(fit(tmp_path / "b", shuffled), fit(tmp_path / "a", shuffled))
