"""The run's end of the commands that `sender.py` gives it, through files.

Each attempt makes a folder of its own under `commands/`, and removes those of earlier attempts. So
a command can never reach another attempt than the one it was sent to. `ID.json` is a command, and
`ID.reply` its answer. The sender removes both.
"""

import asyncio
import contextlib
import json
import math
import secrets
import shutil
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from trainbus._common import aio, claims
from trainbus._common.checks import require_count
from trainbus._common.files import CHECKPOINTS, COMMANDS, atomic_write, resolve
from trainbus._common.text import printable, to_json
from trainbus.engine import (
    Change,
    Changed,
    Closed,
    IterEnd,
    RunEnd,
    RunStart,
    Save,
    Snapshot,
    Stop,
    Traits,
    ValBatch,
)
from trainbus.sinks.checkpoints.saver import Saved
from trainbus.sinks.live.profiling import Profile
from trainbus.sinks.live.sender import tidy
from trainbus.sinks.support.console import logger

POLL_SECONDS = 0.25
MAX_BYTES = 10_000
STOP = Stop("stopped by `trainbus stop`", final=False)


@dataclass
class Ticket:
    """A command that has been read, and is not yet answered."""

    action: str
    needs_save: bool
    step: int | None = None
    """The step at which the command was carried out, once the journal has it."""
    problem: str | None = None


