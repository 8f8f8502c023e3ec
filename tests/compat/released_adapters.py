"""A Lightning job and a Hugging Face job. Run with a folder, it leaves both stopped in mid-epoch.

Neither engine has saved the step of the stop, so under release 0.3 only the run folder has it.
"""

import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

import trainbus

STOP = 6
ROWS = torch.linspace(-1, 1, 64).view(16, 4)


class Pause:
    def on_iter_end(self, event):
        return trainbus.Stop("paused", final=False) if event.step == STOP else None


class Net(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Dropout(0.2), nn.Linear(4, 1))

    def forward(self, x):
        return {"loss": (super().forward(x) - 1).square().mean()}


def lightning(*subscribers):
    """In the working directory. Returns the weights, and the steps that were made."""
    import lightning.pytorch as pl

    class Job(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.steps = Net(), []

        def training_step(self, batch):
            self.steps.append(self.global_step + 1)
            return self.net(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    job, quiet = Job(), {"enable_progress_bar": False, "enable_model_summary": False}
    saver = pl.callbacks.ModelCheckpoint("files", save_last=True)
    options = {"accelerator": "cpu", "logger": False, "callbacks": [saver], **quiet}
    trainer = trainbus.lightning.Trainer(max_epochs=3, subscribers=subscribers, **options)
    trainer.fit(job, DataLoader(ROWS, 4, shuffle=True), ckpt_path="last")
    return job.state_dict(), job.steps


def hugging_face(*subscribers, resume=None):
    import transformers as hf

    class Note(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            steps.append(state.global_step)

    options = {"per_device_train_batch_size": 4, "save_steps": 4, "learning_rate": 0.01}
    args = hf.TrainingArguments("out", use_cpu=True, disable_tqdm=True, **options)
    steps, rows = [], [{"x": row} for row in ROWS]
    trainer = hf.Trainer(Net(), args, train_dataset=rows, callbacks=[Note()])
    trainbus.hf.train(trainer, resume, subscribers=subscribers)
    return trainer.model.state_dict(), steps


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    sys.orig_argv = ["python", "train.py"]
    lightning(Pause())
    hugging_face(Pause())
