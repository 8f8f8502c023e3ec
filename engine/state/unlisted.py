"""What a module's `state_dict` leaves out: non-persistent buffers, and torchmetrics' states."""

from typing import Any

import torch
from torch import Tensor, nn

from trainbus._checkpoint.schema import Unlisted
from trainbus._common import torch_private
from trainbus._common.modules import submodules
from trainbus._common.tensors import fill
from trainbus._common.trees import map_tensors

COPIED_BYTES = 2**22
"""A buffer up to this size is remembered as it was built, so that a roll-back can reset it."""


class UnlistedState:
    """Saves such state only if it has changed since the engine was built, so constants are free."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._uncounted: set[str] = set()
        buffers = self._buffers()
        self._marks = {key: _mark(each) for key, each in buffers.items()}
        small = {key: each for key, each in buffers.items() if each.nbytes <= COPIED_BYTES}
        self._as_built = {key: each.detach().to("cpu", copy=True) for key, each in small.items()}

    def _buffers(self) -> dict[str, Tensor]:
        return {
            f"{path}.{name}".lstrip("."): each
            for path, owner in submodules(self._module).items()
            if torch_private.unsaved_buffers(owner)
            for name, each in owner.named_buffers(recurse=False)
            if name in torch_private.unsaved_buffers(owner) and _is_plain(each)
        }

    def _metrics(self) -> dict[str, Any]:
        """The torchmetrics modules, by path. For a `MetricCollection`, its members."""
        return {
            path: each
            for path, each in submodules(self._module).items()
            if hasattr(type(each), "metric_state") and hasattr(type(each), "update_count")
        }

    def compare_values(self, may_sync: bool = True) -> None:
        """Find the buffers that were written through `.data`, which torch does not count."""
        for key, live in self._buffers().items() if self._as_built else ():
            seems_unchanged = key in self._as_built and self._marks[key] == _mark(live)
            can_look = seems_unchanged and (may_sync or live.is_cpu)
            if can_look and not torch.equal(live.cpu(), self._as_built[key]):
                self._marks[key] = 0, 0
                self._uncounted.add(key)

    def state_dict(self, shared_by_ranks: bool) -> Unlisted:
        """What has changed. DDP writes to every buffer at every step, so ranks compare values."""
        self.compare_values(may_sync=False)
        changed = {k: v for k, v in self._buffers().items() if self._marks.get(k) != _mark(v)}
        if shared_by_ranks:
            built = self._as_built
            changed = {
                key: each
                for key, each in changed.items()
                if (
                    not torch.equal(each.cpu(), built[key])
                    if key in built
                    else key not in self._marks
                )
            }
        state: Unlisted = {"buffers": changed} if changed else {}
        for path, metric in self._metrics().items():
            values = [v if isinstance(v, list) else [v] for v in metric.metric_state.values()]
            if metric.update_count and all(_is_plain(x) for each in values for x in each):
                saved = {"updates": metric.update_count, "state": metric.metric_state}
                state.setdefault("metrics", {})[path] = saved
        return state

    def load_state_dict(self, state: Unlisted) -> None:
        self.compare_values()
        buffers, saved = self._buffers(), state.get("buffers", {})
        changed = {k for k, v in buffers.items() if self._marks.get(k) != _mark(v)}
        resets = {key: self._as_built[key] for key in changed & self._as_built.keys()}
        owners = submodules(self._module)
        for key, value in (resets | saved).items():
            path, _, name = key.rpartition(".")
            live = buffers.get(key)
            if live is not None and live.shape == value.shape:
                fill(live, value)
                if key in resets and key not in saved and key not in self._uncounted:
                    self._marks[key] = _mark(live)
            # Do not shrink a cache that has grown, since its owner may have noted its size.
            elif path in owners and (key not in changed or buffers[key].numel() < value.numel()):
                where = next(self._module.parameters(), value) if live is None else live
                vars(owners[path]).pop(name, None)
                owners[path].register_buffer(name, value.to(where.device, copy=True), False)
        for path, metric in self._metrics().items():
            _load_metric(metric, state.get("metrics", {}).get(path))


def _load_metric(metric: Any, saved: dict[str, Any] | None) -> None:
    if saved:
        state = map_tensors(saved["state"], lambda each: each.to(metric.device, copy=True))
        vars(metric).update(state, _update_count=saved["updates"], _computed=None)
    elif metric.update_count:
        metric.reset()


def _is_plain(value: object) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_meta


def _mark(buffer: Tensor) -> tuple[int, int]:
    return id(buffer), 0 if buffer.is_inference() else torch_private.write_count(buffer)
