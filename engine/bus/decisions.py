"""Collects the handlers' commands, and turns them into one decision at each boundary."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from trainbus.engine.bus.subscribers import Subscriber
from trainbus.engine.commands import (
    Change,
    Command,
    Log,
    Needed,
    Rollback,
    Save,
    ScaleLR,
    Stop,
    Validate,
    commands_in,
    merge_stops,
)

Scales = list[tuple[Subscriber, ScaleLR | None]]
"""None in place of a command says that the subscriber has been detached."""
Logs = dict[Subscriber, dict[str, object]]
"""What each subscriber has logged during one event."""

ROLLING_BACK = Stop("rolling back", final=False, save=False)
"""Makes the loop return, so that its caller can load a checkpoint and run the loop again."""


@dataclass(frozen=True, slots=True)
class Decision:
    """What is to be done at a boundary: by one rank, or once they have agreed, by all."""

    save: bool = False
    stop: Stop | None = None
    changes: tuple[Change, ...] = ()
    validate: frozenset[str] = frozenset()
    """The splits that are due by a rank's own clock."""
    failure: str | None = None
    """What went wrong first, on any rank."""
    unsavable: bool = False
    insists: bool = False
    """Whether the save is one that may not be dropped."""


NOTHING = Decision()


def merged(decisions: Sequence[Decision]) -> Decision:
    """Merge the ranks' decisions, so that all ranks do what any rank asks for."""
    changes = [change for each in decisions for change in each.changes]
    return Decision(
        save=any(each.save for each in decisions),
        stop=merge_stops(*(each.stop for each in decisions)),
        changes=tuple(x for n, x in enumerate(changes) if x not in changes[:n]),
        validate=frozenset[str]().union(*(each.validate for each in decisions)),
        failure=next((each.failure for each in decisions if each.failure), None),
        unsavable=any(each.unsavable for each in decisions),
        insists=any(each.insists for each in decisions),
    )


class Commands:
    """Holds commands until the loop has carried them out. Only its methods change it."""

    def __init__(self) -> None:
        self.stop: Stop | None = None
        self.rollbacks: tuple[Rollback, ...] = ()
        self.is_empty = True
        """True if there is nothing to decide. Waiting `ScaleLR` commands do not count."""
        self.validate = False
        """Whether a `Validate` is waiting. The loop takes it at the next boundary."""
        self.is_deaf = False
        """True in a replay, which does what the journal says, and neither stops nor rolls back."""
        self._save: Save | None = None
        self._needs: list[Needed | None] = []
        self._is_put_off = False
        self._scales: Scales = []
        self._changes: dict[Subscriber, list[Change]] = {}

    def add(self, subscriber: Subscriber, answer: object, logs: Logs) -> Command | list[Command]:
        """Take what a handler returned. Returns it, with anything nested as one flat list."""
        if isinstance(answer, ScaleLR):
            if subscriber.attached:
                self._scales.append((subscriber, answer))
        elif isinstance(answer, Log):
            logs.setdefault(subscriber, {}).update(answer.values)
        elif isinstance(answer, Stop | Save | Rollback):
            self.ask(answer)
        elif isinstance(answer, Validate):
            self.validate = True
        elif isinstance(answer, Change):
            self._changes.setdefault(subscriber, []).append(answer)
            self.is_empty = False
        else:
            commands = commands_in(answer, subscriber.label)
            # A change that comes with a roll-back is the remedy, so the roll-back must not undo it.
            remedy = any(isinstance(each, Rollback) for each in commands)
            for each in commands:
                if remedy and isinstance(each, Change):
                    each = replace(each, outside=True)
                self.add(subscriber, each, logs)
            return commands
        return answer

    def ask(self, command: Stop | Save | Rollback | None) -> None:
        """Take a command whose sender does not matter."""
        if self.is_deaf:
            return
        if isinstance(command, Stop):
            self.stop = merge_stops(self.stop, command)
        elif isinstance(command, Rollback):
            self.rollbacks += (command,)
        elif command is not None:
            self._needs.append(command.needed)
            if command.wait or self._save is None:
                self._save, self._is_put_off = command, False
        self._note_emptiness()

    def _note_emptiness(self) -> None:
        self.is_empty = not (self.stop or self.rollbacks or self._save or self._changes)

    @contextlib.contextmanager
    def keeping_the_course(self) -> Iterator[None]:
        """Drop the commands given inside, except a save and a stop that is not final."""
        scales, stop, rollbacks = list(self._scales), self.stop, self.rollbacks
        changes = {by: list(own) for by, own in self._changes.items()}
        yield
        self._scales, self._changes, self.rollbacks = scales, changes, rollbacks
        if self.stop and self.stop.final:
            self.stop = stop
        self.validate = False
        self._note_emptiness()

    def drop_factors_of(self, subscriber: Subscriber) -> None:
        self._scales.append((subscriber, None))

    def take_scales(self) -> Scales:
        scales, self._scales = self._scales, []
        return scales

    @property
    def wants_a_save(self) -> bool:
        return self._save is not None

    @property
    def forbids_saving(self) -> bool:
        """Whether a stop has said that the weights are bad."""
        return self.stop is not None and not self.stop.save

    def decide(self, may_pause: bool, disk_is_free: bool) -> Decision:
        """Without `may_pause`, a stop that is not final and a save that can wait are put off."""
        stop = self.stop if self.stop and (may_pause or self.stop.final) else None
        save = self._save is not None and (self._save.wait or (may_pause and disk_is_free))
        save = save and (may_pause or not self._is_put_off)
        # The last change of the rates wins, so sort them: the order of attaching must not matter.
        given = sorted(self._changes.items(), key=lambda each: (each[0].name, repr(each[1])))
        changes = sorted((x for _, own in given for x in own), key=lambda each: each.outside)
        stop, insists = ROLLING_BACK if self.rollbacks else stop, save and None in self._needs
        return Decision(save, stop, tuple(changes), insists=insists)

    def changes_of(self, kind: str) -> list[Change]:
        return [each for own in self._changes.values() for each in own if each.kind == kind]

    def put_off_save(self) -> None:
        """Any save that has been asked for so far now waits for `may_pause`."""
        self._is_put_off = True

    def note_saved(self, insists: bool = False) -> Needed:
        """Clear the request to save. Returns a function that says if the save is still needed."""
        needs, self._needs, self._save = self._needs, [], None
        self._note_emptiness()
        if insists or not needs:
            return lambda superseded: True
        return lambda superseded: any(each is None or each(superseded) for each in needs)

    def note_changed(self, done: Sequence[Change]) -> None:
        left = {by: [x for x in own if x not in done] for by, own in self._changes.items()}
        self._changes = {by: own for by, own in left.items() if own}
        self._note_emptiness()

    def drop_rollbacks(self) -> None:
        self.rollbacks = ()
        self._note_emptiness()

    def forget_undone_steps(self) -> None:
        """After a roll-back, keep only what came from outside: a pause, and people's changes."""
        self._scales, self._needs, self._save, self.validate = [], [], None, False
        if self.stop and (self.stop.final or not self.stop.save):
            self.stop = None
        self.note_changed([x for own in self._changes.values() for x in own if not x.outside])
        self.drop_rollbacks()
