"""A folder of checkpoints: naming, committing, finding and deleting them."""

import contextlib
import math
import os
import re
import shutil
import warnings
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.distributed import ProcessGroup

from trainbus._checkpoint import archive, frozen, shards
from trainbus._checkpoint.checkpoint import Checkpoint, DamagedCheckpoint, ranking_of
from trainbus._checkpoint.shards import gather
from trainbus._common import aio, claims
from trainbus._common.files import LOCK, PARTIAL, atomic_copy, set_aside
from trainbus._common.platform import RunLock
from trainbus.sinks.support.console import logger

WHOLE, WEIGHTS = "step", "best"
"""The two kinds of file, by their names' first word: the whole state, and the weights alone."""
_STEM = rf"({WHOLE}|{WEIGHTS})-(\d{{8,}})"
_FILE = re.compile(rf"{_STEM}\.pt")
_SHARDS = re.compile(rf"{_STEM}\.[0-9a-f]{{8}}\.shards")
_UNFINISHED = re.compile(rf"\.({_STEM}\.pt|{frozen.NAME}){re.escape(PARTIAL)}")
_SHARED = re.compile(frozen.NAME)


def is_checkpoint(path: Path) -> bool:
    return _FILE.fullmatch(path.name) is not None


def checkpoint_of(path: Path) -> Path | None:
    """The checkpoint that a file is, or holds shards of."""
    if shard := _SHARDS.fullmatch(path.parent.name):
        return path.parent.with_name(f"{shard[1]}-{shard[2]}.pt")
    return path if is_checkpoint(path) else None


