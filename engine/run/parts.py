"""The parts of a run that a checkpoint holds. `RunState` saves and restores them all alike."""

import contextlib
import copy
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainbus._checkpoint import schema
from trainbus._common.trees import MISSING, Difference, differences, dotted, size_in_bytes
from trainbus.engine.bus.signals import Bus
from trainbus.engine.data.feed import Feed
from trainbus.engine.metrics.buffer import MetricBuffer
from trainbus.engine.metrics.values import Sums
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.ranks.parallel import parallel_modules
from trainbus.engine.ranks.replicas import regroups_gradients
from trainbus.engine.rates.learning_rates import LearningRates
from trainbus.engine.rates.settings import Settings
from trainbus.engine.run import resharing
from trainbus.engine.run.journal import Journal
from trainbus.engine.run.position import Position
from trainbus.engine.run.swaps import OptimizerSwaps
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.checksums import digest
from trainbus.engine.state.copying import Copy, savable
from trainbus.engine.state.modules import undo_of_lazy
from trainbus.engine.state.optimizers import ParamChanges
from trainbus.engine.state.registry import State
from trainbus.engine.state.subscriber_states import (
    SubscriberStates,
    deciders_of,
    stateful_subscribers,
)
from trainbus.engine.timers import Timers

SMALL_STATE_BYTES = 1_000_000
_RATE_KEYS = {"lr", "base_lr", "scaled_lr"}


@dataclass
class Draft:
    """A checkpoint being built. It leaves out the large states, which `Snapshots` copies."""

    top: dict[str, Any] = field(default_factory=dict)
    loop: dict[str, Any] = field(default_factory=lambda: {"setup": {}})
    own: dict[str, Any] = field(default_factory=dict)
    """This rank's entry in the loop's `ranks`."""
    progress: Future[dict[str, Any]] = field(default_factory=Future)
    """The entries that need every step's metrics. They come later, to keep the device busy."""


@dataclass
class Restore:
    """A checkpoint that is being loaded, and what the parts find out about it."""

    saved: schema.Contents
    """The checkpoint, with this rank's own entries of `state`."""
    own: schema.RankState
    is_first: bool
    """True if the objects are as the script built them, and False if they have trained since."""
    apply_changes: bool
    warn: Callable[[str], None]
    changes: list[str] = field(default_factory=list)
    """How the script differs from the one that saved. All go into one warning, before loading."""
    orders: Mapping[str, list[int] | None] = field(default_factory=dict)
    """For each optimizer, the index in this script of each saved parameter group."""
    edits: list[schema.Edit] = field(default_factory=list)
    to_apply: bool = False
    """Whether the edits and the new entries of `state` are to go into the journal."""
    edited_data: list[str] = field(default_factory=list)
    """In words, how the script has changed the size of an update."""
    swaps: list[str] = field(default_factory=list)
    """In words, the optimizers and the data that `apply_changes` takes from the script."""
    not_as_saved: dict[str, str] = field(default_factory=dict)
    """For each state that loading did not restore, its first difference."""

    @property
    def layout(self) -> schema.Layout:
        return self.saved["loop"]["layout"]

    def new_in(self, state: State) -> list[str]:
        return [name for name in state.parts if name not in self.saved["state"]]

    def cannot_put_back(self, names: list[str]) -> None:
        if names:
            self.warn(
                f"the checkpoint of step {self.saved['step']} is from before {' and '.join(names)} "
                "joined the run, so the roll-back could not put that state back."
            )


class Part:
    """One part of a run. A restore calls `reset` on all parts, then `check` on all, and so on."""

    def save(self, draft: Draft) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        """Forget what this attempt has done, so that a roll-back loads just as a resume does."""

    def check(self, restore: Restore) -> None:
        """Raise if the checkpoint does not fit, and note what differs. Change no live object."""

    def load(self, restore: Restore) -> None:
        """Load what must be in place before `RunStart`."""

    def finish(self, restore: Restore) -> None:
        """Load the rest after `RunStart`, whose handlers may draw random numbers."""


