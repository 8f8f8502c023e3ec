"""`Engine.revisit`, and the scores that are added afterwards."""

import copy
import random

import pytest
import torch

from tests.engine.debug.test_explain import files_in
from tests.support import Once, assert_same, job, state_of
from trainbus import Change, Every, IterEnd, ResumeWarning, Rollback, RunFolder, WarmupCosine
from trainbus.sinks.reports.summary import summarise


def build(folder, keep=2, **options):
    run = job(**options)
    run.folder = RunFolder(folder, keep=keep, progress=False, report=False)
    run.trainer.attach(run.folder, WarmupCosine(warmup_steps=2))
    return run


def trained(folder, *subscribers, **options):
    """The state after each step."""
    run = build(folder, **options)
    states = {0: copy.deepcopy(run.model.state_dict())}
    run.trainer.on(IterEnd)(
        lambda e: states.update({e.step: copy.deepcopy(run.model.state_dict())})
    )
    run.trainer.attach(*subscribers).fit(run.data, epochs=4, evals=run.evals)
    return states


@pytest.mark.parametrize(
    "options", [{}, {"keep": None}, {"accumulate": 2, "ema": 0.9}, {"loader": {"num_workers": 1}}]
)
def test_each_state_is_the_runs_own_whatever_the_probe_does(options, tmp_path):
    states = trained(tmp_path, **options)
    wanted = [len(states) - 1, 0, 3, 6, 7, 3, len(states) - 3]
    files, run = files_in(tmp_path), build(tmp_path, **options)

    def probe():
        seen = copy.deepcopy(run.model.state_dict())
        torch.rand(3), random.random(), run.trainer.evaluate(run.evals)
        run.loss(next(iter(run.data))).backward()
        run.optimizer.step()
        run.model.eval()
        return seen

    found = run.trainer.revisit(wanted, run.data, probe, epochs=4, evals=run.evals)
    assert list(found) == sorted(set(wanted))
    assert_same(found, {step: states[step] for step in found})
    assert_same(run.model.state_dict(), states[max(wanted)])
    assert run.trainer.step == max(wanted) and files_in(tmp_path) == files


def test_an_answer_that_is_a_view_of_the_weights_keeps_its_values(tmp_path):
    states, run = trained(tmp_path), build(tmp_path)
    found = run.trainer.revisit([2, 5], run.data, run.model.state_dict, epochs=4)
    assert_same(found, {2: states[2], 5: states[5]})


def test_the_journal_is_obeyed(tmp_path):
    halve = Change("lr", "halved", {"factor": 0.5}, outside=True)
    states, run = trained(tmp_path, Once(at2=halve, at9=Rollback(8, 9))), build(tmp_path)
    assert run.trainer.revisit([10], run.data, epochs=4) == {10: None}
    assert_same(run.model.state_dict(), states[10])


def test_a_replay_that_differs_says_so(tmp_path):
    trained(tmp_path)
    run = build(tmp_path, start=1)
    with pytest.warns(ResumeWarning, match="differs from the run's record: train/loss at step 1 "):
        run.trainer.revisit([3], run.data, epochs=4)


def test_bad_steps_are_refused(tmp_path):
    run = build(tmp_path)
    before = copy.deepcopy(state_of(run))
    with pytest.raises(TypeError, match="a list of steps"):
        run.trainer.revisit(3, run.data)
    with pytest.raises(ValueError, match="A step"):
        run.trainer.revisit([-1], run.data)
    assert run.trainer.revisit([], run.data) == {}
    assert_same(state_of(run), before)
    with pytest.raises(ValueError, match="ends at step 6, before step 7"):
        run.trainer.revisit([7], run.data, epochs=1)


def test_scores_added_beside_a_live_run_become_a_curve_that_outlasts_it(tmp_path):
    run = job()
    run.trainer.attach(RunFolder(tmp_path, save_every=Every(steps=2), progress=False))

    @run.trainer.on(IterEnd)
    def look_back(event):
        if event.step == 9:
            for step in (6, 3):
                RunFolder(tmp_path).add_scores({"val/late": step / 10}, step=step)

    run.trainer.fit(run.data, epochs=2)
    curve = summarise(tmp_path).curves["val/late"]
    assert (list(curve.steps), list(curve.values)) == ([3, 6], [0.3, 0.6])
    assert "val/late" in (tmp_path / "report.html").read_text()