class Store:
    """A folder of checkpoints. Any process may read it, but changing it needs `lock`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lock = RunLock(folder / LOCK)

    def files(self, kind: str) -> dict[int, Path]:
        """The committed files of one kind, by step, newest first."""
        found = {int(m[2]): path for path, m in self._matching(_FILE) if m[1] == kind}
        return dict(sorted(found.items(), reverse=True))

    def path_of(self, kind: str, step: int) -> Path:
        return self.folder / f"{kind}-{step:08d}.pt"

    def shared_files(self) -> list[Path]:
        return sorted(path for path, _ in self._matching(_SHARED))

    def _matching(self, pattern: re.Pattern[str]) -> list[tuple[Path, re.Match[str]]]:
        claims.require_own(self.folder)
        names = os.listdir(self.folder) if self.folder.exists() else ()
        return [(self.folder / match[0], match) for match in map(pattern.fullmatch, names) if match]

    def holds(self, step: int, source: Path | None) -> bool:
        """Whether a resume from `source`, at this step, is from a checkpoint in this folder."""
        return step in self.files(WHOLE) and (source is None or source.parent == self.folder)

    def latest(self, before: float = math.inf) -> Checkpoint | None:
        """The newest checkpoint that is not damaged."""
        while True:
            try:
                files = self.files(WHOLE)
                return self._first_whole(files[step] for step in files if step < before)
            except FileNotFoundError as error:  # A live run deleted it, so a newer one exists.
                if error.filename and Path(error.filename).is_symlink():  # A dead link stays.
                    raise

    def all_whole(self) -> list[Checkpoint]:
        found = []
        for path in reversed(self.files(WHOLE).values()):
            try:
                found.append(Checkpoint.read(path))
            except (DamagedCheckpoint, FileNotFoundError) as error:
                if path.exists():  # Otherwise a live run has pruned it.
                    warnings.warn(f"{error}. It is left out.", stacklevel=4)
        return found

    def best(self, name: str | None) -> Checkpoint | None:
        """The best checkpoint by the ranking in the latest one.

        A live run may commit a new best and delete the old one while this reads. If the file is
        gone and that may be the cause, it starts again from the new latest checkpoint.
        """
        while (latest := self.latest()) is not None:
            names = list(ranking_of(latest))
            if not names or name not in (None, *names):
                raise ValueError(f"Asked for the best by {name!r}, but this run ranks by {names}")
            paths = self.files(WHOLE) | self.files(WEIGHTS)
            steps = [step for step, _ in ranking_of(latest)[name or names[0]]]
            try:
                found = self._first_whole(paths[step] for step in steps if step in paths)
            except FileNotFoundError:
                continue
            if found or max(paths, default=0) == latest.step or not self.lock.is_taken():
                return found
        return None

    def _first_whole(self, paths: Iterable[Path]) -> Checkpoint | None:
        damage = []
        for path in paths:
            try:
                found = Checkpoint.read(path)
            except DamagedCheckpoint as error:
                if not path.exists():
                    raise FileNotFoundError(path) from error
                damage.append(str(error))
            else:
                if damage:
                    warnings.warn(f"{'; '.join(damage)}. Using {path.name} instead.", stacklevel=4)
                return found
        if damage:
            raise DamagedCheckpoint(
                f"{'; '.join(damage)}. There is no other to fall back on. Restore a copy, or move "
                f"{self.folder} away to start afresh."
            )
        return None

    def commit(
        self, kind: str, contents: Mapping[str, Any], shard_group: ProcessGroup | None
    ) -> None:
        """Write a checkpoint. With a `shard_group`, every rank calls this, and one rank commits.

        Without a group, the call is safe to repeat. With a group, it retries its last part itself.
        """
        path = self.path_of(kind, contents["step"])
        if shard_group is None:
            try:
                self._write(path, contents)
            except OSError:
                self._rescue(path, contents)
                raise
            return
        # Only the holder of the lock can tell, and no rank may write without the others.
        if any(gather(claims.lost_folder(path) is not None, shard_group)):
            claims.require_own(path)
            raise claims.FolderLost(f"{self.folder} was moved or deleted while the run was live.")
        aio.retry(self._write, path, shards.write(path, contents, shard_group))

    def _rescue(self, path: Path, contents: Mapping[str, Any]) -> None:
        """If the folder was moved or deleted, save in its new place or nearby, and raise."""
        if lost := claims.lost_folder(path):
            moved = claims.moved_to(self.folder)
            rescued = moved / path.name if moved else Path(f"{lost}-{os.getpid()}-{path.name}")
            is_whole = moved or "frozen" not in contents  # Shared files went with the folder.
            if is_whole and rescued.parent.exists() and not claims.lost_folder(rescued):
                archive.write(rescued, contents)
                logger.warning("%s is gone, so this checkpoint is saved as %s.", lost, rescued)
            claims.require_own(path)

    def _write(self, path: Path, contents: Mapping[str, Any]) -> None:
        if not self.lock.held:
            return
        replaces = path.exists()
        archive.write(path, contents)
        if replaces or "shards" in contents:
            self._drop_shards(path, but=shards.folder_of(path, contents))

    def copy_from(self, other: "Store", steps: Collection[int]) -> None:
        """Copy another folder's checkpoints of these steps, each after the files that it needs."""
        theirs = other.files(WHOLE) | other.files(WEIGHTS)
        for step in (theirs.keys() & steps) - self.files(WHOLE).keys():
            path = theirs[step]
            with contextlib.suppress(FileNotFoundError):  # That run is live, and has pruned it.
                parts = [other.folder / name for name in frozen.needed_by(path)]
                for file in (*parts, *other.folder.glob(f"{path.stem}.*.shards/*"), path):
                    if not (copy := self.folder / file.relative_to(other.folder)).exists():
                        atomic_copy(file, copy)

    def drop_after(self, step: int) -> None:
        for kind in (WHOLE, WEIGHTS):
            self.delete(path for later, path in self.files(kind).items() if later > step)

    def delete(self, checkpoints: Iterable[Path]) -> None:
        for path in checkpoints:
            path.unlink(missing_ok=True)  # Before its shards, so no kill leaves it without them.
            self._drop_shards(path)

    def prune_shared(self) -> None:
        """Delete the shared files that no checkpoint, `.old` file or copy in this folder needs."""
        unused = {path.name for path in self.shared_files()}
        for path in sorted(self.folder.glob("*.pt*"), reverse=True) if unused else ():
            if unused and path.is_file():
                unused -= frozen.needed_by(path)
        for name in unused:
            (self.folder / name).unlink(missing_ok=True)

    def _drop_shards(self, path: Path, but: Path | None = None) -> None:
        for folder, match in self._matching(_SHARDS):
            if folder != but and path.stem == f"{match[1]}-{match[2]}":
                shutil.rmtree(folder, ignore_errors=True)  # NFS keeps a file that is open.

    def clear_after(self, step: int) -> None:
        """Remove what a kill left behind, and move aside checkpoints later than `step`."""
        for path, _ in self._matching(_UNFINISHED):
            path.unlink()
        for folder, match in self._matching(_SHARDS):
            if not folder.with_name(f"{match[1]}-{match[2]}.pt").exists():
                shutil.rmtree(folder, ignore_errors=True)
            elif int(match[2]) > step:
                set_aside(folder)
        for path, match in self._matching(_FILE):
            if int(match[2]) > step:
                warnings.warn(
                    f"{path.name} is later than step {step}, where this run starts. "
                    f"It is kept as {set_aside(path).name}.",
                    stacklevel=2,
                )
