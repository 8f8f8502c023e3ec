"""Makes one more step after a clean stop, so that the resume has a loss to compare with.

After a crash, the steps since the last checkpoint serve that purpose. A clean stop leaves none.
"""

from collections.abc import Callable

from trainbus._common.trees import ReadOnlyDict
from trainbus.engine.metrics.values import bring_to_host, merge, of_all_ranks
from trainbus.engine.optim.backprop import Backprop
from trainbus.engine.protocols import Loadable
from trainbus.engine.run.loop import TrainLoop
from trainbus.engine.run.run_state import contents_of
from trainbus.engine.runtime.device import Device

MAX_STEP_SECONDS, MAX_STATE_BYTES = 2.0, 2e9
"""A cluster kills the process soon after its signal, so a larger job skips this step."""


def witness_step(
    loop: TrainLoop, device: Device, before: Callable[[int], Loadable | None], steps_made: int
) -> ReadOnlyDict[float] | None:
    """Make the next step and undo it. Returns its metrics, or None if it cannot be made.

    No event is sent. The state is restored from the checkpoint on disk, which `before` finds.
    """
    position, ranks, snapshots = loop.position, loop.ranks, loop.run_state.snapshots
    seconds = loop.timers.longest_first()
    is_quick = (seconds["step"] + seconds["data"]) / steps_made < MAX_STEP_SECONDS
    comes_next = position.in_epoch and not (position.data_ended or position.validation_due)
    is_plain = type(loop.updater.step) is Backprop and not loop.journal.skips[position.step + 1]
    is_plain = is_plain and loop.feed.is_open and loop.feed.can_go_back
    fits = loop.run_state.saved_step == position.step and snapshots.nbytes < MAX_STATE_BYTES
    if not all(
        ranks.gather(is_quick and comes_next and is_plain and fits and not loop.failures.main)
    ):
        return None
    snapshots.settle()
    ranks.barrier()
    checkpoint = before(position.step + 1)
    is_there = getattr(checkpoint, "step", None) == position.step and not loop.failures.main
    if not all(ranks.gather(is_there)) or checkpoint is None:
        return None
    snapshots.close()  # Free the host buffers, to make room for the checkpoint.
    saved = contents_of(checkpoint)
    try:
        with loop.bus.muted():
            readings, _ = loop.updater.update(position.epoch)
    except Exception:
        if ranks.is_distributed:  # The others are waiting for this rank's gradients.
            raise
        return None  # If the cause lasts, the resume raises it.
    finally:
        loop.timers.phase = "ending"
        loop.run_state.undo_update(saved)
    bring_to_host(readings, device)
    everyone = of_all_ranks(ranks.gather(readings), bool(loop.feed.global_turns))
    return ReadOnlyDict(merge(everyone)[0]) or None
