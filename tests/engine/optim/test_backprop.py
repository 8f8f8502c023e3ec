import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.support import Rows, assert_same, job, state_of
from trainbus import (
    Backprop,
    Checkpoints,
    Engine,
    Every,
    Mean,
)


def linear(**options):
    torch.manual_seed(0)
    model = nn.Linear(3, 1).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, **options)


@given(
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=7),
    accumulate=st.integers(1, 4),
    count=st.sampled_from(["size", "int", "tensor"]),
    sized=st.booleans(),
)
def test_accumulation_gives_the_joined_batchs_gradient(sizes, accumulate, count, sized):
    check_accumulation(sizes, accumulate, count, sized)


@pytest.mark.parametrize(("sizes", "accumulate"), [([1, 9], 2), ([3] * 6, 4)])
def test_uneven_and_short_windows(sizes, accumulate):
    check_accumulation(sizes, accumulate, "tensor", True)


def check_accumulation(sizes, accumulate, count, sized):
    model, optimizer = linear()
    data = [torch.randn(size, 3, dtype=torch.float64) for size in sizes]
    losses = []
    for start in range(0, len(data), accumulate):
        optimizer.zero_grad()
        loss = model(torch.cat(data[start : start + accumulate])).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    ours, our_optimizer = linear()

    def loss(batch):
        value = ours(batch).square().mean()
        counts = {"int": len(batch), "tensor": torch.tensor(len(batch))}
        return Mean(value, counts[count]) if count in counts else value

    log = Rows(every=Every(steps=1))
    trainer = Engine(Backprop(ours, our_optimizer, loss, accumulate=accumulate)).attach(log)
    assert trainer.fit(data if sized else iter(data), epochs=1).step == len(losses)
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=1e-6, atol=1e-7)
    assert [row["train/loss"] for row in log.of("iter_end")] == pytest.approx(losses, rel=1e-6)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_equal_micro_batches_match_the_usual_recipe_bit_for_bit(precision):
    plain = job(size=24)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    for _ in range(3):
        for number, batch in enumerate(plain.data, 1):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = plain.loss(batch)
            scaler.scale(loss / 3).backward()
            if number % 3 == 0:
                scaler.unscale_(plain.optimizer)
                nn.utils.clip_grad_value_(plain.model.parameters(), 0.05)
                scaler.step(plain.optimizer)
                scaler.update()
                plain.optimizer.zero_grad()
    ours = job(size=24, accumulate=3, clip_value=0.05, precision=precision)
    ours.trainer.fit(ours.data, epochs=3)
    assert ours.optimizer.state
    assert_same(state_of(ours), state_of(plain))


@pytest.mark.parametrize("fused", [False, True])
def test_an_fp16_overflow_shows_in_the_log(fused):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    step = Backprop(
        model, optimizer, lambda k: model(torch.ones(2)).float().sum() * k, precision="fp16"
    )
    log = Rows(every=Every(steps=1))
    Engine(step).attach(log).fit([0.01, 0.01, 1e4, 0.01, 0.01], epochs=1)
    assert [row["train/skipped"] for row in log.of("iter_end")] == [0, 0, 1, 0, 0]
    assert optimizer.state[model.weight]["step"] == 4


def test_two_accumulating_backprops_in_one_step_keep_their_gradients_apart():
    def train(data, accumulate):
        (g, g_optimizer), (d, d_optimizer) = linear(), linear()
        frozen = nn.Linear(3, 1).double().requires_grad_(False)

        def d_loss(x):
            return d(x).square().mean()

        def g_loss(x):  # Its gradient reaches d as well, and does not depend on d's weights.
            return (g(x) - frozen(x)).square().mean() + d(x).mean()

        steps = {
            "d": Backprop(d, d_optimizer, d_loss, accumulate=accumulate),
            "g": Backprop(g, g_optimizer, g_loss, accumulate=accumulate),
        }
        trainer = Engine(lambda x: {name: step(x) for name, step in steps.items()}, state=steps)
        assert trainer.fit(data, epochs=1).step == 2
        return [g.state_dict(), d.state_dict()]

    x = torch.randn(8, 3, dtype=torch.float64)
    torch.testing.assert_close(train(x.split(2), 2), train(x.split(4), 1))


def test_it_works_without_an_engine():
    model, optimizer = linear()
    before = model.weight.clone()
    step = Backprop(model, optimizer, lambda x: model(x).mean(), accumulate=2)
    step(torch.ones(1, 3).double())
    assert torch.equal(model.weight, before)
    step(torch.ones(1, 3).double())
    torch.testing.assert_close(model.weight, before - 0.1)


