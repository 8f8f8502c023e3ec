"""Going on after a final stop, applying a script's edits, and forking."""

import json
import shutil

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.support import (
    At,
    Kill,
    Once,
    StopAt,
    assert_same,
    job,
    kill,
    read_log,
    scripted,
    seed,
    state_of,
)
from trainbus import (
    Backprop,
    Change,
    Checkpoint,
    Checkpoints,
    CsvLog,
    EarlyStopping,
    Engine,
    Eval,
    Every,
    Monitor,
    ResultsTable,
    ResumeWarning,
    Rollback,
    RunFolder,
    Schedule,
    TorchScheduler,
)
from trainbus.sinks import cli

LOSS = Monitor("val/loss", "min")
DATA = list(torch.randn(20, 8, 3, generator=torch.Generator().manual_seed(0)))


def parts(lr=0.1, head_lr=0.05, momentum=0.9, tensor=False):
    seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1))
    rate = torch.tensor if tensor else float
    groups = [
        {"params": model[0].parameters()},
        {"params": model[1].parameters(), "lr": rate(head_lr)},
    ]
    return model, torch.optim.SGD(groups, rate(lr), momentum=momentum)


def fit(folder, *extra, steps=20, schedule=None, resume=None, options=None, state=None, **given):
    model, optimizer = parts(**given)
    run = RunFolder(folder, config=given, log_every=Every(steps=1), keep=None, progress=False)
    step = Backprop(model, optimizer, lambda x: model(x).square().mean())
    trainer = Engine(step, state=state).attach(run, *extra)
    if schedule:
        trainer.attach(TorchScheduler(schedule(optimizer), Every(steps=1)))
    trainer.fit(DATA, steps=steps, resume=resume or run.latest(), **(options or {}))
    return model.state_dict()


def by_hand(rates, momentum=lambda step: 0.9, tensor=False):
    model, optimizer = parts(tensor=tensor)
    for step, x in enumerate(DATA):
        for group, rate in zip(optimizer.param_groups, rates(step), strict=True):
            group["lr"] = torch.tensor(rate) if tensor else rate
            group["momentum"] = momentum(step)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def say(capsys, *arguments):
    capsys.readouterr()
    assert cli.main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


APPLY = {"apply_changes": True}


@pytest.mark.parametrize("tensor", [False, True])
@pytest.mark.parametrize("factor", [None, 0.5])
def test_edits_take_effect_and_later_resumes_need_no_flag(factor, tensor, tmp_path, capsys):
    def scaled():
        return [Schedule(lambda _: factor)] if factor else []

    fit(tmp_path, *scaled(), steps=8, tensor=tensor)
    edited = {"head_lr": 0.02, "momentum": 0.5, "tensor": tensor}
    fit(tmp_path, *scaled(), steps=14, options=APPLY, **edited)
    assert "momentum of optimizer (group 0) goes from 0.9 to 0.5" in capsys.readouterr().out
    share = factor or 1
    expected = by_hand(
        lambda step: [0.1 * share, (0.05 if step < 8 else 0.02) * share],
        lambda step: 0.9 if step < 8 else 0.5,
        tensor,
    )
    assert_same(fit(tmp_path, *scaled(), **edited), expected)
    (change,) = json.loads((tmp_path / "run.json").read_text())["changes"]
    assert change["step"] == 8 and "lr of optimizer (group 1)" in change["text"]


def test_what_was_not_edited_keeps_the_value_that_the_run_gave_it(tmp_path):
    def run(steps, **given):
        model, optimizer = parts(**given)
        saver = Checkpoints(tmp_path)
        trainer = Engine(Backprop(model, optimizer, lambda x: model(x).mean()))
        trainer.attach(saver, At(3, lambda: optimizer.param_groups[0].update(lr=0.007)))
        trainer.fit(DATA, steps=steps, resume=saver.latest(), apply_changes=True)
        return [(group["lr"], group["momentum"]) for group in optimizer.param_groups]

    run(5)
    assert run(9, momentum=0.1) == [(0.007, 0.1), (0.05, 0.1)]


def test_an_edit_between_two_fits_of_one_engine(tmp_path):
    run, saver = job(), Checkpoints(tmp_path)
    run.trainer.attach(saver, Schedule(lambda _: 0.5)).fit(run.data, steps=2)
    run.optimizer.param_groups[0].update(lr=0.5, weight_decay=0.25)
    run.trainer.fit(run.data, steps=4, resume=saver.latest(), apply_changes=True)
    assert [run.optimizer.param_groups[0][key] for key in ("lr", "weight_decay")] == [0.25, 0.25]


def warm_cosine(optimizer, length):
    phases = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)
    phases = [phases, lr_scheduler.CosineAnnealingLR(optimizer, length)]
    return lr_scheduler.SequentialLR(optimizer, phases, [3])


