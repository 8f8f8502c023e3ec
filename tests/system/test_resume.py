import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.data.test_resuming_loaders import LOADERS, fit
from tests.support import At, Rows, StopAt, assert_same, job, read_log, scripted
from trainbus import (
    Checkpoints,
    CsvLog,
    EarlyStopping,
    Every,
    JsonlLog,
    Monitor,
    Plateau,
    ResumeWarning,
    Stop,
    ValBatch,
    WarmupCosine,
)

LOSS = Monitor("val/loss", "min")
cadences = st.one_of(
    st.builds(lambda n: Every(steps=n), st.integers(1, 5)),
    st.builds(lambda n: Every(epochs=n), st.integers(1, 2)),
)


@settings(max_examples=12)
@given(
    accumulate=st.integers(1, 4),
    precision=st.sampled_from(["fp32", "fp16"]),
    every=st.tuples(cadences, cadences, cadences),
    per_epoch=st.booleans(),
    drop_last=st.booleans(),
    order=st.randoms(use_true_random=True),
)
def test_interrupted_at_every_step(accumulate, precision, every, per_epoch, drop_last, order):
    """Each step is followed by a stop or a crash, and each attempt attaches in another order."""

    def attempt(folder, start, *extra):
        saver = Checkpoints(folder, every=every[0], best=LOSS)
        window = {"every": every[1], "per_epoch": per_epoch, "drop_last": drop_last}
        parts = [saver, JsonlLog(folder / "j", **window), CsvLog(folder / "c", **window), *extra]
        parts += [WarmupCosine(warmup_steps=2), Plateau(LOSS, factor=0.7, patience=1)]
        parts += [EarlyStopping(LOSS, patience=4)]
        order.shuffle(parts)
        latest = saver.latest()
        run = job(start=start if latest else 0, accumulate=accumulate, precision=precision)
        result = run.trainer.attach(*parts).fit(
            run.data, epochs=3, evals=run.evals, eval_every=every[2], resume=latest
        )
        return result.step, {
            "result": (result.step, result.epoch, result.reason, dict(result.metrics)),
            "checkpoint": saver.latest().load(),
            "logs": [(folder / name).read_bytes() for name in "jc"],
        }

    with tempfile.TemporaryDirectory() as root:
        last, unbroken = attempt(Path(root, "a"), 0)
        for step in range(1, last + 1):
            if order.random() < 0.4:
                with pytest.raises(ZeroDivisionError):
                    attempt(Path(root, "b"), step, At(step, lambda: 1 / 0))
            attempt(Path(root, "b"), step, StopAt(step))
        assert_same(attempt(Path(root, "b"), 99)[1], unbroken)


@pytest.mark.parametrize("where", ["before", "inside", "crash inside", "after"])
@pytest.mark.parametrize("step", [4, 12], ids=["mid-epoch", "last batch"])
def test_each_validation_counts_once_over_the_whole_set(where, step, tmp_path):
    def attempt(folder, interrupt):
        run, saver = job(), Checkpoints(folder, every=Every(steps=1))
        run.trainer.attach(saver, JsonlLog(folder / "log"), EarlyStopping(LOSS, patience=99))
        if interrupt and where in ("before", "after"):
            run.trainer.attach(StopAt(step - (where == "before")))
        elif interrupt:

            @run.trainer.on(ValBatch)
            def halfway(event):
                if (event.step, event.batch) == (step, 2):
                    return Stop("test", final=False) if where == "inside" else 1 / 0

        run.trainer.fit(
            run.data, epochs=3, evals=run.evals, eval_every=Every(steps=4), resume=saver.latest()
        )
        return saver.latest().load(), (folder / "log").read_text()

    if where == "crash inside":
        with pytest.raises(ZeroDivisionError):
            attempt(tmp_path / "b", True)
    else:
        saved, _ = attempt(tmp_path / "b", True)
        assert saved["loop"]["position"]["validation_due"] == (where == "inside")
    resumed = attempt(tmp_path / "b", False)
    assert resumed[0]["subscribers"]["EarlyStopping(val/loss)"]["seen"] == 4
    assert_same(resumed, attempt(tmp_path / "a", False))


def test_patience_survives_restarts_and_a_final_stop_holds(tmp_path):
    ends = []
    for stop in range(1, 7):
        (trainer, evals), saver = (
            scripted([{"val/loss": x} for x in (1, 2, 2, 2, 0)]),
            Checkpoints(tmp_path),
        )
        trainer.attach(saver, EarlyStopping(LOSS, patience=3), StopAt(stop))
        result = trainer.fit([0], epochs=5, evals=evals, resume=saver.latest())
        ends.append((result.step, result.reason[:5]))
    assert ends == [(1, "test"), (2, "test"), (3, "test"), *[(4, "early")] * 3]


def test_a_finished_run_stays_finished_until_its_limit_is_raised(tmp_path):
    make = LOADERS["no workers"]
    first = fit(make, tmp_path / "b", epochs=2)
    changed = (tmp_path / "b/step-00000012.pt").stat().st_mtime_ns
    assert_same(fit(make, tmp_path / "b", At(13, pytest.fail), start=1, epochs=2), first)
    assert (tmp_path / "b/step-00000012.pt").stat().st_mtime_ns == changed
    assert_same(fit(make, tmp_path / "b", start=2), fit(make, tmp_path / "a"))


@pytest.mark.parametrize(
    ("options", "extra", "words"),
    [
        ({"width": 9}, [], r"model.0.weight is \(48, 40\) there and \(9, 40\) here"),
        ({"loader": {"batch_size": 2}}, [], "batch size was 4 and is 2"),
        ({"accumulate": 2}, [], "accumulate was 1 and is 2"),
        ({}, [Rows()], "Rows is new"),
    ],
)
def test_differences_are_named_before_anything_changes(options, extra, words, tmp_path):
    fit(LOADERS["no workers"], tmp_path, StopAt(3))
    run, saver = job(start=1, **options), Checkpoints(tmp_path)
    before = run.model[3].bias.clone()
    with pytest.raises((ValueError, ResumeWarning), match=words):
        run.trainer.attach(saver, *extra).fit(run.data, epochs=1, resume=saver.latest())
    assert torch.equal(run.model[3].bias, before)


def fit_with_logs(folder, order, epochs, resume):
    run, saver = job(), Checkpoints(folder / "k", keep=None)
    logs = [JsonlLog(folder / f"{n}/log", every=Every(steps=n)) for n in order]
    run.trainer.attach(saver, *logs).fit(run.data, epochs=epochs, resume=resume)
    return saver.latest()


def test_logs_of_one_name_resume_in_either_order(tmp_path):
    fit_with_logs(tmp_path, [6, 1], 2, fit_with_logs(tmp_path, [1, 6], 1, None))
    assert [len(read_log(tmp_path / f"{n}/log")) for n in (1, 6)] == [14, 4]


def test_going_back_to_an_older_checkpoint_keeps_the_cut_rows(tmp_path):
    first = fit_with_logs(tmp_path, [1], 1, None)
    fit_with_logs(tmp_path, [1], 2, first)
    with pytest.warns(UserWarning, match="kept as"):
        fit_with_logs(tmp_path, [1], 1, first)
    assert len((tmp_path / "1/log.cut").read_text().strip().splitlines()) == 7
