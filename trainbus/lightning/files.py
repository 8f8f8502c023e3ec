"""Which `.ckpt` file a job goes on from, and in which run folder."""

import contextlib
import warnings
import zipfile
from pathlib import Path
from typing import Any

from trainbus import RunFolder
from trainbus._plugins.run import files_of, notes_of, runs_in
from trainbus.lightning import old_runs
from trainbus.sinks.reports.record import DamagedRecord, read_record

INTERIM = "last-interim.ckpt"
"""Where trainbus saves by itself. Lightning's `ckpt_path="last"` finds a file of this name too."""


def savers_of(trainer: Any) -> list[Any]:
    return [each for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", None)]


def local(path: object) -> Path | None:
    return None if path is None or "://" in str(path) else Path(str(path)).absolute()


def home_of(trainer: Any) -> Path:
    """The local directory that holds the run folder. All ranks must call this."""
    return next(
        filter(None, map(local, (trainer.log_dir, trainer.default_root_dir, ".")))
    ).resolve()


def is_whole(path: Path) -> bool:
    if path.is_dir():  # A sharded checkpoint, whose last file is one of these.
        return any((path / name).exists() for name in ("meta.pt", "zero_to_fp32.py"))
    return zipfile.is_zipfile(path)


def newest(trainer: Any, home: Path, own: Path | None, found: object) -> Path | None:
    """The job's newest whole checkpoint. `found` is the one that Lightning takes for the last."""
    places = {place for each in savers_of(trainer) if (place := local(each.dirpath))}
    files = {each: 0 for place in places if not own for each in place.glob("last*.ckpt")}
    if found and local(found) and not own:
        files[Path(str(found)).absolute()] = 0
    # By default a logger takes a new version in each process, and the checkpoints move with it.
    moves = home.match("version_*") and all(each.is_relative_to(home) for each in places)
    folders = [own] if own else runs_in(home, *home.parent.glob("version_*"))
    job = type(trainer.lightning_module).__name__
    for number, folder in enumerate(folders):
        latest = RunFolder(folder).latest()
        is_next = not number and (moves or not places) and _is_unfinished(folder)
        is_ours = bool(own) or (is_next and notes_of(latest).get("job", job) == job)
        if latest and old_runs.is_old(latest):
            files |= old_runs.as_file(latest, local(found), places, is_ours, INTERIM)
        files |= {k: v for k, v in files_of(folder).items() if is_ours or k.parent in places}
    for path in sorted(
        files, key=lambda each: (each.stat().st_mtime_ns, files[each]), reverse=True
    ):
        if is_whole(path):
            return path
        warnings.warn(f"{path} is not whole, so the run goes on from an earlier one.", stacklevel=1)
    return None


def _is_unfinished(folder: Path) -> bool:
    with contextlib.suppress(OSError, DamagedRecord):
        end = read_record(folder)["attempts"][-1].get("end")
        return not end or end["failed"] or not end["final"]
    return False
