"""Saving and restoring the parts of a run as a whole. For the training thread."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch

from engine import schema
from engine.bus.signals import Bus
from engine.data.feed import Feed
from engine.metrics.buffer import MetricBuffer
from engine.metrics.values import Sums
from engine.optim.learning_rates import LearningRates
from engine.runtime import rng
from engine.runtime.collectives import Collectives
from engine.runtime.timers import Timers
from engine.state.compatibility import compare
from engine.state.copying import Copy
from engine.state.param_changes import ParamChanges
from engine.state.registry import State, owned
from engine.state.snapshot import Snapshots, stateful_subscribers


@dataclass
class Checkpointer:
    """All ranks must call each method together.

    Restoring changes the parts in place, so whoever holds one sees the restored run. It has two
    halves: `restore`, before `RunStart`, and `restore_data_and_rng`, just before the first batch.
    """

    state: State
    bus: Bus
    position: schema.Position
    feed: Feed
    metrics: MetricBuffer
    rates: LearningRates
    snapshots: Snapshots
    ranks: Collectives
    timers: Timers
    device: torch.device
    saves: bool
    """Whether anyone takes the snapshots."""
    _resumed: tuple[list[schema.RankState], dict[str, bool]] | None = field(
        init=False, default=None
    )

    def __post_init__(self) -> None:
        self._param_changes = ParamChanges(self.state.modules, self.state.optimizers)
        self._first_rates, self._settings = self.rates.initial(), self.state.settings

    def prepare(self) -> None:
        """Get ready for the first save. Call it once the optimizers have state."""
        if self.saves:
            self.snapshots.prepare()

    def save(self) -> None:
        """Start a snapshot, which is completed and written in the background."""
        if self.saves:
            self.metrics.flush()  # The logs and the epoch's means in a checkpoint need every step.
            mark = self.timers.mark()
            head = self._head()
            self.timers.charge("snapshot", mark)
            self.snapshots.take(head)

    def capture(self) -> schema.Contents:
        """A whole checkpoint, copied at once. Only for a run whose writers are not running."""
        self.metrics.flush()
        contents = self._head()
        contents["state"] = Copy().take(self.state.state_dict(), "state")
        for label, subscriber in stateful_subscribers(self.bus).items():
            contents["subscribers"][label] = Copy().take(subscriber.target.state_dict(), label)
        return contents

    def _head(self) -> schema.Contents:
        """A checkpoint whose `state` and `subscribers` are still empty."""
        position = self.position
        own: schema.RankState = {
            "streams": rng.capture(self.device),
            "feed": self.feed.state_dict(mid_epoch=position.in_epoch and not position.data_ended),
        }
        loop: schema.Loop = {
            "position": vars(position),
            "sums": self.metrics.epoch.sums,
            "factors": self.rates.state_dict(),
            "tuning": self._param_changes.state_dict(),
            "setup": self._setup(),
            "settings": self._settings,
            "ranks": self.ranks.gather(Copy().take(own, "the loader's state")),
        }
        return {
            "format": schema.FORMAT,
            "step": position.step,
            "epoch": position.epoch,
            "metrics": position.scores(),
            "modules": list(self.state.modules),
            "loop": Copy().take(loop),
            "state": {},
            "subscribers": {},
        }

    def _setup(self) -> dict[str, Any]:
        return {
            schema.RANKS: self.ranks.world,
            schema.DEVICE: self.device.type,
            schema.STARTING_RATE: self._first_rates,
            schema.ACCUMULATE: self.state.accumulate,
            **self.feed.describe(),
        }

    def restore(self, saved: schema.Contents | None) -> None:
        """Load all but the place in the data and the random streams. None starts afresh."""
        steps = self.ranks.gather(saved["step"] if saved else None)
        if len(set(steps)) > 1:
            raise ValueError(
                f"The ranks resume from different steps: {steps}. They must all see one folder."
            )
        if saved is None:
            return
        stateful, loop = stateful_subscribers(self.bus), saved["loop"]
        unchanged = compare(saved, self.state, self._param_changes, stateful, self._setup())
        self._param_changes.load_state_dict(loop["tuning"])
        self.state.load_state_dict(saved["state"])
        for label in stateful.keys() & saved["subscribers"].keys():
            state = copy.deepcopy(owned(saved["subscribers"][label]))
            stateful[label].target.load_state_dict(state)
        vars(self.position).update(copy.deepcopy(loop["position"]))
        self.metrics.epoch = Sums(copy.deepcopy(loop["sums"]))
        self.rates.load_state_dict(loop["factors"], self.bus.subscribers)
        self._first_rates, self._settings = loop["setup"][schema.STARTING_RATE], loop["settings"]
        self._resumed = copy.deepcopy(loop["ranks"]), unchanged

    def restore_data_and_rng(self) -> None:
        """The random streams come last, since finding the place in the data draws from them."""
        rank = self.ranks.rank
        if self._resumed is None:
            streams = self.ranks.gather(torch.get_rng_state())
            shared = rank > 0 and torch.equal(streams[0], streams[rank])
        else:
            ranks, unchanged = self._resumed
            own, shared = ranks[rank % len(ranks)], rank >= len(ranks)
            self.feed.load_state_dict(own["feed"], unchanged)
            rng.restore(own["streams"], self.device)
        if shared:  # With another rank's streams, it would draw the same dropout and augmentation.
            seed = rng.mix(int(torch.randint(2**62, ())), rank)
            torch.manual_seed(seed)
            rng.seed_host(seed)

    def rewind(self, before: schema.Contents) -> None:
        """Undo a run, given what `capture` returned before its first step."""
        self.restore(before)
        own = before["loop"]["ranks"][self.ranks.rank]
        self.feed.rewind(own["feed"])
        rng.restore(own["streams"], self.device)
