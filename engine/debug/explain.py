"""`Engine.explain`: makes a step again, looks for what is to blame, and puts that in words."""

import contextlib
import math
import statistics

import torch

from trainbus.engine.debug.culprits import culprits_in, levels_of, unloadable
from trainbus.engine.debug.explanation import Explanation
from trainbus.engine.debug.probe import Outcome, Probe, Taken, modules_of
from trainbus.engine.debug.replay import History, Replay
from trainbus.engine.debug.tracing import Origin, Trace, is_finite
from trainbus.engine.ranks.collectives import in_turns
from trainbus.engine.run.config import EngineConfig, FitConfig
from trainbus.engine.run.trail import listed

OTHER_BATCHES = 16
"""So many other batches are tried at the step's weights. That tells the data from the model."""
DIVERGED, HIGH = 10.0, 2.0
"""Their loss, as a multiple of the earlier steps', that clears every sample; and that is named."""


def explain(config: EngineConfig, fit: FitConfig, step: int, skipped: int) -> Explanation:
    replay, found = Replay(config, fit, step), []
    history = History(replay.attempt.journal.stored())
    asked = history.before_skipping(step, skipped) if skipped else history
    if skipped:  # The log has only the steps that took the skipped ones' place, so check by those.
        check = Replay(config, fit, int(asked.holds_until) + 1)
        with contextlib.suppress(ValueError):  # There may be none.
            check.run(history, lambda: None)
        replay.verified_until, replay.difference = check.verified_until, check.difference
    replay.run(asked, lambda: found.append(Diagnosis(replay).explanation()))
    return found[0]


