"""Lightning jobs that are built from a few choices, for either trainer and either package."""

import importlib
import json
import os
import random
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.support import Noisy
from trainbus.lightning import Trainer

STATE_HOOKS = {"state_dict", "load_state_dict", "on_save_checkpoint", "on_load_checkpoint"}
AROUND_BACKWARD = {"on_before_zero_grad", "on_before_backward", "on_after_backward"}
AROUND_BACKWARD |= {"on_before_optimizer_step"}


@dataclass
class Choices:
    package: str = "lightning.pytorch"
    data: str = "loader"
    workers: int = 0
    val_loaders: int = 1
    scheduler: str | None = "step"
    manual: bool = False
    all_hooks: bool = False
    hooks_draw: bool = False
    patience: int | None = None
    save: dict = field(default_factory=lambda: {"every_n_train_steps": 2, "save_last": True})
    trainer: dict = field(default_factory=dict)


class Stream(IterableDataset):
    def __iter__(self):
        data = Noisy(22)
        return (data[index] for index in range(len(data)))


def random_choices(number):
    pick = random.Random(number).choice
    manual, data = pick([False, False, True]), pick(["loader", "loader", "stream", "seeded", "two"])
    val_loaders = pick([0, 1, 1, 2])
    trainer = {"precision": pick(["32-true", "32-true", "bf16-mixed"])}
    trainer |= pick([{}, {"max_steps": 11}, {"max_steps": 9, "max_epochs": -1}])
    trainer |= pick([{}, {"num_sanity_val_steps": 0}, {"limit_val_batches": 1}])
    trainer |= pick([{}, {}, {"limit_train_batches": 5}])
    trainer |= pick([{}, {"val_check_interval": 3}, {"check_val_every_n_epoch": 2}])
    if not manual:
        trainer |= {
            "accumulate_grad_batches": pick([1, 2, 4]),
            "gradient_clip_val": pick([None, 0.5]),
        }
    watches = val_loaders == 1 and "check_val_every_n_epoch" not in trainer
    watches = watches and not ("max_steps" in trainer and manual)  # It may end before it validates.
    saves = [{"every_n_train_steps": 2, "save_last": True}, {"save_last": True}]
    saves += [{"monitor": "val_loss", "save_top_k": 2}] * watches
    return Choices(
        package=pick(["lightning.pytorch", "pytorch_lightning"]),
        data=data,
        workers=pick([0, 0, 2]) * (data != "stream"),
        val_loaders=val_loaders,
        scheduler=pick([None, "step", "epoch", *["plateau"] * watches]),
        manual=manual,
        all_hooks=pick([False, True]),
        hooks_draw=pick([False, True]) and data != "stream",
        patience=pick([None, 1]) if watches else None,
        save=pick(saves),
        trainer=trainer,
    )


def module_class(pl, choices):
    class Module(pl.LightningModule):
        def __init__(self, rate=0.05):
            super().__init__()
            self.save_hyperparameters()
            layers = nn.Linear(40, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 3)
            self.net, self.seen = nn.Sequential(*layers), 0
            self.train_acc = torchmetrics.Accuracy("multiclass", num_classes=3)
            self.automatic_optimization = not choices.manual

        def training_step(self, batch, batch_idx):
            x, y = batch["a"] if choices.data == "two" else batch
            self.seen += 1
            out = self.net(x * (1 + 0.01 * self.current_epoch + 0.001 * (self.seen + batch_idx)))
            loss = F.cross_entropy(out, y)
            self.log("train_loss", loss, on_epoch=True, batch_size=len(y), sync_dist=True)
            self.log("largest", out.max().float())
            self.train_acc(out, y)
            self.log("train_acc", self.train_acc, on_step=False, on_epoch=True, batch_size=len(y))
            if choices.manual:
                self.manual_backward(loss)
                for optimizer in self.optimizers():
                    optimizer.step()
                    optimizer.zero_grad()
            return {"loss": loss, "more": 1} if choices.hooks_draw else loss

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

        test_step = validation_step

        def predict_step(self, batch):
            return self.net(batch[0])

        def on_train_epoch_start(self):
            if choices.hooks_draw:
                self.net[3].bias.data += 0.01 * torch.randn(3, device=self.device)

        def on_train_batch_end(self, outputs, batch, index):
            if choices.hooks_draw:
                self.net[3].bias.data += 0.01 * outputs["loss"] * len(batch) * torch.rand(())

        def on_save_checkpoint(self, checkpoint):
            checkpoint["seen"] = self.seen

        def on_load_checkpoint(self, checkpoint):
            self.seen = checkpoint["seen"]

        def configure_optimizers(self):
            if choices.manual:
                return [torch.optim.Adam(self.net[n].parameters(), 0.01) for n in (slice(3), 3)]
            optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
            kinds = torch.optim.lr_scheduler
            if choices.scheduler == "plateau":
                plan = {"scheduler": kinds.ReduceLROnPlateau(optimizer, patience=0)}
                plan |= {"monitor": "val_loss", "strict": False}
            elif choices.scheduler:
                steps = max(self.trainer.estimated_stepping_batches, 20)
                plan = {"scheduler": kinds.CosineAnnealingLR(optimizer, steps)}
                plan |= {"interval": choices.scheduler}
            return {"optimizer": optimizer} | ({"lr_scheduler": plan} if choices.scheduler else {})

    return Module


