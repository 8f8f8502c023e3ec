"""What the engine looks for on users' objects. Nothing needs to inherit from these.

A subscriber has `on_...` methods, one for each event that it wants. The rest is optional.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeGuard

from engine.commands import Change
from engine.events import Changed


class Stateful(Protocol):
    """Its state is saved in checkpoints, and given back on a resume."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Named(Protocol):
    """Its name tells it from others of its class, in errors, waits and checkpoints."""

    name: str


class Flushing(Protocol):
    """A writer that collects in its handlers, and writes after each batch of events."""

    async def flush(self) -> None: ...


class WritesFiles(Protocol):
    """The files and folders that it writes. A checkpoint waits for them; `Mirror` uploads them."""

    outputs: tuple[Path, ...]


class Monitoring(Protocol):
    """It knows the best value of some metrics, and the step of each, for `Result.best`."""

    def best_scores(self) -> Mapping[str, tuple[float, int]]: ...


class Bundle(Protocol):
    """It brings more subscribers, which are attached and detached with it."""

    subscribers: Iterable[object]


class Loadable(Protocol):
    """A checkpoint that `fit(resume=...)` can read."""

    def load(self) -> Mapping[str, Any]: ...


class LoadableLazily(Loadable, Protocol):
    """A checkpoint of which each rank can read its own share. `fit(resume=...)` prefers this.

    A tensor whose class has the attribute `on_disk` holds no values. `narrow` gives another such
    tensor, and any other operation reads what it needs and gives an ordinary one.
    """

    def load_lazily(self) -> Mapping[str, Any]: ...


class Guard(Protocol):
    """It may roll back over up to so many of the latest steps, so a checkpoint is kept for that.

    Its `def on_iter_end` is called when that step's metrics have reached the host, and before any
    writer gets them. So it never waits for the device, and what it rolls back is never written.
    """

    rollback_reach: int


class KeepsCheckpoints(Protocol):
    """A `Rollback` asks it for the checkpoint to go back to."""

    def checkpoint_before(self, step: int) -> Loadable | None: ...


class KeepsJournal(Protocol):
    """It stores the journal, which outlives the steps that a kill loses."""

    def read_journal(self, step: int, source: Path | None) -> Sequence[Changed | Change]:
        """The entries for a resume from `source`, at `step`. A `Change` becomes a new entry."""

    def write_journal(self, entries: Sequence[Changed]) -> None:
        """Called on its own thread with all the entries. It returns when they are durable."""


def is_stateful(target: object) -> TypeGuard[Stateful]:
    # Not isinstance: from Python 3.12 that misses the methods of a wrapper with `__getattr__`.
    return hasattr(target, "state_dict") and hasattr(target, "load_state_dict")
