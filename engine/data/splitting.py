"""`split`, and the checks that tell whether the ranks hold the same data or a share each."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, TypeVar

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
)

from trainbus._common.trees import map_tensors
from trainbus.engine.data import loaders
from trainbus.engine.data.draws import Draws
from trainbus.engine.data.outline import PATIENT, outline_of
from trainbus.engine.data.repeat import Repeat
from trainbus.engine.data.search import search
from trainbus.engine.data.sources import source_for
from trainbus.engine.data.stream import Loading
from trainbus.engine.data.turns import Turns
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.ranks.groups import join
from trainbus.engine.runtime.checksums import checksum

Data = TypeVar("Data", bound=Iterable[Any])


class Split:
    """Data whose batches the ranks take in turn. Its other attributes are those of `whole`.

    The engine reads `whole` directly. `__iter__` is for the user's own loops.
    """

    whole: Any
    turns: Turns

    def __init__(self, whole: object, turns: Turns) -> None:
        vars(self).update(whole=whole, turns=turns)

    def __getattr__(self, name: str) -> Any:
        if name == "whole" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.whole, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.whole, name, value)

    def set_epoch(self, epoch: int) -> None:
        self.turns.pass_number = epoch + 1
        loaders.set_epoch(self.whole, epoch + 1)

    def __len__(self) -> int:
        return self.turns.count(len(self.whole))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        source = source_for(self.whole, self.turns, Loading())
        try:
            source.open(source.order_of_pass(self.turns.pass_number))
            while loaded := source.next():
                yield loaded.batch
        finally:
            source.close()


def split(loader: Data) -> Data:
    """Under torchrun, this rank's share of a loader's batches. Otherwise the loader itself.

    The ranks take batches in turn, so one step covers `world_size` batches. No sample is repeated.

    Args:
        loader: A `DataLoader`, a list, `Draws`, `Repeat`, or any iterable that gives every rank
            the same batches from the same random numbers.

    Example:
        >>> trainer.fit(split(train_loader), epochs=1)
    """
    if not join():
        return loader
    data: Any = loader
    group = Collectives()
    if isinstance(data, Repeat):
        return Repeat(split(data.loader))  # type: ignore[return-value]
    check_is_whole(data, group)
    if isinstance(data, Sequence) and not isinstance(data, loaders.LISTS):
        return data[group.rank :: group.world]  # type: ignore[return-value]  # It may load lazily.
    seed = group.gather(torch.initial_seed())[0]
    turns = Turns(group.rank, group.world, seed=seed, pass_number=1)
    return Split(data, turns)  # type: ignore[return-value]


def whole_of(data: Any) -> Any:
    return data.whole if isinstance(data, Split) else data


def check_can_be_split(data: Any, group: Collectives) -> None:
    """Raise unless `global_batches` can share out this data, which has not gone through `split`."""
    if not (loaders.is_indexed(data) or isinstance(data, (*loaders.LISTS, Draws))):
        raise ValueError(
            f"With global_batches, every rank must read the same stream, and this "
            f"{type(data).__name__} may have a place of its own on each. Give all ranks the "
            "whole of it, as split(data)."
        )
    check_is_whole(data, group)


def check_is_whole(data: Any, group: Collectives) -> None:
    """Raise if the data is shared among the ranks already, since sharing twice loses samples."""
    found = search(data, limit=1000)
    for each in (each for each in found if isinstance(each.value, Iterable)):
        own = getattr(each.value, "__dict__", {})
        counts = [own.get(name) for name in ("num_replicas", "num_processes", "world_size")]
        in_shares = any(type(count) is int and count > 1 for count in counts)
        is_known = isinstance(each.value, Split | DistributedSampler)
        if is_known or (in_shares and "sampler" in each.path) or own.get("_distributed"):
            raise ValueError(
                "This loader is shared among the ranks already, by the "
                f"{type(each.value).__name__} at {each.path}. Drop that, or else drop split() and "
                "global_batches."
            )
    dataset = getattr(data, "dataset", data)
    subsets = [each.value.indices for each in found if isinstance(each.value, Subset)][:4]
    indices = [repr(each) if isinstance(each, range) else each for each in subsets]
    size = len(dataset) if loaders.is_indexed(data) and isinstance(dataset, Sized) else None
    outline = size, checksum(indices), checksum(dataset, 64) if type(dataset) is list else 0
    if len(set(group.gather(outline))) > 1:
        warnings.warn(
            "split() got other data on each rank, so each rank leaves out samples that no other "
            "has. If each has its share already, drop split(). If not, seed all ranks alike.",
            stacklevel=3,
        )


def without_padding(data: Any, group: Collectives) -> Any:
    """For validation, replace a `DistributedSampler`, which pads or drops samples, by `split`."""
    batcher, sampler = _samplers(data)
    if not (group.is_distributed and isinstance(sampler, DistributedSampler)):
        return data
    is_torchs = type(sampler).__iter__.__module__.startswith(("torch.", "torchdata."))
    if not is_torchs or sampler.num_replicas != group.world:
        return data
    whole: Any = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    if batcher is not sampler:
        whole, inner = copy.copy(batcher), whole
        whole.sampler = inner
    return Split(loaders.copy_loader(data, whole), Turns(group.rank, group.world))


def is_dealt_out(data: Any) -> bool:
    """Whether a `DistributedSampler` gives each rank its samples."""
    batcher, sampler = _samplers(data)
    return batcher is not sampler and isinstance(sampler, DistributedSampler)


def is_the_same_on_all(value: object, group: Collectives, is_dataset: bool = False) -> bool:
    """Whether every rank has that batch, or that dataset. False where that cannot be told."""
    readable = value if is_dataset else map_tensors(value, torch.Tensor.cpu)
    own = outline_of(readable, PATIENT, samples_arrays=is_dataset)
    return len(set(group.gather(own))) == 1 and own is not None and own.is_whole


def covers_its_dataset(data: Any) -> bool:
    """Whether each pass is sure to give every sample of the dataset once."""
    _, sampler = _samplers(data)
    is_shuffle = type(sampler) is RandomSampler and not sampler.replacement
    is_plain = is_shuffle or type(sampler) is SequentialSampler
    return is_plain and loaders.length_of(sampler) == loaders.length_of(data.dataset)


def _samplers(data: Any) -> tuple[Any, Any]:
    """A loader's sampler of batches, and its sampler of samples. They may be the same, or None."""
    batcher = loaders.sampler_of(data) if loaders.is_indexed(data) else None
    return batcher, batcher.sampler if type(batcher) is BatchSampler else batcher
