"""What a checkpoint stores: every key and fixed string of format 1.

Users' files hold these strings, so they never change, whatever the code is called. A key that is
added later must be `NotRequired`. Subscribers are stored under their class names, which are
therefore fixed too. A change that older files cannot follow raises `FORMAT`, and needs a migration.
"""

from dataclasses import dataclass, field
from typing import Any, Final, Literal, NotRequired, TypedDict

FORMAT: Final = 1

SourceKind = Literal["asked", "indexed", "replayed", "drawn"]
STATEFUL_SOURCE: Final = "asked"
SAMPLER_SOURCE: Final = "indexed"
ITERABLE_SOURCE: Final = "replayed"
DRAWS_SOURCE: Final = "drawn"

EXTRA_PARAMETERS: Final = "loose_parameters"
"""The entry of `state` for trained parameters that no module holds."""

# The keys of `Loop.setup`. They are phrases, since a warning quotes them.
RANKS: Final = "the number of ranks"
DEVICE: Final = "the device"
STARTING_RATE: Final = "the starting rate"
ACCUMULATE: Final = "accumulate"
LOADER_KIND: Final = "the kind of loader"
BATCH_SIZE: Final = "the batch size"
BATCHES: Final = "the number of batches"
WORKERS: Final = "the use of loader workers"
LOADER_PARTS: Final = "the number of stateful parts in the loader"

Streams = dict[str, Any]
"""The global random streams, under "python", "numpy", "torch" and the device's type."""


@dataclass
class Position:
    """Where a run stands. A checkpoint holds these fields by name."""

    step: int = 0
    epoch: int = 0
    in_epoch: bool = False
    """True from an epoch's `EpochStart` until its `EpochEnd`."""
    data_ended: bool = False
    """The epoch has no more batches, and its `EpochEnd` is still to be sent."""
    validation_due: bool = False
    validated_step: int = -1
    validation: dict[str, float] = field(default_factory=dict)
    epoch_means: dict[str, float] = field(default_factory=dict)
    final_reason: str | None = None
    due_splits: list[str] | None = None
    validated_splits: list[str] | None = None
    """Those of `validation`. In both lists, None stands for every split."""
    earlier_validation: dict[str, float] = field(default_factory=dict)
    """The latest metrics of the other splits."""
    dropped: int = 0
    """For how many steps the batches have been passed over since the last step, by a roll-back."""

    def scores(self) -> dict[str, float]:
        """The epoch means and validation that belong to this very step."""
        means = {} if self.in_epoch else self.epoch_means
        return means | (self.validation if self.validated_step == self.step else {})


class LoaderParts(TypedDict):
    """The states of the generators and the stateful objects inside a loader."""

    generators: list[Any]
    parts: list[Any]
    by_path: NotRequired[dict[str, dict[str, Any]]]
    """Those that the two lists do not hold, each as {"generator": state} or {"part": state}."""


class EpochOpening(LoaderParts):
    """How things stood just before an epoch's loader was started, or was asked for more."""

    epoch: int
    streams: Streams


class EvalFeedState(LoaderParts):
    passes: NotRequired[int]
    """This and the rest are there for a split that is not isolated. `source` also with prefetch."""
    source: NotRequired[Any]
    values: NotRequired[dict[str, int]]


class FeedState(LoaderParts):
    source: Any
    values: NotRequired[dict[str, int]]
    """Checksums, by path, of plain values in the loader. They are compared, and never restored."""
    evals: NotRequired[dict[str, EvalFeedState]]
    prefetch: NotRequired[bool]
    """True, where `prefetch=True` had an effect on any loader."""
    opening: NotRequired[EpochOpening]
    """This and all up to `look` belong to mid-epoch. The last two are there between epochs."""
    taken: NotRequired[int]
    length: NotRequired[int | None]
    """The number of batches as the loader was built."""
    epoch_length: NotRequired[int | None]
    mark: NotRequired[int | None]
    """A `fingerprint` of the last batch taken. It is None where there is a `checksum`."""
    checksum: NotRequired[int]
    look: NotRequired[EpochOpening]
    """It is there if the data has been asked for more at its claimed end, and had more."""
    epoch: NotRequired[int]
    outline: NotRequired[int]
    """A hash of the counters that a user's sampler keeps."""


class RankState(TypedDict):
    streams: Streams
    feed: FeedState
    state: NotRequired[dict[str, Any]]
    """The entries of `state` in which this rank differs from the first, and `Layout.replaced`."""
    replaced: NotRequired[dict[str, dict[str, str]]]


class ParamChangesState(TypedDict):
    flags: dict[int, bool]
    """`requires_grad`, for the parameters where the run has changed it."""
    groups: dict[str, dict[int, list[int | None]]]
    """For each optimizer, the parameters of each group that the run has added."""


class Layout(TypedDict):
    """What a resume must know of the state, beyond its values."""

    parameters: dict[str, list[list[str]]]
    """For each optimizer, the names of each group's parameters."""
    reshaped: dict[str, list[str]]
    """For each module, the keys that the run has added or given another shape."""
    replaced: dict[str, dict[str, str]]
    """For each plain value, the places where the run has put a new object, with its device."""


class Edit(TypedDict):
    """A setting that the script gives differently from the one that saved. Values are reprs."""

    owner: str
    """An optimizer's name in `state`, or the name of what holds a scheduler."""
    group: int | None
    """None for a scheduler."""
    key: str
    before: str
    now: str


class Loop(TypedDict):
    position: dict[str, Any]
    sums: dict[str, list[float]]
    factors: dict[str, dict[str, float]]
    tuning: ParamChangesState
    setup: dict[str, Any]
    settings: dict[str, list[dict[str, str]]]
    """Each group's settings as the script gave them. Release 0.1 left out "lr", the base rate."""
    journal: NotRequired[list[dict[str, Any]]]
    """The fields of each `Changed` that has been carried out."""
    ranks: list[RankState]
    layout: NotRequired[Layout]
    built_in_eval: NotRequired[dict[str, list[str]]]
    """`Contents.modes` as the job was first built."""
    clips_by_group: NotRequired[bool]
    """True, or absent, in a run begun by a release that summed the gradient norms by group."""
    schedulers: NotRequired[dict[str, dict[str, str]]]
    """Each torch scheduler's `last_epoch`, and the settings that the run has not changed."""


class Contents(TypedDict):
    format: int
    step: int
    epoch: int
    metrics: dict[str, float]
    modules: list[str]
    modes: NotRequired[dict[str, list[str]]]
    """For each of `modules`, the submodules in eval mode, as `named_modules` names them."""
    scored: NotRequired[dict[str, dict[str, Any]]]
    """For each of `modules`, the entries of its state that validation sees with other values."""
    behind: NotRequired[list[str]]
    """Subscribers that both decide and write, and were saved before they had caught up."""
    loop: Loop
    state: dict[str, Any]
    subscribers: dict[str, Any]
