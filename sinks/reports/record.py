"""A run folder's `run.json`: reading it, and keeping the live attempt's entry up to date."""

import contextlib
import json
import threading
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainbus._common import claims
from trainbus._common.files import LATER_SCORES, RECORD, STACKS, atomic_write
from trainbus._common.masking import masked, masked_change, masked_command
from trainbus._common.text import to_json
from trainbus.sinks.reports.record_shape import RECORD_SHAPE, misfit
from trainbus.sinks.support.status import status_of_end

if TYPE_CHECKING:  # It needs torch, which a command to a live run does without.
    from trainbus.sinks.support.timing import Stopwatch

Record = dict[str, Any]
RECORD_FORMAT = 1
FROZEN_SECONDS = 120.0
"""A live attempt notes its time at least every 30 s, unless none of its threads can run."""


class DamagedRecord(ValueError):
    """`run.json` is not what a `RunFolder` wrote."""


def read_record(folder: Path) -> Record:
    if not (folder / RECORD).is_file():
        raise FileNotFoundError(f"{folder} has no {RECORD}. {_hint(folder)}")
    try:
        record: dict[str, Any] = json.loads((folder / RECORD).read_bytes())
        if not (newer := record["format"] > RECORD_FORMAT):
            record["attempts"] = list(map(_migrated, record["attempts"]))
            _check(record)
            _mask(record)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedRecord(f"{folder / RECORD} is damaged ({error!r})") from error
    if newer:
        raise ValueError(
            f"{folder / RECORD} has the newer format {record['format']}. Upgrade trainbus."
        )
    return record


def _check(record: Record) -> None:
    if place := misfit(record, RECORD_SHAPE) or (not record["attempts"] and "/attempts"):
        raise ValueError(f"{place} is missing or has another type")
    for entry in record.get("changes", ()):
        if entry["kind"] == "rollback" and not isinstance(entry["details"]["first"], int):
            raise ValueError("a roll-back has no first step")


def _mask(record: Record) -> None:
    """Releases up to 0.3 stored secrets as they were given."""
    for attempt in record["attempts"]:
        attempt["command"] = masked_command(attempt["command"])
        attempt["config"], end = masked(attempt["config"]), attempt.get("end", {})
        end |= {key: masked(end[key]) for key in ("reason", "traceback") if key in end}
    for entry in record.get("changes", ()):
        entry["text"] = masked_change(entry["text"]) if entry["kind"] == "config" else entry["text"]


def _migrated(attempt: Mapping[str, Any]) -> dict[str, Any]:
    """An attempt with all of today's notes of time. No other code knows what a release lacked.

    Release 0.1 noted only the waits at an attempt's end, and 0.2 only the times of its saves.
    """
    notes = attempt.get("time") or {
        "start_up": 0.0,
        "began": datetime.fromisoformat(attempt["started"]).timestamp(),
        "seconds": sum(attempt["end"]["waits"].values()) if attempt.get("end") else 0.0,
        "saves": [],
        "waits": {},
    }
    if (end := attempt.get("end")) and end.get("ruined") and not end["failed"]:
        # Up to release 0.3, NaN weights could end a run under another reason.
        reason = "diverged: " + end["reason"].removeprefix("diverged: ")
        attempt = {**attempt, "end": {**end, "reason": reason}}
    clock = [[step, seconds] for step, seconds, _ in notes["saves"]]
    removable = {"command": "", "versions": {}, "config": {}}  # As before a folder is shared.
    missing = {key: empty for key, empty in removable.items() if attempt.get(key) is None}
    return {**attempt, **missing, "time": {"clock": clock, "loading": "other", **notes}}


def _hint(folder: Path) -> str:
    if not folder.exists():
        return "It does not exist."
    if above := next((each for each in folder.parents if (each / RECORD).is_file()), None):
        return f"The run's folder is {above}."
    if count := len(list(folder.glob(f"*/{RECORD}"))):
        return f"It holds {count} run folders. Name one, or use `trainbus compare`."
    return "Name a folder that RunFolder wrote."


