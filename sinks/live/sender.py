"""The shell's end of a command to a live run. It imports no torch, so that it is quick.

`inbox.py` is the run's end, and describes the files.
"""

import contextlib
import json
import math
import os
import secrets
import time
from pathlib import Path

from trainbus._common.files import CHECKPOINTS, COMMANDS, LOCK, atomic_write
from trainbus._common.platform import is_locked
from trainbus._common.text import to_json
from trainbus.sinks.reports.record import read_record, status_of

POLL_SECONDS = 0.05
START_SECONDS = 10.0
"""How long to wait for a run that has only just taken its lock."""


def send(
    run_folder: Path, action: str, factor: float | None = None, steps: int | None = None
) -> int:
    """Give a live run a command, and wait until it is carried out and durable. Returns the step."""
    if factor is not None and not 0 <= factor < math.inf:
        raise ValueError(f"The factor must be a finite number, 0 or more; got {factor!r}")
    name = f"{time.time_ns()}-{secrets.token_hex(4)}"  # Commands are read in the order of names.
    lock = run_folder / CHECKPOINTS / LOCK
    if not is_locked(lock):
        read_record(run_folder)
        remedy = " To change its rate, edit the script and resume with apply_changes=True."
        raise ValueError(
            f"The run in {run_folder} is not live, so nothing was sent. `trainbus show` says how "
            f"it ended.{remedy if action == 'lr' else ''}"
        )
    deadline = time.monotonic() + START_SECONDS
    while not (folders := list((run_folder / COMMANDS).glob("*/"))):
        if time.monotonic() > deadline or not is_locked(lock):
            raise ValueError(
                f"The run in {run_folder} takes no commands: it is starting or ending."
            )
        time.sleep(POLL_SECONDS)
    _refuse_if_stalled(run_folder, "Nothing was sent.")
    command, reply = folders[0] / f"{name}.json", folders[0] / f"{name}.reply"
    try:
        atomic_write(command, to_json({"action": action, "factor": factor, "steps": steps}))
        while _is_waiting(command, reply) and is_locked(lock):
            time.sleep(POLL_SECONDS)
            _refuse_if_stalled(run_folder, "If it goes on, it may still carry out the command.")
        if reply.name not in _names_in(reply.parent):
            raise ValueError(
                f"The run in {run_folder} ended before it answered. `trainbus show` lists the "
                "changes that it made, and the command is withdrawn."
            )
        answer = json.loads(reply.read_bytes())
        if answer["problem"]:
            raise ValueError(f"The run answers that {answer['problem']}.")
        while action == "stop" and folders[0].exists() and is_locked(lock):
            time.sleep(POLL_SECONDS)  # So that a resume can follow, here or from the mirror.
        return int(answer["step"])
    finally:
        command.unlink(missing_ok=True)
        reply.unlink(missing_ok=True)
        if not is_locked(lock):
            tidy(folders[0])


def _names_in(folder: Path) -> list[str]:
    """List a folder. Unless it is listed, NFS caches a missing name for up to a minute."""
    with contextlib.suppress(FileNotFoundError):
        return os.listdir(folder)
    return []


def _is_waiting(command: Path, reply: Path) -> bool:
    names = _names_in(command.parent)
    return command.name in names and reply.name not in names


def stall_in(run_folder: Path) -> str | None:
    """For a run that holds its lock: how long it has been stalled and why, if it is."""
    with contextlib.suppress(OSError, ValueError):  # It may not have written its record yet.
        status, words = status_of(read_record(run_folder), live=True)
        return words if status == "stalled" else None
    return None


def _refuse_if_stalled(run_folder: Path, outcome: str) -> None:
    if stall := stall_in(run_folder):
        raise ValueError(f"The run in {run_folder} is {stall}. {outcome}")


def tidy(folder: Path) -> None:
    with contextlib.suppress(OSError):  # It stays while a sender has files in it.
        folder.rmdir()
        folder.parent.rmdir()
