"""Tensors of the state come back as the run had them: views, ties and their place in autograd."""

import warnings

import pytest
import torch
from torch import nn

from trainbus import Backprop, Checkpoints, Engine, IterEnd, ResumeWarning, Rollback

DATA = list(torch.randn(4, 8, 4, generator=torch.Generator().manual_seed(0)))


def view(model, kept):
    kept["a"] = torch.ones(6, 4)
    kept["b"] = kept["a"][2:4].t()


def overlapping_views_of_a_huge_tensor(model, kept):
    huge = torch.ones(2**22)
    kept["a"], kept["b"], kept["far"] = huge[10:20], huge[15:30], huge[-4:]


def same_object(model, kept):
    kept["a"] = kept["b"] = torch.ones(3)


def view_of_a_built_tensor(model, kept):
    kept["a"], kept["b"] = kept["built"], kept["built"][1:]


def view_of_a_weight(model, kept):
    kept["a"], kept["b"] = torch.ones(1), model[0].weight.detach()[1]


def view_that_passes_gradients_on(model, kept):
    kept["a"], kept["b"] = torch.ones(1), model[0].weight[1]


def the_weight_itself(model, kept):
    kept["a"], kept["b"] = torch.ones(1), model[0].weight


def tie(model, kept):
    model[1].weight.data = model[0].weight.data
    kept["a"] = kept["b"] = torch.ones(1)


def untie(model, kept):
    kept["twin"].data = kept["twin"].data.clone()
    kept["a"], kept["b"] = kept["built"], kept["twin"]


def expanded(model, kept):
    kept["a"] = torch.ones(3)
    kept["b"] = kept["a"].expand(5, 3)


def parameters(model, kept):
    kept["a"] = nn.Parameter(torch.ones(3), requires_grad=False)
    kept["b"] = torch.ones(3)
    kept["leaf"] = [
        nn.Parameter(torch.ones(3)),
        torch.ones(2, requires_grad=True),
        torch.ones(2, requires_grad=True) * 2,
    ]


CHANGES = [
    view,
    overlapping_views_of_a_huge_tensor,
    same_object,
    view_of_a_built_tensor,
    view_of_a_weight,
    view_that_passes_gradients_on,
    the_weight_itself,
    tie,
    untie,
    expanded,
    parameters,
]


def train(folder, change, epochs, at=2, roll_back=None):
    torch.manual_seed(0)
    model, built = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(4)
    model.register_buffer("wide", torch.ones(2).expand(3, 2))
    kept = {"steps": 0, "built": built, "twin": built[:], "wide": torch.ones(1).expand(3)}
    outside = built[:2]

    def loss(batch):
        kept["steps"] += 1
        if kept["steps"] == at:
            change(model, kept)
        extra = outside.sum() + kept["twin"].sum()
        if "a" in kept:
            kept["a"].mul_(0.9)
            extra = extra + kept["b"].sum()
        return (model(batch) - extra / 10).square().mean()

    step = Backprop(model, torch.optim.SGD(model.parameters(), lr=0.01), loss)
    saver = Checkpoints(folder)
    trainer = Engine(step, state={"kept": kept}).attach(saver)
    once = dict(roll_back or {})
    trainer.on(IterEnd)(lambda event: once.pop(event.step, None))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        trainer.fit(DATA, epochs=epochs, resume=saver.latest())
    assert saver.latest().path.stat().st_size < 100_000
    tensors = [*model.parameters(), kept["a"], kept["b"], *kept.get("leaf", ())]
    flags = [(type(x), x.requires_grad, x.is_leaf, x.stride(), x.tolist()) for x in tensors]
    return flags, [[one is other for one in tensors] for other in tensors]


@pytest.mark.parametrize("change", CHANGES)
def test_a_resumed_run_has_the_unbroken_runs_tensors(change, tmp_path):
    whole = train(tmp_path / "whole", change, 3)
    for epochs in (1, 2):
        train(tmp_path / "resumed", change, epochs)
    assert train(tmp_path / "resumed", change, 3) == whole


@pytest.mark.parametrize("change", CHANGES)
def test_a_roll_back_undoes_what_the_run_has_joined_since(change, tmp_path):
    late = train(tmp_path / "late", change, 3, at=6, roll_back={7: Rollback(5, 5)})
    assert late == train(tmp_path / "early", change, 3, at=6, roll_back={5: Rollback(5, 5)})
