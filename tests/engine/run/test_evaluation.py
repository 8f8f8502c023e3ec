from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.support import Noisy, StopAt, assert_same, job, seed, state_of
from trainbus import (
    Backprop,
    Checkpoints,
    Draws,
    Engine,
    Eval,
    Every,
    Mean,
    Stop,
    TorchScheduler,
    ValBatch,
    ValEnd,
)
from trainbus._common.trees import first_difference
from trainbus.engine.runtime import rng

VALUES = torch.tensor([0.0, 0, 0, 0, 10])


def evaluate(*arguments, **options):
    return Engine(float).evaluate({"val": Eval(*arguments, **options)})


def test_means_are_over_samples():
    def step(x):
        return {
            "each": x,
            "mean": x.mean(),
            "numpy": x.numpy(),
            "weighed": Mean(x.sum(), 1),
            "hit": x > 0,
        }

    assert evaluate(DataLoader(VALUES, batch_size=2), step) == pytest.approx(
        {"val/each": 2, "val/mean": 2, "val/numpy": 2, "val/weighed": 10 / 3, "val/hit": 0.2}
    )


def test_records_are_scored_and_delivered_apart_from_reused_buffers():
    buffer, seen = torch.zeros(2), []

    def step(x):
        buffer.fill_(x[0])
        return [{"id": each, "n": np.int64(1), "vector": buffer} for each in x]

    val = Eval(DataLoader(range(5), batch_size=2), step, lambda records: {"n": len(records)})
    trainer = Engine(float)
    trainer.on(ValEnd)(seen.append)
    trainer.fit([1], epochs=1, evals={"val": val})
    assert seen[0].metrics == {"val/n": 5}
    assert [(r["id"], r["vector"][0]) for r in seen[0].records["val"]] == [
        (0, 0),
        (1, 0),
        (2, 2),
        (3, 2),
        (4, 4),
    ]


def test_torchmetrics_objects_are_updated_computed_and_reset():
    classification = pytest.importorskip("torchmetrics.classification")
    data = [
        (torch.tensor([1, 1, 0]), torch.tensor([1, 0, 0])),
        (torch.tensor([0]), torch.tensor([1])),
    ]
    metrics = {
        "f1": classification.BinaryF1Score(),
        "recall": classification.MulticlassRecall(2, average=None),
    }
    metrics["f1"].update(torch.ones(9), torch.ones(9))
    scores = evaluate(data, lambda batch: {"f1": batch, "recall": batch}, metrics=metrics)
    assert scores == {"val/f1": 0.5, "val/recall/0": 0.5, "val/recall/1": 0.5}
    with pytest.raises(TypeError, match="metrics="):
        evaluate(data, lambda batch: {"f1": metrics["f1"]})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([], float), "gave no batch"),
        ((float, [1]), r"\(data, step\)"),
        (([1], lambda b: (b, b)), "one dict for each sample"),
        (([1], float, len), "must return records"),
        (([1], lambda b: [{}], len), "must return a mapping"),
    ],
)
def test_a_misused_eval_says_how_to_mend_it(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        evaluate(*arguments)


@pytest.mark.parametrize("output", [torch.ones(4, 3), torch.ones(4) > 0], ids=["logits", "hits"])
def test_what_is_no_loss_is_not_reported_as_one(output):
    with pytest.raises(TypeError, match="Name what it measures"):
        job().trainer.evaluate({"val": Eval([0], lambda _: output)})


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.extractor = nn.Linear(40, 16)
        self.decoder = nn.Sequential(nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3))

    def forward(self, x):
        return self.decoder(self.extractor(x))


def r2gen():
    """The parts of R2Gen's trainer."""
    seed(0)
    model = Captioner()
    groups = [
        {"params": model.extractor.parameters(), "lr": 5e-3},
        {"params": model.decoder.parameters(), "lr": 1e-2},
    ]
    optimizer = torch.optim.Adam(groups, weight_decay=5e-5, amsgrad=True)
    return SimpleNamespace(
        model=model,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.1),
        loss=lambda batch: 9 * F.cross_entropy(model(batch[0]), batch[1]),
        train=DataLoader(Noisy(), 4, shuffle=True),
        splits={"val": DataLoader(Noisy(7), 3), "test": DataLoader(Noisy(5), 3)},
    )


