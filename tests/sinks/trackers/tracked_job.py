"""`tracked_job.py TRACKER FOLDER`: a plain run, and a tracked one that is killed twice.

The first kill finds the tracker behind the checkpoint, and the second ahead of it.
"""

import importlib
import json
import multiprocessing
import os
import signal
import sys
import threading

import torch

import trainbus
from tests.support import job
from trainbus import EpochEnd, Eval, Every, Image, IterEnd, Log

TRACKER, FOLDER = sys.argv[1:]


def attempt(name, hangs_from=None, killed_at=None):
    os.setpgid(0, 0)
    run, every, sent = job(), Every(steps=1), threading.Event()
    folder = trainbus.RunFolder(
        f"{FOLDER}/{name}", config={"adam": {"lr": 0.01}}, log_every=every, report=False
    )
    run.trainer.attach(folder, trainbus.WarmupCosine(warmup_steps=3))
    if name == "tracked":
        if TRACKER == "mlflow":
            log = trainbus.MlflowLog(
                "tests", tracking_uri=f"sqlite:///{FOLDER}/mlflow.db", every=every
            )
        else:
            log = trainbus.WandbLog("tests", init={"dir": FOLDER}, every=every)
        send = log._send

        def watched(points):
            if hangs_from and points[-1][0] >= hangs_from:
                sent.set()
                threading.Event().wait()
            send(points)
            if killed_at and points[-1][0] >= killed_at - 1:
                sent.set()

        log._send = watched
        run.trainer.attach(log)

    @run.trainer.on(IterEnd)
    def kill(event):
        if event.step == killed_at:
            assert sent.wait(120)
            while not ((latest := folder.latest()) and latest.step == killed_at // 6 * 6):
                pass
            os.killpg(0, signal.SIGKILL)

    run.trainer.on(EpochEnd)(lambda _: Log({"picture": Image(torch.eye(4)), "words": "<b>hi"}))

    def step(batch):
        return {"loss": run.loss(batch), "records": [{}]}

    evals = {"val": Eval(run.evals["val"].data, step, lambda _: {"matrix": torch.eye(20)})}
    run.trainer.fit(run.data, epochs=3, evals=evals, resume=folder.latest())


def launch(*arguments):
    process = multiprocessing.get_context("fork").Process(target=attempt, args=arguments)
    process.start()
    process.join()
    return process.exitcode


torch.set_num_threads(1)
importlib.import_module(TRACKER)
torch.optim.Adam([torch.ones(1)])  # Its first use imports a good deal.
plans = [("plain",), ("tracked", 3, 8), ("tracked", None, 16), ("tracked",)]
print(json.dumps([launch(*plan) for plan in plans]))