class Structure(Part):
    """Which parameters exist, which are trained, and in which groups."""

    def __init__(self, state: State, journal: Journal, swaps: OptimizerSwaps) -> None:
        self._state, self._journal, self._swaps = state, journal, swaps
        self._changes = ParamChanges(list(state.named_tensors().values()), state.optimizers)
        self._undo_lazy = undo_of_lazy(state.modules.values())

    def save(self, draft: Draft) -> None:
        draft.loop.update(tuning=self.changes(), layout=self._state.layout())
        draft.loop["optimizers"] = {k: type(v).__name__ for k, v in self._state.optimizers.items()}

    def changes(self) -> schema.ParamChangesState:
        return self._changes.state_dict()

    def reset(self) -> None:
        self._undo_lazy()
        self._changes.undo()

    def go_to(self, restore: Restore, changes: schema.ParamChangesState | None = None) -> None:
        """Freeze parameters and add groups as `changes` says, or else as the checkpoint does."""
        self._changes.undo()
        self._changes.load_state_dict(self._saved_changes(restore, changes))

    def _saved_changes(
        self, restore: Restore, changes: schema.ParamChangesState | None = None
    ) -> schema.ParamChangesState:
        saved, new = changes or restore.saved["loop"]["tuning"], restore.new_in(self._state)
        then = list(self._state.named_tensors(without=new).values())
        return self._changes.renumbered(saved, then) if new else saved

    def _added(self, restore: Restore) -> dict[str, list[list[Tensor]]]:
        saved = self._saved_changes(restore)
        return {name: self._changes.missing_groups(saved, name) for name in self._state.optimizers}

    def check(self, restore: Restore) -> None:
        state = self._state
        if restore.apply_changes:
            restore.saved, restore.swaps = self._swaps.applied_to(
                restore.saved, self._added(restore)
            )
        added = self._added(restore)
        problems = state.misfits(restore.saved["state"], restore.layout, added)
        remedy = "Build the job as it was, or start a new run in another folder."
        new = [name for name in restore.new_in(state) if name not in self._journal.planned_state()]
        if new and not restore.apply_changes:
            problems = [f"it has no state for {name!r}" for name in new] + problems
            remedy += " To start new entries afresh, pass fit(..., apply_changes=True)."
        elif any(each.split()[0] in state.optimizers for each in problems):
            remedy += " To go on with another optimizer, pass fit(..., apply_changes=True)."
        if problems:
            more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
            raise ValueError(
                f"The checkpoint does not fit this job: {'; '.join(problems[:5])}{more}. Nothing "
                f"was changed. {remedy}"
            )
        restore.orders = state.group_orders(restore.layout, added)
        regrouped = sorted(name for name, order in restore.orders.items() if order is None)
        restore.changes += [f"{name} had other groups, which are kept" for name in regrouped]

    def load(self, restore: Restore) -> None:
        self._changes.load_state_dict(self._saved_changes(restore))
        self._state.arrange(restore.layout)


