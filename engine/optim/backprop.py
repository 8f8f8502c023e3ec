"""The usual training step: loss, backward, clip, update."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainbus._common import torch_private
from trainbus._common.checks import require_count, require_positive
from trainbus._common.modules import parameters_of
from trainbus.engine.metrics.values import Mean
from trainbus.engine.optim import update
from trainbus.engine.optim.any_ranks import AnyRanks
from trainbus.engine.optim.ema import WeightAverage
from trainbus.engine.optim.update import Update
from trainbus.engine.optim.window import Count, GlobalWindow, Window, is_zero
from trainbus.engine.protocols import Stepper
from trainbus.engine.ranks import parallel
from trainbus.engine.ranks.reduction import Reduction
from trainbus.engine.runtime.batches import size_of

_LABELS = "A Hugging Face model computes its loss only if it is given `labels`."
_AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class StepContext:
    """What the loop knows about the current batch. A `Backprop` reads it from `STEP_CONTEXT`."""

    steppers: Sequence[Stepper] = ()
    saved: Collection[object] | None = None
    """The optimizers that the checkpoints hold, if there are checkpoints."""
    batch: Any = None
    size: int = 1
    """The number of samples in `batch`."""
    is_last: bool = False
    """Whether the update is due with this batch, however few came before."""
    is_padding: bool = False
    """Whether the batch is borrowed from another rank, and so counts for nothing."""
    width: int = 1
    """With `global_batches`, how many ranks have a batch in this turn."""
    before_update: Callable[[], None] = lambda: None
    reports: list[tuple[Stepper, dict[str, Mean]]] = field(default_factory=list)
    """The updates' own metrics, which are added to whatever the step returns."""


STEP_CONTEXT: ContextVar[StepContext | None] = ContextVar("step_context", default=None)
"""Set only while the user's step runs, so a `Backprop` called in a handler has no context."""


