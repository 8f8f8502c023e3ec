"""The closing lines about time speak only of a large loss, and never below an error."""

import asyncio

import pytest
from torch.utils.data import DataLoader, IterableDataset

from tests.support import job
from trainbus import Closed, Engine, Progress, RunEnd, RunStart


def closing(capsys, waits, loading="other", **ending):
    """What a display prints for a run that has spent these seconds."""
    display, start = Progress(), RunStart(0, 0, loading=loading)
    asyncio.run(display.on_run_start(start))
    time = start.time + sum(waits.values())
    ending = {"final": True, "failed": False, "metrics": {}, **ending}
    display.on_run_end(RunEnd(9, 1, "finished", waits=waits, time=time, **ending))
    display.on_closed(Closed(9, 1))
    printed = capsys.readouterr().out
    assert printed.startswith("Ended at step 9")
    return printed


def test_a_short_run_says_nothing_of_time(capsys):
    run = job()
    run.trainer.attach(Progress()).fit(run.data, steps=2)
    assert "lost to data" not in capsys.readouterr().out


def test_a_small_share_is_not_named(capsys):
    assert "time" not in closing(capsys, {"step": 90_000.0, "data": 9_000.0})


@pytest.mark.parametrize(
    ("loading", "advice"),
    [("no workers", "num_workers"), ("workers", "more workers"), ("other", "cheaper")],
)
def test_a_large_share_gets_the_advice_that_fits_the_loader(loading, advice, capsys):
    printed = closing(capsys, {"step": 10_000.0, "data": 9_000.0}, loading)
    assert "The most time was lost to data" in printed and advice in printed
    assert ("workers" in printed) == (loading != "other")


@pytest.mark.parametrize("ending", [{"failed": True}, {"ruined": "model.weight"}], ids=str)
def test_nothing_is_said_of_time_below_a_failure(ending, capsys):
    assert "time" not in closing(capsys, {"step": 10_000.0, "data": 9_000.0}, **ending)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(2))


@pytest.mark.parametrize(
    ("data", "workers", "loading"),
    [([0], 0, "no workers"), ([0], 1, "workers"), (Stream(), 1, "other")],
)
def test_a_run_says_how_its_batches_come(data, workers, loading):
    trainer, starts = Engine(lambda batch: None), []
    trainer.on(RunStart)(starts.append)
    trainer.fit(DataLoader(data, num_workers=workers), steps=1)
    assert starts[0].loading == loading
