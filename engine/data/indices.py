"""The dataset indices of a batch, and how messages list them."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

SHOWN_INDICES = 64


def as_indices(given: object) -> list[int] | None:
    """What a sampler gave for one batch, as a list of integers. None for other kinds of key."""
    if isinstance(given, Tensor | np.ndarray):
        given = given.tolist()
    items = given if isinstance(given, list | tuple | range) else [given]
    items = [each.item() if isinstance(each, Tensor) and not each.ndim else each for each in items]
    whole = [int(each) for each in items if isinstance(each, Integral)]
    return whole if len(whole) == len(items) else None


def listed(indices: Sequence[int], loader: object = None) -> str:
    """List the indices as text. For a `Subset`, add the indices in the underlying dataset."""
    more, shown = len(indices) - SHOWN_INDICES, indices[:SHOWN_INDICES]
    words = ", ".join(map(str, shown)) + f" and {more:,} more" * (more > 0)
    dataset, under = getattr(loader, "dataset", None), shown
    while isinstance(dataset, Subset):
        under = [int(dataset.indices[each]) for each in under]
        dataset = dataset.dataset
    if under is not shown:
        words += f" (in the dataset under the Subset: {listed(under)})"
    return words
