import weakref

import pytest
import torch
from torch import nn

from tests.support import Holder, StopAt, assert_same, job, state_of
from trainbus import Backprop, Checkpoints, Engine, ResumeWarning, RunStart


class Forgetful(Holder):
    def load_state_dict(self, state):
        pass


class Rounding(Holder):
    def load_state_dict(self, state):
        self.value = state["value"].half()


@pytest.mark.parametrize("where", ["state", "subscribers"])
@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (Forgetful, "value has other values"),
        (Rounding, "value is torch.float16, not torch.float32"),
    ],
)
def test_state_that_does_not_come_back_is_named(where, kind, words, tmp_path):
    def fit(value, steps):
        part, saver = kind(torch.tensor(value)), Checkpoints(tmp_path)
        run = job(engine={"state": {"part": part} if where == "state" else {}})
        run.trainer.attach(saver, *[part] * (where == "subscribers"))
        run.trainer.fit(run.data, steps=steps, resume=saver.latest())

    fit(1.0, 2)
    with pytest.warns(
        ResumeWarning, match=f"{'part' if where == 'state' else kind.__name__}.{words}"
    ):
        fit(2.0, 4)


def test_a_handler_that_resets_restored_state_is_named(tmp_path):
    def fit(steps):
        run, saver = job(), Checkpoints(tmp_path)
        run.trainer.attach(saver).on(RunStart)(lambda event: run.model[1].reset_running_stats())
        run.trainer.fit(run.data, steps=steps, resume=saver.latest())

    fit(2)
    with pytest.warns(ResumeWarning, match="model.1.running_mean has other values"):
        fit(4)


def test_a_model_in_another_dtype_is_named_and_its_moments_follow_it(tmp_path):
    def fit(dtype, steps):
        model, saver = nn.Linear(2, 1).to(dtype), Checkpoints(tmp_path)
        adam = torch.optim.Adam(model.parameters())
        trainer = Engine(Backprop(model, adam, lambda x: model(x).sum())).attach(saver)
        trainer.fit([torch.ones(1, 2, dtype=dtype)], steps=steps, resume=saver.latest())
        return adam.state[model.weight]["exp_avg"].dtype

    fit(torch.float32, 1)
    with pytest.warns(ResumeWarning, match="model.weight is torch.float64, not torch.float32"):
        assert fit(torch.float64, 2) is torch.float64


@pytest.mark.parametrize("where", ["state", "subscribers"])
def test_state_that_a_replay_moves_is_put_back_and_named(where, tmp_path):
    def fit(folder, stop):
        games, saver = Holder(0), Checkpoints(tmp_path / folder)
        run = job(engine={"state": {"games": games} if where == "state" else {}})
        batches, out_of_sight = list(run.data), weakref.ref(games)

        class Rollouts:
            def __iter__(self):
                out_of_sight().value += 1
                yield from batches

        run.trainer.attach(saver, StopAt(stop), *[games] * (where == "subscribers"))
        run.trainer.fit(Rollouts(), epochs=3, resume=saver.latest())
        return state_of(run), games.value

    fit("b", 8)
    with pytest.warns(ResumeWarning, match="batches again changed (games|Holder)"):
        assert_same(fit("b", None), fit("a", None))