class Entries(Part):
    """The entries of the engine's `state`, and the modules' modes."""

    def __init__(self, state: State, ranks: Collectives) -> None:
        self._state, self._ranks = state, ranks
        self._scripts_modes = self._first_modes = state.modes.in_eval()
        self._switched: dict[str, tuple[torch.nn.Module, bool]] = {}
        """The modules in eval mode, as built by this script and by the run's first script."""
        self._as_built: dict[str, Any] = {}
        """The first values of the entries that a checkpoint lacks. Each load restores them."""

    def save(self, draft: Draft) -> None:
        state = self._state
        draft.top.update(modules=list(state.modules), modes=state.modes.in_eval())
        draft.loop["built_in_eval"] = self._first_modes
        if self._ranks.is_distributed and (entries := self._unlike_rank_0s()):
            layout = draft.loop["layout"]
            draft.own.update(state=entries, replaced=layout["replaced"], aliases=layout["aliases"])
        if self._ranks.is_distributed and (unlisted := state.unlisted_state(shared_by_ranks=True)):
            draft.own["unlisted"] = unlisted

    def _unlike_rank_0s(self) -> dict[str, Any]:
        """The entries, such as a simulator, in which this rank differs from rank 0."""
        state = self._state
        if not (rest := state.other_names()):
            return {}
        entries = savable(state.state_dict(rest), "state")
        sums = {name: digest(entry) for name, entry in entries.items()}
        first = self._ranks.gather(sums)[0]
        return {name: entry for name, entry in entries.items() if sums[name] != first.get(name)}

    def reset(self) -> None:
        self._state.modes.set(self._scripts_modes)
        self._state.modes.forget_validation()

    def check(self, restore: Restore) -> None:
        state, saved = self._state, restore.saved
        for name, module in state.modules.items() if saved["step"] else ():
            if any(map(regroups_gradients, parallel_modules(module))):
                restore.changes.append(
                    f"{name} is in a DDP that regroups its gradients after its first step, which "
                    "changes their rounding (to avoid that, use find_unused_parameters=True and no "
                    "static_graph)"
                )
        gone = [name for name in saved["state"] if name not in state.parts]
        restore.changes += [f"state no longer has {name!r}" for name in gone]
        if restore.is_first:  # A later `fit` may begin in modes that an earlier step did not have.
            self._switched = state.modes.edited(saved["loop"]["built_in_eval"], saved["modes"])
        for name in list(self._switched)[:1]:
            restore.changes.append(f"{name} is built in another mode, which is kept")

    def load(self, restore: Restore) -> None:
        state, new = self._state, restore.new_in(self._state)
        if restore.is_first:
            self._as_built = Copy().take(state.state_dict(new), "state")
        else:
            restore.cannot_put_back([name for name in new if name not in self._as_built])
        state.modes.start_training()
        self.load_saved(restore, afresh=[] if restore.is_first else new)

    def load_saved(self, restore: Restore, afresh: Collection[str] = ()) -> None:
        state, saved = self._state, restore.saved
        built = {name: self._as_built[name] for name in afresh if name in self._as_built}
        state.modes.set(saved["modes"])
        state.load_state_dict(schema.decode_arrays(built) | saved["state"], restore.layout)
        unlisted = saved.get("unlisted", restore.own.get("unlisted"))
        if unlisted is not None or not restore.is_first:  # Otherwise keep the script's values.
            state.load_unlisted_state(unlisted or {})
        for module, training in self._switched.values():
            module.train(training)
        self._first_modes = self._first_modes | saved["loop"]["built_in_eval"]

    def finish(self, restore: Restore) -> None:
        """Capture the state again, and name whatever is not as it was saved."""
        restore.not_as_saved |= _unlike_saved(self._state.state_dict(), restore.saved["state"])
        if restore.not_as_saved:
            restore.warn(
                f"not all of the state came back as it was saved: "
                f"{'; '.join(restore.not_as_saved.values())}. Either its load_state_dict does not "
                "restore it, a RunStart handler changed it, or the script now builds it otherwise."
            )


