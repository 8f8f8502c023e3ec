"""Whatever changes a dataset, the next pass has the change, as with a plain loop's new workers."""

import functools
import multiprocessing
import os
import sqlite3
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from trainbus import Engine, EpochEnd, EpochStart, Eval
from trainbus.engine.data.files_read import CLOCK_TICK_NS
from trainbus.engine.data.outline import QUICK, outline_of

LEVEL = 0


class Reading:
    """Every sample is what `read` returns, and the process that loaded it."""

    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([int(self.read()), os.getpid()])


def in_an_array(folder, size=10**6):
    values = np.zeros(size, np.float32)
    return lambda: values[777_777], functools.partial(values.__setitem__, 777_777)


def in_a_tensor_through_numpy(folder):
    values = torch.zeros(1000, 1000)
    return lambda: values[777, 777], functools.partial(values.numpy().__setitem__, (777, 777))


def in_a_long_list(folder):
    rows = [{"label": 0} for _ in range(5000)]
    return lambda: rows[777]["label"], functools.partial(rows[777].__setitem__, "label")


def in_a_global(folder):
    globals()["LEVEL"] = 0
    return lambda: LEVEL, functools.partial(globals().__setitem__, "LEVEL")


def in_a_class(folder):
    kind = type("Settings", (), {"level": 0})
    return lambda: kind.level, functools.partial(setattr, kind, "level")


def in_shared_memory(folder):
    value = multiprocessing.Value("i", 0)
    return lambda: value.value, functools.partial(setattr, value, "value")


def in_a_file(folder):
    (path := folder / "label").write_text("0")
    return path.read_text, lambda level: path.write_text(str(level))


def in_a_cached_file(folder):
    read, write = in_a_file(folder)
    return functools.cache(read), write


def in_a_new_file(folder):
    paths = [folder / name for name in "12"]
    return lambda: sum(each.exists() for each in paths), lambda n: (folder / str(n)).touch()


def in_a_mapped_file(folder):
    np.save(folder / "a.npy", np.zeros(3))
    reader, writer = (np.load(folder / "a.npy", mmap_mode=mode) for mode in ("r", "r+"))
    return lambda: reader[1], functools.partial(writer.__setitem__, 1)


def in_a_database(folder):
    def ask(query):
        with sqlite3.connect(folder / "a.db") as connection:
            return connection.execute(query).fetchone()

    return lambda: ask("pragma user_version")[0], lambda n: ask(f"pragma user_version = {n}")


def passes(read, write, who, **options):
    """What each of three epochs, and the validation after it, has read. Epoch n writes n."""
    train, val = [], []

    def step(batch):
        train.append(batch)
        if who == "step" and len(train) % 2 == 0:
            write(len(train) // 2)

    def score(records):
        if who == "score":
            write(len(train) // 2)
        return {}

    trainer = Engine(step)
    if who in (EpochStart, EpochEnd):
        is_end = who is EpochEnd
        trainer.on(who)(
            lambda x: write(x.epoch - 1 + is_end) and None if is_end or x.step else None
        )
    loaders = [DataLoader(Reading(read), 2, num_workers=1, **options) for _ in range(2)]
    evals = {"val": Eval(loaders[1], lambda batch: val.append(batch) or [{}], score)}
    trainer.fit(loaders[0], epochs=3, evals=evals)
    return [torch.cat(each).view(3, 4, 2) for each in (train, val)]


@pytest.mark.parametrize(
    ("place", "who"),
    [
        (in_an_array, "step"),
        (in_a_tensor_through_numpy, "score"),
        (in_a_long_list, EpochEnd),
        (in_a_global, EpochStart),
        (in_a_class, "step"),
        (in_shared_memory, "score"),
        (in_a_file, "score"),
        (in_a_file, EpochEnd),
        (in_a_cached_file, EpochStart),
        (in_a_new_file, EpochEnd),
        (in_a_mapped_file, EpochEnd),
        (in_a_database, "score"),
        (functools.partial(in_an_array, size=QUICK // 3), "score"),
    ],
)
def test_a_change_reaches_the_next_pass(place, who, tmp_path):
    train, val = passes(*place(tmp_path), who)
    assert train[..., 0].tolist() == [[n] * 4 for n in range(3)]
    assert val[..., 0].tolist() == [[n + (who == "step")] * 4 for n in range(3)]


@pytest.mark.parametrize("place", [in_an_array, in_a_file, in_shared_memory])
def test_a_change_reaches_persistent_workers_too(place, tmp_path):
    train, _ = passes(*place(tmp_path), EpochEnd, persistent_workers=True)
    assert train[..., 0].tolist() == [[n] * 4 for n in range(3)]


@pytest.mark.parametrize("place", [in_an_array, in_a_long_list, in_a_global, in_a_file])
def test_workers_are_kept_while_nothing_changes(place, tmp_path):
    read, _ = place(tmp_path)
    os.utime(tmp_path)
    while time.time_ns() - tmp_path.stat().st_ctime_ns < CLOCK_TICK_NS:
        pass  # A file that is newer is not trusted.
    for seen in passes(read, lambda level: None, EpochEnd):
        assert len(seen[..., 1].unique()) == 1


def test_workers_that_count_start_afresh_each_epoch():
    counts = []
    train, _ = passes(lambda: counts.append(0) or len(counts), None, None)
    assert train[..., 0].tolist() == [[1, 2, 3, 4]] * 3


def test_an_outline_leaves_out_generators_and_locks_and_sees_what_pickling_hides():
    class Hiding:
        def __getstate__(self):
            return {}

    held = Hiding()
    held.source, held.lock, held.level = np.random.default_rng(), threading.Lock(), 0
    before = outline_of(held, QUICK)
    held.source.random()
    assert outline_of(held, QUICK) == before and before.is_whole
    held.level = 1
    assert outline_of(held, QUICK) != before
    assert outline_of(torch.ones(1).expand(10**6, 10**6), QUICK) is None
