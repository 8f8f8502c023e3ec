"""A run that goes from one number of ranks to another, on real processes."""

import json
from collections import Counter

import pytest
import torch

from tests.support import assert_same, python, read_log, torchrun
from tests.system import any_ranks_cases as cases
from trainbus import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("any ranks")]

LEGS = [(1, 2), (4, 4), (3, 7), (3, 8), (1, 10), (2, 12), (4, 14), (2, 0)]
"""The number of ranks, and the step at which they stop. An epoch ends at step 12."""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("any ranks")
    python(cases.__file__, root / "unbroken", 0)
    for ranks, stop in LEGS:
        arguments = cases.__file__, root / "moved", stop
        torchrun(ranks, *arguments) if ranks > 1 else python(*arguments)
    return root


def outcome(folder):
    run = RunFolder(folder, best=[cases.LOSS])
    rows = [row for row in read_log(folder / "log.jsonl") if row["event"].endswith("_end")]
    rows = [row for row in rows if row["event"] != "run_end"]
    return {
        "step": run.latest().step,
        "state": run.latest().load()["state"],
        "best": (run.best().step, run.best().load()["state"]),
        "rows": [{k: v for k, v in row.items() if "time" not in k} for row in rows],
    }


@pytest.mark.parametrize("name", cases.SAME_BITS)
def test_global_batches_give_the_same_bits(root, name):
    moved, unbroken = (outcome(root / each / "global" / name) for each in ("moved", "unbroken"))
    assert len(unbroken["rows"]) > unbroken["step"] > 14
    assert_same(moved, unbroken)


def test_a_sharded_model_agrees_to_rounding(root):
    folders = (root / each / "global" / "sharded" for each in ("moved", "unbroken"))
    moved, unbroken = (outcome(each)["state"]["model"] for each in folders)
    torch.testing.assert_close(moved, unbroken, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["everything", "repeat", "roll-backs"])
def test_one_process_explains_a_step_of_many_ranks(root, name):
    job = cases.build(root / "moved" / "global" / name, cases.SAME_BITS[name])
    found = job.trainer.explain(3, job.data, **job.fit)
    assert found.verified is True
    assert len(found.batches) == 5


@pytest.mark.parametrize("name", cases.EACH_SAMPLE_ONCE)
def test_other_ranks_train_on_each_remaining_sample_once(root, name):
    seen, said = Counter(), []
    for ranks, stop in LEGS:
        for rank in range(ranks):
            file = root / "moved" / "local" / name / f"seen-{stop or None}-{rank}.json"
            samples, warnings = json.loads(file.read_text())
            seen.update(map(tuple, samples))
        said.append(warnings)
    assert seen == Counter((epoch, sample) for epoch in (1, 2) for sample in range(240))
    for (before, _), (now, _), warnings in zip(LEGS, LEGS[1:], said[1:], strict=False):
        unit, size = ("batches", 1) if name == "list" else ("samples", 4)
        if before == now:
            assert not warnings
        elif name != "stream":
            (warning,) = warnings
            assert f"ranks was {before} and is {now}, so an update had {before * size} " in warning
            assert warning.endswith(f"{unit} and now has {now * size}.")
