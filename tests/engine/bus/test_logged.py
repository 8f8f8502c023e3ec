import numpy as np
import pytest
import torch

from tests.support import Rows, StopAt, counter, job
from trainbus import Checkpoints, Engine, EpochEnd, Eval, Every, Image, IterEnd, Log, Logged, ValEnd


def test_numbers_join_the_rows_of_their_event():
    trainer, log, reused = counter(), Rows(every=Every(steps=4)), torch.zeros(())
    trainer.on(IterEnd)(lambda e: Log({"even": reused.fill_(e.step)}) if e.step % 2 == 0 else None)
    trainer.on(ValEnd)(lambda event: Log({"at/val": np.float32(1.5)}))
    trainer.on(EpochEnd)(lambda event: [Log({"at/epoch": True}), Log({"more": 2})])
    trainer.attach(log).fit(range(5), epochs=1, evals={"val": Eval([1], float)})
    assert [{k: v for k, v in row.items() if k != "epoch"} for row in log.rows] == [
        {"event": "iter_end", "step": 4, "train/loss": 1.5, "even": 3},
        {"event": "iter_end", "step": 5, "train/loss": 4},
        {"event": "val_end", "step": 5, "val/loss": 1, "at/val": 1.5},
        {"event": "epoch_end", "step": 5, "train/loss": 2, "val/loss": 1, "at/epoch": 1, "more": 2},
    ]


def test_logged_numbers_in_a_half_full_window_survive_a_resume(tmp_path):
    def fit(folder, stop):
        run, log, saver = job(), Rows(every=Every(steps=4)), Checkpoints(tmp_path / folder)
        run.trainer.attach(log, saver, StopAt(stop)).on(IterEnd)(lambda e: Log({"n": e.step}))
        run.trainer.fit(run.data, epochs=1, resume=saver.latest())
        return log.rows

    assert fit("b", 2) + fit("b", None) == fit("a", None)


def test_a_window_with_no_metric_writes_no_row():
    log = Rows(every=Every(steps=2))
    Engine(lambda n: float(n) if n > 3 else None).attach(log).fit(range(6), epochs=1)
    assert [row["step"] for row in log.of("iter_end")] == [6]


def test_text_images_and_tables_reach_writers_as_what_they_are():
    trainer, heard, pixels = counter(), [], torch.ones(5, 1, 2, 3)
    values = {"say": "hi", "grid": Image(pixels), "rows": [{"a": torch.tensor(1)}]}
    trainer.on(IterEnd)(lambda event: Log(values))
    trainer.on(EpochEnd)(lambda event: [None for _ in pixels.zero_()])

    @trainer.on(Logged)
    async def note(event):
        heard.append(event)

    def score(records):
        return {"small": torch.eye(2), "large": torch.eye(200)}

    result = trainer.fit([1], epochs=1, evals={"val": Eval([1], lambda _: [{}], score)})
    first, second = heard
    assert (first.text, first.tables) == ({"say": "hi"}, {"rows": ({"a": 1},)})
    grid = first.images["grid"].to_array()
    assert grid.shape == (4, 9, 1) and grid.sum() == 255 * 30
    assert second.during == "val_end" and len(second.tables["val/large"]) == 200
    assert second.tables["val/small"] == ({"0": 1, "1": 0}, {"0": 0, "1": 1})
    assert len(result.metrics) == 5


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Log(1.0), "takes a dict"),
        (lambda: Log({"step": 1}), "cannot name"),
        (lambda: Log({"x": torch.ones(3, 4, 4)}), r"Image\(pixels\)"),
        (lambda: Image(torch.ones(5, 5, 5)), "1, 3 or 4 channels"),
    ],
)
def test_what_cannot_be_logged_is_refused_at_once(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()
