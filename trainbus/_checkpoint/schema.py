"""What a checkpoint stores: every key and fixed string of the current format.

Users' files hold these strings, whatever the code is called. Subscribers are stored under their
class names, which are therefore fixed too. Any change of the layout after a release raises
`FORMAT`, and adds a step to `migration.py`.
"""

import math
from collections.abc import Mapping
from typing import Any, Final, Literal, NotRequired, TypedDict

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from trainbus._checkpoint import wrappers
from trainbus._common.trees import map_leaves

FORMAT: Final = 2

SourceKind = Literal["asked", "indexed", "replayed", "drawn"]
STATEFUL_SOURCE: Final = "asked"
SAMPLER_SOURCE: Final = "indexed"
ITERABLE_SOURCE: Final = "replayed"
DRAWS_SOURCE: Final = "drawn"

Sharing = Literal["one order", "sampler", "unknown"]
ONE_ORDER: Final = "one order"
BY_SAMPLER: Final = "sampler"
BY_THE_USER: Final = "unknown"

SCALARS = {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size}
"""The types that a checkpoint holds as they are."""

EXTRA_PARAMETERS: Final = "loose_parameters"
"""The entry of `state` for trained parameters that no module holds."""

# The keys of `Loop.setup`. They are phrases, since a warning quotes them.
RANKS: Final = "the number of ranks"
DEVICE: Final = "the device"
STARTING_RATE: Final = "the starting rate"
ACCUMULATE: Final = "accumulate"
GLOBAL_BATCHES: Final = "the use of global_batches"
LOADER_KIND: Final = "the kind of loader"
BATCH_SIZE: Final = "the batch size"
BATCHES: Final = "the number of batches"
WORKERS: Final = "the use of loader workers"

Places = dict[str, list[tuple[int, float]]]
"""For each metric, the (step, value) of its best checkpoints, best first."""

Streams = dict[str, Any]
"""The global random streams, under "python", "numpy", "torch" and the device's type."""


class SplitMark(TypedDict):
    """Tells one split's data from other data, whatever the order and the size of its batches."""

    samples: int
    total: float | None
    """The sum of all numbers in the batches. None if that differs from pass to pass."""
    passes: int
    """How many passes have been measured. Two show whether the data is the same each time."""
    forks: int
    """How many times the run had been forked by then."""


class StoredPosition(TypedDict):
    """The fields of `Position`, which explains them."""

    step: int
    epoch: int
    in_epoch: bool
    data_ended: bool
    validation_due: bool
    validated_step: int
    validation: dict[str, float]
    epoch_means: dict[str, float]
    final_reason: str | None
    due_splits: list[str]
    validated_splits: list[str]
    earlier_validation: dict[str, float]
    dropped: int
    first_epoch_steps: int | None
    epoch_steps: int | None
    length_changed_at: tuple[int, float] | None
    split_marks: dict[str, SplitMark]
    last_bests: dict[str, tuple[float, int]]


class LoaderParts(TypedDict):
    """The states of the generators and the stateful objects inside a loader."""

    by_path: dict[str, dict[str, Any]]
    """Each as {"generator": state} or {"part": state}."""
    batch_sizes: NotRequired[tuple[int, int]]
    """The batch sampler's `batch_size` as the script built it, and now."""


class Moment(LoaderParts):
    streams: Streams


class Order(TypedDict):
    """How a pass's order is drawn. A resume follows it, whatever a new pass would do."""

    seed: int | None
    """The seed of random streams that only the data uses. With None, it uses the run's."""
    reseeds: Literal["all", "torch", "none"]
    """Which of the sampler's own generators get that seed too."""
    seed_draw: Literal["before the sampler", "after the sampler"] | None
    """When to draw the number that torch would seed workers with."""


class Opening(Moment):
    """How things stood just before a pass was started."""

    order: Order


Tape = dict[int, dict[str, Any]]
"""By an item's number, the states of the global streams that the data drew from for it."""


class Place(TypedDict):
    """How far a sampler or a stream has been read, which may be beyond the batches trained on."""

    asked: int
    tape: Tape
    ahead: NotRequired[dict[int, Any]]
    """By number, the indices that a sampler with state has given for batches still to come."""
    last: NotRequired[int]
    """A checksum of the last batch trained on, or of its indices."""


class OwnPlace(TypedDict):
    loader: Any
    at_end: bool


class EvalFeedState(LoaderParts):
    seed: int | None
    passes: int


class FirstBatch(TypedDict):
    """What the latest pass began with. A resume reads it again, from the pass's `Opening`."""

    fingerprint: int
    set_at_start: bool
    """Whether `EpochStart` handlers edit the loader."""
    set_at_end: NotRequired[dict[str, str]]
    """By path, the settings that `EpochEnd` handlers have just edited."""


class DataChecks(TypedDict):
    samples: dict[str, int]
    """By path, the dataset's length and checksums of its subsets, as the script built them."""
    run_picks_samples: bool
    """Whether the run itself has changed that length or those subsets since."""
    chosen: dict[str, int]
    """Checksums of the length, the subsets and a sampler's weights, at the save."""
    first: FirstBatch | None
    edited: int | None
    """A checksum of the loader's settings, if they have changed since the first batch."""


