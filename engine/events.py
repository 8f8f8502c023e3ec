"""What the loop tells its subscribers. Every event is a frozen value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import time as now
from typing import Any, ClassVar

from trainbus._checkpoint import schema
from trainbus._common.trees import ReadOnlyDict
from trainbus.engine.media import Image

_NOTHING: ReadOnlyDict[float] = ReadOnlyDict()


@dataclass(frozen=True)
class Event:
    """The base of the loop's events. Yours may inherit from it, or be any other dataclass.

    Args:
        step: The number of updates made so far.
        epoch: The epoch that the run is in, counted from 1.
        time: When the event was made, as `time.time()` gives it. `==` ignores it.

    Example:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Sampled(Event):
        ...     text: str
        >>> trainer.on(Sampled)(lambda event: print(event.text))
        >>> trainer.emit(Sampled(step=1, epoch=1, text="hello"))
    """

    step: int
    epoch: int
    time: float = field(default_factory=now, kw_only=True, compare=False, repr=False)
    PUBLISHED: ClassVar[bool] = False
    """True in a class that only writers send, so that `attach` refuses a `def` handler for it."""


@dataclass(frozen=True)
class Changed(Event):
    """An entry of the run's journal. It is sent once it is on disk, to `async def` handlers only.

    A change at step N first affects step N + 1.
    """

    kind: str = ""
    """One of "rollback", "settings" and "reopen", or the kind of a `Change`, such as "lr". A change
    that could not be carried out is sent as "refused", and is not in the journal."""
    text: str = ""
    details: Mapping[str, Any] = field(default_factory=ReadOnlyDict)
    number: int = 0
    """Its place in the journal, from 1."""
    by_handler: bool = field(default=False, kw_only=True)
    """True for a handler's `Change` that is not from outside. It is undone with its step."""
    replaces: tuple[int, ...] = field(default=(), kw_only=True)
    """The numbers of the entries that this one has overruled or undone."""


@dataclass(frozen=True)
class RunStart(Event):
    """Sent before the first step, after any saved state has been loaded, and after a roll-back.

    The `def` handlers all run first. If any of them raises, no `async def` handler gets the event.
    """

    total_steps: int | None = None
    """The step at which the run's limits will end it, if that can be known."""
    total_epochs: int | None = None
    steps_per_epoch: int | None = None
    splits: tuple[str, ...] = ()
    """The keys of `evals`."""
    resumed: bool = False
    resumed_from: Path | None = None
    """The checkpoint's file, if it came from one."""
    outputs: tuple[Path, ...] = ()
    """The files and folders that the subscribers list in their `outputs`."""
    writes: bool = True
    """False in a dry run, and on every rank but the first. A handler must then write no file."""
    device: str = "cpu"
    """The type of the device that trains, such as "cuda"."""
    config: Mapping[str, Any] = field(default_factory=ReadOnlyDict, repr=False)
    """The settings that subscribers offer as `run_config`, as `RunFolder` does."""
    rolled_back: bool = False
    """True if this `fit` has started already, and has gone back to a checkpoint."""
    rollback_reach: int = 0
    """The largest `rollback_reach` among the subscribers."""
    journal: tuple[Changed, ...] = field(default=(), repr=False)
    """The journal's entries in order, except those that later entries replace."""
    pending: tuple[Changed, ...] = field(default=(), repr=False)
    """The entries that the restored state does not hold yet. Each is carried out at its step."""
    step_limit: int | None = field(default=None, repr=False, kw_only=True)
    """`fit`'s `steps`."""
    first_steps_per_epoch: int | None = field(default=None, repr=False, kw_only=True)
    """`steps_per_epoch` as it was at the run's very start."""
    paced_step: float | None = field(default=None, repr=False, kw_only=True)
    """As in `IterEnd`."""
    loading: str = field(default="other", repr=False, kw_only=True)
    """How the batches come: "no workers" or "workers" for a `DataLoader` over an indexed dataset,
    and else "other"."""


