"""The same job under Lightning's Trainer and under ours."""

import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import threading

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.adapters.lightning_jobs import Choices, build, outcome, random_choices
from tests.support import ENV, Kill, Noisy, Once, StopAt, assert_same, python, read_log
from trainbus import Change, ResumeWarning, RollBackOnSpike, RunFolder
from trainbus.lightning import TrainbusCallback, Trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:(lightning|pytorch_lightning|torch).*",
    "ignore:.*found no checkpoint",
    "ignore::FutureWarning",
)
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


def run(choices, folder, ours=True, ckpt_path=None, **more):
    trainer, module, data, calls, rows = build(choices, folder, ours, **more)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return outcome(trainer, module, folder) | {"calls": calls, "rows": rows}


def at_the_end(found):
    return {key: value for key, value in found.items() if key not in ("calls", "rows")}


def killed(choices, folder, batches, **more):
    """Ends a run as a kill would, with no last save."""

    class Killer(__import__(choices.package, fromlist=["_"]).Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if module.seen == batches:
                raise Kill

    with pytest.raises(Kill):
        run(choices, folder, callbacks=[Killer()], **more)


CASES = {
    "plain": Choices(),
    "the other package": Choices(package="pytorch_lightning", all_hooks=True),
    "workers that augment": Choices(workers=2, hooks_draw=True),
    "a stream": Choices(data="stream", trainer={"accumulate_grad_batches": 4}),
    "manual": Choices(manual=True, val_loaders=2, trainer={"max_steps": 22}),
    "early stop": Choices(patience=1, scheduler="plateau", trainer={"max_epochs": 9}),
    "validation in mid-update": Choices(
        trainer={"accumulate_grad_batches": 2, "val_check_interval": 3, "precision": "bf16-mixed"}
    ),
    "reloaded": Choices(trainer={"reload_dataloaders_every_n_epochs": 1}, hooks_draw=True),
    "a link": Choices(save={"monitor": "val_loss", "save_last": "link", "filename": "best"}),
}
JOBS = [pytest.param(each, id=name) for name, each in CASES.items()]
JOBS += [
    pytest.param(random_choices(n), id=f"random {n}", marks=[pytest.mark.slow] * (n > 3))
    for n in range(int(os.environ.get("RANDOM_JOBS", 30)))
]


@pytest.mark.parametrize("choices", JOBS)
def test_a_job_gives_lightnings_bits_logs_and_hooks_and_outlives_a_kill(choices, tmp_path):
    theirs = run(choices, tmp_path / "theirs", ours=False)
    assert_same(run(choices, tmp_path / "ours"), theirs)
    killed(choices, tmp_path / "killed", theirs["counters"][2] - 2)
    resumed = run(choices, tmp_path / "killed", ckpt_path="last")
    assert_same(at_the_end(resumed), at_the_end(theirs))
    rows = [[step, values] for step, values in resumed["rows"] if "epoch" in values]
    assert all(row in theirs["rows"] for row in rows)


def in_a_process(folder, launcher=(), **arguments):
    given = json.dumps({"folder": str(folder), **arguments})
    command = [sys.executable, *launcher, "-m", "tests.adapters.lightning_jobs", given]
    options = {"env": ENV, "capture_output": True, "text": True, "start_new_session": True}
    return subprocess.run(command, timeout=200, **options)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_sigkill_in_mid_epoch_changes_no_bit(devices, tmp_path):
    job = {"choices": dataclasses.asdict(Choices()), "devices": devices}
    assert not (done := in_a_process(tmp_path / "a", ours=False, **job)).returncode, done.stderr
    assert in_a_process(tmp_path / "b", ours=True, kill_at=8, **job).returncode == -9
    assert not (done := in_a_process(tmp_path / "b", ours=True, **job)).returncode, done.stderr
    assert "ResumeWarning" not in done.stderr
    assert_same(*(torch.load(tmp_path / each / "outcome.pt") for each in "ab"))
    (record,) = (tmp_path / "b").rglob("run.json")
    assert json.loads(record.read_text())["attempts"][1]["step"] > 0


@pytest.mark.slow
def test_torchrun_starts_it_too(tmp_path):
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    choices = Choices(all_hooks=True, trainer={"accumulate_grad_batches": 2})
    job = {"choices": dataclasses.asdict(choices), "devices": 2}
    for name, ours in (("a", False), ("b", True)):
        done = in_a_process(tmp_path / name, launcher, ours=ours, **job)
        assert not done.returncode, done.stderr
    assert_same(*(torch.load(tmp_path / each / "outcome.pt") for each in "ab"))


@pytest.mark.slow
def test_fsdp2_on_two_ranks_resumes_exactly(tmp_path):
    def launch(name, *more):
        launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
        command = [sys.executable, *launcher, "-m", "tests.adapters.sharded_job", tmp_path / name]
        done = subprocess.run(
            [*command, *more], env=ENV, capture_output=True, text=True, timeout=200
        )
        assert not done.returncode and "ResumeWarning" not in done.stderr, done.stderr

    launch("a")
    launch("b", "5")
    launch("b")
    assert_same(*(torch.load(tmp_path / each / "weights.pt") for each in "ab"))
    assert json.loads((tmp_path / "b/run/run.json").read_text())["attempts"][1]["step"] == 5


@pytest.mark.parametrize("save", [{"every_n_train_steps": 4}, {}], ids=["mid-epoch", "epoch"])
def test_a_checkpoint_of_lightnings_goes_on_as_it_would_there(save, tmp_path):
    choices = Choices(save=save | {"save_last": True}, val_loaders=0)
    killed(choices, tmp_path / "first", 9, ours=False)
    path = tmp_path / "first/saves/last.ckpt"
    theirs = run(choices, tmp_path / "theirs", False, path)
    assert_same(at_the_end(run(choices, tmp_path / "ours", True, path)), at_the_end(theirs))
    steps = [row["step"] for row in read_log(next((tmp_path / "ours").rglob("log.jsonl")))]
    assert min(steps) > 6 and max(steps) == 18


def test_a_path_resumes_exactly_and_from_the_weights_in_that_file(tmp_path):
    whole = run(Choices(), tmp_path / "whole")
    killed(Choices(), tmp_path / "a", 9)
    path = tmp_path / "a/saves/last.ckpt"
    edited = torch.load(path)
    edited["state_dict"]["net.3.bias"] += 1
    torch.save(edited, tmp_path / "edited.ckpt")
    other = run(Choices(), tmp_path / "b", ckpt_path=tmp_path / "edited.ckpt")
    assert (other["weights"]["net.3.bias"] > whole["weights"]["net.3.bias"] + 0.5).all()
    assert_same(run(Choices(), tmp_path / "a", ckpt_path=path)["weights"], whole["weights"])


def test_a_run_that_ended_in_mid_epoch_can_be_made_longer(tmp_path):
    short, long = (Choices(scheduler=None, trainer={"max_steps": n}) for n in (8, 15))
    run(short, tmp_path / "a")
    longer = run(long, tmp_path / "a", ckpt_path="last")
    assert_same(longer["weights"], run(long, tmp_path / "b", ours=False)["weights"])


def test_last_does_not_take_another_jobs_run_in_the_same_directory(tmp_path):
    def fit(name):
        saver = pl.callbacks.ModelCheckpoint(tmp_path / name)
        trainer, module, data, *_ = build(Choices(), tmp_path, True, logger=False)
        trainer = Trainer(max_epochs=1, logger=False, callbacks=saver, **QUIET)
        trainer.fit(module, data, ckpt_path="last")
        return trainer.run_folder.name, module.seen

    assert [fit("a"), fit("b")] == [("trainbus", 6), ("trainbus-2", 6)]
    assert fit("a") == ("trainbus", 6)


def test_the_files_load_and_the_other_entry_points_agree(tmp_path):
    choices, found = Choices(save={"monitor": "val_loss"}), []
    for ours in (False, True):
        trainer, module, data, *_ = build(choices, tmp_path / str(ours), ours)
        trainer.fit(module, data)
        best = type(module).load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
        scores = trainer.test(ckpt_path="best", datamodule=data, verbose=False)
        scores += trainer.validate(module, data, verbose=False)
        found.append([best.state_dict(), dict(best.hparams), scores, trainer.predict(module, data)])
    assert_same(*found)
    folder = trainer.run_folder
    assert (
        RunFolder(folder).best().metrics["val/loss"] == trainer.checkpoint_callback.best_model_score
    )
    for command in ("show", "compare", "wait"):
        subprocess.run([sys.executable, "-m", "trainbus", command, folder], env=ENV, check=True)


def test_a_checkpoint_does_not_hold_the_loop(tmp_path, monkeypatch):
    gate, io = threading.Event(), pl.plugins.io.TorchCheckpointIO
    save = io.save_checkpoint
    monkeypatch.setattr(io, "save_checkpoint", lambda *a, **k: gate.wait(60) and save(*a, **k))

    class Opener(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 7:
                assert not gate.is_set()
                gate.set()

    choices = Choices(save={"every_n_train_steps": 4})
    assert run(choices, tmp_path, callbacks=[Opener()])["files"] == ["epoch=2-step=16.ckpt"]


def test_steering_outlasts_a_pause(tmp_path):
    def subscribers(folder):
        folder = RunFolder(tmp_path / folder / "run", keep=None, progress=False)
        return [folder, Once(at3=Change("lr", "halved", {"factor": 0.5}))]

    choices = Choices(trainer={"max_steps": 14})
    whole = run(choices, tmp_path / "a", subscribers=subscribers("a"))
    assert not torch.equal(*(x["weights"]["net.3.bias"] for x in (whole, run(choices, "plain"))))
    run(choices, tmp_path / "b", subscribers=[*subscribers("b"), StopAt(11)])
    resumed = run(choices, tmp_path / "b", ckpt_path="last", subscribers=subscribers("b")[:1])
    assert_same(resumed["weights"], whole["weights"])


def test_a_roll_back_is_refused_by_name():
    with pytest.raises(ValueError, match=r"RollBackOnSpike rolls a run back.*StopOnNonFinite"):
        Trainer(subscribers=[RollBackOnSpike()])


def test_a_mirror_is_refused_since_it_would_hold_no_weights(tmp_path):
    with pytest.raises(ValueError, match=r"mirror would not hold.*ModelCheckpoint"):
        Trainer(subscribers=[RunFolder(tmp_path / "run", mirror=str(tmp_path / "copy"))])


def test_a_job_paused_with_all_defaults_goes_on_in_the_loggers_next_version(capsys):
    def fit(*subscribers):
        trainer = Trainer(max_epochs=2, subscribers=subscribers, **QUIET)
        module = Noised()
        trainer.fit(module, DataLoader(TensorDataset(torch.randn(12, 4)), 4), ckpt_path="last")
        return trainer.run_folder, module.state_dict()

    folder, _ = fit(StopAt(4))
    assert 'call fit(..., ckpt_path="last")' in capsys.readouterr().err
    same_folder, resumed = fit()
    other_folder, whole = fit()  # The first run has finished, so this is a new one.
    assert folder == same_folder != other_folder
    assert_same(resumed, whole)
    assert [x["step"] for x in json.loads((folder / "run.json").read_text())["attempts"]] == [0, 4]


class Signals(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_validation_batch_start(self, trainer, module, batch, index, dataloader_idx=0):
        if (trainer.global_step, index) == (self.step, 1):
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("every", [3, 1.0])
def test_a_signal_in_a_validation_saves_at_once_and_the_resume_is_exact(every, tmp_path):
    choices = Choices(
        scheduler="plateau", save={"save_last": True}, trainer={"val_check_interval": every}
    )
    theirs = run(choices, tmp_path / "a", ours=False)
    with pytest.raises(SystemExit):
        run(choices, tmp_path / "b", callbacks=[Signals(9 if every == 3 else 12)])
    resumed = run(choices, tmp_path / "b", ckpt_path="last")
    assert_same(at_the_end(resumed), at_the_end(theirs))
    assert next(name for name, *_ in resumed["calls"] if "batch" in name).startswith(
        "on_validation"
    )


def test_a_long_time_without_a_save_brings_one_and_the_next_takes_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr("trainbus.sinks.checkpoints.saver.INTERIM_SECONDS", 0)
    choices = Choices(save={})
    theirs = run(choices, tmp_path / "a", ours=False)
    killed(choices, tmp_path / "b", 4)
    assert [each.name for each in (tmp_path / "b/saves").iterdir()] == ["last-interim.ckpt"]
    monkeypatch.undo()
    assert_same(at_the_end(run(choices, tmp_path / "b", ckpt_path="last")), at_the_end(theirs))


def test_with_a_folder_the_same_command_starts_and_resumes_under_lightnings_trainer(tmp_path):
    def fit(name, *subscribers):
        callback = TrainbusCallback(tmp_path / name / "run", subscribers=subscribers)
        return run(Choices(save={}), tmp_path / name, ours=False, callbacks=[callback])

    fit("a", StopAt(8))
    assert_same(at_the_end(fit("a")), at_the_end(run(Choices(save={}), tmp_path / "b", False)))
    rows = read_log(tmp_path / "a/run/log.jsonl")
    assert [row["step"] for row in rows if row["event"] == "val_end"] == [6, 12, 18]


def test_the_cli_takes_the_callback(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.setattr(sys, "argv", ["cli.py"])
    given = (
        "--trainer.callbacks+=trainbus.lightning.TrainbusCallback --trainer.callbacks.folder=run"
    )
    for epochs in (1, 2):
        more = f"--trainer.max_epochs={epochs} --trainer.accelerator=cpu"
        trainer = LightningCLI(Loaded, args=f"fit {given} {more}".split()).trainer
    attempts = json.loads((tmp_path / "run/run.json").read_text())["attempts"]
    assert trainer.global_step == 6 and [each["step"] for each in attempts] == [0, 3]


def test_each_monitor_has_a_best_and_test_scores_are_recorded(tmp_path):
    stopper = pl.callbacks.EarlyStopping("train_loss", patience=9)
    choices = Choices(save={"monitor": "val_loss"})
    trainer, module, data, *_ = build(choices, tmp_path, True, callbacks=[stopper])
    trainer.fit(module, data)
    trainer.test(module, data, verbose=False)
    record = json.loads((trainer.run_folder / "run.json").read_text())
    assert record["attempts"][-1]["end"]["best"].keys() == {"train/loss", "val/loss"}
    command = [sys.executable, "-m", "trainbus", "compare", tmp_path]
    shown = subprocess.check_output(command, env=ENV, text=True)
    assert "test/val_loss" in shown and re.search(r"lightning_logs/version_0\s", shown)


class Line(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Loaded(Line):
    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.rand(12, 4)), 4)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_explain_names_the_sample(accumulate, tmp_path, caplog):
    x = torch.rand(40, 4)
    x[29] = float("nan")
    loader, options = DataLoader(TensorDataset(x), 4), {"accumulate_grad_batches": accumulate}
    trainer = Trainer(max_epochs=1, **options, **QUIET)
    trainer.fit(Line(), loader)
    step = 8 // accumulate
    assert f"trainer.explain({step}, model, ..., run='{trainer.run_folder}')" in caplog.text
    before = sorted(tmp_path.rglob("*"))
    found = Trainer(max_epochs=1, **options, **QUIET).explain(
        step, Line(), loader, run=trainer.run_folder
    )
    assert (found.culprits, found.first_nonfinite) == ([29], "layer")
    assert sorted(tmp_path.rglob("*")) == before


def test_a_callback_that_tunes_the_rate_does_so_as_under_lightning():
    def weights(kind):
        finder = pl.callbacks.LearningRateFinder(num_training_steps=20)
        module, trainer = Loaded(), kind(max_epochs=2, callbacks=[finder], **QUIET)
        module.lr = 0.01
        trainer.fit(module)
        return module.state_dict(), module.lr

    assert_same(weights(Trainer), weights(pl.Trainer))


def test_the_package_follows_the_module():
    class Old(pytorch_lightning.LightningModule):
        __init__ = pytorch_lightning.LightningModule.__init__
        training_step, configure_optimizers = Line.training_step, Line.configure_optimizers

    module = Old()
    module.layer = torch.nn.Linear(4, 1)
    trainer = Trainer(max_steps=2, **QUIET)
    assert isinstance(trainer, pl.Trainer)
    trainer.fit(module, DataLoader(TensorDataset(torch.rand(8, 4)), 2))
    assert isinstance(trainer, pytorch_lightning.Trainer) and trainer.global_step == 2


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_script_that_silences_lightning_stays_silent(package, tmp_path):
    script = f"""
import logging, sys, {package}
from trainbus.lightning import Trainer
Trainer()
print("silenced", file=sys.stderr)
logging.getLogger("{package}").setLevel(logging.ERROR)
Trainer()
"""
    before, after = python("-c", script, cwd=tmp_path).stderr.split("silenced")
    assert "GPU available" in before and "GPU available" not in after


def shipped_callbacks():
    kinds = pl.callbacks
    return {
        "swa": lambda: kinds.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1),
        "average": lambda: kinds.WeightAveraging(),  # Lightning 2.2 lacks the class.
        "accumulation": lambda: kinds.GradientAccumulationScheduler({1: 2, 2: 4}),
        "timer": lambda: kinds.Timer("00:01:00:00"),
        "finetuning": Unfreeze,
        "cut short": CutShort,
    }


class Unfreeze(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def setup(self, trainer, module, stage):
        super().setup(trainer, module, stage)
        module.configure_optimizers = lambda: torch.optim.Adam(module.net[1:].parameters())

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class CutShort(pl.Callback):
    def setup(self, trainer, module, stage):
        module.on_train_batch_start = lambda batch, index: -1 if index == 5 else None


@pytest.mark.parametrize("name", shipped_callbacks())
def test_lightnings_own_callbacks_act_as_they_do_there(name, tmp_path):
    make, choices = shipped_callbacks()[name], Choices(scheduler=None)
    theirs = run(choices, tmp_path / "theirs", False, callbacks=[make()])
    assert_same(run(choices, tmp_path / "ours", callbacks=[make()]), theirs)
    run(choices, tmp_path / "paused", callbacks=[make()], subscribers=[StopAt(8)])
    resumed = run(choices, tmp_path / "paused", ckpt_path="last", callbacks=[make()])
    assert_same(resumed["weights"], theirs["weights"])


def test_averaged_weights_resume_exactly_from_any_of_their_epochs(tmp_path):
    def averaged(name, *given, **more):
        averaging = pl.callbacks.StochasticWeightAveraging(0.01, 1, annealing_epochs=3)
        choices = Choices(scheduler="epoch", val_loaders=0, trainer={"limit_train_batches": 3})
        return run(choices, tmp_path / name, *given, callbacks=[averaging], **more)

    for step in (2, 3, 4):
        averaged("paused", True, "last", subscribers=[StopAt(step)])
    assert_same(averaged("paused", True, "last")["weights"], averaged("theirs", False)["weights"])


def test_gradients_that_a_module_accumulates_by_itself_outlast_a_pause(tmp_path):
    class Accumulates(Line):
        def training_step(self, batch, index):
            self.manual_backward(sum((each * batch).sin().sum() for each in self.parameters()))
            if index % 3 == 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    def fit(name, stop=None):
        pl.seed_everything(0)
        module = Accumulates()
        module.automatic_optimization = False
        callback = TrainbusCallback(tmp_path / name, subscribers=[StopAt(stop)])
        trainer = pl.Trainer(max_epochs=1, callbacks=[callback], **QUIET)
        trainer.fit(module, DataLoader(torch.arange(6.0)))
        return module.state_dict()

    fit("paused", stop=4)
    assert_same(fit("paused"), fit("whole"))


def test_a_callbacks_save_after_a_signal_resumes_exactly_in_the_same_run(tmp_path):
    class Signal(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2:
                signal.raise_signal(signal.SIGTERM)

    choices, folder = Choices(trainer={"max_epochs": 1}), tmp_path / "a"
    with pytest.raises(SystemExit):
        run(choices, folder, callbacks=[Signal(), pl.callbacks.OnExceptionCheckpoint(folder)])
    saver = pl.callbacks.OnExceptionCheckpoint(folder)
    trainer, module, data, _, _ = build(choices, folder, True, callbacks=[saver])
    trainer.fit(module, data, ckpt_path="last")
    assert_same(module.state_dict(), run(choices, tmp_path / "b", ours=False)["weights"])
    assert len(list(folder.rglob("run.json"))) == 1


def test_a_blocking_save_removes_the_interim_file_too(tmp_path):
    class Own(pl.plugins.io.TorchCheckpointIO):
        pass

    choices = Choices(trainer={"max_steps": 4})
    paused = run(choices, tmp_path, plugins=[Own()], subscribers=[StopAt(3)])
    resumed = run(choices, tmp_path, ckpt_path="last", plugins=[Own()])
    assert "last-interim.ckpt" in set(paused["files"]) - set(resumed["files"])


def test_persistent_workers_resume_exactly_or_say_why_not(tmp_path):
    def fit(folder, data, *subscribers, kind=Trainer, **options):
        class Module(Line):
            def training_step(self, batch):
                return self.layer(batch[0][:, :4] + torch.rand(1)).square().mean()

            validation_step = training_step

        module, more = Module(), {"subscribers": subscribers} if subscribers else {}
        loaders = [DataLoader(data, 4, x, num_workers=1, persistent_workers=True) for x in (1, 0)]
        trainer = kind(max_epochs=3, default_root_dir=folder, logger=False, **more, **QUIET)
        trainer.fit(module, *loaders, **options)
        return module.state_dict()

    plain = TensorDataset(torch.rand(16, 4))
    fit("a", plain, StopAt(6))
    assert_same(fit("a", plain, ckpt_path="last"), fit("b", plain, kind=pl.Trainer))
    fit("c", Noisy(16), StopAt(6))
    with pytest.warns(ResumeWarning, match="persistent workers"):
        fit("c", Noisy(16), ckpt_path="last")


def test_prefetch_resumes_exactly_too(tmp_path):
    choices = Choices(workers=1, trainer={"limit_train_batches": 5})
    whole = run(choices, tmp_path / "a", prefetch=True)
    killed(choices, tmp_path / "b", 9, prefetch=True)
    resumed = run(choices, tmp_path / "b", ckpt_path="last", prefetch=True)
    assert_same(at_the_end(resumed), at_the_end(whole))
    assert whole["counters"] == [15, 3, 15]


class Noised(Line):
    def training_step(self, batch):
        return self.layer(batch[0] + torch.randn(1)).square().mean()


@pytest.mark.parametrize("loading", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_second_fit_has_lightnings_bits_under_lightnings_own_name(loading, monkeypatch):
    def weights():
        torch.manual_seed(0)
        module, trainer = Noised(), pl.Trainer(max_epochs=1, **QUIET)
        loader = DataLoader(TensorDataset(torch.randn(12, 4)), 4, shuffle=True, **loading)
        trainer.fit(module, loader)
        trainer.fit_loop.max_epochs = 3
        trainer.fit(module, loader)
        return module.state_dict()

    theirs = weights()
    monkeypatch.setattr(pl, "Trainer", Trainer)
    assert_same(weights(), theirs)
