"""`trainbus wait`. It imports no torch."""

import time
from pathlib import Path

from trainbus._common.files import CHECKPOINTS, LOCK, RECORD
from trainbus._common.platform import is_locked
from trainbus._common.text import printable
from trainbus.sinks.live.sender import stall_in
from trainbus.sinks.reports.record import read_record, status_of
from trainbus.sinks.support.console import say

POLL_SECONDS = 0.5
START_SECONDS = 30.0
"""A script that was launched a moment ago has not made its folder yet."""


def wait(folder: Path) -> bool:
    """Returns once the run has let go of its folder, and says whether it finished."""
    lock, was_stalled = folder / CHECKPOINTS / LOCK, False
    deadline = time.monotonic() + START_SECONDS
    while not (folder / RECORD).exists() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    while is_locked(lock):
        if (stall := stall_in(folder)) and not was_stalled:
            say(printable(stall))
        was_stalled = bool(stall)
        time.sleep(POLL_SECONDS)
    status, words = status_of(read_record(folder), live=False)
    say(printable(words))
    return status == "finished"
