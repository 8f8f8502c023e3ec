from engine import (
    Backprop,
    Engine,
)
from sinks import WarmupCosine
from tests.support import job


def test_a_later_run_without_the_schedule_has_the_base_rate():
    run = job()
    run.trainer.attach(WarmupCosine()).fit(run.data, epochs=1)
    assert run.optimizer.param_groups[0]["lr"] == 0
    Engine(Backprop(run.model, run.optimizer, run.loss)).fit(run.data, steps=1)
    assert run.optimizer.param_groups[0]["lr"] == 0.01
