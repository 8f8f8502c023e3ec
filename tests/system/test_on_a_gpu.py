"""Whole jobs for `python -m benchmarks.gpu`. Each is skipped if a package is missing or too old."""

import importlib
import importlib.util
import signal

import pytest
import torch

import trainbus
from tests.support import ENV, Kill, StopAt, assert_same, job, python

pytestmark = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.cuda)],
)

KILLED = """
import os, signal, sys, torch
from tests.support import At, job, state_of, until
from trainbus import Every, RunFolder

folder, device, kill_at = sys.argv[1], sys.argv[2], int(sys.argv[3])
torch.use_deterministic_algorithms(True)
run = job(device=device, loader={"num_workers": 1})
files = RunFolder(folder, save_every=Every(steps=4), progress=False)
run.trainer.attach(files, At(kill_at, lambda: until(files.latest) and os.kill(os.getpid(), 9)))
run.trainer.fit(run.data, epochs=3, evals=run.evals, resume=files.latest())
torch.save(state_of(run), f"{folder}/end.pt")
"""


def test_a_kill_and_a_resume_give_the_same_bits(device, tmp_path):
    def train(name, kill_at=0):
        env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", **ENV}
        return python("-c", KILLED, tmp_path / name, device, kill_at, check=not kill_at, env=env)

    train("whole")
    assert train("killed", kill_at=11).returncode == -signal.SIGKILL
    resumed = train("killed")
    assert "ResumeWarning" not in resumed.stderr
    assert_same(*(torch.load(tmp_path / each / "end.pt", "cpu") for each in ("whole", "killed")))


def test_a_lightning_job_has_lightnings_bits_also_after_a_pause(device, tmp_path):
    package = "lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning"
    pl = pytest.importorskip(package, minversion="2.2")
    from trainbus.lightning import TrainbusCallback

    class Module(pl.LightningModule):
        def __init__(self, run):
            super().__init__()
            self.model, self.run = run.model, run

        def training_step(self, batch):
            return self.run.loss(batch)

        def configure_optimizers(self):
            return self.run.optimizer

    def train(name, *callbacks):
        run = job()
        # Looking for a cluster fails where mpi4py is installed without an MPI library.
        alone = importlib.import_module(f"{package}.plugins.environments").LightningEnvironment()
        options = {"accelerator": device, "devices": 1, "plugins": [alone], "max_epochs": 3}
        trainer = pl.Trainer(default_root_dir=tmp_path / name, callbacks=[*callbacks], **options)
        trainer.fit(Module(run), run.data)
        return run.model.state_dict()

    train("ours", TrainbusCallback(tmp_path / "run", subscribers=[StopAt(8)]))
    assert_same(train("ours", TrainbusCallback(tmp_path / "run")), train("theirs"))


def test_a_trainers_job_has_the_trainers_bits_also_after_a_kill(device, tmp_path):
    hf = pytest.importorskip("transformers", minversion="4.57")
    pytest.importorskip("accelerate", minversion="1.10")

    class Killer(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 9:
                raise Kill

    def build(name, *callbacks):
        hf.set_seed(0)
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (48, 8))]
        config = hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
        options = {"use_cpu": device == "cpu", "full_determinism": device != "cpu", "save_steps": 4}
        args = hf.TrainingArguments(str(tmp_path / name), report_to=[], **options)
        return hf.Trainer(hf.GPT2LMHeadModel(config), args, None, rows, callbacks=[*callbacks])

    (theirs := build("theirs")).train()
    with pytest.raises(Kill):
        trainbus.hf.train(build("ours", Killer()))
    trainbus.hf.train(ours := build("ours"), resume_from_checkpoint=True)
    assert_same(ours.model.state_dict(), theirs.model.state_dict())
