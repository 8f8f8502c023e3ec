import torch
from torch import nn

from tests.simulated_gpu import LOG, SIM, seen
from tests.support import At, Once, assert_same
from trainbus import Backprop, Change, Checkpoints, Engine, Every, RollBackOnSpike


def test_a_guard_makes_no_sync_and_heals_although_it_hears_late(tmp_path):
    rows, syncs = list(torch.randn(70, 4, 3, generator=torch.Generator().manual_seed(0))), []

    def fit(name, data, *extra):
        torch.manual_seed(0)
        model, saver = nn.Linear(3, 1).to(SIM), Checkpoints(tmp_path / name, every=Every(steps=5))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        trainer = Engine(Backprop(model, optimizer, lambda x: model(x).square().mean()))
        halve = Once(at3=Change("lr", "halved", {"factor": 0.5}))
        trainer.attach(saver, halve, *extra).fit(data, epochs=1)
        return saver.latest().load()["state"]

    poisoned = [x * torch.nan if n in (41, 67) else x for n, x in enumerate(rows)]
    counting = At(1, LOG.clear), At(30, lambda: syncs.extend(seen("sync")))
    healed = fit("a", poisoned, RollBackOnSpike(), *counting)
    assert not syncs and not seen("race", thread=None)
    assert_same(healed, fit("b", [x for n, x in enumerate(rows) if n not in (41, 67)]))
