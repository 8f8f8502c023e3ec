"""The record of the steps, and the comparison of a resume with it."""

import contextlib
import errno
import json
import math
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch

from tests.support import At, Once, StopAt, job, until
from trainbus import (
    Change,
    Checkpoints,
    Engine,
    Every,
    IterEnd,
    Mean,
    ResumeWarning,
    Rollback,
    RunFolder,
    RunStart,
    SinkError,
    Stop,
    WarmupCosine,
)
from trainbus._common import steps
from trainbus.sinks import cli
from trainbus.sinks.checkpoints.step_record import ResumeCompared, StepRecord

pytestmark = pytest.mark.filterwarnings("ignore:.*(is later than step|hold no weights)")


def crash(step):
    return At(step, lambda: 1 / 0)


def value(step):
    return {"loss": Mean(math.sin(step), 3 + step % 4)}


def fit(folder, values=value, *extra, crash_at=None, data=range(1, 31), afresh=False):
    """A run whose batches are numbers. It saves every ten steps. Returns the last verdict."""
    saver, verdicts = Checkpoints(folder, every=Every(steps=10)), []
    trainer = Engine(values).attach(saver, *extra, crash(crash_at))

    @trainer.on(ResumeCompared)
    async def note(event):
        verdicts.append(event.verdict)

    with pytest.raises(ZeroDivisionError) if crash_at else contextlib.nullcontext():
        trainer.fit(data, epochs=1, resume=None if afresh else saver.latest())
    return verdicts[-1] if verdicts else None


def verified(count, complete=True):
    return {"steps": count, "complete": complete, "difference": None}


def differing_from(step):
    return lambda n: value(n + (n >= step))


def test_the_least_difference_is_named_once_with_no_log_attached(tmp_path):
    fit(tmp_path / "a", float, Checkpoints(tmp_path / "b", every=Every(steps=10)), crash_at=18)
    with pytest.warns(ResumeWarning) as caught:
        found = fit(
            tmp_path / "a",
            lambda n: math.nextafter(n, 99) if n > 13 else float(n),
            Checkpoints(tmp_path / "b", every=Every(steps=10)),
        )
    (words,) = [str(each.message) for each in caught if each.category is ResumeWarning]
    assert "step 14, where train/loss was 14.0 and is now 14.000000000000002" in words
    assert (found["steps"], found["difference"]["step"]) == (3, 14)


def test_only_the_loss_is_compared(tmp_path):
    def values(n):
        return {**value(n), "batch_time": time.perf_counter(), "memory": id(object())}

    fit(tmp_path, values, crash_at=17)
    assert fit(tmp_path, values) == verified(7)


def test_a_nan_is_the_same_as_a_nan_and_a_step_without_a_loss_proves_nothing(tmp_path):
    def values(n):
        return {"loss": math.nan} if n % 2 else {"time": time.perf_counter()}

    fit(tmp_path, values, crash_at=17)
    assert fit(tmp_path, values) == verified(4)


def test_other_samples_are_named_as_the_cause(tmp_path):
    fit(tmp_path, float, crash_at=17, data=list(range(1, 31)))
    with pytest.warns(ResumeWarning, match="step 13.*has other data"):
        fit(tmp_path, float, data=[99 if n == 13 else n for n in range(1, 31)])


def test_a_second_crash_keeps_the_later_rows(tmp_path):
    fit(tmp_path, crash_at=19)
    assert fit(tmp_path, crash_at=12) == verified(2, complete=False)
    with pytest.warns(ResumeWarning, match="step 17"):
        fit(tmp_path, differing_from(17))


@pytest.mark.parametrize("damage", [b"", b"junk", None], ids=["empty", "junk", "torn"])
def test_a_damaged_record_raises_no_alarm(damage, tmp_path):
    fit(tmp_path, crash_at=17)
    path = tmp_path / ".steps"
    path.write_bytes(path.read_bytes()[:-9] if damage is None else damage)
    assert fit(tmp_path) == verified(6 if damage is None else 0)
    assert len(steps.read_rows(path, 10)) == 20


def test_a_fresh_run_forgets_an_earlier_ones_rows(tmp_path):
    fit(tmp_path, crash_at=9)
    fit(tmp_path, differing_from(1), StopAt(3), afresh=True)
    assert fit(tmp_path, differing_from(1)) == verified(0)


def test_a_warning_that_is_an_error_fails_the_run(tmp_path):
    fit(tmp_path, crash_at=17)
    with pytest.raises(SinkError, match="first differs at step 12"):
        fit(tmp_path, differing_from(12))


