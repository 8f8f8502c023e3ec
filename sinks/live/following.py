"""Keeps up with all runs under a folder, for the server. It writes nothing."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trainbus._common import files
from trainbus.sinks.reports.comparison import runs_below
from trainbus.sinks.reports.curves import LogTail
from trainbus.sinks.reports.page_data import Json, damaged_entry, entry_of
from trainbus.sinks.reports.record import read_record
from trainbus.sinks.reports.summary import Summary, summarise

LOOK_SECONDS = 0.3
SEARCH_SHARE = 0.1
"""Of the time, at most this share goes to searching a large tree for new runs."""
IDLE_SECONDS = 10.0
"""With no reader for so long, it stops looking, and so takes nothing from training."""
LATE_SECONDS, MOST_ROUNDS = 3.0, 4
"""A read that takes so long is reported, and another round goes on with the other runs."""
WATCHED = (files.RECORD, files.LOG, files.LATER_SCORES, files.MEDIA, files.PREDICTIONS)


@dataclass(eq=False)
class Followed:
    folder: Path
    name: str
    number: int
    """Its colour, and its key in requests."""
    tail: LogTail
    stamps: object = None
    summary: Summary | None = None
    entry: Json = field(default_factory=dict)

    def look(self) -> Json | None:
        """Its entry, if anything has changed. A run that was found dead is not asked again until
        its files change, so the lock is left alone when a resume needs it."""
        stamps = [_stamp(self.folder / name) for name in WATCHED]
        is_same, self.stamps = stamps == self.stamps, stamps
        if is_same and not (self.summary and self.summary.is_live):
            return None
        try:
            self.summary = summarise(self.folder, self.tail)
            entry = entry_of(self.summary)
        except Exception as error:  # Whatever is wrong with this run, the others go on.
            self.summary, entry = None, damaged_entry(error)
            if getattr(error, "errno", None):  # The disk's trouble may pass.
                self.stamps, is_same = None, True
        return None if is_same and entry["words"] == self.entry.get("words") else entry


class Runs:
    """One thread calls `follow`. Any may call the rest."""

    def __init__(self, top: Path) -> None:
        self._top, self._numbers = top, itertools.count()
        self._by_folder: dict[Path, Followed] = {}
        self._version, self._search_at, self._has_searched = 0, 0.0, False
        self._asked_at, self._wanted = time.monotonic(), threading.Event()
        self._reading: dict[Followed | None, float] = {}
        """Since when each run is being read. None stands for the search for runs."""
        self._lock = threading.Lock()

    def follow(self) -> None:
        """Look at all runs, round after round. A huge log or a stuck disk holds only one round."""
        rounds: list[threading.Thread] = []
        while True:
            if len(rounds := [each for each in rounds if each.is_alive()]) < MOST_ROUNDS:
                rounds.append(threading.Thread(target=self._look_at_all, daemon=True))
                rounds[-1].start()
                rounds[-1].join(LATE_SECONDS)
            time.sleep(LOOK_SECONDS)
            self._wanted.clear()
            if time.monotonic() - self._asked_at > IDLE_SECONDS:
                self._wanted.wait()

    def _look_at_all(self) -> None:
        with self._turn_at(None) as is_free:
            if is_free and (began := time.monotonic()) >= self._search_at:
                self._search()
                self._search_at = began + (time.monotonic() - began) / SEARCH_SHARE
        for run in self._by_folder.values():
            with self._turn_at(run) as is_free:
                if is_free and (entry := run.look()):
                    with self._lock:
                        self._version += 1
                        known = {"name": run.name, "number": run.number, "version": self._version}
                        run.entry = entry | known

    @contextlib.contextmanager
    def _turn_at(self, run: Followed | None) -> Iterator[bool]:
        """Gives whether the run is free to read. An earlier round may still be reading it."""
        with self._lock:
            is_free = run not in self._reading
            self._reading.setdefault(run, time.monotonic())
        try:
            yield is_free
        finally:
            if is_free:
                with self._lock:
                    del self._reading[run]

    def _search(self) -> None:
        folders, known = runs_below(self._top), dict(self._by_folder)
        for folder in sorted((each for each in folders if each not in known), key=_began):
            below = os.path.relpath(folder, self._top)
            name = files.short_name_of_run(folder) if below == "." else files.name_of_run(below)
            known[folder] = Followed(folder, name, next(self._numbers), LogTail(folder / files.LOG))
        with self._lock:
            self._version += len(known) != len(folders)
            self._by_folder = {folder: known[folder] for folder in folders}
            self._has_searched = True

    def news(self, since: int) -> Json:
        """The runs' names, and the entries that are newer than an earlier answer's version."""
        now = self._asked_at = time.monotonic()
        self._wanted.set()
        with self._lock:
            entries = [run.entry for run in self._by_folder.values() if run.entry]
            late = (run for run, began in self._reading.items() if now - began > LATE_SECONDS)
            return {
                "version": self._version,
                "reading": not self._has_searched or len(entries) < len(self._by_folder),
                "late": [run.name if run else "the list of runs" for run in late],
                "names": [each["name"] for each in entries],
                "changed": [each for each in entries if each["version"] > since],
            }

    def summaries(self) -> dict[int, Summary]:
        return {run.number: found for run in self._by_folder.values() if (found := run.summary)}


def _stamp(path: Path) -> object:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _began(folder: Path) -> str:
    try:
        return str(read_record(folder)["attempts"][0]["started"])
    except (OSError, ValueError):
        return "~"
