"""Modules under their plain names, which lack the parts that `torch.compile` and DDP put in."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainbus._common import torch_private


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := _wrapped_name(module)) is not None:
        module = module.get_submodule(inner)
    return module


def _wrapped_name(module: nn.Module) -> str | None:
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        return "module"
    compiled = torch_private.COMPILED_MODULE
    return compiled if compiled in torch_private.child_modules(module) else None


def plain_key(module: nn.Module, key: str) -> str:
    """A dotted name inside `module`, without its wrappers' parts."""
    if torch_private.COMPILED_MODULE not in key and "module" not in key:
        return key
    kept, current = [], module
    for part in key.split("."):
        if part != _wrapped_name(current):
            kept.append(part)
        if (child := torch_private.child_modules(current).get(part)) is not None:
            current = child
    return ".".join(kept)


def submodules(module: nn.Module) -> dict[str, nn.Module]:
    """All submodules by plain name, parents first. A wrapper is replaced by what it wraps."""
    named = module.named_modules(remove_duplicate=False)
    return {plain_key(module, name): each for name, each in named}


def set_modes(modes: Iterable[tuple[nn.Module, bool]]) -> None:
    """Set each module's mode. Pass parents first, so that their children's modes win."""
    for module, training in modes:
        if module.training != training:
            module.train(training)


def parameters_of(optimizers: Iterable[Any]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]
