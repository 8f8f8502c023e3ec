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

from trainbus._checkpoint.schema import Contents
from trainbus._common.checks import require_count
from trainbus._common.trees import first_difference
from trainbus.engine.cadence import Every
from trainbus.engine.commands import Stop
from trainbus.engine.data.loaders import is_one_shot
from trainbus.engine.data.repeat import is_endless
from trainbus.engine.events import IterEnd
from trainbus.engine.protocols import is_stateful, is_stepper
from trainbus.engine.run.build import Miniature
from trainbus.engine.run.config import FitConfig
from trainbus.engine.run.trial import through_a_file, trial_of
from trainbus.engine.runtime import rng
from trainbus.engine.state.copying import Copy, Unsavable
from trainbus.engine.trainer import Engine

_OURS = ("trainbus", "torch", "numpy", "blinker", "threading", "asyncio", "logging")


def verify_resume(build: Callable[[], tuple[Any, ...]], *, steps: int = 6) -> None:
    """Raise AssertionError, naming the first difference, unless the job resumes exactly.

    The job is run unbroken, and again with a stop in mid-epoch. Its epochs are cut to a third of
    `steps`, so that an epoch ends both before and after the stop. The checkpoints are compared, and
    so are the tensors and modules that the step and the subscribers refer to. That finds things
    left out of `state`. No writer runs, and no file is touched.

    Args:
        build: Makes the job afresh, and returns `(trainer, data)` or `(trainer, data, evals)`.
        steps: The length of each run.

    Example:
        >>> import torch
        >>> def build():
        ...     net = torch.nn.Linear(2, 1)
        ...     step = Backprop(net, torch.optim.Adam(net.parameters()), lambda x: net(x).mean())
        ...     return Engine(step), list(torch.randn(8, 4, 2))
        >>> verify_resume(build)
    """
    require_count("steps", steps)
    if steps < 2:
        raise ValueError("verify_resume needs steps=2 or more, to have somewhere to stop")
    with rng.all_forked():
        unbroken = _run(build, steps)[1]
        saved = _run(build, steps, stop_at=(stop_at := _where_to_stop(steps)))[0]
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
        f"Stopped at step {stop_at} and resumed, the run differs at step {steps}: {difference}. "
        "Whatever changes in training belongs in Engine(state=...) or in a subscriber's state_dict."
    )


def _steps_per_epoch(steps: int) -> int:
    return max(2, steps // 3)


def _where_to_stop(steps: int) -> int:
    half = steps // 2
    return half + (half % _steps_per_epoch(steps) == 0)


def _run(
    build: Callable[[], tuple[Any, ...]],
    steps: int,
    stop_at: int = 0,
    saved: Contents | None = None,
) -> tuple[Contents, dict[str, Any]]:
    """Run the job. Returns a checkpoint of its end, and all that is to be compared."""
    torch.manual_seed(0)
    rng.seed_host(0)
    built = build()
    if not (isinstance(built, tuple) and len(built) in (2, 3) and isinstance(built[0], Engine)):
        raise TypeError("build() must return (trainer, data) or (trainer, data, evals)")
    trainer: Engine = built[0]
    data, evals = built[1], built[2] if len(built) == 3 else None
    config = trainer._config

    def interrupt(event: IterEnd) -> Stop | None:
        return Stop("verify_resume", final=False) if event.step == stop_at else None

    fit = FitConfig(data, None, steps, evals or {}, Every(steps=steps // 2))
    roots = {"step": config.step, **{each.label: each.target for each in config.bus.subscribers}}
    roots.update({f"evals.{name}": each.step for name, each in fit.evals.items()})
    in_state = [*config.state.parts.values(), *(v.value for v in config.state.values.values())]
    config.bus.read_offers_again()
    with config.bus.iter_end.connected_to(interrupt), trial_of(config, fit) as trial:
        batches = _steps_per_epoch(steps) * config.state.batches_per_update()
        has_epochs = not (is_one_shot(data) or is_endless(data))
        result, contents = trial.run(
            saved, small=Miniature(batches if has_epochs else None, None, False)
        )
        # Causes come before their effects: what was left out, then the streams, then the weights.
        return contents, {
            "outside the saved state": dict(_unsaved(roots, in_state)),
            "random streams": [rank["streams"] for rank in contents["loop"]["ranks"]],
            "state": contents["state"],
            "buffers and metrics": contents["unlisted"],
            "metrics": result.metrics,
            "position": contents["loop"]["position"],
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
                yield path, rng.state_of(value)
            elif is_stateful(value) and (foreign or hasattr(value, "optimizer")):
                yield path, Copy().take(value.state_dict())
        except Unsavable:
            pass
        if depth < 4 and not isinstance(value, torch.nn.Module | Tensor):
            queue.extend((f"{path}.{k}", v, depth + 1) for k, v in _references(value).items())


def _is_ours(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in _OURS


def _references(value: Any) -> Mapping[Any, Any]:
    if is_stepper(value):
        return {**value.parts_to_save(), "loss": value.user_function()}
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
