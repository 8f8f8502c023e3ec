import copy

import pytest
import schedulefree
import torch
from torch import nn

from tests.support import assert_same, job
from trainbus import Backprop, Checkpoints, Engine, Eval, Monitor, ResumeWarning, ValEnd


class Attention(nn.Linear):
    """Not torch's own, so it may read its mode."""


def train(model):
    optimizer = torch.optim.SGD(model.parameters())
    Engine(Backprop(model, optimizer, lambda x: model(x).sum())).fit([torch.randn(2, 2)], steps=2)


@pytest.mark.parametrize("inner", [nn.Dropout(0.1), nn.BatchNorm1d(2), Attention(2, 2)])
def test_a_network_trained_in_eval_mode_is_named(inner):
    backbone = nn.Sequential(nn.Linear(2, 2), inner).eval()
    with pytest.warns(UserWarning, match=r"model.0.1 is being trained in eval.*model.train\(\)"):
        train(nn.Sequential(nn.Sequential(nn.Linear(2, 2), backbone)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "part",
    [
        nn.BatchNorm1d(2),
        nn.Dropout(),
        nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Dropout(0.0)),
        nn.Sequential(nn.Linear(2, 2), nn.Dropout()).requires_grad_(False),
    ],
)
def test_eval_mode_that_is_meant_or_changes_nothing_stays_and_is_not_named(part):
    train(nn.Sequential(part.eval(), nn.Linear(2, 1)))
    assert not part.training


def test_a_mode_edited_in_the_script_holds_and_is_named(tmp_path):
    run, saver = job(), Checkpoints(tmp_path)
    run.trainer.attach(saver).fit(run.data, steps=2)
    run = job()
    run.model[1].eval()
    with pytest.warns(ResumeWarning, match="model.1 is built in another mode, which is kept"):
        run.trainer.fit(run.data, steps=4, resume=saver.latest())
    assert run.model[1].num_batches_tracked == 2


def schedule_free():
    run = job()
    run.optimizer = schedulefree.AdamWScheduleFree(run.model.parameters(), lr=0.1)
    run.trainer = Engine(Backprop(run.model, run.optimizer, run.loss))
    return run


def test_an_optimizer_goes_back_to_its_own_mode_however_validation_ends():
    run = schedule_free()
    with pytest.raises(ZeroDivisionError):
        run.trainer.fit(run.data, epochs=1, evals={"val": Eval([0], lambda n: 1 / n)})
    assert run.optimizer.param_groups[0]["train_mode"]
    run.optimizer.eval()
    run.trainer.evaluate(run.evals)
    assert not run.optimizer.param_groups[0]["train_mode"]


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_has_the_average_that_was_scored(weights_only, tmp_path):
    run, seen, scored = schedule_free(), [], {}
    saver = Checkpoints(tmp_path, best=Monitor("val/loss", "min"), best_weights_only=weights_only)

    def score(batch):
        seen.append(copy.deepcopy(run.model.state_dict()))
        return run.loss(batch)

    run.trainer.attach(saver).on(ValEnd)(lambda event: scored.update({event.step: seen[-1]}))
    run.trainer.fit(run.data, steps=14, evals={"val": Eval(run.data, score)})
    fresh = job().model
    saver.best().load_into(fresh)
    assert_same(fresh.state_dict(), scored[saver.best().step])
    saver.latest().load_into(fresh)
    run.optimizer.eval()
    assert_same(fresh.state_dict(), run.model.state_dict())
