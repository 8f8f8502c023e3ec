"""What a module's `state_dict` leaves out comes back: some buffers, and torchmetrics' states."""

import pytest
import torch
from torch import nn

from tests.support import Once, StopAt, assert_same
from trainbus import Backprop, Checkpoints, Engine, EpochEnd, Every, Rollback, verify_resume

DATA = list(torch.randn(6, 4, 3, generator=torch.Generator().manual_seed(0)))


class Centred(nn.Linear):
    """Its running centre changes in one of the ways that people write."""

    def __init__(self, how):
        super().__init__(3, 3)
        self.how = how
        self.register_buffer("table", torch.arange(1000.0), persistent=False)
        first = {"made later": None, "grown": torch.zeros(1, 3)}.get(how, torch.zeros(3))
        self.register_buffer("centre", first, persistent=False)

    def forward(self, batch):
        mean = batch.mean(0)
        if self.how == "in place":
            self.centre.lerp_(mean, 0.5)
        elif self.how == "through data":
            self.centre.data.lerp_(mean, 0.5)
        elif self.how == "data assigned":
            self.centre.data = self.centre.lerp(mean, 0.5)
        elif self.how == "grown":
            self.centre = torch.cat([self.centre, mean[None]])
        else:
            self.centre = mean if self.centre is None else self.centre.lerp(mean, 0.5)
        return super().forward(batch - self.centre.reshape(-1, 3).mean(0))

    def outcome(self):
        return self.centre, self.weight.detach()


class Measured(nn.Linear):
    def __init__(self):
        torchmetrics = pytest.importorskip("torchmetrics")
        super().__init__(3, 3)
        self.all = torchmetrics.CatMetric()
        errors = [torchmetrics.MeanSquaredError(), torchmetrics.MeanAbsoluteError()]
        self.errors = torchmetrics.MetricCollection(errors)
        self.classes = torchmetrics.MetricCollection(
            [torchmetrics.Precision("binary"), torchmetrics.Recall("binary")]  # They share a state.
        )

    def forward(self, batch):
        output = super().forward(batch)
        self.all.update(output.detach().mean())
        self.errors(output, batch)
        self.classes.update(output > 0, batch > 0)
        return output

    def outcome(self):
        return self.all.compute(), self.errors.compute(), self.classes.compute()


def build(how):
    torch.manual_seed(0)
    model = Measured() if how == "metrics" else Centred(how)
    return model, trainer_of(model)


def trainer_of(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return Engine(Backprop(model, optimizer, lambda batch: model(batch).square().mean()))


def unbroken(how, data=DATA, epochs=2):
    model, trainer = build(how)
    trainer.fit(data, epochs=epochs)
    return model.outcome()


FIXED = ["in place", "through data", "data assigned", "replaced", "metrics"]


@pytest.mark.parametrize("how", [*FIXED, "made later", "grown"])
def test_it_comes_back_at_each_resume(how, tmp_path):
    for stop in (2, 6, None):
        (model, trainer), saver = build(how), Checkpoints(tmp_path)
        trainer.attach(saver, StopAt(stop)).fit(DATA, epochs=2, resume=saver.latest())
    assert_same(model.outcome(), unbroken(how))


def test_verify_resume_passes_a_job_with_such_a_buffer():
    verify_resume(lambda: (build("in place")[1], DATA))


@pytest.mark.parametrize("first", [1, 4])
@pytest.mark.parametrize("how", FIXED)
def test_a_roll_back_forgets_the_skipped_batches(how, first, tmp_path):
    model, trainer = build(how)
    guard = Once(at5=Rollback(first, 5))
    guard.rollback_reach = 5
    trainer.attach(Checkpoints(tmp_path, every=Every(steps=2)), guard).fit(DATA, epochs=1)
    assert_same(model.outcome(), unbroken(how, DATA[: first - 1] + DATA[5:], epochs=1))


@pytest.mark.parametrize("how", FIXED)
def test_a_dry_run_leaves_nothing_in_it(how):
    model, trainer = build(how)
    trainer.fit(DATA, epochs=2, dry_run=True)
    trainer.fit(DATA, epochs=2)
    assert_same(model.outcome(), unbroken(how))
    trainer.fit(DATA, epochs=2, dry_run=True)
    assert_same(model.outcome(), unbroken(how))


def test_a_constant_is_not_saved_so_the_script_may_change_it(tmp_path):
    for epochs in (1, 2):
        model, saver = Centred("in place"), Checkpoints(tmp_path)
        model.table *= epochs
        trainer = trainer_of(model)
        trainer.attach(saver).fit(DATA, epochs=epochs, resume=saver.latest())
    assert model.table[1] == 2
    assert list(saver.latest().load()["unlisted"]["model"]["buffers"]) == ["centre"]
    assert list(saver.latest().load()["state"]["model"]) == ["weight", "bias"]


@pytest.mark.parametrize("stop", [3, 6])
def test_a_metric_in_state_that_each_epoch_resets_gives_the_same_epoch_means(stop, tmp_path):
    torchmetrics = pytest.importorskip("torchmetrics")
    means = []
    for at in (stop, None):
        metric, saver = torchmetrics.MeanMetric(), Checkpoints(tmp_path)
        trainer = Engine(metric.update, state={"mean": metric}).attach(saver, StopAt(at))

        @trainer.on(EpochEnd)
        def report(event, metric=metric):
            means.append(float(metric.compute()))
            metric.reset()

        trainer.fit([1.0, 2.0, 3.0, 4.0, 5.0, 9.0], epochs=2, resume=saver.latest())
    assert means == [4.0, 4.0]
