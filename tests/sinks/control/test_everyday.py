import pytest
import torch

from tests.support import Rows, StopAt, job, scripted
from trainbus import (
    Checkpoints,
    EarlyStopping,
    Engine,
    Every,
    IterEnd,
    Mean,
    Monitor,
    Plateau,
    Schedule,
    Throughput,
)

X = Monitor("val/x", "min")


def test_a_schedule_is_any_function_of_the_steps_done(tmp_path):
    rates = []
    for stop in (2, None):
        run, saver = job(), Checkpoints(tmp_path)
        run.trainer.attach(saver, StopAt(stop), Schedule(lambda done: 1 / (done + 1)))
        run.trainer.on(IterEnd)(lambda event: rates.append(event.rates["lr"]))
        run.trainer.fit(run.data, steps=4, resume=saver.latest())
    assert rates == pytest.approx([0.01 / n for n in (1, 2, 3, 4)])


def test_plateaus_floor_and_cooldown_are_torchs_across_resumes(tmp_path):
    values, rates, wanted = [5, 4, 4, 4, 4, 3, 4, 4, 4, 4, 4, 4, 4, 4], [], []
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=1, cooldown=2, min_lr=0.2, threshold=0
    )
    for epochs, value in enumerate(values, 1):
        wanted.append(optimizer.param_groups[0]["lr"])
        theirs.step(value)
        (trainer, evals), saver = scripted([{"val/x": v} for v in values]), Checkpoints(tmp_path)
        trainer.attach(saver, Plateau(X, factor=0.5, patience=2, cooldown=2, min_lr_ratio=0.2))
        trainer.on(IterEnd)(lambda event: rates.append(event.rates["lr"]))
        result = trainer.fit([0], epochs=epochs, evals=evals, resume=saver.latest())
    assert rates == wanted and rates[-1] == 0.2
    assert result.best == {"val/x": (3, 6)}


@pytest.mark.parametrize("least", [{"min_steps": 5}, {"min_epochs": 5}])
def test_early_stopping_waits_for_its_minimum_length(least):
    trainer, evals = scripted([{"val/x": n} for n in range(9)])
    result = trainer.attach(EarlyStopping(X, patience=1, **least)).fit([0], epochs=9, evals=evals)
    assert (result.step, result.best["val/x"].step) == (5, 1)
    assert repr(result).endswith("val/x=4, best val/x=0 at step 1)")


def test_throughput_counts_what_the_loss_counts():
    log = Rows(every=Every(steps=1))
    Engine(lambda _: Mean(1.0, 50)).attach(log, Throughput("tokens")).fit(range(3), epochs=1)
    for row in log.of("iter_end"):
        assert row["time/tokens_per_second"] == pytest.approx(50 * row["time/steps_per_second"])
        assert row["time/peak_memory_mb"] > 50
    assert len(log.of("iter_end")) == 3
