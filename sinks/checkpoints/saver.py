"""When to save: the `Checkpoints` subscriber."""

import dataclasses
import math
import operator
import os
import time
import warnings
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trainbus._checkpoint import archive
from trainbus._checkpoint.checkpoint import Checkpoint
from trainbus._checkpoint.schema import Places
from trainbus._checkpoint.weights import without_optimizers
from trainbus._common import aio
from trainbus._common.checks import require_cadence, require_count
from trainbus._common.files import OWNER, StrPath, atomic_write, resolve
from trainbus._common.trees import first_difference
from trainbus.engine import (
    Closed,
    EpochEnd,
    Event,
    Every,
    IterEnd,
    RunEnd,
    RunStart,
    Save,
    Snapshot,
    Traits,
    ValEnd,
    publish,
)
from trainbus.sinks.checkpoints import ranking
from trainbus.sinks.checkpoints.journal import JournalFile
from trainbus.sinks.checkpoints.retention import Occasion, Retention, for_rollbacks
from trainbus.sinks.checkpoints.sharing import Sharing
from trainbus.sinks.checkpoints.step_record import StepRecord
from trainbus.sinks.checkpoints.store import WEIGHTS, WHOLE, Store
from trainbus.sinks.control.monitor import Monitor, Watcher, monitors
from trainbus.sinks.support import changes
from trainbus.sinks.support.console import logger

INTERIM_SECONDS = 600.0
"""The most time between two saves, where the cadence is in steps or epochs."""


@dataclass(frozen=True)
class Saved(Event):
    """A checkpoint is whole on disk. `Checkpoints` publishes this, to `async def` handlers only.

    Example:
        >>> @trainer.on(Saved)
        ... async def tell(event):
        ...     print(event.path.name)
    """

    PUBLISHED = True

    path: Path
    """The `.pt` file. It stays until a later save prunes it."""


