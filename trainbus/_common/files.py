"""A run folder's file names, and files that survive a crash."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from trainbus._common import claims
from trainbus._common.platform import fsync

RECORD, LOG, REPORT = "run.json", "log.jsonl", "report.html"
JOURNAL, COMMANDS = "journal.jsonl", "commands"
STACKS, PROFILES = "stacks.txt", "profiles"
COMPARISON, EDITS, LATER_SCORES = "comparison.html", "edits", "scores.jsonl"
CHECKPOINTS, PREDICTIONS, MEDIA = "checkpoints", "predictions", "media"
LOCK = ".lock"
"""The lock file in a folder of checkpoints."""
STEPS = ".steps"
"""The record of the steps, in a folder of checkpoints."""
OWNER = ".run-folder"
"""In a folder of checkpoints that a run folder links to. It holds the run folder's path."""


StrPath = str | os.PathLike[str]
PARTIAL = ".partial"


def resolve(path: StrPath) -> Path:
    """Make a path absolute, so that a later chdir cannot move a run's files."""
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is not a local path. Write locally, and attach Mirror(url).")
    return Path(path).expanduser().resolve()


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a path beside `path` to write. On success it replaces `path`, whole and durably.

    The data is synced before the rename, and the folder after it. So whenever the power fails,
    `path` is either the whole old file or the whole new one.
    """
    claims.require_own(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        yield partial
        claims.require_own(path)
        fsync(partial)
        partial.replace(path)
    finally:
        if not claims.lost_folder(path):
            partial.unlink(missing_ok=True)
    fsync(path.parent)


def atomic_write(path: Path, data: bytes) -> None:
    """Replace `path` with `data`, whole and durably."""
    with atomic_path(path) as partial:
        partial.write_bytes(data)


def atomic_copy(source: Path, path: Path) -> None:
    with atomic_path(path) as partial:
        shutil.copyfile(source, partial)


def name_of_run(path: str) -> str:
    """The path that names a run. For a plug-in's `trainbus` folder, that is its parent."""
    above, name = os.path.split(path)
    return above if above and name in ("trainbus", "_trainbus") else path


def short_name_of_run(folder: Path) -> str:
    named = Path(name_of_run(str(folder)))
    return "/".join(named.parts[-2:]) if named.match("version_*") else named.name


def set_aside(path: Path) -> Path:
    """Rename a file to `<name>.old`, or `.old2` and so on. Nothing in trainbus deletes those."""
    claims.require_own(path)
    names = (f"{path.name}.old{n if n > 1 else ''}" for n in itertools.count(1))
    return path.rename(next(new for name in names if not (new := path.with_name(name)).exists()))
