"""A job whose score is a function of its records. `python -m` runs it in a process of its own."""

import math
import os
import signal
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from tests.support import Noisy, job, read_log, state_of, until
from trainbus import (
    Backprop,
    EarlyStopping,
    Engine,
    Eval,
    IterEnd,
    Monitor,
    Plateau,
    RunFolder,
    ValEnd,
    distribute,
    split,
)

MONITOR = Monitor("val/score", "max")


def wavy(records):
    """It rises and falls, so that there are bests, cuts of the rate and an early stop."""
    total = sum(each["logit"] for each in records)
    return {"score": math.sin(40 * total), "noise": float(torch.rand(())), "words": f"{total:.3f}"}


def gated(gate):
    def score(records):
        until(gate.exists)
        return wavy(records)

    return score


def build(folder, background, score=wavy, patience=5, **options):
    run = job()
    if "RANK" in os.environ:
        model, run.data = distribute(run.model), split(run.data)
        run.optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        loss = torch.nn.functional.cross_entropy
        run.trainer = Engine(Backprop(model, run.optimizer, lambda b: loss(model(b[0]), b[1])))

    def guess(batch):
        records = [{"logit": each} for each in run.model(batch[0])[:, 0]]
        return {"loss": run.loss(batch), "records": records}

    data = DataLoader(Noisy(7), batch_size=3)
    run.evals = {x: Eval(data, guess, score, background=background) for x in ("val", "test")}
    run.folder = RunFolder(folder, best=MONITOR, progress=False, report=False, **options)
    deciders = EarlyStopping(MONITOR, patience=patience), Plateau(MONITOR, factor=0.5, patience=3)
    run.trainer.attach(run.folder, *deciders)
    return run


def outcome(run, epochs=14, **options):
    resume = run.folder.latest()
    result = run.trainer.fit(run.data, epochs=epochs, evals=run.evals, resume=resume, **options)
    best, latest = run.folder.best().load(), run.folder.latest().load()
    return {
        "state": state_of(run),
        "end": [result.step, result.reason, result.metrics, list(map(list, result.best.values()))],
        "log": [list(row.items()) for row in read_log(run.folder.path / "log.jsonl")],
        "best": [best["step"], best["metrics"], best["state"], best["subscribers"]],
        "latest": [latest["subscribers"], latest["loop"]["position"], latest["best"]],
        "media": sorted(x.name for x in (run.folder.path / "media").rglob("*") if x.is_file()),
    }


if __name__ == "__main__":
    folder, background, number = Path(sys.argv[1]), sys.argv[2] == "True", int(sys.argv[3])
    gate = folder.with_name(f"{folder.name}-gate")
    gate.touch()
    run = build(folder, background, gated(gate))
    scored = []
    run.trainer.on(ValEnd)(scored.append)

    @run.trainer.on(IterEnd)
    def interrupt(event):
        """The second validation's score is under way when the signal comes."""
        if number and event.step == 12:
            len(scored[0].metrics)
            gate.unlink()
        if number and event.step == 13:
            until(run.folder.latest)
        if number and event.step == 15:
            children = Path(f"/proc/self/task/{os.getpid()}/children").read_text()
            print(children, flush=True)
            os.killpg(0, number) if number == signal.SIGTERM else os.kill(os.getpid(), number)
            gate.touch()

    found = outcome(run)
    if not int(os.environ.get("RANK", 0)):
        torch.save(found, folder / "outcome.pt")
