"""The cases of test_ordinary_ranks.py. Every rank runs `ordinary_cases.py FOLDER`, and asserts."""

import json
import os
import signal
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset

from tests.listening import assert_said, listening
from tests.support import At, StopAt, assert_same
from trainbus import (
    Backprop,
    Engine,
    EpochStart,
    Eval,
    Repeat,
    ResumeWarning,
    RunFolder,
    WarmupCosine,
    distribute,
    split,
)
from trainbus.engine.ranks.groups import join

RANK = int(os.environ.get("RANK", 0))


def gathered(value):
    found = [None, None]
    dist.all_gather_object(found, value)
    return found


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(1, 4), nn.Dropout(0.2), nn.Linear(4, 1))
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, rows):
        self.calls += 1
        return super().forward(rows[:, None] / 10).square().mean() * self.calls.item()


def fit(folder, *subscribers, size=20, repeat=False, shard=False, accumulate=1, **limit):
    torch.manual_seed(0)
    run = SimpleNamespace(net=Net(), mean=torchmetrics.MeanMetric(), seen=[])
    model = distribute(run.net, shard=shard)

    def loss(rows):
        run.seen += rows.tolist()
        run.mean.update(rows.float())
        return model(rows)

    run.step = Backprop(model, torch.optim.Adam(model.parameters()), loss, accumulate=accumulate)
    files = RunFolder(folder, progress=False, report=False, save_every=None)
    trainer = Engine(run.step, state={"mean": run.mean}).attach(WarmupCosine(), *subscribers, files)
    loader = DataLoader(range(size), 2, shuffle=True)
    try:
        trainer.fit(split(Repeat(loader) if repeat else loader), resume=files.latest(), **limit)
    except SystemExit as stop:
        assert stop.code == 128 + signal.SIGTERM
    dist.barrier()
    weights = [each.full_tensor() if shard else each.detach() for each in model.parameters()]
    run.outcome = weights, run.net.calls, dict(run.mean.metric_state)
    return run


def a_signal_to_one_rank_gives_a_witness_that_leaves_no_trace(folder):
    for shard in (False, True):
        signalled, stopped, whole = (folder / f"{name}-{shard}" for name in "abc")
        at = At(2, lambda: RANK == 1 and signal.raise_signal(signal.SIGTERM))
        first = fit(signalled, at, shard=shard, epochs=2)
        step = RunFolder(signalled).latest().step
        assert_same(first.outcome, fit(stopped, StopAt(step), shard=shard, epochs=2).outcome)
        resumed = fit(signalled, shard=shard, epochs=2)
        assert_same(resumed.outcome, fit(whole, shard=shard, epochs=2).outcome)
        verdict = json.loads((signalled / "run.json").read_text())["attempts"][1]["verified"]
        assert verdict == {"steps": 1, "complete": True, "difference": None}


def a_repeated_loader_is_split_and_resumes_exactly(folder):
    for size in (20, 18):  # With 18, the second rank has no batch for a pass's last turn.
        options = {"size": size, "repeat": True, "accumulate": 2, "steps": 10}
        whole = fit(folder / f"whole{size}", **options)
        counts = torch.tensor([row for own in gathered(whole.seen) for row in own]).bincount()
        assert len(counts) == size and counts.min() == 4 and (size == 18 or counts.max() == 4)
        for stop in (1, 3, 5, None):
            resumed = fit(folder / f"parts{size}", StopAt(stop), **options)
        assert_same(resumed.outcome, whole.outcome)


def a_handler_changes_accumulate_and_nothing_is_said(folder):
    model = distribute(Net())
    step = Backprop(model, torch.optim.Adam(model.parameters()), model)
    trainer = Engine(step).attach(WarmupCosine(warmup_steps=1))
    trainer.on(EpochStart)(lambda event: setattr(step, "accumulate", event.epoch))
    with listening() as said:
        assert trainer.fit(split(DataLoader(range(22), 2)), epochs=3).step == 6 + 3 + 2
    assert_said(said)
    assert_same(*gathered([each.detach() for each in model.parameters()]))


def data_that_is_split_already_is_noticed(folder):
    rows = range(16)
    inner = BatchSampler(DistributedSampler(rows), 2, False)
    for twice in (
        DataLoader(rows, batch_sampler=inner),
        split(DataLoader(rows, 2)),
        split(Repeat(DataLoader(rows, 2))),
    ):
        with pytest.raises(ValueError, match="ranks already"):
            split(twice)
    for share in (Subset(rows, range(RANK, 16, 2)), list(rows[RANK::2]), range(8 + RANK)):
        with listening() as said:
            split(DataLoader(share, 2))
        assert_said(said, "other data on each rank")
    with listening() as said:
        for whole in (Subset(rows, [3, 1, 2]), list(rows), torch.arange(16)):
            split(DataLoader(whole, 2, shuffle=True))
    assert_said(said)


def predictions_and_seeded_validations_are_the_same_on_each_rank(folder):
    data = split(DataLoader(range(5), 2))
    assert Engine().predict(data, lambda x: (x + 1, x * 2)) == [(n + 1, n * 2) for n in range(5)]
    evals = {"val": Eval(data, lambda x: {"noise": torch.rand(())}, seed=3)}
    first = dict(Engine().evaluate(evals))
    torch.rand(1)
    assert gathered(dict(Engine().evaluate(evals))) == [first, first]


CASES = [
    a_signal_to_one_rank_gives_a_witness_that_leaves_no_trace,
    a_repeated_loader_is_split_and_resumes_exactly,
    a_handler_changes_accumulate_and_nothing_is_said,
    data_that_is_split_already_is_noticed,
    predictions_and_seeded_validations_are_the_same_on_each_rank,
]

if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("error", ResumeWarning)
    join()
    for case in CASES:
        case(Path(sys.argv[1], case.__name__))
        print(f"passed {case.__name__}\n", end="", flush=True)
