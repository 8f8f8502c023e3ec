"""Real torchrun jobs on gloo. The assertions inside the ranks are in rank_cases.py."""

import pickle
import shutil

import pytest
import torch

from tests.support import ROOT, torchrun
from tests.system import rank_cases
from trainbus import RunFolder, distribute, split
from trainbus._checkpoint import shards

CASES = ROOT / "tests/system/rank_cases.py"
launched = pytest.mark.xdist_group("launches")
COMMON = [
    "means",
    "gradients",
    "shuffling",
    "agreement",
    "emitting",
    "resuming",
    "empty_batches",
    "everyday",
    "healing",
    "steering",
    "own_state",
    "slack",
    "failures",
]


def test_one_process_needs_no_change(tmp_path):
    model, data = torch.nn.Linear(1, 1), [1]
    assert distribute(model, shard=True) is model and split(data) is data
    rank_cases.means(tmp_path)


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """Three ranks, then two, each through all their cases: one launch takes many seconds."""
    folder, done = tmp_path_factory.mktemp("ranks"), {}
    for ranks, last in ((3, "leave_for_other_ranks"), (2, "take_over")):
        done[ranks] = torchrun(ranks, CASES, folder, last, *COMMON, check=False)
        for case in COMMON:
            shutil.rmtree(folder / case, ignore_errors=True)
    return folder, done


@pytest.mark.slow
@launched
@pytest.mark.parametrize(
    ("ranks", "case"), [(2, "take_over"), *((ranks, case) for ranks in (2, 3) for case in COMMON)]
)
def test_a_case_passes_on_every_rank(ranks, case, launches):
    done = launches[1][ranks]
    assert done.stdout.count(f"passed {case}\n") == ranks, done.stderr[-6000:]


@pytest.mark.slow
@launched
def test_one_process_takes_over_from_three_ranks(launches):
    rank_cases.take_over(launches[0] / "one")


@pytest.mark.slow
@launched
def test_shards_are_pruned_with_their_checkpoint_and_verified(launches, tmp_path):
    shutil.copytree(launches[0] / "handed-True", tmp_path / "handed-True")
    sharded = RunFolder(tmp_path / "handed-True")
    files = sharded.path / "checkpoints"
    assert {p.stem for p in files.glob("*.pt")} == {
        p.name.partition(".")[0] for p in files.glob("*.shards")
    }
    (shard,) = files.glob("step-00000004.*.shards/__2_0.distcp")
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    with pytest.warns(UserWarning, match="__2_0.distcp.*checksum"):
        assert sharded.latest().step == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "words"), [("one_rank_raises", "ZeroDivisionError"), ("full_disk", "disk full")]
)
def test_a_failure_ends_every_rank(case, words, tmp_path):
    done = torchrun(2, CASES, tmp_path, case, check=False, timeout=90)
    assert done.returncode != 0
    assert words in done.stderr
    assert "passed" not in done.stdout and "SIGKILL" not in done.stderr


LEAVING = """
import atexit, pathlib, torch

def threads():
    return sum("gloo_run" in p.read_text() for p in pathlib.Path("/proc/self/task").glob("*/comm"))

atexit.register(lambda: print(f"ended {threads() < during[0]}\\n", end=""))  # Runs last.
from trainbus import Backprop, Engine, distribute, split

model, during = distribute(torch.nn.Linear(2, 1)), []
trainer = Engine(Backprop(model, torch.optim.SGD(model.parameters()), lambda x: model(x).sum()))
trainer.bus.iter_end.connect(lambda event: during.append(threads()))
trainer.fit(split([torch.ones(1, 2)] * 2), epochs=1)
"""


@pytest.mark.slow
def test_the_threads_that_carry_votes_end_before_python_does(tmp_path):
    (tmp_path / "job.py").write_text(LEAVING)
    assert torchrun(2, tmp_path / "job.py").stdout.count("ended True") == 2


def test_a_failed_step_releases_the_ranks_that_wait_for_its_gradients(tmp_path):
    assert torchrun(2, CASES, tmp_path, "step_raises", timeout=90).stdout.count("passed") == 2


@pytest.mark.slow
def test_torchrun_brings_a_killed_rank_back_to_the_same_bits(tmp_path):
    assert torchrun(2, "--max-restarts=1", CASES, tmp_path, "restart").stdout.count("passed") == 2


def test_the_index_of_shards_cannot_name_arbitrary_code(tmp_path):
    (tmp_path / "s").mkdir()
    (tmp_path / "s/.metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(pickle.UnpicklingError, match="refused"):
        shards.assemble(tmp_path / "a.pt", {"shards": {"folder": "s"}})
