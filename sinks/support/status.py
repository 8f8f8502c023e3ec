"""The one rule for how a run has ended."""

from typing import Literal

Status = Literal["failed", "diverged", "finished", "stopped"]


def status_of_end(reason: str, final: bool, failed: bool) -> Status:
    """The arguments are those fields of `RunEnd`."""
    if failed:
        return "failed"
    if reason.startswith("diverged"):
        return "diverged"
    return "finished" if final else "stopped"