class FeedState(LoaderParts):
    seed: int | None
    pass_number: int
    done: int
    """How many batches of that pass all ranks together have taken, padding included."""
    length: int | None
    """How many batches the data claimed for that pass, before any `split`."""
    sharing: Sharing
    opening: Opening | None
    place: Place | None
    """None between epochs."""
    own_place: OwnPlace | None
    unsaved: str | None
    """The path of state that has changed in the loader's workers."""
    checks: DataChecks
    evals: dict[str, EvalFeedState]


class BeforeEpochStart(Moment):
    """The small states as they were before the user's `EpochStart` handlers ran."""

    step: int
    tuning: "ParamChangesState"
    state: dict[str, Any]
    subscribers: dict[str, Any]


class Unlisted(TypedDict, total=False):
    """What a run has changed in a module, and its state dict leaves out. All are by dotted name."""

    buffers: dict[str, torch.Tensor]
    metrics: dict[str, dict[str, Any]]
    """Each torchmetrics object's "state", and its number of "updates"."""


class RankState(TypedDict):
    streams: Streams
    feed: FeedState
    epoch_start: NotRequired[BeforeEpochStart]
    state: NotRequired[dict[str, Any]]
    """The entries of `state` in which this rank differs from the first, and `Layout.replaced`."""
    replaced: NotRequired[dict[str, dict[str, str]]]
    aliases: NotRequired[dict[str, Any]]
    unlisted: NotRequired[dict[str, Unlisted]]
    """With several ranks, this is stored here and not in `Contents`."""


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
    aliases: NotRequired[dict[str, Any]]
    """Which tensors share memory or are one object, and their autograd flags."""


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
    position: StoredPosition
    sums: dict[str, list[float]]
    factors: dict[str, dict[str, float]]
    tuning: ParamChangesState
    setup: dict[str, Any]
    settings: dict[str, list[dict[str, str]]]
    """Each group's settings as the script gave them."""
    journal: list[dict[str, Any]]
    """The fields of each `Changed` that has been carried out."""
    ranks: list[RankState]
    layout: Layout
    built_in_eval: dict[str, list[str]]
    """`Contents.modes` as the job was first built."""
    schedulers: dict[str, dict[str, str]]
    """Each torch scheduler's `last_epoch`, and the settings that the run has not changed."""
    accumulate: NotRequired[int]
    """Present only if the run has changed `accumulate`. `setup` has the script's value."""
    optimizers: dict[str, str]
    """The name of each optimizer's class."""


class Contents(TypedDict):
    format: int
    step: int
    epoch: int
    metrics: dict[str, float]
    modules: list[str]
    modes: dict[str, list[str]]
    """For each of `modules`, the submodules in eval mode, as `named_modules` names them."""
    scored: NotRequired[dict[str, dict[str, Any]]]
    """For each of `modules`, the entries of its state that validation sees with other values."""
    unlisted: NotRequired[dict[str, Unlisted]]
    """The unlisted state of those `modules` that have any."""
    best: Places
    """The steps that the subscribers report as best. `Checkpoints` adds its own ranking."""
    flaw: NotRequired[str]
    """The name of a buffer or moment that is not finite, although the weights are."""
    behind: NotRequired[list[str]]
    """Subscribers that both decide and write, and were saved before they had caught up."""
    loop: Loop
    state: dict[str, Any]
    subscribers: dict[str, Any]


def saved_groups(saved: Any) -> list[dict[str, Any]]:
    """The groups in an optimizer's saved state, wherever a wrapper has put them."""
    if isinstance(saved, Mapping):
        if "param_groups" in saved:
            return list(saved["param_groups"])
        saved = list(saved.values())
    parts = saved if isinstance(saved, list | tuple) else ()
    return [group for part in parts for group in saved_groups(part)]


def base_rate(group: Mapping[str, Any]) -> float:
    """A group's rate before any scheduler or factor. A rate set by hand since then counts."""
    rate = float(group["lr"])
    still_scaled = math.isclose(rate, group.get("scaled_lr", math.nan), rel_tol=1e-6)
    return float(group.get("initial_lr", group["base_lr"] if still_scaled else rate))


DTYPE: Final = "__numpy_dtype__"
"""`weights_only=True` refuses NumPy arrays, so each is stored as a dict with this key."""


def encode_array(array: NDArray[Any]) -> dict[str, Any]:
    """Store an array as a dict. Its "bytes" tensor shares the array's memory if it can."""
    fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    flat = np.require(array.ravel("F" if fortran else "C"), requirements=["C", "W"])
    return {
        DTYPE: dtype_to_descr(array.dtype),
        "shape": array.shape,
        "fortran": fortran,
        "bytes": torch.from_numpy(flat.view(np.uint8) if flat.nbytes else np.empty(0, np.uint8)),
    }


def decode_arrays(state: Any) -> Any:
    """Turn the stored arrays in a state back into arrays. Parts without any are not copied."""

    def is_array(value: object) -> bool:
        return isinstance(value, dict) and DTYPE in value

    def decode(value: Any) -> Any:
        if not is_array(value):
            return value
        dtype, data = descr_to_dtype(value[DTYPE]), value["bytes"].numpy().copy()
        flat = data.view(dtype) if data.size else np.empty(0, dtype)
        return flat.reshape(value["shape"], order="F" if value["fortran"] else "C")

    return wrappers.decode(map_leaves(state, decode, is_array))
