import pytest
import torch
from torch import nn

from engine import (
    Backprop,
    Engine,
    EpochEnd,
    Every,
    ResumeWarning,
)
from sinks import Checkpoints, TorchScheduler, WarmupCosine
from tests.support import StopAt, assert_resumes, job


def test_a_parameter_outside_the_model_is_saved(tmp_path):
    def build():
        run, scale = job(), nn.Parameter(torch.ones(()))
        run.optimizer.add_param_group({"params": [scale]})
        run.trainer = Engine(Backprop(run.model, run.optimizer, lambda b: run.loss(b) * scale**2))
        return run

    assert_resumes(build, tmp_path)


def test_gradual_unfreezing_resumes(tmp_path):
    def build():
        run = job()
        run.model[:2].requires_grad_(False)
        run.optimizer = torch.optim.Adam(run.model[3].parameters())
        run.trainer = Engine(Backprop(run.model, run.optimizer, run.loss)).attach(WarmupCosine())

        @run.trainer.on(EpochEnd)
        def unfreeze(event):
            if event.epoch < 3:
                layer = run.model[2 - event.epoch].requires_grad_(True)
                run.optimizer.add_param_group({"params": layer.parameters(), "lr": 0.1})

        return run

    assert_resumes(build, tmp_path)


def test_a_rate_changed_in_the_script_is_pointed_out(tmp_path):
    run, saver = job(), Checkpoints(tmp_path)
    run.trainer.attach(saver).fit(run.data, steps=1)
    run.optimizer.param_groups[0]["lr"] = 0.5
    with pytest.warns(ResumeWarning, match="the saved rate holds"):
        run.trainer.fit(run.data, steps=2, resume=saver.latest())


def test_an_edited_optimizer_setting_is_named_at_every_resume(tmp_path):
    def fit(epochs, decay):
        run, saver = job(), Checkpoints(tmp_path)
        run.optimizer.param_groups[0]["weight_decay"] = decay
        trainer = Engine(Backprop(run.model, run.optimizer, run.loss)).attach(saver)
        trainer.fit(run.data, epochs=epochs, resume=saver.latest())

    fit(1, 0.1)
    for epochs in (2, 3):
        with pytest.warns(ResumeWarning, match="weight_decay=0.5, but the saved 0.1 holds"):
            fit(epochs, 0.5)


@pytest.mark.filterwarnings("error")
def test_a_setting_that_the_run_moves_itself_is_no_edit(tmp_path):
    for stop in (3, None):
        run, saver = job(), Checkpoints(tmp_path)
        cycle = torch.optim.lr_scheduler.OneCycleLR(run.optimizer, 0.1, total_steps=20)
        trainer = Engine(Backprop(run.model, run.optimizer, run.loss))
        trainer.attach(saver, StopAt(stop), TorchScheduler(cycle, Every(steps=1)))
        result = trainer.fit(run.data, epochs=1, resume=saver.latest())
    assert result.step == 6 and run.optimizer.param_groups[0]["betas"][0] < 0.9
