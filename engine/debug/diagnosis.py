"""What one step shows: what happened in it, in which module, and which samples are to blame."""

import math
import traceback

import torch

from trainbus._common import steps
from trainbus.engine.data.indices import listed
from trainbus.engine.debug.culprits import Search, levels_of, unloadable
from trainbus.engine.debug.probe import Outcome, Taken, modules_of
from trainbus.engine.debug.tracing import LossLines, Origin, Trace, is_finite, users_line
from trainbus.engine.debug.watching import WatchedStep
from trainbus.engine.ranks.collectives import in_turns

OTHER_BATCHES = 16
"""How many other batches are tried at the step's weights, to tell bad data from bad weights."""
LOOK_BACK, STRETCH = 1000, 10
"""The healthy loss is the lowest maximum of `STRETCH` steps in a row, in the last `LOOK_BACK`."""
SICK, DIVERGED = 3.0, 10.0
"""Multiples of the healthy loss."""
STEADY_SAMPLES = 8
"""With so many samples in a step, even a single loss says what is healthy."""
LOWER_RATES = 0.1, 0.01


class Diagnosis:
    """Diagnoses one step. All ranks work together, and reach the same diagnosis."""

    def __init__(self, watched: WatchedStep) -> None:
        self._watched, self._probe, self._attempt = watched, watched.probe, watched.replay.attempt
        self._ranks, self.loader = self._attempt.ranks, self._attempt.loop.feed.indexed_loader
        self.step, self.epoch, self.outcome = watched.step, watched.epoch, watched.outcome
        self.taken: list[Taken] = in_turns(self._ranks.gather(watched.taken))
        self._in_loader = any(self._ranks.gather(watched.unloaded is not None))
        self._others = [] if self._in_loader else list(watched.later_batches(OTHER_BATCHES))
        self.lines: list[str] = []
        self.culprits: list[int] = []
        self.earlier: int | None = None
        """The step to look at next, if the weights were bad before this one."""
        self._say_what_happened()
        self.module = self._find_module() if self.outcome.fails and not self._in_loader else None

    def _say_what_happened(self) -> None:
        outcome, say = self.outcome, self.lines.append
        where = f"Step {self.step:,}, in epoch {self.epoch}"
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
        outcome, say, trace = self.outcome, self.lines.append, self._watched.trace
        if error := outcome.error:
            if module := next(filter(None, self._ranks.gather(trace.innermost)), None):
                say(f"The error comes from {self._named(module)}.")
            if line := users_line(reversed(list(traceback.walk_tb(error.__traceback__)))):
                say(f"The last line of yours before it is {line}.")
        origin, is_forward = self._origin(trace)
        has_masks = bool(origin and is_forward and self._is_also_in_a_good_batch(origin))
        origin = None if has_masks else origin
        if not (error or (origin and origin.module)):  # Compiled code hides its modules and lines.
            lines = LossLines(trace := Trace(modules_of(self._attempt.config.state), has_masks))
            for taken in self.taken:
                with torch.compiler.set_stance("force_eager"), trace.watching(), lines:
                    self._probe(taken)
            origin, is_forward = self._origin(trace)
            line = lines.forward if is_forward else lines.backward
        way = "forward" if is_forward else "backward"
        if origin and origin.module:
            verb = "first comes out of" if origin.came_in else "first arises in"
            say(f"A NaN or infinity {verb} {self._named(origin.module)}, in the {way} pass.")
            if origin.came_in and not is_finite([each.batch for each in self.taken]):
                say("The batch already contains a NaN or an infinity.")
            elif origin.came_in:
                say("The model's input already contains a NaN or an infinity.")
        elif all(map(math.isfinite, outcome.sizes.values())) and outcome.ruined:
            say(f"The gradients are finite, and the optimizer's step ruins {outcome.ruined}.")
        elif not error:
            place = f"the loss's {way} pass" + f", at {line}" * bool(line)
            say(f"A NaN or infinity first arises outside the modules, in {place}.")
        return origin.module if origin else None

    def _is_also_in_a_good_batch(self, origin: Origin) -> bool:
        """A model may put -inf into every output, to rule some classes out."""
        if not self._others:
            return False
        with (trace := Trace(modules_of(self._attempt.config.state))).watching():
            is_good = not self._probe(self._others[0]).fails
        return is_good and origin in self._ranks.gather(trace.forward)

    def _origin(self, trace: Trace) -> tuple[Origin | None, bool]:
        """Where the value arose on any rank, and whether that was in the forward pass."""
        outcome = self.outcome
        is_forward = bool(outcome.error) or not all(map(math.isfinite, outcome.losses.values()))
        everyone = self._ranks.gather((trace.forward, trace.backward))
        forward, backward = (next(filter(None, each), None) for each in zip(*everyone, strict=True))
        if is_forward or (forward and not outcome.losses):
            return forward, True
        return backward, False

    def _named(self, module: str) -> str:
        return f"{module!r} ({type(modules_of(self._attempt.config.state)[module]).__name__})"

    def find_the_cause(self, led_to_trouble: bool, is_the_runs_step: bool) -> None:
        """Blame samples or the rate, set `earlier`, or say that the cause is not known.

        `led_to_trouble` says that the weights are known to be bad soon after this step.
        """
        watched, outcome, say = self._watched, self.outcome, self.lines.append
        if self._in_loader:
            own = unloadable(watched.unloaded, self.loader) if watched.unloaded else []
            if not self._blame([x for each in self._ranks.gather(own) for x in each], True):
                say("Unsure: no single sample raises when it is loaded by itself.")
            return
        if watched.ruined:
            name, self.earlier = watched.ruined
            return say(f"{name} was not finite before this step.")
        others = [self._probe(each) for each in self._others]
        self._levels = levels_of(others)
        all_fail = sum(map(self._fails_alike, others)) > len(others) / 2
        if not outcome.error and self._go_back_if_bad_before(all_fail):
            return
        if led_to_trouble and self._blame_the_rate():
            return
        bad = [(x, found) for x in self.taken if self._is_bad(found := self._probe(x))]
        if bad and not outcome.fails:
            usual = ", ".join(f"{name} is {x.usual:.4g}" for name, x in self._levels.items())
            say(f"That is a spike. For other batches at these weights, {usual}.")
        donor = self._best_donor(others)
        may_blame = outcome.fails or is_the_runs_step
        if may_blame and self._blame_samples(bad, donor, all_fail):
            return
        if all_fail:
            say("No sample is to blame: at these weights, other batches fail too.")
        elif bad:
            say("Unsure: other batches are fine, and no single sample of this one stands out.")
        elif outcome.fails:
            say("Unsure: each batch is fine when it is tried again by itself.")
        elif led_to_trouble:
            say("Unsure: this step is like other batches, and a lower rate does not tell either.")
        else:
            say("No sample is to blame: the step is like other batches at these weights.")

    def _best_donor(self, others: list[Outcome]) -> Taken | None:
        """Choose a good batch to put samples into. Avoid duplicates, on which some losses fail."""
        own = {index for taken in self.taken for index in taken.indices or ()}

        def drawbacks(pair: tuple[Taken, Outcome]) -> tuple[float, ...]:
            batch, outcome = pair
            noise = 0.0 if self.outcome.fails else sum(outcome.losses.values())
            return -batch.size, len(own.intersection(batch.indices or ())), noise

        pairs = zip(self._others, others, strict=True)
        good = [pair for pair in pairs if not self._is_bad(pair[1])]
        return min(good, key=drawbacks)[0] if good else None

    def _fails_alike(self, outcome: Outcome) -> bool:
        return bool(outcome.error) if self.outcome.error else outcome.fails

    def _is_bad(self, outcome: Outcome) -> bool:
        return self._fails_alike(outcome) if self.outcome.fails else self._is_unusual(outcome)

    def _go_back_if_bad_before(self, all_fail: bool) -> bool:
        """If other batches are bad at these weights too, find the step at which that began."""
        losses = self._earlier_losses()
        healthy = _healthy_levels(losses, sum(each.size for each in self.taken) >= STEADY_SAMPLES)
        levels = map(self._levels.get, steps.loss_names(self.outcome.metrics))
        now = sum(each.usual for each in levels if each)
        rise = now / healthy[-1] if healthy[-1] > 0 else 0.0
        sick = 0
        while sick < len(losses) and 0 < SICK * healthy[-2 - sick] < losses[-1 - sick]:
            sick += 1
        if not (rise > SICK or (all_fail and sick)):
            return False
        how = "fail too" if all_fail else f"have {rise:.3g} times the loss of the earlier steps"
        self.lines.append(f"The weights were bad before this step: other batches {how}.")
        self.earlier = self.step - max(sick, 1)
        return True

    def _earlier_losses(self) -> list[float]:
        """The losses of the steps just before this one, as far back as all are known."""
        replay, first = self._watched.replay, max(self.step - 1 - LOOK_BACK, 0)
        rows = replay.recorded(first, self.step - 1)
        rows |= {k: steps.row_of(v.metrics, 0, {}) for k, v in replay.events.items()}
        losses = []
        for step in range(self.step - 1, first, -1):
            if step not in rows or rows[step].loss == steps.NO_LOSS:
                break
            losses.append(math.inf if math.isnan(rows[step].loss) else rows[step].loss)
        return losses[::-1]

    def _blame_the_rate(self) -> bool:
        """Blame the rate if other batches also diverge from here, but not at a lower rate."""
        name = next(iter(self._levels), None)
        if not (name and self._levels[name].hard > 0 and self._attempt.loop.rates.can_be_steered):
            return False
        level = self._levels[name]
        usual = [x for x in self._others if not self._is_unusual(self._probe(x))]

        def goes_above(factor: float, times: float) -> bool:
            found = self._probe.train_on(usual, factor)
            return any(x.fails or x.sizes.get(name, 0) > times * level.hard for x in found)

        if len(usual) < OTHER_BATCHES / 2 or not goes_above(1.0, DIVERGED):
            return False
        if factor := next((each for each in LOWER_RATES if not goes_above(each, SICK)), None):
            self.lines.append(
                "No sample is to blame: the rate is too high. From these weights, other batches "
                f"diverge too, and at {factor:g} times the rate they do not."
            )
        return factor is not None

    def _is_unusual(self, outcome: Outcome) -> bool:
        sizes, levels = outcome.sizes, self._levels.items()
        return outcome.fails or any(sizes.get(k, v.spike) > v.spike for k, v in levels)

    def _blame_samples(
        self, bad: list[tuple[Taken, Outcome]], donor: Taken | None, all_fail: bool
    ) -> bool:
        search = Search(self._probe, self._is_bad, self._levels, donor, self.loader, self._ranks)
        culprits, doubtful, start = [], [], 0
        for taken in self.taken:
            names = taken.indices or range(start, start + taken.size)
            for outcome in (found for each, found in bad if each is taken):
                culprits += [names[row] for row in search.culprits_in(taken, outcome)]
                doubtful += [names[row] for row in search.doubtful]
            start += taken.size
        if all_fail and len(culprits) > start / 2:
            return False
        is_found = self._blame(culprits, bool(self.taken and self.taken[0].indices))
        if doubtful:
            self.lines.append(f"These have a high loss, but may just be hard: {listed(doubtful)}.")
        return is_found

    def _blame(self, culprits: list[int], are_indices: bool) -> bool:
        self.culprits = sorted(set(culprits))
        if culprits and are_indices:
            self.lines.append(f"To blame, by dataset index: {listed(self.culprits, self.loader)}.")
        elif culprits:
            self.lines.append(f"To blame, by row of the step's batches: {listed(self.culprits)}.")
        return bool(culprits)


def _healthy_levels(losses: list[float], is_steady: bool) -> list[float]:
    """What counted as a healthy loss before each of these steps, and after the last. 0 if none."""
    levels, lowest = [0.0], math.inf
    for count in range(1, len(losses) + 1):
        highest = max(losses[max(count - STRETCH, 0) : count])
        if count >= 3 or is_steady:  # One or two losses say little, so they get a margin.
            lowest = min(lowest, highest if count >= 3 else SICK * highest)
        levels.append(min(lowest, highest))
    return levels
