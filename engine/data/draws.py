"""`Draws`: data that is made on the spot from the global random streams."""

import itertools
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from trainbus._common.checks import require_count

Batch = TypeVar("Batch")


class Draws(Generic[Batch]):
    """Batches made by calling `fn()`. A resume restores the random streams, and draws none again.

    Args:
        fn: Returns one batch, which depends on the global random streams alone.
        count: The number of batches in an epoch. With None, the data never ends.

    Example:
        >>> import torch
        >>> def draw():
        ...     return torch.randn(4, 40), torch.randint(3, (4,))
        >>> trainer.fit(Draws(draw), steps=10)
    """

    def __init__(self, fn: Callable[[], Batch], count: int | None = None) -> None:
        if not callable(fn):
            raise TypeError(
                "Draws takes a function that makes one batch, like "
                f"Draws(lambda: torch.randn(8, 2)); got {type(fn).__name__}"
            )
        if count is not None:
            require_count("count", count)
        self.fn, self.count = fn, None if count is None else int(count)

    def __iter__(self) -> Iterator[Batch]:
        numbers = itertools.count() if self.count is None else range(self.count)
        return (self.fn() for _ in numbers)

    def __len__(self) -> int:
        if self.count is None:
            raise TypeError("Draws without a count has no length")
        return self.count

    def __bool__(self) -> bool:
        return True