class Subscribers(Part):
    """The subscribers' states. `Snapshots` collects them, since each writer has its own thread."""

    def __init__(self, bus: Bus, states: SubscriberStates) -> None:
        self._bus, self._states = bus, states
        self._as_built: dict[str, Any] = {}
        """What a subscriber starts from again after a roll-back to before it was attached."""

    def save(self, draft: Draft) -> None:
        draft.top["subscribers"] = {}

    def check(self, restore: Restore) -> None:
        attached, saved = stateful_subscribers(self._bus), restore.saved["subscribers"]
        for name, kept in saved.items():
            if name not in attached and not (isinstance(kept, dict) and not kept):
                restore.changes.append(f"{name} is no longer attached")
        for name in restore.saved.get("behind", ()):
            restore.changes.append(
                f"{name} had failed or hung when this was saved, so its state is an earlier step's"
            )
        for name, subscriber in attached.items():
            if name not in saved and not subscriber.offers.traits.expendable:
                restore.changes.append(f"{name} is new, and starts afresh")

    def load(self, restore: Restore) -> None:
        attached, saved = stateful_subscribers(self._bus), restore.saved["subscribers"]
        if restore.is_first:
            for label, subscriber in attached.items():
                with contextlib.suppress(Exception):  # It may have no state before `RunStart`.
                    state = subscriber.target.state_dict()
                    if label not in saved or size_in_bytes(state) < SMALL_STATE_BYTES:
                        self._as_built[label] = schema.decode_arrays(Copy().take(state, label))
        else:
            saved = self._as_built | saved
            restore.cannot_put_back([label for label in attached if label not in saved])
        loaded = {label: each.state_dict() for label, each in self._states.load(saved).items()}
        restore.not_as_saved |= _unlike_saved(loaded, restore.saved["subscribers"])


class Rates(Part):
    """The subscribers' factors on the rates, and the optimizer settings that a script may edit."""

    def __init__(
        self, rates: LearningRates, settings: Settings, state: State, bus: Bus, journal: Journal
    ) -> None:
        self._rates, self._settings, self._state = rates, settings, state
        self._bus, self._journal, self._first_rates = bus, journal, rates.initial()

    def save(self, draft: Draft) -> None:
        draft.loop.update(factors=self._rates.state_dict(), settings=self._settings.of_groups)
        draft.loop["schedulers"] = self._settings.of_schedulers()
        draft.loop["setup"][schema.STARTING_RATE] = self._first_rates

    def check(self, restore: Restore) -> None:
        saved, settings, journal = restore.saved, self._settings, self._journal
        script, new = self._state.settings_in(restore.orders), restore.new_in(self._state)
        restore.edits = settings.edits(saved, script, journal.planned_edits())
        has_new_state = restore.apply_changes and not set(new) <= set(journal.planned_state())
        if restore.edits or restore.swaps or has_new_state:
            restore.edits, restore.to_apply = settings.edits(saved, script, ()), True

    def load(self, restore: Restore) -> None:
        self._settings.load(restore.saved)
        self._rates.load_state_dict(restore.saved["loop"]["factors"], self._bus.subscribers)
        self._first_rates = restore.saved["loop"]["setup"][schema.STARTING_RATE]


