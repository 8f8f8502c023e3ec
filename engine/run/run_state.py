"""Saving and restoring a run as a whole. For the training thread."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, cast

from trainbus._checkpoint import foreign, migration, schema
from trainbus._checkpoint.schema import FORMAT, Contents
from trainbus._common.tensors import is_shard
from trainbus.engine.bus.signals import Bus
from trainbus.engine.commands import Needed
from trainbus.engine.data.feed import Feed
from trainbus.engine.errors import warn_inexact
from trainbus.engine.metrics.buffer import MetricBuffer
from trainbus.engine.protocols import Loadable
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.ranks.parallel import parallel_modules
from trainbus.engine.run.journal import Journal
from trainbus.engine.run.last_score import as_before_the_score
from trainbus.engine.run.parts import Draft, Entries, Part, RandomStreams, Restore, Structure
from trainbus.engine.run.position import Position
from trainbus.engine.run.result import Best, bests_of
from trainbus.engine.run.scoring import Scorer, Validation
from trainbus.engine.runtime import rng
from trainbus.engine.state.copying import Copy, loadable_copy, savable
from trainbus.engine.state.registry import State
from trainbus.engine.state.snapshot import Snapshots
from trainbus.engine.state.subscriber_states import stateful_subscribers
from trainbus.engine.timers import Timers


@dataclass
class RunState:
    """Saves and restores all parts of a run. All ranks must call each method together.

    A resume, a fork, a roll-back and the end of a trial all go through `restore`. It changes the
    objects in place, so the user's references to them stay valid.
    """

    parts: Sequence[Part]
    """In the order in which they are loaded."""
    streams: RandomStreams
    state: State
    bus: Bus
    position: Position
    feed: Feed
    metrics: MetricBuffer
    scorer: Scorer
    snapshots: Snapshots
    journal: Journal
    ranks: Collectives
    timers: Timers
    job: migration.Job
    saves: bool
    """Whether any subscriber writes the snapshots."""

    def __post_init__(self) -> None:
        self._saved_step: int | None = None
        self._unfinished: Restore | None = None
        self._has_started = False
        self._said: set[str] = set()
        self._earlier_bests: dict[str, Best] = {}

    @property
    def saved_step(self) -> int | None:
        """The step of the latest snapshot, or of the checkpoint that was restored."""
        return None if self.snapshots.latest_is_dropped else self._saved_step

    def after_first_step(self) -> None:
        """Raise now what the first save would raise, and prepare that save's buffers."""
        if self.saves:
            self.state.compare_unlisted_state()
            mid_epoch = self.position.in_epoch and not self.position.data_ended
            savable({"feed": self.feed.state_dict(mid_epoch)}, "the loader's state")
            self.snapshots.prepare()

    def bests(self) -> dict[str, Best]:
        """Each monitored metric's best value and its step."""
        last, step = self.position.last_bests.items(), self.position.step
        return bests_of(self.bus.subscribers) | {k: Best(*v) for k, v in last if v[1] == step}

    def _steps_to_keep(self) -> schema.Places:
        """The bests whose checkpoints must stay, including those from before the last score."""
        found: schema.Places = {}
        for bests in (self.bests(), bests_of(self.bus.subscribers), self._earlier_bests):
            for name, (value, step) in bests.items():
                if (place := (int(step), float(value))) not in found.setdefault(name, []):
                    found[name].append(place)
        return found

    def holds_a_best(self, step: int) -> bool:
        return any(best == step for places in self._steps_to_keep().values() for best, _ in places)

    @contextlib.contextmanager
    def around_the_last_score(self) -> Iterator[None]:
        """Keep what handlers do inside out of later snapshots. See `last_score.py`."""
        if self.saves:
            self.snapshots.edit = as_before_the_score(self.state, self.bus)
        self._earlier_bests = self.bests()
        with rng.forked(self.streams.device):
            yield
        step, bests = self.position.step, self.bests().items()
        self.position.last_bests = {k: (float(v.value), step) for k, v in bests if v.step == step}

    def save(self, needed: Needed | None = None) -> None:
        """Start a snapshot, which is completed and written in the background.

        Without `needed`, neither this snapshot nor the one before it may be dropped.
        """
        if not self.saves:
            return
        if self.snapshots.needs_all_metrics():
            self.scorer.wait()
        if self.snapshots.needs_all_metrics():
            self.metrics.flush()
        mark, step, modes = self.timers.mark(), self.position.step, self.state.modes
        head = self._head()
        just_scored = self.position.validated_step == step and modes.last_scored
        scored = just_scored or modes.scored_weights()
        unlisted = None if self.ranks.is_distributed else self.state.unlisted_state()
        self.timers.charge("snapshot", mark)
        is_sound = bool(self.scorer.pending and self.scorer.pending.step == step)
        self.snapshots.take(step, head, {"scored": scored, "unlisted": unlisted}, needed, is_sound)
        self._saved_step = step

    def capture(self) -> Contents:
        """Copy a whole checkpoint at once. Call this only while no writer is running."""
        self.metrics.flush()
        contents = cast(Contents, self._head().result())
        contents["state"] = loadable_copy(self.state.state_dict(), "state")
        contents["unlisted"] = Copy().take(self.state.unlisted_state(), "state")
        for label, subscriber in stateful_subscribers(self.bus).items():
            contents["subscribers"][label] = Copy().take(subscriber.target.state_dict(), label)
        return contents

    def _head(self) -> Future[dict[str, Any]]:
        """Build a checkpoint without its large states. The future waits for the last metrics."""
        draft, head = Draft({"best": self._steps_to_keep()}), Future[dict[str, Any]]()
        for part in self.parts:
            part.save(draft)
        own_state = draft.own.pop("state", None)
        own = Copy().take(draft.own, "the loader's state")
        own |= {"state": Copy().take(own_state, "state")} if own_state else {}
        loop = Copy().take({**draft.loop, "ranks": self.ranks.gather(own)})
        pending = self.scorer.pending

        def complete(progress: Future[dict[str, Any]]) -> None:
            late = progress.result()
            whole = {"format": FORMAT, **draft.top, **late, "loop": late["loop"] | loop}
            if pending:
                pending.arrived.add_done_callback(
                    lambda _: head.set_result(self._with_scores(whole, pending))
                )
            else:
                head.set_result(whole)

        draft.progress.add_done_callback(complete)
        return head

    def _with_scores(self, head: dict[str, Any], validation: Validation) -> dict[str, Any]:
        """Add background scores to a checkpoint's head, as if they had arrived before the save."""
        scores, position = validation.arrived.result(), head["loop"]["position"]
        position["validation"] = validation.joined(position["validation"], scores)
        if head["step"] == validation.step:
            head["metrics"] = validation.joined(head["metrics"], scores)
        for label, each in stateful_subscribers(self.bus).items():
            if any(each.target is subscriber for subscriber, _ in validation.calls):
                head["subscribers"][label] = Copy().take(each.target.state_dict(), label)
        return head | {"best": self._steps_to_keep()}

    def start_afresh(self) -> None:
        self._require_one_step(None)
        if self.ranks.is_distributed:
            self._require_split_and_distribute()
        self.state.modes.forget_validation()
        self.state.modes.note_teachers()
        self.state.modes.start_training()
        self._has_started = True

    def _require_split_and_distribute(self) -> None:
        """Raise if only the data or only the model is distributed. A custom step is trusted."""
        modules = self.state.modules.values()
        is_parallel = any(map(parallel_modules, modules))
        self.feed.must_differ_by_rank = is_parallel
        has_shards = any(is_shard(each) for module in modules for each in module.parameters())
        if self.feed.is_split and self.state.step and not (is_parallel or has_shards):
            raise ValueError(
                "The data is shared among the ranks, and the model is not distributed, so each "
                "rank would train a model of its own. Use model = distribute(model), and build the "
                "optimizer afterwards."
            )

    def restore(self, saved: Contents, apply_changes: bool = False, quiet: bool = False) -> Restore:
        """Load all but the place in the data and the random streams: see `finish_restore`."""
        self._require_one_step(saved["step"])
        saved = migration.completed(saved, self.job)
        warn = (lambda reason: None) if quiet else self._warn_once
        restore = Restore(*self._own_view(saved), not self._has_started, apply_changes, warn)
        self.journal.stand_at(saved)
        self.snapshots.edit, self._earlier_bests = None, {}
        for part in self.parts:
            part.reset()
        for part in self.parts:
            part.check(restore)
        if changes := [each for each in dict.fromkeys(restore.changes) if each not in self._said]:
            self._said.update(changes)
            warn(f"{'; '.join(changes)}.")
        for part in self.parts:
            part.load(restore)
        self._unfinished, self._has_started, self._saved_step = restore, True, saved["step"]
        return restore

    def _own_view(self, saved: Contents) -> tuple[Contents, schema.RankState]:
        saved = cast(Contents, schema.decode_arrays(saved))
        loop = saved["loop"]
        own = loop["ranks"][self.ranks.rank % len(loop["ranks"])]
        if "state" in own:
            loop = {**loop, "layout": {**loop["layout"], "replaced": own["replaced"]}}
            loop["layout"]["aliases"] = own.get("aliases", {})
            saved = {**saved, "state": saved["state"] | own["state"], "loop": loop}
        return saved, own

    def undo_update(self, saved: Contents) -> None:
        """Undo an update that sent no event. The place in the data is not restored."""
        restore = Restore(*self._own_view(saved), False, False, lambda reason: None)
        parts = [each for each in self.parts if isinstance(each, Structure | Entries)]
        for part in parts:
            part.reset()
        for part in parts:
            part.check(restore)
        for part in parts:
            part.load(restore)
        self.streams.finish(restore)

    def finish_restore(self) -> None:
        restore, self._unfinished = self._unfinished, None
        if restore is None:
            return self.streams.start_afresh()
        for part in self.parts:
            part.finish(restore)

    def _warn_once(self, reason: str) -> None:
        """Warn of an inexact resume, unless this reason was given before a roll-back."""
        if reason not in self._said:
            self._said.add(reason)
            warn_inexact(reason)

    def _require_one_step(self, step: int | None) -> None:
        steps = self.ranks.gather(step)
        if len(set(steps)) > 1:
            raise ValueError(
                f"The ranks resume from different steps: {steps}. They must all see one folder."
            )


def contents_of(resume: Loadable | Mapping[str, Any]) -> Contents:
    load = getattr(resume, "load_lazily", None) or getattr(resume, "load", None)
    contents = load() if load else resume
    if not isinstance(contents, Mapping):
        raise TypeError(
            f"resume takes a Checkpoint, its path or None; got {resume!r:.80}. Use run.latest()."
        )
    if not foreign.is_ours(contents):
        raise ValueError(foreign.advice_for_contents(contents, "What resume was given", "contents"))
    contents = migration.migrated(contents, "This checkpoint")
    if "frozen" in contents:
        raise ValueError(
            "This checkpoint shares its frozen tensors with others, in a file beside it. "
            "Pass resume=Checkpoint.read(path)."
        )
    if "loop" not in contents:
        raise ValueError(
            "This checkpoint holds weights only, so a run cannot resume from it. "
            "Use .latest(), or load the weights into the model and start a new run."
        )
    return cast(Contents, dict(contents))
