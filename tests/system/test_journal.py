"""Which decisions hold after a kill or a roll-back, and how the journal's file is written."""

import errno
import math
import os
import shutil

import pytest
import torch
from torch import nn

from tests.support import At, Kill, Once, assert_same, kill, read_log, seed, until
from trainbus import (
    Backprop,
    Change,
    Engine,
    Every,
    IterEnd,
    Rollback,
    RollBackOnSpike,
    RunFolder,
    RunStart,
    SinkError,
)
from trainbus._common import aio
from trainbus.sinks import mirror
from trainbus.sinks.support import appending

DATA = list(torch.randn(12, 4, 3, generator=torch.Generator().manual_seed(0)))


def folder(path, **options):
    options = {"save_every": Every(steps=4), "log_every": Every(steps=1), "keep": None, **options}
    return RunFolder(path, progress=False, report=False, **options)


def trainer_for(*subscribers, lr=0.125, **options):
    seed(0)
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.5)
    step = Backprop(model, optimizer, lambda x: model(x).square().mean(), **options)
    return Engine(step).attach(*subscribers), model


def fit(path, *extra, data=DATA, lr=0.125, steps=12, resume=None, mirror=None, **options):
    """Returns the weights, and each step's rate as a factor on 0.125."""
    run = folder(path, mirror=mirror)
    trainer, model = trainer_for(run, *extra, lr=lr)
    trainer.fit(data, epochs=1, steps=steps, resume=resume or run.latest(), **options)
    rows = read_log(path / "log.jsonl")
    return model.state_dict(), [row["lr"] * 8 for row in rows if row["event"] == "iter_end"]


def rate(factor, outside=False):
    return Change("lr", f"times {factor}", {"factor": factor}, outside=outside)


class Rule:
    """Returns `command(event)` at each step."""

    def __init__(self, command):
        self.command = command

    def on_iter_end(self, event):
        return self.command(event)


def always_at(step, command):
    return Rule(lambda event: command if event.step == step else None)


def journal(path):
    return read_log(path / "journal.jsonl")


def poisoned(step):
    return [x * math.nan if n == step else x for n, x in enumerate(DATA, 1)]


def without(*steps):
    return [x for n, x in enumerate(DATA, 1) if n not in steps]


@pytest.mark.parametrize("undone_at", [5, 6])
def test_the_newest_rate_from_outside_wins_over_one_that_a_crash_left(undone_at, tmp_path):
    with pytest.raises(Kill):
        fit(tmp_path, Once(at6=rate(50, outside=True)), At(7, kill))
    with pytest.raises(Kill):
        fit(tmp_path, always_at(undone_at, rate(1, outside=True)), At(7, kill))
    assert_same(fit(tmp_path), fit(tmp_path / "twin"))


@pytest.mark.filterwarnings("ignore:.*is later than step")
def test_an_edit_that_was_gone_back_from_does_not_return(tmp_path):
    fit(tmp_path, steps=8)
    fit(tmp_path, steps=10, lr=4.0, apply_changes=True)
    early = folder(tmp_path).latest().read(tmp_path / "checkpoints/step-00000004.pt")
    _, factors = fit(tmp_path, lr=0.0625, resume=early, apply_changes=True)
    assert factors == [1] * 4 + [0.5] * 8


def test_a_handlers_change_goes_with_the_step_that_caused_it(tmp_path):
    calm = Rule(lambda event: rate(0.5) if math.isnan(event.metrics["train/loss"]) else None)
    healed = fit(tmp_path / "a", calm, RollBackOnSpike(), data=poisoned(7))
    assert_same(healed, fit(tmp_path / "b", data=without(7)))


def test_a_change_that_comes_with_a_rollback_outlasts_it_and_a_kill(tmp_path):
    with pytest.raises(Kill):
        fit(tmp_path, Once(at7=[Rollback(6, 7), rate(0.5)]), At(8, kill))
    assert fit(tmp_path)[1] == [1] * 7 + [0.5] * 3


@pytest.mark.parametrize("by", [5, 6, 7], ids=["earlier", "at its step", "later"])
def test_a_redone_handler_stands_to_a_persons_change_as_it_did_before(by, tmp_path):
    def factors(name, *extra, **options):
        both = always_at(by, rate(0.25)), Once(at6=rate(2, outside=True))
        return fit(tmp_path / name, *both, *extra, **options)[1]

    assert factors("a", RollBackOnSpike(skip=4), data=poisoned(8)) == factors(
        "b", data=without(5, 6, 7, 8)
    )


def test_a_change_that_is_given_again_is_no_new_entry_and_no_new_remedy(tmp_path):
    data = DATA[:3] + [DATA[0] * math.nan] * 9
    trainer, _ = trainer_for(folder(tmp_path), always_at(2, rate(0.5)), RollBackOnSpike(tries=2))
    assert trainer.fit(data, epochs=1).reason.startswith("diverged")
    assert [entry["kind"] for entry in journal(tmp_path)] == ["lr", "rollback", "rollback"]


@pytest.mark.parametrize("text", [0.5, None, OSError("hot")])
def test_a_change_with_any_text_can_be_read_back(text, tmp_path):
    fit(tmp_path, Once(at2=Change("note", text)), steps=3)
    assert len(fit(tmp_path)[1]) == 12
    assert [entry["text"] for entry in journal(tmp_path)] == [str(text)]


