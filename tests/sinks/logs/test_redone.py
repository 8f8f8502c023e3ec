import contextlib
import json
import math
import signal
import time
import warnings

import pytest
import torch

from tests.support import At, Gate, StopAt, job, python, read_log
from trainbus import (
    Checkpoint,
    Checkpoints,
    CsvLog,
    Engine,
    Eval,
    Every,
    IterEnd,
    JsonlLog,
    Mean,
    ResumeWarning,
    RunEnd,
    RunFolder,
    RunStart,
    SinkError,
    WarmupCosine,
)
from trainbus.sinks import cli
from trainbus.sinks.logs import redone
from trainbus.sinks.support.comparing import ResumeCompared

pytestmark = pytest.mark.filterwarnings("ignore:.*(is later than step|hold no weights|Glyph)")
EACH = Every(steps=1)


def crash(step):
    return At(step, lambda: 1 / 0)


def value(step):
    return {"loss": Mean(math.sin(step), 3 + step % 4)}


def fit(folder, values=value, *extra, crash_at=None, length=30, epochs=1, scores=None, **options):
    """A run whose batches are the numbers from 1 to `length`. It saves every ten steps."""
    saver = options.pop("saver", None) or Checkpoints(folder / "k", every=Every(steps=10))
    kinds, fitting = options.pop("kinds", [JsonlLog]), options.pop("fitting", {})
    logs = [kind(folder / kind.__name__, **{"every": EACH, **options}) for kind in kinds]
    verdicts = []
    trainer = Engine(values).attach(saver, *logs, *extra, crash(crash_at))

    @trainer.on(ResumeCompared)
    async def note(event):
        verdicts.append(event.verdict)

    evals = {"val": Eval([0], scores)} if scores else {}
    with pytest.raises(ZeroDivisionError) if crash_at else contextlib.nullcontext():
        fitting = {"resume": saver.latest(), **fitting}
        trainer.fit(range(1, length + 1), epochs=epochs, evals=evals, **fitting)
    return verdicts[-1] if verdicts else None


def verified(steps, complete=True):
    return {"steps": steps, "complete": complete, "difference": None}


def differing_from(step):
    return lambda n: value(n + (n >= step))


@pytest.fixture(params=[JsonlLog, CsvLog])
def kinds(request):
    return [request.param]


def test_the_least_difference_is_named_once_by_all_logs(tmp_path):
    both = [JsonlLog, CsvLog]
    fit(tmp_path, float, crash_at=18, kinds=both)
    with pytest.warns(ResumeWarning) as caught:
        found = fit(tmp_path, lambda n: math.nextafter(n, 99) if n > 13 else float(n), kinds=both)
    (words,) = [str(each.message) for each in caught if each.category is ResumeWarning]
    assert "step 14, where train/loss was 14.0 and is now 14.000000000000002" in words
    assert "unsaved" in words and "not deterministic" in words
    assert (found["steps"], found["difference"]["step"]) == (3, 14)
    assert not list(tmp_path.glob(".*.redo"))


CADENCES = [
    {"every": EACH},
    {"every": Every(steps=4)},
    {"every": Every(steps=100)},
    {"every": Every(epochs=2)},
    {"every": Every(seconds=1e-4)},
    {"every": Every(steps=3), "drop_last": True},
    {"every": Every(steps=3), "per_epoch": True, "drop_last": True},
]


@pytest.mark.parametrize("second", CADENCES, ids=str)
@pytest.mark.parametrize("first", CADENCES, ids=str)
def test_any_two_cadences_agree(first, second, tmp_path):
    shape = {"length": 7, "epochs": 4, "kinds": [JsonlLog, CsvLog]}
    fit(tmp_path, crash_at=19, **shape, **first)
    last = read_log(tmp_path / "JsonlLog")[-1]["step"]
    assert fit(tmp_path, **shape, **second) == verified(last - 10)


def test_a_difference_in_the_last_short_window_is_found_at_another_cadence(kinds, tmp_path):
    fit(tmp_path, crash_at=17, kinds=kinds, every=Every(steps=100))
    with pytest.warns(ResumeWarning, match="step 17"):
        fit(tmp_path, differing_from(12), kinds=kinds, every=Every(steps=3))


def test_a_difference_in_validation_alone(kinds, tmp_path):
    options = {"kinds": kinds, "fitting": {"eval_every": Every(steps=4)}}
    fit(tmp_path, crash_at=17, scores=lambda _: {"=a,\n": 1.0}, **options)
    with pytest.warns(ResumeWarning, match=r"step 12, where val/=a,\\n was 1.0 and is now nan"):
        fit(tmp_path, scores=lambda _: {"=a,\n": math.nan}, **options)


