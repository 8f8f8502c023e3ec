import pytest
import torch
from torch import nn

from tests.simulated_gpu import LOG, SIM, seen
from tests.support import At, Rows
from trainbus import Backprop, Checkpoints, Engine, Every, Image, IterEnd, Log


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_everyday_parts_make_no_sync_and_give_the_cpus_numbers(precision, tmp_path):
    data = list(torch.randn(7, 4, 3, generator=torch.Generator().manual_seed(0)) / 10)
    data[3] = data[3] * torch.nan

    def fit(device):
        torch.manual_seed(0)
        model, log, found = nn.Linear(3, 1).to(device), Rows(every=Every(steps=1)), []
        both = [torch.optim.Adam([each], 0.1, fused=True) for each in model.parameters()]

        def loss(x):
            return {"loss": model(x).float().square().mean() / 100, "positive": x[:, 0] > 0}

        options = {"clip_norm": 1, "skip_nonfinite": True, "ema": 0.5, "precision": precision}
        trainer = Engine(Backprop(model, both, loss, **options))
        trainer.on(IterEnd)(lambda _: Log({"bias": model.bias, "weights": Image(model.weight)}))
        trainer.attach(log, saver := Checkpoints(tmp_path / str(device), every=Every(steps=2)))
        trainer.attach(At(1, LOG.clear), At(7, lambda: found.extend(seen("sync"))))
        trainer.fit(data, epochs=1)
        assert not found and not seen("race", thread=None)
        assert [row["train/skipped"] for row in log.of("iter_end")] == [0, 0, 0, 1, 0, 0, 0]
        return saver.latest().load()["state"]["ema"], [row["bias"] for row in log.of("iter_end")]

    torch.testing.assert_close(fit(SIM), fit("cpu"), atol=2e-3, rtol=1e-2)
