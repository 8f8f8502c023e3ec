"""What the engine asks of users' objects, beyond a subscriber's `on_...` methods."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeGuard

from torch import nn

from trainbus.engine.commands import Change
from trainbus.engine.events import Changed


class Stateful(Protocol):
    """Its state is saved in checkpoints, and given back on a resume."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Loadable(Protocol):
    """A checkpoint that `fit(resume=...)` can read.

    If the object also has `load_lazily`, that is called instead, so that each rank reads only its
    own share. A tensor whose class has the attribute `on_disk` then holds no values. Its `narrow`
    gives another such tensor, and any other operation reads the values and gives a plain tensor.
    """

    def load(self) -> Mapping[str, Any]: ...


class RunStore(Protocol):
    """Where a run's past is kept: its checkpoints, and the journal, which outlives a kill."""

    def checkpoint_before(self, step: int) -> Loadable | None:
        """The newest checkpoint before this step, for a roll-back."""

    def read_journal(self, step: int, source: Path | None) -> Sequence[Changed | Change]:
        """The entries for a resume from `source`, at `step`. A `Change` becomes a new entry."""

    def whole_journal(self) -> Sequence[Changed]:
        """Every entry on record, for `explain`."""

    def add_to_journal(self, entries: Sequence[Changed]) -> None:
        """Store entries, and return once they are durable. This runs on the subscriber's thread.

        The first call of each `fit` passes the whole journal, and later calls pass the new entries.
        """


@dataclass(frozen=True, kw_only=True)
class Traits:
    """How the engine treats a subscriber. The subscriber keeps this in its attribute `traits`.

    Args:
        expendable: The subscriber only shows things. Its failure is then a warning, and if it falls
            far behind it loses events. The run's end waits at most 30 seconds for one of its calls.
        fork_safe: Its `async def` handlers hold no lock that a loader worker could need. So the
            loop does not wait for them before it forks workers.
        store: A `RunStore`: an object with `checkpoint_before`, `read_journal`, `whole_journal`
            and `add_to_journal`. Roll-backs and the journal then go through it.
        steps: The file with the record of the run's steps, which `Checkpoints` writes. `revisit`
            and `explain` check their replay against it.
        stand_in: A second subscriber, which computes the same state from the same events on its own
            thread. A checkpoint saves the stand-in's `state_dict`, and so does not wait for a
            subscriber that a slow service holds up.
        explain_call: For code that wraps the engine: the call that messages give in place of
            `trainer.explain(...)`, such as `"job.explain(STEP)"`.

    Example:
        >>> class Chat:
        ...     traits = Traits(expendable=True)
        ...     async def on_epoch_end(self, event):
        ...         raise ConnectionError("the service is down")
        >>> assert trainer.attach(Chat()).fit(train_loader, epochs=2).reason == "finished"
    """

    expendable: bool = False
    fork_safe: bool = False
    store: RunStore | None = None
    steps: Path | None = None
    stand_in: Stateful | None = None
    explain_call: str | None = None


class Stepper(Protocol):
    """A step that makes the updates itself, and tells the engine about them, as `Backprop` does.

    It changes its optimizers' state only in their `step`. Until an update is due, it changes
    nothing but gradients and what the forward pass of `model` changes.
    """

    model: nn.Module
    accumulate: int
    """The number of batches in one update."""

    def __call__(self, batch: Any) -> Any: ...

    def parts_to_save(self) -> dict[str, Any]:
        """What a checkpoint must hold, by name. The first is "model"."""

    def finish_window(self) -> object:
        """Make the update for the batches so far, if there are any. It may return metrics."""

    def user_function(self) -> Callable[[Any], Any]:
        """The user's function that the step calls with each batch."""


def is_stepper(step: object) -> TypeGuard[Stepper]:
    # By its class, since a user's wrapper may pass `__getattr__` on to a `Backprop`.
    methods = ("parts_to_save", "finish_window", "user_function")
    return all(hasattr(type(step), name) for name in methods)


def is_stateful(target: object) -> TypeGuard[Stateful]:
    # Not isinstance: from Python 3.12 that misses the methods of a wrapper with `__getattr__`.
    return hasattr(target, "state_dict") and hasattr(target, "load_state_dict")
