"""Jobs that change themselves as they go, or keep state in unusual places."""

import json
import math
import pickle
import random
import signal

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from engine import (
    Backprop,
    Engine,
    EpochEnd,
    Eval,
    Every,
    IterEnd,
    Mean,
    ResumeWarning,
    SinkError,
    Stop,
)
from sinks import Checkpoints, JsonlLog, RunFolder, StopOnSignal, WarmupCosine
from tests.support import Noisy, StopAt, assert_same, job, read_log, state_of


def assert_resumes(build, folder, stops=(3, 6, 8, 12)):
    def fit(name, stop):
        run, saver = build(), Checkpoints(folder / name)
        run.trainer.attach(saver, StopAt(stop)).fit(run.data, epochs=3, resume=saver.latest())
        return state_of(run)

    for stop in stops:
        fit("b", stop)
    assert_same(fit("b", None), fit("a", None))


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


class Counting:
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 22

    def __iter__(self):
        self.passes += 1
        yield from random.Random(self.passes).sample(range(22), 22)


class Saved(Counting):
    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


def test_a_samplers_own_state_is_saved_or_missed_aloud(tmp_path):
    assert_resumes(lambda: job(data=DataLoader(Noisy(), 4, sampler=Saved())), tmp_path / "s")
    with pytest.raises(ResumeWarning, match="not as the run left it"):
        assert_resumes(lambda: job(data=DataLoader(Noisy(), 4, sampler=Counting())), tmp_path, [6])


def test_a_step_may_pop_from_its_batch(tmp_path):
    def build():
        run = job()
        run.data = [{"x": x, "y": y} for x, y in run.data]
        run.data = type("Fresh", (), {"__iter__": lambda _, d=run.data: map(dict, d)})()
        run.trainer = Engine(
            Backprop(run.model, run.optimizer, lambda b: run.loss((b["x"], b.pop("y"))))
        )
        return run

    assert_resumes(build, tmp_path)


def test_a_hidden_backprop_with_an_unsaved_optimizer_is_refused(tmp_path):
    run = job()
    step = Backprop(run.model, run.optimizer, run.loss)
    trainer = Engine(lambda batch: step(batch), state={"model": run.model})
    trainer.fit(run.data, steps=1)
    with pytest.raises(ValueError, match="state="):
        trainer.attach(Checkpoints(tmp_path)).fit(run.data, steps=1)


def test_a_parameter_that_is_infinite_on_purpose_ruins_nothing(tmp_path):
    run, saver = job(), Checkpoints(tmp_path)
    run.model.transitions = nn.Parameter(torch.tensor([0, -math.inf]))
    run.trainer.attach(saver).fit(run.data, epochs=1)
    assert saver.latest().step == 6


def test_logs_of_one_name_in_either_order_and_going_back_keeps_the_cut_rows(tmp_path):
    def fit(order, epochs, resume):
        run = job()
        logs = [JsonlLog(tmp_path / f"{n}/log", every=Every(steps=n)) for n in order]
        run.trainer.attach(saver, *logs).fit(run.data, epochs=epochs, resume=resume)

    saver = Checkpoints(tmp_path / "k", keep=None)
    fit([1, 6], 1, None)
    first = saver.latest()
    fit([6, 1], 2, first)
    assert [len(read_log(tmp_path / f"{n}/log")) for n in (1, 6)] == [14, 4]
    with pytest.warns(UserWarning, match="kept as"):
        fit([6, 1], 1, first)
    assert len((tmp_path / "1/log.cut").read_text().strip().splitlines()) == 7


def test_two_signal_handlers_leave_none_behind(tmp_path):
    before, run = signal.getsignal(signal.SIGTERM), job()
    run.trainer.attach(StopOnSignal(), RunFolder(tmp_path, report=False)).fit(run.data, steps=1)
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_later_run_without_the_schedule_has_the_base_rate():
    run = job()
    run.trainer.attach(WarmupCosine()).fit(run.data, epochs=1)
    assert run.optimizer.param_groups[0]["lr"] == 0
    result = Engine(Backprop(run.model, run.optimizer, run.loss)).fit(run.data, steps=1)
    assert run.optimizer.param_groups[0]["lr"] == 0.01
    assert pickle.loads(pickle.dumps(result)).metrics == json.loads(json.dumps(result.metrics))


def test_a_rate_changed_in_the_script_is_pointed_out(tmp_path):
    run, saver = job(), Checkpoints(tmp_path)
    run.trainer.attach(saver).fit(run.data, steps=1)
    run.optimizer.param_groups[0]["lr"] = 0.5
    with pytest.warns(ResumeWarning, match="the saved rate holds"):
        run.trainer.fit(run.data, steps=2, resume=saver.latest())


def test_cadences_by_epoch_on_a_stream_are_pointed_out(tmp_path):
    run = job()
    with pytest.warns(UserWarning, match="If it never ends") as caught:
        run.trainer.attach(Checkpoints(tmp_path)).fit(
            (b for b in run.data), steps=2, evals=run.evals
        )
    assert len(caught) == 2


def test_a_writer_cannot_command():
    trainer = Engine(float)

    @trainer.on(IterEnd)
    async def stop(event):
        return Stop("now")

    with pytest.raises(SinkError, match="only a `def` handler"):
        trainer.fit([1], steps=1)


def test_a_micro_batch_of_no_tokens_adds_nothing():
    model = nn.Linear(1, 1)

    def loss(mask):
        return Mean((model.bias * mask).sum() / mask.sum(), mask.sum())

    before = model.bias.item()
    step = Backprop(model, torch.optim.SGD(model.parameters(), 1.0), loss, accumulate=2)
    Engine(step).fit([torch.zeros(3), torch.ones(3)], epochs=1)
    assert model.bias.item() == pytest.approx(before - 1)


def test_validation_leaves_a_shared_datasets_epoch_alone():
    class Data(list):
        def set_epoch(self, epoch):
            self.epoch = epoch

    data, seen = Data([1, 2]), []
    Engine(lambda batch: seen.append(data.epoch)).fit(
        data, epochs=2, evals={"val": Eval(data, float)}, eval_every=Every(steps=1)
    )
    assert seen == [0, 0, 1, 1]


def test_objects_move_themselves():
    class Graph:
        num_graphs = 4

        def to(self, device):
            return device.type

    got = []
    Engine(got.append, device="meta").fit([(Graph(), pack_sequence([torch.ones(2)]))], steps=1)
    assert (got[0][0], got[0][1].data.is_meta, got[0][1].batch_sizes.is_cpu) == ("meta", True, True)
