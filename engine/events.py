"""What the loop tells its subscribers. Every event is a frozen value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any


def _empty() -> Mapping[str, Any]:
    return MappingProxyType({})


@dataclass(frozen=True)
class Event:
    """`step` is the number of updates made so far, and `epoch` the one they were made in."""

    step: int
    epoch: int


@dataclass(frozen=True)
class RunStart(Event):
    """Sent before the first step, after any saved state has been loaded.

    The `def` handlers all run first. If one raises, no `async def` handler hears of the run.
    """

    total_steps: int | None = None
    """The step on which the run's limits end it, if that can be known."""
    total_epochs: int | None = None
    steps_per_epoch: int | None = None
    splits: tuple[str, ...] = ()
    """The keys of `evals`."""
    resumed: bool = False
    resumed_from: Path | None = None
    outputs: tuple[Path, ...] = ()
    """The files and folders that the subscribers list in their `outputs`."""
    writes: bool = True
    """False in a dry run, and on every rank but the first. A handler then touches no file."""


@dataclass(frozen=True, init=False)
class IterEnd(Event):
    """Sent after each update."""

    metrics: Mapping[str, float]
    counts: Mapping[str, float]
    """The weight behind each metric: samples, or the count of its `Mean`."""
    rates: Mapping[str, float]
    """The learning rates that this update used."""

    def __init__(
        self,
        step: int,
        epoch: int,
        metrics: Mapping[str, float] = _empty(),
        counts: Mapping[str, float] = _empty(),
        rates: Mapping[str, float] = _empty(),
    ) -> None:
        # One is made for every step, and a frozen dataclass's own __init__ is three times slower.
        own = self.__dict__
        own["step"], own["epoch"] = step, epoch
        own["metrics"], own["counts"], own["rates"] = metrics, counts, rates

    @property
    def ready(self) -> bool:
        """Whether the numbers can be read without waiting for the device or for other ranks."""
        return getattr(self.metrics, "ready", True)


@dataclass(frozen=True)
class ValBatch(Event):
    """Sent before each validation batch.

    A `Stop(final=False)` in answer abandons the pass. A resumed run starts that pass again.
    """

    split: str = "val"
    batch: int = 1
    batches: int | None = None


@dataclass(frozen=True)
class ValEnd(Event):
    """Sent once all splits have been evaluated."""

    metrics: Mapping[str, float] = field(default_factory=_empty)
    records: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=_empty)
    """The records of each split whose step returns any, in data order."""
    ends_epoch: bool = False
    """Whether `EpochEnd` comes next."""


@dataclass(frozen=True)
class EpochEnd(Event):
    """Sent when the data runs out, with the epoch's training means and this step's validation."""

    metrics: Mapping[str, float] = field(default_factory=_empty)


@dataclass(frozen=True)
class Snapshot(Event):
    """The run's whole state on the host, sent after a `Save` and when a run ends or stops.

    Only `async def` handlers can take it. The tensors are reused for the next snapshot, so a
    handler must be done with them when it returns.
    """

    metrics: Mapping[str, float] = field(default_factory=_empty)
    """This step's validation and epoch means, where there are any."""
    contents: Mapping[str, Any] = field(default_factory=_empty)
    """What `fit(resume=...)` takes, and `torch.load(weights_only=True)` accepts."""
    ruined: str | None = None
    """The name of a tensor that has become NaN or infinite, if any has."""
    shard_group: Any = None
    """With a sharded model, every rank gets the event, with `DTensor`s for its own shards. This
    is then a gloo process group that nothing else uses while the handler runs."""


@dataclass(frozen=True)
class RunEnd(Event):
    """Sent however the run ends. The `def` handlers run after the writers have drained."""

    reason: str = "finished"
    final: bool = True
    """True if the run reached its limit or a final stop; False if there is more to resume."""
    failed: bool = False
    """True if `fit` is about to raise."""
    metrics: Mapping[str, float] = field(default_factory=_empty)
    waits: Mapping[str, float] = field(default_factory=_empty)


@dataclass(frozen=True)
class Closed(Event):
    """The last event, for `def` handlers only: every file is complete. Release things here."""
