"""Computing a metric object, such as torchmetrics', when the ranks have had unequal shares."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from trainbus._common.trees import map_tensors
from trainbus.engine.ranks.collectives import Collectives, in_turns


class MetricObjects:
    """Computes the metric objects of one validation. Every rank makes the same calls.

    torchmetrics gathers its state tensor by tensor, and hangs or aborts unless all ranks hold the
    same number of tensors. When they do not, the states are joined here instead. With
    `in_batch_order` they always are, so that the result is the same on any number of ranks.
    """

    def __init__(
        self, metrics: Mapping[str, Any], ranks: Collectives, in_batch_order: bool
    ) -> None:
        self._metrics, self._ranks, self._in_batch_order = metrics, ranks, in_batch_order
        self.synced = [name for name, each in metrics.items() if _parts_of(each)]
        """The metrics that join all ranks' updates. Any other knows only its own rank's."""
        parts = [part for each in metrics.values() if in_batch_order for part in _parts_of(each)]
        self._in_order = [part for part in parts if not _only_counts(part)]
        self._batches: dict[int, list[dict[str, Any]]] = {id(part): [] for part in self._in_order}
        """Each batch's own state, by the metric's id, since a metric's hash follows its state."""

    def after_batch(self) -> None:
        for part in self._in_order:
            states = self._batches[id(part)]
            states.append(map_tensors(part.metric_state, torch.clone) if part.update_called else {})
            part.reset()

    def compute(self) -> dict[str, Any]:
        return {name: self._compute(metric) for name, metric in self._metrics.items()}

    def _compute(self, metric: Any) -> Any:
        ranks = self._ranks
        parts = _parts_of(metric) if ranks.is_distributed or self._in_batch_order else []
        are_alike = parts and len(set(ranks.gather(tuple(map(_outline, parts))))) == 1
        if not parts or (are_alike and not self._in_batch_order):
            return metric.compute()
        own = [
            self._batches.get(id(part), [part.metric_state if part.update_called else {}])
            for part in parts
        ]
        everyone = ranks.gather(map_tensors(own, torch.Tensor.cpu))
        with contextlib.ExitStack() as stack:
            for part, states in zip(parts, zip(*everyone, strict=True), strict=True):
                joined = _joined(part, [each for each in in_turns(states) if each])
                for name, value in {**joined, "_to_sync": False, "_update_count": 1}.items():
                    stack.callback(setattr, part, name, getattr(part, name))
                    setattr(part, name, value)
            return metric.compute()


def _parts_of(metric: object) -> list[Any]:
    inside = metric.modules() if isinstance(metric, nn.Module) else ()
    return [each for each in inside if _syncs_over_all_ranks(each)]


def _only_counts(part: Any) -> bool:
    states = part.metric_state.values()
    return all(isinstance(each, torch.Tensor) and not each.is_floating_point() for each in states)


def _syncs_over_all_ranks(part: Any) -> bool:
    return getattr(part, "_to_sync", False) and part.process_group is None


def _outline(part: Any) -> tuple[int, ...]:
    lists = [each for each in part.metric_state.values() if isinstance(each, list)]
    return part.update_called, *map(len, lists)


def _joined(part: Any, states: list[dict[str, Any]]) -> dict[str, Any]:
    joined = {}
    for name, reduce in part._reductions.items() if states else ():
        values = map_tensors([each[name] for each in states], lambda t: t.to(part.device))
        listed = isinstance(values[0], list)
        whole = [item for each in values for item in each] if listed else torch.stack(values)
        joined[name] = reduce(whole) if reduce and len(whole) else whole
    return joined
