"""Every rank runs `sharded_job.py FOLDER [STEP]`: a job under FSDP2, paused at that step."""

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from tests.support import Noisy, StopAt
from trainbus.lightning import TrainbusCallback


class Sharded(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(40, 16), nn.Dropout(0.2), nn.Linear(16, 3))

    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def on_train_end(self):
        self.weights = [each.full_tensor().detach() for each in self.parameters()]


if __name__ == "__main__":
    folder, stop = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None
    pl.seed_everything(0)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=pl.strategies.ModelParallelStrategy(2, 1),
        max_epochs=3,
        default_root_dir=folder,
        callbacks=[TrainbusCallback(folder / "run", subscribers=[StopAt(stop)])],
        enable_progress_bar=False,
    )
    trainer.fit(module := Sharded(), DataLoader(Noisy(24), 4, shuffle=True))
    if trainer.is_global_zero:
        torch.save(module.weights, folder / "weights.pt")
