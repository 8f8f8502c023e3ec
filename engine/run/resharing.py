"""Carries a place in the data over to another number of ranks.

The place is a count of batches over all ranks, and the saved opening gives the order of the pass.
So every new rank starts from the state that rank 0 saved.
"""

from collections.abc import Mapping
from typing import Any

from trainbus._checkpoint import schema

Setup = Mapping[str, Any]


def keeps_the_bits(before: Setup, now: Setup) -> bool:
    return all(each[schema.GLOBAL_BATCHES] for each in (before, now))


def finds_the_place(saved: schema.FeedState, sharing: schema.Sharing) -> bool:
    """Whether the saved order is known, so that each remaining sample is trained on once."""
    return saved["sharing"] == sharing != schema.BY_THE_USER


def carried_over(saved: schema.FeedState, before: Setup, now: Setup, rank: int) -> schema.FeedState:
    """Build the state that this rank would have saved, without the old ranks' own checks."""
    state, checks = saved.copy(), saved["checks"].copy()
    if rank or checks["edited"] or not keeps_the_bits(before, now):
        checks["first"] = None
    state["checks"], state["length"] = checks, None
    then, size = before[schema.BATCH_SIZE], now[schema.BATCH_SIZE]
    if then and size:
        state["done"] = saved["done"] * then // size
    if place := saved["place"]:
        is_indexed = now[schema.LOADER_KIND] == schema.SAMPLER_SOURCE
        if is_indexed and then == size and saved["sharing"] == schema.ONE_ORDER:
            place = state["place"] = place.copy()
            place.pop("last", None)
        else:  # Reading the batches again brings the samplers and the dataset to this rank's place.
            state["place"] = {"asked": 0, "tape": place["tape"]}
            held = saved["by_path"].items()
            state["by_path"] = {k: v for k, v in held if is_indexed and "sampler" not in k}
    return state


def in_words(before: Setup, now: Setup, loses_the_place: bool) -> str:
    words = f"{schema.RANKS} was {before[schema.RANKS]} and is {now[schema.RANKS]}"
    if before[schema.RANKS] == now[schema.RANKS]:
        words = "global_batches is " + ("new" if now[schema.GLOBAL_BATCHES] else "gone")
    sizes = before[schema.BATCH_SIZE], now[schema.BATCH_SIZE]
    old, new, unit = (*sizes, "samples") if all(sizes) else (1, 1, "batches")
    old, new = old * _batches_in_update(before), new * _batches_in_update(now)
    words += f", so an update had {old:,} {unit} and now has {new:,}"
    if loses_the_place:
        words += (
            ". The data was shared out in another way, so this epoch may miss some samples and "
            "repeat others. With split(loader) it would not"
        )
    return words


def _batches_in_update(setup: Setup) -> int:
    ranks = 1 if setup[schema.GLOBAL_BATCHES] else setup[schema.RANKS]
    return int(setup[schema.ACCUMULATE] * ranks)
