"""Brings a checkpoint of an earlier format to the current one. No other code knows their layouts.

Format 1 was written by releases 0.1 to 0.3, each of which added keys. `migrated` does all that the
file alone allows. What format 1 left unsaid is taken from the resuming job, by `completed`.
"""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from trainbus._checkpoint import schema

Stored = dict[str, Any]
_INCOMPLETE = "from_format_1"
"""A key of `loop`, between `migrated` and `completed`."""


class NewerFormat(ValueError):
    """A later release wrote the checkpoint."""


def migrated(stored: Mapping[str, Any], name: str) -> Stored:
    """The contents in the current format. `stored` is left as it is, and `name` is for errors."""
    if (version := stored["format"]) > schema.FORMAT:
        raise NewerFormat(
            f"{name} has format {version}, and this trainbus reads up to {schema.FORMAT}. "
            "Upgrade trainbus."
        )
    if version == schema.FORMAT:
        return dict(stored)
    contents = {"modes": {}, "best": {}, **stored, "format": schema.FORMAT}
    if "frozen" in contents:  # The real entry for shards was inside, and a decoy in its place.
        del contents["shards"]
        contents |= contents["frozen"]
    if "loop" in contents:
        contents["loop"] = _loop(contents["loop"], contents["state"])
        position = contents["loop"]["position"]
        subscribers = contents["subscribers"].items()
        contents["subscribers"] = {label: _subscriber(x, position) for label, x in subscribers}
    return contents


def _loop(old: Stored, state: Stored) -> Stored:
    loop: Stored = {
        "layout": {"parameters": {}, "reshaped": {}, "replaced": {}},
        "built_in_eval": {},
        "schedulers": {},
        "optimizers": {},
        "journal": [],
        **old,
        _INCOMPLETE: True,
    }
    loop.pop("clips_by_group", None)
    setup = loop["setup"] = {schema.GLOBAL_BATCHES: False, **old["setup"]}
    batches = setup[schema.BATCHES]
    steps = math.ceil(batches / setup[schema.ACCUMULATE]) if batches else None
    loop["position"] = {
        "due_splits": None,
        "validated_splits": None,
        "earlier_validation": {},
        "dropped": 0,
        "first_epoch_steps": steps,
        "epoch_steps": steps,
        "length_changed_at": None,
        "split_marks": {},
        "last_bests": {},
        **old["position"],
    }
    loop["settings"] = {
        name: _with_rates(groups, setup[schema.STARTING_RATE].get(name), state.get(name))
        for name, groups in old["settings"].items()
    }
    return loop


def _with_rates(settings: list[Stored], first: float | None, optimizer: object) -> list[Stored]:
    """Release 0.1 noted only the first group's rate. If that still holds, so do the others'."""
    settings, latest = [dict(each) for each in settings], schema.saved_groups(optimizer)
    for index, (given, group) in enumerate(zip(settings, latest, strict=False)):
        if "lr" not in given and group.get("lr") is not None:
            if not index and first is not None:
                given["lr"] = repr(first)
            elif schema.base_rate(latest[0]) == first:
                given["lr"] = repr(schema.base_rate(group))
    return settings


def _subscriber(state: object, position: Stored) -> object:
    """Add what release 0.1's subscribers lacked. They go by their keys, to include subclasses."""
    if not isinstance(state, dict):
        return state
    if state.keys() == {"best", "waited", "seen"}:  # EarlyStopping
        return {**state, "best_step": None}
    if state.keys() == {"best", "waited", "scale"}:  # Plateau
        return {**state, "best_step": None, "cooling": 0}
    if state.keys() != {"sums", "open", "rates", "epoch_start", "rows"}:
        return state
    # A log file counted its rows, and did not note how far they reach.
    has_row = {
        "iter_end": not state["open"],
        "val_end": position["validated_step"] == position["step"],
        "epoch_end": not position["in_epoch"],
    }
    kinds = [kind for kind, has in has_row.items() if has]
    return {**state, "reach": {"step": position["step"], "kinds": kinds}}


@dataclass(frozen=True)
class Job:
    """What a migration needs to know of the job that resumes."""

    splits: list[str]
    data: object
    path_of: Callable[[object], str | None]
    """The path under which an object inside `data` is saved."""
    order: schema.Order


def completed(saved: schema.Contents, job: Job) -> schema.Contents:
    """A migrated checkpoint with what only the job can tell. Any other is returned as it is."""
    loop: Stored = dict(saved["loop"])
    if not loop.pop(_INCOMPLETE, False):
        return saved
    position = loop["position"] = dict(loop["position"])
    if position["due_splits"] is None:
        position["due_splits"] = job.splits if position["validation_due"] else []
    if position["validated_splits"] is None:
        position["validated_splits"] = job.splits
    loop["ranks"] = [{**own, "feed": _feed(own["feed"], loop, job)} for own in loop["ranks"]]
    return cast(schema.Contents, {**saved, "loop": loop})


def _feed(old: Stored, loop: Stored, job: Job) -> Stored:
    feed, seed = {"values": {}, **_by_path(old, job)}, None
    feed["evals"] = {name: {"by_path": {}, **each} for name, each in old.get("evals", {}).items()}
    marks = {}
    if loop["setup"][schema.LOADER_KIND] == schema.SAMPLER_SOURCE:
        feed["source"], seed = {"changed": None, **old["source"]}, old["source"]["share"]
        marks["seeds_first"] = not old["source"].get("sampler_first")
    for key in {"opening", "look"} & old.keys():
        feed[key] = _by_path(old[key], job) | marks
    if "opening" in old.get("first", ()):
        feed["first"] = {**old["first"], "opening": _by_path(old["first"]["opening"], job) | marks}
    if "share" not in feed:
        order: schema.Order = schema.BY_ONE_PROCESS if len(loop["ranks"]) == 1 else schema.BY_SPLIT
        if job.order in (schema.BY_DISTRIBUTED_SAMPLER, schema.BY_THE_USER):
            order = job.order
        feed["share"] = {"order": order, "seed": seed or 0, "start": 0}
    return feed


def _by_path(old: Stored, job: Job) -> Stored:
    """Format 1 stored the generators and stateful objects near the loader in two lists."""
    by_path = dict(old.get("by_path", {}))
    for kind, live in (("generator", _generators(job.data)), ("part", _parts(job.data))):
        for place, state in enumerate(saved := old[f"{kind}s"]):
            path = job.path_of(live[place]) if len(live) == len(saved) else None
            by_path[path or f"data's {kind} {place + 1}"] = {kind: state}
    return {**old, "by_path": by_path}


def _generators(source: object, depth: int = 4) -> list[object]:
    kinds = torch.Generator | random.Random | np.random.Generator | np.random.RandomState
    found: dict[int, object] = {}
    for value in getattr(source, "__dict__", {}).values():
        for item in value if isinstance(value, list | tuple) and len(value) <= 32 else [value]:
            is_private = type(item).__name__.startswith("_")
            if isinstance(item, kinds) and not isinstance(item, random.SystemRandom):
                found[id(item)] = item
            elif depth and not (is_private or isinstance(item, type | type(random) | torch.Tensor)):
                found.update((id(each), each) for each in _generators(item, depth - 1))
    return list(found.values())


def _parts(data: object) -> list[object]:
    near = [getattr(data, name, None) for name in ("dataset", "sampler", "batch_sampler")]
    near += [getattr(near[-1], name, None) for name in ("sampler", "inner")]
    stateful = {id(each): each for each in near if hasattr(each, "load_state_dict")}
    return [] if hasattr(data, "load_state_dict") else list(stateful.values())
