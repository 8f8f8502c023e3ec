"""What kind of data a user has passed, and what can be known of it without reading it."""

import copy
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from trainbus._common import torch_private
from trainbus.engine.data.draws import Draws
from trainbus.engine.data.search import attributes, entries, has, search
from trainbus.engine.protocols import is_stateful

LISTS = (list, tuple, range)
"""Data whose batches exist already."""


def require_iterable(name: str, data: object) -> None:
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise TypeError(
            f"{name} must be an iterable of batches; got {type(data).__name__}. "
            "Put a dataset into a DataLoader."
        )


def is_plain_loader(data: object) -> bool:
    return isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__


def is_indexed(data: Any) -> bool:
    """Whether this is an ordinary loader, whose batches follow from a sampler's indices."""
    return is_plain_loader(data) and not isinstance(data.dataset, IterableDataset)


def is_one_shot(data: object) -> bool:
    """Whether data can be read only once. An iterator with a real `__iter__` may rewind itself."""
    start = getattr(type(data), "__iter__", None)
    rewinds = isinstance(start, types.FunctionType) and bool(start.__code__.co_names)
    return isinstance(data, Iterator) and not rewinds


def keeps_its_place(data: object) -> bool:
    """Whether a loader's own `state_dict` is the way to resume it."""
    # Accelerate's loaders have the methods, which work only over a StatefulDataLoader.
    works = is_stateful(data) and getattr(data, "use_stateful_dataloader", True)
    return bool(works) and not has_shuffle_buffer(data)


def has_shuffle_buffer(data: object) -> bool:
    """Whether it is a Hugging Face stream that shuffles. Its state leaves the buffer out."""
    found = search(data, limit=1000) if is_from_hugging_face(data) else ()
    return any("BufferShuffled" in type(each.value).__name__ for each in found)


def is_from_hugging_face(data: object) -> bool:
    return any(each.__module__.startswith("datasets.") for each in type(data).__mro__)


def has_true_length(data: Any) -> bool:
    """Whether `len` is sure to be right: no code of the user's decides how many batches come."""
    if is_indexed(data):
        return type(data).__len__ is DataLoader.__len__ and has_true_length(sampler_of(data))
    if type(data) in (*LISTS, torch.Tensor, np.ndarray, Draws):
        return True
    if not type(data).__module__.startswith("torch.utils.data.") or isinstance(data, DataLoader):
        return False
    if isinstance(data, BatchSampler):
        return has_true_length(data.sampler)
    return isinstance(data, torch.utils.data.Sampler)


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except Exception:  # Libraries have their own ways to say that it is not known.
        return None


def batch_size_of(data: object) -> int | None:
    """The batch size of a loader's batch sampler, which a run may change."""
    size = getattr(getattr(data, "batch_sampler", None), "batch_size", None)
    return size if type(size) is int else None


def sizes_of_batches(data: object) -> Callable[[int], int | None]:
    """For a `DataLoader` with its own `__iter__`, a function from batch number to batch size."""
    if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
        size, sampler = data.batch_size, data.sampler
        is_torchs = type(sampler).__module__.startswith(("torch.", "torchdata."))
        if size and is_torchs and isinstance(sampler, Sized):
            total = len(sampler)
            return lambda number: max(min(size, total - number * size), 0) or None
    return lambda number: None


def sampler_of(loader: Any) -> Any:
    """What gives a loader the indices for each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def copy_loader(loader: Any, sampler: object = None, **fields: object) -> Any:
    """A shallow copy with other fields, which keeps a subclass and all its other settings."""
    clone = copy.copy(loader)
    if sampler is not None:
        fields["sampler" if loader.batch_sampler is None else "batch_sampler"] = sampler
    fields |= dict.fromkeys(torch_private.kept_iterators(loader))  # It gets its own workers.
    vars(clone).update(fields)  # DataLoader refuses plain assignment.
    return clone


def draw_seed(loader: Any) -> int:
    """Draw the number that `iter(loader)` would seed its workers with."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator))


def parts_of(data: object) -> list[Any]:
    """A loader, its dataset and its samplers."""
    parts = [data, *(getattr(data, name, None) for name in ("dataset", "sampler", "batch_sampler"))]
    parts.append(getattr(parts[-1], "sampler", None))
    return list({id(part): part for part in parts if part is not None}.values())


def set_epoch(data: object, epoch: int) -> None:
    """Call `set_epoch(epoch - 1)` on whatever reshuffles by epoch, like `DistributedSampler`.

    The search goes inside wrappers like `Subset`. A wrapper with `set_epoch` must pass the call on.
    """
    holders = parts_of(data)
    seen, near = set(map(id, holders)), len(holders)
    for place, holder in enumerate(holders):
        if place < near or has(holder, "set_epoch"):
            tell = getattr(holder, "set_epoch", None)
            if callable(tell):
                if place < near or _takes_one_argument(tell):
                    tell(epoch - 1)
                continue
        for inner in (*attributes(holder).values(), *(item for _, item in entries(holder))):
            is_data = has(inner, "__getitem__") or has(inner, "__iter__")
            if is_data and id(inner) not in seen and not issubclass(type(inner), nn.Module):
                seen.add(id(inner))
                holders.append(inner)


def _takes_one_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(0)
    except (TypeError, ValueError):
        return False
    return True
