"""The places where a program can act inside a step and inside a validation."""

import math

import pytest
import torch
from torch import nn

from tests.support import StopAt, assert_same, job, read_log, state_of
from trainbus import (
    Backprop,
    Checkpoints,
    Engine,
    Eval,
    Every,
    IterEnd,
    JsonlLog,
    Log,
    SplitEnd,
    SplitStart,
    ValEnd,
    Validate,
)


def parts():
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.1), list(torch.randn(5, 3, 2))


def test_a_split_is_framed_by_events_in_eval_mode_and_the_answer_joins_its_scores():
    model, optimizer, data = parts()
    trainer, heard = Engine(Backprop(model, optimizer, lambda x: model(x).mean())), []

    class Loader:
        def __iter__(self):
            heard.append("opened")
            return iter(data[:1])

    trainer.on(SplitStart)(lambda event: heard.append((event.split, model.training)))

    @trainer.on(SplitEnd)
    def finish(event):
        heard.append((dict(event.metrics), model.training))
        return Log({"double": torch.tensor(2 * event.metrics[f"{event.split}/one"])})

    trainer.on(ValEnd)(lambda event: heard.append(dict(event.metrics)))
    trainer.fit(data, epochs=1, evals={name: Eval(Loader(), lambda _: {"one": 1}) for name in "ab"})
    assert heard == [
        *(("a", False), "opened", ({"a/one": 1}, False)),
        *(("b", False), "opened", ({"b/one": 1}, False)),
        {"a/one": 1, "a/double": 2, "b/one": 1, "b/double": 2},
    ]


def test_two_answers_cannot_give_one_score():
    model, optimizer, data = parts()
    trainer = Engine(Backprop(model, optimizer, lambda x: model(x).mean()))
    trainer.on(SplitEnd)(lambda event: Log({"score": 1}))
    trainer.on(SplitEnd)(lambda event: Log({"score": 2}))
    with pytest.raises(ValueError, match="log one name"):
        trainer.fit(data, epochs=1, evals={"val": Eval(data, lambda _: {"one": 1})})


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"precision": "fp16"}])
def test_before_update_sees_whole_unscaled_gradients_and_may_change_them(options):
    model, optimizer, data = parts()
    before, seen = model.bias.item(), []

    def freeze_the_bias():
        seen.append(model.bias.grad.item())
        model.bias.grad.zero_()

    def loss(x):
        return model(x).mean().float() / 64

    step = Backprop(
        model, optimizer, loss, clip_value=1e-3, before_update=freeze_the_bias, **options
    )
    result = Engine(step).fit(data, epochs=1)
    assert seen == pytest.approx([1 / 64] * result.step, rel=1e-2)
    assert model.bias.item() == before


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"global_batches": 2}])
def test_the_batch_index_is_right_after_a_resume(tmp_path, options):
    seen = []
    for stops in ([StopAt(2)], []):
        model, optimizer, data = parts()

        def loss(x):
            seen.append(trainer.batch_index)  # noqa: B023
            return model(x).mean()  # noqa: B023

        saves = Checkpoints(tmp_path)
        trainer = Engine(Backprop(model, optimizer, loss, **options)).attach(saves, *stops)
        trainer.fit(data, epochs=2, resume=saves.latest())
    assert seen == [0, 1, 2, 3, 4] * 2


def test_a_log_from_a_step_joins_that_steps_row(tmp_path):
    def step(batch):
        trainer.emit(Log({"inside": torch.tensor(batch * 10)}))
        return {"loss": 0}

    trainer = Engine(step).attach(JsonlLog(tmp_path / "log.jsonl", every=Every(steps=1)))
    trainer.on(IterEnd)(lambda event: Log({"after": event.step}))
    trainer.fit([1, 2], epochs=1, evals={"val": Eval([7], step)})
    rows = [(x["event"], x.get("inside"), x.get("after")) for x in read_log(tmp_path / "log.jsonl")]
    assert rows[:3] == [("iter_end", 10, 1), ("iter_end", 20, 2), ("val_end", 70, None)]


def test_a_handler_can_call_for_a_validation():
    run, steps = job(), []
    run.trainer.on(IterEnd)(lambda event: Validate() if event.step in (2, 6) else None)
    run.trainer.on(ValEnd)(lambda event: steps.append((event.step, event.ends_epoch)))
    run.trainer.fit(run.data, epochs=2, evals=run.evals, eval_every=None)
    assert steps == [(2, False), (6, True)]


def test_a_run_can_count_on_from_another_engines_and_have_no_limit():
    run = job()
    result = run.trainer.attach(StopAt(108)).fit(run.data, epochs=math.inf, start_at=(100, 4))
    assert (result.step, result.epoch) == (108, 6)


def test_workers_can_draw_as_in_a_plain_loop_and_still_resume_exactly(tmp_path):
    plain = job(loader={"num_workers": 2})
    for _ in range(2):
        for batch in plain.data:
            plain.optimizer.zero_grad()
            plain.loss(batch).backward()
            plain.optimizer.step()
    for steps in (9, 12):
        run, saver = job(loader={"num_workers": 2}), Checkpoints(tmp_path)
        run.trainer.attach(saver).fit(
            run.data, steps=steps, resume=saver.latest(), seed_batches=False
        )
    assert_same(state_of(run), state_of(plain))