def train(folder, *subscribers, epochs=3, **options):
    run = job()
    files = RunFolder(folder, progress=False, report=False, **options)
    with contextlib.suppress(ZeroDivisionError):
        run.trainer.attach(files, *subscribers).fit(run.data, epochs=epochs, resume=files.latest())
    return json.loads((folder / "run.json").read_text())["attempts"][-1].get("verified")


def test_a_changed_length_is_named_as_the_cause(tmp_path, caplog):
    train(tmp_path, WarmupCosine(), crash(10))
    assert train(tmp_path, WarmupCosine(), epochs=4)["difference"]["cause"] == "length"
    assert "the run's length has changed" in caplog.text


def test_a_new_change_of_the_rate_ends_the_comparison(tmp_path):
    train(tmp_path, crash(11))
    halve = Change("lr", "halved", {"factor": 0.5}, outside=True)
    assert train(tmp_path, Once(at8=halve)) == verified(2)


@pytest.mark.parametrize("recovers", [False, True])
def test_a_roll_back_on_a_full_disk_leaves_no_row_that_misleads_a_resume(
    recovers, tmp_path, monkeypatch
):
    full, cut_has_failed, real_open = threading.Event(), threading.Event(), Path.open

    def open_unless_full(path, mode="r", *more, **options):
        if path.name == ".steps" and mode == "r+b" and full.is_set():
            cut_has_failed.set()
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, mode, *more, **options)

    class Guard:
        rollback_reach, went_back = 5, False

        def on_run_start(self, event):
            self.went_back = event.rolled_back

        def on_iter_end(self, event):
            if event.step == 12 and self.went_back:
                if recovers:
                    until(cut_has_failed.is_set)
                    full.clear()
                return Stop("paused", final=False)
            if event.step == 16 and not self.went_back:
                until(lambda: 15 in steps.read_rows(tmp_path / ".steps"))
                full.set()
                return Rollback(14, 14)

    monkeypatch.setattr(Path, "open", open_unless_full)
    fit(tmp_path, value, Guard())
    full.clear()
    assert fit(tmp_path)["difference"] is None


def test_the_record_goes_through_a_mirror(tmp_path):
    pytest.importorskip("fsspec")
    train(tmp_path / "a", crash(10), mirror=str(tmp_path / "mirror"))
    shutil.rmtree(tmp_path / "a")
    assert train(tmp_path / "b", mirror=str(tmp_path / "mirror")) == verified(4)


@pytest.mark.parametrize(
    ("deterministic", "losses", "said"),
    [
        (False, [1.0002, 2.001], None),
        (False, [1.0002, 2.1], "log"),
        (False, [1.1, 2.0], "warning"),
        (True, [1.0002, 2.0], "warning"),
    ],
)
async def test_a_gpu_is_compared_with_a_tolerance_unless_it_is_deterministic(
    deterministic, losses, said, tmp_path, caplog, monkeypatch
):
    async def attempt(resumed, values):
        record = StepRecord(tmp_path)
        await record.on_run_start(RunStart(0, 0, resumed=resumed, device="cuda"))
        for step, loss in enumerate(values, 1):
            await record.on_iter_end(IterEnd(step, 1, {"train/loss": loss}))
        await record.flush()

    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    await attempt(False, [1.0, 2.0])
    with pytest.warns(ResumeWarning) if said == "warning" else contextlib.nullcontext():
        await attempt(True, losses)
    assert ("as expected on a GPU" in caplog.text) == (said == "log")


def test_show_and_the_report_tell_of_each_resume(tmp_path, capsys):
    def go(shift, *extra):
        files = RunFolder(tmp_path, save_every=Every(steps=10), progress=False)
        trainer = Engine(lambda n: {"<b>\x1b": float(n + shift * (n > 12))}).attach(files, *extra)
        with contextlib.suppress(ZeroDivisionError):
            trainer.fit(range(1, 31), epochs=1, resume=files.latest())

    go(0, crash(15))
    go(0, crash(11))
    go(0, crash(16))
    with pytest.warns(ResumeWarning):
        go(1)
    go(1)
    capsys.readouterr()
    assert cli.main(["show", str(tmp_path)]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("resumed")]
    assert [line.split(": ")[1] for line in lines] == [
        "verified on 1 step, with more still to compare",
        "verified on 5 steps",
        r"verified on 2 steps, then first differs at step 13, where train/<b>\x1b was 13.0 and is "
        "now 14.0",
        "nothing to compare",
    ]
    page = (tmp_path / "report.html").read_text()
    assert "verified on 5 steps" in page and "step 13, where train/&lt;b&gt;" in page
