"""Named, weighted means: reading them from a step's output, and adding them up."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainbus.engine.ranks.collectives import in_turns
from trainbus.engine.runtime.device import Device, detached_scalar, widest_float

MAX_METRICS = 10_000

Reading = tuple[dict[str, Any], dict[str, Any]]
"""Values and counts by name. Each is a number, or a 0-d tensor that is still on the device."""


class DeviceValues(dict[str, Any]):
    """The values of a reading that holds a device tensor. The type marks that, to save a search."""


@dataclass(frozen=True)
class Mean:
    """A mean and its weight, such as a loss and its number of tokens.

    Args:
        value: The mean over this batch: a number, or a tensor of one element.
        count: How many things it is the mean of. A tensor may stay on the device.

    Example:
        >>> Engine(Backprop(model, optimizer, lambda batch: Mean(loss(batch), len(batch[1]))))
    """

    value: Tensor | float
    count: Tensor | float

    def __post_init__(self) -> None:
        count = self.count
        if isinstance(count, Tensor):
            if count.numel() != 1:
                raise ValueError(f"Mean's count has shape {tuple(count.shape)}; pass its .sum()")
        elif not (isinstance(count, Real) and 0 <= count < float("inf")):
            raise ValueError(f"Mean's count must be a number, 0 or more; got {count!r}")


def scalar(name: str, value: Any) -> float | Tensor:
    """A metric as a number if it is on the host, or else as a 0-d copy on its device."""
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        if value.numel() == 1 and not value.is_complex():
            if type(value) is Tensor and value.is_cpu:
                return float(value.item())  # Host memory: there is nothing to wait for.
            whole = getattr(value, "full_tensor", None)  # A DTensor, like FSDP2's gradient norm.
            return detached_scalar(whole() if whole else value)
        remedy = ".mean()" if value.is_floating_point() else ".float().mean()"
        problem = f"a {value.dtype} tensor of shape {tuple(value.shape)}. Reduce it, with {remedy}"
    elif isinstance(value, Real | np.bool_):
        return float(value)
    elif isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
        return float(value.item())
    else:
        problem = f"a {type(value).__name__}: {value!r:.60}. Return a number, or leave it out"
    raise TypeError(f"The metric {name!r} must be one number, but is {problem}.")


def named(output: Any) -> Mapping[str, Any]:
    """A step's output as a mapping. A lone value is the loss."""
    if output is None:
        return {}
    if type(output) is not dict and not isinstance(output, Mapping):
        return {"loss": output}
    if type(output) is not dict and "ModelOutput" in (k.__name__ for k in type(output).__mro__):
        # A Hugging Face model's own output. Its logits and caches are no metrics.
        return {key: each for key, each in output.items() if getattr(each, "ndim", 2) < 2}
    if len(output) > MAX_METRICS:
        raise ValueError(
            f"A step returned {len(output):,} metrics, and the limit is {MAX_METRICS:,}. "
            "Summarise them in the step."
        )
    return output


def read(output: Any, size: int, split: str, discard: bool = False) -> Reading:
    """Read the metrics in a step's output. A metric that is not a `Mean` has the weight `size`.

    A padding batch's are read and then discarded, since reading a DTensor is a collective.
    """
    if discard:
        read(output, size, split)
        return {}, {}
    if type(output) is Tensor and output.is_cpu and not output.ndim:
        output = number if type(number := output.item()) is float else output
    if type(output) is float:  # The usual case: a lone loss.
        name = "train/loss" if split == "train" else f"{split}/loss"
        return {name: output}, {name: size}
    values, counts = {}, {}
    for key, value in named(output).items():
        if not isinstance(key, str):
            raise TypeError(f"A metric's name must be text; got the key {key!r}")
        name = f"{split}/{key}"
        if isinstance(value, Tensor | np.ndarray) and _is_per_sample(value, size):
            value = mean_of(value)
        if isinstance(value, Mean):
            values[name], counts[name] = scalar(key, value.value), scalar(key, value.count)
        else:
            values[name], counts[name] = scalar(key, value), size
    return (DeviceValues(values) if places_of_tensors([(values, counts)]) else values), counts


def _is_per_sample(value: Tensor | NDArray[Any], size: int) -> bool:
    is_real = not value.is_complex() if isinstance(value, Tensor) else value.dtype.kind in "biuf"
    return (
        is_real and value.ndim > 0 and len(value) != 1 and (value.ndim == 1 or len(value) == size)
    )


def mean_of(samples: Tensor | NDArray[Any]) -> Mean:
    tensor = samples.detach() if isinstance(samples, Tensor) else torch.tensor(samples)
    return Mean(tensor.mean(dtype=widest_float(tensor.device)), tensor.numel())


def joined(own: Reading, more: Reading) -> Reading:
    """Merge two readings. Where they share a name, `own` wins."""
    values, counts = {**own[0], **more[0], **own[0]}, {**more[1], **own[1]}
    on_device = type(own[0]) is DeviceValues or type(more[0]) is DeviceValues
    return (DeviceValues(values) if on_device else values), counts


class Sums:
    """Running weighted means of numbers on the host."""

    def __init__(self, sums: dict[str, list[float]] | None = None) -> None:
        self.sums = sums or {}
        """For each name, the weighted total and the weight."""

    def add(self, values: Mapping[str, float], counts: Mapping[str, float]) -> bool:
        """Add one reading. Returns whether all of its values are finite."""
        finite = True
        for name, value in values.items():
            pair = self.sums.get(name)
            if pair is None:
                pair = self.sums[name] = [0.0, 0.0]
            if count := counts[name]:  # The mean of nothing is often NaN, and must not spread.
                pair[0] += value * count
                pair[1] += count
                if value - value:  # That is 0, or else NaN.
                    finite = False
        return finite

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.sums.items() if count}


def merge(readings: Iterable[Reading]) -> Reading:
    """The joint means of several micro-batches or ranks. A metric of no weight is left out."""
    sums = Sums()
    for values, counts in readings:
        sums.add(values, counts)
    means = sums.means()
    return means, {name: sums.sums[name][1] for name in means}


def of_all_ranks(by_rank: Sequence[Sequence[Reading]], in_batch_order: bool) -> list[Reading]:
    """Join the ranks' readings. Only batch order gives the same sum on any number of ranks."""
    return in_turns(by_rank) if in_batch_order else [each for own in by_rank for each in own]


def places_of_tensors(readings: Iterable[Reading]) -> list[tuple[dict[str, Any], str]]:
    """The places in these readings that still hold a tensor."""
    return [
        (part, name)
        for reading in readings
        for part in reading
        for name, value in part.items()
        if type(value) not in (float, int)
    ]


def bring_to_host(readings: Iterable[Reading], device: Device) -> None:
    """Replace the tensors with numbers. If there are any tensors, this syncs the device."""
    if places := places_of_tensors(readings):
        numbers = device.download([part[name] for part, name in places])()
        for (part, name), number in zip(places, numbers, strict=True):
            part[name] = number
