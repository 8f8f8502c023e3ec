"""After a signal the run makes one more step, which leaves no trace but a check of the resume."""

import json
import signal

import pytest
import torch
from torch import nn

from tests.support import At, StopAt, assert_same, job, read_log, state_of
from trainbus import (
    Backprop,
    Engine,
    EpochEnd,
    Every,
    IterEnd,
    Log,
    Repeat,
    ResumeWarning,
    RunEnd,
    RunFolder,
    WarmupCosine,
    verify_resume,
)

VERIFIED = {"steps": 1, "complete": True, "difference": None}


def fit(run, folder, signal_at=None, number=signal.SIGTERM, **options):
    """Returns the `RunEnd`."""
    ends = []
    run.folder = RunFolder(
        folder, progress=False, report=False, save_every=None, log_every=Every(steps=1)
    )
    run.trainer.attach(At(signal_at, lambda: signal.raise_signal(number)), run.folder)
    run.trainer.on(RunEnd)(lambda event: ends.append(event))
    try:
        run.trainer.fit(run.data, resume=run.folder.latest(), **(options or {"epochs": 2}))
    except (SystemExit, KeyboardInterrupt):
        assert signal_at
    return ends[0]


def verdicts(folder):
    attempts = json.loads((folder / "run.json").read_text())["attempts"]
    return [attempt.get("verified") for attempt in attempts[1:]]


def build(**options):
    run = job(**options)
    run.trainer.attach(WarmupCosine(warmup_steps=2))
    return run


@pytest.mark.parametrize(
    "options",
    [{"accumulate": 4, "clip_norm": 0.5}, {"ema": 0.5}, {"precision": "fp16"}],
    ids=str,
)
def test_the_step_leaves_no_trace_and_the_resume_is_verified(options, tmp_path):
    stopped, signalled, whole = (tmp_path / name for name in "abc")
    (plain := build(**options)).trainer.attach(StopAt(1))
    assert fit(plain, stopped).witness is None
    stream = torch.get_rng_state()
    end = fit(run := build(**options), signalled, signal_at=1)
    assert end.witness and end.step == run.trainer.step == run.folder.latest().step == 1
    assert_same((state_of(run), torch.get_rng_state()), (state_of(plain), stream))

    fit(resumed := build(start=1, **options), signalled)
    fit(unbroken := build(**options), whole)
    assert_same(state_of(resumed), state_of(unbroken))
    assert verdicts(signalled) == [VERIFIED]


def test_no_handler_and_no_file_hears_of_the_step(tmp_path):
    run, heard, calls = job(), [], []

    def loss(batch):
        calls.append(run.trainer.step)
        run.trainer.emit(Log({"note": float(run.trainer.step)}))
        return run.loss(batch)

    run.trainer = Engine(Backprop(run.model, run.optimizer, loss))
    for kind in (IterEnd, Log):
        run.trainer.on(kind)(lambda event: heard.append(type(event)))
    fit(run, tmp_path, signal_at=2)
    assert calls == [0, 1, 2] and heard.count(IterEnd) == heard.count(Log) == 2
    assert max(row["step"] for row in read_log(tmp_path / "log.jsonl")) == 2


def with_an_unsaved_count(name="loss"):
    run, calls = job(), []

    def loss(batch):
        calls.append(1)
        value = run.loss(batch)
        return {"loss": value, name: value * len(calls)}

    run.trainer = Engine(Backprop(run.model, run.optimizer, loss))
    return run


def test_state_that_is_not_saved_is_warned_of_and_recorded(tmp_path):
    fit(with_an_unsaved_count(), tmp_path, signal_at=3)
    with pytest.warns(ResumeWarning, match="step 3 first differs at step 4, where train/loss was"):
        fit(with_an_unsaved_count(), tmp_path)
    (verdict,) = verdicts(tmp_path)
    difference = verdict["difference"]
    assert difference["before"] == pytest.approx(4 * difference["now"]) and not verdict["steps"]


def test_a_metric_that_is_named_as_a_time_may_differ(tmp_path):
    fit(with_an_unsaved_count("time/forward"), tmp_path, signal_at=3)
    fit(with_an_unsaved_count("time/forward"), tmp_path)
    assert verdicts(tmp_path) == [VERIFIED]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_each_of_several_resumes_is_verified_also_across_a_repeated_loader(number, tmp_path):
    for signal_at in (5, 6, 7, None):
        run = job()
        run.data = Repeat(run.data)
        fit(run, tmp_path, signal_at, number, steps=9)
    assert verdicts(tmp_path) == [VERIFIED] * 3


@pytest.mark.parametrize(
    ("signal_at", "number"), [(3, signal.SIGINT), (6, signal.SIGTERM), (12, signal.SIGTERM)]
)
def test_there_is_no_such_step_after_ctrl_c_or_at_an_end(signal_at, number, tmp_path):
    assert fit(job(), tmp_path, signal_at, number).witness is None
    assert fit(job(), tmp_path).step == 12


def test_an_error_in_the_step_does_not_spoil_the_stop(tmp_path):
    run = job()
    run.model.register_forward_hook(lambda *_: 1 / 0 if run.trainer.step == 2 else None)
    end = fit(run, tmp_path, signal_at=2)
    assert (end.witness, end.failed, end.reason) == (None, False, "received SIGTERM")
    assert_same(run.model.state_dict(), run.folder.latest().load()["state"]["model"])


def test_a_damaged_file_of_the_steps_numbers_is_passed_over(tmp_path):
    fit(job(), tmp_path, signal_at=2)
    (tmp_path / "checkpoints/.witness.json").write_text('{"step": 2, "metr')
    assert fit(job(), tmp_path).step == 12


def test_a_new_run_in_the_folder_is_not_compared_with_the_old_ones_step(tmp_path):
    fit(job(), tmp_path, signal_at=2)
    for path in tmp_path.glob("checkpoints/*.pt"):
        path.unlink()
    (other := job(start=1)).trainer.attach(StopAt(2))
    fit(other, tmp_path)
    assert fit(job(start=1), tmp_path).step == 12


class Annealed:
    """A weight on the loss, which each epoch's end lowers."""

    value = 1.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.parametrize("is_saved", [True, False])
def test_verify_resume_finds_what_changes_only_at_the_end_of_a_long_epoch(is_saved):
    def annealed():
        torch.manual_seed(0)
        model, weight = nn.Linear(1, 1), Annealed()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = Backprop(model, optimizer, lambda x: weight.value * model(x).square().mean())
        trainer = Engine(step, state={"weight": weight} if is_saved else None)
        trainer.on(EpochEnd)(lambda event: setattr(weight, "value", weight.value / 2))
        return trainer, list(torch.randn(100, 2, 1))

    if is_saved:
        verify_resume(annealed)
    else:
        with pytest.raises(AssertionError, match="Stopped at step 3 and resumed"):
            verify_resume(annealed)


def test_a_step_of_ones_own_is_never_called_for_a_witness(tmp_path):
    run, calls = job(), []
    inner = Backprop(run.model, run.optimizer, run.loss)
    run.trainer = Engine(lambda batch: calls.append(1) or inner(batch), state={"main": inner})
    assert fit(run, tmp_path, signal_at=2).witness is None and len(calls) == 2
