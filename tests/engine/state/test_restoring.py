import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.support import StopAt, assert_resumes, assert_same, job, read_log
from trainbus import (
    Backprop,
    Checkpoints,
    Engine,
    EpochEnd,
    Every,
    ResumeWarning,
    TorchScheduler,
    WarmupCosine,
)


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


def test_a_rate_changed_between_two_fits_applies(tmp_path):
    run, saver = job(), Checkpoints(tmp_path)
    run.trainer.attach(saver).fit(run.data, steps=1)
    run.optimizer.param_groups[0]["lr"] = 0.5
    run.trainer.fit(run.data, steps=2, resume=saver.latest())
    assert run.optimizer.param_groups[0]["lr"] == 0.5


def test_an_edited_optimizer_setting_applies_and_is_journalled_once(tmp_path):
    def fit(epochs, decay):
        run, saver = job(), Checkpoints(tmp_path)
        run.optimizer.param_groups[0]["weight_decay"] = decay
        trainer = Engine(Backprop(run.model, run.optimizer, run.loss)).attach(saver)
        trainer.fit(run.data, epochs=epochs, resume=saver.latest())
        return run.optimizer.param_groups[0]["weight_decay"]

    assert [fit(1, 0.1), fit(2, 0.5), fit(3, 0.5)] == [0.1, 0.5, 0.5]
    (entry,) = read_log(tmp_path / "journal.jsonl")
    assert entry["text"] == "weight_decay of optimizer goes from 0.1 to 0.5"


@pytest.mark.filterwarnings("error")
def test_a_setting_that_the_run_moves_itself_is_no_edit(tmp_path):
    for stop in (3, None):
        run, saver = job(), Checkpoints(tmp_path)
        cycle = torch.optim.lr_scheduler.OneCycleLR(run.optimizer, 0.1, total_steps=20)
        trainer = Engine(Backprop(run.model, run.optimizer, run.loss))
        trainer.attach(saver, StopAt(stop), TorchScheduler(cycle, Every(steps=1)))
        result = trainer.fit(run.data, epochs=1, resume=saver.latest())
    assert result.step == 6 and run.optimizer.param_groups[0]["betas"][0] < 0.9


def resumed(folder, change):
    """Trains a job of two groups for 4 steps, and then to step 8 with `change` made to them."""
    for steps, edit in ((4, lambda groups: groups), (8, change)):
        run, saver = job(), Checkpoints(folder)
        groups = [
            {"params": [*run.model[0].parameters()], "weight_decay": 0.5},
            {"params": [*run.model[3].parameters()], "lr": 0.1},
        ]
        optimizer = torch.optim.AdamW(edit(groups))
        run.model[1].requires_grad_(False)
        trainer = Engine(Backprop(run.model, optimizer, run.loss)).attach(saver)
        trainer.fit(run.data, steps=steps, resume=saver.latest())
    return run.model.state_dict()


def test_groups_in_another_order_resume_exactly(tmp_path):
    assert_same(resumed(tmp_path / "b", lambda g: g[::-1]), resumed(tmp_path / "a", list))


def test_a_parameter_moved_to_another_group_is_named_and_the_saved_groups_hold(tmp_path):
    def move(groups):
        groups[1]["params"].append(groups[0]["params"].pop())
        return groups

    with pytest.warns(ResumeWarning, match="optimizer had other groups"):
        assert_same(resumed(tmp_path / "b", move), resumed(tmp_path / "a", list))


def test_an_optimizer_over_other_parameters_is_refused(tmp_path):
    def fit(name):
        run, saver = job(), Checkpoints(tmp_path)
        run.model.requires_grad_(False)
        optimizer = torch.optim.Adam([run.model.get_parameter(name).requires_grad_()])
        trainer = Engine(Backprop(run.model, optimizer, run.loss)).attach(saver)
        trainer.fit(run.data, steps=1, resume=saver.latest())

    fit("1.bias")
    with pytest.raises(ValueError, match="trained model.1.bias there and model.1.weight here"):
        fit("1.weight")


def test_a_parameter_added_after_the_engine_was_built_is_saved(tmp_path):
    def build():
        run, scale = job(), nn.Parameter(torch.ones(()))
        run.trainer = Engine(Backprop(run.model, run.optimizer, lambda b: run.loss(b) * scale**2))
        run.optimizer.add_param_group({"params": [scale]})
        return run

    assert_resumes(build, tmp_path)


def test_a_buffer_that_the_script_builds_in_another_size_is_refused(tmp_path):
    def fit(size):
        run, saver = job(), Checkpoints(tmp_path)
        run.model.register_buffer("queue", torch.zeros(size))
        trainer = Engine(Backprop(run.model, run.optimizer, run.loss)).attach(saver)
        trainer.fit(run.data, steps=1, resume=saver.latest())

    fit(4)
    with pytest.raises(ValueError, match=r"model.queue is \(4,\) there and \(8,\) here"):
        fit(8)


SCHEDULERS = {
    "T_max=9": lambda o, n: lr_scheduler.CosineAnnealingLR(o, n),
    r"milestones=Counter\({9: 1}\)": lambda o, n: lr_scheduler.MultiStepLR(o, [n]),
    "_schedulers.1.total_iters=9": lambda o, n: lr_scheduler.SequentialLR(
        o, [lr_scheduler.ConstantLR(o), lr_scheduler.LinearLR(o, total_iters=n)], [2]
    ),
}


@pytest.mark.parametrize("words", SCHEDULERS)
@pytest.mark.parametrize("where", ["attached", "state"])
def test_an_edited_scheduler_is_journalled_once(words, where, tmp_path):
    def fit(steps, length):
        run, saver = job(), Checkpoints(tmp_path)
        scheduler, main = SCHEDULERS[words](run.optimizer, length), run.trainer._config.step
        if where == "attached":
            trainer = Engine(main).attach(TorchScheduler(scheduler, Every(steps=1)))
        else:
            state = {"main": main, "scheduler": scheduler}
            trainer = Engine(lambda batch: (main(batch), scheduler.step())[0], state=state)
        trainer.attach(saver).fit(run.data, steps=steps, resume=saver.latest())

    fit(1, 4)
    fit(3, 4)
    for steps in (4, 5):
        fit(steps, 9)
    (entry,) = read_log(tmp_path / "journal.jsonl")
    name, _, value = words.partition("=")
    assert re.search(f"{name} of .*LR goes from .* to {value}", entry["text"])


def test_an_optimizer_that_cannot_be_saved_is_refused_by_name(tmp_path):
    run = job()
    bare = SimpleNamespace(param_groups=run.optimizer.param_groups, step=list, zero_grad=list)
    trainer = Engine(Backprop(run.model, bare, run.loss))
    assert trainer.fit(run.data, steps=1).step == 1
    with pytest.raises(TypeError, match="Cannot save optimizer: .* needs the methods state_dict"):
        trainer.attach(Checkpoints(tmp_path)).fit(run.data, steps=1)
