"""The usual subscribers in one, around one folder."""

import asyncio
import contextlib
import dataclasses
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import torch

from trainbus._checkpoint.checkpoint import Checkpoint
from trainbus._common import aio, claims, current_run, files
from trainbus._common.checks import require_cadence, require_number
from trainbus._common.files import StrPath, resolve, set_aside
from trainbus._common.masking import masked, without
from trainbus.engine import (
    Changed,
    Closed,
    Every,
    RunEnd,
    RunStart,
    SinkError,
    Snapshot,
    Traits,
    heartbeat,
    publish,
)
from trainbus.sinks.checkpoints.journal import as_dict
from trainbus.sinks.checkpoints.saver import Checkpoints
from trainbus.sinks.checkpoints.step_record import ResumeCompared
from trainbus.sinks.checkpoints.store import WHOLE, Store
from trainbus.sinks.control.monitor import Bests, Monitor, monitors
from trainbus.sinks.control.signals import StopOnSignal
from trainbus.sinks.live.inbox import Inbox
from trainbus.sinks.live.stalls import Stalls
from trainbus.sinks.logs.jsonl import JsonlLog
from trainbus.sinks.logs.progress import Progress
from trainbus.sinks.mirror import Mirror, MirrorOpened
from trainbus.sinks.mirror.local import NOTE
from trainbus.sinks.reports.config_changes import ConfigChanges
from trainbus.sinks.reports.html_report import withdraw_report, write_report
from trainbus.sinks.reports.media import MediaFiles
from trainbus.sinks.reports.predictions import Predictions
from trainbus.sinks.reports.provenance import Provenance
from trainbus.sinks.reports.record import (
    RECORD_FORMAT,
    DamagedRecord,
    LiveRecord,
    add_points,
    add_scores,
    read_record,
)
from trainbus.sinks.support import changes, packages, timing
from trainbus.sinks.support.console import logger
from trainbus.sinks.support.status import status_of_end

NOTE_SECONDS = 0.5, 30.0
"""The least and the most time between two notes that an attempt is still alive."""


