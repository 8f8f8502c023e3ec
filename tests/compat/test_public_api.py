"""The documented names keep their arguments.

documented.json lists those of the latest release. An argument that ends in "=" is passed by name
only. To remove or rename one, edit that file and give the upgrade step in the changelog.
"""

import functools
import inspect
import json
import re
from pathlib import Path

import pytest

import trainbus
from trainbus.sinks import cli

DOCUMENTED = json.loads(Path(__file__).with_name("documented.json").read_text())
COMMANDS = [name for name in DOCUMENTED if name.startswith("trainbus")]


@pytest.mark.parametrize("name", [name for name in DOCUMENTED if name not in COMMANDS])
def test_a_name_keeps_its_arguments(name):
    found = functools.reduce(getattr, name.split("."), trainbus)
    if not DOCUMENTED[name]:
        assert found.__doc__
        return
    now = {k: v for k, v in inspect.signature(found).parameters.items() if k != "self"}
    by_position = [each for each in DOCUMENTED[name] if not each.endswith("=")]
    known = {each.rstrip("=") for each in DOCUMENTED[name]}
    assert list(now)[: len(by_position)] == by_position
    assert known <= now.keys()
    required = [k for k, v in now.items() if v.default is v.empty and "VAR" not in v.kind.name]
    assert {each for each in required if each[0] != "_"} <= known


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_arguments(command, capsys):
    with pytest.raises(SystemExit, match="^0$"):
        cli.main([*command.split()[1:], "--help"])
    assert set(DOCUMENTED[command]) <= set(re.findall(r"[\w-]+", capsys.readouterr().out))
