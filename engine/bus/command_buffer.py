"""The commands given since the last boundary."""

from engine.bus.subscribers import Subscriber
from engine.commands import (
    Change,
    Command,
    Log,
    Rollback,
    Save,
    ScaleLR,
    Stop,
    commands_in,
    merge_stops,
)


class CommandBuffer:
    """Handlers add to it, and the loop carries out what it finds at the next boundary."""

    def __init__(self) -> None:
        self.stop: Stop | None = None
        self.save = False
        self.logged: dict[str, object] = {}
        """This is emptied after each event, and not at the boundary."""
        self.save_when_free = False
        self.scales: list[tuple[Subscriber, ScaleLR | None]] = []
        """None in place of a command says that the subscriber has been detached."""
        self.rollbacks: list[Rollback] = []
        self.changes: list[Change] = []

    def forget_bad_steps(self) -> None:
        """After a roll-back. Only what comes from outside the run still holds."""
        self.rollbacks, self.scales, self.logged, self.save = [], [], {}, False
        if self.stop and (self.stop.final or not self.stop.save):
            self.stop = None

    def add(self, subscriber: Subscriber, answer: object) -> Command | list[Command]:
        """Take what a handler returned. Returns it, with anything nested as one flat list."""
        if isinstance(answer, ScaleLR):
            if subscriber.attached:
                self.scales.append((subscriber, answer))
        elif isinstance(answer, Stop):
            self.stop = merge_stops(self.stop, answer)
        elif isinstance(answer, Log):
            self.logged.update(answer.values)
        elif isinstance(answer, Save):
            self.save |= answer.wait
            self.save_when_free = True
        elif isinstance(answer, Rollback):
            self.rollbacks.append(answer)
        elif isinstance(answer, Change):
            self.changes.append(answer)
        else:
            commands = commands_in(answer, subscriber.label)
            for command in commands:
                self.add(subscriber, command)
            return commands
        return answer