@dataclass(frozen=True)
class EpochStart(Event):
    """Sent before an epoch's first batch is asked for.

    Commands that handlers return take effect before the epoch's first step. A resume in mid-epoch
    calls your `def` handlers again, to restore what they set. The resume ignores their commands,
    and then loads the saved state.
    """


@dataclass(frozen=True, init=False)
class IterEnd(Event):
    """Sent after each update."""

    metrics: Mapping[str, float]
    """What the step returned, as `train/NAME`."""
    counts: Mapping[str, float]
    """The weight behind each metric: samples, or the count of its `Mean`."""
    rates: Mapping[str, float]
    """The learning rates that this update used."""
    paced_step: float | None = field(default=None, repr=False, kw_only=True)
    """The step scaled to the first epoch's length, as if every epoch had that many steps. It is
    None until an epoch's length changes.
    """
    samples: int = field(default=0, repr=False, compare=False, kw_only=True)
    """A hash of the step's batches on all ranks, in a run that saves. Otherwise it is 0."""

    def __init__(
        self,
        step: int,
        epoch: int,
        metrics: Mapping[str, float] = _NOTHING,
        counts: Mapping[str, float] = _NOTHING,
        rates: Mapping[str, float] = _NOTHING,
        *,
        time: float | None = None,
        paced_step: float | None = None,
        samples: int = 0,
    ) -> None:
        # One is made for every step, and a frozen dataclass's own __init__ is three times slower.
        own = self.__dict__
        own["step"], own["epoch"], own["time"] = step, epoch, now() if time is None else time
        own["metrics"], own["counts"], own["rates"] = metrics, counts, rates
        own["samples"] = samples
        if paced_step is not None:
            own["paced_step"] = paced_step

    @property
    def ready(self) -> bool:
        """Whether the numbers can be read without waiting for the device or for other ranks."""
        return getattr(self.metrics, "ready", True)


@dataclass(frozen=True)
class SplitStart(Event):
    """Sent before a split's first batch is asked for, with the model in eval mode.

    Only `def` handlers can take it. Reset here what the split's step collects.
    """

    split: str = "val"


@dataclass(frozen=True)
class SplitEnd(Event):
    """Sent after a split's last batch, with the model still in eval mode.

    Only `def` handlers can take it. If a handler returns a `Log`, the values join the split's
    scores as `SPLIT/NAME`, so a `Monitor` can follow them.
    """

    split: str = "val"
    metrics: Mapping[str, float] = field(default_factory=ReadOnlyDict)


@dataclass(frozen=True)
class ValBatch(Event):
    """Sent before each validation batch.

    Return `Stop(final=False)` to abandon the validation. A resumed run then starts it again.
    """

    split: str = "val"
    batch: int = 1
    """Counted from 1."""
    batches: int | None = None
    """None if the data has no length."""


@dataclass(frozen=True)
class ValEnd(Event):
    """Sent once the splits that are due have been evaluated.

    With `Eval(background=True)`, a `def` handler that reads `metrics` waits for the score.
    """

    metrics: Mapping[str, float] = field(default_factory=ReadOnlyDict)
    records: Mapping[str, Sequence[Mapping[str, Any]]] = field(
        default_factory=ReadOnlyDict, repr=False
    )
    """The records of each split whose step returns any, in data order."""
    ends_epoch: bool = False
    """Whether `EpochEnd` comes next."""
    splits: tuple[str, ...] = ()
    """The splits that were due. An empty tuple means all splits."""
    new_data: tuple[str, ...] = field(default=(), repr=False, kw_only=True)
    """The splits that a fork scores on other data than its parent did. Their bests start afresh."""


@dataclass(frozen=True)
class EpochEnd(Event):
    """Sent when the data runs out, with the epoch's training means and this step's validation.

    A `def` handler that reads `metrics` may wait for the device, or for a background score.
    """

    metrics: Mapping[str, float] = field(default_factory=ReadOnlyDict)


