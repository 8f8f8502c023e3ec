import itertools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.support import At, StopAt, assert_same, cases, job, scripted, state_of
from trainbus import (
    Checkpoints,
    Engine,
    Every,
    IterEnd,
    Monitor,
    Plateau,
    RunStart,
    ScaleLR,
    TorchScheduler,
    WarmupCosine,
)


def watched(*rates, tensor=False):
    groups = [
        {"params": [nn.Parameter(torch.ones(1))], "lr": torch.tensor(r) if tensor else r}
        for r in rates
    ]
    optimizer, seen = torch.optim.SGD(groups), []
    trainer = Engine(lambda batch: None, state={"optimizer": optimizer})
    trainer.on(IterEnd)(lambda event: seen.append(list(event.rates.values())))
    return trainer, optimizer, seen


@pytest.mark.slow
@cases("warmup_cosine")
def test_recorded_rates(case):
    options = dict(case["params"])
    schedule = WarmupCosine(warmup_steps=options.pop("warmup_min_iter"), **options)
    trainer, _, seen = watched(*case["base_lrs"])
    trainer.attach(schedule).fit(range(case["steps_per_epoch"]), steps=case["total_steps"] + 1)
    for step, rates in case["samples"]:
        assert seen[step] == pytest.approx(rates, rel=1e-9, abs=1e-15)


@pytest.mark.parametrize("tensor", [False, True])
def test_the_floor_holds_and_a_second_run_starts_from_the_base_rate(tensor):
    trainer, optimizer, seen = watched(2.0, tensor=tensor)
    rate = optimizer.param_groups[0]["lr"]
    trainer.attach(WarmupCosine(total_steps=2, min_lr_ratio=0.25))
    for _ in range(2):
        trainer.fit([0], steps=5)
    assert seen == [[2], [1.25], [0.5], [0.5], [0.5]] * 2
    assert (optimizer.param_groups[0]["lr"] is rate) == tensor


def test_warm_up_and_plateau_multiply_and_plateau_sees_each_score_once():
    trainer, evals = scripted([{"val/x": 1}] * 20)
    seen = []
    trainer.on(IterEnd)(lambda event: seen.append(event.rates["lr"]))
    trainer.attach(
        WarmupCosine(warmup_steps=20), Plateau(Monitor("val/x", "min"), factor=0.5, patience=1)
    )
    trainer.fit([0] * 10, steps=20, evals=evals, eval_every=Every(steps=5))
    cuts = [1] * 10 + [0.5] * 5 + [0.25] * 5
    assert seen == pytest.approx([cut * step / 20 for step, cut in enumerate(cuts)])


def test_attach_order_does_not_change_a_product():
    products = set()
    for factors in itertools.permutations([0.1, 0.7, 0.3]):
        trainer, _, seen = watched(1.0)
        for factor in factors:
            trainer.on(RunStart)(lambda event, factor=factor: ScaleLR(factor))
        trainer.fit([0], steps=1)
        products.add(seen[0][0])
    assert len(products) == 1


def test_a_group_added_mid_run_has_its_own_base_rate():
    trainer, optimizer, seen = watched(1.0)
    add = At(
        2, lambda: optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 8})
    )
    trainer.attach(add, WarmupCosine(warmup_steps=4)).fit([0], steps=4)
    assert seen == [[0], [0.25], [0.5, 4], [0.75, 6]]


def test_a_second_writer_of_the_rate_is_refused():
    trainer, optimizer, seen = watched(1.0)
    trainer.attach(
        TorchScheduler(lr_scheduler.StepLR(optimizer, 1), Every(epochs=1)), WarmupCosine()
    )
    with pytest.raises(ValueError, match="WarmupCosine cannot scale.*torch scheduler"):
        trainer.fit([0], steps=2)
    assert seen == []
    trainer, optimizer, _ = watched(1.0)
    trainer.attach(WarmupCosine(), At(1, lambda: optimizer.param_groups[0].update(lr=3.0)))
    with pytest.raises(ValueError, match="other code sets"):
        trainer.fit([0], steps=2)


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.MultiStepLR(o, [3, 9]),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=13),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [6]
        ),
    ],
)
def test_torch_schedulers_match_a_plain_loop_across_a_resume(make, tmp_path):
    plain = job()
    scheduler = make(plain.optimizer)
    for batch in (batch for _ in range(2) for batch in plain.data):
        plain.optimizer.zero_grad()
        plain.loss(batch).backward()
        plain.optimizer.step()
        scheduler.step()
    for stop in (4, None):
        run, saver = job(), Checkpoints(tmp_path)
        run.trainer.attach(saver, StopAt(stop), TorchScheduler(make(run.optimizer), Every(steps=1)))
        run.trainer.fit(run.data, epochs=2, resume=saver.latest())
    assert_same(state_of(run), state_of(plain))


def test_epochs_need_a_length():
    with pytest.raises(ValueError, match="warmup_steps"):
        watched(1.0)[0].attach(WarmupCosine(warmup_epochs=1)).fit(iter([0]), steps=1)
