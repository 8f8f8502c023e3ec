"""A validation waits for the device once for each split."""

import pytest
import torch
from torch import nn

from tests.simulated_gpu import LOG, SIM, Api, seen
from trainbus import Engine, Eval

DATA = list(torch.arange(48.0).view(4, 6, 2))


def evaluate(**evals):
    trainer = Engine(float, state={"model": nn.Linear(1, 1).to(SIM)})
    LOG.clear()
    return trainer.evaluate(evals)


class Total:
    def reset(self):
        self.total = 0

    def update(self, x):
        self.total += x.sum()

    def compute(self):
        return self.total


def records(x):
    x = x * 1
    return [{"first": row[0], "whole": row.long(), "more": {"rows": [row, row[:0]]}} for row in x]


def test_each_split_makes_one_sync():
    metrics = evaluate(
        means=Eval(DATA, lambda x: {"x": x[:, 0], "total": x}, metrics={"total": Total()}),
        records=Eval(DATA, records, lambda found: {"count": len(found)}),
    )
    assert metrics == {"means/x": 23, "means/total": 1128, "records/count": 24}
    assert seen("sync").total() == 2
    assert not seen("wait for older work")


@pytest.mark.parametrize("limit", [2**28, 0])
def test_records_come_to_the_host_as_they_were_returned(monkeypatch, limit):
    monkeypatch.setattr("trainbus.engine.run.evaluation.MAX_PINNED_BYTES", limit)
    reused, found = torch.zeros(6, 2, device=SIM), []

    def step(x):
        return [{**each, "reused": [reused.copy_(x)[0]]} for each in records(x)]

    evaluate(val=Eval(DATA, step, lambda records: found.extend(records) or {}))
    assert seen("sync").total() == 1
    assert [each["first"] for each in found] == list(range(0, 48, 2))
    assert type(found[0]["first"]) is float
    assert found[0]["reused"][0].tolist() == [0, 1]
    last = [found[-1]["whole"], *found[-1]["more"]["rows"]]
    assert [each.tolist() for each in last] == [[46, 47], [46, 47], []]
    assert [each.dtype for each in last] == [torch.int64, torch.float32, torch.float32]
    assert all(each.is_cpu and not each.is_pinned() for each in last)


@pytest.mark.parametrize("draws", [False, True])
def test_the_devices_stream_is_set_only_if_validation_drew_from_it(monkeypatch, draws):
    sets = []
    monkeypatch.setattr(Api, "set_rng_state", lambda *arguments: sets.append(arguments))
    evaluate(val=Eval(DATA, lambda x: (torch.rand_like(x) if draws else x).mean()))
    assert len(sets) == draws
