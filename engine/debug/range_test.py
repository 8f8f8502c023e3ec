"""`Engine.find_lr`: a few steps at a rate that keeps rising."""

import math
from dataclasses import dataclass

from trainbus.engine.metrics.values import bring_to_host, merge
from trainbus.engine.run.attempt import Attempt
from trainbus.engine.run.build import build_attempt
from trainbus.engine.run.config import EngineConfig, FitConfig
from trainbus.engine.run.trial import trial_of

SMOOTHING = 0.8
GIVE_UP = 3.0
"""The test ends when the smoothed loss exceeds its lowest by this many times its first value."""


@dataclass(frozen=True)
class RangeTest:
    """The loss at each of a series of rising learning rates.

    Args:
        rates: The rate of each step. With several parameter groups, the highest group's rate.
        losses: Each step's loss.
        suggestion: A tenth of the rate with the lowest smoothed loss. None if the loss never fell.

    Example:
        >>> test = trainer.find_lr(train_loader, steps=30)
        >>> optimizer.param_groups[0]["lr"] = test.suggestion
    """

    rates: list[float]
    losses: list[float]
    suggestion: float | None

    def __repr__(self) -> str:
        return f"RangeTest(suggestion={self.suggestion}, from {len(self.rates)} steps)"


def range_test(config: EngineConfig, fit: FitConfig, rates: list[float]) -> RangeTest:
    losses: list[float] = []
    smoothed: list[float] = []

    def train() -> None:
        attempt.run_state.finish_restore()
        attempt.loop.feed.open(1)
        total = 0.0
        for count, rate in enumerate(rates, 1):
            for group, share in groups:
                attempt.loop.rates.set_rate(group, rate * share)
            losses.append(loss := _next_loss(attempt))
            total = SMOOTHING * total + (1 - SMOOTHING) * loss
            smoothed.append(total / (1 - SMOOTHING**count))
            if not smoothed[-1] <= min(smoothed) + GIVE_UP * abs(smoothed[0]):
                break

    held = [group for each in config.state.optimizers.values() for group in each.param_groups]
    given = [float(group.get("initial_lr", group["lr"])) for group in held]
    groups = [
        (x, own / max(given) if any(given) else 1.0) for x, own in zip(held, given, strict=True)
    ]
    with trial_of(config, fit), config.bus.muted():
        attempt = build_attempt(config, fit, trial=True)
        with attempt.running(None, None):
            train()
    lowest = smoothed.index(min(filter(math.isfinite, smoothed), default=smoothed[0]))
    fell = lowest >= len(smoothed) // 4 and smoothed[lowest] < smoothed[0]
    return RangeTest(rates[: len(losses)], losses, rates[lowest] / 10 if fell else None)


def _next_loss(attempt: Attempt) -> float:
    readings, _ = attempt.loop.updater.update(1)
    attempt.position.note_update(stepped=True, data_ended=False)
    bring_to_host(readings, attempt.device)
    metrics = merge(each for own in attempt.ranks.gather(readings) for each in own)[0]
    if "train/loss" not in metrics:
        raise ValueError(f"find_lr needs a step that returns its loss. It has {list(metrics)}.")
    return float(metrics["train/loss"])
