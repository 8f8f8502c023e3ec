"""The one rule for how a run has ended."""

from typing import Literal

Status = Literal["failed", "diverged", "finished", "stopped"]


def status_of_end(reason: str, final: bool, failed: bool) -> Status:
    """A run's status, from these three fields of its `RunEnd`."""
    if failed:
        return "failed"
    if reason.startswith("diverged"):
        return "diverged"
    return "finished" if final else "stopped"
