"""The journal lists changes to a run, such as new rates and roll-backs. For the training thread.

A checkpoint holds the entries that had been carried out when it was saved. A `RunStore` holds all
entries, as soon as they are made. After a kill or a roll-back, those that the checkpoint lacks are
*pending*, and are carried out again at the same steps. Three rules apply:

- The newest decision wins: a new entry replaces the pending ones of its kind at later steps.
- A handler's change belongs to its step, so a roll-back over that step replaces it.
- A handler that gives a pending change again adds no entry.
"""

import asyncio
import bisect
import dataclasses
import functools
import logging
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from time import time
from typing import Any

from trainbus._checkpoint.schema import Contents, Edit
from trainbus._common.trees import ReadOnlyDict
from trainbus.engine.bus.dispatch import Dispatcher
from trainbus.engine.bus.signals import Bus
from trainbus.engine.bus.workers import POLL_SECONDS, Deferred, Worker
from trainbus.engine.commands import Change, Rollback
from trainbus.engine.data.indices import listed
from trainbus.engine.events import Changed
from trainbus.engine.protocols import Loadable
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.run.trail import Trail, repeat_offenders

STORED_INDICES = 10_000
"""The most dataset indices in a roll-back's entry, which every later checkpoint has to hold."""


class Journal:
    """The entries of one run. All ranks must call each method together."""

    def __init__(self, bus: Bus, dispatcher: Dispatcher, ranks: Collectives) -> None:
        self._dispatcher, self._ranks = dispatcher, ranks
        self.stores = {x: store for x in bus.subscribers if (store := x.offers.traits.store)}
        self.entries: dict[int, Changed] = {}
        """The entries that are in force, by number."""
        self.pending: deque[Changed] = deque()
        """The entries still to be carried out, in that order."""
        self.factor = 1.0
        """What the rates are multiplied by now."""
        self.skips: Counter[int] = Counter()
        """For each step, how many steps' batches are skipped just before it."""
        self.is_open = False
        self._last_number = 0
        self._may_come_again: Counter[object] = Counter()
        self._unwritten: list[Changed] = []
        self._unannounced: list[Changed] = []
        self._writes: dict[Worker, Future[Any]] = {}

    def open(self, saved: Contents, source: Path | None, stored: bool) -> None:
        """Load the journal of a run that is resumed from `source`.

        With `stored=False`, only the checkpoint's entries are loaded, and not the stores'.
        """
        stores = self.stores.values() if stored and not self._ranks.rank else ()
        read = [entry for each in stores for entry in each.read_journal(saved["step"], source)]
        self.take_up(self._ranks.gather(read)[0], saved)

    def stored(self) -> list[Changed]:
        """Every entry in the stores, including those that later entries replace."""
        stores = () if self._ranks.rank else self.stores.values()
        read = {entry.number: entry for each in stores for entry in each.whole_journal()}
        return self._ranks.gather([read[number] for number in sorted(read)])[0]

    def checkpoint_before(self, step: int) -> Loadable | None:
        found = [store.checkpoint_before(step) for store in self.stores.values()]
        return max(filter(None, found), key=lambda each: getattr(each, "step", 0), default=None)

    def take_up(self, read: Sequence[Changed | Change], saved: Contents | None) -> None:
        """Use these entries, starting at a checkpoint or, with None, at the run's start."""
        step, epoch = (saved["step"], saved["epoch"]) if saved else (0, 0)
        self.is_open = True
        done = {entry.number: entry for entry in _entries_of(saved)}
        known = {x.number: x for x in read if isinstance(x, Changed)} | done
        self._unwritten = [known[number] for number in sorted(known)]
        self._last_number = max(known, default=0)
        replaced = {number for entry in known.values() for number in entry.replaces} - done.keys()
        self.entries = {x.number: x for x in self._unwritten if x.number not in replaced}
        for change in (x for x in read if isinstance(x, Change)):
            self.add(step, epoch, change.kind, change.text, change.details)
        self.stand_at(saved)

    def stand_at(self, saved: Contents | None) -> None:
        done = {entry.number for entry in _entries_of(saved)}
        in_order = sorted(self.entries.values(), key=_turn_of)
        self.pending = deque(entry for entry in in_order if entry.number not in done)
        self._may_come_again = Counter(_essence(entry.step, entry) for entry in self.pending)
        rates = [x.details["factor"] for x in in_order if x.kind == "lr" and x.number in done]
        self.factor, self.skips = float(rates[-1]) if rates else 1.0, Counter()
        for entry in self.entries.values():
            if entry.kind == "rollback":
                self.skips = _with_skip(self.skips, entry.details["first"], entry.details["last"])

    @property
    def forks(self) -> int:
        """How many times the run has been forked."""
        return sum(entry.kind == "fork" for entry in self.entries.values())

    def pending_of(self, *kinds: str) -> list[Changed]:
        return [entry for entry in self.pending if entry.kind in kinds]

    def first_bad_step(self) -> int | None:
        """The first step that a pending roll-back passes over."""
        return min((x.details["first"] for x in self.pending_of("rollback")), default=None)

    def planned_edits(self) -> list[Edit]:
        return [edit for entry in self.pending_of("settings") for edit in entry.details["edits"]]

    def planned_state(self) -> list[str]:
        return [name for entry in self.pending_of("settings") for name in entry.details["new"]]

    def add_change(self, step: int, epoch: int, change: Change) -> None:
        """Add a change. A handler's change of the rates never replaces a person's."""
        if not change.outside and self._may_come_again[essence := _essence(step, change)]:
            self._may_come_again[essence] -= 1
            return
        rates = self.pending_of("lr") if change.kind == "lr" else []
        if not change.outside and any(x.step == step and not x.by_handler for x in rates):
            return  # At the same step a person's change wins, even when the step is made again.
        beaten = [x for x in rates if x.step > step and (change.outside or x.by_handler)]
        text = change.text + _in_place_of(beaten)
        self.add(step, epoch, change.kind, text, change.details, beaten, not change.outside)

    def add_edits(
        self, step: int, epoch: int, words: str, edits: list[Edit], new: list[str]
    ) -> None:
        """Add an entry for all that the script has changed since the checkpoint."""
        beaten = self.pending_of("settings")
        text = (words or "the saved settings are kept") + _in_place_of(beaten)
        self.add(step, epoch, "settings", text, {"edits": edits, "new": new}, beaten)

    def add_rollback(
        self, step: int, epoch: int, rollback: Rollback, to: int, trail: Trail
    ) -> None:
        first, last = int(rollback.first), int(rollback.last)
        steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
        text = f"rolled back to step {to:,}, to skip the batches of {steps}"
        text += f": {rollback.reason}" if rollback.reason else ""
        undone = [x for x in self.entries.values() if x.by_handler and x.step >= first]
        details: dict[str, object] = {"first": first, "last": last, "to": to}
        if indices := trail.indices(first, last)[:STORED_INDICES]:
            details["indices"] = indices
            earlier = (each.details.get("indices", ()) for each in self.entries.values())
            text += f". Their dataset indices: {listed(indices)}. "
            text += repeat_offenders(indices, earlier)
            text = text.removesuffix(". ")
        turn = 1 + sum(passes_over(each, last) for each in self.entries.values())
        text += f". To find the cause, call {trail.call(last, skipped=turn)}"
        self.add(step, epoch, "rollback", text, details, undone)

    def add(
        self,
        step: int,
        epoch: int,
        kind: str,
        text: str,
        details: Mapping[str, Any],
        replaces: Iterable[Changed] = (),
        by_handler: bool = False,
    ) -> None:
        self._last_number += 1
        gone = {entry.number: entry for entry in replaces}
        for entry in gone.values():
            del self.entries[entry.number]
            self._may_come_again.pop(_essence(entry.step, entry), None)
        if gone:
            self.pending = deque(entry for entry in self.pending if entry.number not in gone)
        fields = step, epoch, kind, text, ReadOnlyDict(details), self._last_number
        now = self._ranks.gather(time())[0]
        entry = Changed(*fields, time=now, by_handler=by_handler, replaces=tuple(gone))
        self.entries[entry.number] = entry
        bisect.insort(self.pending, entry, key=_turn_of)
        self._unwritten.append(entry)
        self._unannounced.append(entry)

    def refuse(self, step: int, epoch: int, why: str, details: Mapping[str, Any]) -> None:
        self._unannounced.append(Changed(step, epoch, "refused", why, ReadOnlyDict(details)))

    def take_due(self, step: int) -> list[Changed]:
        """Remove and return the pending entries up to this step."""
        due = []
        while self.pending and _turn_of(self.pending[0])[0] <= step:
            due.append(entry := self.pending.popleft())
            if entry.kind == "lr":
                self.factor = float(entry.details["factor"])
        return due

    def state_dict(self) -> list[dict[str, Any]]:
        pending = {entry.number for entry in self.pending}
        done = (entry for number, entry in self.entries.items() if number not in pending)
        return [{**vars(entry), "details": dict(entry.details)} for entry in done]

    def write(self) -> None:
        """Have the stores take the new entries, in the background."""
        entries, self._unwritten = tuple(self._unwritten), []
        for subscriber, store in self.stores.items() if entries and self._dispatcher.writes else ():
            worker = self._dispatcher.pool.worker(subscriber)
            job = functools.partial(store.add_to_journal, entries)
            self._writes[worker] = worker.call_after_pending(job)
            worker.wake()

    def wait_until_written(self) -> bool:
        """Returns False if a store has failed, or has been given up on."""
        for worker, write in self._writes.items():
            self._dispatcher.pool.wait(write.done, f"queue:{worker.label}", [worker])
        return not any(write.cancelled() for write in self._writes.values())

    def write_and_announce(self) -> None:
        """Store the new entries, and send `Changed` for them.

        Writers get each `Changed` only once its entry is on disk. So no log can show a step that
        depends on a change which a kill would lose.
        """
        self.write()
        writes = list(self._writes.values())

        async def once_written(entry: Changed) -> Changed:
            while not all(write.done() for write in writes):
                await asyncio.to_thread(wait, writes, POLL_SECONDS)
            if any(write.cancelled() for write in writes):
                text = f"{entry.text}, but that could not be put on record"
                return dataclasses.replace(entry, kind="refused", text=text)
            return entry

        for entry in self._unannounced:
            if not self.stores and self._dispatcher.writes:  # A store would print it.
                logging.getLogger("trainbus").warning("Step %d: %s.", entry.step, entry.text)
            self._dispatcher.send_change(Deferred(functools.partial(once_written, entry)))
        self._unannounced = []
        self._dispatcher.release()


