"""A plugged-in job's run folder: which one it is, and what is in it."""

import contextlib
import math
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainbus import (
    Checkpoint,
    Engine,
    EpochEnd,
    Eval,
    Mirror,
    Monitor,
    RunFolder,
    RunStart,
    Stop,
    Traits,
    ValEnd,
)
from trainbus._common.files import CHECKPOINTS, RECORD, set_aside
from trainbus.engine.run.config import FitConfig
from trainbus.sinks.checkpoints import saver

NAME = "trainbus"
SNAPSHOTS_KEPT, FILES_REMEMBERED = 50, 200


class Paused(BaseException):
    """Unwinds the other engine's loop after a stop. Its argument is True if the stop is final."""


@dataclass(frozen=True)
class JobMonitor(Monitor):
    """A monitor that allows a missing metric, since only some validations may report it."""

    def check(self, event: RunStart) -> None:
        pass

    def read(self, event: ValEnd | EpochEnd) -> float | None:
        is_due = isinstance(event, EpochEnd) == self.name.startswith("train/")
        return event.metrics.get(self.name) if is_due else None


def plain_name(name: str, split: str) -> str:
    """`loss` for `val_loss` and `val/loss`, since trainbus puts the split before each name."""
    return name[len(split) + 1 :] or name if name.startswith((f"{split}_", f"{split}/")) else name


def runs_in(*parents: Path) -> list[Path]:
    """The run folders that a plug-in has made there, the latest first."""
    found = {each.resolve() for parent in parents for each in parent.glob(f"*{NAME}*/{RECORD}")}
    ours = [each for each in found if re.fullmatch(rf"_?{NAME}(-\d+)?", each.parent.name)]
    return [each.parent for each in sorted(ours, key=lambda each: -each.stat().st_mtime)]


def new_folder_in(parent: Path, prefix: str = "") -> Path:
    """A new folder's path. Both engines let a script run again in one directory, so number it."""
    name, number = NAME, 1
    while os.path.lexists(parent / name) or (parent / f"{prefix}{name}").exists():
        number += 1
        name = f"{NAME}-{number}"
    return parent / f"{prefix}{name}"


def own_folder(subscribers: Iterable[object]) -> RunFolder | None:
    return next((each for each in subscribers if isinstance(each, RunFolder)), None)


def check_subscribers(subscribers: Iterable[object], engine: str) -> None:
    """Raise if a subscriber needs trainbus's own loop or its own checkpoints."""
    for each in subscribers:
        check_subscribers(getattr(each, "subscribers", ()), engine)
        if isinstance(each, Mirror):
            raise ValueError(
                f"A mirror would not hold this job's weights, since {engine} writes the "
                "checkpoints. Leave it out, and have the job save to remote storage itself: with "
                "ModelCheckpoint(dirpath=URL) in Lightning, or hub_strategy='checkpoint' in the "
                "Trainer."
            )
        if getattr(each, "rollback_reach", 0):
            raise ValueError(
                f"{type(each).__name__} rolls a run back, which cannot be done in {engine}'s loop. "
                "Attach StopOnNonFinite() and resume from an earlier checkpoint, or train with "
                "trainbus.Engine."
            )


class SavedFiles:
    """The subscriber that knows the other engine's checkpoints of this run."""

    def __init__(self, explain_call: str) -> None:
        self.traits = Traits(explain_call=explain_call)
        self.run_id, self.job = uuid.uuid4().hex, ""
        self.steps: dict[str, int] = {}
        """Each checkpoint's step, by its path from the run folder, oldest first."""

    def on_run_start(self, event: RunStart) -> None:
        self.steps = {path: step for path, step in self.steps.items() if step <= event.step}

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id, "job": self.job, "steps": self.steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)


def notes_of(snapshot: Checkpoint | None) -> Mapping[str, Any]:
    """The state of `SavedFiles` in a snapshot. It is empty for a run folder of release 0.3."""
    return snapshot.load()["subscribers"].get(SavedFiles.__name__, {}) if snapshot else {}


def files_of(folder: Path) -> dict[Path, int]:
    """The steps of a run's checkpoints that still exist, by path, the oldest first."""
    steps = notes_of(RunFolder(folder).latest()).get("steps", {})
    paths = {(folder / path).resolve(): step for path, step in steps.items()}
    return {path: step for path, step in paths.items() if path.exists()}


