import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from engine import Engine, Eval, Mean, ValEnd
from tests.support import job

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
