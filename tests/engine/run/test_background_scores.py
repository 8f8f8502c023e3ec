"""`Eval(background=True)` changes nothing but the time."""

import os
import signal
from pathlib import Path

import pytest
import torch

from tests.engine.run.scored_job import build, gated, outcome, wavy
from tests.support import At, Once, StopAt, assert_same, python, read_log, torchrun, until
from trainbus import (
    EarlyStopping,
    EpochEnd,
    Eval,
    Every,
    IterEnd,
    Rollback,
    RollBackOnSpike,
    Stop,
    Waiting,
)
from trainbus.engine.bus import workers
from trainbus.sinks.support import time_spent

JOB = "-m", "tests.engine.run.scored_job"


CASES = {
    "by epoch": ({}, {}),
    "no cadence": ({"save_every": None, "keep_best": 2}, {}),
    "by step": ({"save_every": Every(steps=3)}, {"eval_every": Every(steps=4), "eval_first": True}),
    "rarely": ({"patience": 99}, {"eval_every": Every(epochs=3)}),
}


@pytest.mark.parametrize(("options", "fit"), CASES.values(), ids=CASES)
def test_weights_rows_bests_and_the_stop_are_the_same(options, fit, tmp_path):
    inline = outcome(build(tmp_path / "a", False, **options), **fit)
    assert ("early stop" in inline["end"][1]) == ("patience" not in options)
    assert_same(outcome(build(tmp_path / "b", True, **options), **fit), inline)
    paused = build(tmp_path / "c", True, **options)
    paused.trainer.attach(StopAt(19)).fit(paused.data, epochs=14, evals=paused.evals, **fit)
    assert_same(outcome(build(tmp_path / "c", True, **options), **fit), inline)


def test_training_goes_on_until_the_next_validation_and_the_best_is_of_its_own_step(tmp_path):
    gate, steps = tmp_path / "gate", []
    run = build(tmp_path / "b", True, gated(gate), save_every=None)
    run.trainer.attach(At(12, gate.touch))
    run.trainer.on(EpochEnd)(lambda event: steps.append(event.step))  # It reads no metric.
    found = outcome(run, epochs=2)
    assert steps == [6, 12]
    assert_same(found, outcome(build(tmp_path / "a", False, save_every=None), epochs=2))


def test_a_snapshot_that_is_no_best_is_not_written(tmp_path):
    def steps(name, background):
        run = build(tmp_path / name, background, save_every=None, keep=None)
        outcome(run)
        return [each.step for each in run.folder.checkpoints()]

    assert steps("b", True) == steps("a", False)


def test_a_handler_that_reads_the_metrics_gets_the_score(tmp_path):
    def seen(name, background):
        run, found = build(tmp_path / name, background), []
        stopper = next(
            x.target for x in run.trainer.bus.subscribers if isinstance(x.target, EarlyStopping)
        )
        run.trainer.on(EpochEnd)(lambda event: found.append([stopper.best, dict(event.metrics)]))
        outcome(run, epochs=4)
        return found

    assert_same(seen("b", True), seen("a", False))


@pytest.mark.parametrize("first", [11, 14], ids=["over the validation", "after it"])
def test_a_roll_back_while_a_score_is_under_way(first, tmp_path):
    def rolled_back(name, background):
        run = build(tmp_path / name, background)
        run.trainer.attach(RollBackOnSpike(threshold=float("inf")), Once(at14=Rollback(first, 14)))
        return outcome(run)

    assert_same(rolled_back("b", True), rolled_back("a", False))


def test_a_best_is_saved_although_a_later_step_ruins_the_weights(tmp_path):
    gate = tmp_path / "gate"
    run = build(tmp_path / "run", True, gated(gate))

    @run.trainer.on(IterEnd)
    def ruin(event):
        if event.step == 8:
            gate.touch()
            return Stop("diverged: test", save=False)

    assert run.trainer.fit(run.data, epochs=3, evals=run.evals).best["val/score"].step == 6
    assert run.folder.best().step == 6


def raises(records):
    raise KeyError("no reference")


def dies(records):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("patience", [1, 5], ids=["waited for", "late"])
@pytest.mark.parametrize(
    ("score", "error"), [(raises, KeyError), (dies, RuntimeError), (len, TypeError)]
)
def test_a_failed_score_is_named_and_loses_no_step(score, error, patience, tmp_path):
    run = build(tmp_path, True, score, patience)
    with pytest.raises(error, match=r"score of 'val' at step 6|evals\['val'\]"):
        run.trainer.fit(run.data, epochs=9, evals=run.evals)
    assert run.folder.latest().step == run.trainer.step >= 6
    assert outcome(build(tmp_path, True, patience=9), epochs=3)["end"][:2] == [18, "finished"]


def test_a_run_whose_last_score_fails_is_scored_when_it_is_run_again(tmp_path):
    run = build(tmp_path, True, raises)
    with pytest.raises(KeyError):
        run.trainer.fit(run.data, epochs=1, evals=run.evals)
    assert "val/score" in outcome(build(tmp_path, True), epochs=1)["end"][2]


def test_a_score_that_hangs_is_named_and_can_be_given_up_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(workers, "COMPLAIN_AFTER_SECONDS", 0.1)
    run = build(tmp_path / "run", True, gated(tmp_path / "never"))
    named = "Still waiting for the score of 'val' at step 6"
    run.trainer.on(Waiting)(lambda _: Stop("enough", final=False) if named in caplog.text else None)
    with pytest.raises(TimeoutError, match="score of 'val' at step 6 was given up on"):
        run.trainer.fit(run.data, epochs=9, evals=run.evals)
    assert run.folder.latest().step == 12
    assert read_log(tmp_path / "run/log.jsonl")[-1]["step"] >= 10


def test_a_score_that_reads_the_run_is_refused_before_the_first_step(tmp_path):
    run = build(tmp_path, False)
    model = run.model
    evals = {"val": Eval([0], list, lambda _: {"size": model[0].bias.sum()}, background=True)}
    with pytest.raises(ValueError, match=r"another process: score\.model is a part of the run"):
        run.trainer.fit(run.data, epochs=1, evals=evals)
    assert run.trainer.step == 0
    with pytest.raises(ValueError, match="needs a score"):
        Eval([0], list, background=True)


def test_the_closing_advice_names_the_option(tmp_path):
    run = build(tmp_path, False, wavy)
    assert run.trainer.fit(run.data, epochs=1, evals=run.evals).waits["score"] > 0
    assert "background=True" in time_spent.TimeSpent(8.0, {"score": 2.0}).remedy


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_signal_while_a_score_is_under_way_changes_nothing(number, tmp_path):
    first = python(*JOB, tmp_path / "b", True, int(number), check=False, start_new_session=True)
    assert first.returncode in (-number, 128 + number), first.stderr
    children = [Path("/proc", each, "stat") for each in first.stdout.split()]
    until(lambda: not any(x.exists() and ") Z" not in x.read_text() for x in children))
    assert len(children) == 2
    assert_same(outcome(build(tmp_path / "b", True)), outcome(build(tmp_path / "a", False)))


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    for background in (False, True):
        torchrun(2, *JOB, tmp_path / str(background), background, 0)
    assert_same(*(torch.load(tmp_path / f"{each}/outcome.pt") for each in (False, True)))