@pytest.mark.parametrize("factors", [(0.5, 0.25), (0.25, 0.5)])
def test_of_two_lambdas_changes_the_same_one_counts_in_either_order(factors, tmp_path):
    trainer, _ = trainer_for(folder(tmp_path))
    for factor in factors:
        trainer.on(IterEnd)(lambda event, factor=factor: rate(factor) if event.step == 1 else None)
    trainer.fit(DATA, steps=2)
    assert read_log(tmp_path / "log.jsonl")[-1]["lr"] == 0.125 * 0.5


def notes():
    return Rule(lambda event: Change("note", "seen", {"at": event.step}))


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux")
def test_the_bytes_written_grow_as_the_entries_do(tmp_path):
    def written():
        with open("/proc/self/io") as file:
            return int(file.read().split("wchar:")[1].split()[0])

    def cost(steps):
        trainer, _ = trainer_for(folder(tmp_path / str(steps), save_every=None), notes())
        before = written()
        trainer.fit(DATA, steps=steps)
        assert len(journal(tmp_path / str(steps))) == steps
        return written() - before

    cost(1)  # Python may compile modules.
    assert cost(120) < 7 * cost(30)


def once_recorded(path, count, action):
    def act():
        file = path / "journal.jsonl"
        until(lambda: file.exists() and file.read_bytes().count(b"\n") == count)
        action(file)

    return At(count + 1, act)


@pytest.mark.parametrize("harm", [os.unlink, lambda file: file.write_bytes(b"{}\n")])
def test_a_journal_that_is_deleted_or_replaced_in_mid_run_is_written_anew(harm, tmp_path):
    fit(tmp_path, notes(), once_recorded(tmp_path, 3, harm), steps=6)
    assert [entry["step"] for entry in journal(tmp_path)] == [1, 2, 3, 4, 5, 6]


def fill_the_disk(monkeypatch, times):
    """The journal's next writes get half way."""
    failures = iter(range(times))

    def failing(write):
        def half(target, data):
            if "journal" in str(target) and next(failures, None) is not None:
                write(target, data[: len(data) // 2])
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(target, data)

        return half

    monkeypatch.setattr(appending, "_write", failing(appending._write))
    monkeypatch.setattr("pathlib.Path.write_bytes", failing(appending.Path.write_bytes))


def test_a_disk_that_is_full_for_a_while_costs_no_entry(tmp_path, monkeypatch):
    full = once_recorded(tmp_path, 2, lambda _: fill_the_disk(monkeypatch, 2))
    fit(tmp_path, notes(), full, steps=5)
    assert [entry["step"] for entry in journal(tmp_path)] == [1, 2, 3, 4, 5]


def test_a_disk_that_stays_full_ends_the_run_and_leaves_a_whole_journal(tmp_path, monkeypatch):
    monkeypatch.setattr(aio, "RETRY_SECONDS", 0.05)
    full = once_recorded(tmp_path, 2, lambda _: fill_the_disk(monkeypatch, 1000))
    with pytest.raises(SinkError, match="No space"):
        fit(tmp_path, notes(), full, steps=5)
    assert [entry["step"] for entry in journal(tmp_path)] == [1, 2]
    monkeypatch.undo()
    fit(tmp_path, notes(), steps=6)
    assert [entry["step"] for entry in journal(tmp_path)] == [1, 2, 3, 4, 5, 6]


def test_an_entry_that_a_power_cut_has_torn_was_never_made(tmp_path):
    with pytest.raises(Kill):
        fit(tmp_path, Once(at5=rate(0.5, True)), At(8, kill))
    file = tmp_path / "journal.jsonl"
    file.write_bytes((file.read_bytes() * 2)[:-20])
    assert fit(tmp_path)[1] == [1] * 5 + [0.5] * 7
    assert len(journal(tmp_path)) == 1


def test_a_rollback_that_cannot_be_recorded_deletes_no_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(aio, "RETRY_SECONDS", 0.05)
    fill_the_disk(monkeypatch, 1000)
    with pytest.raises(SinkError, match="No space"):
        fit(tmp_path, Once(at9=Rollback(6, 9)))
    assert folder(tmp_path).latest().step == 8
    monkeypatch.undo()
    assert_same(fit(tmp_path), fit(tmp_path / "twin"))


def test_the_mirror_gets_a_change_of_rate_without_waiting_for_a_save(tmp_path, monkeypatch):
    pytest.importorskip("fsspec")
    monkeypatch.setattr(mirror, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(mirror, "LOG_SECONDS", math.inf)
    remote = tmp_path / "remote"

    def lists(name):
        return (remote / "mirror.json").exists() and name in (remote / "mirror.json").read_text()

    def lose_the_machine():
        until(lambda: lists("journal.jsonl"))
        shutil.copytree(remote, tmp_path / "left")
        kill()

    saved = At(5, lambda: until(lambda: lists("step-00000004.pt")))
    lost = Rule(lambda event: lose_the_machine() if event.step == 7 else None)
    with pytest.raises(Kill):
        fit(tmp_path / "old", saved, Once(at6=rate(0.5, True)), lost, mirror=str(remote))
    assert fit(tmp_path / "new", mirror=str(tmp_path / "left"))[1] == [1] * 6 + [0.5] * 6


def test_a_start_after_a_rollback_lists_only_the_entries_in_force(tmp_path):
    trainer, _ = trainer_for(folder(tmp_path), Once(at5=rate(2), at6=rate(3), at7=Rollback(6, 7)))
    starts = []
    trainer.on(RunStart)(starts.append)
    trainer.fit(DATA, steps=8)
    found = [(x.step, x.kind, x.by_handler, x.replaces) for x in starts[-1].journal]
    assert found == [(5, "lr", True, ()), (7, "rollback", False, (2,))]
