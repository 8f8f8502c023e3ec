"""What is trained. Batches are made beforehand, so that every contender gets the same ones."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = tuple[Tensor, ...]


@dataclass
class Workload:
    """`loss(model, batch)` is a scalar, and `optimizer(parameters)` builds the optimizer."""

    model: nn.Module
    optimizer: Callable[..., torch.optim.Optimizer]
    batches: list[Batch]
    loss: Callable[[nn.Module, Batch], Tensor] = lambda model, batch: F.cross_entropy(
        model(batch[0]), batch[1]
    )
    steps: int = 30
    """About a third of a second of them. A round beside the peers has four times as many."""


def sgd(parameters: object) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def adamw(parameters: object) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-3)


def fused_adamw(parameters: object) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-4, fused=True)


def mlp() -> Workload:
    """MLP 64-64-10, batch 32, SGD: so small that any overhead shows."""
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    batches = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(100)]
    return Workload(
        model, lambda parameters: torch.optim.SGD(parameters, lr=0.01), batches, steps=600
    )


def cnn() -> Workload:
    """A small CNN on scikit-learn's handwritten digits, batch 64."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images[:1792], dtype=torch.float32).unsqueeze(1) / 16
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    labels = torch.tensor(digits.target[:1792])
    return Workload(
        model, sgd, list(zip(images.split(64), labels.split(64), strict=True)), steps=21
    )


class Language(nn.Module):
    def __init__(self, words: int, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width,
                max(width // 64, 1),
                4 * width,
                0.0,
                "gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.register_buffer("mask", torch.ones(length, length).triu(1).bool(), persistent=False)
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.words(tokens) + self.places.weight
        for block in self.blocks:
            states = block(states, self.mask, is_causal=True)
        return F.linear(self.norm(states), self.words.weight).flatten(0, 1)


def language(words: int, width: int, layers: int, length: int, batch: int, steps: int) -> Workload:
    tokens = torch.randint(words, (10, batch, length + 1))
    batches = [(each[:, :-1].contiguous(), each[:, 1:].flatten()) for each in tokens]
    return Workload(Language(words, width, layers, length), adamw, batches, steps=steps)


def transformer() -> Workload:
    """A two-layer causal transformer of width 128, batch 8 of 64 random tokens, AdamW."""
    return language(256, 128, 2, 64, 8, steps=12)


def deep(megabytes: float, layers: int = 84) -> Workload:
    """Linear layers whose AdamW checkpoint has about this size, and eight tensors a layer."""
    width = round((megabytes * 1e6 / 12 / layers) ** 0.5)
    model = nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(width, width), nn.Tanh())))
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight)  # Or the gradients would sink into slow denormals.
    return Workload(model, fused_adamw, [(torch.randn(32, width), torch.randint(width, (32,)))])


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()

        def conv(before: int, after: int, size: int, stride: int = 1) -> nn.Module:
            layer = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
            return nn.Sequential(layer, nn.BatchNorm2d(after))

        self.path = nn.Sequential(
            conv(inputs, width, 1),
            nn.ReLU(),
            conv(width, width, 3, stride),
            nn.ReLU(),
            conv(width, 4 * width, 1),
        )
        self.skip = nn.Identity() if inputs == 4 * width else conv(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.path(x) + self.skip(x)).relu()


def resnet50(base: int, batch: int, pixels: int) -> Workload:
    """ResNet-50 when `base` is 64, on random images."""
    layers = [nn.Conv2d(3, base, 7, 2, 3, bias=False), nn.BatchNorm2d(base), nn.ReLU()]
    layers.append(nn.MaxPool2d(3, 2, 1))
    inputs = base
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, base << stage, 2 if stage and not block else 1))
            inputs = 4 * base << stage
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
    batches = [
        (torch.randn(batch, 3, pixels, pixels), torch.randint(1000, (batch,))) for _ in range(4)
    ]
    return Workload(model, sgd, batches)


def find(name: str) -> Workload:
    """A workload of this module, or a user's own as `package.module:function`."""
    module, _, function = name.rpartition(":")
    build = getattr(importlib.import_module(module or __name__), function, None)
    if build is None:
        raise SystemExit(f"No workload {name!r}. Use mlp, cnn, transformer or module:function.")
    torch.manual_seed(0)
    return build()
