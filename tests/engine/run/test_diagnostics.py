import warnings

import pytest

from tests.support import job
from trainbus import (
    Backprop,
    Checkpoints,
    Engine,
    Eval,
)


def by_hand(run):
    def step(batch):
        run.optimizer.zero_grad()
        (loss := run.loss(batch)).backward()
        run.optimizer.step()
        return loss

    return step


def test_a_loss_in_place_of_a_step_warns_and_a_real_step_does_not():
    run = job()
    with pytest.warns(UserWarning, match="does not call backward"):
        Engine(run.loss).fit(run.data, steps=2)
    with warnings.catch_warnings(action="error"):
        Engine(by_hand(run)).fit(run.data, steps=2)


def test_an_optimizer_left_out_of_state(tmp_path):
    run = job()
    trainer = Engine(by_hand(run), state={"model": run.model}).attach(Checkpoints(tmp_path))
    with pytest.raises(ValueError, match="can undo only"):
        trainer.fit(run.data, steps=2, dry_run=True)
    assert not run.optimizer.state
    with pytest.warns(UserWarning, match="will hold no optimizer"):
        trainer.fit(run.data, steps=2)


def test_cadences_by_epoch_on_a_stream_are_pointed_out(tmp_path):
    run = job()
    with pytest.warns(UserWarning, match="If it never ends") as caught:
        run.trainer.attach(Checkpoints(tmp_path)).fit(
            (b for b in run.data), steps=2, evals=run.evals
        )
    assert len(caught) == 1


def test_a_hugging_face_output_is_taken_for_its_loss():
    outputs, run = pytest.importorskip("transformers.modeling_outputs"), job()

    def forward(batch):
        return outputs.CausalLMOutputWithPast(run.loss(batch), run.model(batch[0]), object())

    trainer = Engine(Backprop(run.model, run.optimizer, forward))
    result = trainer.fit(run.data, epochs=1, evals={"val": Eval(run.data, forward)})
    assert set(result.metrics) == {"train/loss", "val/loss"}


def test_a_first_step_that_fails_gets_the_likely_cause():
    run = job()
    with pytest.raises(TypeError, match="called with the whole batch"):
        Engine(Backprop(run.model, run.optimizer, run.model)).fit(run.data, epochs=1)

    class RowDataset(list):
        pass

    with pytest.raises(ValueError, match="put it into a DataLoader"):
        run.trainer.fit(RowDataset([run.data.dataset[0]]), epochs=1)
