"""Which subscriber a new one replaces, so that a notebook cell can be run again."""

import inspect
import warnings
from collections.abc import Iterable
from types import FunctionType

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainbus.engine.bus.subscribers import (
    Subscriber,
    held_by,
    label_of,
    offers_of,
)
from trainbus.engine.protocols import is_stateful


def superseded_by(target: object, attached: Iterable[Subscriber]) -> list[Subscriber]:
    """The subscribers that `target` replaces, as when a notebook cell is run again.

    They have the same name, and either write the same files, or have run and act on the same
    objects. Any other duplicate may be intended, so it only causes a warning.
    """
    files = offers_of(target).outputs
    namesakes = [x for x in attached if x.name == label_of(target) and x.offers.outputs == files]
    superseded = [x for x in namesakes if files or (x.has_run and _same_role(x.target, target))]
    if any(_built_alike(x.target, target) for x in namesakes if x not in superseded):
        warnings.warn(
            f"{label_of(target)} is now attached twice, and both act: rows are written twice, "
            "and rate factors multiply. "
            f"If that is not meant, first call trainer.detach({type(target).__name__}).",
            stacklevel=4,
        )
    return superseded


def is_redefinition(function: object, connected: Subscriber) -> bool:
    """Whether `function` is a new definition of the function that is connected."""
    old = connected.target
    if not (inspect.isfunction(function) and inspect.isfunction(old)):
        return False
    if function.__qualname__ != old.__qualname__:
        return False
    if function.__code__ is old.__code__:  # A factory's closures share their code, and may differ.
        return connected.has_run and _bound_to(function) == _bound_to(old)
    is_edited = connected.has_run and function.__name__ != "<lambda>"
    return function.__code__ == old.__code__ or is_edited


def _bound_to(function: FunctionType) -> list[int]:
    """The ids of the values that a function closes over or has as defaults."""
    closed = inspect.getclosurevars(function).nonlocals.values()
    return list(map(id, (*closed, *(function.__defaults__ or ()))))


def _same_role(one: object, other: object) -> bool:
    """Whether two namesakes act on the same models and optimizers, whatever their numbers."""

    def subjects(holder: object) -> list[object]:
        schedulers = held_by(holder, LRScheduler)
        held = [*held_by(holder, nn.Module), *held_by(holder, Optimizer)]
        objects = [id(each) for each in (*held, *(each.optimizer for each in schedulers))]
        return [*objects, *held_by(holder, str)]

    return subjects(one) == subjects(other)


def _built_alike(one: object, other: object) -> bool:
    """Whether two namesakes have the same settings, and hold the same objects."""
    theirs = getattr(other, "__dict__", {})
    return all(
        value == theirs[key] if isinstance(value, str | int | float) else value is theirs[key]
        for key, value in getattr(one, "__dict__", {}).items()
        if (isinstance(value, str | int | float) or is_stateful(value))
        and type(value) is type(theirs.get(key))
        and value is not offers_of(one).traits.stand_in
    )
