"""The other engines, each with its progress output and extras off, as its docs advise for speed.

All step the same schedule, hand every step's loss and rate to the same log, and keep one checkpoint
of the model and optimizer.
"""

import functools
import importlib.util
import logging
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.trial import Task


def ignite(task: Task) -> None:
    from ignite.engine import Engine, Events
    from ignite.handlers import Checkpoint, DiskSaver

    scheduler, optimizer = task.scheduler(), task.optimizer

    def step(engine: Engine, batch: Any) -> torch.Tensor:
        optimizer.zero_grad()
        loss = task.loss(batch)
        loss.backward()
        optimizer.step()
        return loss

    trainer = Engine(step)

    @trainer.on(Events.ITERATION_COMPLETED)
    def log_and_schedule() -> None:
        task.write(
            trainer.state.iteration, trainer.state.output.item(), optimizer.param_groups[0]["lr"]
        )
        scheduler.step()

    if every := task.scenario.save_steps:
        parts = {
            "model": task.model,
            "optimizer": optimizer,
            "scheduler": scheduler,
            "trainer": trainer,
        }
        saver = Checkpoint(parts, DiskSaver(task.folder / "checkpoints"), n_saved=1)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=every), saver)
    trainer.run(task.batches, max_epochs=1)


def lightning(task: Task, on_trainbus: bool = False) -> None:
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.plugins.io import AsyncCheckpointIO

    from trainbus.lightning import Trainer

    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = task.model

        def training_step(self, batch: Any, index: int) -> torch.Tensor:
            self.rate = task.optimizer.param_groups[0]["lr"]
            return task.loss(batch)

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            # Straight to the log, which is quicker than self.log and a Logger.
            task.write(index + 1, outputs["loss"].item(), self.rate)

        def configure_optimizers(self) -> Any:
            return [task.optimizer], [{"scheduler": task.scheduler(), "interval": "step"}]

    scenario, savers = task.scenario, []
    if scenario.save_steps or scenario.save_seconds:
        interval = timedelta(seconds=scenario.save_seconds) if scenario.save_seconds else None
        savers.append(
            pl.callbacks.ModelCheckpoint(
                task.folder / "checkpoints",
                every_n_train_steps=scenario.save_steps,
                train_time_interval=interval,
            )
        )
    trainer = (Trainer if on_trainbus else pl.Trainer)(
        default_root_dir=task.folder,
        accelerator=task.device.type,
        devices=1,
        max_epochs=1,
        logger=False,
        callbacks=savers,
        # Looking for a cluster fails where mpi4py is installed without an MPI library.
        plugins=[LightningEnvironment()]
        + ([AsyncCheckpointIO()] if savers and not on_trainbus else []),
        enable_checkpointing=bool(savers),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), _Batches(task.batches))


class _Batches:
    """Lightning would take a list for several loaders."""

    def __init__(self, batches: list[Any]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Any:
        return iter(self.batches)


def mmengine(task: Task) -> None:
    from mmengine.hooks import Hook
    from mmengine.optim import OptimWrapper
    from mmengine.runner import Runner

    base = task.optimizer.param_groups[0]["lr"]

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = task.model

        def train_step(self, batch: Any, optim_wrapper: OptimWrapper) -> dict[str, torch.Tensor]:
            optim_wrapper.update_params(loss := task.loss(batch))
            return {"loss": loss}

    class LogAndSchedule(Hook):
        def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
            task.optimizer.param_groups[0]["lr"] = base * task.factor(runner.iter)

        def after_train_iter(
            self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
        ) -> None:
            task.write(
                runner.iter + 1, outputs["loss"].item(), task.optimizer.param_groups[0]["lr"]
            )

    every = task.scenario.save_steps
    saver = {"type": "CheckpointHook", "interval": every, "by_epoch": False, "max_keep_ckpts": 1}
    off = dict.fromkeys(("runtime_info", "timer", "sampler_seed", "logger", "param_scheduler"))
    Runner(
        Model(),
        str(task.folder / "work"),
        train_dataloader=DataLoader(task.batches, batch_size=None, collate_fn=lambda batch: batch),
        optim_wrapper=OptimWrapper(task.optimizer),
        train_cfg={"by_epoch": True, "max_epochs": 1},
        default_hooks={**off, "checkpoint": saver if every else None},
        custom_hooks=[LogAndSchedule()],
        log_level="ERROR",
        experiment_name=task.folder.name,
    ).train()


def hugging_face(task: Task) -> None:
    import transformers

    transformers.logging.set_verbosity_error()

    class Log(transformers.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
            if "loss" in logs:
                task.write(state.global_step, logs["loss"], logs["learning_rate"])

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self) -> DataLoader:
            return DataLoader(
                task.batches, batch_size=None, collate_fn=lambda batch: {"batch": batch}
            )

        def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> torch.Tensor:
            return task.loss(inputs["batch"])

        def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
            return grad_norm  # Nobody else computes it for the log.

    every = task.scenario.save_steps
    arguments = transformers.TrainingArguments(
        task.folder / "checkpoints",
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="steps" if every else "no",
        save_steps=every or 0,
        save_total_limit=1,
        max_grad_norm=0,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to=[],
        use_cpu=True,
    )
    optimizers = task.optimizer, task.scheduler()
    trainer = Trainer(
        task.model, arguments, train_dataset=task.batches, optimizers=optimizers, callbacks=[Log()]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


_PEERS = {
    "Ignite": (ignite, ["ignite"]),
    "Lightning": (lightning, ["lightning"]),
    "Lightning's job on trainbus": (functools.partial(lightning, on_trainbus=True), ["lightning"]),
    "MMEngine": (mmengine, ["mmengine"]),
    "HF Trainer": (hugging_face, ["transformers", "accelerate"]),
}


def installed() -> dict[str, Callable[[Task], None] | None]:
    """Each peer, or None where it is missing."""
    warnings.filterwarnings("ignore", module="lightning|mmengine|transformers|ignite|torch")
    return {
        name: run if all(map(importlib.util.find_spec, needs)) else None
        for name, (run, needs) in _PEERS.items()
    }
