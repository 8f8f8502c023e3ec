"""The same job under Lightning's Trainer and under ours."""

import dataclasses
import inspect
import json
import os
import re
import subprocess
import sys
import threading

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.adapters.classed import unclassed
from tests.adapters.lightning_jobs import Choices, build, outcome, random_choices
from tests.support import ENV, Kill, Noisy, Once, StopAt, assert_same, read_log
from trainbus import Change, ResumeWarning, Rollback, RunFolder
from trainbus.lightning import Trainer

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


@pytest.mark.parametrize("save", [{"every_n_train_steps": 4}, {}], ids=["mid-epoch", "epoch"])
def test_a_checkpoint_of_lightnings_goes_on_as_it_would_there(save, tmp_path):
    choices = Choices(save=save | {"save_last": True}, val_loaders=0)
    killed(choices, tmp_path / "first", 9, ours=False)
    path = tmp_path / "first/saves/last.ckpt"
    theirs = run(choices, tmp_path / "theirs", False, path)
    assert_same(at_the_end(run(choices, tmp_path / "ours", True, path)), at_the_end(theirs))
    steps = [row["step"] for row in read_log(next((tmp_path / "ours").rglob("log.jsonl")))]
    assert min(steps) > 6 and max(steps) == 18


def test_a_path_to_one_of_our_files_resumes_exactly_unless_its_weights_were_edited(tmp_path):
    whole = run(Choices(), tmp_path / "whole")
    killed(Choices(), tmp_path / "a", 9)
    path = tmp_path / "a/saves/last.ckpt"
    edited = torch.load(path)
    edited["state_dict"]["net.3.bias"] += 1
    torch.save(edited, tmp_path / "edited.ckpt")
    with pytest.warns(ResumeWarning, match="with these weights"):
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


def test_neither_a_checkpoint_nor_a_logger_holds_the_loop(tmp_path, monkeypatch):
    gate, io = threading.Event(), pl.plugins.io.TorchCheckpointIO
    save = io.save_checkpoint
    monkeypatch.setattr(io, "save_checkpoint", lambda *a, **k: gate.wait(60) and save(*a, **k))

    class Slow(pl.loggers.CSVLogger):
        def log_metrics(self, metrics, step=None):
            assert gate.wait(60)
            super().log_metrics(metrics, step)

    class Opener(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 7:
                assert not gate.is_set() and not list(tmp_path.rglob("*.ckpt"))
                gate.set()

    choices = Choices(save={"every_n_train_steps": 4})
    found = run(
        choices,
        tmp_path,
        callbacks=[Opener()],
        logger=Slow(tmp_path),
        subscribers=[RunFolder(tmp_path / "run", save_every=None, progress=False)],
    )
    assert found["files"] == ["epoch=2-step=16.ckpt"]
    assert len(next(tmp_path.rglob("metrics.csv")).read_text().splitlines()) > 18


def test_a_pause_steering_and_a_roll_back_are_repeated(tmp_path):
    def subscribers(folder):
        folder = RunFolder(tmp_path / folder / "run", keep=None, progress=False)
        return [folder, Once(at3=Change("lr", "halved", {"factor": 0.5}), at9=Rollback(8, 9))]

    choices = Choices(trainer={"max_steps": 14})
    whole = run(choices, tmp_path / "a", subscribers=subscribers("a"))
    assert not torch.equal(*(x["weights"]["net.3.bias"] for x in (whole, run(choices, "plain"))))
    run(choices, tmp_path / "b", subscribers=[*subscribers("b"), StopAt(11)])
    resumed = run(choices, tmp_path / "b", ckpt_path="last", subscribers=subscribers("b")[:1])
    assert_same(resumed["weights"], whole["weights"])


class Line(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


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


def shipped_callbacks():
    kinds = pl.callbacks
    return {
        "swa": lambda: kinds.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1),
        "average": kinds.WeightAveraging,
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


@pytest.mark.parametrize(
    "arguments",
    [
        {"strategy": "deepspeed_stage_2"},
        {"accelerator": "tpu"},
        {"strategy": pl.strategies.FSDPStrategy},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(arguments):
    ((name, value),) = arguments.items()
    with pytest.raises(NotImplementedError, match=name):
        Trainer(**{name: value() if callable(value) else value})


def test_the_manual_classes_every_argument_and_hook():
    hooks = pl.Callback, pl.core.hooks.ModelHooks, pl.core.hooks.DataHooks
    names = {x for each in (*hooks, pl.core.hooks.CheckpointHooks) for x in vars(each)}
    names |= {
        x
        for x in vars(pl.LightningModule)
        if re.match("configure_|.*(?<!global)_step$|optimizer_", x)
    }
    names = {x for x in names if x[0] != "_"} | set(inspect.signature(pl.Trainer).parameters)
    assert not unclassed(names, "lightning")


@pytest.mark.cuda
def test_on_a_gpu_it_gives_lightnings_bits(tmp_path):
    choices = Choices(trainer={"accelerator": "cuda", "devices": 1})
    theirs = run(choices, tmp_path / "theirs", ours=False)
    killed(choices, tmp_path / "ours", 9)
    assert_same(run(choices, tmp_path / "ours", ckpt_path="last")["weights"], theirs["weights"])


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


def test_a_pruned_model_goes_on_from_lightnings_file_with_a_warning(capsys):
    def fit(ckpt_path, *subscribers):
        callbacks = [pl.callbacks.ModelPruning("l1_unstructured", amount=0.2)]
        callbacks.append(pl.callbacks.ModelCheckpoint("files", save_last=True))
        trainer = Trainer(max_epochs=3, callbacks=callbacks, subscribers=subscribers, **QUIET)
        trainer.fit(Noised(), DataLoader(TensorDataset(torch.randn(12, 4)), 4), ckpt_path=ckpt_path)
        return trainer.global_step

    assert fit(None, StopAt(7)) == 7
    assert 'call fit(..., ckpt_path="last")' in capsys.readouterr().err
    with pytest.warns(ResumeWarning, match="goes on as Lightning would"):
        assert fit("last") == 9


@pytest.mark.parametrize("saves", [True, False])
def test_the_hint_at_a_pause_leads_to_a_resume_with_a_versioned_logger(tmp_path, capsys, saves):
    def fit(*subscribers, version=None):
        _, module, data, *_ = build(Choices(), tmp_path, True, logger=False)
        options = {"enable_checkpointing": saves, "subscribers": subscribers, **QUIET}
        logger = pl.loggers.CSVLogger(tmp_path, version=version)
        trainer = Trainer(max_epochs=1, logger=logger, **options)
        trainer.fit(module, data, ckpt_path="last")
        return trainer.run_folder

    with pytest.warns(UserWarning, match="give the logger its number"):
        first = fit(StopAt(2))
    version = int(re.search(r"give the logger version=(\d+)", capsys.readouterr().err)[1])
    assert fit(version=version) == first
    assert [each["step"] for each in json.loads((first / "run.json").read_text())["attempts"]] == [
        0,
        2,
    ]
