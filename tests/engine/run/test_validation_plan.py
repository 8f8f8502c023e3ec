import pytest
import torch

from tests.support import Rows, StopAt, assert_same, counter, job, state_of
from trainbus import (
    Checkpoints,
    EarlyStopping,
    Engine,
    EpochEnd,
    Eval,
    Every,
    IterEnd,
    Monitor,
    Save,
    Stop,
    ValBatch,
    ValEnd,
)


def splits(run):
    quick = Eval(run.evals["val"].data, run.loss, every=Every(steps=4))
    return {"quick": quick, "full": run.evals["val"]}


@pytest.mark.parametrize("sized", [True, False])
def test_each_split_has_its_cadence_and_a_monitor_passes_over_the_others(sized):
    run, heard = job(), []
    data = run.data if sized else type("Stream", (), {"__iter__": lambda _: iter(run.data)})()
    run.trainer.attach(EarlyStopping(Monitor("full/loss", "min"), patience=9))
    run.trainer.on(ValEnd)(lambda event: heard.extend((event.step, s) for s in event.splits))
    result = run.trainer.fit(data, epochs=2, evals=splits(run), eval_first=True)
    quick, full = ([step for step, split in heard if split == name] for name in ("quick", "full"))
    assert (quick, full) == ([0, 4, 8, 12], [0, 6, 12])
    assert result.metrics.keys() == {"train/loss", "quick/loss", "full/loss"}


def test_each_validation_counts_once_across_resumes(tmp_path):
    def fit(folder, stop):
        run, saver, log = job(), Checkpoints(tmp_path / folder), Rows()
        run.trainer.attach(saver, log)
        if stop == "in the first":
            run.trainer.on(ValBatch)(lambda event: Stop("pause", final=False))
        elif stop == "after the first":
            run.trainer.on(ValEnd)(lambda event: Stop("pause", final=False))
        else:
            run.trainer.attach(StopAt(stop))
        options = {"evals": splits(run), "eval_first": True, "resume": saver.latest()}
        result = run.trainer.fit(run.data, steps=9, **options)
        return log.of("val_end"), (state_of(run), result.metrics)

    ends = [fit("b", stop) for stop in ("in the first", "after the first", 4, 7, None)]
    rows, whole = fit("a", None)
    assert [row for part, _ in ends for row in part] == rows and rows[-1]["step"] == 9
    assert_same(ends[-1][1], whole)


def test_whole_epochs_puts_off_a_pause_and_a_timed_save_but_no_final_stop(tmp_path):
    run, saver = job(), Checkpoints(tmp_path, every=None, keep=None)
    run.trainer.attach(saver, StopAt(8)).on(IterEnd)(
        lambda e: Save(wait=False) if e.step == 2 else None
    )
    evals = {"evals": run.evals, "eval_every": Every(steps=3), "whole_epochs": True}
    run.trainer.on(ValBatch)(lambda event: Stop("test", False) if event.step == 9 else None)
    assert run.trainer.fit(run.data, epochs=5, **evals).step == 12
    assert sorted(path.stem for path in tmp_path.glob("*.pt")) == ["step-00000006", "step-00000012"]
    assert (
        counter().attach(StopAt(2, final=True)).fit(range(5), epochs=1, whole_epochs=True).step == 2
    )


def test_an_engine_without_a_step_gives_a_loss_and_its_records():
    trainer = Engine(state={"model": torch.nn.Linear(1, 1)})

    def step(batch):
        return {"loss": batch.mean(), "records": [{"x": each} for each in batch]}

    scores = trainer.evaluate({"test": Eval(torch.arange(5.0).split(2), step)})
    assert scores == {"test/loss": 2.0}
    assert scores.records == {"test": tuple({"x": float(n)} for n in range(5))}
    with pytest.raises(TypeError, match="no step to train with"):
        trainer.fit([1], epochs=1)


@pytest.mark.parametrize(
    ("step", "first_two"),
    [
        (lambda x: x * 2, [0, 2]),
        (lambda x: [f"n{int(each)}" for each in x], ["n0", "n1"]),
        (lambda x: {"x": x, "odd": x % 2 == 1}, [{"x": 0, "odd": False}, {"x": 1, "odd": True}]),
        (lambda x: [{"x": each} for each in x], [{"x": 0}, {"x": 1}]),
    ],
)
def test_predict_gives_one_record_for_each_sample(step, first_two):
    records = Engine().predict(torch.arange(5).split(3), step)
    assert len(records) == 5 and records[:2] == first_two


def test_a_training_step_may_return_per_sample_tensors():
    result = Engine(lambda x: {"acc": x > 0}).fit(torch.arange(5.0).split(3), epochs=1)
    assert result.metrics["train/acc"] == pytest.approx(0.8)


def test_a_run_whose_weights_are_nan_is_not_finished():
    run = job()
    run.trainer.on(EpochEnd)(lambda event: [None for _ in run.model[3].bias.data.fill_(torch.nan)])
    assert (
        run.trainer.fit(run.data, epochs=1).reason
        == "diverged: model.3.bias is not finite at step 6"
    )
