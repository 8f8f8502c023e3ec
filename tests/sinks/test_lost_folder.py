import shutil

import pytest

from tests.support import At, job, until
from trainbus import Checkpoint, Every, RunEnd, RunFolder, Saved, SinkError
from trainbus.sinks.reports.summary import summarise


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("log_every", [1, 100])
@pytest.mark.parametrize("how", ["moved", "deleted", "replaced"])
def test_a_run_leaves_its_old_path_alone_and_keeps_its_work(tmp_path, how, log_every):
    def lose():
        until(lambda: 6 in written)  # The file appears a moment before its write has ended.
        if how == "deleted":
            while folder.exists():  # A writer may be adding a file.
                shutil.rmtree(folder, ignore_errors=True)
        else:
            folder.rename(aside)
        if how == "replaced":
            (tmp_path / "other").rename(folder)
        before.update(contents(folder))

    folder, aside, before, other, run = tmp_path / "run", tmp_path / "aside", {}, job(), job()
    other.trainer.attach(RunFolder(tmp_path / "other")).fit(other.data, steps=2)
    run.trainer.attach(RunFolder(folder, log_every=Every(steps=log_every)), At(8, lose))
    ends, written = [], []
    run.trainer.on(RunEnd)(ends.append)

    @run.trainer.on(Saved)
    async def note(event):
        written.append(event.step)

    with pytest.raises(SinkError, match="deleted" if how == "deleted" else "moved to"):
        run.trainer.fit(run.data, epochs=2, evals=run.evals)
    assert contents(folder) == before and folder.exists() == (how == "replaced")
    saved = tmp_path.glob("run-*.pt" if how == "deleted" else "aside/checkpoints/*.pt")
    assert Checkpoint.read(max(saved)).step == ends[0].step
    if how != "deleted":
        assert summarise(aside).status == "failed"
        again, files = job(), RunFolder(aside)
        again.trainer.attach(files).fit(again.data, epochs=3, resume=files.latest())
        assert summarise(aside).status == "finished"


def test_a_run_without_its_last_checkpoint_is_not_finished(tmp_path):
    run = job()
    run.trainer.on(RunEnd)(lambda event: (tmp_path / "checkpoints/step-00000006.pt").unlink())
    with pytest.raises(SinkError, match="last checkpoint"):
        run.trainer.attach(RunFolder(tmp_path)).fit(run.data, epochs=1)
    assert summarise(tmp_path).status == "failed"