@dataclass(frozen=True)
class Start:
    """Where a run begins. Without a snapshot, its folder has no earlier attempt."""

    folder: Path
    step: int = 0
    epochs_done: int = 0
    snapshot: Checkpoint | None = None


def find_snapshot(file: Path, mark: Mapping[str, Any], own: Path | None) -> Checkpoint | None:
    """The snapshot taken with a checkpoint, if the run is to continue in that snapshot's folder.

    A copy of the file elsewhere, or a file that is not the run's latest, starts a new run.
    """
    folder = own or Path(os.path.normpath(file.parent / mark["folder"]))
    if not (folder / RECORD).exists():
        return None
    fitting = [x for x in RunFolder(folder).checkpoints() if x.step == mark["step"]]
    if not fitting or notes_of(fitting[0]).get("run_id") != mark["run_id"]:
        return None
    files, file = files_of(folder), file.resolve()
    is_latest = mark["is_last"] or (file in files and files[file] == max(files.values()))
    return fitting[0] if own or is_latest or mark["run_id"] is None else None


class Run:
    """One attempt of a plugged-in job."""

    def __init__(
        self,
        start: Start,
        subscribers: Sequence[object],
        explain_call: str,
        save: Callable[[], None],
        saves_by_time: bool,
    ) -> None:
        self.start, self._subscribers, self._save = start, subscribers, save
        self._saves_by_time, self.files = saves_by_time, SavedFiles(explain_call)
        self.is_running = False

    @contextlib.contextmanager
    def running(
        self,
        split: str,
        limits: tuple[int | None, int | None],
        steps_per_epoch: int | None,
        best: Sequence[Monitor],
        config: Mapping[str, object],
        to_go_on: str,
    ) -> Iterator[None]:
        """`limits` are the epochs and the steps, and `to_go_on` says how to resume the job."""
        start, (epochs, steps), subscribers = self.start, limits, list(self._subscribers)
        if not own_folder(subscribers):
            options: dict[str, Any] = {"best": best, "config": config, "keep": SNAPSHOTS_KEPT}
            subscribers.append(RunFolder(start.folder, save_every=None, progress=False, **options))
        data = range(steps_per_epoch) if steps_per_epoch else iter(())
        limit: Any = epochs or (None if steps else math.inf)
        fit = FitConfig(data, limit, steps, {split: Eval([0], float)}, None)
        fit.start_at = start.step, start.epochs_done
        engine = Engine(float).attach(self.files, *subscribers)
        self.host, snapshot = engine._host(fit, self._save), start.snapshot
        self._restart_timer()
        if not snapshot and any((start.folder / CHECKPOINTS).glob("step-*")):
            raise FileExistsError(
                f"{start.folder} holds another run. To go on with that one, {to_go_on}. To start a "
                "new one, choose another folder."
            )
        with self.host.running(*(snapshot.load(), snapshot.path) if snapshot else (None, None)):
            self.is_running = True
            try:
                yield
            except Paused as pause:
                if not any(pause.args) and not int(
                    os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0))
                ):
                    print(f"To go on from a checkpoint, {to_go_on}.", file=sys.stderr)
            finally:
                self.is_running = False

    def _restart_timer(self) -> None:
        self._save_at = time.monotonic() + (
            saver.INTERIM_SECONDS if self._saves_by_time else math.inf
        )

    def boundary(self, all_meet: bool = False) -> Stop | None:
        """Returns a stop that the other engine is to carry out. Any other raises `Paused`."""
        if time.monotonic() > self._save_at:
            self._restart_timer()
            self.host.ask_for_a_save()
        stop = self.host.boundary(all_meet=all_meet)
        if stop and not (stop.final and stop.save):
            raise Paused(stop.final)
        return stop

    def note_save(self, file: Path | None) -> dict[str, Any]:
        """Note a save. Returns the mark by which the checkpoint finds this run again."""
        folder, files, step = self.start.folder, self.files, self.host.position.step
        if file:
            name = os.path.relpath(file, folder)
            earlier = [each for each in files.steps.items() if each[0] != name]
            files.steps = dict([*earlier[-FILES_REMEMBERED:], (name, step)])
        if self.is_running:
            self._restart_timer()
            self.host.note_save()
        way = os.path.relpath(folder, file.parent) if file else str(folder)
        return {"run_id": files.run_id, "step": step, "folder": way}


def make_room(folder: Path) -> None:
    """Set a named folder's snapshots aside, since the job's own checkpoints have gone."""
    if any((folder / CHECKPOINTS).glob("step-*")):
        set_aside(folder / CHECKPOINTS)