def test_what_may_differ_raises_no_alarm(kinds, tmp_path):
    def values(name):
        odd = {"nan": math.nan, "inf": -math.inf, name: 1.0}
        return lambda n: {**value(n), **odd, "time/step": time.perf_counter()}

    def evals(every):
        return {"scores": lambda _: 1.0, "fitting": {"eval_every": Every(steps=every)}}

    fit(tmp_path, values("old"), crash_at=17, kinds=kinds, **evals(4))
    log = tmp_path / kinds[0].__name__
    log.write_bytes(log.read_bytes()[:-9])
    assert fit(tmp_path, values("new"), kinds=kinds, **evals(3)) == verified(6)


def test_a_damaged_line_ends_the_earlier_rows(kinds, tmp_path):
    fit(tmp_path, crash_at=17, kinds=kinds)
    log = tmp_path / kinds[0].__name__
    lines = log.read_bytes().splitlines(keepends=True)
    lines[-3] = b"\0\xff" * 9 + b"\n"
    log.write_bytes(b"".join(lines))
    assert fit(tmp_path, kinds=kinds) == verified(4)


def test_a_checkpoint_before_the_first_row(kinds, tmp_path):
    fit(tmp_path, crash_at=17, kinds=kinds, every=Every(steps=12))
    assert fit(tmp_path, kinds=kinds, every=Every(steps=12)) == verified(7)
    lines = (tmp_path / kinds[0].__name__).read_text().splitlines()
    assert len(lines) == 4 + (kinds == [CsvLog])


def test_a_lost_row_raises_no_alarm(tmp_path):
    fit(tmp_path, crash_at=19, every=Every(steps=2))
    lines = (tmp_path / "JsonlLog").read_bytes().splitlines(keepends=True)
    (tmp_path / "JsonlLog").write_bytes(b"".join(lines[:6] + lines[7:]))
    assert fit(tmp_path, every=Every(steps=2)) == verified(9)


def test_a_clean_stop_and_a_raised_limit_leave_nothing_to_compare(tmp_path):
    every = Every(steps=4)
    fit(tmp_path, value, StopAt(13), every=every)
    assert fit(tmp_path, every=every, fitting={"steps": 22}) == verified(0)
    assert fit(tmp_path, every=every) == verified(0)


async def test_a_failing_runs_last_row_has_the_last_step_that_was_heard(tmp_path):
    log = JsonlLog(tmp_path / "log")
    await log.on_run_start(RunStart(0, 0))
    await log.on_iter_end(IterEnd(1, 1, {"train/loss": 1.0}))
    await log.on_run_end(RunEnd(5, 1, "failed", final=False, failed=True))
    assert [row["step"] for row in read_log(tmp_path / "log")] == [1]


@pytest.mark.parametrize("second", [EACH, Every(steps=4), Every(steps=7)], ids=str)
@pytest.mark.parametrize("goes_back", [False, True])
def test_a_second_crash_keeps_the_earlier_rows(second, goes_back, kinds, tmp_path, monkeypatch):
    def go(name, **options):
        saver = Checkpoints(tmp_path / "k", every=Every(steps=10), keep=None)
        fitting = {"resume": name and Checkpoint.read(tmp_path / f"k/step-{name:08}.pt")}
        return fit(tmp_path, length=60, kinds=kinds, saver=saver, fitting=fitting, **options)

    monkeypatch.setattr(redone, "BATCH_LINES", 2)
    go(None, crash_at=55, every=Every(steps=4))
    assert go(20, crash_at=33, every=second) == verified(12, complete=False)
    start = 10 if goes_back else 30
    assert go(start, every=Every(steps=4)) == verified(55 - start)
    assert not list(tmp_path.glob(".*.redo"))


def test_a_fresh_run_forgets_an_unfinished_comparison(tmp_path):
    fit(tmp_path, crash_at=19)
    fit(tmp_path, crash_at=12)
    (tmp_path / "k").rename(tmp_path / "gone")
    fit(tmp_path, float, crash_at=15)
    assert fit(tmp_path, float) == verified(5)


def test_a_warning_that_is_an_error_fails_the_run(tmp_path):
    fit(tmp_path, crash_at=17)
    with pytest.raises(SinkError) as caught:
        fit(tmp_path, differing_from(12))
    assert isinstance(caught.value.__cause__, ResumeWarning)


