"""Carries out `Rollback` commands, between two passes of the loop. For the training thread."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from engine.bus.dispatch import Dispatcher
from engine.bus.signals import Bus
from engine.commands import Rollback
from engine.protocols import Loadable
from engine.run.checkpointing import Checkpointer
from engine.run.journal import Journal
from engine.runtime.collectives import Collectives
from engine.runtime.timers import Timers
from engine.schema import Contents, Position
from engine.state.compatibility import contents_of

ROLLED_BACK = "rolled back"
"""The key in `waits` for the steps that were undone, and for going back."""


@dataclass
class Rollbacks:
    """All ranks must call each method together."""

    position: Position
    bus: Bus
    dispatcher: Dispatcher
    checkpointer: Checkpointer
    journal: Journal
    ranks: Collectives
    timers: Timers

    def wanted(self) -> list[Rollback]:
        """Those of all ranks, the latest steps first. A run that is failing makes none."""
        own = self.dispatcher.commands.rollbacks, bool(self.dispatcher.pool.errors)
        everyone = self.ranks.gather(own)
        if any(failing for _, failing in everyone):
            return []
        return _joined(each for rollbacks, _ in everyone for each in rollbacks)

    def carry_out(self, wanted: list[Rollback], began_at: int) -> Path | None:
        """Put them on record and load the checkpoint, whose path is returned.

        `began_at` is the step from which the time in "step" has been counted.
        """
        step, epoch, checkpointer = self.position.step, self.position.epoch, self.checkpointer
        mark, commands = self.timers.mark(), self.dispatcher.commands
        checkpointer.snapshots.settle()
        self.ranks.barrier()  # Rank 0's checkpoints are on disk.
        try:
            saved, path = self._checkpoint_before(wanted[-1].first)
        except ValueError:
            commands.rollbacks = []
            self.dispatcher.release()
            checkpointer.save()
            raise
        self.dispatcher.discard_held()
        checkpointer.snapshots.forget_unsent()
        commands.forget_bad_steps()
        for each in wanted:
            details = {"first": int(each.first), "last": int(each.last), "to": saved["step"]}
            self.journal.add(step, epoch, "rollback", _words(each, saved["step"]), details)
        self.journal.write()
        self.journal.wait_until_written()  # Only then may the later checkpoints be deleted.
        self.journal.stand_at(saved)
        checkpointer.go_back(saved)
        self.timers.charge(ROLLED_BACK, mark)
        undone = (step - saved["step"]) / max(step - began_at, 1)
        self.timers.move("step", ROLLED_BACK, share=min(undone, 1.0))
        return path

    def resume_point(self, saved: Contents, path: Path | None) -> tuple[Contents, Path | None]:
        """An earlier checkpoint, if a kill came between a roll-back's record and its clean-up."""
        first = self.journal.first_bad_step()
        if first is not None and first <= saved["step"]:
            saved, path = self._checkpoint_before(first)
            self.journal.stand_at(saved)
        return saved, path

    def _checkpoint_before(self, step: int) -> tuple[Contents, Path | None]:
        keepers = [x.target for x in self.bus.subscribers if hasattr(x.target, "checkpoint_before")]
        found: list[Loadable | None] = [each.checkpoint_before(step) for each in keepers]
        newest = max(filter(None, found), key=lambda each: getattr(each, "step", 0), default=None)
        if newest is None:
            remedy = "Keep more, with keep=..., or give the subscriber a rollback_reach."
            raise ValueError(
                f"Cannot roll back over step {step}: there is no checkpoint before it. "
                + (remedy if keepers else "Attach a RunFolder or Checkpoints.")
            )
        return contents_of(newest), getattr(newest, "path", None)


def _joined(rollbacks: Iterable[Rollback]) -> list[Rollback]:
    """Ranges that overlap become one. With the latest first, none renumbers the next."""
    joined: list[Rollback] = []
    for each in sorted(rollbacks, key=lambda each: (each.first, each.last, each.reason)):
        if joined and each.first <= joined[-1].last:
            joined[-1] = replace(joined[-1], last=max(joined[-1].last, each.last))
        else:
            joined.append(each)
    return joined[::-1]


def _words(rollback: Rollback, to: int) -> str:
    first, last = rollback.first, rollback.last
    steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
    words = f"rolled back to step {to:,}, to skip the batches of {steps}"
    return f"{words}: {rollback.reason}" if rollback.reason else words
