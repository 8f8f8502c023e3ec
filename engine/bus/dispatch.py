"""Carries one run's events to the handlers, and their commands back."""

import asyncio
import contextlib
import math
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from numbers import Real
from threading import get_ident
from time import time
from typing import Any

import numpy as np
from torch import Tensor

from trainbus._common.trees import ReadOnlyDict, size_in_bytes
from trainbus.engine.bus.decisions import Commands, Logs
from trainbus.engine.bus.outbox import Entry, Outbox, SaveTurn
from trainbus.engine.bus.subscribers import LOOP_EVENTS, Answers, Route, Subscriber
from trainbus.engine.bus.workers import Deferred, Worker, WorkerPool
from trainbus.engine.commands import Log, Stop, commands_in
from trainbus.engine.errors import Failures
from trainbus.engine.events import (
    Changed,
    Closed,
    EpochEnd,
    IterEnd,
    Logged,
    RunEnd,
    RunStart,
    Snapshot,
    SplitEnd,
    ValEnd,
    Waiting,
)
from trainbus.engine.media import Image
from trainbus.engine.runtime.device import Device
from trainbus.engine.timers import Timers

_ROW_OF: dict[type, str] = {ValEnd: "val_end", EpochEnd: "epoch_end"}
_THE_LOOP = Subscriber(None, "")


