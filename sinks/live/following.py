"""Keeps up with all runs under a folder, for the server. It writes nothing."""

import itertools
import os
import secrets
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from trainbus._common.files import LOG, MEDIA, PREDICTIONS, RECORD, name_of_run, short_name_of_run
from trainbus.sinks.reports.comparison import runs_below
from trainbus.sinks.reports.curves import LogTail
from trainbus.sinks.reports.page_data import UNREADABLE, Json, damaged_entry, entry_of
from trainbus.sinks.reports.record import read_record
from trainbus.sinks.reports.summary import Summary, summarise

LOOK_SECONDS = 0.3
SEARCH_SHARE = 0.1
"""Of the time, at most this share goes to searching a large tree for new runs."""
IDLE_SECONDS = 10.0
"""With no reader for so long, it stops looking, and so takes nothing from training."""


@dataclass
class Followed:
    folder: Path
    number: int
    """Its colour, and its key in requests."""
    tail: LogTail
    stamps: object = None
    summary: Summary | None = None
    entry: Json = field(default_factory=dict)

    def look(self) -> Json | None:
        """Its entry, if anything has changed. A run that was found dead is not asked again until
        its files change, so the lock is left alone when a resume needs it."""
        stamps = [_stamp(self.folder / name) for name in (RECORD, LOG, MEDIA, PREDICTIONS)]
        is_same, self.stamps = stamps == self.stamps, stamps
        if is_same and not (self.summary and self.summary.is_live):
            return None
        try:
            self.summary = summarise(self.folder, self.tail)
            entry = entry_of(self.summary)
        except UNREADABLE as error:
            self.summary, entry = None, damaged_entry(error)
            if getattr(error, "errno", None):  # The disk's trouble may pass.
                self.stamps, is_same = None, True
        return None if is_same and entry["words"] == self.entry.get("words") else entry


class Runs:
    """One thread calls `follow`. Any may call the rest."""

    def __init__(self, top: Path) -> None:
        self._top, self._numbers = top, itertools.count()
        self._by_folder: dict[Path, Followed] = {}
        self._boot, self._version, self._is_reading = secrets.token_hex(4), 0, True
        self._asked_at, self._wanted = time.monotonic(), threading.Event()
        self._lock = threading.Lock()

    def follow(self) -> None:
        search_at = 0.0
        while True:
            if (began := time.monotonic()) >= search_at:
                self._search()
                search_at = began + (time.monotonic() - began) / SEARCH_SHARE
            for run in self._by_folder.values():
                if entry := run.look():
                    name = os.path.relpath(run.folder, self._top)
                    with self._lock:
                        self._version += 1
                        known = {"number": run.number, "version": self._version}
                        run.entry = (
                            entry
                            | known
                            | {
                                "name": short_name_of_run(self._top)
                                if name == "."
                                else name_of_run(name)
                            }
                        )
            with self._lock:
                self._version, self._is_reading = self._version + self._is_reading, False
            time.sleep(LOOK_SECONDS)
            self._wanted.clear()
            if time.monotonic() - self._asked_at > IDLE_SECONDS:
                self._wanted.wait()

    def _search(self) -> None:
        folders, known = runs_below(self._top), dict(self._by_folder)
        for folder in sorted((each for each in folders if each not in known), key=_began):
            known[folder] = Followed(folder, next(self._numbers), LogTail(folder / LOG))
        with self._lock:
            self._version += len(known) != len(folders)
            self._by_folder = {folder: known[folder] for folder in folders}

    def news(self, since: str) -> Json:
        """The runs' names, and the entries that are newer than an earlier answer's version."""
        self._asked_at = time.monotonic()
        self._wanted.set()
        boot, _, seen = since.partition("-")
        after = int(seen) if boot == self._boot else 0
        with self._lock:
            entries = [run.entry for run in self._by_folder.values() if run.entry]
            return {
                "version": f"{self._boot}-{self._version}",
                "reading": self._is_reading,
                "names": [each["name"] for each in entries],
                "changed": [each for each in entries if each["version"] > after],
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
    except UNREADABLE:
        return "~"
