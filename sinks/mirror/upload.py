"""One attempt's uploads: what may be sent, in which order, and what may then be deleted."""

import contextlib
import os
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from trainbus._checkpoint import frozen
from trainbus._checkpoint.checkpoint import Checkpoint, ranking_of
from trainbus._common import claims
from trainbus._common.files import PARTIAL
from trainbus.engine import RunStart
from trainbus.sinks.checkpoints.ranking import ranked_steps
from trainbus.sinks.checkpoints.store import is_checkpoint
from trainbus.sinks.mirror import local
from trainbus.sinks.mirror.local import Note, version, versions
from trainbus.sinks.mirror.manifest import (
    IDENTITY,
    SET_ASIDE,
    Listing,
    Manifest,
    newest_step,
    owner_of,
    resumable,
    step_of,
)
from trainbus.sinks.mirror.remote import Remote


class Withheld(Exception):
    """This attempt may not change the mirror. The message completes "The mirror URL …"."""


class AnotherRun(Withheld):
    def __init__(self) -> None:
        super().__init__("holds another run, so this one is not mirrored. Choose another URL.")


class Uploader:
    """Uploads in rounds, one thread at a time. Each round starts from the mirror's manifest."""

    def __init__(self, remote: Remote, start: RunStart, folder: Path | None, first: bool) -> None:
        self._remote, self._start, self._folder, self._first = remote, start, folder, first
        self._token, self._claimed = secrets.token_hex(8), False
        self._manifest, self._strays = Manifest(), set[str]()
        self._note, self._homes = Note(""), list[Path]()
        self._looked_at: Listing = {}
        self.local_step = self.remote_step = -1

    @property
    def root(self) -> Path:
        return local.root_of(self._start.outputs, self._folder)

    def _list(self) -> tuple[Listing, dict[str, Path]]:
        listing, paths = local.list_files(self._start.outputs, self.root)
        self.local_step = newest_step(listing)
        return listing, paths

    def has_new_checkpoint(self) -> bool:
        return _checkpoints(self._list()[0]) != self._looked_at

    def _identify(self) -> None:
        """Settle which run this is, and whether it has been taken back to an earlier step."""
        start, homes = self._start, local.homes_among(self._start.outputs)
        aside = local.set_aside_in(homes)
        if start.resumed and any(is_checkpoint(p) for home in homes for p in home.iterdir()):
            note = Note.read(homes)
            later = [p for p in aside if aside[p] > start.step and p.name not in note.set_aside]
            if any(map(local.is_whole, later)):
                note.rewound, note.known = max(time.time_ns(), note.rewound + 1), set()
            note.rewound += start.rolled_back  # It is the latest, even if this clock is behind.
            for entry in start.journal:
                if entry.kind == "rollback":
                    note.rewound = max(note.rewound, int(entry.time * 1e9))
        else:
            note = Note(secrets.token_hex(16), first_at=str(self._remote) if self._first else "")
        note.set_aside, note.checked = {path.name for path in aside}, 0.0
        note.write(homes)
        self._note, self._homes = note, homes

    def claim(self) -> None:
        """Become the mirror's one writer, or raise `Withheld`."""
        for output in self._start.outputs:
            claims.require_own(output)
        if not self._note.run:
            self._identify()
        found, note = Manifest.read(self._remote), self._note
        taken, self._manifest = bool(resumable(found.files)), found
        self.remote_step = newest_step(note.whole(found))
        if found.writer == self._token:
            return
        if (
            taken
            and self._start.resumed
            and not self._claimed
            and note.first_at == str(self._remote)
        ):
            note.run, note.first_at = found.run, ""
        if found.run != note.run and (taken or (self._claimed and found.writer)):
            note.first_at = ""
            note.write(self._homes)
            raise AnotherRun
        lead = note.lead_of(found, newest_step(self._list()[0]))
        if lead > 0:
            raise Withheld(
                f"is ahead of this run, at step {self.remote_step}, and is left as it is for now. "
                "To go on from there, start again with resume=run.latest()."
            )
        if lead == 0 and self._claimed and found.writer:
            raise Withheld("is being written by another copy of this run. Stop one of the two.")
        if note.run == "unknown" and not taken:
            note.run = secrets.token_hex(16)
        note.write(self._homes)
        sizes = self._remote.sizes(skip=SET_ASIDE)
        note.damaged |= versions({n: v for n, v in found.files.items() if sizes.get(n, -1) < v[0]})
        unlisted = sizes.keys() - found.files.keys()
        self._strays = set(filter(_is_saved, unlisted)) if found.run == note.run else set()
        for name in unlisted:
            if name.startswith(".") and name.endswith(PARTIAL):
                self._remote.remove(name)
        rewound = found.rewound if taken else note.rewound
        self._manifest = replace(found, run=note.run, writer=self._token, rewound=rewound)
        self._manifest.write(self._remote)
        self._claimed = True
        self._write_identity()

    def _write_identity(self) -> None:
        replace(self._manifest, files={}, writer="").write(self._remote, IDENTITY)

    def _check_claim(self) -> None:
        if Manifest.read(self._remote).writer != self._token:
            raise Withheld("has been taken over by another run, or another copy of this one.")

    def upload(self, everything: bool) -> None:
        """Send the newest checkpoint with its logs and bests, and then the older ones.

        A newer checkpoint ends the round, unless it is to send `everything`.
        """
        self.claim()
        with contextlib.ExitStack() as stack:
            listing, paths, pinned = self._pin(stack)
            held = self._manifest.files
            sent, note = self._note.whole(self._manifest), self._note
            if note.lead_of(self._manifest, newest_step(listing)) > 0:
                raise Withheld(f"is ahead of this run, at step {self.remote_step}.")
            kept = {name: stamp for name, stamp in listing.items() if sent.get(name) == stamp}
            self._set_aside([name for name in held if name not in kept], newest_step(listing))
            note.known = (note.known & versions(held)) | versions(listing)
            note.write(self._homes)
            logs = [name for name in listing if name not in kept and not _is_saved(name)]
            # Logs go first, so that they always reach the listed checkpoints. After a rewind they
            # have become shorter, and for the same reason go last.
            rewinding = note.rewound != self._manifest.rewound
            for name in [*pinned, *logs] if rewinding else [*logs, *pinned]:
                if self._send(name, paths[name], pinned.get(name)):
                    kept[name] = listing[name]
            self._commit(kept)
        for head in sorted(filter(_is_head, listing.keys() - kept), key=step_of, reverse=True):
            if not everything and self.has_new_checkpoint():
                return
            names = _files_of([head], listing)
            if all(self._send(name, paths[name]) for name in names):
                self._commit(self._manifest.files | {name: listing[name] for name in names})
        if everything and self.remote_step < self.local_step:
            raise OSError(f"step {self.local_step} lacks a file here, and could not be sent")

    def _pin(
        self, stack: contextlib.ExitStack
    ) -> tuple[Listing, dict[str, Path], dict[str, BinaryIO]]:
        """Open the newest checkpoint, its bests, and the shared files that are still to be sent.

        An open file can be read after it is pruned.
        """
        sent = self._note.whole(self._manifest)
        while True:
            found, paths = self._list()
            try:
                before = _with_shared_files(found, paths, sent)
                unsent = [name for name in before if sent.get(name) != before[name]]
                shared, unsent = [*filter(frozen.is_shared, unsent)], [*filter(_is_head, unsent)]
                newest = {Path(name).parent: name for name in resumable(before)}.values()
                steps = set(map(step_of, newest))
                if any(step_of(name) not in steps for name in unsent):
                    for name in newest:
                        steps |= ranked_steps(ranking_of(Checkpoint.read(paths[name])))
                names = _files_of([name for name in unsent if step_of(name) in steps], before)
                pinned: dict[str, BinaryIO] = {
                    name: stack.enter_context(paths[name].open("rb")) for name in [*shared, *names]
                }
            except FileNotFoundError:
                if _checkpoints(self._list()[0]) == _checkpoints(found):
                    raise
            else:
                listing, now = self._list()
                if _checkpoints(listing) == _checkpoints(found):
                    self._looked_at = _checkpoints(listing)
                    logs = {name: at for name, at in listing.items() if not _is_saved(name)}
                    saved = {name: at for name, at in before.items() if _is_saved(name)}
                    return logs | saved, paths | now, pinned
            stack.close()

    def _set_aside(self, losers: Sequence[str], step: int) -> None:
        """Keep a copy of each file that will be removed, unless this folder superseded it."""
        held, note = self._manifest.files, self._note
        for name in losers:
            if version(name, held) not in note.known or step_of(name) > step:
                self._remote.copy(name, f"{SET_ASIDE}/{self._token}-{held[name][1]}/{name}")
                note.known.add(version(name, held))

    def _send(self, name: str, path: Path, pinned: BinaryIO | None = None) -> bool:
        """Returns False if the file is gone."""
        claims.require_own(path)
        try:
            file = pinned or path.open("rb")
        except FileNotFoundError:
            return False
        with file:
            self._remote.write(name, file, os.fstat(file.fileno()).st_size, self._check_claim)
        return True

    def _commit(self, files: Listing) -> None:
        """List the files, and only then delete the checkpoints that are no longer listed."""
        old, note, step = self._manifest, self._note, newest_step(files)
        new = replace(old, files=files, rewound=note.rewound, rooted=self.root == self._folder)
        if new != old:
            self._check_claim()
            new.write(self._remote)
            self._manifest, self.remote_step = new, step
            if new.rewound != old.rewound:
                self._write_identity()
        retired = {name for name in self._strays if step_of(name) <= step}
        self._strays -= retired
        for name in (retired | set(filter(_is_saved, old.files))) - files.keys():
            self._remote.remove(name)
        note.damaged, note.first_at = set(), note.first_at if step < 0 else ""
        note.write(self._homes)


