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
    """Add each group's rate, which release 0.1 noted only for the first group."""
    settings, latest = [dict(each) for each in settings], schema.saved_groups(optimizer)
    for index, (given, group) in enumerate(zip(settings, latest, strict=False)):
        if "lr" not in given and group.get("lr") is not None:
            if not index and first is not None:
                given["lr"] = repr(first)
            elif schema.base_rate(latest[0]) == first:
                given["lr"] = repr(schema.base_rate(group))
    return settings


def _subscriber(state: object, position: Stored) -> object:
    """Add what release 0.1's subscribers lacked. Match by keys, so that subclasses count too."""
    if not isinstance(state, dict):
        return state
    if state.keys() == {"best", "waited", "seen"}:  # EarlyStopping
        return {**state, "best_step": None}
    if state.keys() == {"best", "waited", "scale"}:  # Plateau
        return {**state, "best_step": None, "cooling": 0}
    if {"sums", "rows", "reach"} <= state.keys():  # A log file. The record of steps has this now.
        return {key: value for key, value in state.items() if key != "total_steps"}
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
    sharing: schema.Sharing
    setup: Mapping[str, Any]
    mix: Callable[..., int]
    """Makes one seed of several numbers."""


def completed(saved: schema.Contents, job: Job) -> schema.Contents:
    """Complete a migrated checkpoint from the job. Any other checkpoint is returned as it is."""
    loop: Stored = dict(saved["loop"])
    if not loop.pop(_INCOMPLETE, False):
        return saved
    position = loop["position"] = dict(loop["position"])
    if position["due_splits"] is None:
        position["due_splits"] = job.splits if position["validation_due"] else []
    if position["validated_splits"] is None:
        position["validated_splits"] = job.splits
    ranks = enumerate(loop["ranks"])
    loop["ranks"] = [_rank(own, _feed(own["feed"], loop, rank, job), loop) for rank, own in ranks]
    if job.setup[schema.LOADER_KIND] == schema.ITERABLE_SOURCE and _is_indexed(loop):
        loop["setup"] = {**loop["setup"], schema.LOADER_KIND: schema.ITERABLE_SOURCE}
    return cast(schema.Contents, {**saved, "loop": loop})


def _is_indexed(loop: Stored) -> bool:
    return bool(loop["setup"][schema.LOADER_KIND] == schema.SAMPLER_SOURCE)


def _rank(own: Stored, feed: schema.FeedState, loop: Stored) -> Stored:
    """Migrate a rank's entry. Format 1 lacks the state before `EpochStart`, so use the pass's."""
    setup, step, opening = loop["setup"], loop["position"]["step"], feed["opening"]
    batches = setup[schema.ACCUMULATE] * (1 if setup[schema.GLOBAL_BATCHES] else len(loop["ranks"]))
    start: Stored = {"by_path": {}, "state": {}, "subscribers": {}, "tuning": loop["tuning"]}
    streams = opening["streams"] if opening else own["streams"]
    step -= feed["done"] // batches
    return {**own, "feed": feed, "epoch_start": {**start, "streams": streams, "step": max(step, 0)}}