def build(choices, folder, ours, *, callbacks=(), **more):
    """The trainer, the module, the data module, and what their hooks and the logger are told."""
    pl, calls, rows = importlib.import_module(choices.package), [], []
    pl.seed_everything(3, workers=True)

    class Data(pl.LightningDataModule):
        def collate(self, samples):  # Through `self`, the loader refers to the whole trainer.
            return torch.utils.data.default_collate(samples)

        def train_dataloader(self):
            options = {"batch_size": 4, "num_workers": choices.workers, "collate_fn": self.collate}
            if choices.data == "stream":
                return DataLoader(Stream(), **options)
            if choices.data == "seeded":
                own = torch.Generator().manual_seed(5)
                return DataLoader(Noisy(24), shuffle=True, generator=own, **options)
            loader = DataLoader(Noisy(22), shuffle=True, **options)
            return {"a": loader, "b": DataLoader(Noisy(22), 4)} if choices.data == "two" else loader

        def val_dataloader(self):
            return [DataLoader(Noisy(7), batch_size=3) for _ in range(choices.val_loaders)]

        test_dataloader = predict_dataloader = val_dataloader

    class Rows(pl.loggers.CSVLogger):
        def log_metrics(self, metrics, step=None):
            rows.append([step, dict(metrics)])

    def noting(name):
        def hook(self, trainer, module, *args, **kwargs):
            values = {k: float(v) for k, v in trainer.callback_metrics.items()}
            calls.append(
                [name, trainer.current_epoch, trainer.global_step, module.training, values]
            )

        return hook

    names = {x for x in dir(pl.Callback) if x.startswith("on_")} | {"setup", "teardown"}
    names -= STATE_HOOKS | (set() if choices.all_hooks else AROUND_BACKWARD)
    recorder = type("Recorder", (pl.Callback,), {name: noting(name) for name in names})
    callbacks = [recorder(), pl.callbacks.LearningRateMonitor(), *callbacks]
    callbacks.append(pl.callbacks.ModelCheckpoint(Path(folder, "saves"), **choices.save))
    if choices.patience is not None:
        callbacks.append(pl.callbacks.EarlyStopping("val_loss", patience=choices.patience))
    options = {"max_epochs": 3, "log_every_n_steps": 2, "accelerator": "cpu"} | choices.trainer
    options |= {"enable_progress_bar": False, "enable_model_summary": False}
    if not choices.val_loaders:
        options["limit_val_batches"] = 0
    options |= {"logger": Rows(folder), "callbacks": callbacks, "default_root_dir": folder} | more
    trainer = (Trainer if ours else pl.Trainer)(**options)
    return trainer, module_class(pl, choices)(), Data(), calls, rows


def outcome(trainer, module, folder):
    """All that two runs of one job must agree on."""
    saver = trainer.checkpoint_callback
    return {
        "weights": module.state_dict(),
        "optimizers": [each.state_dict() for each in trainer.optimizers],
        "counters": [trainer.global_step, trainer.current_epoch, module.seen],
        "metrics": {k: float(v) for k, v in sorted(trainer.callback_metrics.items())},
        "best": Path(saver.best_model_path).name,
        "files": sorted(each.name for each in Path(folder, "saves").glob("*")),
    }


def main(folder, ours, choices, kill_at=None, **more):
    """In a process of its own. With `kill_at`, that batch gets SIGKILL once a save is on disk."""
    from tests.support import until

    choices = Choices(**choices)
    pl = importlib.import_module(choices.package)

    class Killer(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if module.seen == kill_at and trainer.is_global_zero:
                until(
                    lambda: (
                        list(Path(folder).rglob("last.ckpt"))
                        and list(Path(folder).rglob("step-*.pt"))
                    )
                )
                os.killpg(0, signal.SIGKILL)

    trainer, module, data, _, _ = build(choices, folder, ours, callbacks=[Killer()], **more)
    trainer.fit(module, data, ckpt_path="last")
    if trainer.is_global_zero:
        torch.save(outcome(trainer, module, folder), Path(folder, "outcome.pt"))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
