"""The usual subscribers in one, around one folder."""

import dataclasses
import platform
import shlex
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

import torch

from engine import Every, RunEnd, RunStart
from sinks.checkpoints.checkpoint import Checkpoint
from sinks.checkpoints.saver import Checkpoints
from sinks.control.monitor import Monitor, monitors
from sinks.control.stopping import StopOnSignal
from sinks.logs.jsonl import JsonlLog
from sinks.logs.progress import Progress
from sinks.mirror import Mirror
from sinks.reports import summary
from sinks.reports.html_report import write_report
from sinks.reports.predictions import Predictions
from sinks.support import checks
from sinks.support.files import StrPath, committed, resolve, set_aside
from sinks.support.text import to_json


class RunFolder:
    """`Progress`, `JsonlLog`, `Checkpoints`, `Predictions` and `StopOnSignal`, and a `Mirror` if
    `mirror` is one or a URL.

    It records `config` (a mapping, dataclass or argparse namespace), the versions and the command
    line in `run.json`. After the last step, on the training thread, it renders `report.html`.
    """

    def __init__(
        self,
        folder: StrPath,
        *,
        best: Monitor | Iterable[Monitor] = (),
        config: Any = None,
        log_every: Every = Every(steps=10),
        save_every: Every | None = Every(epochs=1),
        keep: int | None = 2,
        keep_best: int = 1,
        best_weights_only: bool = False,
        progress: bool = True,
        report: bool = True,
        mirror: str | Mirror | None = None,
    ) -> None:
        self.path = resolve(folder)
        if self.path.is_file():
            raise NotADirectoryError(f"RunFolder takes a folder, and {folder} is a file")
        self.outputs = (self.path,)
        self._best, self._config, self._report = monitors(best), _as_mapping(config), report
        self._mirror = Mirror(mirror) if isinstance(mirror, str) else mirror
        self._record: dict[str, Any] | None = None
        self._checkpoints = Checkpoints(
            self.path / summary.CHECKPOINTS,
            every=None if save_every is None else checks.cadence("save_every", save_every),
            keep=keep,
            best=self._best,
            keep_best=keep_best,
            best_weights_only=best_weights_only,
        )
        predictions = str(self.path / summary.PREDICTIONS).replace("{", "{{").replace("}", "}}")
        parts = [
            self._checkpoints,
            JsonlLog(self.path / summary.LOG, every=checks.cadence("log_every", log_every)),
            Predictions(predictions + "/{split}-epoch{epoch}-step{step}.json"),
            StopOnSignal(),
            Progress(best=self._best) if progress else None,
            self._mirror,
        ]
        self.subscribers = tuple(part for part in parts if part is not None)

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None. An empty folder is first filled from the mirror."""
        self._restore()
        return self._checkpoints.latest()

    def best(self, name: str | Monitor | None = None) -> Checkpoint | None:
        """The best checkpoint by a metric. With only one monitor, the name can be left out."""
        self._restore()
        return self._checkpoints.best(name)

    def _restore(self) -> None:
        if self._mirror:
            self._mirror.restore(self.path)

    async def on_run_start(self, event: RunStart) -> None:
        # In the background, so only after Checkpoints has accepted and locked the folder.
        from importlib import metadata

        if event.resumed and (self.path / summary.RECORD).exists():
            attempts = summary.read_record(self.path)["attempts"]
        else:
            attempts = []
            for name in (summary.RECORD, summary.REPORT):
                if (self.path / name).exists():
                    set_aside(self.path / name)
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        for found in metadata.distributions(name="trainbus"):
            versions["trainbus"] = found.version
        attempts.append(
            {
                "started": datetime.now().astimezone().isoformat(timespec="seconds"),
                "step": event.step,
                "command": shlex.join(sys.orig_argv),
                "versions": versions,
                "config": self._config,
            }
        )
        best = [dataclasses.asdict(each) for each in self._best]
        self._record = {"format": summary.RECORD_FORMAT, "best": best, "attempts": attempts}
        self._write(self._record)

    def on_run_end(self, event: RunEnd) -> None:
        record, self._record = self._record, None
        if record is None:
            return
        names = ("step", "epoch", "reason", "final", "failed", "metrics", "waits")
        record["attempts"][-1]["end"] = {name: getattr(event, name) for name in names}
        self._write(record)
        if self._report and not event.failed:
            write_report(self.path)

    def _write(self, record: dict[str, Any]) -> None:
        with committed(self.path / summary.RECORD) as partial:
            partial.write_bytes(to_json(record, _describe, indent=1) + b"\n")


def _as_mapping(config: Any) -> dict[str, Any]:
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    if dataclasses.is_dataclass(config) and not isinstance(config, type):
        return dataclasses.asdict(config)
    if not hasattr(config, "__dict__"):
        raise TypeError(f"config must be a mapping, a dataclass or a namespace; got {config!r:.60}")
    return dict(vars(config))


def _describe(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
