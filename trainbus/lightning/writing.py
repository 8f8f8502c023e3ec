"""Moves `ModelCheckpoint`'s files and the loggers' calls off the training thread."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainbus._adapting.background import AdapterLog, AdapterSave
from trainbus._adapting.job import Job
from trainbus._adapting.patching import overrides, patched
from trainbus.lightning.packages import package_of, part_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import Logger

MARK = "trainbus"
"""The key under which a `.ckpt` file names its run folder and the step."""
SAVED_BY_CALLBACK = "_last_global_step_saved", "_last_checkpoint_saved"
"""What `ModelCheckpoint` leaves out of its own state."""


def model_checkpoints(trainer: "Trainer") -> list["ModelCheckpoint"]:
    kind = part_of(trainer, "callbacks").ModelCheckpoint
    return [each for each in trainer.callbacks if isinstance(each, kind)]


class Writing:
    def __init__(self, trainer: "Trainer", job: Job) -> None:
        self._trainer, self._job = trainer, job
        self._savers = model_checkpoints(trainer)
        self._exists: dict[str, bool] = {}
        """For each file that this run has saved or removed, whether it is to be there by now."""
        self._is_put_off = False

    def state_dict(self) -> dict[str, Any]:
        own = [[getattr(each, name) for name in SAVED_BY_CALLBACK] for each in self._savers]
        return {"exists": self._exists, "callbacks": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._exists = dict(state["exists"])
        for saver, values in zip(self._savers, state["callbacks"], strict=False):
            vars(saver).update(zip(SAVED_BY_CALLBACK, values, strict=True))

    @contextlib.contextmanager
    def in_the_background(self) -> Iterator[None]:
        trainer, strategy = self._trainer, self._trainer.strategy
        package = part_of(trainer)
        movable = [each for each in trainer.loggers if _is_lightnings(each, package.loggers.Logger)]
        staying = [each for each in trainer.loggers if each not in movable]
        # Any other code may expect the file as soon as the call returns.
        may_wait = type(strategy.checkpoint_io).__name__ == "TorchCheckpointIO" and not any(
            overrides(each, package.loggers.Logger, "after_save_checkpoint") for each in staying
        )
        with contextlib.ExitStack() as stack:
            save = functools.partial(self._save, strategy.save_checkpoint)
            remove = functools.partial(self._remove, strategy.remove_checkpoint)
            stack.enter_context(patched(strategy, save_checkpoint=save, remove_checkpoint=remove))
            for saver in self._savers:
                own: dict[str, object] = {
                    "file_exists": functools.partial(self._file_exists, saver)
                }
                if self._job.question:
                    own["_link_checkpoint"] = lambda *_: None
                elif may_wait and type(saver) is package.callbacks.ModelCheckpoint:
                    own["_save_checkpoint"] = self._putting_off(saver._save_checkpoint)
                    own["_remove_checkpoint"] = self._putting_off(saver._remove_checkpoint)
                    own["_link_checkpoint"] = functools.partial(self._link, saver._link_checkpoint)
                stack.enter_context(patched(saver, **own))
            for logger in movable:
                stack.enter_context(self._moved(logger))
            if movable and not staying:
                stack.enter_context(patched(trainer._logger_connector, log_metrics=self._log))
            yield

    def _putting_off(self, method: Callable[..., object]) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            with patched(self, _is_put_off=True):
                method(*arguments)

        return call

    def _do(self, function: Callable[..., object], *arguments: object) -> None:
        if self._is_put_off:
            self._job.later(AdapterSave, function, *arguments)
        elif not self._job.question:
            function(*arguments)

    def _save(
        self, save: Callable[..., None], checkpoint: dict[str, Any], filepath: str, **options: Any
    ) -> None:
        if folder := self._trainer.run_folder:
            checkpoint[MARK] = {"folder": str(folder), "step": self._job.engine.step}
        self._exists[os.fspath(filepath)], self._job.save_is_due = True, self._job.is_running
        # Settings may be objects of any kind, and do not change.
        settings = {k: checkpoint.pop(k) for k in list(checkpoint) if "hyper_parameters" in k}
        if self._trainer.is_global_zero:
            self._do(lambda copied: save(copied | settings, filepath, **options), checkpoint)

    def _remove(self, remove: Callable[[str], None], filepath: str) -> None:
        self._exists[os.fspath(filepath)] = False
        self._do(remove, filepath)

    def _link(self, link: Callable[..., None], trainer: "Trainer", target: str, path: str) -> None:
        self._exists[path] = True
        self._job.later(AdapterSave, link, _Alone(trainer.is_global_zero), target, path)

    def _file_exists(self, saver: "ModelCheckpoint", path: str, trainer: "Trainer") -> bool:
        """A file from steps that a kill has undone is written again, under its name."""
        exists = self._exists.get(path)
        if exists is None and trainer.is_global_zero:
            exists = saver._fs.exists(path) and _folder_of(path) != str(trainer.run_folder)
        found: bool = trainer.strategy.reduce_boolean_decision(bool(exists), all=False)
        return found

    def _moved(self, logger: "Logger") -> contextlib.AbstractContextManager[None]:
        later, write, flush = self._job.later, logger.log_metrics, logger.save
        after_save = logger.after_save_checkpoint

        def write_numbers(metrics: Mapping[str, Any], step: int | None) -> None:
            write({k: v.item() if _is_number(v) else v for k, v in metrics.items()}, step)

        def log_metrics(metrics: Mapping[str, Any], step: int | None = None) -> None:
            later(AdapterLog, write_numbers, dict(metrics), step)

        def save() -> None:
            later(AdapterLog, flush)

        def after_save_checkpoint(saver: "ModelCheckpoint") -> None:
            later(AdapterSave, lambda: after_save(saver))

        return patched(
            logger, log_metrics=log_metrics, save=save, after_save_checkpoint=after_save_checkpoint
        )

    def _log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Lightning's own would wait for the device, to turn the values into numbers."""
        if not metrics:
            return
        trainer, row = self._trainer, dict(metrics)
        trainer._logger_connector._logged_metrics.update(metrics)
        if step is None and "step" in row:
            step = int(row.pop("step"))
        elif step is None:
            step = trainer.fit_loop.epoch_loop._batches_that_stepped
            row.setdefault("epoch", trainer.current_epoch)
        for logger in trainer.loggers:
            logger.log_metrics(metrics=row, step=step)
            logger.save()


class _Alone:
    """A trainer for a writer's thread, where the ranks cannot meet."""

    def __init__(self, is_global_zero: bool) -> None:
        self.is_global_zero, self.strategy = is_global_zero, self

    def barrier(self) -> None:
        pass


def _is_number(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _is_lightnings(logger: "Logger", base: type) -> bool:
    """Whether it is one of the loggers that come with Lightning, which bear another thread."""
    kinds = [each for each in type(logger).__mro__ if issubclass(each, base) and each is not base]
    return any(each.__module__.startswith(f"{package_of(logger)}.loggers") for each in kinds)


def _folder_of(path: str) -> str | None:
    with contextlib.suppress(Exception):  # Any file of that name counts as another run's.
        return str(torch.load(path, "cpu", weights_only=True, mmap=True)[MARK]["folder"])
    return None