@dataclass(frozen=True)
class Logged(Event):
    """What handlers have added with `Log`, on the host. Only `async def` handlers can take it.

    It comes just before the event during which it was logged, but after a `RunStart`.
    """

    during: str = "iter_end"
    """The event during which it was logged: "val_end", "epoch_end", or else "iter_end"."""
    numbers: Mapping[str, float] = field(default_factory=ReadOnlyDict)
    text: Mapping[str, str] = field(default_factory=ReadOnlyDict)
    images: Mapping[str, Image] = field(default_factory=ReadOnlyDict)
    tables: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=ReadOnlyDict)
    """Each as rows of cells by column. A matrix's columns are "0", "1" and so on."""


@dataclass(frozen=True)
class Snapshot(Event):
    """The run's whole state on the host, sent after a `Save` and when a run ends or stops.

    Only `async def` handlers can take it. The tensors are reused for the next snapshot, so a
    handler must be done with them when it returns.
    """

    FORMAT: ClassVar[int] = schema.FORMAT
    """The newest `contents["format"]` that this release writes and reads."""

    metrics: Mapping[str, float] = field(default_factory=ReadOnlyDict)
    """This step's validation and epoch means, where there are any."""
    contents: Mapping[str, Any] = field(default_factory=ReadOnlyDict, repr=False)
    """What `fit(resume=...)` takes, and `torch.load(weights_only=True)` accepts."""
    ruined: str | None = None
    """The name of a weight that is not finite, if any is. `Checkpoints` then saves nothing."""
    shard_group: Any = None
    """With a sharded model, every rank gets the event, with `DTensor`s for its own shards. This
    is then a gloo process group that nothing else uses while the handler runs."""
    waits: Mapping[str, float] = field(default_factory=ReadOnlyDict)
    """Where this attempt's time had gone when the snapshot was taken, as in `Result.waits`."""

    @staticmethod
    def with_arrays(contents: Mapping[str, Any]) -> dict[str, Any]:
        """The contents with NumPy arrays in place of the dicts that stand for them."""
        decoded: dict[str, Any] = schema.decode_arrays(dict(contents))
        return decoded


@dataclass(frozen=True)
class Waiting(Event):
    """Sent several times a second once the loop has waited five seconds for writers.

    Only `def` handlers can take it. Return a `Stop` to give up on those writers.
    """

    writers: tuple[str, ...] = ()
    seconds: float = 0.0
    saving_bytes: int = 0
    """The size of the snapshot, if one of those writers is writing it."""


@dataclass(frozen=True)
class RunEnd(Event):
    """Sent however the run ends. The `def` handlers run after the writers have drained."""

    reason: str = "finished"
    final: bool = True
    """True if the run reached its limit or a final stop; False if there is more to resume."""
    failed: bool = False
    """True if `fit` is about to raise."""
    metrics: Mapping[str, float] = field(default_factory=ReadOnlyDict)
    waits: Mapping[str, float] = field(default_factory=ReadOnlyDict)
    saved: bool = False
    """True if a snapshot was taken at this step, or the run was resumed from one."""
    ruined: str | None = None
    """The name of a weight that is not finite, if any is."""
    best: Mapping[str, tuple[float, int]] = field(default_factory=ReadOnlyDict, kw_only=True)
    """As in `Result`. Only `def` handlers get it."""
    witness: Mapping[str, float] | None = field(default=None, repr=False, kw_only=True)
    """After `Stop(witness=True)`, the metrics that an exact resume's first step will have."""
    traceback: str | None = field(default=None, repr=False, compare=False, kw_only=True)
    """If the run has failed, the error as Python prints it, with its notes."""


@dataclass(frozen=True)
class Closed(Event):
    """The last event, for `def` handlers only: every file is complete. Release things here."""
