import pytest
import torch

from tests.engine.debug.test_explain import files_in, job
from tests.support import assert_same
from trainbus import Engine, IterEnd, WarmupCosine


def test_the_suggestion_trains_and_a_hundred_times_it_does_not():
    made = job()
    test = made.trainer.find_lr(made.data)
    assert test.rates[0] == 1e-7 and test.rates == sorted(test.rates)
    assert len(test.rates) == len(test.losses) < 100
    for factor, trains in ((1, True), (100, False)):
        made = job(lr=test.suggestion * factor)
        assert (made.trainer.fit(made.data, epochs=3).metrics["train/loss"] < 0.2) == trains


def test_it_puts_everything_back_and_tells_nobody(tmp_path):
    ends, heard = [], []
    for tests in (False, True):
        made = job(tmp_path / str(tests), ema=0.9, accumulate=2)
        made.trainer.attach(WarmupCosine(warmup_steps=3)).on(IterEnd)(heard.append)
        if tests:
            made.trainer.find_lr(made.data, steps=30)
            assert len(heard) == 12 and not files_in(tmp_path / "True")
        made.trainer.fit(made.data, epochs=2)
        ends.append((made.model.state_dict(), made.optimizer.state_dict(), torch.get_rng_state()))
    assert_same(*ends)


def test_a_loss_that_never_falls_gives_no_suggestion():
    made = job()
    assert made.trainer.find_lr(made.data, lowest=5.0, highest=50.0).suggestion is None


def test_what_cannot_be_tested_is_refused():
    made = job()
    with pytest.raises(ValueError, match="generator"):
        made.trainer.find_lr(iter(made.data))
    with pytest.raises(ValueError, match="highest above lowest"):
        made.trainer.find_lr(made.data, lowest=1.0, highest=0.1)
    with pytest.raises(ValueError, match="returns its loss"):
        Engine(lambda batch: None, state={"optimizer": made.optimizer}).find_lr(made.data)
