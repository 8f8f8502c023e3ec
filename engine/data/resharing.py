"""Carries a place in the data over to another number of ranks.

The place is the number of the loader's batches that are done, over all ranks. The new ranks draw
the epoch's order as the old ones drew it, and take turns from there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch.utils.data import BatchSampler, DistributedSampler

from trainbus._checkpoint import schema
from trainbus.engine.data.rank_split import turns_of

_ONE_RANKS_OWN = ("look", "checksum", "epoch_length")


def order_of_new_pass(data: object, world: int) -> schema.Order:
    if turns_of(data):
        return schema.BY_SPLIT
    batches = getattr(data, "batch_sampler", None)
    if type(batches) is BatchSampler and isinstance(batches.sampler, DistributedSampler):
        return schema.BY_DISTRIBUTED_SAMPLER
    return schema.BY_THE_USER if world > 1 else schema.BY_ONE_PROCESS


@dataclass
class Resharing:
    """`before` and `now` are the run's setups."""

    saved: Sequence[schema.FeedState]
    """Each old rank's."""
    before: Mapping[str, Any]
    now: Mapping[str, Any]
    order_now: schema.Order

    def __post_init__(self) -> None:
        self._first = first = self.saved[0]
        self.share = first["share"]
        orders = {self.share["order"], self.order_now}
        ours = orders <= {schema.BY_ONE_PROCESS, schema.BY_SPLIT}
        self.finds_the_place = ours or orders == {schema.BY_DISTRIBUTED_SAMPLER}
        """Whether the order is known, so that each sample that remains is trained on once."""
        self.keeps_the_bits = all(x.get(schema.GLOBAL_BATCHES) for x in (self.before, self.now))
        self.is_mid_epoch = "opening" in first

    def _done(self) -> int:
        """In batches of today's size."""
        done, world, start = self._first["taken"], len(self.saved), self.share["start"]
        if self.share["order"] == schema.BY_DISTRIBUTED_SAMPLER:
            done = max(start, done * world)
        elif not self.before.get(schema.GLOBAL_BATCHES):
            done = start % world + done * world
        then, now = self.before[schema.BATCH_SIZE], self.now[schema.BATCH_SIZE]
        return done * then // now if then and now else done

    def state_for(self, rank: int) -> schema.FeedState:
        """What this rank would have saved. Checks of what only an old rank saw are left out."""
        state = cast(Any, {k: v for k, v in self._first.items() if k not in _ONE_RANKS_OWN})
        if rank or "settings" in state or not self.keeps_the_bits:
            state.pop("first", None)
        if self.is_mid_epoch and self.finds_the_place:
            done = self._done()
            turns = 1 if self.now[schema.GLOBAL_BATCHES] else self.now[schema.RANKS]
            state |= {"taken": done // turns, "length": None}
            keeps_order = self.keeps_the_bits and not self.share["start"]
            state["share"] = self.share | {"start": 0 if keeps_order else done}
            # The replay moves the generators, and an iterable's parts, as far as this rank reads.
            indexed = self.now[schema.LOADER_KIND] == schema.SAMPLER_SOURCE
            state["by_path"] = {
                k: v for k, v in state["by_path"].items() if indexed and "part" in v
            }
        elif self.is_mid_epoch:
            state["share"] = self.share | {"start": 0}
        return cast(schema.FeedState, state)

    def in_words(self) -> str:
        before, now = self.before, self.now
        words = f"{schema.RANKS} was {before[schema.RANKS]} and is {now[schema.RANKS]}"
        if before[schema.RANKS] == now[schema.RANKS]:
            words = "global_batches is " + ("new" if now[schema.GLOBAL_BATCHES] else "gone")
        sizes = before[schema.BATCH_SIZE], now[schema.BATCH_SIZE]
        old, new, unit = (*sizes, "samples") if all(sizes) else (1, 1, "batches")
        old, new = old * _batches_in_update(before), new * _batches_in_update(now)
        words += f", so an update had {old:,} {unit} and now has {new:,}"
        if self.is_mid_epoch and not self.finds_the_place:
            words += (
                ". The data was shared out in another way, so this epoch may miss some samples and "
                "repeat others. With split(loader) it would not"
            )
        return words


def _batches_in_update(setup: Mapping[str, Any]) -> int:
    ranks = 1 if setup.get(schema.GLOBAL_BATCHES) else setup[schema.RANKS]
    return int(setup[schema.ACCUMULATE] * ranks)
