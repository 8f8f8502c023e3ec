"""Picks the rows of a very long log that a page needs, without parsing the others."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_TRAINING, _LOSS = b'{"event": "iter_end"', b'"train/loss": '
_KIND = _TRAINING.index(b"iter_end")
WORD = 8
"""So many bytes of a row are compared at once, as one integer."""


def skim(block: bytes, every: int) -> tuple[list[bytes], int]:
    """Some of these lines, and the count of the rest.

    It keeps all validations and ends of epochs. Of the training rows it keeps one in `every`, those
    with the highest and lowest loss, and the last of each length. A row with a metric that is
    seldom logged, or with a NaN, has another length than its neighbours.
    """
    if len(block) < len(_TRAINING) or not block.endswith(b"\n"):
        return block.splitlines(), 0
    ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
    starts = np.append(0, ends[:-1] + 1)
    kept = _words_at(block, starts + _KIND) != int.from_bytes(b"iter_end")
    if len(training := np.flatnonzero(~kept)):
        kept[training[::every]] = True
        lengths = (ends - starts)[training] // WORD
        for length in np.flatnonzero(np.bincount(lengths)):
            kept[training[lengths == length][-1]] = True
        first = starts[training[0]]
        if (at := block.find(_LOSS, first, ends[training[0]])) >= 0:
            losses = _words_at(block, starts[training] + at - first + len(_LOSS))
            kept[training[list(_extremes(losses))]] = True
    lines = [block[start:end] for start, end in zip(starts[kept], ends[kept], strict=True)]
    return lines, len(starts) - len(lines)


def _words_at(block: bytes, places: NDArray[np.intp]) -> NDArray[np.uint64]:
    """The text at each place, as an integer that sorts as the text does."""
    words = np.ndarray(len(block) - WORD + 1, ">u8", block, strides=(1,))
    return words[np.minimum(places, len(words) - 1)]


def _extremes(numbers: NDArray[np.uint64]) -> Iterator[int]:
    """Where the highest and lowest of these written numbers are, among a few others.

    Numbers sort as their texts do, if they have the same sign and the point at the same place.
    """
    letters = numbers.view(np.uint8).reshape(-1, WORD)
    signs = np.minimum(letters[:, 0], ord("0"))
    forms = (letters == ord(".")).argmax(1) * 256 + signs
    for form in np.flatnonzero(np.bincount(forms)):
        places = np.flatnonzero(forms == form)
        yield from places[[numbers[places].argmin(), numbers[places].argmax()]]
