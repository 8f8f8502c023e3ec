"""A training script for the tests that need a process of their own: `worker.py FOLDER OPTIONS`."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from engine import Eval, Every, IterEnd, ValBatch
from sinks import RunFolder
from sinks.checkpoints import store
from tests.support import Noisy, job


def main(folder, workers=0, send=None, at=None, die_in=None, epochs=3):
    run = job(loader={"num_workers": workers})
    run.evals["val"] = Eval(DataLoader(Noisy(7), 3, num_workers=workers), run.loss)
    saver = RunFolder(folder, keep=1, log_every=Every(steps=1), report=False)

    def kill_group(event):
        if [type(event).__name__, event.step] == at:
            os.killpg(0, signal.Signals[send])

    run.trainer.on(IterEnd)(kill_group)
    run.trainer.on(ValBatch)(kill_group)
    run.trainer.attach(saver)
    if die_in:
        die_during_second_save(die_in)
    run.trainer.fit(run.data, epochs=epochs, evals=run.evals, resume=saver.latest())


def die_during_second_save(stage):
    owner, name = {
        "write": (torch, "save"),
        "rename": (Path, "replace"),
        "prune": (store.Store, "prune"),
    }[stage]
    real = getattr(owner, name)

    def dying(*arguments):
        if "00000012" in str(arguments[-1]) or (stage == "prune" and 12 in arguments[-1]):
            if stage == "write":
                arguments[-1].write_bytes(b"PK\3\4 half")
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    setattr(owner, name, dying)


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
