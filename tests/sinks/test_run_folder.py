import pytest

from tests.support import At, job, python
from trainbus import RunEnd, RunFolder
from trainbus.sinks import cli


def test_a_run_folder_in_a_new_process_leaves_pythons_random_stream_alone(tmp_path):
    code = (
        "import random, sys; from trainbus import Engine, RunFolder\n"
        "before = random.getstate()\n"
        "Engine(float).attach(RunFolder(sys.argv[1])).fit([1], epochs=2)\n"
        "print(random.getstate() == before)"
    )
    assert python("-c", code, tmp_path).stdout.endswith("True\n")


def test_importing_sinks_leaves_pythons_random_stream_alone():
    code = (
        "import random, trainbus.engine; before = random.getstate(); from trainbus import *\n"
        "print(random.getstate() == before)"
    )
    assert python("-c", code).stdout == "True\n"


def test_a_run_folder_keeps_the_files_that_it_finds(tmp_path):
    for name in ("run.json", "report.html"):
        (tmp_path / name).write_text("mine")
    run = job()
    run.trainer.attach(RunFolder(tmp_path, report=False)).fit(run.data, steps=1)
    assert [path.read_text() for path in tmp_path.glob("*.old")] == ["mine", "mine"]


def test_a_record_that_cannot_be_written_at_the_end_is_a_warning(tmp_path, caplog):
    run = job()
    run.trainer.on(RunEnd)(lambda event: (tmp_path / "run.json").unlink())
    run.trainer.on(RunEnd)(lambda event: (tmp_path / "run.json").mkdir())
    assert run.trainer.attach(RunFolder(tmp_path, report=False)).fit(run.data, steps=1).step == 1
    assert "end is not in" in caplog.text


def test_a_failed_attempts_traceback_is_kept_and_shown_as_text(tmp_path, capsys):
    def read_a_bad_row():
        error = ValueError("<script>\x1b[2J")
        error.add_note("It was row 77.")
        raise error

    def shown():
        capsys.readouterr()
        assert cli.main(["show", str(tmp_path)]) == cli.main(["report", str(tmp_path)]) == 0
        return capsys.readouterr().out, (tmp_path / "report.html").read_text()

    run = job()
    with pytest.raises(ValueError):
        run.trainer.attach(RunFolder(tmp_path), At(8, read_a_bad_row)).fit(run.data, epochs=2)
    said, page = shown()
    assert all(x in y for x in ("in read_a_bad_row", "It was row 77.") for y in (said, page))
    assert "\x1b" not in said and "ValueError: <script>" not in page
    run, folder = job(), RunFolder(tmp_path)
    run.trainer.attach(folder).fit(run.data, epochs=2, resume=folder.latest())
    said, page = shown()
    assert "Traceback" not in said and '"failures":[[1,8,' in page
