"""What is done at a boundary: in one process what it asks for, and on several what any rank does.

Ranks do not wait for each other at a boundary unless they have something to settle. One that wants
a save, a stop or a validation waits for that step's vote. If all do, they meet at that step.
Otherwise the rest have gone on, and all meet at the next boundary.
"""

from dataclasses import dataclass

from engine.commands import Change, Stop, merge_stops
from engine.metrics.buffer import MetricBuffer
from engine.metrics.shared import SharedMetrics
from engine.runtime.collectives import Collectives
from engine.runtime.timers import Timers


@dataclass(slots=True)
class Wishes:
    save: bool = False
    stop: Stop | None = None
    validate: frozenset[str] = frozenset()
    failure: str | None = None
    """What went wrong first, on any rank."""
    unsavable: bool = False
    changes: tuple[Change, ...] = ()


def agree(
    own: Wishes, pause: bool, ranks: Collectives, metrics: MetricBuffer, timers: Timers
) -> Wishes:
    """What all ranks do now. `pause` is true on all at once, where they would meet anyway."""
    assert isinstance(metrics, SharedMetrics)
    mark = timers.mark()
    called = ranks.called_to_meet()
    timers.charge("ranks", mark)
    metrics.receive()
    mark = timers.mark()
    met = ranks.vote(called or pause or own != Wishes(), metrics.transfer_due())
    everyone = ranks.gather(own) if met else []
    timers.charge("ranks", mark)
    changes = [change for each in everyone for change in each.changes]
    return Wishes(
        save=any(each.save for each in everyone),
        stop=merge_stops(*(each.stop for each in everyone)),
        validate=frozenset[str]().union(*(each.validate for each in everyone)),
        failure=next((each.failure for each in everyone if each.failure), None),
        unsavable=any(each.unsavable for each in everyone),
        changes=tuple(x for n, x in enumerate(changes) if x not in changes[:n]),
    )
