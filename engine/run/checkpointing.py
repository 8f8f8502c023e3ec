"""Saving and restoring the parts of a run as a whole. For the training thread."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from engine import arrays, schema
from engine.bus.dispatch import Later
from engine.bus.signals import Bus
from engine.bus.subscribers import is_async, writes_files
from engine.data.feed import Feed
from engine.errors import warn_inexact
from engine.metrics.buffer import MetricBuffer
from engine.metrics.values import Sums
from engine.optim.learning_rates import LearningRates
from engine.run.journal import Journal
from engine.runtime import rng
from engine.runtime.checksums import digest
from engine.runtime.collectives import Collectives
from engine.runtime.timers import Timers
from engine.state import compatibility
from engine.state.copying import Copy, savable
from engine.state.modules import undo_of_lazy
from engine.state.param_changes import ParamChanges
from engine.state.read_back import first_differences
from engine.state.registry import State
from engine.state.settings import Settings
from engine.state.snapshot import Snapshots
from engine.state.subscriber_states import stateful_subscribers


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
    journal: Journal
    ranks: Collectives
    timers: Timers
    device: torch.device
    saves: bool
    """Whether anyone takes the snapshots."""
    _saved: schema.Contents | None = field(init=False, default=None)
    """Between the two halves of a restore."""
    saved_step: int | None = field(init=False, default=None)
    """The step of the latest snapshot, or of the checkpoint that was restored."""

    def __post_init__(self) -> None:
        state = self.state
        self._param_changes = ParamChanges(list(state.named_tensors().values()), state.optimizers)
        self._first_rates, self.undo_lazy = (
            self.rates.initial(),
            undo_of_lazy(state.modules.values()),
        )
        subscribers = {label: each.target for label, each in stateful_subscribers(self.bus).items()}
        self.settings = Settings(state, {**subscribers, **state.parts})
        self.unapplied: list[schema.Edit] = []
        self._built_in_eval = state.modes.in_eval()
        self._clips_by_group = False

    def after_first_step(self) -> None:
        """Find now what would go wrong at the first save, and get ready for it."""
        self.state.modes.warn_of_eval_mode()
        if self.saves:
            savable(self._own_state(), "the loader's state")
            self.snapshots.prepare()

    def is_free(self) -> bool:
        return self.snapshots.is_free()

    def save(self) -> None:
        """Start a snapshot, which is completed and written in the background.

        The logs and the epoch's means in a checkpoint need every step's metrics. To wait for them
        here would leave the device idle, so they are added when they arrive.
        """
        if not self.saves:
            return
        if self.snapshots.needs_all_metrics():
            self.metrics.flush()
        later, position = Later(self.position.step), copy.copy(self.position)

        def add_metrics() -> None:
            position.epoch_means = self.position.epoch_means
            head["metrics"], head["loop"]["position"] = (
                position.scores(),
                Copy().take(vars(position)),
            )
            head["loop"]["sums"], later.ready = Copy().take(self.metrics.epoch.sums), True

        mark = self.timers.mark()
        head, modes = self._head(), self.state.modes
        just_scored = position.validated_step == position.step and modes.last_scored
        scored = just_scored or modes.scored_weights()
        self.timers.charge("snapshot", mark)
        self.metrics.when_arrived(add_metrics)
        self.snapshots.take(head, scored, later)
        self.saved_step = position.step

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
        own, layout = Copy().take(self._own_state(), "the loader's state"), self.state.layout()
        if self.ranks.is_distributed and (entries := self._entries_unlike_rank_0s()):
            own["state"], own["replaced"] = Copy().take(entries, "state"), layout["replaced"]
        loop: schema.Loop = {
            "position": vars(position),
            "sums": self.metrics.epoch.sums,
            "factors": self.rates.state_dict(),
            "tuning": self._param_changes.state_dict(),
            "setup": {**self._setup(), schema.STARTING_RATE: self._first_rates},
            "settings": self.settings.of_groups,
            "ranks": self.ranks.gather(own),
            "layout": layout,
            "schedulers": self.settings.of_schedulers(),
            "built_in_eval": self._built_in_eval,
            "clips_by_group": self._clips_by_group,
        }
        if done := self.journal.state_dict():
            loop["journal"] = done
        return {
            "format": schema.FORMAT,
            "step": position.step,
            "epoch": position.epoch,
            "metrics": position.scores(),
            "modules": list(self.state.modules),
            "modes": self.state.modes.in_eval(),
            "loop": Copy().take(loop),
            "state": {},
            "subscribers": {},
        }

    def _own_state(self) -> schema.RankState:
        mid_epoch = self.position.in_epoch and not self.position.data_ended
        return {"streams": rng.capture(self.device), "feed": self.feed.state_dict(mid_epoch)}

    def _entries_unlike_rank_0s(self) -> dict[str, Any]:
        """Replicas share their models and optimizers, but each may have a simulator or a carry."""
        state = self.state
        rest = state.parts.keys() - {*state.modules, *state.optimizers, *state.averages}
        if not rest:
            return {}
        entries = savable(state.state_dict(rest), "state")
        sums = {name: digest(entry) for name, entry in entries.items()}
        first = self.ranks.gather(sums)[0]
        return {name: entry for name, entry in entries.items() if sums[name] != first.get(name)}

    def _setup(self) -> dict[str, Any]:
        return {
            schema.RANKS: self.ranks.world,
            schema.DEVICE: self.device.type,
            schema.ACCUMULATE: self.state.accumulate,
            **self.feed.describe(),
        }

    def restore(self, saved: schema.Contents | None, apply_changes: bool = False) -> None:
        """Load all but the place in the data and the random streams. None starts afresh."""
        self._require_one_step(saved)
        if saved is None:
            self.state.modes.start_training()
            return self._set_clipping()
        saved, state = self._for_this_rank(saved), self.state
        new = [name for name in state.parts if name not in saved["state"]]
        if new:
            then = list(state.named_tensors(without=new).values())
            tuning = self._param_changes.renumbered(saved["loop"]["tuning"], then)
            saved = {**saved, "loop": {**saved["loop"], "tuning": tuning}}
        planned = self.journal.planned_state()
        may_be_new = new if apply_changes else planned
        compatibility.require_fit(saved, state, self._param_changes, may_be_new)
        self._param_changes.load_state_dict(saved["loop"]["tuning"])
        regrouped = state.arrange(compatibility.layout_of(saved))
        self.settings.load(saved)
        self.unapplied = self.settings.edits(saved, self.journal.planned_edits())
        if apply_changes:
            self._plan_changes(saved, [name for name in new if name not in planned])
        first = saved["loop"].get("built_in_eval", self._built_in_eval)
        switched = state.modes.edited(first, saved.get("modes"))
        self._warn_of_differences(saved, regrouped, list(switched))
        self._load(saved, switched.values())

    def _require_one_step(self, saved: schema.Contents | None) -> None:
        steps = self.ranks.gather(saved["step"] if saved else None)
        if len(set(steps)) > 1:
            raise ValueError(
                f"The ranks resume from different steps: {steps}. They must all see one folder."
            )

    def _set_clipping(self) -> None:
        for backprop in self.state.backprops:
            backprop._apply.in_model_order = not self._clips_by_group

    def _plan_changes(self, saved: schema.Contents, new: list[str]) -> None:
        """The loop carries them out at its first boundary, as it does when they are repeated."""
        edits, self.unapplied = self.unapplied, []
        words = [self.settings.words_for(edit, applied=True) for edit in edits]
        if words := words + [f"{name!r} is new in state" for name in new]:
            details = {"edits": edits, "new": new}
            self.journal.add(saved["step"], saved["epoch"], "settings", "; ".join(words), details)

    def _warn_of_differences(
        self, saved: schema.Contents, regrouped: list[str], switched: list[str]
    ) -> None:
        setup, before = self._setup(), saved["loop"]["setup"]
        self._unchanged = {key: before.get(key, now) == now for key, now in setup.items()}
        found = [f"{name} had other groups, and those hold" for name in regrouped]
        found += compatibility.differences(saved, self.state, stateful_subscribers(self.bus), setup)
        found += [f"{name} is built in another mode, which holds" for name in switched[:1]]
        found += [self.settings.words_for(edit, applied=False) for edit in self.unapplied]
        remedy = " For the script's values, pass fit(..., apply_changes=True)."
        if found:
            warn_inexact("; ".join(dict.fromkeys(found)) + "." + remedy * bool(self.unapplied))

    def go_back(self, saved: schema.Contents) -> None:
        """`restore` in the middle of a run, to one of its own checkpoints."""
        self._require_one_step(saved)
        saved = self._for_this_rank(saved)
        self.feed.restart()
        self.undo_lazy()
        self._param_changes.undo()
        compatibility.require_fit(saved, self.state, self._param_changes, may_be_new=())
        self._param_changes.load_state_dict(saved["loop"]["tuning"])
        self.state.arrange(compatibility.layout_of(saved))
        self.settings.load(saved)
        self._unchanged = dict.fromkeys(self._setup(), True)
        self._load(saved)

    def _for_this_rank(self, saved: schema.Contents) -> schema.Contents:
        saved = cast(schema.Contents, arrays.decode(saved))
        loop = saved["loop"]
        own = loop["ranks"][self.ranks.rank % len(loop["ranks"])]
        if "state" not in own:
            return saved
        loop = {**loop, "layout": {**loop["layout"], "replaced": own["replaced"]}}
        return {**saved, "state": saved["state"] | own["state"], "loop": loop}

    def _load(
        self, saved: schema.Contents, switched: Iterable[tuple[torch.nn.Module, bool]] = ()
    ) -> None:
        state, loop = self.state, saved["loop"]
        state.modes.start_training()
        state.modes.set(saved.get("modes", {}))
        state.load_state_dict(saved["state"], compatibility.layout_of(saved))
        for module, training in switched:
            module.train(training)
        kept = self.snapshots.subscribers.load(saved["subscribers"])
        loaded = {label: target.state_dict() for label, target in kept.items()}
        self._not_as_saved = first_differences(loaded, saved["subscribers"])
        vars(self.position).update(vars(schema.Position()), **copy.deepcopy(loop["position"]))
        self.metrics.epoch = Sums(copy.deepcopy(loop["sums"]))
        self.rates.load_state_dict(loop["factors"], self.bus.subscribers)
        self._first_rates = loop["setup"][schema.STARTING_RATE]
        self._built_in_eval = self._built_in_eval | loop.get("built_in_eval", {})
        self._clips_by_group = loop.get("clips_by_group", True)
        self._saved, self.saved_step = saved, saved["step"]
        self._set_clipping()

    def restore_data_and_rng(self) -> None:
        """The random streams come last, since finding the place in the data draws from them."""
        rank, saved, self._saved = self.ranks.rank, self._saved, None
        if saved is None:
            streams = self.ranks.gather(torch.get_rng_state())
            shared = rank > 0 and torch.equal(streams[0], streams[rank])
        else:
            ranks = saved["loop"]["ranks"]
            own, shared = ranks[rank % len(ranks)], rank >= len(ranks)
            self._read_back(saved)
            self._find_place(saved, copy.deepcopy(own["feed"]))
            rng.restore(own["streams"], self.device)
        if shared:  # With another rank's streams, it would draw the same dropout and augmentation.
            seed = rng.mix(int(torch.randint(2**62, ())), rank)
            torch.manual_seed(seed)
            rng.seed_host(seed)

    def _read_back(self, saved: schema.Contents) -> None:
        """Capture the restored state again, and name whatever is not as it was saved."""
        self._not_as_saved |= first_differences(self.state.state_dict(), saved["state"])
        if self._not_as_saved:
            warn_inexact(
                f"not all of the state came back as it was saved: "
                f"{'; '.join(self._not_as_saved.values())}. Either its load_state_dict does not "
                "restore it, a RunStart handler changed it, or the script now builds it otherwise."
            )

    def _find_place(self, saved: schema.Contents, place: schema.FeedState) -> None:
        """Replaying the data runs the user's code, which may advance a simulator that is saved."""
        deciders = {
            label: each.target
            for label, each in stateful_subscribers(self.bus).items()
            if not any(map(is_async, self.bus.handlers_of(each))) and not writes_files(each.target)
        }
        before = {label: Copy().take(each.state_dict(), label) for label, each in deciders.items()}
        mark = self.timers.mark()
        self.feed.load_state_dict(place, self._unchanged)
        self.timers.charge("start-up", mark)
        intact = saved["state"].keys() - self._not_as_saved.keys()
        replayed = self.position.in_epoch
        moved = first_differences(self.state.state_dict(intact if replayed else ()), saved["state"])
        layout = compatibility.layout_of(saved)
        self.state.load_state_dict({name: saved["state"][name] for name in moved}, layout)
        others = first_differences({k: each.state_dict() for k, each in deciders.items()}, before)
        self.snapshots.subscribers.load({label: arrays.decode(before[label]) for label in others})
        if moved or others:
            warn_inexact(
                f"replaying the epoch's data changed {' and '.join([*moved, *others])}. That is "
                "put back, but the replay began from a later state than the epoch did. Give the "
                "data state_dict and load_state_dict methods, or save only at the ends of epochs."
            )

    def rewind(self, before: schema.Contents) -> None:
        """Undo a run, given what `capture` returned before its first step."""
        self.restore(before)
        own = arrays.decode(before["loop"]["ranks"][self.ranks.rank])
        self.feed.rewind(own["feed"])
        rng.restore(own["streams"], self.device)