class Dispatcher:
    """What a signal's `send` hands its event to while a run lasts. For the training thread.

    An event takes its place in the outbox first, and leaves once its `def` handlers have run, even
    if one of them raised. A step's events stay in the outbox until the guards have seen that step,
    and never leave if the step is to be rolled back.

    Args:
        send: Sends on the signal of an event class.
        writers_of: Gives the `async def` handlers of an event class, on any thread.
        writes: False in a trial and on every rank but the first. Writers then get no events.
    """

    def __init__(
        self,
        send: Callable[[type, object], Answers],
        writers_of: Callable[[type], Route],
        timers: Timers,
        device: Device,
        queue_size: int,
        writes: bool,
    ) -> None:
        self._send, self.writes = send, writes
        self._timers, self._device, self._thread = timers, device, get_ident()
        self.commands, self.failures = Commands(), Failures()
        self.pool = WorkerPool(timers, self.failures, writers_of, self._should_give_up)
        self._outbox = Outbox(self.pool, self.commands, queue_size)
        self._unheard: deque[tuple[Route, Any]] = deque()
        """The `IterEnd`s that the guards are still to get."""
        self._holds = 0
        """Above 0 while handlers run, when nothing may leave the outbox."""
        self._still_to_close: Route = ()
        self._latest: object = None
        self.final_bests: Callable[[], Mapping[str, tuple[float, int]]] = ReadOnlyDict
        """Gives `RunEnd.best`. It is called once the writers have finished."""
        self.logged_in_step: dict[str, object] = {}
        """What the step, or a split's step, has logged since the last `IterEnd` or `ValEnd`."""

    def require_training_thread(self, action: str) -> None:
        if get_ident() != self._thread:
            raise RuntimeError(
                f"While a run lasts, only the training thread may {action}. Do it in the step or "
                "in a `def` handler, not in an `async def` handler or on a thread of your own."
            )

    def deliver(self, event: Any, deciders: Route, guards: Route, writers: Route) -> Answers:
        if get_ident() != self._thread:
            self.require_training_thread("send events")
        kind, entries = type(event), self._outbox.entries
        if kind is IterEnd:
            self._latest = event
            is_late = type(event.metrics) is not ReadOnlyDict
            if not (is_late or entries or guards or self._holds or self.logged_in_step):
                return self._deliver_at_once(event, deciders, writers if self.writes else ())
        place = len(entries)
        if kind is IterEnd:
            if writers and self.writes:
                entries.append(Entry(writers, event, event.step))
        elif kind is Waiting:  # It is sent during other deliveries, so it must release no event.
            return [(handler, commands_in(handler(event), by.label)) for by, handler in deciders]
        elif kind is RunEnd or kind is Closed:
            return self._deliver_last(event, deciders, writers)
        elif writers and self.writes:
            entries.append(self._entry_for(event, writers))
        if guards:
            self._unheard.append((guards, event))
        logs: Logs = {}
        if self.logged_in_step and kind in (IterEnd, ValEnd):
            logs[_THE_LOOP], self.logged_in_step = self.logged_in_step, {}
        answers = self._call(deciders, event, logs) if deciders else []
        if logs and kind is not SplitEnd:  # Log before the event, so that the values join its row.
            self._log(logs, event, len(entries) if kind is RunStart else place)
        self.release()
        return answers

    def _deliver_at_once(self, event: IterEnd, deciders: Route, writers: Route) -> Answers:
        """Deliver an `IterEnd` past the empty outbox, unless a handler adds an event to it."""
        outbox = self._outbox
        logs: Logs = {}
        try:
            answers = self._call(deciders, event, logs) if deciders else []
        except BaseException:
            outbox.entries.appendleft(Entry(writers, event, event.step))
            raise
        if logs or outbox.entries or self._unheard or self.commands.rollbacks:
            outbox.entries.appendleft(Entry(writers, event, event.step))
            if logs:
                self._log(logs, event, 0)
            self.release()
        else:
            outbox.queue(event, writers)
        return answers

    def _call(self, handlers: Route, event: object, logs: Logs) -> Answers:
        answers: Answers = []
        mark = self._timers.mark()
        self._holds += 1
        try:
            for subscriber, handler in handlers:
                try:
                    if (answer := handler(event)) is not None:
                        answer = self.commands.add(subscriber, answer, logs)
                except Exception as error:
                    if error in self.failures:  # The handler read a background score that failed.
                        continue
                    error.add_note(f"Raised by {subscriber.label}, on {type(event).__name__}.")
                    raise
                answers.append((handler, answer))
                self._timers.charge(subscriber.timer, mark)
        finally:
            self._holds -= 1
        return answers

    def _entry_for(self, event: Any, writers: Route) -> Entry:
        kind = type(event)
        if kind not in LOOP_EVENTS:
            return Entry(writers, self._copy(event), nbytes=size_in_bytes(event))
        nbytes = size_in_bytes(event.records) if kind is ValEnd else 0
        return Entry(writers, event, 0 if kind is RunStart else event.step, nbytes)

    def log_ahead_of(self, event: ValEnd | EpochEnd, values: Mapping[str, object]) -> None:
        """Log values of the loop's own, just before an event that no writer has yet."""
        self._log({_THE_LOOP: dict(values)}, event, self._outbox.place_before(event))

    def _log(self, logs: Logs, event: object, place: int) -> None:
        if not self.writes:
            return
        source = event if type(event) in LOOP_EVENTS else self._latest
        step, epoch = (getattr(source, name, 0) for name in ("step", "epoch"))
        given = [(subscriber.name, values) for subscriber, values in logs.items()]
        during, on_host = _ROW_OF.get(type(event), "iter_end"), self._copy(given)

        async def complete() -> object:
            return _logged_event(step, epoch, during, await on_host.event())

        entry = Entry((), Deferred(complete), step, size_in_bytes(given))
        self._outbox.entries.insert(place, self._addressed(Logged, entry))

    def _addressed(self, kind: type, entry: Entry) -> Entry:
        self._send(kind, entry)
        return entry

    def _copy(self, event: object) -> Deferred:
        """Copy a user's event to the host now, since the step may reuse its tensors and lists."""
        copy, arrived = self._device.copy_to_host(event)

        async def complete() -> object:
            if arrived:
                await asyncio.to_thread(arrived)
            return copy

        return Deferred(complete)

    def send_change(self, event: Deferred) -> None:
        """Send a `Changed`. A roll-back does not drop it, since the journal keeps its entry."""
        if self.writes:
            entry = Entry((), event, outlasts_rollback=True)
            self._outbox.entries.append(self._addressed(Changed, entry))

    def save_in_turn(self, step: int, turn: SaveTurn) -> None:
        """Queue a save behind all earlier events, and ahead of all later ones."""
        self._outbox.entries.append(Entry((), turn, step))
        self.release()

    def send_snapshot(self, event: Deferred) -> None:
        """Send a `Snapshot` during its `SaveTurn`. If it is sharded, all ranks' writers get it."""
        self._outbox.hand_over(self._addressed(Snapshot, Entry((), event)), wait=False)

    def release(self) -> None:
        """Pass the writers every event that is ready."""
        if not self._holds:
            in_doubt = self._unheard or self.commands.rollbacks
            self._outbox.release(self._first_in_doubt() if in_doubt else None)

    @property
    def guards_are_behind(self) -> bool:
        return bool(self._unheard)

    def _first_in_doubt(self) -> float:
        """Give the guards the steps that have arrived. Returns the first step to hold back."""
        commands, unheard = self.commands, self._unheard
        while unheard and unheard[0][1].ready:
            guards, event = unheard.popleft()
            # Once a step is bad, the later ones say nothing about their own batches.
            if not (commands.rollbacks or commands.forbids_saving):
                logs: Logs = {}
                self._call(guards, event, logs)
                if logs:
                    self._log(logs, event, self._outbox.place_before(event))
        waiting = unheard[0][1].step if unheard else math.inf
        return min([waiting, *(each.first for each in commands.rollbacks)])

    def forget_undone_steps(self) -> None:
        """Drop the events and the commands of the steps that are rolled back."""
        self._outbox.drop_undone_steps()
        self._unheard.clear()
        self.logged_in_step.clear()
        self.commands.forget_undone_steps()

    def _should_give_up(self, workers: list[Worker], seconds: float) -> bool:
        labels, nbytes = tuple(w.label for w in workers), max(w.saving_bytes for w in workers)
        return self.is_told_to_give_up(labels, seconds, nbytes)

    def is_told_to_give_up(self, labels: tuple[str, ...], seconds: float, nbytes: int = 0) -> bool:
        """Send `Waiting`, and say whether a handler has answered with a `Stop`."""
        step, epoch = (getattr(self._latest, name, 0) for name in ("step", "epoch"))
        answers = self._send(Waiting, Waiting(step, epoch, labels, seconds, nbytes))
        commands = commands_in([answer for _, answer in answers], "")
        stops = [command for command in commands if isinstance(command, Stop)]
        for stop in stops:
            self.commands.ask(stop)
        return bool(stops)

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Hold back the events sent inside. If the block raises, the writers never get them."""
        self._holds += 1
        try:
            yield
        except BaseException:
            self._outbox.entries.clear()
            raise
        finally:
            self._holds -= 1

    def forget(self, subscriber: Subscriber, on_closed: Route) -> None:
        """Drop a subscriber that was detached in mid-run. It still gets `Closed`, to clean up."""
        self.commands.drop_factors_of(subscriber)
        self._still_to_close += on_closed

    def _deliver_last(self, event: object, deciders: Route, writers: Route) -> Answers:
        """Drain the writers, then run every `def` handler. Errors are left in `failures`."""
        if writers and self.writes:
            self._outbox.entries.append(Entry(writers, event))
        self.drain()
        if isinstance(event, RunEnd):
            error = self.failures.main
            failed = event.failed or error is not None
            text = None if error is None else "".join(traceback.format_exception(error))
            waits = ReadOnlyDict(self._timers.longest_first())
            event = replace(event, failed=failed, waits=waits, time=time(), traceback=text)
            event = replace(event, best=self.final_bests())
        else:
            deciders += self._still_to_close
        answers: Answers = []
        for subscriber, handler in deciders:
            self._timers.beat()
            try:
                if isinstance(answer := handler(event), Log):
                    raise TypeError(
                        f"The logs are closed by now, so {dict(answer.values)!r:.200} cannot be "
                        "logged. Call run.add_scores(...) after fit, or return the Log at ValEnd."
                    )
                answers.append((handler, answer))
            except BaseException as error:
                if isinstance(error, Exception):
                    error.add_note(f"Raised by {subscriber.label}, on {type(event).__name__}.")
                self.failures.add(error)
        return answers

    def drain(self) -> None:
        """Let the writers finish, unless Ctrl-C comes first. Errors are left in `failures`."""
        self._outbox.release_all()
        try:
            self.pool.drain()
        except BaseException as interrupt:
            self.failures.add(interrupt, main=True)
            self.abandon()

    def abandon(self) -> None:
        self.writes = False
        self._outbox.entries.clear()
        self.pool.abandon()


def _logged_event(
    step: int, epoch: int, during: str, given: list[tuple[str, Mapping[str, Any]]]
) -> Logged:
    """Build a `Logged`, on a writer's thread, once each subscriber's values are on the host.

    If two subscribers log one name, the subscriber that sorts last wins. Subscribers of the same
    name are sorted by their values, so that the order of attaching does not matter.
    """
    namesakes = len(dict(given)) < len(given)
    given = sorted(given, key=lambda each: (each[0], repr(each[1]) if namesakes else ""))
    numbers: dict[str, float] = {}
    text: dict[str, str] = {}
    images: dict[str, Image] = {}
    tables: dict[str, tuple[Mapping[str, Any], ...]] = {}
    for name, value in {k: v for _, values in given for k, v in values.items()}.items():
        if isinstance(value, Tensor | np.ndarray | np.generic):
            value = value.item() if np.prod(value.shape) == 1 and value.ndim < 2 else value.tolist()
        if isinstance(value, Real):
            numbers[name] = float(value)
        elif isinstance(value, str):
            text[name] = value
        elif isinstance(value, Image):
            images[name] = value
        else:
            tables[name] = tuple(map(_row, value))
    media = ReadOnlyDict(text), ReadOnlyDict(images), ReadOnlyDict(tables)
    return Logged(step, epoch, during, ReadOnlyDict(numbers), *media)


def _row(row: Any) -> dict[str, Any]:
    """Turn one row of a table into a dict. A matrix's columns are named by their numbers."""
    row = _cell(row)
    if not isinstance(row, Mapping):
        row = dict(enumerate(row if isinstance(row, list | tuple) else [row]))
    return {str(column): _cell(cell) for column, cell in row.items()}


def _cell(value: object) -> object:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