def status_of(record: Record, live: bool) -> tuple[str, str]:
    """The last attempt's status: in one word, and in full."""
    attempt = record["attempts"][-1]
    if end := attempt.get("end"):
        reason = end["reason"]
        status = status_of_end(reason, end["final"], end["failed"])
        return status, reason if reason.startswith(status) else f"{status} ({reason})"
    if attempt.get("uploading"):  # The end goes on record once the mirror has the last state.
        if live:
            return "live", "live (its last upload to the mirror is under way)"
        return "failed", "failed (its last upload to the mirror was cut short)"
    stall, notes = attempt.get("stall"), attempt["time"]
    if not live:
        cause = f" (it had stalled, waiting for {stall['waiting_for']})" if stall else ""
        return "crashed", f"crashed{cause}"
    if stall:
        since, cause = stall["since"], f"waiting for {stall['waiting_for']}; see {STACKS}"
    elif time.time() - (since := notes["began"] + notes["seconds"]) > FROZEN_SECONDS:
        cause = "and its process is suspended, or stuck in a call that holds the interpreter"
    else:
        return "live", "live"
    seconds = timedelta(seconds=round(max(time.time() - since, 0)))
    return "stalled", f"stalled for {seconds}, {cause}"


def attempts_that_trained(record: Record) -> list[dict[str, Any]]:
    """One that made no step, as when it found the run over, has trained nothing with its config."""
    return [x for x in record["attempts"] if (x.get("end") or {}).get("step") != x["step"]]


def add_scores(folder: Path, scores: Mapping[str, float]) -> None:
    record = read_record(folder)
    record["scores"] = {**record.get("scores", {}), **scores}
    _write_record(folder, record)


def add_points(folder: Path, scores: Mapping[str, float], step: int) -> None:
    """They have a file of their own, since a live run writes `run.json` anew."""
    read_record(folder)
    with (folder / LATER_SCORES).open("ab") as file:
        file.write(b"\n" + to_json({"step": step, "scores": scores}))  # It ends any torn line.


def read_points(folder: Path) -> dict[str, dict[int, float]]:
    """What `add_points` has recorded, by name and step. Of two values, the later counts."""
    points: dict[str, dict[int, float]] = {}
    with contextlib.suppress(FileNotFoundError):
        for line in (folder / LATER_SCORES).read_bytes().splitlines():
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                row = json.loads(line)
                for name, value in row["scores"].items():
                    points.setdefault(name, {})[int(row["step"])] = float(value)
    return points


def _write_record(folder: Path, record: Record) -> None:
    atomic_write(folder / RECORD, to_json(record, indent=1) + b"\n")


class LiveRecord:
    """Writes `run.json` during an attempt. Any thread may call it.

    A resume's verdict may come before the attempt is opened, and then waits for `open`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._record: dict[str, Any] | None = None
        self._added: dict[str, object] = {}
        self._changes: dict[int, Mapping[str, Any]] = {}

    @property
    def is_open(self) -> bool:
        return self._record is not None

    def open(self, record: dict[str, Any]) -> None:
        """Write a record whose last attempt is the live one."""
        self._record = record
        self._changes = {entry["number"]: entry for entry in record.get("changes", ())}
        self.add({})

    def add(self, fields: Mapping[str, object]) -> None:
        """Set keys of the live attempt."""
        with self._lock:
            self._added.update(fields)
            self._write()

    def end(self, notes: Mapping[str, object], end: Mapping[str, object] | None) -> None:
        """Put the attempt's end on record. With None, only its last upload is left to do."""
        with self._lock:
            self._added["time"] = notes
            self._added |= {"uploading": True} if end is None else {"end": end}
            if end is not None and self._record and self._added.pop("uploading", None):
                self._record["attempts"][-1].pop("uploading", None)
            self._write()

    def add_change(self, entry: Mapping[str, Any]) -> None:
        """It is in the file after the next write."""
        with self._lock:
            self._changes[entry["number"]] = entry
            for number in entry.get("replaces", ()):
                self._changes.pop(number, None)

    def note_time(self, stopwatch: "Stopwatch") -> None:
        """Bring the live attempt's `time` up to date. A call that comes after its end is void."""
        with self._lock:
            if self.is_open and "end" not in self._added:
                self._added["time"] = stopwatch.notes()
                self._write()

    def _write(self) -> None:
        if (record := self._record) is not None:
            record["attempts"][-1].update(self._added)
            record |= {"changes": list(self._changes.values())} if self._changes else {}
            moved = claims.lost_folder(self._folder) and claims.moved_to(self._folder)
            _write_record(moved or self._folder, record)

    def close(self) -> None:
        self._record, self._added = None, {}
