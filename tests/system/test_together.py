"""Three ranks stay together. The assertions inside them are in together_cases.py."""

import pickle
import zlib

import pytest

from tests.support import ROOT, torchrun
from trainbus._checkpoint import shards

CASES = [
    "joined_gradients",
    "subgroups",
    "overflow",
    "padding",
    "resuming",
    "own_share",
    "failing_disk",
    "lazy_split",
]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    script, folder = ROOT / "tests/system/together_cases.py", tmp_path_factory.mktemp("together")
    return torchrun(3, script, folder, *CASES, check=False)


@pytest.mark.slow
@pytest.mark.xdist_group("together")
@pytest.mark.parametrize("case", CASES)
def test_a_case_passes_on_every_rank(case, launch):
    assert launch.stdout.count(f"passed {case}\n") == 3, launch.stderr[-6000:]


def test_an_index_that_a_resume_would_refuse_fails_verification(tmp_path):
    (tmp_path / "s").mkdir()
    (tmp_path / "s/.metadata").write_bytes(index := pickle.dumps(print))
    entry = {"folder": "s", "crc32": {".metadata": zlib.crc32(index)}}
    with pytest.raises(pickle.UnpicklingError, match="refused"):
        shards.verify(tmp_path / "a.pt", {"shards": entry})
