"""When to save: the `Checkpoints` subscriber."""

import logging
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from engine import Closed, EpochEnd, Every, IterEnd, RunStart, Save, Snapshot, ValEnd
from sinks.checkpoints import ranking
from sinks.checkpoints.checkpoint import Checkpoint
from sinks.checkpoints.store import WEIGHTS, WHOLE, Store
from sinks.control.monitor import Monitor, Watcher, monitors
from sinks.support import checks
from sinks.support.files import StrPath, resolve


class Checkpoints(Watcher):
    """Saves at a cadence, on each new best, on any `Save()`, and when the run ends or stops.

    It keeps the newest `keep` checkpoints (None keeps all), and the `keep_best` best for each
    monitor. With `best_weights_only`, a best is kept as a second, smaller file of the modules
    alone. It decides on the training thread, and writes in the background.
    """

    def __init__(
        self,
        folder: StrPath,
        *,
        every: Every | None = Every(epochs=1),
        keep: int | None = 2,
        best: Monitor | Iterable[Monitor] = (),
        keep_best: int = 1,
        best_weights_only: bool = False,
    ) -> None:
        super().__init__(*monitors(best))
        if keep is not None:
            checks.number("keep", keep, 1, whole=True)
        checks.number("keep_best", keep_best, 1, whole=True)
        self._store = Store(resolve(folder))
        if self._store.folder.is_file():
            raise NotADirectoryError(f"Checkpoints takes a folder, and {folder} is a file")
        self.outputs = (self._store.folder,)
        self._every = None if every is None else checks.cadence("every", every)
        self._clock = None if every is None else every.start()
        self._keep, self._keep_best, self._weights_only = keep, keep_best, best_weights_only
        # Two rankings, so that the threads share nothing: the loop runs ahead of the disk.
        self._decided: ranking.Places = {}
        self._written: ranking.Places = {}

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None if there is none yet. Works from any process."""
        return self._store.latest()

    def best(self, name: str | Monitor | None = None) -> Checkpoint | None:
        """The best checkpoint by a metric. With only one monitor, the name can be left out."""
        return self._store.best(name.name if isinstance(name, Monitor) else name)

    def reset(self) -> None:
        self._decided = {}

    def on_run_start(self, event: RunStart) -> None:
        super().on_run_start(event)
        self._clock = None if self._every is None else self._every.start()
        if event.writes:
            self._claim(event)
            endless = not (event.steps_per_epoch or event.total_epochs)
            if endless and self._every and self._every.epochs:
                warnings.warn(
                    "Checkpoints are saved by epoch, and this data has no length. If it never "
                    "ends, save by Every(steps=...) or Every(seconds=...).",
                    stacklevel=2,
                )
        if event.resumed:  # A best whose file is gone holds no place.
            on_disk = self._store.files(WHOLE) | self._store.files(WEIGHTS)
            self._decided = ranking.among(self._decided, on_disk)
        self._written = {each.name: self._decided.get(each.name, []) for each in self.monitors}

    def _claim(self, event: RunStart) -> None:
        store = self._store
        if not store.lock.acquire():
            raise RuntimeError(
                f"Another run is writing to {store.folder}. Wait for it, or choose another folder."
            )
        steps, source = store.files(WHOLE), event.resumed_from
        ours = event.step in steps and (source is None or source.parent == store.folder)
        if steps and not (event.resumed and ours):
            raise FileExistsError(
                f"{store.folder} holds another run, up to step {max(steps)}. To continue that one, "
                "pass fit(..., resume=run.latest()). To start a new one, choose another folder."
            )
        store.clear_after(event.step)

    def on_iter_end(self, event: IterEnd) -> Save | None:
        return Save() if self._clock and self._clock.at_step(event.step) else None

    def see(self, monitor: Monitor, value: float, event: ValEnd | EpochEnd) -> Save | None:
        placed = ranking.offer(self._decided, monitor, event.step, value, self._keep_best)
        return Save() if placed else None

    def on_epoch_end(self, event: EpochEnd) -> Any:
        due = self._clock and self._clock.at_epoch(event.epoch)
        return [super().on_epoch_end(event), Save() if due else None]

    async def on_snapshot(self, event: Snapshot) -> None:
        if event.ruined:
            logging.getLogger("trainbus").warning(
                "Step %d is not saved, since %s is not finite.", event.step, event.ruined
            )
            return
        for monitor in self.monitors:
            value = event.metrics.get(monitor.name, monitor.worst)
            ranking.offer(self._written, monitor, event.step, value, self._keep_best)
        store, best = self._store, ranking.ranked_steps(self._written)
        contents = {**event.contents, "best": self._written}
        if self._weights_only and event.step in best:
            store.commit(WEIGHTS, _weights_of(contents), event.shard_group)
        store.commit(WHOLE, contents, event.shard_group)
        if store.lock.ours:
            newest = set(list(store.files(WHOLE))[: self._keep])
            store.prune(WHOLE, newest | (best - store.files(WEIGHTS).keys()))
            store.prune(WEIGHTS, best)

    def on_closed(self, event: Closed) -> None:
        self._store.lock.release()

    def state_dict(self) -> dict[str, Any]:
        return {"places": self._decided}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._decided = state["places"]


def _weights_of(contents: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in contents.items() if key not in ("loop", "subscribers")}
    return {**kept, "state": {name: contents["state"][name] for name in contents["modules"]}}
