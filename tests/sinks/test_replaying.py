from tests.support import job
from trainbus import JsonlLog, RunFolder, replay


def test_a_replay_writes_no_file(tmp_path):
    run = job()
    run.trainer.attach(RunFolder(tmp_path, report=False)).fit(run.data, steps=1)
    assert replay(tmp_path, JsonlLog(tmp_path / "again")).step == 1
    assert not (tmp_path / "again").exists()
