"""Starts a run, and ends it in good order whatever goes wrong. For the training thread."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from engine.backprop import TURN
from engine.commands import Stop, strongest
from engine.errors import Abort
from engine.events import Closed, RunEnd
from engine.job import Job
from engine.loop import finished, train


@dataclass(frozen=True)
class Result:
    """How a run ended. `waits` gives the seconds that the training thread spent on each thing."""

    step: int
    epoch: int
    reason: str
    metrics: dict[str, float]
    waits: dict[str, float]


def run(job: Job, saved: Mapping[str, Any] | None, saved_at: Path | None = None) -> Result:
    job.load(saved)
    del saved  # It may map a file that is soon to be pruned.
    job.state.start_training()
    delivery, errors = job.delivery, []
    started, stop, outer_turn = False, Stop("failed", final=False), TURN.get()
    try:
        start = job.start_event(saved_at)
        delivery.decide(start)
        job.rates.release()
        job.rates.apply()
        # No rank goes on, and no writer touches a file, until every rank has accepted the run.
        delivery.stop = strongest(*job.ranks.gather(delivery.stop))
        started = True
        delivery.post(start)
        if job.at.final_reason is None and not finished(job):
            job.enter()
        stop = train(job)
        job.settle()
    except BaseException as error:
        errors.append(error)
        stop = Stop(f"{type(error).__name__}: {error}".rstrip(": "), final=False)
        if not job.ranks.many and not isinstance(error, Abort):
            with contextlib.suppress(Exception):  # The device itself may be what failed.
                job.ledger.settle()
    TURN.set(outer_turn)

    at, metrics = job.at, MappingProxyType(job.metrics())
    end = RunEnd(
        at.step, at.epoch, stop.reason, stop.final, bool(errors), metrics, delivery.waits()
    )
    try:
        _drain(job, end if started else None, errors)
    except BaseException as error:  # Ctrl-C while waiting.
        errors.insert(0, error)
        job.background.abandon()
    job.snapshots.close()

    waits = MappingProxyType(delivery.waits())
    if started:
        errors += delivery.close(replace(end, failed=bool(errors), waits=waits))
    errors += delivery.close(Closed(at.step, at.epoch))
    if not end.failed and all(isinstance(e, SystemExit | KeyboardInterrupt) for e in errors):
        job.ranks.vote()  # Rank 0's files are complete before any rank goes on to read them.
    if errors:
        for other in errors[1:]:
            errors[0].add_note(f"While the run was ending, also: {type(other).__name__}: {other}")
        raise errors[0]
    return Result(at.step, at.epoch, stop.reason, dict(metrics), dict(waits))


def _drain(job: Job, end: RunEnd | None, errors: list[BaseException]) -> None:
    if errors and isinstance(errors[0], Abort):
        raise errors.pop(0)
    if end is not None:
        job.delivery.post(end)
    job.feed.close()
    job.evaluator.close()
    job.background.drain()
    errors += [error for error in job.background.errors if error not in errors]
