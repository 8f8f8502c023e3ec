"""Runs this folder's tests in one other pytest process, and reports each one's result here.

Only that process has the device, so use it inside tests, and not in fixtures or at import. To run
them in the process at hand, as for a debugger, set SIMULATED_GPU=1 and name only this folder.
"""

import functools
import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.simulated_gpu import LOG, install
from tests.support import ENV

HERE = Path(__file__).parent
HAS_DEVICE = bool(os.environ.get("SIMULATED_GPU"))
if HAS_DEVICE:
    install()


def pytest_collection_finish():
    if HAS_DEVICE:
        gc.freeze()  # So that the collection before each test need not go through all of torch.


@pytest.fixture(autouse=True)
def empty_log():
    if HAS_DEVICE:
        gc.collect()  # Freeing an earlier test's tensors may add to the log.
    LOG.clear()


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.xdist_group("simulated_gpu"))
    item.add_marker(pytest.mark.slow)


@functools.cache
def _results(session):
    """The other process's output, and its report of each test by module and name."""
    tests = [f"{each.path}::{each.name}" for each in session.items if each.path.parent == HERE]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-p", "no:cacheprovider", f"--junitxml={report}", f"--basetemp={folder}/tmp"]
        ran = subprocess.run(
            [sys.executable, "-m", "pytest", *options, *tests],
            env={**ENV, "SIMULATED_GPU": "1", "PYTEST_ADDOPTS": ""},
            cwd=session.config.rootpath,
            capture_output=True,
            text=True,
        )
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
        found = {(case.get("classname"), case.get("name")): case for case in cases}
    return ran.stdout + ran.stderr, found


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if HAS_DEVICE:
        return None
    output, cases = _results(pyfuncitem.session)
    case = cases.get((pyfuncitem.module.__name__, pyfuncitem.name))
    if case is None:
        pytest.fail(f"The simulation did not run this test:\n{output[-5000:]}", pytrace=False)
    for outcome in case:
        if outcome.tag in ("failure", "error"):
            pytest.fail(outcome.text, pytrace=False)
        if outcome.tag == "skipped":
            pytest.skip(outcome.get("message"))
    return True
