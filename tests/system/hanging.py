"""A job that hangs, for the tests that need a process of their own: `hanging.py FOLDER OPTIONS`."""

import ctypes
import json
import os
import sys
import threading
from pathlib import Path

from torch.utils.data import DataLoader

from tests.support import Noisy, job
from trainbus import Backprop, Engine, Every, RunFolder, Watchdog, distribute, split
from trainbus.sinks.control import stuck_signals, watchdog


def hang_in_python():
    threading.Event().wait()


def hang_in_c(library=ctypes.CDLL):
    """Python runs no signal handler meanwhile, as while torch waits for another rank."""
    mutex, libc = ctypes.create_string_buffer(64), library(None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def hang_holding_the_interpreter():
    hang_in_c(ctypes.PyDLL)


def main(folder, hang=None, seconds=None, rank=0):
    stuck_signals.SAY_SECONDS, stuck_signals.END_SECONDS, watchdog.SPARE_SECONDS = 0.6, 0.7, 0.5
    run, folder = job(), Path(folder)
    model, first = distribute(run.model), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"

    def loss(batch):
        if hang and first and trainer.step == 8 and int(os.environ.get("RANK", 0)) == rank:
            (folder / "hangs").touch()
            globals()[hang]()
        return (model(batch[0]) - batch[1][:, None]).pow(2).mean()

    trainer = Engine(Backprop(model, run.optimizer, loss))
    saver = RunFolder(folder, log_every=Every(steps=1), report=False, progress=False)
    trainer.attach(saver, *([Watchdog(seconds)] if seconds else []))
    data = split(DataLoader(Noisy(24), batch_size=4, shuffle=True))
    trainer.fit(data, steps=14, resume=saver.latest())


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
