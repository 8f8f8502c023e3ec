"""The parts of one run, and saving and restoring them as a whole. For the training thread."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from engine import randomness
from engine.background import Background
from engine.backprop import Backprop
from engine.bus import Bus
from engine.cadence import Every
from engine.copying import Copy
from engine.delivery import Delivery
from engine.device import open_device
from engine.evaluation import Eval, Evaluator
from engine.events import RunStart
from engine.feed import Feed
from engine.ledger import Ledger
from engine.metrics import Sums
from engine.ranks import Ranks
from engine.rates import Rates
from engine.resume import FORMAT, Position, compare
from engine.snapshot import Snapshots
from engine.state import State, owned
from engine.subscribers import outputs_of
from engine.tuning import Tuning


@dataclass(frozen=True)
class Setup:
    """The arguments of `Engine`."""

    step: Callable[[Any], Any]
    state: State
    bus: Bus
    queue_size: int
    overlap_saves: bool


@dataclass(frozen=True)
class Plan:
    """The arguments of `fit`."""

    data: Any
    epochs: int | None
    steps: int | None
    evals: dict[str, Eval]
    eval_every: Every


class Job:
    """Everything that the loop works with. A rehearsal has `writes=False`: no writer runs."""

    def __init__(self, setup: Setup, plan: Plan, *, writes: bool = True) -> None:
        self.setup, self.plan, self.state = setup, plan, setup.state
        self.at = Position()
        self.last_step, self.last_epoch = plan.steps or math.inf, plan.epochs or math.inf
        self.waits: dict[str, float] = defaultdict(float, data=0.0, step=0.0, evaluation=0.0)
        self.ranks = ranks = Ranks()
        self.device = device = open_device(self.state.device())
        self.rates = Rates(self.state.optimizers)
        self.tuning = Tuning(self.state.modules, self.state.optimizers)
        self._first_rates, self._settings = self.rates.initial(), self.state.settings
        self.background = Background(setup.queue_size, self.waits)
        self.delivery = Delivery(setup.bus, self.background, self.rates, writes and not ranks.rank)
        self.ledger = Ledger(device, ranks, self.delivery.post, self.waits)
        ranks.on_summons = self.ledger.settle
        self.feed = Feed(plan.data, device, ranks)
        self.evaluator = Evaluator(plan.evals, self.state, device, ranks)
        self.saves = writes and bool(setup.bus.snapshot.writers)
        self.snapshots = Snapshots(
            self.state,
            self.delivery,
            device,
            ranks,
            overlap=setup.overlap_saves,
            plain_step=isinstance(setup.step, Backprop),
        )
        self._resumed: tuple[list[Any], dict[str, bool]] | None = None

    def start_event(self, resumed_from: Path | None) -> RunStart:
        plan, length = self.plan, self.feed.length
        per_epoch = math.ceil(length / self.state.accumulate) if length else None
        by_epochs = plan.epochs * per_epoch if plan.epochs and per_epoch else None
        outputs = {path for each in self.setup.bus.subscribers for path in outputs_of(each.target)}
        return RunStart(
            self.at.step,
            self.at.epoch,
            total_steps=min(filter(None, (plan.steps, by_epochs)), default=None),
            total_epochs=plan.epochs,
            steps_per_epoch=per_epoch,
            splits=tuple(plan.evals),
            resumed=self._resumed is not None,
            resumed_from=resumed_from,
            outputs=tuple(sorted(outputs)),
            writes=self.delivery.writes,
        )

    def metrics(self) -> dict[str, float]:
        """The latest training means and the latest validation."""
        return (self.ledger.epoch.means() or self.at.epoch_means) | self.at.validation

    def _describe(self) -> dict[str, Any]:
        return {
            "the number of ranks": self.ranks.world,
            "the device": self.device.where.type,
            "the starting rate": self._first_rates,
            "accumulate": self.state.accumulate,
            **self.feed.describe(),
        }

    def settle(self) -> None:
        """Bring every step's metrics to the host: a device sync. All ranks must call it."""
        self.ranks.vote()  # Another rank's handler may be asking for them this moment.
        self.ledger.settle()

    def save(self) -> None:
        if self.saves:
            self.settle()  # The logs and the epoch's means in a checkpoint need every step.
            start = perf_counter()
            head = self.head()
            self.waits["snapshot"] += perf_counter() - start
            self.snapshots.take(head)

    def head(self) -> dict[str, Any]:
        """A checkpoint without `state` and `subscribers`. All ranks must call it together."""
        at = self.at
        own = {
            "streams": randomness.capture(self.device.where),
            "feed": self.feed.state_dict(mid_epoch=at.in_epoch and not at.data_ended),
        }
        loop = {
            "position": vars(at),
            "sums": self.ledger.epoch.sums,
            "factors": self.rates.factors,
            "tuning": self.tuning.state_dict(),
            "setup": self._describe(),
            "settings": self._settings,
            "ranks": self.ranks.gather(Copy().take(own, "the loader's state")),
        }
        head = {"format": FORMAT, "step": at.step, "epoch": at.epoch, "metrics": at.scores()}
        return {**head, "modules": list(self.state.modules), "loop": Copy().take(loop)}

    def contents(self) -> dict[str, Any]:
        """A whole checkpoint, copied at once. Only for a job whose writers are not running."""
        self.settle()
        stateful = self.delivery.stateful().items()
        return {
            **self.head(),
            "state": Copy().take(self.state.state_dict(), "state"),
            "subscribers": {k: Copy().take(each.target.state_dict(), k) for k, each in stateful},
        }

    def load(self, saved: Mapping[str, Any] | None) -> None:
        """Load all but the data's place and the random streams, which `enter` does."""
        steps = self.ranks.gather(saved["step"] if saved else None)
        if len(set(steps)) > 1:
            raise ValueError(
                f"The ranks resume from different steps: {steps}. They must all see one folder."
            )
        if saved is None:
            return
        stateful, loop = self.delivery.stateful(), saved["loop"]
        alike = compare(saved, self.state, self.tuning, stateful, self._describe())
        self.tuning.load_state_dict(loop["tuning"])
        self.state.load_state_dict(saved["state"])
        for label in stateful.keys() & saved["subscribers"].keys():
            state = copy.deepcopy(owned(saved["subscribers"][label]))
            stateful[label].target.load_state_dict(state)
        self.at = Position(**copy.deepcopy(loop["position"]))
        self.ledger.epoch = Sums(copy.deepcopy(loop["sums"]))
        attached = {each.label for each in self.setup.bus.subscribers}
        self.rates.factors = {
            optimizer: {label: factor for label, factor in factors.items() if label in attached}
            for optimizer, factors in loop["factors"].items()
            if optimizer in self.state.optimizers
        }
        self._first_rates, self._settings = loop["setup"]["the starting rate"], loop["settings"]
        self._resumed = copy.deepcopy(loop["ranks"]), alike

    def enter(self) -> None:
        """Set the data's place and, last of all, the random streams."""
        rank = self.ranks.rank
        if self._resumed is None:
            streams = self.ranks.gather(torch.get_rng_state())
            borrowed = rank > 0 and torch.equal(streams[0], streams[rank])
        else:
            ranks = self._resumed[0]
            own, borrowed = ranks[rank % len(ranks)], rank >= len(ranks)
            self.feed.load_state_dict(own["feed"], self._resumed[1])
            randomness.restore(own["streams"], self.device.where)
        if borrowed:  # Ranks that shared a stream would drop out and augment alike.
            seed = randomness.mix(int(torch.randint(2**62, ())), rank)
            torch.manual_seed(seed)
            randomness.seed_host(seed)
