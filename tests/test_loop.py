import collections
import dataclasses
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from engine import (
    Engine,
    EpochEnd,
    Eval,
    Every,
    IterEnd,
    Mean,
    RunEnd,
    RunStart,
    Save,
    Snapshot,
    Stop,
    ValEnd,
)
from engine.batches import map_tensors, size_of
from sinks import CsvLog, RunFolder
from tests.support import At, Noisy, Rows, assert_same, job, state_of


@pytest.mark.parametrize("eval_every", [Every(epochs=1), Every(epochs=3), Every(steps=4), None])
@pytest.mark.parametrize("own_generator", [False, True])
def test_weights_equal_a_hand_written_loops(eval_every, own_generator, tmp_path):
    def build():
        generator = torch.Generator().manual_seed(5) if own_generator else None
        return job(loader={"generator": generator}, clip_norm=1.0)

    plain = build()
    for _ in range(3):
        for batch in plain.data:
            plain.optimizer.zero_grad()
            plain.loss(batch).backward()
            nn.utils.clip_grad_norm_(plain.model.parameters(), 1.0)
            plain.optimizer.step()
    stream = torch.get_rng_state()

    ours = build()
    val = Eval(DataLoader(Noisy(6), 3, shuffle=True, generator=ours.data.generator), ours.loss)
    options = {"evals": {"val": val}, "eval_every": eval_every} if eval_every else {}
    ours.trainer.attach(RunFolder(tmp_path, report=False)).fit(ours.data, epochs=3, **options)
    assert_same(state_of(ours), state_of(plain))
    assert torch.equal(torch.get_rng_state(), stream)


@pytest.mark.parametrize("sized", [True, False])
def test_the_order_of_events(sized):
    class Unsized:
        def __iter__(self):
            return iter([1, 2, 3])

    trainer, seen = Engine(float, state={"model": nn.Linear(1, 1)}), []
    for kind in (RunStart, IterEnd, ValEnd, EpochEnd, RunEnd):
        trainer.on(kind)(lambda e: seen.append(f"{type(e).__name__[0]}{e.step}"))
    trainer.on(EpochEnd)(lambda event: seen.append(dict(event.metrics)))
    evals = {"a": Eval([4], float), "b": Eval([5], float)}
    result = trainer.fit(
        [1, 2, 3] if sized else Unsized(), epochs=2, evals=evals, eval_every=Every(steps=2)
    )
    both = {"train/loss": 2, "a/loss": 4, "b/loss": 5}
    assert seen == [
        *("R0", "I1", "I2", "V2", "I3", "E3", {"train/loss": 2}),
        *("I4", "V4", "I5", "I6", "V6", "E6", both, "R6"),
    ]
    assert (result.step, result.epoch, result.reason, result.metrics) == (6, 2, "finished", both)
    assert {"data", "step", "evaluation", "subscriber:<lambda>"} <= result.waits.keys()


def test_saves_at_one_boundary_merge_and_see_all_of_it():
    class Counter:
        seen = 0

        def on_epoch_end(self, event):
            self.seen += 1
            return Save(), Stop("enough")

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    run, snapshots = job(), []
    run.trainer.attach(Counter()).on(IterEnd)(lambda event: Save() if event.step == 6 else None)

    @run.trainer.on(Snapshot)
    async def note(event):
        snapshots.append((event.step, event.contents["subscribers"]))

    run.trainer.fit(run.data, epochs=5)
    assert snapshots == [(6, {"Counter": {"seen": 1}})]


def test_the_training_thread_opens_no_file_between_steps(tmp_path):
    opened, watching = [], []
    main = threading.get_ident()

    def audit(name, arguments):
        if watching and name in ("open", "os.rename", "os.mkdir") and threading.get_ident() == main:
            opened.append(arguments[0])

    sys.addaudithook(audit)
    run = job()
    run.trainer.attach(At(7, lambda: watching.append(1)), At(23, watching.clear))
    run.trainer.attach(RunFolder(tmp_path, report=False), CsvLog(tmp_path / "log.csv"))
    run.trainer.fit(run.data, epochs=4, evals=run.evals)
    assert opened == []


@pytest.mark.parametrize(
    "value",
    [
        np.float32(1.5),
        np.array([1.5]),
        torch.tensor(1.5),
        torch.tensor([1.5]),
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.tensor(1.5, requires_grad=True) * 1,
        Mean(1.5, torch.tensor(3)),
    ],
)
def test_kinds_of_scalar(value):
    log = Rows()
    Engine(lambda batch: {"x": value}).attach(log).fit([0], epochs=1)
    assert type(log.rows[0]["train/x"]) is float
    assert log.rows[0]["train/x"] == 1.5


