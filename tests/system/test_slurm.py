"""The manual's SLURM script, with the real torchrun, a real signal and a stand-in `scontrol`."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ENV, ROOT, assert_same, read_log, until
from trainbus import RunFolder
from trainbus.sinks.reports.summary import summarise

pytestmark = pytest.mark.slow

SCRIPT = re.search(r"```sh\n(#!/bin/bash\n.*?)```", (ROOT / "docs/multi-gpu.md").read_text(), re.S)

SCONTROL = """#!/bin/sh
echo "$@" >> requests
ls run/checkpoints > saved-when-requeued
"""

TRAIN = """
import os, signal, threading
from pathlib import Path

import torch

from tests.support import At, job, until
from trainbus import Backprop, Engine, RunFolder, distribute, split


def wait_for_the_signal():
    arrived = threading.Event()
    handler = signal.signal(signal.SIGTERM, lambda *call: (handler(*call), arrived.set()))
    Path(f"waiting-{os.environ['RANK']}").touch()
    until(arrived.is_set)
    signal.signal(signal.SIGTERM, handler)


def loss(batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


given = job(size=48)
model = distribute(given.model)
run = RunFolder("run", progress=False, report=False)
trainer = Engine(Backprop(model, torch.optim.Adam(model.parameters()), loss)).attach(run)
if step := int(os.environ["TIME_IS_UP_AT"]):
    trainer.attach(At(step, wait_for_the_signal))
trainer.fit(split(given.data), epochs=3, resume=run.latest())
"""


def run_job(folder, time_is_up_at=0, train=TRAIN):
    """Does what SLURM would do with the script, and returns its exit status and its output."""
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    for name, text in {"job.sh": SCRIPT[1], "bin/scontrol": SCONTROL, "train.py": train}.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    env = {
        **ENV,
        "PATH": f"{folder / 'bin'}:{Path(sys.executable).parent}:{ENV['PATH']}",
        "SLURM_JOB_ID": "1234",
        "SLURM_GPUS_ON_NODE": "2",
        "TIME_IS_UP_AT": str(time_is_up_at),
        "PET_LOCAL_ADDR": "127.0.0.1",  # torchrun's --local-addr
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    output = folder / "output"
    with output.open("w") as file:
        shell = subprocess.Popen(
            ["./job.sh"], cwd=folder, env=env, stdout=file, stderr=file, start_new_session=True
        )
    try:
        if time_is_up_at:
            until(lambda: shell.poll() is not None or len(list(folder.glob("waiting-*"))) == 2)
            assert shell.poll() is None, output.read_text()
            name = re.search(r"^#SBATCH --signal=B:(\w+)@", SCRIPT[1], re.M)[1]
            shell.send_signal(signal.Signals[f"SIG{name}"])  # "B:" means only the script's shell.
        return shell.wait(300), output.read_text()
    finally:
        if shell.poll() is None:
            os.killpg(shell.pid, signal.SIGTERM)
            shell.wait()


def test_the_job_saves_before_it_is_requeued_and_then_resumes_exactly(tmp_path):
    requeued, unbroken = tmp_path / "requeued", tmp_path / "unbroken"
    _, output = run_job(requeued, time_is_up_at=8)
    assert (requeued / "requests").read_text() == "requeue 1234\n", output
    assert summarise(requeued / "run").status == "stopped"
    last = RunFolder(requeued / "run").latest()
    assert last.step in (8, 9)  # In the middle of the second epoch. The ranks' vote takes a step.
    assert last.path.name in (requeued / "saved-when-requeued").read_text()

    for folder in (requeued, unbroken):
        status, output = run_job(folder)
        assert status == 0 and "ResumeWarning" not in output, output
        assert summarise(folder / "run").status == "finished"
    assert (requeued / "requests").read_text() == "requeue 1234\n"
    assert not (unbroken / "requests").exists()
    runs = [requeued / "run", unbroken / "run"]
    assert_same(*[(RunFolder(x).latest().load()["state"], read_log(x / "log.jsonl")) for x in runs])


def test_a_job_that_fails_is_not_requeued(tmp_path):
    status, output = run_job(tmp_path, train="raise ValueError('a bug in train.py')")
    assert status != 0 and "a bug in train.py" in output
    assert not (tmp_path / "requests").exists()