class Checkpoints(Watcher):
    """Saves the run's state into a folder, and deletes the checkpoints that are no longer wanted.

    It saves at a cadence, on each new best, on any `Save()`, and when the run ends or stops. It
    decides on the training thread, and writes in the background.

    Args:
        folder: Where the files go. One run at a time may write to it.
        every: How often to save. With a cadence in steps or epochs, it also saves after ten
            minutes without a save. With None, it does not save at a cadence.
        keep: How many of the newest checkpoints to keep. None keeps all. With 1 or 2, a checkpoint
            that is still waiting for a slow disk is dropped for the next.
        keep_every: Also save at these points, and never delete those checkpoints.
        best: A `Monitor`, or several. The best checkpoints by each monitor are kept too.
        keep_best: How many to keep for each monitor.
        best_weights_only: Keep a best as a second, smaller file without the optimizers.
        frozen: With "once", tensors whose bytes do not change are written once, into a file that
            the checkpoints share. With "each", every checkpoint holds them itself.
        run_folder: The folder of the whole run, if `folder` is only a part of that. The journal is
            then kept there, and a resume from another run's checkpoint makes this run a fork.

    Example:
        >>> from trainbus import Checkpoints, Monitor
        >>> saver = Checkpoints("checkpoints", best=Monitor("val/acc", "max"))
        >>> trainer = trainer.attach(saver)
        >>> result = trainer.fit(train_loader, epochs=2, evals=evals, resume=saver.latest())
        >>> saver.latest().epoch
        2
    """

    traits = Traits(fork_safe=True)

    def __init__(
        self,
        folder: StrPath,
        *,
        every: Every | None = Every(epochs=1),
        keep: int | None = 2,
        keep_every: Every | None = None,
        best: Monitor | Iterable[Monitor] = (),
        keep_best: int = 1,
        best_weights_only: bool = False,
        frozen: Literal["each", "once"] = "each",
        run_folder: StrPath | None = None,
    ) -> None:
        super().__init__(*monitors(best))
        if keep is not None:
            require_count("keep", keep)
        require_count("keep_best", keep_best)
        if frozen not in ("each", "once"):
            raise ValueError(f'frozen must be "each" or "once"; got {frozen!r}')
        self._shares = frozen == "once"
        self._store = Store(resolve(folder))
        if self._store.folder.is_file():
            raise NotADirectoryError(f"Checkpoints takes a folder, and {folder} is a file")
        self.outputs = (self._store.folder,)
        for name, cadence in (("every", every), ("keep_every", keep_every)):
            if cadence is not None:
                require_cadence(name, cadence)
        self._every, self._keep_every, self._reach = every, keep_every, 0
        self._start_clocks()
        self._retention = Retention()
        self._keep, self._keep_best, self._weights_only = keep, keep_best, best_weights_only
        # Training runs ahead of the disk, so each thread has its own ranking. The training
        # thread's says when to ask for a save, and the writer's which files to keep.
        self._decided: Places = {}
        self._written: Places = {}
        self._prune_failed = False
        self._run_folder = None if run_folder is None else resolve(run_folder)
        self.subscribers = (
            JournalFile(self._store.folder, self._run_folder),
            StepRecord(self._store.folder),
        )

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None if there is none yet. Works from any process."""
        return aio.retry(self._store.latest)

    def best(self, name: str | Monitor | None = None) -> Checkpoint | None:
        """The best checkpoint by a metric, or None if there is none yet.

        Args:
            name: The metric, or its monitor. By default, the run's first monitor.
        """
        return aio.retry(self._store.best, name.name if isinstance(name, Monitor) else name)

    def checkpoints(self) -> list[Checkpoint]:
        """All checkpoints that a run can resume from, oldest first. Each file is verified."""
        return aio.retry(self._store.all_whole)

    def best_scores(self) -> dict[str, tuple[float, int]]:
        """Each monitor's best value and its step. After the last save, only written steps count."""
        is_written = self._store.lock.held and self._saved_step >= self._latest_step
        ranked = self._written if is_written else self._decided
        return {name: places[0][::-1] for name, places in ranked.items() if places}

    def __repr__(self) -> str:
        return f"Checkpoints({str(self._store.folder)!r})"

    def reset(self) -> None:
        self._decided = {}

    def forget(self, monitor: Monitor, step: int) -> None:
        self._decided.pop(monitor.name, None)
        self._to_forget[monitor.name] = step

    def _start_clocks(self) -> None:
        cadences: dict[Occasion, Every | None] = {
            "cadence": self._every,
            "milestone": self._keep_every,
        }
        self._clocks = [(why, every, every.start()) for why, every in cadences.items() if every]
        self._asked: deque[tuple[int, Occasion]] = deque()
        """The saves asked for and not yet written. Any snapshot from its step on serves each."""
        self._to_forget: dict[str, int] = {}
        """For each monitor whose split now has other data, the step at which the data changed."""
        self._latest_step, self._saved_step = 0, -1
        """The step of the latest score, and the step of the latest snapshot that was handled."""
        self._restart_timer()

    def _restart_timer(self) -> None:
        has_timer = self._every is not None and not self._every.seconds
        self._timer_at = time.time() + INTERIM_SECONDS if has_timer else math.inf

    def on_run_start(self, event: RunStart) -> Save | None:
        super().on_run_start(event)
        self._start_clocks()
        self._sharing = Sharing(self._store) if self._shares else None
        self._reach, self._floor = event.rollback_reach, changes.earliest_return(event)
        parent = changes.parents_checkpoints(event)
        self._parent = Store(parent) if parent and self._run_folder else None
        if event.writes and event.rolled_back:
            aio.retry(self._store.drop_after, event.step)
        elif event.writes:
            self._claim(event)
        held = event.resumed and aio.retry(self._store.holds, event.step, event.resumed_from)
        self._retention = self._retention_at(event)
        if event.resumed:
            self._find_bests(event, held)
        self._written = {m.name: self._decided.get(m.name, []) for m in self.monitors}
        # A guard needs a checkpoint to go back to from the very first step.
        return Save() if self._reach and not held else None

    def _retention_at(self, event: RunStart) -> Retention:
        own = aio.retry(self._store.files, WHOLE) if event.resumed and event.writes else {}
        if not (earlier := [step for step in own if step <= event.step]):
            return Retention()
        contents = _peek(own[max(earlier)])
        return Retention(**contents.get("retention", {"sound": contents.get("step")}))

    def _find_bests(self, event: RunStart, held: bool) -> None:
        """Forget the bests whose files are gone. A fork copies its parent's at its first save."""
        wanted = ranking.ranked_steps(self._decided)
        if self._parent and held and event.writes:  # A kill may have interrupted the copying.
            aio.retry(self._store.copy_from, self._parent, wanted)
        stores = filter(None, (self._store, self._parent))
        found = (aio.retry(each.files, kind) for each in stores for kind in (WHOLE, WEIGHTS))
        on_disk = {step for steps in found for step in steps}
        if self._run_folder and any(entry.kind == "fork" for entry in event.pending):
            on_disk.add(event.step)  # It is saved at once.
            if event.writes and (lost := sorted(wanted - on_disk)):
                warnings.warn(
                    f"The fork starts without its parent's best checkpoints, of the steps {lost}, "
                    "so its own best may be a worse one. To take them along, resume from a "
                    "Checkpoint that is in the parent's folder.",
                    stacklevel=2,
                )
        self._decided = ranking.among(self._decided, on_disk)

    def _claim(self, event: RunStart) -> None:
        """Lock the folder, and make sure that any checkpoints in it are this run's."""
        store = self._store
        if store.lock.held_in_this_process:
            raise RuntimeError(
                f"{store.folder} is attached twice to this engine, or another engine in this "
                "process is using it. If a notebook cell was run again, remove the older RunFolder "
                "or Checkpoints with trainer.detach(...). Otherwise choose another folder."
            )
        try:
            aio.retry(store.lock.acquire)
        except TimeoutError as error:
            if error.errno:  # The disk timed out, and not the lock.
                raise
            raise RuntimeError(
                f"Another run is writing to {store.folder}. Wait for it, or choose another folder."
            ) from None
        steps = aio.retry(store.files, WHOLE)
        ours = aio.retry(store.holds, event.step, event.resumed_from) or self._is_beside(event)
        if steps and not (event.resumed and ours):
            foreign = ", and the checkpoint given as resume= is not one of its own" * event.resumed
            raise FileExistsError(
                f"{store.folder} holds another run, up to step {max(steps)}{foreign}. To continue "
                "that one, pass fit(..., resume=run.latest()). To start a new one or a fork, "
                "choose another folder."
            )
        aio.retry(store.clear_after, event.step)
        if self._run_folder not in (None, store.folder.parent):
            aio.retry(atomic_write, store.folder / OWNER, os.fsencode(str(self._run_folder)))

    def _is_beside(self, event: RunStart) -> bool:
        """Whether this folder belongs to a run that resumes from another of its folders.

        Both folders got every snapshot, so they must agree at any step that both still hold.
        """
        source, own = event.resumed_from, aio.retry(self._store.files, WHOLE)
        is_fork = any(entry.kind == "fork" for entry in event.pending)
        if source is None or source.parent not in event.outputs or is_fork:
            return False
        theirs = aio.retry(Store(source.parent).files, WHOLE)
        if shared := own.keys() & theirs.keys():
            one, other = (_peek(files[max(shared)]).get("loop") for files in (own, theirs))
            return first_difference(one, other) is None
        aio.retry(self._store.clear_after, -1)  # They may be another run's, so only set them aside.
        return True

    def on_iter_end(self, event: IterEnd) -> list[Save] | None:
        saves = None
        if time.time() > self._timer_at:
            self._timer_at = math.inf  # Until the snapshot comes.
            saves = [self._ask(event.step, "timer", wait=False)]
        for occasion, every, clock in self._clocks:
            if clock.at_step(event.step):
                waits = occasion == "milestone" or not every.seconds
                saves = [*(saves or ()), self._ask(event.step, occasion, waits)]
        return saves

    def _ask(self, step: int, occasion: Occasion, wait: bool = True) -> Save:
        if self._store.lock.held:
            self._asked.append((step, occasion))
        # Drop none if the user keeps more than two, or if a guard may need them.
        may_go = occasion == "cadence" and self._keep in (1, 2) and self._reach <= 1
        return Save(wait, needed=operator.not_ if may_go else None)

    def meanwhile(self, step: int) -> Save:
        """Ask for a snapshot that is needed only while its step ranks among the best."""
        return Save(needed=lambda _: step in ranking.ranked_steps(self._decided))

    def update(self, monitor: Monitor, value: float, event: ValEnd | EpochEnd) -> Save | None:
        self._latest_step = event.step
        placed = ranking.offer(self._decided, monitor, event.step, value, self._keep_best)
        return self.meanwhile(event.step) if placed else None

    def on_epoch_end(self, event: EpochEnd) -> object:
        due = (occasion for occasion, _, clock in self._clocks if clock.at_epoch(event.epoch))
        return [super().on_epoch_end(event), *(self._ask(event.step, each) for each in due)]

    async def on_snapshot(self, event: Snapshot) -> None:
        self._restart_timer()
        occasions = []
        while self._asked and self._asked[0][0] <= event.step:
            occasions.append(self._asked.popleft()[1])
        if not event.ruined:
            await self._write(event, occasions)
        self._saved_step = event.step

    async def _write(self, event: Snapshot, occasions: list[Occasion]) -> None:
        places, flaw = dict(self._written), event.contents.get("flaw")
        for monitor in (each for each in self.monitors if each.name in event.metrics):
            if self._to_forget.get(monitor.name, math.inf) <= event.step:
                del self._to_forget[monitor.name]
                places[monitor.name] = []
            ranking.offer(places, monitor, event.step, event.metrics[monitor.name], self._keep_best)
        before = self._retention
        retention = before.after(event.step, occasions, is_sound=not flaw)
        if (
            flaw
            and before.sound is not None
            and before.sound == max(self._store.files(WHOLE), default=None)
        ):
            logger.warning(
                "%s is not finite at step %d, although the weights are. They are saved, and the "
                "checkpoint of step %d is kept too.",
                *(flaw, event.step, before.sound),
            )
        others = {name: each for name, each in event.contents["best"].items() if name not in places}
        store, best = self._store, ranking.ranked_steps(places | others)
        notes = {"best": places | others, "retention": dataclasses.asdict(retention)}
        contents: Mapping[str, Any] = {**event.contents, **notes}
        if self._sharing and (store.lock.held or event.shard_group is not None):
            contents = await aio.once(self._sharing.share, contents, event.shard_group)
        run = aio.run if event.shard_group is None else aio.once  # No rank can repeat it alone.
        if self._weights_only and event.step in best:
            await run(store.commit, WEIGHTS, without_optimizers(contents), event.shard_group)

        def commit() -> None:
            store.commit(WHOLE, contents, event.shard_group)
            self._written, self._retention = places, retention
            if store.lock.held:  # With a sharded model every rank gets here. One holds the lock.
                self._tidy_up(best)

        await run(commit)
        if store.lock.held:
            await publish(Saved(event.step, event.epoch, store.path_of(WHOLE, event.step)))

    def _tidy_up(self, best: set[int]) -> None:
        if self._parent:  # A fork copies its parent's best checkpoints.
            aio.retry(self._store.copy_from, self._parent, best)
            self._parent = None
        try:
            self._prune(best)
        except OSError as error:
            if not self._prune_failed:
                logger.warning("An old checkpoint stays until a later save: %s", error)
            self._prune_failed = True

    def _prune(self, best: set[int]) -> None:
        store, weights = self._store, self._store.files(WEIGHTS)
        whole = store.files(WHOLE)
        returns = [step for step in whole if step >= self._floor] if self._reach else []
        returns = for_rollbacks(returns, self._reach)
        # After a roll-back to an older checkpoint, the bests that it names count again.
        for step in set(returns) - {max(whole, default=0)}:
            best = best | ranking.ranked_steps(archive.peek(whole[step]).get("best", {}))
        kept = {*self._retention.to_keep(whole, self._keep), *returns, *(best - weights.keys())}
        store.delete(path for step, path in whole.items() if step not in kept)
        store.delete(path for step, path in weights.items() if step not in best)
        store.prune_shared()

    def on_run_end(self, event: RunEnd) -> None:
        super().on_run_end(event)
        if self._store.lock.held:
            self._decided = {**self._decided, **self._written}

    def on_closed(self, event: Closed) -> None:
        self._store.lock.release()

    def state_dict(self) -> dict[str, Any]:
        return {"places": self._decided}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._decided = state["places"]


def _peek(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's contents without its large tensors. It is empty if the file is damaged."""
    try:
        return aio.retry(archive.read, archive.peek, checkpoint)
    except Exception as error:
        if not archive.means_damage(error):
            raise
        return {}
