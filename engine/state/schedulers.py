"""A torch scheduler's settings, which it saves together with its progress."""

import bisect
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

PROGRESS = {"last_epoch", "_step_count", "_last_lr", "base_lrs"}
"""These may stand still for a while. The base rates are compared as the optimizer's."""

_BY_CLOSED_FORM = ("CosineAnnealingLR", "LinearLR", "ConstantLR", "PolynomialLR")
_BY_GET_LR = ("LambdaLR", "OneCycleLR", "CyclicLR", "CosineAnnealingWarmRestarts")


def schedulers_in(holders: Mapping[str, object]) -> dict[str, LRScheduler]:
    return {
        name: part
        for name, holder in holders.items()
        for part in (*getattr(holder, "__dict__", {}).values(), holder)
        if isinstance(part, LRScheduler) and hasattr(part, "last_epoch")
    }


def settings_of(scheduler: LRScheduler) -> dict[str, Any]:
    """By dotted path, since schedulers nest. A `Counter`, as of milestones, is one setting."""
    return dict(_leaves(scheduler.state_dict(), ""))


def _leaves(value: object, path: str) -> Iterator[tuple[str, object]]:
    if type(value) is dict:
        for key in value.keys() - PROGRESS:
            yield from _leaves(value[key], f"{path}.{key}".lstrip("."))
    elif isinstance(value, list) and value and type(value[0]) is dict:
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}.{index}")
    elif " at 0x" not in repr(value):
        yield path, copy.copy(value)


def set_setting(scheduler: LRScheduler, path: str, value: object) -> None:
    place = state = scheduler.state_dict()
    *parents, last = path.split(".")
    for part in parents:
        place = place[int(part)] if isinstance(place, list) else place[part]
    place[last] = value
    scheduler.load_state_dict(state)


def set_base_rate(scheduler: Any, group: int, rate: float) -> None:
    if group < len(getattr(scheduler, "base_lrs", ())):
        scheduler.base_lrs[group] = rate
    for inner in getattr(scheduler, "_schedulers", ()):
        set_base_rate(inner, group, rate)


def rates_by_formula(scheduler: Any) -> list[float] | None:
    """Its rates at this step under its present settings.

    None for one that only multiplies the last rate, like `StepLR`: its edits act from now on.
    """
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        starts = [0, *scheduler._milestones]
        index = bisect.bisect_right(starts, scheduler.last_epoch) - 1
        inner = scheduler._schedulers[index]
        inner.last_epoch = scheduler.last_epoch - starts[index]
        return rates_by_formula(inner)
    names = {kind.__name__ for kind in type(scheduler).__mro__}
    if names.intersection(_BY_CLOSED_FORM):
        return list(map(float, scheduler._get_closed_form_lr()))
    if names.intersection(_BY_GET_LR):
        with lr_scheduler._enable_get_lr_call(scheduler):
            return list(map(float, scheduler.get_lr()))
    return None
