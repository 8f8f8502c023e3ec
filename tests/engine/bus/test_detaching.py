"""`detach`, and notebook cells that are run twice."""

import pytest
from torch.optim.lr_scheduler import StepLR

from tests.support import At, Holder, Rows, counter, job, read_log
from trainbus import (
    Checkpoints,
    Every,
    IterEnd,
    JsonlLog,
    RunFolder,
    ScaleLR,
    TorchScheduler,
    WarmupCosine,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def rates_of(trainer):
    rates = []
    trainer.on(IterEnd)(lambda event: rates.append(event.rates["lr"]))
    return rates


class Halve(Holder):
    def on_iter_end(self, event):
        return ScaleLR(0.5)


@pytest.mark.parametrize("by", ["object", "class", "name"])
def test_detach_in_mid_run_takes_the_handlers_the_state_and_the_factor(by, tmp_path):
    run, halve, saver = job(), Halve(0), Checkpoints(tmp_path)
    named = {"object": halve, "class": Halve, "name": "Halve"}[by]
    rates = rates_of(run.trainer.attach(halve, saver, At(3, lambda: run.trainer.detach(named))))
    run.trainer.fit(run.data, epochs=1)
    assert rates == [0.01, 0.005, 0.005, 0.01, 0.01, 0.01]
    saved = saver.latest().load()
    assert (list(saved["subscribers"]), saved["loop"]["factors"]) == (["Checkpoints"], {})


def test_a_bundle_leaves_whole_and_lets_go_of_its_folder(tmp_path):
    run, folder = job(), RunFolder(tmp_path, save_every=Every(steps=1), report=False)
    run.trainer.attach(folder, At(3, lambda: run.trainer.detach(folder))).fit(run.data, epochs=1)
    assert [known.label for known in run.trainer.bus.subscribers] == ["At"]
    assert folder.latest().step == 2
    run = job()
    assert run.trainer.attach(folder).fit(run.data, epochs=1, resume=folder.latest()).step == 6


def test_detaching_a_stranger_is_refused_and_detaches_nothing():
    trainer, log = counter(), Rows()
    with pytest.raises(ValueError, match=r"Rows is not attached. These are: \['Rows'\]"):
        trainer.attach(log).detach(log, Rows())
    assert trainer.bus.iter_end.receivers


def test_a_disconnected_function_leaves_no_record_and_no_factor():
    run = job()
    rates, signal = rates_of(run.trainer), run.trainer.bus.run_start
    for _ in range(2):
        with signal.connected_to(lambda event: ScaleLR(0.5)):
            run.trainer.fit(run.data, steps=1)
    run.trainer.fit(run.data, steps=1)
    assert (rates, len(run.trainer.bus.subscribers)) == ([0.005, 0.005, 0.01], 1)


def test_a_cell_with_files_can_be_run_again(tmp_path, capsys):
    run = job()
    for epochs in (1, 2):
        folder, log = RunFolder(tmp_path, report=False), JsonlLog(tmp_path / "own")
        run.trainer.attach(folder, log).fit(run.data, epochs=epochs, resume=folder.latest())
    for name in ("log.jsonl", "own"):
        assert [r["step"] for r in read_log(tmp_path / name) if r["event"] == "epoch_end"] == [
            6,
            12,
        ]
    assert capsys.readouterr().out.count("Ended at") == 2


@pytest.mark.parametrize("fit_between", [False, True])
@pytest.mark.parametrize("kind", ["schedule", "tracker", "torch scheduler", "function", "lambda"])
def test_a_cell_that_is_run_again_replaces_what_has_run(kind, fit_between):
    run = job()
    scheduler = StepLR(run.optimizer, 1) if kind == "torch scheduler" else None
    names = {
        **globals(),
        "TorchScheduler": TorchScheduler,
        "trainer": run.trainer,
        "scheduler": scheduler,
    }
    cell = {
        "schedule": "trainer.attach(WarmupCosine(warmup_steps=4))",
        "tracker": "trainer.attach(Rows())",
        "torch scheduler": "trainer.attach(TorchScheduler(scheduler, Every(steps=1)))",
        "function": "@trainer.on(IterEnd)\nasync def log(event): pass",
        "lambda": "trainer.on(IterEnd)(lambda event: None)",
    }[kind]
    exec(cell, names)
    if fit_between:
        run.trainer.fit(run.data, steps=2)
    count = len(run.trainer.bus.subscribers)
    if fit_between or kind in ("function", "lambda"):
        exec(cell, names)
        assert len(run.trainer.bus.subscribers) == count
    else:  # Two alike before any run may be meant.
        with pytest.warns(UserWarning, match=r"is now attached twice.*trainer.detach\("):
            exec(cell, names)


def test_a_log_that_is_attached_again_before_any_run_writes_once(tmp_path):
    trainer = counter()
    for _ in range(2):
        trainer.attach(JsonlLog(tmp_path / "log", every=Every(steps=1)))
    trainer.fit([0, 1], steps=2)
    assert [row["step"] for row in read_log(tmp_path / "log")] == [1, 2, 2]


def test_a_schedule_for_another_optimizer_replaces_none():
    trainer = job().trainer.attach(WarmupCosine(optimizer="optimizer"))
    trainer.fit(job().data, steps=1)
    assert len(trainer.attach(WarmupCosine(optimizer="other")).bus.subscribers) == 2


def test_an_edited_schedule_beside_the_old_one_is_named_and_detach_mends_it():
    run = job()
    rates = rates_of(run.trainer.attach(WarmupCosine(warmup_steps=2)))
    with pytest.warns(UserWarning, match="WarmupCosine#2 and another WarmupCosine scale one"):
        run.trainer.attach(WarmupCosine(warmup_steps=4)).fit(run.data, steps=2)
    run.trainer.detach(WarmupCosine).attach(WarmupCosine(warmup_steps=4)).fit(run.data, steps=2)
    assert rates[2:] == [0, 0.0025]


def test_namesakes_that_differ_are_no_repeat(tmp_path):
    trainer = counter()
    for number in (1, 2):
        trainer.attach(At(number, list)).attach(JsonlLog(tmp_path / f"{number}/log"))
        trainer.on(IterEnd)(lambda event: None)
    trainer.fit([1], epochs=1)
    assert len(trainer.bus.subscribers) == 6
