import math

import pytest
import torch

from tests.support import cases, job, read_log, scripted
from trainbus import (
    Checkpoints,
    EarlyStopping,
    Engine,
    Every,
    JsonlLog,
    Monitor,
    StopOnNonFinite,
    TimeLimit,
    replay,
)


def history(values):
    return [{"val/x": value} for value in values]


@cases("early_stop")
def test_recorded_decisions(case):
    monitor = Monitor("val/x", case["mode"], min_delta=case["min_delta"])
    stopper = EarlyStopping(
        monitor, **{k: case[k] for k in ("patience", "check_finite", "interval")}
    )
    trainer, evals = scripted(history(case["values"]))
    result = trainer.attach(stopper).fit([0], epochs=len(case["values"]), evals=evals)
    assert (None if result.reason == "finished" else result.step) == case["stops_after"]
    assert stopper.best == float(case["best"])


@pytest.mark.parametrize(("mode", "sign"), [("max", 1), ("min", -1)])
def test_min_delta_is_symmetric(mode, sign):
    trainer, evals = scripted(history(sign * x for x in (0.5, 0.45, 0.55, 0.9)))
    trainer.attach(EarlyStopping(Monitor("val/x", mode, min_delta=0.1), patience=2))
    assert trainer.fit([0], epochs=4, evals=evals).step == 3


@pytest.mark.parametrize(("patience", "step"), [(2, 15), (4, 20)])
def test_each_validation_counts_once_and_stops_mid_epoch(patience, step):
    trainer, evals = scripted(history([1] * 20))
    stopper = EarlyStopping(Monitor("val/x", "min"), patience=patience)
    result = trainer.attach(stopper).fit([0] * 10, steps=20, evals=evals, eval_every=Every(steps=5))
    assert (result.step, stopper.state_dict()["seen"]) == (step, step // 5)


def test_a_training_metric_is_watched_once_an_epoch():
    trainer, _ = scripted([{"train/loss": x} for x in (9, 1, 1, 9, 5, 5, 5, 5)])
    trainer.attach(EarlyStopping(Monitor("train/loss", "min"), patience=2))
    assert trainer.fit([0, 0], epochs=4).epoch == 3


def test_a_misspelt_metric_fails_at_the_first_validation():
    trainer, evals = scripted([{"val/loss": 1, "val/acc": 1}])
    trainer.attach(EarlyStopping(Monitor("val/los", "min")))
    with pytest.raises(ValueError, match=r"Did you mean 'val/loss'.*'val/acc'"):
        trainer.fit([0], epochs=9, evals=evals)


def test_a_monitor_without_its_split_fails_before_the_first_step():
    trainer = Engine(pytest.fail).attach(EarlyStopping(Monitor("val/loss", "min")))
    with pytest.raises(ValueError, match="evals="):
        trainer.fit(["stepped"], epochs=1)


def test_a_nan_loss_is_logged_stops_the_run_and_displaces_nothing(tmp_path):
    run = job()
    data = list(run.data)
    data[2][0][0, 0] = math.nan
    saver = Checkpoints(tmp_path, every=Every(steps=1), keep=1)
    run.trainer.attach(saver, StopOnNonFinite(), JsonlLog(tmp_path / "log", every=Every(steps=1)))
    result = run.trainer.fit(data, epochs=2)
    assert result.step == 3 and result.reason.startswith("diverged: model.")
    assert result.reason.endswith("(train/loss was nan at step 3)")
    assert read_log(tmp_path / "log")[-1]["train/loss"] == "nan"
    assert saver.latest().step == 2
    assert torch.isfinite(saver.latest().load()["state"]["model"]["0.weight"]).all()


def test_a_time_limit_is_not_final(tmp_path):
    for step in (1, 2):
        run, saver = job(), Checkpoints(tmp_path)
        result = run.trainer.attach(saver, TimeLimit(0)).fit(
            run.data, epochs=1, resume=saver.latest()
        )
        assert (result.step, result.reason) == (step, "time limit of 0 s")


def test_replay_tells_when_a_patience_would_have_stopped(tmp_path):
    trainer, evals = scripted(history([3, 2, 2, "nan", 2, 1, 1]))
    trainer.attach(JsonlLog(tmp_path / "log.jsonl")).fit([0], epochs=7, evals=evals)
    stoppers = [
        EarlyStopping(Monitor("val/x", "min"), patience=n, check_finite=False) for n in (3, 4)
    ]
    stopped = replay(tmp_path, stoppers[0], Checkpoints(tmp_path / "unused", every=Every(epochs=4)))
    assert (stopped.epoch, [step for step, _ in stopped.commands]) == (5, [4, 5])
    assert "early stop" in stopped.reason
    assert not (tmp_path / "unused").exists()
    assert replay(tmp_path / "log.jsonl", stoppers[1]).reason is None


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Monitor("acc", "max"), "val/acc"),
        (lambda: Monitor("val/acc", "high"), "'min' or 'max'"),
        (lambda: Monitor("val/acc", "max", min_delta=-1), "0 or more"),
        (lambda: EarlyStopping("val/acc"), r"Monitor\('val/acc'"),
        (lambda: EarlyStopping(Monitor("val/a", "max"), patience=1.5), "whole number"),
        (lambda: TimeLimit("1h"), "number"),
    ],
)
def test_a_bad_argument_is_refused_with_the_remedy(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
