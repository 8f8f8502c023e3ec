"""Writes the fixtures of the release that is checked out: `python -m tests.compat.record FOLDER`.

A fork stores its parent's absolute path, so record into a folder such as /tmp/runs, and then move
that into `tests/fixtures`.
"""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from tests.compat import released_histories as histories
from tests.compat import released_jobs
from tests.compat.test_stored_runs import released_job
from tests.support import StopAt, until
from trainbus import Checkpoints, Engine, distribute


class Outside:
    """Sends `trainbus` commands at their steps, and kills the process."""

    def __init__(self, folder, shell, kill):
        self.folder, self.shell, self.kill, self.senders = folder, shell, kill, []

    def on_iter_end(self, event):
        if words := self.shell.get(event.step):
            assert not any(sender.wait(60) for sender in self.senders)
            action, *rest = words.split()
            command = [sys.executable, "-m", "trainbus", action, self.folder, *rest]
            self.senders.append(subprocess.Popen(command))
            until(lambda: list(self.folder.glob("commands/*/*.json")))
            time.sleep(2)  # The run looks for commands four times a second.
        if event.step == self.kill:
            time.sleep(2)  # For the writers to catch up.
            os.kill(os.getpid(), signal.SIGKILL)


def attempt(folder, shell=None, kill=None, **options):
    outside = Outside(folder, shell or {}, kill)
    histories.train(folder, outside, **options)
    assert not any(sender.wait() for sender in outside.senders)


def run(folder, attempts):
    for options in attempts:
        options = histories.SCRIPTS[folder.name] | options
        process = multiprocessing.Process(target=attempt, args=[folder], kwargs=options)
        process.start()
        process.join()
        assert process.exitcode == (-signal.SIGKILL if "kill" in options else 0)


def record_histories(folder, scratch):
    opened, ends = {}, {}
    for name, attempts in histories.ATTEMPTS.items():
        run(folder / name, attempts)
        opened[name] = histories.state_of(folder / name)
        if parent := histories.SCRIPTS[name].get("parent"):
            shutil.copytree(folder / parent, scratch / name / parent)
        run(scratch / name / name, histories.unbroken(name))
        ends[name] = histories.state_of(scratch / name / name)
    for name, table in (("opened", opened), ("ends", ends)):
        write(folder / f"{name}.json", table)


def save_shard(rank, folder, scratch):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"file://{scratch}/group", rank=rank, world_size=2)
    model = torch.nn.Linear(2, 3)
    model.load_state_dict({"weight": torch.arange(6.0).view(3, 2), "bias": torch.ones(3)})
    state = {"model": distribute(model, shard=True, cpu=True)}
    Engine(lambda batch: None, state=state).attach(Checkpoints(folder)).fit([0], epochs=1)


def write(path, table):
    rows = ",\n".join(f"{json.dumps(key)}: {json.dumps(row)}" for key, row in table.items())
    path.write_text(f"{{\n{rows}\n}}\n")


def record(folder, scratch):
    sys.orig_argv = ["python", "train.py"]
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    record_histories(folder / "histories", scratch)
    arguments = folder / "sharded", scratch
    torch.multiprocessing.start_processes(save_shard, arguments, nprocs=2, start_method="fork")
    released_jobs.record(folder)
    released_job(folder / "run", StopAt(released_jobs.STOP))
    for lock in list(folder.rglob("*.lock")):
        lock.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(sys.argv[1]).resolve(), Path(scratch))
