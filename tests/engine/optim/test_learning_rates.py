import torch

from tests.support import job
from trainbus import (
    Backprop,
    Engine,
    IterEnd,
    ScaleLR,
    WarmupCosine,
)


def test_a_later_run_without_the_schedule_has_the_base_rate():
    run = job()
    run.trainer.attach(WarmupCosine()).fit(run.data, epochs=1)
    assert run.optimizer.param_groups[0]["lr"] == 0
    Engine(Backprop(run.model, run.optimizer, run.loss)).fit(run.data, steps=1)
    assert run.optimizer.param_groups[0]["lr"] == 0.01


def test_two_optimizers_that_share_a_tensor_rate_each_get_their_own_factor():
    model, rate, used = torch.nn.Linear(1, 1), torch.tensor(0.5), []
    state = {name: torch.optim.SGD([p], lr=rate) for name, p in model.named_parameters()}
    trainer = Engine(float, state={"model": model, **state})
    trainer.on(IterEnd)(lambda event: used.append(dict(event.rates)) or ScaleLR(0.5, "bias"))
    trainer.fit([0], steps=2)
    trainer.fit([0], steps=1)
    assert [(each["lr/weight"], each["lr/bias"]) for each in used[:2]] == [(0.5, 0.5), (0.5, 0.25)]
    assert used[2] == used[0]
