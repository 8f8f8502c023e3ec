"""Compares restored state with the checkpoint that it came from, by name, dtype and bytes."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from engine.runtime import parallel
from engine.runtime.trees import first_difference
from engine.state.copying import savable

RATE_KEYS = {"lr", "base_lr", "scaled_lr"}


def differences(live: object, saved: object, path: str, in_group: bool = False) -> Iterator[str]:
    """The places where a live `state_dict()` is not the saved one.

    Keys that only the live state has are passed over, since newer libraries add some as they load.
    So are an optimizer's rates, which subscribers set as a run starts.
    """
    if isinstance(live, Mapping) and isinstance(saved, Mapping):
        for key, value in saved.items():
            if in_group and key in RATE_KEYS:
                continue
            if key not in live:
                yield f"{path}.{key} is missing"
            else:
                yield from differences(live[key], value, f"{path}.{key}", key == "param_groups")
    elif isinstance(live, list | tuple) and isinstance(saved, list | tuple):
        if len(live) != len(saved):
            yield f"{path} has {len(live)} items, not {len(saved)}"
        for index, pair in enumerate(zip(live, saved, strict=False)):
            yield from differences(*pair, f"{path}.{index}", in_group)
    elif isinstance(live, Tensor) and isinstance(saved, Tensor):
        if live.dtype != saved.dtype:
            yield f"{path} is {live.dtype}, not {saved.dtype}"
        elif not live.is_meta and first_difference(*_local_parts(live, saved)):
            yield f"{path} has other values"
    elif first_difference(live, saved):
        yield f"{path} is {live!r:.40}, not {saved!r:.40}"


def _local_parts(live: Any, saved: Any) -> tuple[Tensor, Tensor]:
    if not parallel.is_shard(live):
        return live, saved
    share: Any = saved if parallel.is_shard(saved) else parallel.like(saved, live)
    return live.to_local(), share.to_local()


def first_differences(live: Mapping[str, object], saved: Mapping[str, object]) -> dict[str, str]:
    """For each part of the state that is not as it was saved, its first difference."""
    found = {
        name: next(differences(savable(live[name], name), savable(saved[name], name), name), None)
        for name in live
        if name in saved
    }
    return {name: difference for name, difference in found.items() if difference}