@pytest.mark.parametrize(
    "build",
    [
        lambda o, n: lr_scheduler.CosineAnnealingLR(o, n),
        lambda o, n: lr_scheduler.OneCycleLR(o, n / 100, total_steps=n + 1),
        lambda o, n: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
        warm_cosine,
    ],
)
def test_an_edited_schedule_goes_on_as_the_new_one(build, tmp_path):
    fit(tmp_path / "a", steps=8, schedule=lambda o: build(o, 8))
    for folder, options in (("a", APPLY), ("b", {})):
        fit(tmp_path / folder, schedule=lambda o: build(o, 20), lr=0.03, options=options)
    edited, new = ([row["lr/0"] for row in read_log(tmp_path / f / "log.jsonl")] for f in "ab")
    assert edited[8:] == pytest.approx(new[8:], rel=1e-9)


def test_an_edited_decay_acts_from_now_on(tmp_path):
    fit(tmp_path, steps=6, schedule=lambda o: lr_scheduler.StepLR(o, 4, 0.5))
    fit(tmp_path, steps=9, schedule=lambda o: lr_scheduler.StepLR(o, 4, 0.25))
    assert [row["lr/0"] for row in read_log(tmp_path / "log.jsonl")][5:] == [0.05] * 3 + [0.0125]


def test_a_resume_from_before_an_edit_repeats_it_at_its_step(tmp_path):
    fit(tmp_path, steps=4)
    fit(tmp_path, steps=8)
    first = fit(tmp_path, lr=0.01, options=APPLY)
    early = Checkpoint.read(tmp_path / "checkpoints/step-00000004.pt")
    with pytest.warns(UserWarning, match="is later than step 4") as said:
        assert_same(fit(tmp_path, lr=0.01, resume=early), first)
    assert not [each for each in said if each.category is ResumeWarning]


def test_new_entries_of_state_start_afresh(tmp_path):
    def run(steps, new, **options):
        seed(0)
        model, saver = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)), Checkpoints(tmp_path)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        state = {"a_probe": nn.Linear(2, 2), "seen": {"n": 7}} if new else {}
        step = Backprop(model, optimizer, lambda x: model(x).mean(), ema=0.5 if new else None)
        trainer = Engine(step, state=state).attach(
            saver, At(2, lambda: model[0].requires_grad_(False))
        )
        trainer.fit(DATA, steps=steps, resume=saver.latest(), **options)
        assert not model[0].weight.requires_grad
        return state, saver.latest().load()["state"]

    run(4, new=False)
    with pytest.raises(ValueError, match="no state for 'a_probe'.*apply_changes=True"):
        run(8, new=True)
    state, saved = run(8, new=True, apply_changes=True)
    assert state["a_probe"].weight.requires_grad and saved["seen"] == {"n": 7} and saved["ema"]
    run(12, new=True)


@pytest.mark.parametrize(("patience", "ends_at"), [(2, 6), (3, 5)])
def test_reopen_goes_on_with_new_patience(patience, ends_at, tmp_path, capsys):
    def run(patience, **options):
        trainer, evals = scripted([{"val/loss": each} for each in (3, 2, *[5] * 10)])
        folder = RunFolder(tmp_path, report=False)
        trainer.attach(folder, EarlyStopping(LOSS, patience=patience))
        return trainer.fit([0], epochs=12, evals=evals, resume=folder.latest(), **options).step

    assert run(2) == run(9) == 4
    assert "reopen=True" in capsys.readouterr().out
    assert run(patience, reopen=True) == run(patience) == ends_at
    assert "at step 4: reopened after: early stop" in say(capsys, "show", tmp_path)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_fork_has_its_parents_past_and_leaves_the_parent_alone(tmp_path, capsys):
    parent, child = tmp_path / "parent", tmp_path / "child"
    fit(parent, CsvLog(parent / "log.csv"), steps=8)
    point = RunFolder(parent).latest()
    fit(parent, CsvLog(parent / "log.csv"))
    before = files_of(parent)
    with pytest.raises(Kill):
        fit(child, CsvLog(child / "log.csv"), At(11, kill), resume=point, options=APPLY, lr=0.01)
    weights = fit(child, CsvLog(child / "log.csv"), lr=0.01)
    assert_same(weights, by_hand(lambda step: [0.1 if step < 8 else 0.01, 0.05]))
    assert files_of(parent) == before and not list(child.glob("*.old"))
    rows, theirs = read_log(child / "log.jsonl"), read_log(parent / "log.jsonl")
    assert rows[:8] == theirs[:8] and [row["step"] for row in rows] == [*range(1, 21), 20]
    assert (child / "log.csv").read_text().splitlines()[1].startswith("iter_end,10,")
    record = json.loads((child / "run.json").read_text())
    assert record["parent"] == {"folder": str(parent), "step": 8}
    assert f"forked from {parent}" in say(capsys, "show", child)


@pytest.mark.parametrize("frozen", ["each", "once"])
def test_a_fork_keeps_the_best_and_gets_its_own_row(frozen, tmp_path):
    def run(name, epochs, resume=None):
        model = nn.Linear(300, 1).requires_grad_(False)
        scores = iter([1, 5, 5, 5][bool(resume) :])
        folder = RunFolder(tmp_path / name, best=LOSS, keep=1, frozen=frozen)
        trainer = Engine(lambda _: None, state={"model": model})
        trainer.attach(folder, ResultsTable(tmp_path / "results.csv", best=LOSS))
        evals = {"val": Eval([0], lambda _: next(scores))}
        trainer.fit([0], epochs=epochs, evals=evals, resume=resume)
        return folder

    child = run("child", 5, run("parent", 3).latest())
    shutil.rmtree(tmp_path / "parent")
    assert child.best().step == 1 and child.best().load()["state"]["model"]
    rows = [line.split(",")[-2:] for line in (tmp_path / "results.csv").read_text().splitlines()]
    assert rows == [["run", "ended"], ["parent", "finished"], ["child", "finished"]]


