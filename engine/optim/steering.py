"""A factor on every learning rate that comes from outside the script. For the training thread.

It must work whoever sets the rates: a subscriber, a torch scheduler or the user's own code. So the
rates are scaled only while an optimizer makes its step, and nothing else ever sees them changed.
"""

from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle


class Steering:
    def __init__(self, optimizers: Collection[Any]) -> None:
        self._optimizers = [each for given in optimizers for each in _with_hooks(given)]
        self.is_possible = bool(optimizers) and all(map(_with_hooks, optimizers))
        self.factor = 1.0
        self._hooks: list[RemovableHandle] = []
        self._unscaled: list[tuple[dict[str, Any], Any, Tensor | None]] = []
        """During a step: each group, its own rate, and a copy of that if it is a tensor."""
        self._depth = 0
        """An optimizer's step may call that of its base class, which runs the hooks again."""

    def set(self, factor: float) -> None:
        self._put_back()  # A step that raised has left its rates scaled.
        for hook in self._hooks:
            hook.remove()
        self.factor, self._hooks, self._depth = factor, [], 0
        for optimizer in self._optimizers if factor != 1 else ():
            self._hooks.append(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))

    def _before_step(self, optimizer: Any, *_: object) -> None:
        self._depth += 1
        for group in optimizer.param_groups if self._depth == 1 else ():
            rate = group.get("lr")
            if not isinstance(rate, Tensor):
                self._unscaled.append((group, rate, None))
                group["lr"] = rate and rate * self.factor
            elif not any(rate is other for _, other, _ in self._unscaled):  # Groups may share one.
                self._unscaled.append((group, rate, rate.clone()))
                rate.mul_(self.factor)

    def _after_step(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._put_back()

    def _put_back(self) -> None:
        while self._unscaled:
            group, rate, value = self._unscaled.pop()
            group["lr"] = rate if value is None else rate.copy_(value)


def _with_hooks(optimizer: object) -> list[Any]:
    """The optimizer itself, or if it is a wrapper that runs no hooks, those that it holds."""
    if "_optimizer_step_pre_hooks" in vars(optimizer):
        return [optimizer]
    values = vars(optimizer).values()
    held = [x for v in values for x in (v if isinstance(v, list | tuple) else [v])]
    return [each for x in held if hasattr(x, "param_groups") for each in _with_hooks(x)]
