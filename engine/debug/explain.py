"""`Engine.explain`: makes a step again, and walks back from it until the cause is found."""

import contextlib
import functools
from collections.abc import Callable

from trainbus.engine.debug.diagnosis import Diagnosis
from trainbus.engine.debug.explanation import Explanation
from trainbus.engine.debug.replay import REMEDY, History, Replay, ReplayFailed
from trainbus.engine.debug.watching import WatchedStep
from trainbus.engine.run.config import EngineConfig, FitConfig

MOST_STEPS_BACK = 4
"""How many earlier steps are looked into."""
NOT_VERIFIED = "The run has no record of these steps, so the replay is not verified."


def explain(config: EngineConfig, fit: FitConfig, step: int, skipped: int) -> Explanation:
    history = Replay(config, fit).history
    asked = history.before_skipping(step, skipped) if skipped else history
    checked: tuple[int, str | None] = 0, None
    if skipped:  # The record has only the steps that replaced the skipped ones.
        with contextlib.suppress(ValueError):  # There may be none.
            checked = _check(Replay(config, fit, history), int(asked.holds_until) + 1)
    look_into = functools.partial(_look_into, config, fit, asked)
    try:
        found, watched, (matches, difference) = look_into(step, False)
    except ReplayFailed as error:
        return Explanation(step=step, verified=False, findings=(f"Unsure: {error}",))
    try:
        lines, cause = _walk_back(found, lambda earlier: look_into(earlier, True)[0], fit)
    finally:
        watched.probe.bookmark.stay()
    matches, difference = max(matches, checked[0]), difference or checked[1]
    if difference:
        warning = "So these findings may be about a different step."
        lines.insert(0, f"The replay differs from the record: {difference}. {warning} {REMEDY}")
    elif matches:
        tolerance = watched.replay.tolerance
        within = f", to within {tolerance:.1%}" * bool(tolerance)
        lines.append(f"The replay matches the record up to step {matches:,}{within}.")
    else:
        lines.append(NOT_VERIFIED)
    indices = [each.indices for each in found.taken if each.indices is not None]
    return Explanation(
        step=step,
        epoch=found.epoch,
        batches=[each.batch for each in found.taken],
        indices=indices if found.loader and len(indices) == len(found.taken) else None,
        metrics=found.outcome.metrics,
        grad_norms=found.outcome.grad_norms,
        first_nonfinite=(cause.module if cause.outcome.fails else None) or found.module,
        culprits=cause.culprits,
        began_at=cause.step,
        error=found.outcome.error,
        verified=False if difference else bool(matches) or None,
        findings=tuple(lines),
    )


def _check(replay: Replay, step: int) -> tuple[int, str | None]:
    with replay.running(step - 1):
        replay.go_to(step)
        return replay.compare()


def _look_into(
    config: EngineConfig, fit: FitConfig, history: History, step: int, led_to_trouble: bool
) -> tuple[Diagnosis, WatchedStep, tuple[int, str | None]]:
    replay = Replay(config, fit, history)
    with replay.running(step - 1):
        watched = WatchedStep(replay, step)
        verdict, found = replay.compare(), Diagnosis(watched)
        found.find_the_cause(led_to_trouble, is_the_runs_step=verdict[1] is None)
    return found, watched, verdict


def _walk_back(
    found: Diagnosis, look_into: Callable[[int], Diagnosis], fit: FitConfig
) -> tuple[list[str], Diagnosis]:
    """The findings from that step back to the cause, and the earliest step's diagnosis."""
    lines = list(found.lines)
    for _ in range(MOST_STEPS_BACK):
        if found.earlier is None or found.earlier <= fit.start_at[0]:
            break
        try:
            found = look_into(found.earlier)
        except ValueError as error:  # No checkpoint is early enough.
            lines.append(str(error))
            break
        lines += [f"Going back to step {found.step:,}.", *found.lines]
    if found.earlier:
        lines.append(f"Unsure: the cause lies earlier. Explain step {found.earlier:,} next.")
    elif found.earlier is not None:
        lines.append("No sample is to blame: the run began with such weights.")
    return lines, found
