"""`trainbus profile`, sent from a thread to a run that waits for it."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import assert_same, job, state_of, until
from trainbus import Engine, Every, IterEnd, RunFolder
from trainbus.sinks import cli
from trainbus.sinks.live.inbox import Inbox


def profiled(trainer, data, folder, steps, /, **options):
    """Fit, with a profile from step 3 on. Returns the command's exit status."""
    saver, sent = RunFolder(folder, report=False, progress=False), []
    (inbox,) = (part for part in saver.subscribers if isinstance(part, Inbox))
    with ThreadPoolExecutor() as pool:

        @trainer.on(IterEnd)
        def send(event):
            if event.step == 2:
                sent.append(pool.submit(cli.main, ["profile", str(folder), f"--steps={steps}"]))
                until(lambda: inbox._commands)

        trainer.attach(saver).fit(data, **options)
        return sent[0].result(60)


def events_in(folder):
    events = json.loads((folder / "profiles/step3.json").read_text())["traceEvents"]
    return sorted((each for each in events if each["ph"] == "X"), key=lambda each: each["ts"])


@pytest.mark.parametrize(("accumulate", "workers"), [(1, 0), (2, 2)])
def test_a_profile_has_the_four_ranges_and_changes_no_bit(accumulate, workers, tmp_path, capsys):
    run = job(accumulate=accumulate, loader={"num_workers": workers})
    options = {"steps": 10, "eval_every": Every(steps=4)}
    assert profiled(run.trainer, run.data, tmp_path, 5, evals=run.evals, **options) == 0
    plain = job(accumulate=accumulate, loader={"num_workers": workers})
    plain.trainer.fit(plain.data, evals=plain.evals, **options)
    assert_same(state_of(run), state_of(plain))
    counts = Counter(each["name"] for each in events_in(tmp_path))
    assert counts["update"] == 5 and counts["backward"] == counts["forward"] == 5 * accumulate
    assert counts["data"] >= 5 * accumulate
    assert counts["aten::batch_norm"] == 5 * accumulate  # So none is the validation's.
    said = capsys.readouterr().out
    assert all(f"\n{name} " in said for name in ("data", "forward", "backward", "update"))
    assert "Recorded 5 steps" in said and "aten::" in said


def test_each_cost_goes_to_its_range_in_a_step_with_two_optimizers(tmp_path, capsys):
    weights = [torch.ones(1, requires_grad=True) for _ in range(2)]
    optimizers = {f"o{n}": torch.optim.SGD([each], lr=0.1) for n, each in enumerate(weights)}
    weights[1].register_hook(lambda gradient: time.sleep(0.05))

    def step(batch):
        for weight, optimizer in zip(weights, optimizers.values(), strict=True):
            (weight * batch).sum().backward()
            optimizer.step()

    trainer = Engine(step, state=optimizers | {"model": torch.nn.ParameterList(weights)})
    assert profiled(trainer, [1.0] * 4, tmp_path, 1, epochs=1) == 0
    parts = [x for x in events_in(tmp_path) if x["name"] in ("forward", "backward", "update")]
    assert [each["name"] for each in parts] == ["forward", "backward", "update"] * 2
    assert parts[4]["dur"] >= 50_000


def test_a_run_that_ends_first_gives_the_steps_that_it_made(tmp_path, capsys):
    run = job()
    assert profiled(run.trainer, run.data, tmp_path, 100, steps=4) == 0
    assert "Recorded 2 steps" in capsys.readouterr().out


def test_the_scripts_own_profiler_is_left_alone(tmp_path, capsys):
    run = job()
    with torch.profiler.profile() as own:
        assert profiled(run.trainer, run.data, tmp_path, 1, steps=4) == 1
    assert "a profiler of its own" in capsys.readouterr().err
    assert sum(each.name == "aten::batch_norm" for each in own.events()) == 4


def test_a_trace_that_cannot_be_written_ends_no_run(tmp_path, capsys):
    run = job()
    (tmp_path / "profiles").touch()
    assert profiled(run.trainer, run.data, tmp_path, 1, steps=5) == 1
    assert "was not written" in capsys.readouterr().err and run.trainer.step == 5


def test_no_steps_are_refused(tmp_path, capsys):
    assert cli.main(["profile", str(tmp_path), "--steps=0"]) == 1
    assert "--steps must be" in capsys.readouterr().err