@dataclass
class Data(Part):
    """The place in the data, and all that decides which batches a step gets."""

    feed: Feed
    position: Position
    journal: Journal
    state: State
    bus: Bus
    subscribers: SubscriberStates
    ranks: Collectives
    timers: Timers
    device: torch.device
    is_trial: bool
    whole_epochs: bool

    def __post_init__(self) -> None:
        self._accumulate = self.state.batches_per_update()
        """`accumulate` as the script set it. A handler may change the live value."""

    def _setup(self) -> dict[str, Any]:
        return {
            schema.RANKS: self.ranks.world,
            schema.DEVICE: self.device.type,
            schema.ACCUMULATE: self._accumulate,
            **self.feed.describe(),
        }

    def save(self, draft: Draft) -> None:
        mid_epoch = self.position.in_epoch and not self.position.data_ended
        draft.own["feed"] = self.feed.state_dict(mid_epoch)
        draft.loop["setup"].update(self._setup())
        if (now := self.state.batches_per_update()) != self._accumulate:
            draft.loop["accumulate"] = now

    def reset(self) -> None:
        self.feed.restart()

    def check(self, restore: Restore) -> None:
        before = restore.saved["loop"]["setup"]
        if restore.saved["loop"].get("accumulate") == self._accumulate:  # An earlier fit left it.
            self._accumulate = before[schema.ACCUMULATE]
        setup = self._setup()
        changed = [key for key, now in setup.items() if before[key] != now]
        self._place, self._is_same_job = restore.own["feed"], not changed
        if restore.is_first and restore.saved["step"]:
            self._require_the_same_samples(restore, schema.RANKS not in changed)
        was_global = before[schema.GLOBAL_BATCHES]
        if schema.RANKS in changed or was_global != setup[schema.GLOBAL_BATCHES]:
            changed = self._share_anew(restore, setup, changed)
        words = {key: f"{key} was {before[key]} and is {setup[key]}" for key in changed}
        restore.changes += words.values()
        restore.edited_data = [
            words[k] for k in (schema.ACCUMULATE, schema.BATCH_SIZE) if k in words
        ]

    def _require_the_same_samples(self, restore: Restore, on_the_same_ranks: bool) -> None:
        saved = restore.own["feed"]
        if not (on_the_same_ranks or resharing.finds_the_place(saved, self.feed.sharing)):
            return  # Each rank may have a dataset of its own.
        # A fork may have a dataset of another size. Other indices of a `Subset` are still refused.
        is_fork = bool(self.journal.pending_of("fork"))
        found = self.ranks.gather(self.feed.check.other_samples(saved["checks"], is_fork))
        if not (change := next(filter(None, found), None)) or self.is_trial:
            return
        if not restore.apply_changes:
            raise ValueError(
                f"The script builds another training set than the run has had: {change}. Nothing "
                "was trained. If it splits its data at random, seed the split, and start a new "
                "run. To go on with this data, pass fit(..., apply_changes=True)."
            )
        restore.swaps.append(f"other data: {change}")
        self._is_same_job = False

    def _share_anew(self, restore: Restore, setup: dict[str, Any], changed: list[str]) -> list[str]:
        """Adapt the saved place to these ranks. Returns the changes which that does not explain."""
        loop = restore.saved["loop"]
        saved, before = loop["ranks"][0]["feed"], loop["setup"]
        self._place = resharing.carried_over(saved, before, setup, self.ranks.rank)
        if resharing.keeps_the_bits(before, setup):
            self._is_same_job = changed == [schema.RANKS] and not restore.swaps
            if names := sorted({name for each in loop["ranks"] for name in each.get("state", ())}):
                restore.changes.append(f"each rank had its own {names}, and the ranks have changed")
            return [key for key in changed if key != schema.RANKS]
        is_lost = bool(saved["place"]) and not resharing.finds_the_place(saved, self.feed.sharing)
        restore.changes.append(resharing.in_words(before, setup, is_lost))
        return [key for key in changed if key in (schema.DEVICE, schema.BATCH_SIZE)]

    def load(self, restore: Restore) -> None:
        if not self.feed.global_turns:
            batches = restore.saved["loop"].get("accumulate", self._accumulate)
            self.state.set_batches_per_update(batches)

    def finish(self, restore: Restore) -> None:
        """Find the place in the data, and undo any change that reading it made to saved state."""
        state, saved = self.state, restore.saved["state"]
        deciders = deciders_of(self.bus)
        self.load(restore)  # An `EpochStart` handler may have been called since.
        before = {label: Copy().take(each.state_dict(), label) for label, each in deciders.items()}
        mark, place = self.timers.mark(), copy.deepcopy(self._place)
        if not self._is_same_job:
            place["checks"]["first"] = None
        checks = self._is_same_job and not self.whole_epochs
        problems = self.feed.load_state_dict(place, checks, restore.is_first)
        self.timers.charge("start-up", mark)
        if problems and self._is_same_job:  # Otherwise the cause has been named.
            restore.warn(". Also, ".join(problems[:3]) + ".")
        intact = saved.keys() - restore.not_as_saved.keys()
        moved = _unlike_saved(state.state_dict(intact if self.position.in_epoch else ()), saved)
        state.load_state_dict({name: saved[name] for name in moved}, restore.layout)
        others = _unlike_saved({k: each.state_dict() for k, each in deciders.items()}, before)
        self.subscribers.load({label: schema.decode_arrays(before[label]) for label in others})
        if moved or others:
            restore.warn(
                f"reading the epoch's batches again changed {' and '.join([*moved, *others])}. "
                "That state is put back, but the batches were read from a later state than the "
                "first time. Give the data state_dict and load_state_dict methods, or save only at "
                "the ends of epochs."
            )