class Backprop:
    """The usual training step: it computes a batch's loss, calls backward, and updates the weights.

    Micro-batches and ranks are weighted by their counts, so the gradient is that of the joined
    batch. If all counts are 0, there is no update. The step never syncs the device, except with
    fp16 or `skip_nonfinite` and an optimizer that is not fused.

    Args:
        model: The module that is trained, saved, and put in eval mode for validation.
        optimizer: Built from the model's parameters, after any call to `distribute`. Several, in a
            list, share one backward pass and one clip.
        loss: `loss(batch)` returns a scalar tensor, a `Mean`, or a mapping with either as "loss".
        accumulate: The number of batches in one update. A handler may change this attribute.
        clip_norm: The largest norm of all gradients together. The norm before clipping is
            reported as `train/grad_norm`.
        clip_value: The largest size of any one element. It is applied before `clip_norm`.
        precision: With "bf16" or "fp16", `loss` runs under autocast. "fp16" also scales the loss.
        skip_nonfinite: Leave out an update whose gradient is not finite, and count it in
            `train/skipped`.
        ema: The decay of a moving average of the weights, such as 0.999. Validation scores it.
        weigh_batches: With False, each loss is simply divided by `accumulate`, even in an epoch's
            short last update. Lightning and most hand-written loops do that.
        global_batches: In place of `accumulate`: the number of batches in one update, over all
            ranks. The run then gives the same bits on any number of ranks up to this number.
        before_update: Called with no argument when an update's gradients are complete and unscaled,
            before they are clipped. It may read or change them.

    Example:
        >>> step = Backprop(model, optimizer, loss, accumulate=2, clip_norm=1.0)
        >>> Engine(step).fit(train_loader, epochs=1)
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss: Callable[[Any], Any],
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        precision: Literal["fp32", "bf16", "fp16"] = "fp32",
        skip_nonfinite: bool = False,
        ema: float | None = None,
        weigh_batches: bool = True,
        global_batches: int | None = None,
        before_update: Callable[[], object] | None = None,
    ) -> None:
        optimizers: list[Any] = (
            list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        )
        _check_parts(model, optimizers, loss)
        if ema is not None and (isinstance(ema, bool) or not 0 <= ema < 1):
            raise ValueError(f"ema is a decay from 0 to below 1, such as 0.999; got {ema!r}")
        for name, limit in (("clip_norm", clip_norm), ("clip_value", clip_value)):
            if limit is not None:
                require_positive(name, limit)
        if precision not in _AUTOCAST:
            raise ValueError(f"precision must be one of {list(_AUTOCAST)}; got {precision!r}")
        self.model, self._loss, self._weighs_batches = model, loss, weigh_batches
        self.optimizer: Optimizer = optimizers[0]
        self.optimizers: tuple[Optimizer, ...] = tuple(optimizers)
        self._autocast = _AUTOCAST[precision]
        self._scaler: torch.amp.GradScaler | None = None
        self._parallel = parallel.parallel_modules(model)
        self._context: StepContext | None = None
        self._reduction = Reduction(self._parallel, optimizers) if self._parallel else None
        self._any_ranks: AnyRanks | None = None
        if global_batches is not None:
            require_count("global_batches", global_batches)
            if accumulate != 1:
                raise ValueError("global_batches takes the place of accumulate. Pass only one.")
            self._any_ranks = AnyRanks(model, self._parallel, global_batches)
        self.accumulate = global_batches or accumulate
        average = None if ema is None else WeightAverage(model, ema)
        options = clip_norm, clip_value, skip_nonfinite, average, bool(self._parallel)
        self._apply = Update(model, optimizers, *options)
        if before_update is not None:
            if not callable(before_update):
                raise TypeError(f"before_update is a function; got {before_update!r:.60}")
            self._apply.before_clip.append(before_update)
        self._bare = self._apply.is_a_bare_step

    def __setattr__(self, name: str, value: Any) -> None:
        # Not a property, since the loop reads the attribute at every step.
        if name == "accumulate":
            self._resize_window(value)
        super().__setattr__(name, value)

    def _resize_window(self, batches: int) -> None:
        require_count("accumulate", batches)
        if "_window" in vars(self) and (self._any_ranks or STEP_CONTEXT.get() is not None):
            if batches == self.accumulate:
                return
            if self._any_ranks:
                raise ValueError("With global_batches, accumulate cannot be changed.")
            raise RuntimeError("accumulate cannot change inside a step. Set it in a `def` handler.")
        group = self._reduction.group if self._reduction else None
        self._plain = batches == 1 and not self._parallel and self._autocast is None
        self._window: Window = Window(batches, bool(self._parallel), group)
        if ranks := self._any_ranks:
            self._plain = False
            self._window = GlobalWindow(batches, ranks.rank, group, ranks.world > 1)

    @property
    def global_batches(self) -> int | None:
        return self.accumulate if self._any_ranks else None

    def __repr__(self) -> str:
        optimizers = ", ".join(type(each).__name__ for each in self.optimizers)
        return f"Backprop({type(self.model).__name__}, {optimizers})"

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    def parts_to_save(self) -> dict[str, Any]:
        """What a checkpoint must hold. The engine asks once the model is on its device."""
        parts: dict[str, Any] = {"model": self.model, "optimizer": self.optimizer}
        parts |= {f"optimizer_{n}": each for n, each in enumerate(self.optimizers[1:], 2)}
        if self._apply.average:
            parts["ema"] = self._apply.average
        if self._autocast is torch.float16:
            if self._scaler is None or self._scaled_on != self._device.type:
                self._scaled_on: str = self._device.type
                self._scaler = torch.amp.GradScaler(self._scaled_on)
            parts["scaler"] = self._scaler
        return parts

    def user_function(self) -> Callable[[Any], Any]:
        return self._loss

    def __call__(self, batch: Any) -> Any:
        """Train on one batch, and return what `loss` returned."""
        context = STEP_CONTEXT.get()
        if context is not self._context:
            self._check_registered(context)
        if not self._window.taken:
            for optimizer in self.optimizers:
                update.clear(optimizer)
            if self._apply.skip_nonfinite or self._autocast is torch.float16:
                self._apply.note_statistics()
        size = context.size if context is not None and batch is context.batch else size_of(batch)
        if not self._plain:
            return self._micro_batch(batch, size, context)
        output = self._loss(batch)
        if type(output) is not Tensor or output.ndim or not size:
            self._backward(output, size, context or StepContext(), last=True)
            self._update()
        elif self._bare:  # The usual case.
            output.backward()
            self.optimizer.step()
        else:
            output.backward()
            self._report(self._apply(None))
        return output

    def _check_registered(self, context: StepContext | None) -> None:
        """On the first call in a run, make sure that the engine knows enough of this step."""
        known = context is not None and self in context.steppers
        if context is not None and not known:
            saved = context.saved
            unsaved = saved is not None and any(each not in saved for each in self.optimizers)
            if (
                unsaved
                or self._apply.average
                or self.accumulate > 1
                or self._autocast is torch.float16
            ):
                raise ValueError(
                    "A Backprop is called inside a custom step, and the engine has to know of it "
                    "to count its updates and save it: Engine(step, state={'main': backprop})."
                )
        self._context, self._window.taken = context, 0
        self._apply.places.clear()
        if self._reduction:
            self._reduction.forget()
        if self._any_ranks:
            self._any_ranks.begin_run(in_an_engine=known)

    def _micro_batch(self, batch: Any, size: int, context: StepContext | None) -> Any:
        if context is None:
            self.parts_to_save()
            context = StepContext()
        first, ranks = not self._window.taken, self._any_ranks
        last = context.is_last or self._window.taken + context.width >= self.accumulate
        if self._reduction:
            self._reduction.before_forward(first)
        if ranks:
            ranks.before_forward(first, self._parameters())
        with parallel.no_sync(() if last and self._averages else self._parallel):
            if context.is_padding and batch is None:
                output = torch.zeros(())
            elif self._autocast is None:
                output = self._loss(batch)
            else:
                with torch.autocast(self._device.type, self._autocast):
                    output = self._loss(batch)
            self._backward(output, size, context, last)
        if last:
            self._finish_reduction(after_no_sync=False)
            self._update()
        return output

    @property
    def _averages(self) -> bool:
        """Whether DDP or FSDP2 averages the gradients, in a backward pass that all ranks make."""
        return self._any_ranks.is_sharded if self._any_ranks else bool(self._parallel)

    def _finish_reduction(self, after_no_sync: bool) -> None:
        if self._reduction and self._averages:
            self._reduction.finish(after_no_sync)
        if self._any_ranks:
            self._any_ranks.finish()
            if self._context:
                self._context.before_update()

    def _backward(self, output: Any, size: int, context: StepContext, last: bool) -> None:
        window, device, ranks = self._window, self._device, self._any_ranks
        loss, count = _loss_in(output)
        count = 0 if context.is_padding else size if count is None else count
        weight = window.add(count, device, context.width)
        if not self._weighs_batches:
            weight = (count != 0) / self.accumulate
        if ranks and ranks.is_sharded:
            weight = weight * ranks.world
        if last:
            window.close(device)
        with ranks.backward() if ranks else contextlib.nullcontext():
            if self._averages or not is_zero(count):
                self._backward_of(loss, weight, count, context, last)

    def _backward_of(
        self, loss: Tensor, weight: Count, count: Count, context: StepContext, last: bool
    ) -> None:
        window, device = self._window, self._device
        if window.weighs:
            loss = loss * weight
        if self._scaler:
            loss = self._scaler.scale(loss)
        # In a GAN, this backward pass must not add to the other network's gradients.
        others = any(
            isinstance(other, Backprop) and other._window.taken and other is not self
            for other in context.steppers
        )
        graphed = not last and device.type != "cpu" and torch_private.may_use_cuda_graphs()
        fresh = [each for each in self._parameters() if each.grad is None] if graphed else ()
        with self._guard(loss, count):
            loss.backward(inputs=self._parameters() if others else None)
        update.outlive_graphs(fresh)

    def _guard(self, loss: Tensor, count: Count) -> contextlib.AbstractContextManager[None]:
        """Keeps an empty batch out of the gradient, where its backward pass cannot be skipped."""
        empty = is_zero(count)
        if empty:  # Every rank must join the reduction. FSDP2's leaves are found only by the graph.
            leaves = {*update.leaves_of(loss), *self._parameters()}
            return update.zeroed_unless(False, leaves)
        if empty is None and self._window.weighs:
            counts = torch.as_tensor(count).reshape(()) != 0
            return update.zeroed_unless(counts, self._parameters())
        return contextlib.nullcontext()

    def finish_window(self) -> None:
        """Make the update for a window that the data left unfinished."""
        if self._window.taken:
            self._window.close(self._device)
            self._finish_reduction(after_no_sync=True)
            self._update()

    def _update(self) -> None:
        window = self._window
        window.taken = 0
        if window.is_empty():
            return
        if self._weighs_batches and (correction := window.correction()) is not None:
            update.rescale(self._parameters(), correction)
        self._report(self._apply(self._scaler))

    def _report(self, report: dict[str, Mean]) -> None:
        if report and self._context is not None:
            self._context.reports.append((self, report))

    def _parameters(self) -> list[Tensor]:
        return self._apply.parameters()


def can_skip(step: object) -> bool:
    """Whether the step leaves out updates that are not finite, and reports those as `skipped`."""
    return isinstance(step, Backprop) and (step._apply.skip_nonfinite or step._scaler is not None)


def can_sit_out(step: object) -> bool:
    """Whether a rank without a batch can skip the step, and need not borrow a batch."""
    return (
        isinstance(step, Backprop)
        and type(step).__call__ is Backprop.__call__
        and not step._averages
    )


@contextlib.contextmanager
def tapped(
    step: Backprop, call_loss: Callable[..., Any], before_clip: Callable[[], object]
) -> Iterator[None]:
    """Inside, the step's loss is `call_loss(loss, batch)`, and each update calls `before_clip`."""
    loss, apply = step._loss, step._apply
    step._loss, step._bare = functools.partial(call_loss, loss), False
    apply.before_clip.append(before_clip)
    try:
        yield
    finally:
        apply.before_clip.remove(before_clip)
        step._loss, step._bare = loss, apply.is_a_bare_step


