"""When checkpoints are saved by time, which are kept for good, and a run with two folders."""

import shutil
import time

import pytest

from tests.support import job, until
from trainbus import Checkpoints, Every, IterEnd, RunFolder, Saved


def steps_in(saver):
    return [each.step for each in saver.checkpoints()]


def snapshots_are_busy(trainer):
    workers = trainer.bus.dispatcher.pool.workers.values()
    return any(worker.queue or worker.seconds_in_call() for worker in workers)


def fit(*savers, **limit):
    run = job()
    return run.trainer.attach(*savers).fit(run.data, **limit, resume=savers[0].latest())


@pytest.mark.parametrize(
    ("options", "saved", "kept"),
    [
        ({}, [3, 6, 9, 12, 15, 18], [12, 15, 18]),
        ({"keep": None}, [3, 6, 9, 12, 15, 18], [6, 12, 15, 18]),
        ({"keep": 1}, [3, 6, 9, 12, 15, 18], [18]),
        ({"every": None}, [18], [18]),
    ],
)
def test_ten_minutes_bring_a_save_that_displaces_none(options, saved, kept, tmp_path, monkeypatch):
    run, saver, steps, now = job(), Checkpoints(tmp_path, **options), [], [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])

    @run.trainer.on(Saved)
    async def note(event):
        steps.append(event.step)

    @run.trainer.on(IterEnd)
    def let_the_disk_catch_up(event):
        """A save by time is put off while the disk is busy."""
        until(lambda: event.step - 1 in (*steps, *set(range(18)).difference(saved)))
        until(lambda: not snapshots_are_busy(run.trainer))
        now[0] += 250

    run.trainer.attach(saver).fit(run.data, epochs=3)
    assert (steps, steps_in(saver)) == (saved, kept)


@pytest.mark.parametrize(
    ("every", "kept"), [(Every(steps=7), [7, 14, 21, 28, 30]), (Every(epochs=2), [12, 24, 30])]
)
def test_milestones_are_saved_and_outlast_resumes(every, kept, tmp_path):
    for steps in (8, 15, 30):
        run = RunFolder(tmp_path, keep=1, keep_every=every, progress=False, report=False)
        fit(run, steps=steps)
    assert steps_in(run) == kept


def test_a_milestone_stays_when_the_script_no_longer_asks_for_any(tmp_path):
    fit(Checkpoints(tmp_path, keep_every=Every(steps=4)), steps=6)
    fit(saver := Checkpoints(tmp_path), epochs=4)
    assert steps_in(saver) == [4, 18, 24]


@pytest.mark.filterwarnings("ignore::trainbus.ResumeWarning")
@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_job_with_two_folders_resumes(from_the_start, tmp_path):
    for epochs in (1, 2, 3):
        savers = Checkpoints(tmp_path / "a"), Checkpoints(tmp_path / "b", keep=None)
        fit(*savers[: 1 + (from_the_start or epochs > 1)], epochs=epochs)
    assert list(map(steps_in, savers)) == [[12, 18], [6, 12, 18][not from_the_start :]]


def test_a_second_folder_that_holds_another_run_is_refused(tmp_path):
    other = job(start=1)
    other.trainer.attach(Checkpoints(tmp_path / "other")).fit(other.data, epochs=1)
    fit(Checkpoints(tmp_path / "a"), Checkpoints(tmp_path / "b"), epochs=1)
    shutil.rmtree(tmp_path / "b")
    (tmp_path / "other").rename(tmp_path / "b")
    with pytest.raises(FileExistsError, match="holds another run"):
        fit(Checkpoints(tmp_path / "a"), Checkpoints(tmp_path / "b"), epochs=2)
