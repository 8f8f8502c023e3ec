"""The arguments of `Engine` and of `fit`, and their checks."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainbus._checkpoint.schema import Contents
from trainbus._common.checks import require_cadence, require_count, require_number
from trainbus.engine.bus.signals import Bus
from trainbus.engine.cadence import Every
from trainbus.engine.data.batches import Batches
from trainbus.engine.data.loaders import require_iterable
from trainbus.engine.run.evaluation import Eval, check_evals
from trainbus.engine.run.position import Position
from trainbus.engine.state.registry import State


@dataclass
class EngineConfig:
    step: Callable[[Any], Any]
    state: State
    bus: Bus
    queue_size: int
    overlap_saves: bool
    spare_mb: float
    position: Position = field(default_factory=Position)
    """The latest attempt's position, for `Engine.step` and `Engine.epoch`."""
    feed: Callable[[], Batches | None] = lambda: None
    """A weak reference, so that an engine keeps no loader's workers alive."""
    as_built: Contents | None = None
    """The state before the first replay, if no `fit` has run. Later replays start from it."""


@dataclass
class FitConfig:
    data: Iterable[Any]
    epochs: int | None
    steps: int | None
    evals: Mapping[str, Eval]
    eval_every: Every | None
    prefetch: bool = True
    eval_first: bool = False
    whole_epochs: bool = False
    reopen: bool = False
    apply_changes: bool = False
    seed_batches: bool = True
    start_at: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        require_iterable("The training data", self.data)
        if self.epochs is None and self.steps is None:
            raise ValueError("Say how long to train: fit(data, epochs=10) or fit(data, steps=1000)")
        if self.epochs == math.inf:
            self.epochs = None
        for name, limit in (("epochs", self.epochs), ("steps", self.steps)):
            if limit is not None:
                require_count(name, limit)
        if self.eval_every is not None:
            require_cadence("eval_every", self.eval_every)
        for count in self.start_at:
            require_number("start_at", count, whole=True)
        if not isinstance(self.prefetch, bool):
            raise TypeError(
                f"prefetch must be True or False; got {self.prefetch!r}. "
                "How far workers load ahead is the DataLoader's prefetch_factor."
            )
        self.evals = check_evals(self.evals)
        if self.eval_first and not self.evals:
            raise ValueError("eval_first=True needs splits to validate on. Pass evals={...}.")

    @property
    def cadences(self) -> dict[str, Every | None]:
        return {name: split.every or self.eval_every for name, split in self.evals.items()}