def test_a_comparison_that_is_held_holds_no_step(tmp_path, monkeypatch):
    gate, peek = Gate(), redone.EarlierRows.peek

    async def held(self):
        await gate.passed()
        return await peek(self)

    fit(tmp_path, crash_at=17)
    monkeypatch.setattr(redone.EarlierRows, "peek", held)
    assert fit(tmp_path, value, At(19, gate.set)) == verified(7)


@pytest.mark.parametrize("deterministic", [False, True])
async def test_a_gpu_gets_a_notice_unless_its_kernels_are_deterministic(
    deterministic, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    log = JsonlLog(tmp_path / "log", every=EACH)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for loss in (1.0, 2.0):
            log.load_state_dict(log.state_dict() | {"rows": 0, "reach": {}})
            await log.on_run_start(RunStart(0, 0, resumed=True, device="cuda"))
            await log.on_iter_end(IterEnd(1, 1, {"train/loss": loss}))
            await log.on_run_end(RunEnd(1, 1))
    assert [each.category for each in caught] == [ResumeWarning] * deterministic
    assert ("on a GPU" in caplog.text) != deterministic


def test_a_changed_length_is_named_as_the_cause(tmp_path, caplog):
    def go(steps, *extra):
        run, folder = job(), RunFolder(tmp_path, report=False, progress=False)
        run.trainer.attach(folder, WarmupCosine(), *extra).fit(
            run.data, steps=steps, evals=run.evals, eval_every=EACH, resume=folder.latest()
        )

    with pytest.raises(ZeroDivisionError):
        go(12, crash(9))
    go(24)
    assert "step 7, where lr was" in caplog.text and "length has changed" in caplog.text
    assert "unsaved" not in caplog.text


def test_show_and_the_report_tell_of_each_resume(tmp_path, capsys):
    def go(offset, *extra):
        folder = RunFolder(tmp_path, log_every=EACH, save_every=Every(steps=10), progress=False)
        trainer = Engine(lambda n: {"<b>\x1b": n + offset * (n > 12)}).attach(folder, *extra)
        with contextlib.suppress(ZeroDivisionError):
            trainer.fit(range(1, 21), epochs=1, resume=folder.latest())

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


KILLED = """
import os, signal, sys, threading
from trainbus import Every, publish
from trainbus import JsonlLog, RunFolder
from trainbus.sinks.support.comparing import ResumeCompared
from tests.support import At, job

folder, last, drift = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
logged, flush = threading.Event(), JsonlLog.flush
recorded, start = threading.Event(), RunFolder.on_run_start

async def starting(files, event):
    await start(files, event)
    recorded.set()

async def noting(log):
    await flush(log)
    if f'"step": {last},' in log.path.read_text():
        await publish(ResumeCompared(0, 0, None, None))  # It queues behind the log's verdict.

compared = RunFolder.on_resume_compared

async def comparing(files, event: ResumeCompared):
    if event.log is None:
        return logged.set()
    await compared(files, event)

def die():
    assert logged.wait(60) and recorded.wait(60)
    os.kill(os.getpid(), signal.SIGKILL)

JsonlLog.flush, RunFolder.on_run_start = noting, starting
RunFolder.on_resume_compared = comparing
run = job()
files = RunFolder(folder, log_every=Every(steps=1), save_every=None, report=False)
run.trainer.attach(files, At(8, lambda: run.model[0].weight.data.add_(drift)), At(last + 1, die))
run.trainer.fit(run.data, epochs=3, evals=run.evals, resume=files.latest())
"""


@pytest.mark.slow
def test_real_kills_lose_neither_the_earlier_rows_nor_the_verdicts(tmp_path):
    run, files = job(), RunFolder(tmp_path, log_every=EACH, save_every=None, report=False)
    run.trainer.attach(files, StopAt(4)).fit(run.data, epochs=3, evals=run.evals)
    for last, drift in ((14, 0), (7, 0), (16, 0), (12, 1)):
        done = python("-c", KILLED, tmp_path, last, drift, check=False)
        assert done.returncode == -signal.SIGKILL, done.stderr
        assert done.stderr.count("ResumeWarning: ") == drift
    attempts = json.loads((tmp_path / "run.json").read_text())["attempts"]
    nothing, unfinished, whole, differs = [each["verified"] for each in attempts[1:]]
    assert (nothing, whole) == (verified(0), verified(10))
    assert unfinished["steps"] > 0 and not unfinished["complete"]
    assert (differs["steps"], differs["difference"]["step"]) == (4, 9)
