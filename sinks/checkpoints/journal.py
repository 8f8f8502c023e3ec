"""The journal's file: one line of JSON for each thing that has been done to the run."""

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainbus._checkpoint.checkpoint import Checkpoint
from trainbus._common import aio
from trainbus._common.files import JOURNAL, OWNER, RECORD, atomic_write, set_aside
from trainbus._common.masking import masked_change
from trainbus._common.text import printable, to_json
from trainbus.engine import Change, Changed, RunStart, Traits
from trainbus.sinks.checkpoints.store import Store
from trainbus.sinks.support.appending import AppendFile
from trainbus.sinks.support.console import logger, say

_FIELDS = {"number": int, "step": int, "epoch": int, "details": dict}


class JournalFile:
    """Stores the journal for a `Checkpoints`, and prints each new entry.

    It is a subscriber of its own, so that no entry has to wait for a checkpoint to be written.
    """

    def __init__(self, checkpoints: Path, run_folder: Path | None) -> None:
        """Only a run with a `run_folder` can be a fork."""
        self.traits = Traits(fork_safe=True, store=self)
        self._store, self._run_folder = Store(checkpoints), run_folder
        self._file = AppendFile((run_folder or checkpoints) / JOURNAL)
        self._lines: list[bytes] = []
        """Every line that this `fit` has written, kept in case the file is replaced meanwhile."""
        self._continues = False

    def checkpoint_before(self, step: int) -> Checkpoint | None:
        return aio.retry(self._store.latest, step)

    def read_journal(self, step: int, source: Path | None) -> Sequence[Changed | Change]:
        self._continues = aio.retry(self._store.holds, step, source)
        if self._continues:
            return aio.retry(_read, self._file.path)
        if (folder := self._run_folder) is None:
            return []
        if source is None:
            fork = Change("fork", "forked from a checkpoint's contents")
            return [] if (folder / RECORD).exists() else [fork]
        parent = aio.retry(_run_folder_of, source)
        details = {"parent": str(parent), "checkpoint": str(source), "folder": str(folder)}
        return [] if parent == folder else [Change("fork", f"forked from {parent}", details)]

    def whole_journal(self) -> Sequence[Changed]:
        return aio.retry(_read, self._file.path)

    def add_to_journal(self, entries: Sequence[Changed]) -> None:
        lines = [to_json(as_dict(entry)) + b"\n" for entry in entries]
        may_append = bool(self._lines)

        def write() -> None:
            nonlocal may_append
            appends, may_append = may_append and self._file.is_intact(), False
            if appends:
                self._file.append(b"".join(lines))
                self._file.sync()
            else:  # Also after an error, when it is unknown how much was appended.
                atomic_write(self._file.path, b"".join(self._lines + lines))
                self._file.adopt()

        aio.retry(write)
        self._lines += lines

    async def on_run_start(self, event: RunStart) -> None:
        if event.rolled_back:
            return
        self._lines, path = [], self._file.path
        if not (event.resumed and self._continues):
            await aio.run(lambda: path.exists() and set_aside(path))
        pending = [x for x in event.pending if x.kind == "lr"]
        done = [x for x in event.journal if x.kind == "lr" and x not in pending]
        last = max(done, key=lambda entry: (entry.step, entry.number), default=None)
        if last and (factor := last.details["factor"]) != 1:
            say(f"Since step {last.step:,}, every rate is {factor:g} times the script's.")
        for entry in pending:
            say(f"Step {entry.step:,} will repeat a change: {printable(entry.text)}.")

    async def on_changed(self, event: Changed) -> None:
        say(f"Step {event.step:,}: {printable(event.text)}.")


def _run_folder_of(checkpoint: Path) -> Path:
    """The run folder that a checkpoint belongs to, or else the checkpoint's own folder."""
    note = checkpoint.with_name(OWNER)
    folder = Path(os.fsdecode(note.read_bytes())) if note.exists() else checkpoint.parent.parent
    return folder if (folder / RECORD).is_file() else checkpoint.parent


def as_dict(entry: Changed) -> dict[str, Any]:
    names = ("number", "step", "epoch", "kind", "text", "details", "time")
    optional = {"by_handler": entry.by_handler, "replaces": entry.replaces}
    if entry.kind == "config":
        entry = dataclasses.replace(entry, text=masked_change(entry.text))
    return {name: getattr(entry, name) for name in names} | {k: v for k, v in optional.items() if v}


def _read(path: Path) -> list[Changed]:
    entries = []
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            entries += [_entry(json.loads(line))] if line.strip() else []
        except (ValueError, LookupError, TypeError) as error:
            # The first line is written atomically. Only a later line can be cut short by a kill.
            if number > 1 and not line.endswith(b"\n"):
                logger.warning("The last line of %s was cut short, and is left out.", path)
                break
            raise ValueError(
                f"The journal {path} is damaged in line {number} ({error!r}). Nothing was changed. "
                f"Mend or delete that line; `changes` in {RECORD} has a copy of each. Or move the "
                "file away, and the changes since the last checkpoint are not repeated."
            ) from error
    return entries


def _entry(fields: dict[str, Any]) -> Changed:
    if wrong := [name for name, kind in _FIELDS.items() if type(fields[name]) is not kind]:
        raise TypeError(f"{wrong[0]} is {fields[wrong[0]]!r:.40}")
    entry = Changed(
        **{name: fields[name] for name in _FIELDS},
        kind=str(fields["kind"]),
        text=str(fields["text"]),
        time=float(fields["time"]),
        by_handler=bool(fields.get("by_handler")),
        replaces=tuple(map(int, fields.get("replaces", ()))),
    )
    details = entry.details
    if entry.kind == "lr" and not 0 <= details["factor"] < math.inf:
        raise ValueError(f"the factor is {details['factor']}")
    if entry.kind == "rollback" and not 1 <= int(details["first"]) <= int(details["last"]):
        raise ValueError("the steps are out of order")
    if entry.kind == "settings" and not all(type(details[k]) is list for k in ("edits", "new")):
        raise ValueError("the edits are not a list")
    return entry