@pytest.mark.parametrize("isolate", [False, True])
def test_r2gens_loop_gives_the_same_bits_unless_validation_is_isolated(isolate):
    plain = r2gen()
    for _ in range(4):
        plain.model.train()
        for batch in plain.train:
            loss = plain.loss(batch)
            plain.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_value_(plain.model.parameters(), 0.1)
            plain.optimizer.step()
        plain.model.eval()
        with torch.no_grad():
            scores = {
                f"{name}/loss": sum(plain.loss(b).item() * len(b[1]) for b in loader)
                / len(loader.dataset)
                for name, loader in plain.splits.items()
            }
        plain.scheduler.step()
    expected = state_of(plain), rng.capture(), scores

    ours = r2gen()
    trainer = Engine(Backprop(ours.model, ours.optimizer, ours.loss, clip_value=0.1))
    trainer.attach(TorchScheduler(ours.scheduler, Every(epochs=1)))
    evals = {name: Eval(data, ours.loss, isolate=isolate) for name, data in ours.splits.items()}
    metrics = trainer.fit(ours.train, epochs=4, evals=evals).metrics
    got = state_of(ours), rng.capture(), {name: metrics[name] for name in scores}
    assert (first_difference(got, expected) is not None) == isolate


class Steady(IterableDataset):
    def __iter__(self):
        data = Noisy(7)
        return zip(data.x, data.y, strict=True)


KEPT = {"num_workers": 1, "persistent_workers": True}
VAL_LOADERS = {
    "plain": lambda: DataLoader(Noisy(7), 3, shuffle=True),
    "generator": lambda: DataLoader(Noisy(7), 3, True, generator=torch.Generator().manual_seed(1)),
    "persistent": lambda: DataLoader(Noisy(7), 3, **KEPT),
    "persistent iterable": lambda: DataLoader(Steady(), 3, **KEPT),
    "draws": lambda: Draws(lambda: (torch.randn(3, 40), torch.randint(3, (3,))), 3),
}


@pytest.mark.parametrize("kind", VAL_LOADERS)
def test_validation_that_is_not_isolated_draws_as_a_plain_loop_does(kind):
    seed(0)
    data = VAL_LOADERS[kind]()
    for _ in range(3):
        list(data)
    expected = rng.capture()
    seed(0)
    Engine(float).fit([1], epochs=3, evals={"val": Eval(VAL_LOADERS[kind](), len, isolate=False)})
    assert_same(rng.capture(), expected)


@pytest.mark.parametrize("kind", VAL_LOADERS)
def test_an_abandoned_validation_that_is_not_isolated_resumes_exactly(kind, tmp_path):
    def fit(folder, stop=None):
        run, saver = job(), Checkpoints(tmp_path / folder)
        evals = {name: Eval(VAL_LOADERS[kind](), run.loss, isolate=False) for name in "ab"}

        @run.trainer.attach(saver, StopAt(stop)).on(ValBatch)
        def abandon(event):
            return Stop("test", False) if (event.step, event.split, event.batch) == stop else None

        run.trainer.fit(
            run.data, epochs=2, evals=evals, eval_every=Every(steps=3), resume=saver.latest()
        )
        return saver.latest().load()

    for stop in [(3, "b", 2), 4, (6, "b", 1), (9, "a", 3)]:
        fit("broken", stop)
    assert_same(fit("broken"), fit("whole"))


def test_a_validation_that_raises_leaves_the_streams_and_its_loader_as_they_were():
    generator = torch.Generator().manual_seed(0)
    shuffled = DataLoader(VALUES, 2, shuffle=True, generator=generator)
    evals = {
        "a": Eval(shuffled, torch.rand_like, isolate=False),
        "b": Eval([1], lambda batch: batch / 0, isolate=False),
    }
    before = rng.capture(), generator.get_state()
    with pytest.raises(ZeroDivisionError):
        Engine(float).evaluate(evals)
    assert_same((rng.capture(), generator.get_state()), before)
