import warnings

import pytest
import torch

from tests.support import ROOT, StopAt, assert_same, job, state_of, torchrun
from trainbus import Checkpoints, Draws, Engine, Eval, Every


def draw():
    return torch.randn(4, 40), torch.randint(3, (4,))


@pytest.mark.parametrize(("count", "accumulate"), [(None, 1), (None, 2), (4, 1), (5, 2)])
def test_a_resume_is_exact_and_draws_nothing_again(count, accumulate, tmp_path):
    def fit(folder, stop=None):
        drawn = []
        run, saver = job(accumulate=accumulate), Checkpoints(tmp_path / folder, every=None)
        data = Draws(lambda: drawn.append(1) or draw(), count)
        options = {"evals": {"val": Eval(Draws(draw, 2), run.loss)}, "eval_every": Every(steps=3)}
        with warnings.catch_warnings(action="error"):
            run.trainer.attach(saver, StopAt(stop))
            run.trainer.fit(data, steps=9, resume=saver.latest(), **options)
        return state_of(run), len(drawn)

    pieces = [fit("broken", stop) for stop in (2, 3, 4, 7, None)]
    assert_same((pieces[-1][0], sum(drawn for _, drawn in pieces)), fit("whole"))


def test_draws_in_a_dry_run_and_in_a_plain_loop():
    plain = job()
    for batch in Draws(draw, 5):
        plain.optimizer.zero_grad()
        plain.loss(batch).backward()
        plain.optimizer.step()
    run = job()
    evals = {"val": Eval(Draws(draw, 9), run.loss, isolate=False)}
    assert run.trainer.fit(Draws(draw), steps=5, evals=evals, dry_run=True).step == 2
    run.trainer.fit(Draws(draw), steps=5)
    assert_same(state_of(run), state_of(plain))


def test_misused_draws_say_how_to_mend_it():
    with pytest.raises(TypeError, match="function that makes one batch"):
        Draws(draw())
    with pytest.raises(ValueError, match="count must be"):
        Draws(draw, 0)
    with pytest.raises(ValueError, match="would never end"):
        Eval(Draws(draw), float)
    with pytest.warns(UserWarning, match="one endless epoch"):
        Engine(float).fit(Draws(lambda: 1), epochs=2, steps=3)


@pytest.mark.slow
@pytest.mark.xdist_group("launches")
def test_draws_and_wrong_lengths_on_two_ranks(tmp_path):
    assert (
        torchrun(2, ROOT / "tests/engine/data/rank_cases.py", tmp_path).stdout.count("passed") == 2
    )