def leaves_moments_alone(step: object) -> bool:
    """Whether a step is known to write to its optimizers' state only in their `step`."""
    return type(step) is Backprop and not step._apply.before_clip


def _loss_in(output: Any) -> tuple[Tensor, Tensor | float | None]:
    loss, count = output, None
    if not isinstance(loss, Tensor):
        if isinstance(loss, Mapping):
            if "loss" not in loss:
                raise KeyError(
                    f"loss(batch) returned a mapping without 'loss': {list(loss)}. {_LABELS}"
                )
            loss = loss["loss"]
        if isinstance(loss, Mean):
            count, loss = loss.count, loss.value
        if not isinstance(loss, Tensor):
            hints = {float: "Do not call .item() on it.", type(None): _LABELS}
            raise TypeError(
                "loss(batch) must return a tensor, a Mean, or a mapping with one under 'loss'; "
                f"got {type(loss).__name__}. {hints.get(type(loss), '')}".rstrip()
            )
    if loss.numel() != 1:
        raise ValueError(f"The loss has shape {tuple(loss.shape)}. Reduce it, with .mean().")
    return loss, count


def _check_parts(model: object, optimizers: Sequence[Any], loss: object) -> None:
    known = bool(optimizers) and all(hasattr(each, "param_groups") for each in optimizers)
    if not isinstance(model, nn.Module) or not known:
        given = " and ".join(type(each).__name__ for each in optimizers) or "an empty list"
        raise TypeError(
            "Backprop takes (model, optimizer, loss); got "
            f"({type(model).__name__}, {given}, {type(loss).__name__})"
        )
    home = getattr(loss, "__module__", None)
    if not callable(loss) or home in ("torch.nn.modules.loss", "torch.nn.functional"):
        raise TypeError(
            "Backprop's loss is a function of the batch, like "
            f"`lambda batch: criterion(model(batch[0]), batch[1])`; got {type(loss).__name__}"
        )
    if any(isinstance(each, torch.optim.LBFGS) for each in optimizers):
        raise TypeError("LBFGS needs a closure. Write a step that calls optimizer.step(closure).")
    held = [set(map(id, parameters_of([each]))) for each in optimizers]
    trained = set[int]().union(*held)
    if len(trained) < sum(map(len, held)):
        raise ValueError("A parameter is in two of the optimizers. Give each to one of them.")
    if not any(id(each) in trained for each in model.parameters()):
        raise ValueError(
            "The optimizer holds none of the model's parameters. Build it from "
            "model.parameters(), after any call to distribute()."
        )