@dataclass
class RandomStreams(Part):
    """The global random streams. They are loaded after `Data`, which draws from them."""

    ranks: Collectives
    device: torch.device
    feed: Feed

    def save(self, draft: Draft) -> None:
        draft.own["streams"] = rng.capture(self.device)

    def finish(self, restore: Restore) -> None:
        rng.restore(restore.own["streams"], self.device)
        loop = restore.saved["loop"]
        own_streams = 1 if loop["setup"][schema.GLOBAL_BATCHES] else len(loop["ranks"])
        if self.ranks.rank >= own_streams and not self.feed.global_turns:
            self._set_apart()

    def start_afresh(self) -> None:
        if self.feed.global_turns:
            self.feed.choose_seed()
            return self.feed.seed_alike()
        rank, streams = self.ranks.rank, self.ranks.gather(torch.get_rng_state())
        if rank and torch.equal(streams[0], streams[rank]):
            self._set_apart()

    def _set_apart(self) -> None:
        """Reseed this rank, so that it does not draw the same dropout as another rank."""
        seed = rng.mix(int(torch.randint(2**62, ())), self.ranks.rank)
        torch.manual_seed(seed)
        rng.seed_host(seed)


@dataclass
class Progress(Part):
    """The position, the epoch's sums, and the journal's entries that have been carried out."""

    position: Position
    metrics: MetricBuffer
    journal: Journal

    def save(self, draft: Draft) -> None:
        position = copy.copy(self.position)
        draft.top.update(step=position.step, epoch=position.epoch)
        draft.loop["journal"] = self.journal.state_dict()

        def add_metrics() -> None:
            position.note_means(self.position.epoch_means)
            loop = {"position": position.state_dict(), "sums": self.metrics.epoch.sums}
            draft.progress.set_result(Copy().take({"metrics": position.scores(), "loop": loop}))

        self.metrics.when_arrived(add_metrics)

    def load(self, restore: Restore) -> None:
        loop = restore.saved["loop"]
        self.position.load_state_dict(loop["position"])
        self.metrics.epoch = Sums(copy.deepcopy(loop["sums"]))
        if any(entry.step == self.position.step for entry in self.journal.pending_of("reopen")):
            self.position.reopen()


def _unlike_saved(live: Mapping[str, object], saved: Mapping[str, object]) -> dict[str, str]:
    """For each state that is not as it was saved, its first difference in words."""
    found = {}
    for name in (name for name in live if name in saved):
        pair = savable(live[name], name), savable(saved[name], name)
        if first := next(filter(_matters, differences(*pair, (name,))), None):
            found[name] = f"{dotted(first.path)} {_in_words(first.one, first.other)}"
    return found


def _matters(difference: Difference) -> bool:
    """Whether to report it. Libraries add keys as they load, and subscribers set the rates."""
    path = difference.path
    is_rate = path[-1] in _RATE_KEYS and "param_groups" in path[-3:]
    return difference.other is not MISSING and not is_rate


def _in_words(live: object, saved: object) -> str:
    if live is MISSING:
        return "is missing"
    if isinstance(live, list | tuple) and isinstance(saved, list | tuple):
        return f"has {len(live)} items, not {len(saved)}"
    if isinstance(live, Tensor) and isinstance(saved, Tensor):
        same_type = live.dtype == saved.dtype
        return "has other values" if same_type else f"is {live.dtype}, not {saved.dtype}"
    return f"is {live!r:.40}, not {saved!r:.40}"
