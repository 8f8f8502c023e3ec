"""A training script for the tests that need a process of their own: `worker.py FOLDER OPTIONS`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from torch.utils.data import DataLoader

from tests.support import Noisy, job
from trainbus import Eval, Every, IterEnd, RunFolder, ValBatch
from trainbus._common import torch_archive
from trainbus.sinks.checkpoints import store


def main(folder, workers=0, send=None, at=None, sender=None, die_in=None, epochs=3):
    run = job(loader={"num_workers": workers})
    run.evals["val"] = Eval(DataLoader(Noisy(7), 3, num_workers=workers), run.loss)
    saver = RunFolder(folder, keep=1, log_every=Every(steps=1), report=False)

    def kill_group(event):
        if [type(event).__name__, event.step] == at:
            signal_group(signal.Signals[send], sender)

    run.trainer.attach(saver)  # It sees the signal one event later, after the workers' next batch.
    run.trainer.on(IterEnd)(kill_group)
    run.trainer.on(ValBatch)(kill_group)
    if die_in:
        die_during_second_save(die_in)
    run.trainer.fit(run.data, epochs=epochs, evals=run.evals, resume=saver.latest())


def signal_group(number, sender):
    """Signal this process group, and wait for the arrival here, which may be on any thread."""
    arrived, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    if sender == "trainer":
        os.killpg(0, number)
    else:
        code = f"import os; os.killpg({os.getpgrp()}, {number.value})"
        subprocess.run([sys.executable, "-c", code], check=True, start_new_session=True)
    while os.read(arrived, 1)[0] != number:
        pass


def die_during_second_save(stage):
    owner, name = {
        "write": (torch_archive, "save"),
        "rename": (Path, "replace"),
        "prune": (store.Store, "delete"),
    }[stage]
    real = getattr(owner, name)

    def dying(*arguments):
        if "00000012" in str(arguments[-1]) or (
            stage == "prune" and 12 in arguments[0].files("step")
        ):
            if stage == "write":
                arguments[-1].write_bytes(b"PK\3\4 half")
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    setattr(owner, name, dying)


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
