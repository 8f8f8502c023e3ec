"""The Trainer's `checkpoint-N` folders, with their large files written in the background."""

import importlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from trainbus._adapting.background import AdapterSave
from trainbus._adapting.job import Job
from trainbus._adapting.patching import overrides, patched

if TYPE_CHECKING:
    from transformers import Trainer

MARK = "trainbus.json"
"""In each folder. It names the run folder, and the step of its checkpoint of the same moment."""
SAVING = "save_model", "_save", "_save_optimizer_and_scheduler"


class Saving:
    """Takes the place of the Trainer's `_save_checkpoint`."""

    def __init__(self, trainer: "Trainer", job: Job, run_folder: Path) -> None:
        self._trainer, self._job, self._run_folder = trainer, job, run_folder
        self._library = importlib.import_module("transformers.trainer")
        self._save_checkpoint, self._save_model = trainer._save_checkpoint, trainer._save
        self._rotate, self._newest = self._library.rotate_checkpoints, 0

    def __call__(self, model: torch.nn.Module, trial: object) -> None:
        trainer, job = self._trainer, self._job
        if job.question:
            return
        job.save_is_due = job.is_running
        self._newest = step = trainer.state.global_step
        if trainer.args.should_save:
            folder = Path(trainer._get_output_dir(trial), f"checkpoint-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            mark = {"folder": os.path.relpath(self._run_folder, folder), "step": job.engine.step}
            (folder / MARK).write_text(json.dumps(mark))
        if not self._may_wait():
            return self._save_checkpoint(model, trial)  # type: ignore[no-any-return]
        with (
            patched(trainer, _save=self._model, _save_optimizer_and_scheduler=self._optimizer),
            patched(self._library, rotate_checkpoints=self._rotate_later),
        ):
            self._save_checkpoint(model, trial)

    def _may_wait(self) -> bool:
        """Other code may expect the files at once. With peft, a copy costs more than a save."""
        trainer, library = self._trainer, self._library
        model, callbacks = trainer.model, trainer.callback_handler.callbacks
        has_own_way = isinstance(model, library.PreTrainedModel) and overrides(
            model, library.PreTrainedModel, "save_pretrained"
        )
        return (
            trainer.args.should_save
            and not (trainer.args.push_to_hub or trainer.args.save_on_each_node)
            and not (has_own_way or hasattr(model, "peft_config"))
            and not overrides(trainer, library.Trainer, *SAVING)
            and _home_of(self._save_checkpoint) in ("transformers", "trl")
            and not any(overrides(each, library.TrainerCallback, "on_save") for each in callbacks)
        )

    def _model(self, folder: str) -> None:
        self._job.later(AdapterSave, self._save_model, folder, self._trainer.model.state_dict())

    def _optimizer(self, folder: str) -> None:
        trainer, names = self._trainer, self._library
        state = {
            names.OPTIMIZER_NAME: trainer.optimizer.state_dict(),
            names.SCHEDULER_NAME: trainer.lr_scheduler.state_dict(),
        }
        self._job.later(AdapterSave, _write_files, folder, state)

    def _rotate_later(self, **options: object) -> None:
        def rotate(step: int) -> None:
            if step == self._newest:  # Otherwise a newer folder is there, still without weights.
                self._rotate(**options)

        self._job.later(AdapterSave, rotate, self._newest)


def _home_of(method: Callable[..., object]) -> str:
    return method.__module__.partition(".")[0]


def _write_files(folder: str, states: Mapping[str, object]) -> None:
    for name, state in states.items():
        torch.save(state, Path(folder, name))