class Diagnosis:
    """All ranks work it out together, and come to the same one."""

    def __init__(self, replay: Replay) -> None:
        assert replay.probe
        self._replay, self._ranks, self._outcome = replay, replay.attempt.ranks, replay.outcome
        self._probe: Probe = replay.probe
        self._loader = replay.attempt.loop.feed.indexed_loader
        self._taken: list[Taken] = in_turns(self._ranks.gather(replay.taken))
        self._in_loader = any(self._ranks.gather(replay.unloaded is not None))
        self._lines: list[str] = []

    def explanation(self) -> Explanation:
        replay, outcome = self._replay, self._outcome
        indices = [each.indices for each in self._taken if each.indices is not None]
        self._say_what_happened()
        module = self._find_module() if outcome.fails and not self._in_loader else None
        culprits = self._find_culprits()
        if (until := replay.verified_until) and not replay.difference:
            self._lines.append(f"The replay met the log up to step {until:,}.")
        elif not replay.difference:
            self._lines.append("The log has no row of these steps, so the replay is not verified.")
        return Explanation(
            step=replay.step,
            epoch=replay.epoch,
            batches=[each.batch for each in self._taken],
            indices=indices if self._loader and len(indices) == len(self._taken) else None,
            metrics=outcome.metrics,
            grad_norms=outcome.grad_norms,
            first_nonfinite=module,
            culprits=culprits,
            error=outcome.error,
            verified=False if replay.difference else bool(replay.verified_until) or None,
            findings=tuple(self._lines),
        )

    def _say_what_happened(self) -> None:
        replay, outcome, say = self._replay, self._outcome, self._lines.append
        if replay.difference:
            say(
                f"The replay does not meet the log: {replay.difference}. So what follows may be of "
                "another step. Build and seed the job as it was, and give explain fit's arguments."
            )
        where = f"Step {replay.step:,}, in epoch {replay.epoch}"
        if error := outcome.error:
            who = "the loader raises" if self._in_loader else "it raises"
            say(f"{where}: {who} {type(error).__name__}: {str(error).strip()[-300:]}")
        else:
            numbers = ", ".join(f"{name} is {x:.4g}" for name, x in outcome.sizes.items())
            say(f"{where}: {numbers or 'it reports no loss'}.")
        if not outcome.fails and (norms := outcome.grad_norms):
            largest = sorted(norms, key=lambda name: -norms[name])[:3]
            say(f"The largest gradients: {', '.join(f'{k} {norms[k]:.3g}' for k in largest)}.")

    def _find_module(self) -> str | None:
        outcome, say, trace = self._outcome, self._lines.append, self._replay.trace
        if outcome.error and (
            module := next(filter(None, self._ranks.gather(trace.innermost)), None)
        ):
            say(f"The error comes from {self._named(module)}.")
        origin, is_forward = self._origin(trace)
        if origin is None and not outcome.error:  # Compiled code hides its modules.
            trace = Trace(modules_of(self._replay.config.state))
            with torch.compiler.set_stance("force_eager"):
                for taken in self._taken:
                    with trace.watching():
                        self._probe(taken)
            origin, is_forward = self._origin(trace)
        if origin and origin.module:
            verb = "first comes out of" if origin.came_in else "first arises in"
            way = "forward" if is_forward else "backward"
            say(f"A NaN or infinity {verb} {self._named(origin.module)}, in the {way} pass.")
            if origin.came_in:
                in_data = not is_finite([each.batch for each in self._taken])
                say("The batch holds one." if in_data else "The model was called with one.")
        elif all(map(math.isfinite, outcome.sizes.values())) and outcome.ruined:
            say(f"The gradients are finite, and the optimizer's step makes {outcome.ruined} NaN.")
        elif not outcome.error:
            way = "forward" if is_forward else "backward"
            say(f"A NaN or infinity first arises outside the modules, in the loss's {way} pass.")
        return origin.module if origin else None

    def _origin(self, trace: Trace) -> tuple[Origin | None, bool]:
        """Where the value arose on any rank, and whether that was in the forward pass."""
        outcome = self._outcome
        is_forward = bool(outcome.error) or not all(map(math.isfinite, outcome.losses.values()))
        everyone = self._ranks.gather((trace.forward, trace.backward))
        forward, backward = (next(filter(None, each), None) for each in zip(*everyone, strict=True))
        if is_forward or (forward and not outcome.losses):
            return forward, True
        return backward, False

    def _named(self, module: str) -> str:
        return f"{module!r} ({type(modules_of(self._replay.config.state)[module]).__name__})"

    def _find_culprits(self) -> list[int]:
        replay, say = self._replay, self._lines.append
        if self._in_loader:
            own = unloadable(replay.unloaded, self._loader) if replay.unloaded else []
            return self._name([index for each in self._ranks.gather(own) for index in each], True)
        if replay.ruined:
            name, step = replay.ruined
            remedy = f"Explain step {step:,}" + " or an earlier one" * (step == replay.began_at)
            say(f"No sample is to blame: {name} was NaN already. {remedy}, which made it so.")
            return []
        others = [self._probe(each) for each in list(replay.later_batches(OTHER_BATCHES))]
        levels = levels_of(others)
        rise = max((levels[k][0] / x for k, x in self._earlier().items() if k in levels), default=0)

        def is_bad(outcome: Outcome) -> bool:
            if self._outcome.error or self._outcome.fails:
                return bool(outcome.error) if self._outcome.error else outcome.fails
            sizes = outcome.sizes
            return outcome.fails or any(sizes.get(k, top) > top for k, (_, top) in levels.items())

        is_shared = sum(map(is_bad, others)) > len(others) / 2
        bad = [each for each in self._taken if is_bad(self._probe(each))]
        culprits, start = [], 0
        for taken in self._taken if self._outcome.error or rise < DIVERGED else ():
            # A batch of one has no good sample to compare with, so the other batches decide.
            if any(taken is each for each in bad) and not (taken.size == 1 and is_shared):
                rows = culprits_in(taken, self._probe, is_bad, self._loader, self._ranks)
                culprits += [taken.indices[row] if taken.indices else start + row for row in rows]
            start += taken.size
        if bad and not self._outcome.fails:
            usual = ", ".join(f"{name} is {level:.4g}" for name, (level, _) in levels.items())
            say(f"That is a spike. For other batches at these weights, {usual}.")
        if culprits and not (is_shared and len(culprits) > start / 2):
            return self._name(culprits, bool(self._taken[0].indices))
        if is_shared or rise > HIGH:
            how = "fail too" if is_shared else f"have {rise:.3g} times the earlier steps' loss"
            hint = "" if self._outcome.error else " If the loss had been rising, lower the rate."
            say(f"No sample is to blame: at these weights, other batches {how}.{hint}")
        elif bad:
            say("No single sample is to blame, but the batch as a whole: other batches are fine.")
        elif self._outcome.fails:
            say("No sample is to blame: each batch is fine when it is tried again by itself.")
        else:
            say("No sample is to blame: the step is like other batches at these weights.")
        return []

    def _earlier(self) -> dict[str, float]:
        """For each loss, a positive value that it had before things went wrong."""
        replay, found = self._replay, {}
        steps = [each.metrics for each in replay.events if each.step < replay.step]
        for name in self._outcome.losses:
            values = [x for each in steps if math.isfinite(x := each.get(name, math.nan))]
            early = [*values[:5], replay.earlier_means.get(name, 0.0)]
            usual = max(early[0], early[-1], statistics.median_low(early))
            if usual > 0:
                found[name] = usual
        return found

    def _name(self, culprits: list[int], are_indices: bool) -> list[int]:
        culprits = sorted(set(culprits))
        what = "dataset index" if are_indices else "row of the step's batches"
        if culprits:
            self._lines.append(f"To blame, by {what}: {listed(culprits)}.")
        else:
            self._lines.append("No single sample could be found that raises by itself.")
        return culprits
