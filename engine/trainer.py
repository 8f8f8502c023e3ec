"""`Engine`, the class that users hold."""

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler

from engine import lifecycle, rehearsal
from engine.backprop import Backprop
from engine.bus import Bus
from engine.cadence import Every
from engine.device import choose, open_device
from engine.errors import require_count
from engine.evaluation import Eval, Evaluator, check_evals
from engine.events import Event
from engine.feed import require_iterable
from engine.job import Job, Plan, Setup
from engine.lifecycle import Result
from engine.ranks import Ranks
from engine.resume import contents_of
from engine.state import State
from engine.surprises import warn_of_plan

F = TypeVar("F", bound=Callable[..., Any])


class Engine:
    """Runs `step(batch)` over the data, and tells its subscribers what happened.

    `step` returns a scalar, a `Mean`, a mapping of those, or None. `state` names everything with a
    `state_dict` that a checkpoint holds; a `Backprop` brings its own. Batches move to `device`,
    which by default is where the model is. If one is given, the modules in `state` move there too.

    A subscriber's queue holds `queue_size` events before the loop waits for it. With
    `overlap_saves=False`, a snapshot is copied before the next step starts.
    """

    def __init__(
        self,
        step: Callable[[Any], Any],
        *,
        state: Mapping[str, Any] | None = None,
        device: str | torch.device | None = None,
        queue_size: int = 10_000,
        overlap_saves: bool = True,
    ) -> None:
        if not callable(step):
            raise TypeError(
                "Engine takes a function of one batch, such as Backprop(model, optimizer, loss); "
                f"got {step!r:.80}"
            )
        require_count("queue_size", queue_size)
        self.bus = Bus()
        parts = State(step, state, None if device is None else choose(device))
        for name, part in parts.parts.items():
            if isinstance(step, Backprop) and isinstance(part, LRScheduler):
                warnings.warn(
                    f"state[{name!r}] is saved, but the engine does not step it. "
                    "For that, attach TorchScheduler(scheduler, every).",
                    stacklevel=2,
                )
        self._setup = Setup(step, parts, self.bus, queue_size, overlap_saves)
        self._running = threading.Lock()

    def attach(self, *subscribers: object) -> Self:
        """Connect the `on_...` methods of each object. A mistake in any of them fails here."""
        self.bus.attach(*subscribers)
        return self

    def on(self, event_type: type[Event]) -> Callable[[F], F]:
        """A decorator that connects one function, `def` or `async def`, to one type of event."""
        if not isinstance(event_type, type) or event_type not in self.bus.channels:
            names = ", ".join(kind.__name__ for kind in self.bus.channels)
            raise TypeError(f"on() takes an event class, like @trainer.on(ValEnd): one of {names}")
        return self.bus.channels[event_type].connect

    def fit(
        self,
        data: Iterable[Any],
        *,
        epochs: int | None = None,
        steps: int | None = None,
        evals: Mapping[str, Eval] | None = None,
        eval_every: Every = Every(epochs=1),
        resume: Any = None,
        dry_run: bool = False,
    ) -> Result:
        """Train until `epochs` or `steps`, counted from the start of the run, or until a `Stop`.

        `resume` is a `Checkpoint`, the contents of one, or None. When this returns or raises, all
        writers have drained. With `dry_run=True`, it tries a few batches, a save and a load,
        writes no file, and puts everything back.
        """
        plan = _plan(data, epochs, steps, evals, eval_every)
        if not self._running.acquire(blocking=False):
            raise RuntimeError("This engine is running already. Build another for a second run.")
        try:
            if dry_run:
                return rehearsal.dry_run(self._setup, plan)
            job = Job(self._setup, plan)
            warn_of_plan(job)
            path = getattr(resume, "path", None)
            return lifecycle.run(job, None if resume is None else contents_of(resume), path)
        finally:
            self._running.release()

    def evaluate(self, evals: Mapping[str, Eval]) -> dict[str, float]:
        """One pass over each split, outside training. It sends no events."""
        state = self._setup.state
        evaluator = Evaluator(check_evals(evals), state, open_device(state.device()), Ranks())
        try:
            found = evaluator.run()
        finally:
            evaluator.close()
        assert found is not None
        return found[0]


def _plan(data: Any, epochs: int | None, steps: int | None, evals: Any, eval_every: Any) -> Plan:
    require_iterable("The training data", data)
    if epochs is None and steps is None:
        raise ValueError("Say how long to train: fit(data, epochs=10) or fit(data, steps=1000)")
    for name, limit in (("epochs", epochs), ("steps", steps)):
        if limit is not None:
            require_count(name, limit)
    if not isinstance(eval_every, Every):
        raise TypeError(f"eval_every needs a unit, like Every(steps=100); got {eval_every!r}")
    return Plan(data, epochs, steps, check_evals({} if evals is None else evals), eval_every)