def test_a_misused_backprop_says_how_to_mend_it():
    model, optimizer = linear()
    x = torch.ones(2, 3).double()
    hidden = Backprop(model, optimizer, lambda x: model(x).sum(), accumulate=2)
    for call, words in [
        (lambda: Backprop(optimizer, model, torch.sum), r"\(model, optimizer, loss\)"),
        (lambda: Backprop(model, optimizer, nn.MSELoss()), "function of the batch"),
        (lambda: Backprop(nn.Linear(1, 1), optimizer, torch.sum), "none of the model's"),
        (lambda: Backprop(model, optimizer, torch.sum, precision="16"), "one of"),
        (lambda: Backprop(model, optimizer, torch.sum, clip_norm=-1), "above 0"),
        (lambda: Backprop(model, optimizer, model)(x), r"Reduce it"),
        (lambda: Backprop(model, optimizer, lambda x: 1.0)(x), r"\.item\(\)"),
        (lambda: Backprop(model, optimizer, lambda x: {"nll": x})(x), "without 'loss'"),
        (lambda: Engine(lambda x: hidden(x)).fit([x], steps=1), "state="),
    ]:
        with pytest.raises((TypeError, ValueError, KeyError), match=words):
            call()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_optimizers_own_zero_grad_is_called(accumulate):
    class Counting(torch.optim.SGD):
        cleared = 0

        def zero_grad(self):
            self.cleared += 1
            super().zero_grad()

    model = torch.nn.Linear(1, 1)
    optimizer = Counting(model.parameters())
    step = Backprop(model, optimizer, lambda batch: model(batch).sum(), accumulate=accumulate)
    Engine(step).fit([torch.ones(1, 1)] * 6, steps=3)
    assert optimizer.cleared == 3


def test_a_hidden_backprop_with_an_unsaved_optimizer_is_refused(tmp_path):
    run = job()
    step = Backprop(run.model, run.optimizer, run.loss)
    trainer = Engine(lambda batch: step(batch), state={"model": run.model})
    trainer.fit(run.data, steps=1)
    with pytest.raises(ValueError, match="state="):
        trainer.attach(Checkpoints(tmp_path)).fit(run.data, steps=1)


def test_a_micro_batch_of_no_tokens_adds_nothing():
    model = nn.Linear(1, 1)

    def loss(mask):
        return Mean((model.bias * mask).sum() / mask.sum(), mask.sum())

    before = model.bias.item()
    step = Backprop(model, torch.optim.SGD(model.parameters(), 1.0), loss, accumulate=2)
    Engine(step).fit([torch.zeros(3), torch.ones(3)], epochs=1)
    assert model.bias.item() == pytest.approx(before - 1)


def test_a_criterion_is_not_a_loss_of_the_batch():
    run = job()
    with pytest.raises(TypeError, match="function of the batch"):
        Backprop(run.model, run.optimizer, F.cross_entropy)


@pytest.mark.parametrize(
    "options", [{}, {"accumulate": 2}, {"precision": "fp16"}, {"clip_norm": 1}]
)
@pytest.mark.parametrize("how", ["number", "tensor", "no samples"])
def test_batches_that_count_for_nothing_change_no_weight_or_moment(options, how):
    def train(batches):
        run = job()

        def loss(batch):
            value = run.model[0](batch[0]).float().square().mean() / 1000
            counts = {"number": len(batch[0]), "tensor": torch.tensor(len(batch[0]))}
            return Mean(value, counts[how]) if how in counts else value

        Engine(Backprop(run.model, run.optimizer, loss, **options)).fit(batches, epochs=1)
        return state_of(run)

    good, empty = list(job().data)[:4], (torch.zeros(0, 40), torch.zeros(0))
    assert_same(train([*good[:2], empty, empty, *good[2:]]), train(good))


def test_an_empty_first_micro_batch_does_not_overflow_fp16():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())

    def loss(tokens):
        return Mean(model(torch.ones(1)).float().sum() / 10, tokens)

    step = Backprop(model, optimizer, loss, accumulate=2, precision="fp16")
    assert Engine(step).fit([0, 4096], epochs=1).metrics["train/skipped"] == 0


@pytest.mark.parametrize("clip", [{"clip_norm": 0.1}, {"clip_value": 0.05}])
def test_sparse_gradients_are_clipped_as_dense_ones_are(clip):
    def train(sparse):
        torch.manual_seed(0)
        table = nn.Embedding(4, 3, sparse=sparse)
        optimizer = torch.optim.SGD(table.parameters(), lr=1.0)
        step = Backprop(table, optimizer, lambda i: table(i).square().mean(), accumulate=2, **clip)
        Engine(step).fit(torch.randint(4, (15,)).split(4), epochs=2)
        return table.weight

    torch.testing.assert_close(train(True), train(False))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_looking_for_nan_changes_no_bit_of_a_sparse_update(accumulate):
    def train(skip_nonfinite):
        torch.manual_seed(0)
        table = nn.Embedding(4, 16, sparse=True)
        optimizer = torch.optim.SGD(table.parameters(), lr=0.3)
        options = {"accumulate": accumulate, "skip_nonfinite": skip_nonfinite}
        step = Backprop(table, optimizer, lambda i: table(i).square().mean(), **options)
        Engine(step).fit(torch.randint(4, (60,)).split(10), epochs=2)
        return table.weight

    assert torch.equal(train(True), train(False))
