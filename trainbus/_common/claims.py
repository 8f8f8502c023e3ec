"""Keeps a run from touching the path of its folder, once the folder is no longer there.

A lock moves with its folder, so another run may have taken the path.
"""

import contextlib
import os
from pathlib import Path

from trainbus._common.current_run import after_closed

_claims: dict[Path, dict[Path, int]] = {}
"""For each folder of a live run, the folders that must stay in place, with open descriptors."""


class FolderLost(OSError):
    """A live run's folder was moved, deleted or replaced."""


def claim(folder: Path, *inner: Path) -> None:
    """Claim a folder until the run ends. It is lost if it, or an `inner` folder, goes away."""

    def release() -> None:
        if _claims.get(folder) is held:
            del _claims[folder]
        for descriptor in held.values():
            os.close(descriptor)

    with contextlib.suppress(PermissionError):  # Windows opens no folder, and moves none in use.
        held = _claims[folder] = {each: os.open(each, os.O_RDONLY) for each in (folder, *inner)}
        if not after_closed(release):
            release()


def lost_folder(path: Path) -> Path | None:
    """The outermost lost folder that `path` is in, if there is one."""
    for folder, held in sorted(_claims.copy().items()):
        is_inside = f"{path}{os.sep}".startswith(f"{folder}{os.sep}")
        if is_inside and not all(_is_at(*each) for each in held.items()):
            return folder
    return None


def require_own(path: Path) -> None:
    """Raise `FolderLost` if `path` is in a folder that its run has lost."""
    if folder := lost_folder(path):
        what = f"moved to {moved}" if (moved := moved_to(folder)) else "deleted or replaced"
        raise FolderLost(
            f"{folder} was {what} while the run was writing to it. The run ends here, and leaves "
            "that path alone. Stop a run before you move or delete its folder."
        )


def moved_to(folder: Path) -> Path | None:
    """Where a claimed folder is now, if it was moved. Only Linux can tell."""
    with contextlib.suppress(OSError, KeyError):
        descriptor = _claims[folder][folder]
        now = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        return now if now != folder and _is_at(now, descriptor) else None
    return None


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except (FileNotFoundError, NotADirectoryError):
        return False