@pytest.mark.parametrize("value", [torch.ones(1, 5), "high", None])
def test_a_metric_that_is_no_number_fails_at_once(value):
    calls = []
    with pytest.raises(TypeError, match="'bad' must be one number"):
        Engine(lambda batch: calls.append(batch) or {"bad": value}).fit([0, 1], epochs=1)
    assert calls == [0]


def test_training_means_are_weighted_and_ignore_empty_batches():
    data = [(0.0, 1), (float("nan"), 0), (10.0, 3)]
    assert Engine(lambda batch: Mean(*batch)).fit(data, epochs=1).metrics == {"train/loss": 7.5}


def nested(depth):
    return [nested(depth - 1)] if depth else torch.ones(2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Engine(float).fit([], epochs=1), "no batch in epoch 1"),
        (lambda: Engine(float).fit(iter([1]), epochs=2), "epoch 2. A generator"),
        (lambda: Engine(float).fit([1]), "epochs=10"),
        (lambda: Engine(float).fit([1], steps=1.5), "whole number"),
        (lambda: Engine(float).fit(3, steps=1), "iterable of batches"),
        (lambda: Engine(float).fit([1], steps=1, eval_every=5), r"Every\(steps"),
        (lambda: Engine(float).fit([1], steps=1, evals=Eval([1], float)), "maps names"),
        (lambda: Engine(float).fit([1], steps=1, evals={"train": Eval([1], float)}), "split"),
        (lambda: Engine(float).fit([1], steps=1, resume="last.pt"), "Checkpoint.read"),
        (
            lambda: Engine(lambda b: dict.fromkeys(map(str, range(10_001)), 0)).fit([1], steps=1),
            "limit is 10,000",
        ),
        (lambda: Engine(lambda b: None).fit([nested(33)], steps=1), "32 levels"),
        (lambda: Engine(3), "function of one batch"),
        (lambda: Engine(float, state={"w": torch.ones(1)}), "state_dict"),
        (lambda: Engine(float, device="gpu"), "unknown"),
        (lambda: Every(steps=1, epochs=1), "exactly one"),
        (lambda: Every(steps=0), "1 or more"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_a_run_too_short_to_validate_says_so():
    with pytest.warns(UserWarning, match="before its first validation"):
        Engine(float).fit([1, 2, 3], steps=2, evals={"val": Eval([1], float)})


def test_modes():
    run, modes = job(), set()
    teacher = nn.Linear(1, 1).eval()
    run.model[1].eval()

    def look(where):
        modes.add((where, run.model.training, run.model[1].training, teacher.training))

    state = {"model": run.model, "optimizer": run.optimizer, "teacher": teacher}
    trainer = Engine(lambda batch: look("train"), state=state)
    trainer.fit([0], epochs=2, evals={"val": Eval([0], lambda batch: look("val"))})
    assert modes == {("train", True, False, False), ("val", False, False, False)}
    run.model.eval()  # As from_pretrained leaves a model.
    trainer.fit([0], epochs=1)
    assert run.model[2].training


def test_batches_of_any_shape_move_to_the_device():
    transformers = pytest.importorskip("transformers")

    @dataclasses.dataclass(frozen=True)
    class Box:
        x: torch.Tensor

    one, pair = torch.ones(3), collections.namedtuple("Pair", "a b")
    batch = {
        "p": pair(one, "text"),
        "l": [Box(one)],
        "hf": transformers.BatchEncoding({"ids": one}),
    }
    got = []
    Engine(got.append, device="meta").fit([batch], steps=1)
    (moved,) = got
    assert [t.is_meta for t in (moved["p"].a, moved["l"][0].x, moved["hf"].ids)] == [True] * 3
    assert moved["p"].b == "text"
    assert batch["hf"].ids.is_cpu
    assert map_tensors(batch, lambda tensor: tensor) is batch


@pytest.mark.parametrize(
    "batch",
    [
        torch.ones(5, 2),
        {"name": "x", "x": torch.ones(5)},
        (("a",) * 5, torch.ones(5, 2)),
        [[torch.ones(5, 2), torch.ones(5, 2)]],
        ([torch.ones(3, 8, 8)] * 5, [{"boxes": torch.ones(2, 4)}] * 5),
        [{"x": torch.ones(9)}] * 5,
        ["text"] * 5,
    ],
)
def test_the_size_of_a_batch(batch):
    assert size_of(batch) == 5


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_auto_falls_back_to_the_cpu_and_says_so(caplog):
    Engine(float, device="auto").fit([1], steps=1)
    assert "uses the CPU" in caplog.text
