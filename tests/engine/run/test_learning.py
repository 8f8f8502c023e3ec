"""What a run says when it cannot be learning, and the ordinary jobs about which it says nothing."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import LambdaLR

from tests.listening import assert_said, listening
from tests.support import StopAt, job
from trainbus import (
    Backprop,
    Checkpoints,
    Engine,
    EpochEnd,
    EpochStart,
    Every,
    IterEnd,
    Mean,
    RollBackOnSpike,
    Schedule,
    TorchScheduler,
    WarmupCosine,
)

DATA = list(torch.randn(12, 4, 3, generator=torch.Generator().manual_seed(0)))
dry_or_not = pytest.mark.parametrize("dry_run", [False, True], ids=["fit", "dry run"])


def network():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))


def backprop(model, optimizer=None, **options):
    optimizer = optimizer or SGD(model.parameters(), 0.1)
    return Backprop(model, optimizer, lambda batch: model(batch).square().mean(), **options)


def said_by(trainer, data=DATA, **options):
    with listening() as said:
        trainer.fit(data, **{"epochs": 3, **options})
    return said


@dry_or_not
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_loss_from_an_older_copy_of_the_model_is_named(accumulate, dry_run):
    old = network()
    new = copy.deepcopy(old)
    step = Backprop(new, Adam(new.parameters()), lambda x: old(x).sum(), accumulate=accumulate)
    assert_said(said_by(Engine(step), dry_run=dry_run), "No weight can move")


@dry_or_not
def test_a_head_that_was_replaced_after_the_optimizer_was_built_is_named(dry_run):
    model = network()
    optimizer = Adam(model.parameters())
    model[2] = nn.Linear(3, 5)
    said = said_by(Engine(backprop(model, optimizer)), dry_run=dry_run)
    assert_said(said, "in no optimizer: model.2.weight, model.2.bias.")


def test_a_learned_temperature_outside_the_model_and_the_optimizer_is_named():
    model, scale = network(), nn.Parameter(torch.ones(3))
    step = Backprop(model, SGD(model.parameters(), 0.1), lambda x: (model(x) * scale).mean())
    assert_said(said_by(Engine(step)), "one of shape (3,) outside the model")


@dry_or_not
def test_a_loss_function_given_as_the_step_is_told_that_nothing_calls_backward(dry_run):
    model = network()
    state = {"model": model, "optimizer": SGD(model.parameters(), 0.1)}
    trainer = Engine(lambda batch: {"loss": model(batch).sum()}, state=state)
    assert_said(said_by(trainer, dry_run=dry_run), "does not call backward")


@pytest.mark.parametrize("returns", [torch.Tensor.item, torch.Tensor.detach])
def test_a_custom_step_that_clears_its_gradients_too_early_is_named(returns):
    model = network()
    optimizer = Adam(model.parameters())

    def step(batch):
        (loss := model(batch).sum()).backward()
        optimizer.zero_grad()
        optimizer.step()
        return returns(loss)

    trainer = Engine(step, state={"model": model, "optimizer": optimizer})
    assert_said(said_by(trainer), "the optimizer finds no gradient")


def test_a_custom_step_that_never_steps_its_optimizer_is_named():
    model = network()
    optimizer = Adam(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        (loss := model(batch).sum()).backward()
        return loss

    trainer = Engine(step, state={"model": model, "optimizer": optimizer})
    assert_said(said_by(trainer), "never optimizer.step()")


@dry_or_not
@pytest.mark.parametrize("every", [1, 16])
@pytest.mark.parametrize("returns", [lambda loss: loss, torch.Tensor.item], ids=["graph", "number"])
def test_a_custom_step_that_clears_its_gradients_last_is_left_alone(returns, every, dry_run):
    model = network()
    optimizer = SGD(model.parameters(), 0.1)

    def step(batch):
        (loss := model(batch).square().mean()).backward()
        if (trainer.step + 1) % every == 0:
            optimizer.step()
            optimizer.zero_grad()
        return returns(loss)

    trainer = Engine(step, state={"model": model, "optimizer": optimizer})
    assert_said(said_by(trainer, dry_run=dry_run))


@dry_or_not
@pytest.mark.parametrize("critic_steps", [1, 5])
def test_a_gan_in_a_custom_step_is_left_alone(critic_steps, dry_run):
    maker, critic = network(), network()
    for_maker, for_critic = Adam(maker.parameters()), Adam(critic.parameters())

    def step(real):
        fake = maker(torch.randn_like(real))
        for_critic.zero_grad()
        (loss := critic(fake.detach()).mean() - critic(real).mean()).backward()
        for_critic.step()
        if (trainer.step + 1) % critic_steps == 0:
            for_maker.zero_grad()
            (-critic(fake).mean()).backward()
            for_maker.step()
        return {"loss": loss}

    state = {"maker": maker, "critic": critic, "for_maker": for_maker, "for_critic": for_critic}
    trainer = Engine(step, state=state)
    assert_said(said_by(trainer, dry_run=dry_run))


@dry_or_not
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_gan_of_two_backprops_is_left_alone(accumulate, dry_run):
    maker, critic = network(), network()

    def judging(real):
        return critic(maker(torch.randn_like(real)).detach()).mean() - critic(real).mean()

    def making(real):
        return -critic(maker(torch.randn_like(real))).mean()

    judge = Backprop(critic, Adam(critic.parameters()), judging, accumulate=accumulate)
    make = Backprop(maker, Adam(maker.parameters()), making, accumulate=accumulate)
    trainer = Engine(
        lambda real: {"critic_loss": judge(real), "loss": make(real)},
        state={"judge": judge, "make": make},
    )
    assert_said(said_by(trainer, dry_run=dry_run))


def test_a_loss_that_takes_a_gradient_of_its_input_is_left_alone():
    model = network()

    def loss(batch):
        (slope,) = torch.autograd.grad(
            model(batch.requires_grad_()).sum(), batch, create_graph=True
        )
        return slope.square().mean()

    trainer = Engine(Backprop(model, SGD(model.parameters(), 0.1), loss))
    assert_said(said_by(trainer, [each.clone() for each in DATA]))


@dry_or_not
@pytest.mark.parametrize("adds_a_group", [False, True])
@pytest.mark.parametrize("at_epoch", [1, 2])
def test_staged_unfreezing_is_left_alone(at_epoch, adds_a_group, dry_run):
    model = network()
    model[0].requires_grad_(False)
    optimizer = Adam((model[2] if adds_a_group else model).parameters())
    trainer = Engine(backprop(model, optimizer))

    @trainer.on(EpochStart)
    def unfreeze(event):
        if event.epoch == at_epoch:
            model[0].requires_grad_(True)
            if adds_a_group:
                optimizer.add_param_group({"params": model[0].parameters()})

    assert_said(said_by(trainer, dry_run=dry_run))


@dry_or_not
@pytest.mark.parametrize("empty", [1, 11])
def test_first_batches_without_a_label_are_left_alone(empty, dry_run):
    model = network()

    def loss(batch):
        return Mean(model(batch).square().mean(), 0 if trainer.step < empty else 4)

    trainer = Engine(Backprop(model, Adam(model.parameters()), loss))
    assert_said(said_by(trainer, dry_run=dry_run))


def test_a_fault_is_found_after_an_empty_first_batch():
    model = network()
    step = Backprop(
        model, Adam(model[0].parameters()), lambda x: Mean(model(x).mean(), trainer.step)
    )
    trainer = Engine(step)
    assert_said(said_by(trainer), "in no optimizer")


def test_later_fits_are_not_blamed_for_the_gradients_that_earlier_ones_left():
    model = network()
    trainer = Engine(backprop(model))
    assert_said(said_by(trainer, dry_run=True) + said_by(trainer) + said_by(trainer))
    model(DATA[0]).sum().backward()
    model[0].requires_grad_(False)
    assert_said(said_by(Engine(backprop(model, SGD(model[2].parameters(), 0.1)))))


def test_a_resumed_run_is_checked_too(tmp_path):
    for epochs in (1, 2):
        model, saver = network(), Checkpoints(tmp_path)
        trainer = Engine(backprop(model, SGD(model[0].parameters(), 0.1))).attach(saver)
        assert_said(said_by(trainer, epochs=epochs, resume=saver.latest()), "in no optimizer")


@pytest.mark.parametrize("limit", [{"dry_run": True}, {"steps": 3}, {"epochs": 3}], ids=str)
def test_a_warm_up_scheduler_that_was_never_attached_is_named_once(limit):
    model = network()
    optimizer = SGD(model.parameters(), 0.1)
    LambdaLR(optimizer, lambda step: step / 10)
    said = said_by(Engine(backprop(model, optimizer)), **limit)
    assert_said(said, "has been 0 since step 1, so no weight moves. A warm-up scheduler")


def test_a_schedule_that_ends_long_before_the_run_is_named():
    trainer = Engine(backprop(network())).attach(WarmupCosine(total_steps=12))
    assert_said(said_by(trainer), "Check the schedule's length")


def by_hand(event_type, rate):
    def connect(trainer, optimizer):
        optimizer.param_groups[0]["lr"] = 0.0
        trainer.on(event_type)(lambda event: optimizer.param_groups[0].update(lr=rate(event)))

    return connect


def by_torch(every):
    return lambda trainer, optimizer: trainer.attach(
        TorchScheduler(LambdaLR(optimizer, lambda done: done / 100), every)
    )


WARM_UPS = {
    "cosine by step": lambda trainer, _: trainer.attach(WarmupCosine(warmup_steps=20)),
    "cosine by epoch": lambda trainer, _: trainer.attach(WarmupCosine(warmup_epochs=2)),
    "after a pause": lambda trainer, _: trainer.attach(Schedule(lambda done: float(done > 25))),
    "torch by step": by_torch(Every(steps=1)),
    "torch by epoch": by_torch(Every(epochs=1)),
    "by hand at each step": by_hand(IterEnd, lambda event: event.step / 1000),
    "by hand at an epoch's end": by_hand(EpochEnd, lambda event: event.epoch / 100),
    "by hand at an epoch's start": by_hand(EpochStart, lambda event: (event.epoch - 1) / 100),
}


@dry_or_not
@pytest.mark.parametrize("kind", WARM_UPS)
def test_a_warm_up_from_zero_is_left_alone(kind, dry_run):
    step = backprop(network())
    WARM_UPS[kind](trainer := Engine(step), step.optimizer)
    assert_said(said_by(trainer, dry_run=dry_run))


def test_one_group_at_rate_zero_is_left_alone():
    model = network()
    groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[2].parameters()}]
    assert_said(said_by(Engine(backprop(model, SGD(groups, 0.1)))))


class Distilling(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.student = network()
        self.teacher = nn.Sequential(nn.Linear(3, 3), *layers).requires_grad_(False).eval()

    def forward(self, batch):
        return self.student(batch) - self.teacher(batch)


def distilling(model):
    return Engine(backprop(model, Adam(model.student.parameters())))


@dry_or_not
@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(3)], ids=["dropout", "norm"])
def test_a_teacher_that_a_handler_switches_to_train_mode_is_named(layer, dry_run):
    trainer = distilling(model := Distilling(layer()))

    @trainer.on(EpochStart)
    def as_in_a_plain_loop(event):
        model.train()

    assert_said(said_by(trainer, dry_run=dry_run), "model.teacher is frozen")


def test_a_teacher_in_a_model_that_was_loaded_in_eval_mode_is_named_and_the_remedy_works():
    model = Distilling(nn.Dropout()).eval()
    assert_said(said_by(distilling(model)), "model.teacher is frozen")
    model.train()
    model.teacher.eval()
    assert_said(said_by(distilling(model)))
    assert model.student.training and not model.teacher.training


def test_a_teacher_whose_mode_makes_no_difference_is_left_alone():
    assert_said(said_by(distilling(Distilling(nn.ReLU(), nn.Dropout(0.0)).eval())))


def test_a_noisy_teacher_that_was_never_in_eval_mode_is_left_alone():
    assert_said(said_by(distilling(Distilling(nn.Dropout()).train())))


def with_a_bad_batch(value):
    return [*DATA[:4], torch.full((4, 3), value), *DATA[5:]]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_is_named_once_at_its_first_step(value):
    said = said_by(Engine(backprop(nn.Linear(3, 1, bias=False))), with_a_bad_batch(value))
    assert_said(said, "at step 5")
    assert "'train/loss' is" in said[0]


def test_a_nan_that_a_guard_deals_with_gets_no_advice(tmp_path):
    data = with_a_bad_batch(math.nan)
    skipping = Engine(backprop(network(), skip_nonfinite=True))
    guarded = Engine(backprop(network())).attach(Checkpoints(tmp_path), RollBackOnSpike())
    said = said_by(skipping, data) + said_by(guarded, data, epochs=1)
    assert not [each for each in said if "Check that step's batch" in each]


def test_the_advice_on_a_nan_names_only_things_that_exist():
    said = said_by(Engine(lambda batch: math.nan))
    assert_said(said, f"{RollBackOnSpike.__name__}()")


def test_a_nan_in_another_metric_or_in_a_mean_of_nothing_is_left_alone():
    step = lambda batch: {"loss": 1.0, "recall": math.nan, "box_loss": Mean(math.nan, 0)}  # noqa: E731
    assert_said(said_by(Engine(step)))


def test_final_weights_that_were_never_scored_are_named():
    run = job()
    run.trainer.attach(StopAt(12, final=True))
    said = said_by(run.trainer, run.data, epochs=3, evals=run.evals, eval_every=Every(steps=5))
    assert_said(said, "of step 12, were never scored")
    assert "at step 10" in said[0]


@pytest.mark.parametrize(
    ("options", "stop"),
    [({}, None), ({"eval_every": Every(steps=9)}, None), ({}, 8), ({"dry_run": True}, None)],
)
def test_a_run_that_ends_on_a_validation_or_will_go_on_is_left_alone(options, stop):
    run = job()
    assert_said(said_by(run.trainer.attach(StopAt(stop)), run.data, evals=run.evals, **options))