def _is_head(name: str) -> bool:
    return is_checkpoint(Path(name))


def _is_saved(name: str) -> bool:
    """Whether a file is part of one checkpoint, or of several."""
    return bool(owner_of(name)) or frozen.is_shared(name)


def _with_shared_files(listing: Listing, paths: dict[str, Path], sent: Listing) -> Listing:
    """The listing with just the shared files that its checkpoints need.

    If a shared file is lost or damaged here, the mirror's copy is listed instead, so that it stays.
    If there is no such copy, the checkpoints that need the file are left out.
    """
    users: dict[str, list[str]] = {}
    for head in filter(_is_head, listing):
        for file in frozen.needed_by(paths[head]):
            users.setdefault(Path(head).with_name(file).as_posix(), []).append(head)
    files = {name: stamp for name, stamp in listing.items() if not frozen.is_shared(name)}
    for name, heads in users.items():
        if name in listing and (listing[name] == sent.get(name) or frozen.is_whole(paths[name])):
            files[name] = listing[name]
        elif name in sent:
            files[name] = sent[name]
        else:
            files = {each: stamp for each, stamp in files.items() if owner_of(each) not in heads}
    return files


def _checkpoints(listing: Listing) -> Listing:
    return {name: stamp for name, stamp in listing.items() if owner_of(name)}


def _files_of(heads: Sequence[str], listing: Listing) -> list[str]:
    """The files of some checkpoints, with the shards first."""
    return sorted((name for name in listing if owner_of(name) in heads), key=_is_head)
