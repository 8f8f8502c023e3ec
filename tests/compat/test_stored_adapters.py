"""Jobs that release 0.3's adapters stopped go on under the plug-ins, from their newest step."""

import functools
import json
import shutil

import pytest

from tests.compat import released_adapters as jobs
from tests.support import ROOT, assert_same, read_log

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:lightning.*")]


@pytest.mark.filterwarnings("ignore:.*found no checkpoint", "ignore:The dirpath has changed")
@pytest.mark.parametrize(
    ("fresh", "resumed", "folder"),
    [
        (jobs.lightning, jobs.lightning, "trainbus"),
        (jobs.hugging_face, functools.partial(jobs.hugging_face, resume=True), "out/trainbus"),
    ],
)
@pytest.mark.parametrize("release", ["release-0.3", "release-0.4"])
def test_a_job_goes_on_exactly_and_in_its_folder(
    release, fresh, resumed, folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    whole, _ = fresh()
    stored = shutil.copytree(
        ROOT / "tests/fixtures" / release / "adapters", tmp_path / "old", symlinks=True
    )
    for newest in stored.glob("files/last-interim.ckpt"):
        newest.touch()  # git keeps no times, and "last" goes by them.
    monkeypatch.chdir(stored)
    weights, steps = resumed()
    assert steps == list(range(jobs.STOP + 1, 13))
    assert_same(weights, whole)
    attempts = json.loads((stored / folder / "run.json").read_text())["attempts"]
    assert [each["step"] for each in attempts] == [0, jobs.STOP]
    rows = read_log(stored / folder / "log.jsonl")
    assert [row["step"] for row in rows if row["event"] == "epoch_end"] == [4, 8, 12]