def test_a_journal_that_the_run_left_behind_loses_to_the_mirror(tmp_path):
    def run(name, steps, *extra):
        each, folder = job(), RunFolder(tmp_path / name, mirror=str(tmp_path / "mirror"))
        each.trainer.attach(folder, *extra).fit(each.data, steps=steps, resume=folder.latest())
        return folder

    run("here", 3)
    entry = {"number": 1, "step": 4, "epoch": 1, "kind": "lr", "text": "", "time": 0}
    (tmp_path / "here/journal.jsonl").write_text(json.dumps(entry | {"details": {"factor": 0.5}}))
    run("there", 8)
    assert read_log(run("here", 12).path / "log.jsonl")[-1]["lr"] == 0.01
    assert (tmp_path / "here/journal.jsonl.old").exists()


HALVE = Change("lr", "halved", {"factor": 0.5})


@pytest.mark.parametrize("tensor", [False, True])
@pytest.mark.parametrize("setter", ["nobody", "a subscriber", "torch"])
def test_a_change_of_rate_works_whoever_sets_the_rates(setter, tensor, tmp_path):
    def factor(step):
        return 1 if setter == "nobody" else 0.5 ** (step // 6)

    def run(*extra):
        schedule = (lambda o: lr_scheduler.LambdaLR(o, factor)) if setter == "torch" else None
        extra += (Schedule(factor),) if setter == "a subscriber" else ()
        return fit(tmp_path, *extra, schedule=schedule, tensor=tensor)

    run(StopAt(3))
    with pytest.raises(Kill):
        run(Once(at7=HALVE), At(12, kill))
    expected = by_hand(
        lambda step: [rate * factor(step) * (0.5 if step >= 7 else 1) for rate in (0.1, 0.05)],
        tensor=tensor,
    )
    assert_same(run(), expected)
    rates = [row["lr/0"] for row in read_log(tmp_path / "log.jsonl")]
    assert rates[7] == rates[6] / 2
    verdict = json.loads((tmp_path / "run.json").read_text())["attempts"][-1]["verified"]
    assert verdict == {"steps": 9, "complete": True, "difference": None}


def test_a_rollback_repeats_a_change_of_rate_and_a_new_fit_does_not(tmp_path):
    def run(name, **at):
        each, saver = job(), Checkpoints(tmp_path / name)
        each.trainer.attach(saver, Once(**at)).fit(each.data, epochs=2)
        return each

    one = run("a", at8=HALVE, at11=Rollback(11, 11))
    assert_same(state_of(one), state_of(run("b", at7=Rollback(11, 11), at8=HALVE)))
    assert (
        not one.optimizer._optimizer_step_pre_hooks and one.optimizer.param_groups[0]["lr"] == 0.01
    )


def test_a_run_that_has_ended_refuses_an_edit(tmp_path):
    fit(tmp_path, steps=8)
    with pytest.raises(ValueError, match="goes from 0.1 to 5.0.*Raise epochs or steps"):
        fit(tmp_path, steps=8, lr=5.0)
    assert_same(fit(tmp_path), by_hand(lambda step: [0.1, 0.05]))
    assert "changes" not in json.loads((tmp_path / "run.json").read_text())


@pytest.mark.parametrize("final", [False, True], ids=["at its limit", "stopped for good"])
def test_a_fork_that_makes_no_step_has_its_checkpoints_and_can_go_on(final, tmp_path):
    def train(name, *extra, **options):
        run, folder = job(), RunFolder(tmp_path / name, best=LOSS, progress=name != "parent")
        start = folder.latest() or RunFolder(tmp_path / "parent").latest()
        run.trainer.attach(folder, *extra).fit(run.data, evals=run.evals, resume=start, **options)
        return folder, state_of(run)

    _, unbroken = train("unbroken", steps=14)
    limit = 14 if final else 9
    parent, _ = train("parent", StopAt(9, final), steps=limit)
    fork, _ = train("fork", steps=limit)
    assert (fork.latest().step, fork.best().step) == (9, parent.best().step)
    assert_same(train("fork", steps=14, reopen=True)[1], unbroken)


def test_a_fork_says_that_it_has_its_parents_factor(tmp_path, capsys):
    fit(tmp_path / "a", Once(at4=Change("lr", "halved", {"factor": 0.5})), steps=8)
    fit(tmp_path / "b", resume=RunFolder(tmp_path / "a").latest())
    assert "Since step 4, every rate is 0.5 times" in capsys.readouterr().out
    with pytest.raises(FileExistsError, match="not one of its own"):
        fit(tmp_path / "b", resume=RunFolder(tmp_path / "a").latest())
