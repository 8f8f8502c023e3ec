"""Turns a run folder of release 0.3, which held the whole job, into a `checkpoint-N` folder."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from trainbus import RunFolder
from trainbus.hf.internals import MARK, STATE_FILE, library, streams_file


def add_checkpoint(folder: Path, home: Path, steps: Collection[int], trainer: Any) -> None:
    """Convert the run folder, if it is of release 0.3 and holds the job's newest step."""
    old = RunFolder(folder).latest()
    if (
        old is None
        or "job" not in (contents := old.load())["state"]
        or old.step < max(steps, default=0)
    ):
        return
    state, ranks, names = contents["state"], contents["loop"]["ranks"], library()
    target, job = home / f"checkpoint-{old.step}", state["job"]
    (target / STATE_FILE).unlink(missing_ok=True)
    old.load_into(trainer.model, "model")
    trainer._save(str(target))
    torch.save(state["optimizer"], target / names.OPTIMIZER_NAME)
    torch.save(job["scheduler"], target / names.SCHEDULER_NAME)
    if "scaler" in state:
        torch.save(state["scaler"], target / names.SCALER_NAME)
    for rank, own in enumerate(ranks):
        added = _added(own, own.get("state", state)["job"], old.step)
        added["folder"] = os.path.relpath(folder, home)
        torch.save({MARK: added}, streams_file(target, rank, len(ranks)))
    progress = job["progress"] | {"train_batch_size": trainer.args.train_batch_size}
    callbacks = [*trainer.callback_handler.callbacks, trainer.control]
    stateful = [each for each in callbacks if isinstance(each, names.ExportableState)]
    fresh = names.TrainerState(stateful_callbacks=stateful, **progress)
    record = json.loads((folder / "run.json").read_text())
    fresh.compute_steps(trainer.args, record["attempts"][-1]["total_steps"])
    fresh.save_to_json(str(target / STATE_FILE))


def _added(own: Mapping[str, Any], job: Mapping[str, Any], step: int) -> dict[str, Any]:
    opening, (epoch, batches, in_epoch, _) = own["feed"].get("opening"), job["place"]
    moment: dict[str, Any] = {"by_path": {}, "has_workers": False}
    data = {
        "opening": opening and moment | {"streams": opening["streams"]},
        "tape": {},
        "first": None,
    }
    trl = dict(job["trl"])
    return {
        "run_id": None,
        "step": step,
        "place": (epoch, batches, in_epoch and opening is not None),
        "data": data | {"now": moment | {"streams": own["streams"]}},
        "loop": {
            "trl": trl.pop("_metrics", {}),
            "tallies": job["tallies"] | trl,
            "loss": job["loss"],
        },
        "callbacks": job["callbacks"],
        "stopped_at": None,
        "control": {},
    }
