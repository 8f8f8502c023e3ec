"""`verify_resume`: shows whether a user's own job resumes exactly, and if not, where it differs."""

import functools
import inspect
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine import lifecycle, randomness
from engine.backprop import Backprop
from engine.cadence import Every
from engine.commands import Stop
from engine.copying import Copy, Unsavable
from engine.errors import require_count
from engine.events import IterEnd
from engine.job import Job
from engine.rehearsal import through_a_file
from engine.subscribers import is_stateful
from engine.trainer import Engine, _plan

_OURS = ("engine", "sinks", "torch", "numpy", "blinker", "threading", "asyncio", "logging")


def verify_resume(build: Callable[[], tuple[Any, ...]], *, steps: int = 6) -> None:
    """Raise AssertionError, naming the first difference, unless the job resumes exactly.

    `build()` makes the job afresh and returns `(trainer, data)` or `(trainer, data, evals)`. It is
    run for `steps` steps unbroken, and again with a stop halfway. Besides what a checkpoint holds,
    the tensors and modules that the step and the subscribers refer to are compared, which finds
    things left out of `state`. No writer runs, and no file is touched.
    """
    require_count("steps", steps)
    if steps < 2:
        raise ValueError("verify_resume needs steps=2 or more, to have somewhere to stop")
    with randomness.forked():
        unbroken = _run(build, steps)[1]
        saved = _run(build, steps, stop_at=steps // 2)[0]
        resumed = _run(build, steps, saved=through_a_file(saved))[1]
        difference = first_difference(unbroken, resumed)
        if difference is None:
            return
        if unsteady := first_difference(unbroken, _run(build, steps)[1]):
            raise AssertionError(
                f"Even two unbroken runs differ: {unsteady}. Let build() make everything afresh, "
                "seed any generator of its own, and see torch.use_deterministic_algorithms."
            )
    raise AssertionError(
        f"Stopped at step {steps // 2} and resumed, the run differs at step {steps}: {difference}. "
        "Whatever changes in training belongs in Engine(state=...) or in a subscriber's state_dict."
    )


def _run(
    build: Callable[[], tuple[Any, ...]], steps: int, stop_at: int = 0, saved: Any = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A checkpoint of the job's end, and all that is to be compared."""
    torch.manual_seed(0)
    randomness.seed_host(0)
    built = build()
    if not (isinstance(built, tuple) and len(built) in (2, 3) and isinstance(built[0], Engine)):
        raise TypeError("build() must return (trainer, data) or (trainer, data, evals)")
    trainer: Engine = built[0]
    data, evals = (*built[1:], None)[:2]
    setup = trainer._setup

    @trainer.on(IterEnd)
    def interrupt(event: IterEnd) -> Stop | None:
        return Stop("verify_resume", final=False) if event.step == stop_at else None

    job = Job(setup, _plan(data, None, steps, evals, Every(steps=steps // 2)), writes=False)
    lifecycle.run(job, saved)
    contents = job.contents()
    roots = {"step": setup.step, **{each.label: each.target for each in setup.bus.subscribers}}
    roots.update({f"evals.{name}": each.step for name, each in job.plan.evals.items()})
    loop = contents["loop"]
    # Causes come before their effects: what was left out, then the streams, then the weights.
    return contents, {
        "outside the saved state": dict(_unsaved(roots, list(job.state.parts.values()))),
        "random streams": [rank["streams"] for rank in loop["ranks"]],
        "state": contents["state"],
        "metrics": job.metrics(),
        "position": loop["position"],
    }


def _unsaved(roots: dict[str, Any], saved: list[Any]) -> Iterator[tuple[str, Any]]:
    """The tensors, generators and stateful objects within a few references of the roots."""
    seen = {id(each): each for each in saved}
    queue = deque((name, value, 0) for name, value in roots.items())
    while queue:
        path, value, depth = queue.popleft()
        if id(value) in seen or isinstance(value, type | Engine) or inspect.ismodule(value):
            continue
        seen[id(value)] = value
        foreign = isinstance(value, torch.nn.Module | torch.optim.Optimizer) or not _is_ours(value)
        try:
            if isinstance(value, Tensor):
                yield path, Copy().take(value)
            elif isinstance(value, torch.Generator | random.Random | np.random.Generator):
                yield path, randomness.state_of(value)
            elif is_stateful(value) and (foreign or hasattr(value, "optimizer")):
                yield path, Copy().take(value.state_dict())
        except Unsavable:
            pass
        if depth < 4 and not isinstance(value, torch.nn.Module | Tensor):
            queue.extend((f"{path}.{k}", v, depth + 1) for k, v in _references(value).items())


def _is_ours(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in _OURS


def _references(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Backprop):
        return {"model": value.model, "optimizer": value.optimizer, "loss": value._loss}
    if inspect.isfunction(value):
        found = inspect.getclosurevars(value)
        return {**found.nonlocals, **found.globals}
    if inspect.ismethod(value):
        return {"self": value.__self__, value.__name__: value.__func__}
    if isinstance(value, functools.partial):
        return {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
    if isinstance(value, dict):
        return value if len(value) <= 1000 else {}
    return {} if _is_ours(value) else getattr(value, "__dict__", {})


def first_difference(one: Any, other: Any, path: str = "") -> str | None:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        if lone := one.keys() ^ other.keys():
            return f"only one run has {path}.{min(map(str, lone))}"
        pairs = [(key, one[key], other[key]) for key in one]
    elif (
        isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other)
    ):
        pairs = [(index, *pair) for index, pair in enumerate(zip(one, other, strict=True))]
    elif isinstance(one, Tensor) and isinstance(other, Tensor):
        same = one.shape == other.shape and bool(
            ((one == other) | (one != one) & (other != other)).all()
        )
        return None if same else f"the tensor {path} is not the same"
    else:
        same = type(one) is type(other) and (one == other or (one != one and other != other))
        return None if same else f"{path} is {one!r:.40} in one run and {other!r:.40} in the other"
    found = (first_difference(a, b, f"{path}.{key}" if path else f"({key})") for key, a, b in pairs)
    return next(filter(None, found), None)