class Inbox:
    """Reads and answers commands on its own thread. The training thread takes them from a deque."""

    traits = Traits(expendable=True, fork_safe=True)

    def __init__(self, run_folder: Path) -> None:
        self._root, self._checkpoints = run_folder / COMMANDS, resolve(run_folder / CHECKPOINTS)
        self._commands: deque[object] = deque()
        """A `Profile` is put back after each step, until it is complete."""
        self._tickets: dict[str, Ticket] = {}
        self._seen: set[str] = set()
        self._folder: Path | None = None
        self._last_save: tuple[int, str | None] | None = None
        """The step of the latest snapshot, and why it was not saved, if it was not."""
        self._stopping = self._has_checkpoint = False

    async def on_run_start(self, event: RunStart) -> None:
        if event.rolled_back:  # A save that was on its way may have been dropped.
            self._last_save = None
            for ticket in (each for each in list(self._tickets.values()) if each.needs_save):
                ticket.step = ticket.step and event.step
                self._commands.append(Save(wait=False))
            return
        self._has_checkpoint = event.resumed
        self._folder = folder = self._root / secrets.token_hex(4)
        self._polling = asyncio.create_task(self._poll(folder))

    async def _poll(self, folder: Path) -> None:
        while True:
            with contextlib.suppress(OSError):  # The next look makes up for it.
                await aio.once(self._look, folder)
            await asyncio.sleep(POLL_SECONDS)

    def _look(self, folder: Path) -> None:
        claims.require_own(folder)
        for other in set(self._root.glob("*/")) - {folder}:
            shutil.rmtree(other, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        for path in sorted(folder.glob("*.json")):
            if path.stem not in self._seen:
                with contextlib.suppress(OSError):  # The next look tries this file again.
                    self._take(path)
                    self._seen.add(path.stem)
        self._answer(folder)

    def _take(self, path: Path) -> None:
        data = b""
        if path.is_file():  # Opening a pipe would wait for ever.
            with path.open("rb") as file:
                data = file.read(MAX_BYTES)
        try:
            fields = json.loads(data)
            if fields["action"] == "profile":
                return self._take_profile(path.stem, fields["steps"])
            change = _change_for(fields["action"], fields.get("factor"), path.stem)
        except Exception as error:  # Such as a number too large for a float.
            problem = f"{path} is damaged, or is not a command ({error!r})"
            logger.warning("%s. It is ignored.", printable(problem))
            self._tickets[path.stem] = Ticket("", False, 0, problem)
            return
        # Without a checkpoint, a run that is killed would start afresh and not repeat the change.
        needs_save = change.kind == "save" or (change.kind == "lr" and not self._has_checkpoint)
        self._tickets[path.stem] = Ticket(change.kind, needs_save)
        self._commands.append([change, Save(wait=False)] if needs_save else change)

    def _take_profile(self, name: str, steps: int) -> None:
        require_count("steps", steps)
        if any(each.action == "profile" and each.step is None for each in self._tickets.values()):
            self._tickets[name] = Ticket("", False, 0, "it is being profiled already")
            return
        ticket = self._tickets[name] = Ticket("profile", False)

        def answer(step: int, problem: str | None) -> None:
            ticket.problem, ticket.step = problem, step

        self._commands.append(Profile(self._root.parent, steps, answer))

    def on_iter_end(self, event: IterEnd | ValBatch) -> list[object] | None:
        if not (self._commands or self._stopping):
            return None
        taken = [self._commands.popleft() for _ in range(len(self._commands))]
        for profile in [each for each in taken if isinstance(each, Profile)]:
            taken.remove(profile)
            if isinstance(event, ValBatch) or profile.after_step(event.step):
                self._commands.append(profile)
        self._stopping |= any(isinstance(x, Change) and x.kind == "stop" for x in taken)
        return [*taken, STOP if self._stopping else None]

    on_val_batch = on_iter_end

    async def on_changed(self, event: Changed) -> None:
        if ticket := self._tickets.get(event.details.get("id", "")):
            ticket.problem = event.text if event.kind == "refused" else None
            ticket.step = event.step

    async def on_saved(self, event: Saved) -> None:
        if event.path.parent == self._checkpoints:
            self._note_save(event.step, None)
            self._has_checkpoint = True

    async def on_snapshot(self, event: Snapshot) -> None:
        if event.ruined:
            problem = f"step {event.step:,} is not saved, since {event.ruined} is not finite"
            self._note_save(event.step, problem)

    def _note_save(self, step: int, problem: str | None) -> None:
        if self._last_save is None or step >= self._last_save[0]:  # `Saved` may come late.
            self._last_save = step, problem

    def _answer(self, folder: Path, end: RunEnd | None = None) -> None:
        for name, ticket in list(self._tickets.items()):
            step, problem, last_save = ticket.step, ticket.problem, self._last_save
            if step is None:
                continue
            if ticket.action == "stop" and not problem:
                if end is None:
                    continue
                step, problem = end.step, last_save[1] if last_save else None
                if end.failed or not end.saved:
                    problem = f"the run has ended at step {step:,} with no last save: {end.reason}"
            elif ticket.needs_save and not problem:
                if last_save is None or last_save[0] < step:
                    continue
                if ticket.action == "save":
                    step, problem = last_save
            with contextlib.suppress(OSError):  # The next look tries this answer again.
                atomic_write(folder / f"{name}.reply", to_json({"step": step, "problem": problem}))
                del self._tickets[name]

    def _end_profile(self) -> None:
        for profile in [each for each in self._commands if isinstance(each, Profile)]:
            profile.end()

    def on_run_end(self, event: RunEnd) -> None:
        self._end_profile()
        with contextlib.suppress(OSError):  # The sender then sees only that the run has ended.
            if self._folder:
                self._answer(self._folder, event)
                tidy(self._folder)

    def on_closed(self, event: Closed) -> None:
        self._end_profile()
        self._commands, self._tickets, self._seen = deque(), {}, set()
        self._folder, self._last_save, self._stopping = None, None, False


def _change_for(action: object, factor: object, name: str) -> Change:
    if action == "lr" and isinstance(factor, int | float) and 0 <= factor < math.inf:
        words = f"every rate is now {factor:g} times the script's"
        return Change("lr", words, {"factor": factor, "id": name}, outside=True)
    if action in ("save", "stop"):
        return Change(str(action), f"asked to {action}", {"id": name}, outside=True)
    raise ValueError(f"the action is {action!r:.40}, with the factor {factor!r:.40}")
