"""One torchrun job of two ranks. The assertions inside the ranks are in ordinary_cases.py."""

import pytest

from tests.support import ROOT, torchrun


@pytest.mark.slow
def test_ordinary_jobs_hold_on_two_ranks(tmp_path):
    pytest.importorskip("torchmetrics")
    from tests.system.ordinary_cases import CASES

    done = torchrun(2, ROOT / "tests/system/ordinary_cases.py", tmp_path, timeout=300)
    assert done.stdout.count("passed ") == 2 * len(CASES)
