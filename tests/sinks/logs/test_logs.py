import csv
import io
import math
import time

import pytest

from tests.support import At, Rows, StopAt, cases, job, read_log, scripted
from trainbus import (
    Checkpoints,
    CsvLog,
    Engine,
    Every,
    IterEnd,
    JsonlLog,
    Mean,
    MetricLog,
    ResumeWarning,
    SinkError,
    Stop,
    TensorBoardLog,
)


@cases("log_windows")
def test_recorded_windows(case):
    steps = map(Mean, case["values"], case["counts"])
    log = Rows(
        every=Every(steps=case["interval"]),
        per_epoch=case["by_epoch"],
        drop_last=case["ignore_last"],
    )
    Engine(lambda _: next(steps)).attach(log).fit(
        range(case["steps_per_epoch"]), epochs=case["epochs"]
    )
    assert [(row["epoch"], row["step"], row["train/loss"]) for row in log.of("iter_end")] == [
        (row["epoch"], row["step"], pytest.approx(row["mean"], abs=1e-9)) for row in case["rows"]
    ]


def test_rows_in_order_with_rates():
    trainer, evals = scripted([{"train/loss": 1, "val/x": 0}, {"train/loss": 3, "val/x": 5}] * 2)
    log = Rows()
    trainer.attach(log).fit([0, 0], steps=3, evals=evals)
    where = {"step": 2, "epoch": 1, "lr": 1.0}
    assert log.rows == [
        {"event": "iter_end", **where, "train/loss": 2},
        {"event": "val_end", **where, "val/x": 5},
        {"event": "epoch_end", **where, "train/loss": 2, "val/x": 5},
        {"event": "val_end", "step": 3, "epoch": 2, "lr": 1.0, "val/x": 0},
        {"event": "iter_end", "step": 3, "epoch": 2, "lr": 1.0, "train/loss": 1},
    ]


def test_windows_by_epoch():
    log = Rows(every=Every(epochs=2))
    Engine(float).attach(log).fit([1, 2], epochs=4)
    assert [row["step"] for row in log.of("iter_end")] == [4, 8]


def test_odd_names_late_columns_and_non_finite_values(tmp_path):
    odd = 'a,"b"}, {"event": 名\n'
    data = [{"x": 1}, {"x": math.inf}, {"x": 3, odd: math.nan}, {"x": -math.inf}]
    logs = [
        JsonlLog(tmp_path / "j", every=Every(steps=1)),
        CsvLog(tmp_path / "c", every=Every(steps=1)),
    ]
    Engine(dict, queue_size=1).attach(*logs).fit(data, epochs=1)
    rows = read_log(tmp_path / "j")
    assert [row["train/x"] for row in rows[:4]] == [1, "inf", 3, "-inf"]
    assert rows[2][f"train/{odd}"] == "nan"
    header, *table = csv.reader(io.StringIO((tmp_path / "c").read_text()))
    assert header == ["event", "step", "epoch", "train/x", f"train/{odd[:-1]}\\n"]
    assert [cells[4] for cells in table[:4]] == ["", "", "nan", ""]


def test_a_fresh_run_keeps_an_old_log(tmp_path):
    for value in (1, 2):
        Engine(float).attach(JsonlLog(tmp_path / "log")).fit([value], epochs=1)
    assert [read_log(tmp_path / name)[0]["train/loss"] for name in ("log.old", "log")] == [1, 2]


