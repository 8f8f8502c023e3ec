from sinks import JsonlLog, RunFolder, replay
from tests.support import job


def test_a_run_folder_keeps_the_files_that_it_finds(tmp_path):
    for name in ("run.json", "report.html"):
        (tmp_path / name).write_text("mine")
    run = job()
    run.trainer.attach(RunFolder(tmp_path, report=False)).fit(run.data, steps=1)
    assert [path.read_text() for path in tmp_path.glob("*.old")] == ["mine", "mine"]


def test_a_replay_writes_no_file(tmp_path):
    run = job()
    run.trainer.attach(RunFolder(tmp_path, report=False)).fit(run.data, steps=1)
    assert replay(tmp_path, JsonlLog(tmp_path / "again")).step == 1
    assert not (tmp_path / "again").exists()
