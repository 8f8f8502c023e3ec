"""Stops a run whose weights are no longer finite, or whose updates are all being skipped.

A healthy step costs nothing extra. The weights are checked only where the loop waits for the device
anyway, or after a loss or a snapshot was not finite.
"""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from trainbus._checkpoint.schema import EXTRA_PARAMETERS
from trainbus._common.tensors import local_part
from trainbus.engine.commands import Stop
from trainbus.engine.metrics.buffer import MetricBuffer
from trainbus.engine.optim.backprop import can_skip
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.run.position import Position
from trainbus.engine.runtime.device import Device
from trainbus.engine.state.finite import all_finite, is_finite
from trainbus.engine.state.registry import State

SKIPPED_UPDATES = 100
"""This many skipped updates in a row stop the run. fp16 needs about 15 to find its loss scale."""
SKIPPED_WHOLE_RUN = 25
"""A run of at least this many steps has diverged too, if all of its updates were skipped."""
FIRST_LOSS_SCALE = 2.0**16
LOWEST_LOSS_SCALE = FIRST_LOSS_SCALE / 2.0**SKIPPED_UPDATES


class Divergence:
    """Watches the weights, but lets a guard roll back first. Only `judge` runs on the copier."""

    def __init__(
        self,
        state: State,
        position: Position,
        metrics: MetricBuffer,
        device: Device,
        ranks: Collectives,
        rollback_reach: int,
    ) -> None:
        self._state, self._position, self._metrics = state, position, metrics
        self._device, self._ranks, self.rollback_reach = device, ranks, rollback_reach
        steppers = filter(can_skip, state.steppers)
        self._skipped = {f"train/{p}skipped": 0 for x in steppers for p in ("", state.prefixes[x])}
        """For each metric that counts skipped updates, the number of skips in a row."""
        if self._skipped:
            metrics.on_step = self._count_skips
        self._with_masks: set[str] = set()
        self._suspected_at: int | None = None
        self._sums: tuple[int, Callable[[], list[float]]] | None = None
        """The step after which the weights were summed, and a function that returns the sums."""
        self._is_stuck = self.is_active = False
        """While `is_active`, the loop calls `look` at each boundary."""

    def start(self) -> None:
        """Call this after a start, a resume or a roll-back, once the weights are loaded."""
        self._skipped = dict.fromkeys(self._skipped, 0)
        self._suspected_at = self._sums = None
        self._is_stuck = self.is_active = False
        # A learned table, such as a CRF's, may mask entries with -inf, but never with NaN or +inf.
        weights = self._weights().items()
        self._with_masks = {name for name, x in weights if not is_finite(x) and _is_masked(x)}

    def _weights(self) -> dict[str, Tensor]:
        """The tensors that require grad. If there are none, all parameters."""
        named = self._state.named_tensors()
        known = set(map(id, named.values()))
        loose = (each for each in self._state.trained_parameters() if id(each) not in known)
        named |= {f"{EXTRA_PARAMETERS}.{place}": each for place, each in enumerate(loose)}
        trained = {name: each for name, each in named.items() if each.requires_grad}
        return trained or {name: x for name, x in named.items() if isinstance(x, nn.Parameter)}

    def _is_ruined(self, name: str, weight: Tensor) -> bool:
        return not (is_finite(weight) or (name in self._with_masks and _is_masked(weight)))

    def own_ruined_weight(self) -> str | None:
        weights = {name: each.data for name, each in self._weights().items()}
        if all_finite(weights.values()):
            return None
        return min((name for name, x in weights.items() if self._is_ruined(name, x)), default=None)

    def ruined_weight(self) -> str | None:
        """Name a weight that is not finite. All ranks must call this, and it syncs the device."""
        return min(filter(None, self._ranks.gather(self.own_ruined_weight())), default=None)

    def stop_for(self, weight: str) -> Stop:
        step = self._position.step
        return Stop(f"diverged: {weight} is not finite at step {step}", save=False)

    def judge(self, step: int, not_finite: Mapping[str, Tensor]) -> tuple[str | None, str | None]:
        """Classify a snapshot's tensors that are not finite. This runs on the copier's thread.

        Returns the name of a ruined weight, and the name of a flaw that leaves the weights usable:
        a NaN in a buffer, or overflowed optimizer state. Infinity in a buffer is allowed, as in
        masks.
        """
        weights, moments = self._weights(), tuple(f"{name}." for name in self._state.optimizers)
        ruined = [k for k, v in not_finite.items() if k in weights and self._is_ruined(k, v)]
        flaws = [k for k, v in not_finite.items() if k.startswith(moments) or _holds_nan(v)]
        if ruined or flaws:
            self.suspect(step)
        return min(ruined, default=None), min(flaws, default=None)

    def note_loss_scale(self, scale: float) -> None:
        """Detect a custom step's skipped updates by its scaler, which halves the scale at each."""
        if scale < LOWEST_LOSS_SCALE:
            self._is_stuck = self.is_active = True

    def note_not_finite(self, step: int, values: Mapping[str, float]) -> None:
        """Call this for a step that has a metric which is not finite."""
        bad = (name for name, value in values.items() if not math.isfinite(value))
        was_skipped = any(values.get(name) for name in self._skipped)
        if not was_skipped and any("loss" in name or "grad_norm" in name for name in bad):
            self.suspect(step)

    def suspect(self, step: int) -> None:
        if self._suspected_at is None:
            self._suspected_at = step
        self.is_active = True

    def _count_skips(self, values: Mapping[str, float]) -> None:
        for name in self._skipped.keys() & values.keys():
            self._skipped[name] = self._skipped[name] + 1 if values[name] == 1 else 0
            if self._skipped[name] >= SKIPPED_UPDATES:
                self._is_stuck = self.is_active = True

    def look(self) -> Stop | None:
        """Return a `Stop` if the run has diverged. The device is synced only to name a weight."""
        if self._is_stuck:
            for scaler in self._state.parts.values():
                if isinstance(scaler, torch.amp.GradScaler):  # So that a reopened run can learn.
                    scaler.load_state_dict(scaler.state_dict() | {"scale": FIRST_LOSS_SCALE})
            self._is_stuck = False
            return _stop_for_skips(f"{SKIPPED_UPDATES} updates in a row")
        step = self._position.step
        arrived = self._metrics.last_arrived(step)
        if self._suspected_at is None or arrived < self._suspected_at + self.rollback_reach:
            return None
        if self._device.where.type != "cpu":
            self._sums = self._sums or (step, self._start_summing())
            if arrived <= self._sums[0]:  # The sums arrive before the next step's metrics do.
                return None
        sums, self._sums = self._sums, None
        self._suspected_at, self.is_active = None, False
        if sums and all(map(math.isfinite, sums[1]())):
            return None
        return self.stop_for(name) if (name := self.own_ruined_weight()) else None

    def _start_summing(self) -> Callable[[], list[float]]:
        weights = (x for name, x in self._weights().items() if name not in self._with_masks)
        plain = [x for x in (local_part(each.data) for each in weights) if type(x) is Tensor]
        sums = [each.sum(dtype=torch.float32) for each in plain if each.is_floating_point()]
        return self._device.download(sums) if sums else list

    def at_the_end(self, stop: Stop) -> tuple[Stop, str | None]:
        """Return the run's real stop, and any ruined weight. All ranks must call this."""
        ruined, step = self.ruined_weight(), self._position.step
        if stop.reason.startswith("diverged"):
            return stop, ruined
        if ruined:
            also = "" if stop.reason == "finished" else f" ({stop.reason})"
            return Stop(self.stop_for(ruined).reason + also, save=False), ruined
        if (
            stop.reason == "finished"
            and step >= SKIPPED_WHOLE_RUN
            and step in self._skipped.values()
        ):
            return _stop_for_skips(f"all {step} updates"), None
        return stop, None


def _stop_for_skips(how_many: str) -> Stop:
    return Stop(
        f"diverged: {how_many} were skipped, since their gradients were not finite. Scale the "
        "inputs, lower the rate, or use bf16 in place of fp16"
    )


def _holds_nan(tensor: Tensor) -> bool:
    return bool(local_part(tensor).to_dense().isnan().any())


def _is_masked(weight: Tensor) -> bool:
    """Whether -inf is the only value in this weight that is not finite."""
    return bool((local_part(weight.data) < math.inf).all())
