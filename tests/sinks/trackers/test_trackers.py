"""The real clients: MLflow on a local store and on a loopback server, and W&B offline."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

from tests.support import ENV, ROOT, Once, assert_same, job, python, read_log, until
from trainbus import Every, IterEnd, Log, MlflowLog, Rollback, RollBackOnSpike, RunFolder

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
    from trainbus.sinks.trackers.wandb_log import offline_history

    (run_id,) = {path.stem[4:] for path in folder.glob("wandb/offline-run-*/*.wandb")}
    curves = {}
    for row in offline_history(folder / "wandb", run_id):
        for name, value in row.items():
            curves.setdefault(name, []).append((row["step"], value))
    for name in ("picture", "words", "val/matrix"):
        assert curves[name][-1][0] == 18
    return curves


@pytest.mark.slow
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


@pytest.fixture
def uri(tmp_path, monkeypatch):
    """That of a real MLflow server."""
    pytest.importorskip("mlflow")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--host=127.0.0.1", f"--port={port}", "--workers=1"]
    server = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", *options, "--backend-store-uri=sqlite:///db"],
        cwd=tmp_path,
        env={
            **ENV,
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        },
        start_new_session=True,
    )

    def listens():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        until(listens)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.mark.slow
def test_mlflow_ends_without_the_rolled_back_steps_and_a_fork_is_a_new_run(
    uri, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    client = pytest.importorskip("mlflow").MlflowClient(uri)

    def add_a_param(log):
        until(lambda: log.run_id)
        if not client.search_runs(["0"], "params.own = 'kept'"):
            client.log_param(log.run_id, "own", "kept")

    def fit(name, steps, resume=None, **commands):
        run, folder = job(), RunFolder(name, log_every=Every(steps=1), config={"n": 1}, keep=None)
        log = MlflowLog(tracking_uri=uri, every=Every(steps=1), errors="raise")
        run.trainer.on(IterEnd)(lambda x: Log({"words": "hi"}) if x.step in (2, 13) else None)
        run.trainer.on(IterEnd)(lambda x: add_a_param(log) if x.step == 10 else None)
        run.trainer.attach(folder, log, Once(**commands)).fit(run.data, steps=steps, resume=resume)
        return folder, log.run_id

    parent, parents_id = fit("parent", 12, at11=Rollback(8, 9))
    (run,) = client.search_runs(["0"])
    curve = sorted((p.step, p.value) for p in client.get_metric_history(parents_id, "train/loss"))
    rows = [row for row in read_log(parent.path / "log.jsonl") if row["event"] == "iter_end"]
    assert curve == [(row["step"], row["train/loss"]) for row in rows]
    assert run.data.params == {"n": "1", "own": "kept"}
    assert len(client.list_artifacts(parents_id, "words")) == 1
    assert fit("child", 14, parent.latest())[1] != parents_id
    assert len(client.search_runs(["0"])) == 2


@pytest.mark.slow
def test_a_tracker_gets_no_media_of_steps_that_a_guard_undoes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    client = pytest.importorskip("mlflow").MlflowClient(uri)
    batches = list(job().data)
    batches[-1][0].fill_(torch.nan)
    run, log = job(data=batches), MlflowLog(tracking_uri=uri, errors="raise")
    run.trainer.on(IterEnd)(lambda event: Log({"words": "hi"}))
    run.trainer.attach(RunFolder("run"), log, RollBackOnSpike(skip=3))
    assert run.trainer.fit(run.data, epochs=1).step == 3
    sent = [each.path for each in client.list_artifacts(log.run_id, "words")]
    assert sent == [f"words/step-{step:08d}.txt" for step in (1, 2, 3)]
