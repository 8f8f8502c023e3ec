"""The journal's file: one line of JSON for each thing that has been done to the run."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine import Change, Changed, RunStart
from sinks.checkpoints.store import Store
from sinks.support import aio
from sinks.support.console import say
from sinks.support.files import atomic_write, set_aside
from sinks.support.layout import RECORD
from sinks.support.text import printable, to_json

_FIELDS = {"number": int, "step": int, "epoch": int, "kind": str, "text": str, "details": dict}


class Journal:
    """Stores the entries, and prints each new one. The file is replaced whole, so none is torn."""

    _fork_safe = True

    def __init__(self, path: Path, store: Store, run_folder: Path | None = None) -> None:
        """Only a run with a `run_folder` can be a fork."""
        self._path, self._store, self._run_folder = path, store, run_folder
        self._continues = False

    def read_journal(self, step: int, source: Path | None) -> Sequence[Changed | Change]:
        self._continues = aio.retry(self._store.holds, step, source)
        if not self._continues and source and self._run_folder:
            above = source.parent.parent
            parent = above if (above / RECORD).is_file() else source.parent
            if parent != self._run_folder:
                places = {"parent": parent, "checkpoint": source, "folder": self._run_folder}
                details = {name: str(place) for name, place in places.items()}
                return [Change("fork", f"forked from {parent}", details)]
        return aio.retry(_read, self._path) if self._continues else []

    def write_journal(self, entries: Sequence[Changed]) -> None:
        lines = b"".join(to_json(as_dict(entry)) + b"\n" for entry in entries)
        aio.retry(atomic_write, self._path, lines)

    async def on_run_start(self, event: RunStart) -> None:
        if not (event.rolled_back or (event.resumed and self._continues)):
            await aio.run(lambda: self._path.exists() and set_aside(self._path))
        rates = [x for x in event.journal if x.kind == "lr" and not event.rolled_back]
        last = max((x for x in rates if x not in event.pending), key=_order, default=None)
        if last and (factor := last.details["factor"]) != 1:
            say(f"Since step {last.step:,}, every rate is {factor:g} times the script's.")
        for entry in (x for x in rates if x in event.pending):
            say(f"Step {entry.step:,} will repeat a change: {printable(entry.text)}.")

    async def on_changed(self, event: Changed) -> None:
        say(f"Step {event.step:,}: {printable(event.text)}.")


def _order(entry: Changed) -> tuple[int, int]:
    return entry.step, entry.number


def as_dict(entry: Changed) -> dict[str, Any]:
    return {name: getattr(entry, name) for name in (*_FIELDS, "time")}


def _read(path: Path) -> list[Changed]:
    entries = []
    lines = path.read_bytes().splitlines() if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            entries += [_entry(json.loads(line))] if line.strip() else []
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"The journal {path} is damaged in line {number} ({error!r}). Nothing was changed. "
                f"Mend or delete that line; `changes` in {RECORD} has a copy of each. Or move the "
                "file away, and the changes since the last checkpoint are not repeated."
            ) from error
    return entries


def _entry(fields: dict[str, Any]) -> Changed:
    if wrong := [name for name, kind in _FIELDS.items() if type(fields[name]) is not kind]:
        raise TypeError(f"{wrong[0]} is {fields[wrong[0]]!r:.40}")
    entry = Changed(**{name: fields[name] for name in _FIELDS}, time=float(fields["time"]))
    details = entry.details
    if entry.kind == "lr" and not 0 <= details["factor"] < math.inf:
        raise ValueError(f"the factor is {details['factor']}")
    if entry.kind == "rollback" and not 1 <= int(details["first"]) <= int(details["last"]):
        raise ValueError("the steps are out of order")
    if entry.kind == "settings" and not all(type(details[k]) is list for k in ("edits", "new")):
        raise ValueError("the edits are no list")
    return entry
