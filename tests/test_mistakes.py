"""Mistakes that would otherwise give a wrong result in silence."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from engine import Backprop, Engine, Eval, Every, ResumeWarning
from sinks import Checkpoints, JsonlLog, MetricLog, RunFolder, TorchScheduler, replay
from tests.support import StopAt, job


def by_hand(run):
    def step(batch):
        run.optimizer.zero_grad()
        (loss := run.loss(batch)).backward()
        run.optimizer.step()
        return loss

    return step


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


def test_a_loss_in_place_of_a_step_warns_and_a_real_step_does_not():
    run = job()
    with pytest.warns(UserWarning, match="does not call backward"):
        Engine(run.loss).fit(run.data, steps=2)
    with warnings.catch_warnings(action="error"):
        Engine(by_hand(run)).fit(run.data, steps=2)


def test_an_optimizer_left_out_of_state(tmp_path):
    run = job()
    trainer = Engine(by_hand(run), state={"model": run.model}).attach(Checkpoints(tmp_path))
    with pytest.raises(ValueError, match="can undo only"):
        trainer.fit(run.data, steps=2, dry_run=True)
    assert not run.optimizer.state
    with pytest.warns(UserWarning, match="will hold no optimizer"):
        trainer.fit(run.data, steps=2)


@pytest.mark.parametrize("output", [torch.ones(4, 3), torch.ones(4) > 0], ids=["logits", "hits"])
def test_what_is_no_loss_is_not_reported_as_one(output):
    with pytest.raises(TypeError, match="Name what it measures"):
        job().trainer.evaluate({"val": Eval([0], lambda _: output)})


def test_methods_that_would_never_run_are_refused():
    class PlainFlush:
        async def on_iter_end(self, event): ...
        def flush(self): ...

    class NoWriter:
        def on_iter_end(self, event): ...
        async def flush(self): ...

    class PlainWrite(MetricLog):
        def write(self, rows): ...

    for kind in (PlainFlush, NoWriter):
        with pytest.raises(TypeError, match="flush would never be called"):
            job().trainer.attach(kind())
    with pytest.raises(TypeError, match="async def write"):
        PlainWrite()


def test_a_criterion_is_not_a_loss_of_the_batch():
    run = job()
    with pytest.raises(TypeError, match="function of the batch"):
        Backprop(run.model, run.optimizer, F.cross_entropy)


def test_a_run_folder_keeps_the_files_that_it_finds_and_a_replay_writes_none(tmp_path):
    for name in ("run.json", "report.html"):
        (tmp_path / name).write_text("mine")
    run = job()
    run.trainer.attach(RunFolder(tmp_path, report=False)).fit(run.data, steps=1)
    assert [path.read_text() for path in tmp_path.glob("*.old")] == ["mine", "mine"]
    assert replay(tmp_path, JsonlLog(tmp_path / "again")).step == 1
    assert not (tmp_path / "again").exists()
