"""Bringing a local folder up to date with its mirror.

Files are fetched into a staging folder and verified there. A plan is written last, and only then is
anything moved. After a kill, the next call carries out the plan, or starts again if there is none.
"""

import contextlib
import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

from trainbus._checkpoint import frozen
from trainbus._checkpoint.checkpoint import DamagedCheckpoint
from trainbus._common import aio
from trainbus._common.files import CHECKPOINTS, JOURNAL, LOCK, STEPS, atomic_write, set_aside
from trainbus._common.platform import Lock, fsync, is_locked
from trainbus.sinks.checkpoints.store import is_checkpoint
from trainbus.sinks.mirror import local
from trainbus.sinks.mirror.local import STAGING, Note, versions
from trainbus.sinks.mirror.manifest import (
    OUTSIDE,
    Manifest,
    newest_step,
    owner_of,
    resumable,
    step_of,
)
from trainbus.sinks.mirror.remote import BLOCK, Remote
from trainbus.sinks.support.console import logger

PLAN = ".plan.json"
PATIENCE_SECONDS = 30.0
RANKS_AGREE_SECONDS = 60.0
TRIES = 3


def restore(remote: Remote, folder: Path) -> bool:
    """Restore a folder. Returns True if neither the folder nor the mirror has a checkpoint."""
    return aio.retry(_restore, remote, folder)


def _restore(remote: Remote, folder: Path) -> bool:
    with Lock(folder / ".restore.lock", 24 * 3600):  # Every rank may ask at once.
        _install(folder)
        listing, paths = local.list_files([folder], folder)
        homes = sorted({paths[name].parent for name in resumable(listing)})
        if any(is_locked(home / LOCK) for home in homes):
            return False
        # The first rank's answer holds for the others, even if the mirror changes in between.
        ranked = int(os.environ.get("WORLD_SIZE", 1)) > 1
        if ranked and 0 <= time.time() - Note.read(homes).checked < RANKS_AGREE_SECONDS:
            return False
        try:
            for _ in range(TRIES):
                manifest = remote.wait_for(
                    lambda: aio.retry(Manifest.read, remote), PATIENCE_SECONDS
                )
                if not resumable(manifest.files):
                    return not homes
                if aio.retry(_stage, remote, folder, manifest):
                    break
            else:
                raise OSError(f"The mirror {remote} keeps changing. Stop the run that writes it.")
        except Exception as error:  # Each file system has errors of its own.
            shutil.rmtree(folder / STAGING, ignore_errors=True)
            if not homes:
                raise
            logger.warning(
                "The mirror %s cannot be read, so the local checkpoints are used: %s",
                *(remote, remote.describe(error)),
            )
        homes = _install(folder) or homes
        if ranked:
            replace(Note.read(homes), checked=time.time()).write(homes)
        return False


def _stage(remote: Remote, folder: Path, manifest: Manifest) -> bool:
    return _Download(remote, folder, manifest).stage()


