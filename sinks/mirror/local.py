"""The mirror's view of the local disk: the run's files, and its note beside the checkpoints."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainbus._checkpoint.checkpoint import Checkpoint, DamagedCheckpoint
from trainbus._common import claims
from trainbus._common.files import COMMANDS, LOCK, RECORD, STEPS, atomic_write
from trainbus.sinks.checkpoints.store import checkpoint_of, is_checkpoint
from trainbus.sinks.mirror.manifest import (
    OUTSIDE,
    Listing,
    Manifest,
    derived_id,
    newest_step,
    step_of,
)

NOTE, STAGING = ".mirror.json", ".download"
_SET_ASIDE = re.compile(r"\.old\d*$")


def versions(files: Listing) -> set[str]:
    return {version(name, files) for name in files}


def version(name: str, files: Listing) -> str:
    """A key that tells a file from other files that have had its name."""
    return f"{name} {files[name][0]} {files[name][1]}"


@dataclass
class Note:
    """Which run a folder of checkpoints belongs to, and what it has in common with the mirror."""

    run: str
    rewound: int = 0
    known: set[str] = field(default_factory=set)
    """The versions that this folder has sent or fetched. Only those may be deleted or replaced."""
    damaged: set[str] = field(default_factory=set)
    """The versions that the mirror lists and does not have whole."""
    set_aside: set[str] = field(default_factory=set)
    """The local checkpoints that had been set aside when the last attempt started."""
    first_at: str = ""
    """The URL at which the run started afresh, until it has a checkpoint there. If the run is
    killed before that, its job starts afresh on the next machine, and both count as one run.
    """
    checked: float = 0.0
    """When a rank last asked the mirror, unless the run has started since."""

    @classmethod
    def read(cls, homes: Sequence[Path]) -> "Note":
        for home in homes:
            with contextlib.suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
                return cls.parse(json.loads((home / NOTE).read_bytes()))
        record = None
        for home in homes[:1]:
            with contextlib.suppress(FileNotFoundError):
                record = (home.parent / RECORD).read_bytes()
        return cls(derived_id(record))

    @classmethod
    def parse(cls, stored: dict[str, object]) -> "Note":
        note = cls("")
        for name in vars(note).keys() & stored.keys():
            setattr(note, name, type(getattr(note, name))(stored[name]))
        return note

    def plain(self) -> dict[str, object]:
        return {k: sorted(v) if isinstance(v, set) else v for k, v in asdict(self).items()}

    def write(self, homes: Iterable[Path]) -> None:
        data = json.dumps(self.plain()).encode()
        for path in (home / NOTE for home in homes):
            if not path.exists() or path.read_bytes() != data:
                atomic_write(path, data)

    def whole(self, manifest: Manifest) -> Listing:
        files = manifest.files
        return {name: files[name] for name in files if version(name, files) not in self.damaged}

    def lead_of(self, manifest: Manifest, step: int) -> int:
        """1 if the mirror is ahead of a local checkpoint, -1 if it is behind, and 0 if level."""
        there, here = (manifest.rewound, newest_step(self.whole(manifest))), (self.rewound, step)
        return -1 if there[1] < 0 else (there > here) - (there < here)


def is_whole(path: Path) -> bool:
    try:
        Checkpoint.read(path)
    except (DamagedCheckpoint, FileNotFoundError):
        return False
    return True


def set_aside_in(homes: Iterable[Path]) -> dict[Path, int]:
    """The checkpoints that have been set aside, with their steps."""
    paths = [path for home in homes for path in home.glob("*.pt.old*")]
    return {path: step_of(_SET_ASIDE.sub("", path.name)) for path in paths}


def homes_among(outputs: Iterable[Path]) -> list[Path]:
    """The outputs that a `Checkpoints` writes."""
    folders = [output for output in outputs if output.is_dir()]
    return [f for f in folders if any(p.name == LOCK or is_checkpoint(p) for p in f.iterdir())]


def root_of(outputs: Sequence[Path], folder: Path | None) -> Path:
    if folder and any(output.is_relative_to(folder) for output in outputs):
        return folder
    return Path(os.path.commonpath([p.parent if p.is_file() else p for p in outputs]))


def list_files(outputs: Iterable[Path], root: Path) -> tuple[Listing, dict[str, Path]]:
    """The committed files, by their names on the mirror."""
    listing, paths = {}, {}
    for output in outputs:
        claims.require_own(output)
        for path in [output] if output.is_file() else _walk(output):
            owner = checkpoint_of(path)
            if not (owner.exists() if owner else _is_output(path.name)):
                continue
            name = Path(os.path.relpath(path, root)).as_posix()
            if name.startswith("../"):
                name = f"{OUTSIDE}/{name.replace('../', 'up/')}"
            with contextlib.suppress(FileNotFoundError):  # Pruned this moment.
                stat = path.stat()
                listing[name], paths[name] = [stat.st_size, stat.st_mtime_ns], path
    return listing, paths


def _is_output(name: str) -> bool:
    return (name == STEPS or not name.startswith(".")) and not _SET_ASIDE.search(name)


def _walk(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:  # A folder that cannot be read must not look empty.
        if not isinstance(error, FileNotFoundError):
            raise error

    found: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=fail):
        skipped = {STAGING, COMMANDS} if RECORD in names else {STAGING}
        folders[:] = [x for x in folders if x not in skipped and not _SET_ASIDE.search(x)]
        found += [Path(parent, name) for name in sorted(names)]
    return found
