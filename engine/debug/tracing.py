"""Finds the module or the line in which a NaN or an infinity first arises, forward or backward."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from trainbus._common.tensors import local_part
from trainbus._common.trees import leaves
from trainbus.engine.data.search import is_users


@dataclass(frozen=True)
class Origin:
    module: str | None
    """None for code outside the modules, such as the loss."""
    came_in: bool = False
    """True if the NaN or infinity was in the model's input, and `module` first passed it on."""


def _floats_in(value: object) -> list[Tensor]:
    found = (x.data if isinstance(x, PackedSequence) else x for _, x in leaves(value))
    return [x for x in found if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())]


def is_finite(value: object, but_for_masks: bool = False) -> bool:
    """Whether all tensors in a nested value are finite. This syncs the device."""
    for tensor in _floats_in(value):
        with contextlib.suppress(RuntimeError):  # As under vmap, where values cannot be read.
            own = local_part(tensor.detach())
            own = own.coalesce().values() if own.is_sparse else own
            if not (own.isfinite() | own.eq(-torch.inf) if but_for_masks else own.isfinite()).all():
                return False
    return True


class Trace:
    """Watches modules through hooks that change no value. They do not see into compiled code.

    The backward pass is followed node by node, since torch's backward hooks on modules refuse
    in-place operations. A node belongs to the innermost module that was running when it was made.
    """

    def __init__(self, modules: Mapping[str, nn.Module], has_masks: bool = False) -> None:
        """With `has_masks`, a value of -inf in the forward pass is taken to be meant."""
        self.is_sound = functools.partial(is_finite, but_for_masks=has_masks)
        self._modules = modules
        self.forward: Origin | None = None
        self.backward: Origin | None = None
        self._running: list[tuple[str, bool, bool]] = []
        """Each module that has been entered: its name, whether its inputs were finite, and whether
        `forward` was known by then."""
        self._nodes: set[object] = set()
        self._is_settled = self._has_gone_back = False

    @property
    def innermost(self) -> str | None:
        """After an error in the forward pass, the module that raised it."""
        return self._running[-1][0] if self._running else None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the forward and backward pass of one batch."""
        self._running, self._is_settled, self._has_gone_back = [], self.forward is not None, False
        with contextlib.ExitStack() as hooks:
            hooks.callback(self._nodes.clear)
            for name, module in self._modules.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter, leave = functools.partial(self._enter, name), self._leave
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(leave))
            yield

    def _enter(self, name: str, module: nn.Module, *inputs: object) -> None:
        if torch.compiler.is_compiling():
            return
        finite = self.is_sound(inputs)
        self._claim(inputs)
        if not (finite or self.forward) and all(each[1] for each in self._running):
            self.forward = Origin(self.innermost) if self._running else None
        self._running.append((name, finite, self.forward is not None))

    def _leave(self, module: nn.Module, inputs: object, output: object) -> None:
        if torch.compiler.is_compiling():
            return
        self._claim(output)
        name, finite_inputs, was_known = self._running.pop()
        if not self.is_sound(output):
            self.forward = self.forward or Origin(name, came_in=not finite_inputs)
        elif _floats_in(output) and not (self._is_settled or (finite_inputs and was_known)):
            self.forward = None  # The value was harmless, like the -inf of an attention mask.

    def _claim(self, value: object) -> None:
        hook = functools.partial(self._after_node, self.innermost)
        nodes: list[Any] = [each.grad_fn for each in _floats_in(value)]
        for node in nodes:
            if node is not None and node not in self._nodes and not hasattr(node, "variable"):
                self._nodes.add(node)
                node.register_hook(hook)
                nodes += [child for child, _ in node.next_functions]

    def _after_node(self, module: str | None, results: object, given: object) -> None:
        is_first, self._has_gone_back = not self._has_gone_back, True
        if self.backward is None and not is_finite(results):
            self.backward = Origin(None if is_first and not is_finite(given) else module)


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The first of these frames that is in the user's own code, as `file:line`."""
    own = ((x, line) for x, line in frames if is_users(str(x.f_globals.get("__name__"))))
    return next((f"{frame.f_code.co_filename}:{line}" for frame, line in own), None)


class LossLines(TorchFunctionMode):
    """Finds the user's line in which a NaN or an infinity arises outside the modules."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace
        self.forward: str | None = None
        self.backward: str | None = None
        self._has_gone_back = False

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        output = function(*args, **kwargs or {})
        if self._trace.innermost is None and not self._has_gone_back:
            line = users_line(traceback.walk_stack(sys._getframe()))
            self._has_gone_back = "backward" in getattr(function, "__name__", "")
            for each in _floats_in(output):
                if each.grad_fn is not None:  # This ignores a batch that is only moved or sliced.
                    self.forward = self.forward or (None if self._trace.is_sound(each) else line)
                    each.grad_fn.register_hook(functools.partial(self._after_node, line))
        return output

    def _after_node(self, line: str | None, results: object, given: object) -> None:
        if self.backward is None and not is_finite(results):
            self.backward = line