class _Download:
    def __init__(self, remote: Remote, folder: Path, manifest: Manifest) -> None:
        self._remote, self._folder, self._manifest = remote, folder, manifest
        self._staging, self._prefix = folder / STAGING, _prefix(manifest, folder)
        self._files = {
            name: stamp
            for name, stamp in manifest.files.items()
            if name.startswith(self._prefix) and not name.startswith(f"{OUTSIDE}/")
        }
        self._homes = sorted({self._path(name).parent for name in resumable(self._files)})
        listing, _ = local.list_files([folder], folder)
        self._local = {self._prefix + name: stamp for name, stamp in listing.items()}
        self._saves = [n for n in self._local if owner_of(n) and self._home(n) in self._homes]
        self._note = Note.read(self._homes)

    def _path(self, name: str, root: Path | None = None) -> Path:
        return (root or self._folder) / name.removeprefix(self._prefix)

    def _home(self, name: str) -> Path:
        return self._path(owner_of(name) or name).parent

    def stage(self) -> bool:
        """Fetch what the folder lacks. Returns False if the mirror changed in the meantime."""
        manifest, note, remote = self._manifest, self._note, self._remote
        saves = resumable(self._saves)
        if not saves:
            note = self._note = Note(manifest.run)
        elif note.run != manifest.run and note.first_at != str(remote):
            logger.warning("The mirror %s holds another run. Nothing is taken from it.", remote)
            return True
        step = next((step_of(n) for n in reversed(saves) if local.is_whole(self._path(n))), -1)
        lead = note.lead_of(manifest, step) if step >= 0 else 1
        news = versions(note.whole(manifest)) & versions(self._files) - note.known
        if lead < 0 or (lead == 0 and not (manifest.writer and news - versions(self._local))):
            return True

        lost = self._fetch()
        if lost and Manifest.read(remote) != manifest:
            return False
        whole = [n for n in self._files if n not in lost and owner_of(n) not in lost]
        if not resumable(whole) and step < 0:
            raise DamagedCheckpoint(
                f"The mirror {remote} has no whole checkpoint: {', '.join(sorted(lost))} are "
                "missing or damaged. Restore a copy, or choose another URL to start afresh."
            )
        if lost:
            logger.warning(
                "Missing or damaged in the mirror %s: %s", remote, ", ".join(sorted(lost))
            )
        note.run, note.first_at = manifest.run, ""
        note.damaged = versions({n: self._files[n] for n in self._files.keys() - whole})
        if step >= 0 and note.lead_of(manifest, step) < 0:
            shutil.rmtree(self._staging, ignore_errors=True)
            note.write(self._homes)
            return True
        if 0 <= step != newest_step(whole):
            logger.warning(
                "The mirror %s is ahead of %s. Its step %d takes the place of step %d.",
                *(remote, self._folder, newest_step(whole), step),
            )
        note.rewound, note.known = manifest.rewound, versions(self._files)
        self._write_plan(whole, ahead=lead > 0)
        return True

    def _fetch(self) -> set[str]:
        """Download the files. Returns the names of those that are missing or damaged.

        The shared files come first, to verify the checkpoints. The newest checkpoint comes next,
        before a live run prunes it.
        """
        groups: dict[str, list[str]] = {}
        for name in sorted(self._files, key=step_of, reverse=True):
            if not frozen.is_shared(name):
                groups.setdefault(owner_of(name) or name, []).append(name)
        shutil.rmtree(self._staging, ignore_errors=True)
        lost = {name for name in self._files if frozen.is_shared(name) and not self._share(name)}
        for head, names in groups.items():
            saved = is_checkpoint(Path(head))
            unchanged = all(self._local.get(name) == self._files[name] for name in names)
            if unchanged and (not saved or local.is_whole(self._path(head))):
                continue
            arrived = all(map(self._download, names))
            if not arrived or (saved and not local.is_whole(self._path(head, self._staging))):
                lost.add(head)
        return lost

    def _share(self, name: str) -> bool:
        """Stage a shared file, from this folder if it can. Returns False if the mirror's is bad."""
        own, staged = self._path(name), self._path(name, self._staging)
        have_it = frozen.is_whole(own)
        same = have_it and self._local.get(name) == self._files[name]
        if not same and self._download(name) and frozen.is_whole(staged):
            return True
        if have_it:
            staged.parent.mkdir(parents=True, exist_ok=True)
            staged.unlink(missing_ok=True)
            try:
                staged.hardlink_to(own)
            except OSError:  # Some file systems have no links.
                shutil.copy2(own, staged)
                fsync(staged)
        return same

    def _download(self, name: str) -> bool:
        """Returns False if the mirror does not have the file."""
        path, (size, changed) = self._path(name, self._staging), self._files[name]
        try:
            self._remote.download(name, path)
        except FileNotFoundError:
            path.unlink(missing_ok=True)
            return False
        fsync(path)
        if path.stat().st_size == size and changed:  # So that it is not sent back.
            with contextlib.suppress(PermissionError):
                os.utime(path, ns=(changed, changed))
        elif path.stat().st_size < size and not (owner_of(name) or frozen.is_shared(name)):
            logger.warning("%s is cut short in the mirror %s.", name, self._remote)
        return True

    def _write_plan(self, whole: list[str], ahead: bool) -> None:
        order = sorted(whole, key=lambda name: (step_of(name), is_checkpoint(Path(name))))
        losers = {self._path(name) for name in self._saves if name not in whole}
        losers = {path if is_checkpoint(path) else path.parent for path in losers}
        for name in (name for name in self._local if ahead and Path(name).name == JOURNAL):
            # The run went on elsewhere without the changes that only this journal has.
            own, new = self._path(name), self._path(name, self._staging)
            same = self._local[name] == self._files.get(name)
            if not (same or (new.exists() and _starts_with(new, own))):
                losers.add(own)
        plan = {
            "changed": any(map(self._has_new_entries, whole)),
            "losers": [str(path.relative_to(self._folder)) for path in sorted(losers)],
            "files": [name.removeprefix(self._prefix) for name in order],
            "homes": [str(home.relative_to(self._folder)) for home in self._homes],
            "note": self._note.plain(),
        }
        atomic_write(self._staging / PLAN, json.dumps(plan).encode())

    def _has_new_entries(self, name: str) -> bool:
        """Whether this is a journal that tells of a change which this folder has not seen."""
        own, new = self._path(name), self._path(name, self._staging)
        is_fetched = own.name == JOURNAL and new.exists()
        return is_fetched and not (own.exists() and _starts_with(own, new))


def _prefix(manifest: Manifest, folder: Path) -> str:
    """Where the run's folder is, in a mirror whose names start at a folder above it."""
    home = Path(resumable(manifest.files)[-1]).parent
    above = home.parent.parts
    if manifest.rooted or home.name != CHECKPOINTS or folder.parts[-len(above) :] != above:
        return ""
    return f"{home.parent.as_posix()}/"


def _install(folder: Path) -> list[Path]:
    """Carry out the plan, if there is one. Returns the folders of the checkpoints."""
    staging, homes = folder / STAGING, []
    if (staging / PLAN).exists():
        plan = json.loads((staging / PLAN).read_bytes())
        for name in plan["losers"]:
            if (folder / name).exists():
                set_aside(folder / name)
        for name in plan["files"]:
            if (staging / name).exists():
                _replace(folder / name, staging / name, plan.get("changed", False))
        homes, note = [folder / name for name in plan["homes"]], Note.parse(plan["note"])
        note.set_aside = {path.name for path in local.set_aside_in(homes)}
        note.write(homes)
        (staging / PLAN).unlink()
    shutil.rmtree(staging, ignore_errors=True)
    return homes


def _replace(path: Path, new: Path, run_has_changed: bool) -> None:
    """Put a fetched file in place. Of two logs where one continues the other, keep the longer.

    After a roll-back or a command elsewhere, the mirror's log wins even if the local log is longer.
    """
    if path.exists() and not (path.name == STEPS or path.samefile(new) or _starts_with(new, path)):
        is_log = not (owner_of(str(path)) or frozen.is_shared(path))
        if is_log and not run_has_changed and _starts_with(path, new):
            return
        set_aside(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    new.replace(path)
    fsync(path.parent)


def _starts_with(path: Path, start: Path) -> bool:
    with path.open("rb") as whole, start.open("rb") as part:
        while block := part.read(BLOCK):
            if whole.read(len(block)) != block:
                return False
    return True
