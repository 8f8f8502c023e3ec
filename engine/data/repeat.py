"""`Repeat`: a loader that never ends."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from trainbus.engine.data.draws import Draws
from trainbus.engine.data.loaders import is_one_shot, set_epoch

Batch = TypeVar("Batch")

EMPTY_PASS = "The loader in Repeat gave no batch. Check the dataset's length and drop_last."


class Repeat(Generic[Batch]):
    """A loader's passes one after another, as `while True: yield from loader` gives them.

    The run is one endless epoch, so give its limit and cadences in steps. An update may span two
    passes. Each pass gets `set_epoch`, and a resume reads no earlier pass again.

    Args:
        loader: A `DataLoader`, a list, or any iterable that can be read again.

    Example:
        >>> trainer.fit(Repeat(train_loader), steps=20)
    """

    def __init__(self, loader: Iterable[Batch]) -> None:
        if not isinstance(loader, Iterable) or is_one_shot(loader) or isinstance(loader, Repeat):
            raise TypeError(
                "Repeat takes a DataLoader, a list or another iterable that can be read again; "
                f"got {type(loader).__name__}"
            )
        self.loader = loader

    def __iter__(self) -> Iterator[Batch]:
        for number in itertools.count(1):
            set_epoch(self.loader, number)
            empty = True
            for batch in self.loader:
                empty = False
                yield batch
            if empty:
                raise ValueError(EMPTY_PASS)


def is_endless(data: object) -> bool:
    return isinstance(data, Repeat) or (isinstance(data, Draws) and data.count is None)
