"""What has been done to a run besides training. For the training thread.

A checkpoint holds the entries that had been carried out when it was saved. A subscriber, the
keeper, stores all of them as they are made. After a kill or a roll-back, the difference is
*pending*, and is carried out again at the same steps.
"""

import asyncio
import dataclasses
import functools
import logging
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from time import time
from typing import Any

from engine.bus.dispatch import Dispatcher
from engine.bus.signals import Bus
from engine.bus.workers import POLL_SECONDS, Deferred, Worker
from engine.commands import Change
from engine.events import Changed, Frozen
from engine.runtime.collectives import Collectives
from engine.schema import Contents, Edit


class Journal:
    """All ranks must call each method together."""

    def __init__(self, bus: Bus, dispatcher: Dispatcher, ranks: Collectives, writes: bool) -> None:
        self._bus, self._dispatcher, self._ranks = bus, dispatcher, ranks
        keepers = [each for each in bus.subscribers if hasattr(each.target, "write_journal")]
        self._keepers = keepers if writes and not ranks.rank else []
        self.entries: list[Changed] = []
        self.pending: list[Changed] = []
        """In the order of their steps."""
        self.drops: Counter[int] = Counter()
        """For each step, how many steps' batches are skipped just before it."""
        self.unannounced: list[Changed] = []
        self._writes: dict[Worker, Future[Any]] = {}

    def open(self, saved: Contents, source: Path | None) -> None:
        """Take up the journal of a run that is resumed from `source`."""
        step, epoch = saved["step"], saved["epoch"]
        read = [x for each in self._keepers for x in each.target.read_journal(step, source)]
        read = self._ranks.gather(read)[0]
        known = [*(x for x in read if isinstance(x, Changed)), *_entries_of(saved)]
        by_number = {entry.number: entry for entry in known}
        self.entries = [by_number[number] for number in sorted(by_number)]
        for change in (x for x in read if isinstance(x, Change)):
            self.add(step, epoch, change.kind, change.text, change.details)
        self.stand_at(saved)

    def stand_at(self, saved: Contents) -> None:
        done = {entry.number for entry in _entries_of(saved)}
        self.pending = _by_step(entry for entry in self.entries if entry.number not in done)
        self.drops = Counter()
        for entry in self.entries:
            if entry.kind == "rollback":
                self.drops = _with_drop(self.drops, entry.details["first"], entry.details["last"])

    def first_bad_step(self) -> int | None:
        """The first step that a pending roll-back passes over."""
        firsts = (entry.details["first"] for entry in self.pending if entry.kind == "rollback")
        return min(firsts, default=None)

    def planned_edits(self) -> list[Edit]:
        return [edit for entry in self._planned() for edit in entry.details["edits"]]

    def planned_state(self) -> list[str]:
        return [name for entry in self._planned() for name in entry.details["new"]]

    def _planned(self) -> list[Changed]:
        return [entry for entry in self.pending if entry.kind == "settings"]

    def add(self, step: int, epoch: int, kind: str, text: str, details: Mapping[str, Any]) -> None:
        number = self.entries[-1].number + 1 if self.entries else 1
        now = self._ranks.gather(time())[0]
        entry = Changed(step, epoch, kind, text, Frozen(details), number, time=now)
        self.entries.append(entry)
        self.unannounced.append(entry)
        self.pending = _by_step([*self.pending, entry])

    def withdraw(self, *kinds: str) -> list[Changed]:
        """Take back the latest entries, if they are of these kinds and nobody has heard of them."""
        gone = [entry for entry in self.unannounced if entry.kind in kinds]
        for entries in (self.entries, self.pending, self.unannounced):
            entries[:] = [entry for entry in entries if entry not in gone]
        return gone

    def refuse(self, step: int, epoch: int, why: str, details: Mapping[str, Any]) -> None:
        self.unannounced.append(Changed(step, epoch, "refused", why, Frozen(details)))

    def take_due(self, step: int) -> list[Changed]:
        """The pending entries up to this step. A roll-back is done once it is in `drops`."""
        due = [x for x in self.pending if x.step <= step or x.kind == "rollback"]
        if due:
            self.pending = [entry for entry in self.pending if entry not in due]
        return due

    def factor(self) -> float:
        """What the rates are multiplied by now."""
        done = _by_step(x for x in self.entries if x.kind == "lr" and x not in self.pending)
        return float(done[-1].details["factor"]) if done else 1.0

    def state_dict(self) -> list[dict[str, Any]]:
        done = (entry for entry in self.entries if entry not in self.pending)
        return [{**vars(entry), "details": dict(entry.details)} for entry in done]

    def write(self) -> None:
        """Have the keepers store the entries, in the background."""
        for keeper in self._keepers if self.entries and self._dispatcher.writes else ():
            worker = self._dispatcher.pool.worker(keeper)
            job = functools.partial(keeper.target.write_journal, tuple(self.entries))
            self._writes[worker] = worker.call_after_pending(job)
            worker.wake()

    def wait_until_written(self) -> None:
        for worker, write in self._writes.items():
            self._dispatcher.pool.wait(write.done, f"queue:{worker.label}", [worker])

    def announce(self) -> None:
        """Send `Changed` for the new entries.

        A writer that takes it waits until the entry is on disk. So no log can hold a step that
        felt a change which a kill would lose.
        """
        writes = list(self._writes.values())

        async def once_written(entry: Changed) -> Changed:
            while not all(write.done() for write in writes):
                await asyncio.to_thread(wait, writes, POLL_SECONDS)
            if any(write.cancelled() for write in writes):
                text = f"{entry.text}, but that could not be put on record"
                return dataclasses.replace(entry, kind="refused", text=text)
            return entry

        for entry in self.unannounced:
            if not self._keepers and self._dispatcher.writes:  # A keeper would print it.
                logging.getLogger("trainbus").warning("Step %d: %s.", entry.step, entry.text)
            event = functools.partial(once_written, entry)
            self._bus.changed.send(Deferred(event, place=sys.maxsize, step=None))
        self.unannounced = []
        self._dispatcher.release()


def _entries_of(saved: Contents) -> list[Changed]:
    return [Changed(**fields) for fields in saved["loop"].get("journal", ())]


def _by_step(entries: Iterable[Changed]) -> list[Changed]:
    return sorted(entries, key=lambda entry: (entry.step, entry.number))


def _with_drop(drops: Counter[int], first: int, last: int) -> Counter[int]:
    """Also pass over steps `first` to `last`. The batches of later steps then come earlier."""
    count = last - first + 1
    new = Counter({first: count})
    for step, dropped in drops.items():
        new[step if step < first else max(first, step - count)] += dropped
    return new