def _entries_of(saved: Contents | None) -> list[Changed]:
    return [Changed(**fields) for fields in saved["loop"]["journal"]] if saved else []


def passes_over(entry: Changed, step: int) -> bool:
    return entry.kind == "rollback" and entry.details["first"] <= step <= entry.details["last"]


def _turn_of(entry: Changed) -> tuple[int, int]:
    """The order of pending entries. A roll-back comes first, since `skips` has applied it."""
    return -1 if entry.kind == "rollback" else entry.step, entry.number


def _essence(step: int, change: Change | Changed) -> object:
    """A key that recognises a repeated change. It omits the text, which may hold a time."""
    return step, change.kind, tuple(sorted((str(k), str(v)) for k, v in change.details.items()))


def _in_place_of(entries: list[Changed]) -> str:
    steps = ", ".join(f"{entry.step:,}" for entry in entries[:3])
    steps += " and later" * (len(entries) > 3)
    return f", in place of the change at step {steps}" if entries else ""


def _with_skip(skips: Counter[int], first: int, last: int) -> Counter[int]:
    """Add steps `first` to `last` to the skips. Later skips move to earlier step numbers."""
    count = last - first + 1
    new = Counter({first: count})
    for step, skipped in skips.items():
        new[step if step < first else max(first, step - count)] += skipped
    return new
