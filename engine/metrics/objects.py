"""Computing a metric object, such as torchmetrics', when the ranks have had unlike shares."""

import contextlib
from typing import Any

import torch
from torch import nn

from engine.ranks.collectives import Collectives
from trainbus_common.trees import map_tensors


def compute(metric: Any, ranks: Collectives) -> Any:
    """`metric.compute()`, called by every rank.

    torchmetrics gathers its state tensor by tensor, and hangs or aborts unless all ranks hold alike
    ones. A rank with fewer batches may not, so the states are then joined here instead.
    """
    inside = metric.modules() if ranks.is_distributed and isinstance(metric, nn.Module) else ()
    parts: list[Any] = [each for each in inside if _syncs_over_all_ranks(each)]
    if not parts or len(set(ranks.gather(tuple(map(_outline, parts))))) == 1:
        return metric.compute()
    own: list[dict[str, Any]] = [
        map_tensors(p.metric_state, torch.Tensor.cpu) if p.update_called else {} for p in parts
    ]
    with contextlib.ExitStack() as stack:
        for part, states in zip(parts, zip(*ranks.gather(own), strict=True), strict=True):
            joined = _joined(part, [each for each in states if each])
            for name, value in {**joined, "_to_sync": False, "_update_count": 1}.items():
                stack.callback(setattr, part, name, getattr(part, name))
                setattr(part, name, value)
        return metric.compute()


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
