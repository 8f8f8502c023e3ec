import copy

import pytest
import torch

from tests.support import Holder, assert_same, job, read_log, state_of
from trainbus import (
    EarlyStopping,
    Every,
    Monitor,
    ResultsTable,
    RunFolder,
    TorchScheduler,
    WarmupCosine,
)
from trainbus.engine.runtime import rng

LOSS = Monitor("val/loss", "min")


@pytest.mark.parametrize("schedule", ["ours", "torch"])
def test_a_dry_run_changes_nothing(schedule, tmp_path):
    ends = []
    for name in ("rehearsed", "plain"):
        run, folder = (
            job(precision="fp16", accumulate=2, loader={"generator": torch.Generator()}),
            tmp_path / name,
        )
        run.trainer.attach(RunFolder(folder, best=LOSS, report=False), EarlyStopping(LOSS))
        run.trainer.attach(ResultsTable(folder / "t.csv", best=LOSS))
        if schedule == "ours":
            run.trainer.attach(WarmupCosine(warmup_epochs=1))
        else:
            scheduler = torch.optim.lr_scheduler.StepLR(run.optimizer, 1)
            run.trainer.attach(TorchScheduler(scheduler, Every(epochs=1)))
        if name == "rehearsed":
            before = copy.deepcopy((state_of(run), rng.capture()))
            result = run.trainer.fit(run.data, epochs=2, evals=run.evals, dry_run=True)
            assert (result.step, result.reason, "val/loss" in result.metrics) == (
                2,
                "dry run",
                True,
            )
            assert_same((state_of(run), rng.capture()), before)
            assert not folder.exists()
        run.trainer.fit(run.data, epochs=2, evals=run.evals)
        ends.append((state_of(run), read_log(folder / "log.jsonl")))
    assert_same(*ends)


class TurnsBad(Holder):
    def on_epoch_end(self, event):
        self.value = object()


@pytest.mark.parametrize(
    ("subscriber", "words"),
    [
        (EarlyStopping(Monitor("val/los", "min")), "Did you mean"),
        (EarlyStopping(Monitor("train/los", "min")), "Did you mean"),
        (TurnsBad(None), "TurnsBad.value"),
    ],
)
@pytest.mark.parametrize("limit", [{"epochs": 50}, {"steps": 500}])
def test_a_dry_run_finds_mistakes(subscriber, words, limit):
    run = job()
    before = copy.deepcopy(state_of(run))
    with pytest.raises((TypeError, ValueError), match=words):
        run.trainer.attach(subscriber).fit(
            run.data, evals=run.evals, eval_every=Every(steps=99), dry_run=True, **limit
        )
    assert_same(state_of(run), before)
