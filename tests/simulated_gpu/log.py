"""What the simulation has noticed, and which lines of the engine caused it."""

import collections
import sys
import threading
from typing import NamedTuple


class Entry(NamedTuple):
    kind: str
    thread: str
    frames: tuple[str, ...]
    """The engine's part of the call stack, innermost first, each like "device.py:12"."""


LOG: list[Entry] = []


def note(kind):
    frames, frame = [], sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__", "").startswith("trainbus."):
            frames.append(f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}")
        frame = frame.f_back
    LOG.append(Entry(kind, threading.current_thread().name, tuple(frames)))


def seen(kind, under="", thread="MainThread"):
    """How often each call stack of the engine met `kind` inside the file `under`.

    With `thread=None`, all threads count.
    """
    return collections.Counter(
        " < ".join(entry.frames[:6])
        for entry in LOG
        if entry.kind == kind
        and thread in (None, entry.thread)
        and any(frame.startswith(under) for frame in entry.frames)
    )
