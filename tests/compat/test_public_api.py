"""Every call that a release accepted is still accepted, and means the same."""

import json

import pytest

from tests.compat.public_names import public_names
from tests.support import ROOT


def breaks(old, new):
    """What is wrong with the parameters `new`, for a caller who knows `old`."""
    required = {name for name, _, default in old if default is None}
    new = [[name, kind, None if name in required else default] for name, kind, default in new]
    by_position = [row for row in old if row[1].startswith("POSITIONAL")]
    found = [f"{row[0]} has changed or gone" for row in old if row not in new]
    if new[: len(by_position)] != by_position:
        found.append("the order has changed")
    added = [row for row in new if row not in old and not row[1].startswith("VAR")]
    return found + [f"{name} is newly required" for name, _, default in added if default is None]


@pytest.mark.parametrize("release", ["format-1", "release-0.2", "release-0.3"])
def test_every_released_signature_holds(release):
    released = json.loads((ROOT / "tests/fixtures" / release / "signatures.json").read_text())
    now = public_names()
    assert released.keys() - now.keys() == set()
    found = {name: breaks(old, now[name]) for name, old in released.items()}
    assert {name: each for name, each in found.items() if each} == {}


A, B = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]


@pytest.mark.parametrize(
    "new", [[A], [B, A], [A, [*B[:2], "2"]], [A, B, ["c", "KEYWORD_ONLY", None]]]
)
def test_the_check_sees_each_kind_of_break(new):
    assert breaks([A, B], new)