def test_every_log_has_each_step_once_after_a_crash_with_a_torn_line(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def fit(*extra):
        run, saver, each = (
            job(),
            Checkpoints(tmp_path / "k", every=Every(steps=10)),
            {"every": Every(steps=1)},
        )
        logs = (
            JsonlLog(tmp_path / "j", **each),
            CsvLog(tmp_path / "c", **each),
            TensorBoardLog(tmp_path / "t", **each),
        )
        run.trainer.attach(saver, *logs, *extra).fit(
            run.data, steps=20, evals=run.evals, resume=saver.latest()
        )

    with pytest.raises(ZeroDivisionError):
        fit(At(15, lambda: 1 / 0))
    watching = reader.EventAccumulator(str(tmp_path / "t")).Reload()
    assert watching.Scalars("train/loss")[-1].step == 15
    for name in "jc":
        with open(tmp_path / name, "a") as file:
            file.write('{"event": "iter_e')
    fit()
    rows = [row for row in read_log(tmp_path / "j") if row["event"] == "iter_end"]
    assert [row["step"] for row in rows] == list(range(1, 21))
    with open(tmp_path / "c") as file:
        table = [row for row in csv.DictReader(file) if row["event"] == "iter_end"]
    assert [float(row["train/loss"]) for row in table] == [row["train/loss"] for row in rows]
    for board in (watching.Reload(), reader.EventAccumulator(str(tmp_path / "t")).Reload()):
        assert [(s.step, s.value) for s in board.Scalars("train/loss")] == [
            (row["step"], pytest.approx(row["train/loss"])) for row in rows
        ]
        assert [s.step for s in board.Scalars("val/loss")] == [6, 12, 18, 20]


def test_a_tracker_gets_a_half_full_window_once(tmp_path):
    rows = []
    for stop in (2, None):
        run, saver, log = job(), Checkpoints(tmp_path), Rows(every=Every(steps=3))
        run.trainer.attach(saver, log, StopAt(stop)).fit(run.data, epochs=1, resume=saver.latest())
        rows += log.of("iter_end")
    assert [row["step"] for row in rows] == [3, 6]


def test_a_failing_tracker_raises_or_warns(caplog):
    class Tracker(MetricLog):
        async def write(self, rows):
            raise ConnectionError("offline")

    with pytest.raises(SinkError, match="Tracker"):
        Engine(float).attach(Tracker()).fit([1], epochs=1)
    assert Engine(float).attach(Tracker(errors="warn")).fit([1], epochs=3).epoch == 3
    assert "offline" in caplog.text
    assert "lost 6 rows" in caplog.text


@pytest.mark.parametrize("kind", [JsonlLog, CsvLog])
def test_a_newly_attached_log_keeps_an_old_file_after_a_dry_run(kind, tmp_path):
    run, saver = job(), Checkpoints(tmp_path / "k")
    run.trainer.attach(saver).fit(run.data, epochs=1)
    (tmp_path / "log").write_text("an older run\n")
    run.trainer.attach(kind(tmp_path / "log")).fit(run.data, epochs=2, dry_run=True)
    with pytest.warns(ResumeWarning, match="Log"):
        run.trainer.fit(run.data, epochs=2, resume=saver.latest())
    assert (tmp_path / "log.old").read_text() == "an older run\n"


def test_a_cadence_in_seconds_and_tensorboards_times_follow_the_events(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    log, start = Rows(every=Every(seconds=2.5)), time.time()

    def twelve_seconds_of_steps(batch):
        for n in range(1, 13):
            trainer.bus.iter_end.send(IterEnd(n, 1, {"train/loss": n}, time=start + n))

    trainer = Engine(twelve_seconds_of_steps)
    trainer.attach(log, TensorBoardLog(tmp_path, every=Every(steps=1))).fit([0], steps=1)
    assert [row["train/loss"] for row in log.rows[:3]] == [2, 5, 8]
    scalars = reader.EventAccumulator(str(tmp_path)).Reload().Scalars("train/loss")
    assert [each.wall_time for each in scalars] == [start + n for n in range(1, 13)]


def test_a_running_tensorboard_follows_a_resume_from_before_the_file_that_it_reads(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    running, seen = reader.EventAccumulator(str(tmp_path / "board")), []
    for step, save in ((10, True), (15, False), (None, True)):
        run, saver = job(), Checkpoints(tmp_path / "saves", every=None)
        stop = Stop("killed", final=False, save=save)
        run.trainer.on(IterEnd)(
            lambda event, at=step, stop=stop: stop if event.step == at else None
        )
        run.trainer.attach(saver, TensorBoardLog(tmp_path / "board", every=Every(steps=1)))
        run.trainer.fit(run.data, steps=30, resume=saver.latest())
        seen.append(running.Reload().Tensors("train/loss")[-1].step)
    assert seen == [10, 15, 30]