class RunFolder:
    """The usual subscribers in one, writing into one folder.

    It attaches `Checkpoints`, `JsonlLog`, `Predictions`, `StopOnSignal` and `Progress`, and records
    the config, the command line, the script's commit and the packages' versions in `run.json`. It
    takes the `trainbus` command's `save`, `stop`, `lr` and `profile`. If the run stalls, it warns
    and writes `stacks.txt`. A resume from another folder's checkpoint makes the run a fork.

    Args:
        folder: Where the run's files go.
        best: A `Monitor`, or several. The best checkpoints by each are kept and reported.
        config: The run's settings: a mapping, a dataclass or an argparse namespace. Secrets in it
            and in the command line are masked.
        log_every: How often the log gets a row of training means.
        save_every: How often to save. With a cadence in steps or epochs, it also saves after ten
            minutes without a save. With None, only at a new best, a `Save()` and the end.
        keep: How many of the newest checkpoints to keep. None keeps all.
        keep_every: Also save at these points, and never delete those checkpoints.
        keep_best: How many checkpoints to keep for each monitor.
        best_weights_only: Keep a best as a second, smaller file without the optimizers.
        progress: Whether to attach `Progress`.
        report: Whether to render `report.html` when `fit` ends, on the training thread.
        frozen: With "once", tensors that do not change go into a file that checkpoints share.
        mirror: A `Mirror` or its URL, to keep a remote copy of the folder.

    Example:
        >>> from trainbus import Monitor, RunFolder
        >>> run = RunFolder("runs/first", best=Monitor("val/acc", "max"), config={"lr": 0.01})
        >>> trainer = trainer.attach(run)
        >>> result = trainer.fit(train_loader, epochs=2, evals=evals, resume=run.latest())
    """

    traits = Traits(fork_safe=True)

    def __init__(
        self,
        folder: StrPath,
        *,
        best: Monitor | Iterable[Monitor] = (),
        config: object = None,
        log_every: Every = Every(steps=10),
        save_every: Every | None = Every(epochs=1),
        keep: int | None = 2,
        keep_every: Every | None = None,
        keep_best: int = 1,
        best_weights_only: bool = False,
        progress: bool = True,
        report: bool = True,
        mirror: str | Mirror | None = None,
        frozen: Literal["each", "once"] = "each",
    ) -> None:
        self.path = resolve(folder)
        if self.path.is_file():
            raise NotADirectoryError(f"RunFolder takes a folder, and {folder} is a file")
        require_cadence("log_every", log_every)
        if save_every is not None:
            require_cadence("save_every", save_every)
        self.outputs = (self.path,)
        self._best, self._report, self._secrets = monitors(best), report, set[str]()
        self._config: dict[str, Any] = masked(_as_mapping(config), self._secrets)
        self._end: dict[str, Any] = {}
        self._uploads_left = 0
        self._mirror = (
            Mirror(os.fspath(mirror)) if isinstance(mirror, str | os.PathLike) else mirror
        )
        if self._mirror:
            self._mirror.folder = self.path
        self._record = LiveRecord(self.path)
        self._stopwatch = timing.Stopwatch(RunStart(0, 0))  # Each attempt gets its own.
        self._checkpoints = Checkpoints(
            self.path / files.CHECKPOINTS,
            every=save_every,
            keep=keep,
            keep_every=keep_every,
            best=self._best,
            keep_best=keep_best,
            best_weights_only=best_weights_only,
            frozen=frozen,
            run_folder=self.path,
        )
        predictions = str(self.path / files.PREDICTIONS).replace("{", "{{").replace("}", "}}")
        self._log = JsonlLog(self.path / files.LOG, every=log_every)
        # The display's bests are saved without it too, so that a resume may turn it on.
        bests = Bests(self._best, expendable=True) if self._best else None
        # They close in this order, so that a signal can end the mirror's last upload.
        parts = [
            StopOnSignal(),
            self._mirror,
            self._checkpoints,
            _Claim(self.path),
            self._log,
            Predictions(predictions + "/{split}-epoch{epoch}-step{step}.json"),
            MediaFiles(self.path / files.MEDIA),
            Inbox(self.path),
            Stalls(self.path, self._record),
            Provenance(self.path, self._record),
            ConfigChanges(self.path, self._config) if self._config else None,
            Progress(best=self._best) if progress else bests,
        ]
        self.subscribers = tuple(part for part in parts if part is not None)

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None. A mirror that is ahead is downloaded first."""
        self._restore()
        return self._checkpoints.latest()

    def best(self, name: str | Monitor | None = None) -> Checkpoint | None:
        """The best checkpoint by a metric, or None if there is none yet.

        Args:
            name: The metric, or its monitor. By default, the run's first monitor.
        """
        self._restore()
        return self._checkpoints.best(name)

    def checkpoints(self) -> list[Checkpoint]:
        """All that the run can resume from, oldest first. It reads every file, to verify it."""
        self._restore()
        return self._checkpoints.checkpoints()

    def add_scores(self, scores: Mapping[str, float], step: int | None = None) -> None:
        """Record scores from outside the run's own validation, for `show`, `compare` and the pages.

        Args:
            scores: Metrics by name, such as `trainer.evaluate({"test": ...})` returns.
            step: The step whose weights were scored, as after `trainer.revisit`. The scores are
                then points of a curve, and may be added while another process trains.
        """
        if self._record.is_open:
            raise RuntimeError("add_scores is for after fit. During a run, return Log(scores).")
        if step is not None:
            require_number("step", step, whole=True)
        if int(os.environ.get("RANK", 0)):
            return
        numbers = {name: float(value) for name, value in scores.items()}
        if step is None:
            aio.retry(add_scores, self.path, numbers)
        else:
            aio.retry(add_points, self.path, numbers, int(step))
        if self._report and not Store(self.path / files.CHECKPOINTS).lock.is_taken():
            write_report(self.path)

    @property
    def run_config(self) -> Mapping[str, Any]:
        """The config, which the engine passes on to trackers in `RunStart`."""
        return self._config

    def __repr__(self) -> str:
        return f"RunFolder({str(self.path)!r})"

    def _restore(self) -> None:
        if self._mirror:
            self._mirror.restore(self.path)

    async def on_run_start(self, event: RunStart) -> None:
        """Record this attempt in `run.json`.

        It is `async def` because those run only after every `def` handler has accepted the run.
        So `Checkpoints` has locked the folder by now, and a refused run changes nothing in it.
        """
        if event.rolled_back:
            return
        self._stopwatch, self._saved = timing.Stopwatch(event), asyncio.Event()
        self._first_step = event.step
        record = await aio.run(self._new_record, event)
        await aio.run(self._record.open, record)
        if event.step != event.total_steps:
            with contextlib.suppress(OSError):
                await aio.once(withdraw_report, self.path)
        await publish(timing.AttemptOpened(event.step, event.epoch, record["attempts"][:-1]))
        self._noting = asyncio.create_task(self._note_time())

    async def on_mirror_opened(self, event: MirrorOpened) -> None:
        """The run is not finished until that mirror has its last state."""
        self._uploads_left += 1
        event.listeners.append(self._after_upload)
        if self._report and self._record.is_open:
            with contextlib.suppress(OSError):
                await aio.once(withdraw_report, self.path)

    async def on_changed(self, event: Changed) -> None:
        """A handler may give a change at every step, so those wait for the next note."""
        if event.kind != "refused":
            self._record.add_change(as_dict(event))
            if not event.by_handler:
                await self._add_to_record({})

    async def on_resume_compared(self, event: ResumeCompared) -> None:
        if event.record.parent == (self.path / files.CHECKPOINTS).resolve():
            await self._add_to_record({"verified": event.verdict})

    async def _add_to_record(self, fields: Mapping[str, object]) -> None:
        with contextlib.suppress(OSError):  # The next note writes them.
            await aio.once(self._record.add, fields)

    async def on_snapshot(self, event: Snapshot) -> None:
        """It writes nothing itself, since the next save waits for it."""
        if self._record.is_open:  # With a sharded model, the other ranks get here too.
            self._stopwatch.note(event)
            self._saved.set()

    async def _note_time(self) -> None:
        """A killed attempt cannot say how long it lived, so that is noted as it goes."""
        least, most = NOTE_SECONDS
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(most, max(least, self._stopwatch.seconds / 100))):
                    await self._saved.wait()
            self._saved.clear()
            self._stopwatch.note_row(*self._log._last_row)
            if beat := heartbeat():
                self._stopwatch.silence = beat.phase, beat.seconds
            with contextlib.suppress(OSError):  # The next note makes up for it.
                await aio.once(self._record.note_time, self._stopwatch)
            await asyncio.sleep(least)  # Frequent saves must not each cost a second file.

    def _new_record(self, event: RunStart) -> dict[str, Any]:
        attempts, parents = [], changes.in_parent(event, self.path)
        if not (event.resumed or self._mirror):  # An earlier run's identity is not this one's.
            (self.path / files.CHECKPOINTS / NOTE).unlink(missing_ok=True)
        if event.resumed and not parents and (self.path / files.RECORD).exists():
            try:
                attempts = read_record(self.path)["attempts"]
            except DamagedRecord as error:
                logger.warning("%s. It is set aside, and a new one begins.", error)
        if not attempts:
            for name in (files.RECORD, files.REPORT, files.LATER_SCORES):
                if (self.path / name).exists():
                    set_aside(self.path / name)
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        if version := packages.installed_version():
            versions["trainbus"] = version
        arguments = masked(sys.orig_argv, self._secrets)
        attempt = {
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "step": event.step,
            "command": shlex.join(without(self._secrets, each) for each in arguments),
            "versions": versions,
            "total_steps": event.total_steps,
            "steps_per_epoch": event.steps_per_epoch,
            "config": self._config,
            "time": self._stopwatch.notes(),
        }
        best = [dataclasses.asdict(monitor) for monitor in self._best]
        record = {"format": RECORD_FORMAT, "best": best, "attempts": [*attempts, attempt]}
        for fork in (entry for entry in event.journal if entry.kind == "fork"):
            record["parent"] = {"folder": fork.details.get("parent"), "step": fork.step}
        return record | ({"changes": list(map(as_dict, event.journal))} if event.journal else {})

    def on_run_end(self, event: RunEnd) -> None:
        if not self._record.is_open:
            return
        names = ("step", "epoch", "reason", "final", "failed", "metrics", "waits", "best")
        self._stopwatch.stop(event)
        end = self._end = {name: getattr(event, name) for name in names}
        end |= {"traceback": event.traceback} if event.traceback else {}
        if event.failed and event.reason == "finished":  # A writer has failed after the last step.
            errors = re.findall(r"(?m)^trainbus\.(SinkError: .*)", event.traceback or "")
            end["reason"] = errors[-1] if errors else "an error after the last step"
        try:
            if not event.failed:
                claims.require_own(self.path)
            if self._is_finished() and event.saved and event.step > self._first_step:
                self._require_checkpoint(event.step)
        except (OSError, SinkError) as error:
            self._note_failure(error)
            raise
        finally:
            self._write_end()

    def _is_finished(self) -> bool:
        return (
            status_of_end(*(self._end[key] for key in ("reason", "final", "failed"))) == "finished"
        )

    def _require_checkpoint(self, step: int) -> None:
        if step not in aio.retry(Store(self.path / files.CHECKPOINTS).files, WHOLE):
            raise SinkError(
                f"The last checkpoint, of step {step}, is not in {self.path}. Run the script again "
                "to go on from the one before."
            )

    def _note_failure(self, error: BaseException) -> None:
        if not self._end["failed"]:
            self._end |= {"failed": True, "reason": f"{type(error).__name__}: {error}"}

    def _after_upload(self, error: BaseException | None) -> None:
        self._uploads_left -= 1
        if self._end and (error or self._is_finished()):
            if error:
                self._note_failure(error)
            self._write_end()

    def _write_end(self) -> None:
        """Write the end into `run.json` and the report. "Finished" waits for the mirrors."""
        texts = (key for key in ("reason", "traceback") if key in self._end)
        end = self._end | {key: without(self._secrets, self._end[key]) for key in texts}
        waits = self._uploads_left > 0 and self._is_finished()
        try:
            aio.retry(self._record.end, self._stopwatch.notes(), None if waits else end)
        except OSError as error:
            logger.warning("The run's end is not in %s: %r", self.path / files.RECORD, error)
        is_in_haste = re.search("^Abort|^KeyboardInterrupt|received SIG", end["reason"])
        if self._report and not (waits or is_in_haste or claims.lost_folder(self.path)):
            write_report(self.path, retries=not end["failed"])

    def on_closed(self, event: Closed) -> None:
        if not current_run.after_closed(self._close):  # A mirror may still upload.
            self._close()

    def _close(self) -> None:
        self._record.close()
        self._end, self._uploads_left = {}, 0
        timing.fit_has_ended()


class _Claim:
    """Once `Checkpoints` has locked its folder, this makes the whole run folder the run's own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_run_start(self, event: RunStart) -> None:
        if event.writes and not event.rolled_back:
            claims.claim(self._folder, self._folder / files.CHECKPOINTS)


def _as_mapping(config: object) -> dict[str, Any]:
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    if dataclasses.is_dataclass(config) and not isinstance(config, type):
        try:
            return dataclasses.asdict(config)
        except (TypeError, RecursionError):  # It holds something that cannot be copied, or itself.
            return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if not hasattr(config, "__dict__"):
        raise TypeError(f"config must be a mapping, a dataclass or a namespace; got {config!r:.60}")
    return dict(vars(config))
