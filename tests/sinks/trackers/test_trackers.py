"""The real clients: MLflow on a local store, and W&B offline."""

import json
import signal

import pytest

from sinks import RunFolder
from tests.support import ENV, ROOT, assert_same, python, read_log

SCRIPT = ROOT / "tests/sinks/trackers/tracked_job.py"


def curves_in_mlflow(folder):
    client = pytest.importorskip("mlflow").MlflowClient(f"sqlite:///{folder}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("tests").experiment_id])
    assert (run.data.params, run.info.status) == ({"adam.lr": "0.01"}, "FINISHED")
    for name, suffix in (("picture", "png"), ("words", "txt"), ("val/matrix", "json")):
        files = [each.path for each in client.list_artifacts(run.info.run_id, name)]
        # Those of step 6 were waiting for the hung tracker at the first kill.
        assert files == [f"{name}/step-{step:08d}.{suffix}" for step in (12, 18)]
    histories = {
        name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics
    }
    return {name: sorted((p.step, p.value) for p in points) for name, points in histories.items()}


def curves_in_wandb(folder):
    from sinks.trackers.wandb_log import offline_history

    (run_id,) = {path.stem[4:] for path in folder.glob("wandb/offline-run-*/*.wandb")}
    curves = {}
    for row in offline_history(folder / "wandb", run_id):
        for name, value in row.items():
            curves.setdefault(name, []).append((row["step"], value))
    for name in ("picture", "words", "val/matrix"):
        assert curves[name][-1][0] == 18
    return curves


@pytest.mark.parametrize("tracker", ["mlflow", "wandb"])
def test_after_kills_there_is_one_run_with_one_curve_and_the_same_weights(tracker, tmp_path):
    pytest.importorskip(tracker)
    done = python(SCRIPT, tracker, tmp_path, cwd=tmp_path, env=ENV)
    assert json.loads(done.stdout.splitlines()[-1]) == [0, -signal.SIGKILL, -signal.SIGKILL, 0]
    assert "failed" not in done.stderr
    plain, tracked = (RunFolder(tmp_path / name).latest().load() for name in ("plain", "tracked"))
    assert_same(tracked["state"], plain["state"])
    curves = {"mlflow": curves_in_mlflow, "wandb": curves_in_wandb}[tracker](tmp_path)
    rows = read_log(tmp_path / "plain/log.jsonl")
    for kind, name, curve in (
        ("iter_end", "train/loss", "train/loss"),
        ("iter_end", "lr", "lr"),
        ("val_end", "val/loss", "val/loss"),
        ("epoch_end", "train/loss", "epoch/train/loss"),
    ):
        assert curves[curve] == [(row["step"], row[name]) for row in rows if row["event"] == kind]
