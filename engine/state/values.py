"""Entries of `state` that are plain values: a tensor, an array, a dict or a list."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainbus._common.tensors import fill, map_inner

KINDS = (Tensor, np.ndarray, dict, list)


class Value:
    """Saves a value, and restores it in place.

    Inside a dict or list, a run may write to a tensor or replace it. A resume does whichever the
    run did, since other code may refer to the tensor that the script built.
    """

    def __init__(self, value: object) -> None:
        self.value = value
        self._built = dict(_nodes(value, ""))

    def state_dict(self) -> Any:
        return _plain(self.value)

    def built_tensors(self) -> list[Tensor]:
        return list(self.tensors(as_built=True).values())

    def tensors(self, as_built: bool = False) -> dict[str, Tensor]:
        """The tensors by path, as they are now or as the script built them."""
        nodes = self._built.items() if as_built else _nodes(self.value, "")
        return {path: node for path, node in nodes if isinstance(node, Tensor)}

    def replaced(self) -> dict[str, str]:
        """The paths whose object the run has replaced. A tensor's path maps to its device type."""
        return {
            path: node.device.type if isinstance(node, Tensor) else ""
            for path, node in _nodes(self.value, "")
            if node is not self._built.get(path)
        }

    def misfits(self, name: str, saved: object) -> list[str]:
        live = self.value
        kind = next(each for each in KINDS if isinstance(live, each))
        if not isinstance(saved, kind):
            return [f"{name} is a {type(saved).__name__} there and a {kind.__name__} here"]
        if isinstance(live, np.ndarray) and isinstance(saved, np.ndarray):
            shapes = f"{saved.shape} there and {live.shape} here"
            return [] if saved.shape == live.shape else [f"{name} is {shapes}"]
        return []

    def load_state_dict(
        self,
        state: Any,
        replaced: Mapping[str, str] = {},
        device: torch.device | None = None,
        ready: Mapping[str, Tensor] = {},
    ) -> None:
        """Restore the value in place. The `ready` tensors are put at their paths unchanged."""

        def restored(saved: Any, path: str) -> Any:
            if path in ready:
                return ready[path]
            built = None if path in replaced else self._built.get(path)
            if isinstance(saved, Tensor):
                where = device if device and replaced.get(path) == device.type else "cpu"
                if isinstance(built, Tensor):
                    return _fill(built, saved)
                return map_inner(saved, lambda each: each.to(where, copy=True))
            if isinstance(saved, np.ndarray):
                if not isinstance(built, np.ndarray) or built.shape != saved.shape:
                    return saved.copy("K")
                built[...] = saved
                return built
            if isinstance(saved, dict):
                items = {key: restored(each, f"{path}[{key!r}]") for key, each in saved.items()}
                built = built if isinstance(built, dict) else type(saved)()
                built.clear()
                for key, each in items.items():
                    built[key] = each
                return built
            if isinstance(saved, list | tuple):
                parts = [restored(each, f"{path}[{index}]") for index, each in enumerate(saved)]
                if not isinstance(built, list):
                    return type(saved)(parts)
                built[:] = parts
                return built
            return copy.copy(saved)

        restored(state, "")


def _fill(tensor: Tensor, saved: Tensor) -> Tensor:
    if tensor.shape == saved.shape:
        fill(tensor, saved)
    else:
        tensor.data = saved.to(tensor.device, copy=True)
    return tensor


def _nodes(value: object, path: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, KINDS):
        yield path, value
    if isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, (*KINDS, tuple)):
                yield from _nodes(child, f"{path}[{key!r}]")


def _plain(value: object) -> object:
    """Turn each `defaultdict` and the like into a plain dict, which a checkpoint can hold."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list) else value