def _feed(old: Stored, loop: Stored, rank: int, job: Job) -> schema.FeedState:
    setup, world, is_indexed = loop["setup"], len(loop["ranks"]), _is_indexed(loop)
    source = old["source"] if is_indexed else {}
    is_global, has_workers = setup[schema.GLOBAL_BATCHES], setup[schema.WORKERS]
    share = old.get("share") or {"order": "alone", "seed": source.get("share") or 0, "start": 0}
    if "share" not in old and world > 1:
        share["order"] = "split" if job.sharing == schema.ONE_ORDER else job.sharing
    is_split = share["order"] == "split"
    opening, first = old.get("opening"), old.get("first")
    number = opening["epoch"] if opening else old.get("epoch", 0)
    done = old["taken"] if opening else (first or {}).get("batches", 0)
    own_count = done
    if share["order"] == schema.BY_SAMPLER:
        done = max(share["start"], done * world)
    elif not is_global:
        done = share["start"] % world + done * world

    order: schema.Order = {"seed": None, "reseeds": "none", "seed_draw": "after the sampler"}
    if not source.get("sampler_first"):
        draws = number == 1 or not getattr(job.data, "persistent_workers", False)
        order["seed_draw"] = "before the sampler" if draws else None
    if is_indexed and is_split:
        order |= {"seed": job.mix(share["seed"], max(number - 1, 0)), "reseeds": "torch"}
    elif is_indexed and has_workers and old.get("prefetch"):
        seed = job.mix(source["seed"] or 0, number, 0 if share["start"] else rank)
        order |= {"seed": seed, "seed_draw": "before the sampler" if number == 1 else None}

    # Workers and shared streams now draw other numbers, so their batches cannot be compared.
    is_alike = not has_workers and (is_indexed or not is_split or is_global) and not share["start"]
    is_wrapped = job.sharing == schema.ONE_ORDER and (world > 1 or is_global)
    parts = _by_path(old, job, is_wrapped and not is_indexed)
    place: schema.Place | None = None
    if opening:
        has_looked = "look" in old and not (is_wrapped or has_workers)
        place = {"asked": 0 if is_wrapped else own_count + has_looked, "tape": {}}
        if has_looked:
            place["tape"][own_count] = _host_states(old["look"]["streams"])
        if is_indexed and (has_workers or is_wrapped):  # The sampler had been read further.
            held = parts["by_path"].items()
            parts["by_path"] = {
                k: v for k, v in held if k.startswith(("data.dataset", "data.coll"))
            }
        is_read_alike = setup[schema.LOADER_KIND] == job.setup[schema.LOADER_KIND]
        if "checksum" in old and is_read_alike and (is_indexed or is_alike):
            place["last"] = old["checksum"]
    opening = opening or (first or {}).get("opening")
    run_seed = (
        share["seed"] if is_split or is_global else source.get("seed") if has_workers else None
    )
    checks: schema.DataChecks = {
        "samples": {},
        "run_picks_samples": False,
        "chosen": {},
        "first": first if is_alike and opening else None,
        "edited": old.get("settings"),
    }
    return {
        **parts,
        "seed": run_seed,
        "pass_number": number,
        "done": done,
        "length": None if world > 1 else old.get("epoch_length", old.get("length")),
        "sharing": schema.ONE_ORDER if share["order"] in ("alone", "split") else share["order"],
        "opening": opening
        and {
            **_by_path(opening, job, is_wrapped and not is_indexed),
            "streams": opening["streams"],
            "order": order,
        },
        "place": place,
        "own_place": old["source"] if setup[schema.LOADER_KIND] == schema.STATEFUL_SOURCE else None,
        "unsaved": None,
        "checks": checks,
        "evals": {
            name: {
                "by_path": {_unwrapped(k, False): v for k, v in each.get("by_path", {}).items()},
                "seed": None,
                "passes": each.get("passes", 0),
            }
            for name, each in old.get("evals", {}).items()
        },
    }


def _host_states(streams: Stored) -> Stored:
    return {**streams, "torch": streams["torch"].numpy().tobytes()}


def _unwrapped(path: str, was_a_dataset: bool) -> str:
    """Migrate a path. `split` used to wrap the sampler, or to hold a stream as its `dataset`."""
    path = path.replace("sampler.inner", "sampler", 1)
    return path.replace("data.dataset", "data", 1) if was_a_dataset else path


def _by_path(old: Stored, job: Job, was_a_dataset: bool) -> schema.LoaderParts:
    """Format 1 stored the generators and stateful objects near the loader in two lists."""
    by_path = {_unwrapped(k, was_a_dataset): v for k, v in old.get("by_path", {}).items()}
    near = [job.data] * hasattr(job.data, "load_state_dict") if was_a_dataset else _parts(job.data)
    for kind, live in (("generator", _generators(job.data)), ("part", near)):
        for place, state in enumerate(saved := old[f"{kind}s"]):
            path = job.path_of(live[place]) if len(live) == len(saved) else None
            by_path[path or f"data's {kind} {place + 1}"] = {kind: state}
    parts: schema.LoaderParts = {"by_path": by_path}
    if "batch_sizes" in old:
        parts["batch_sizes"] = old["batch_sizes"]
    return parts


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
