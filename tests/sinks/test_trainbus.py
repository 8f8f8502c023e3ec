import re
import tomllib
from importlib import metadata

import pytest

import trainbus
from tests.support import ROOT, python
from trainbus import engine, sinks
from trainbus.sinks import cli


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


def test_sinks_lists_its_names_and_has_no_others():
    assert set(sinks.__all__) <= set(dir(sinks))
    with pytest.raises(AttributeError, match="'trainbus.sinks' has no attribute 'Runfolder'"):
        _ = sinks.Runfolder


def test_the_oldest_versions_that_are_tested_are_the_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        v for k, v in project["optional-dependencies"].items() if k not in ("lightning", "hf")
    ]
    wanted = " ".join(each for group in (project["dependencies"], *extras) for each in group)

    def versions(text, sign):
        found = re.findall(rf"([\w-]+){sign}([\d.]+)", text)
        return {name: re.sub(r"(\.0)+$", "", version) for name, version in found}

    assert versions((ROOT / ".ci/oldest.txt").read_text(), "==") == versions(wanted, ">=")
