"""A GAN on handwritten digits, with a weight average of the generator. Run it again to resume."""

import argparse
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from trainbus import Backprop, Engine, Eval, Every, IterEnd, Monitor, RunFolder, verify_resume

NOISE = 16


class WeightAverage:
    """A subscriber that keeps an exponential moving average of a model's weights."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = model
        self.average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay)).eval()

    def on_iter_end(self, event: IterEnd) -> None:
        self.average.update_parameters(self.model)

    def state_dict(self) -> Mapping[str, Tensor]:
        return self.average.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.average.load_state_dict(state)


def frechet(real: Tensor, fake: Tensor) -> Tensor:
    """The Frechet distance between Gaussians fitted to two sets of pixels. Lower is better."""
    one, other = real.double().T.cov(), fake.double().T.cov()
    overlap = torch.linalg.eigvals(one @ other).real.clamp(min=0).sqrt().sum()
    return (real.mean(0) - fake.mean(0)).square().sum() + (one + other).trace() - 2 * overlap


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    hidden = (nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2))
    return nn.Sequential(nn.Linear(inputs, 128), *hidden, nn.Linear(128, outputs))


def build() -> tuple[Engine, DataLoader, dict[str, Eval]]:
    torch.manual_seed(0)
    pixels = torch.tensor(load_digits().data, dtype=torch.float32)[torch.randperm(1797)] / 16
    generator, critic = nn.Sequential(mlp(NOISE, 64), nn.Sigmoid()), mlp(64, 1)
    ema, probe = WeightAverage(generator, decay=0.99), torch.randn(2000, NOISE)

    def critic_loss(real: Tensor) -> Tensor:
        fake = generator(torch.randn(len(real), NOISE)).detach()
        return F.softplus(-critic(real)).mean() + F.softplus(critic(fake)).mean()

    def generator_loss(real: Tensor) -> Tensor:
        return F.softplus(-critic(generator(torch.randn(len(real), NOISE)))).mean()

    def score(real: Tensor) -> dict[str, Tensor]:
        return {"ema": frechet(real, ema.average(probe)), "raw": frechet(real, generator(probe))}

    halves = {
        name: Backprop(model, torch.optim.Adam(model.parameters(), 1e-3, (0.5, 0.99)), loss)
        for name, model, loss in (("d", critic, critic_loss), ("g", generator, generator_loss))
    }
    trainer = Engine(lambda real: {name: half(real) for name, half in halves.items()}, state=halves)
    data = DataLoader(pixels[:1400], batch_size=64, shuffle=True)
    return trainer.attach(ema), data, {"val": Eval([pixels[1400:]], score)}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/gan")
parser.add_argument("--epochs", type=int, default=200)
args = parser.parse_args()

verify_resume(build)  # Raises if anything, the average included, would not survive a resume.
trainer, data, evals = build()
run = RunFolder(
    args.folder,
    best=[Monitor("val/ema", "min")],
    config=args,
    save_every=Every(epochs=10),
    best_weights_only=True,
)
trainer.attach(run)
trainer.fit(data, epochs=args.epochs, evals=evals, eval_every=Every(epochs=10), resume=run.latest())
print(f"To export the best average: trainbus export {args.folder} --module WeightAverage")
