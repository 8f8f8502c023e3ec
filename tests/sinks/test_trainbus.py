from importlib import metadata

import pytest

import engine
import sinks
import trainbus
from sinks import cli
from tests.support import python


def test_trainbus_offers_every_public_name_of_both_packages():
    names = {name: getattr(part, name) for part in (engine, sinks) for name in part.__all__}
    assert sorted(trainbus.__all__) == sorted(names)
    assert all(getattr(trainbus, name) is value for name, value in names.items())


def test_the_version_is_the_installed_one(capsys):
    assert trainbus.__version__ == metadata.version("trainbus")
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"trainbus {trainbus.__version__}\n"


def test_python_m_trainbus_is_the_command(tmp_path):
    done = python("-m", "trainbus", "show", tmp_path, check=False)
    assert (done.returncode, "has no run.json" in done.stderr) == (1, True)


def test_a_file_that_hides_the_engine_is_named(tmp_path):
    (tmp_path / "engine.py").touch()
    assert "engine.py hides" in python("-c", "import trainbus", check=False, cwd=tmp_path).stderr


def test_sinks_lists_its_names_and_has_no_others():
    assert set(sinks.__all__) <= set(dir(sinks))
    with pytest.raises(AttributeError, match="'sinks' has no attribute 'Runfolder'"):
        _ = sinks.Runfolder
