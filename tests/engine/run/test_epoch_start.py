"""What an `EpochStart` handler sets is back after a resume, or a roll-back, in mid-epoch."""

import random

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import Noisy, Once, StopAt, assert_resumes, job
from trainbus import Checkpoints, EpochStart, Every, Log, Rollback, Stop, WarmupCosine


class Scaled(Noisy):
    scale = 1.0

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * self.scale, y


class Stages:
    def __init__(self, dataset):
        self.dataset, self.stage = dataset, 0

    def on_epoch_start(self, event):
        self.stage += 1
        self.dataset.scale = self.stage + random.random() + event.step

    def state_dict(self):
        return {"stage": self.stage}

    def load_state_dict(self, state):
        self.stage = state["stage"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_setting_made_from_state_and_random_numbers_is_back(workers, tmp_path):
    def build():
        run = job(data=DataLoader(Scaled(), 4, True, num_workers=workers))
        run.trainer.attach(Stages(run.data.dataset))
        return run

    assert_resumes(build, tmp_path, stops=(3, 6, 8, 10))


def test_what_the_handler_does_to_saved_state_is_not_done_twice(tmp_path):
    def build():
        run = job()
        run.trainer.attach(WarmupCosine(warmup_steps=2))
        added = torch.nn.Parameter(torch.ones(2))
        run.model.register_parameter("added", added)

        @run.trainer.on(EpochStart)
        def shrink_and_perturb(event):
            with torch.no_grad():
                run.model[0].weight.mul_(0.9).add_(torch.rand(()) / 100)
            run.optimizer.param_groups[0]["weight_decay"] += 0.01
            if event.epoch == 2:
                run.optimizer.add_param_group({"params": [added]})

        return run

    assert_resumes(build, tmp_path, stops=(3, 8, 10))


def test_only_def_handlers_are_called_again_and_their_commands_are_ignored(tmp_path):
    def fit(stop, answer=None):
        run, saver = job(), Checkpoints(tmp_path)

        @run.trainer.on(EpochStart)
        def decide(event):
            heard.append(("def", event.epoch, event.step, run.trainer.step))
            run.trainer.emit(Log({"stage": 1}))
            return answer

        @run.trainer.on(EpochStart)
        async def write(event):
            written.append(event.epoch)

        return run.trainer.attach(saver, StopAt(stop)).fit(
            run.data, epochs=2, resume=saver.latest()
        )

    heard, written = [], []
    fit(8)
    assert fit(None, Stop("again")).reason == "finished"
    assert heard == [("def", 1, 0, 0), ("def", 2, 6, 6), ("def", 2, 6, 6)] and written == [1, 2]


def test_a_roll_back_into_an_earlier_epoch_gets_that_epochs_setting(tmp_path):
    run, scales = job(data=DataLoader(Scaled(), 4)), {}
    dataset = run.data.dataset
    run.trainer.on(EpochStart)(lambda event: setattr(dataset, "scale", event.epoch))
    run.trainer.bus.iter_end.connect(lambda event: scales.update({event.step: dataset.scale}))
    run.trainer.attach(Checkpoints(tmp_path, every=Every(steps=2), keep=None))
    run.trainer.attach(Once(at7=Rollback(5, 5))).fit(run.data, epochs=2)
    assert scales == {step: 1 + (step > 5) for step in range(1, 12)}
