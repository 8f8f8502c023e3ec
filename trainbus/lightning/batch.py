"""One training batch, with Lightning's hooks in Lightning's order, at less than its cost.

The hooks that are overridden are looked up once an epoch. A job that has one around the backward
pass or the optimizer goes through Lightning's own optimisation code.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainbus._adapting.job import plain_name
from trainbus._adapting.patching import overrides
from trainbus.lightning.packages import part_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

SHARED_HOOKS = "on_before_zero_grad on_before_backward on_after_backward on_before_optimizer_step"
MODULE_HOOKS = """optimizer_zero_grad backward optimizer_step configure_gradient_clipping
clip_gradients lr_scheduler_step"""
TRANSFER_HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"


def has_data_hooks(trainer: "Trainer", *names: str) -> bool:
    base = part_of(trainer, "core.hooks").DataHooks
    holders = filter(None, (trainer.datamodule,))
    return any(overrides(each, base, *names) for each in (trainer.lightning_module, *holders))


class Batches:
    """For one epoch."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._loop = trainer.fit_loop.epoch_loop
        self._progress, self._connector = self._loop.batch_progress, trainer._logger_connector
        self._takes_index = part_of(
            trainer, "utilities.signature_utils"
        ).is_param_in_hook_signature(self._module.training_step, "batch_idx", min_args=2)
        self._at_start, self._at_end = map(
            self._hooks, ("on_train_batch_start", "on_train_batch_end")
        )
        plugin, plugins = trainer.precision_plugin, part_of(trainer, "plugins")
        self._is_fp32 = type(plugin) is plugins.Precision
        is_bf16 = type(plugin) is plugins.MixedPrecision and plugin.scaler is None
        self._transfers = has_data_hooks(trainer, *TRANSFER_HOOKS) or not (self._is_fp32 or is_bf16)
        self._is_plain = (self._is_fp32 or is_bf16) and self._optimises_plainly()
        self._schedulers = [
            each for each in trainer.lr_scheduler_configs if each.interval == "step"
        ]
        self._names: dict[str, str] = {}

    def _hooks(self, name: str) -> list[Callable[..., object]]:
        trainer, module, package = self._trainer, self._module, part_of(self._trainer)
        own = (each for each in trainer.callbacks if overrides(each, package.Callback, name))
        found: list[Callable[..., object]] = [
            functools.partial(getattr(each, name), trainer, module) for each in own
        ]
        if overrides(module, package.LightningModule, name) or (found and name.endswith("start")):
            found.append(getattr(module, name))  # At a batch's start, the module's answer counts.
        return found

    def _optimises_plainly(self) -> bool:
        trainer, package = self._trainer, part_of(self._trainer)
        return (
            self._module.automatic_optimization
            and type(trainer.strategy) is package.strategies.SingleDeviceStrategy
            and type(trainer.profiler) is package.profilers.PassThroughProfiler
            and not trainer.fit_loop._skip_backward
            and not any(map(self._hooks, SHARED_HOOKS.split()))
            and not overrides(self._module, package.LightningModule, *MODULE_HOOKS.split())
        )

    def _call(self, name: str, hooks: list[Callable[..., object]], *arguments: object) -> object:
        answer, own = None, vars(self._module)
        own["_current_fx_name"] = name
        for hook in hooks:
            answer = hook(*arguments)
        own["_current_fx_name"] = None
        return answer

    def begin(self, batch: Any, index: int) -> tuple[Any, bool]:
        """Returns the batch as the step gets it, and whether the module wants the epoch to end."""
        if self._transfers:
            batch = self._trainer.precision_plugin.convert_input(batch)
            batch = self._module._on_before_batch_transfer(batch, dataloader_idx=0)
            batch = self._trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        self._progress.increment_ready()
        self._connector.on_batch_start(batch)
        if batch is None or not self._at_start:
            return batch, False
        return batch, self._call("on_train_batch_start", self._at_start, batch, index) == -1

    def train(self, batch: object, index: int, updates: bool) -> Mapping[str, Any]:
        """Returns what `on_train_batch_end` gets as `outputs`."""
        self._progress.increment_started()
        arguments = {"batch": batch, "batch_idx": index} if self._takes_index else {"batch": batch}
        loop = self._loop
        output: dict[str, Any] = {}
        if not self._is_plain:
            if self._module.automatic_optimization:
                output = loop.automatic_optimization.run(
                    self._trainer.optimizers[0], index, arguments
                )
            else:
                output = loop.manual_optimization.run(arguments)
            return output
        closure = functools.partial(self._backward, output, arguments, index, updates)
        if updates:
            counter = loop.automatic_optimization.optim_progress.optimizer.step
            counter.increment_ready()
            self._trainer.optimizers[0].step(closure=closure)
            counter.increment_completed()
        else:
            closure()
        return output

    def _backward(
        self, output: dict[str, Any], arguments: Mapping[str, object], index: int, clips: bool
    ) -> Tensor | None:
        trainer, own = self._trainer, vars(self._module)
        step = self._module.training_step if self._is_fp32 else trainer.strategy.training_step
        accumulate, optimizer = trainer.accumulate_grad_batches, trainer.optimizers[0]
        own["_current_fx_name"], had_grad = "training_step", torch.is_grad_enabled()
        torch.set_grad_enabled(True)
        try:
            loss = step(*arguments.values())
            if type(loss) is not Tensor:
                kind = self._loop.automatic_optimization.output_result_cls
                result = kind.from_training_step_output(loss, accumulate)
                loss = result.closure_loss
                output.update({} if loss is None else result.asdict())
            elif accumulate != 1:
                loss = loss / accumulate
            if not index % accumulate:
                _clear(optimizer)
            if loss is not None:
                output["loss"] = loss.detach()
                loss.backward()
        finally:
            torch.set_grad_enabled(had_grad)
        own["_current_fx_name"] = None
        if clips and trainer.gradient_clip_val:
            self._module.clip_gradients(optimizer)
        return output.get("loss")

    def schedule(self, updates: bool) -> None:
        loop = self._loop
        self._progress.increment_processed()
        if not self._is_plain:
            loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        for each in self._schedulers if self._is_plain and updates else ():
            if not (each.reduce_on_plateau or self._progress.current.ready % each.frequency):
                each.scheduler.step()
                loop.scheduler_progress.increment_by(1)
        if self._progress.is_last_batch:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def end(self, output: object, batch: object, index: int) -> None:
        if self._at_end:
            self._call("on_train_batch_end", self._at_end, output, batch, index)
        results = self._loop._results
        results.batch = results.batch_size = None
        self._progress.increment_completed()
        if self._trainer.loggers:
            self._connector.update_train_step_metrics()

    def after_validation(self, updates: bool) -> None:
        if any(each.reduce_on_plateau for each in self._schedulers):
            self._loop.update_lr_schedulers("step", update_plateau_schedulers=True)
        self._loop._batches_that_stepped += updates
        self._loop._save_loggers_on_train_batch_end()

    def metrics(self, output: Mapping[str, Any] | None) -> dict[str, object]:
        """For the run folder: the loss, and all that the module logs on each step."""
        found, names = {}, self._names
        if output and (loss := output.get("loss")) is not None and loss.numel() == 1:
            accumulate = self._trainer.accumulate_grad_batches
            found["loss"] = loss if accumulate == 1 else loss * accumulate
        for result in self._loop._results.values():
            value, name = result._forward_cache, result.meta.name
            if result.meta.on_step and isinstance(value, Tensor) and value.numel() == 1:
                found[names.get(name) or names.setdefault(name, plain_name(name, "train"))] = value
        return found


def _clear(optimizer: Optimizer) -> None:
    """torch's own `zero_grad` has wrappers that cost a tenth of a small step."""
    if type(optimizer).zero_grad is not Optimizer.zero_grad:
        return optimizer.zero_grad()
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


class QuickLog:
    """In place of a module's `log`. A call like an accepted one skips Lightning's checks."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._log, self._connector = self._module.log, trainer._logger_connector
        self._accepted: dict[tuple[object, ...], dict[str, Any]] = {}
        functools.update_wrapper(self, self._log, updated=())
        self.__signature__ = inspect.signature(self._log)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets its own `log`."""
        return getattr, (self._module, "log")

    def __call__(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        if args or type(value) is not Tensor or torch.compiler.is_compiling():
            return self._log(name, value, *args, **options)  # type: ignore[no-any-return]
        hook, results = self._module._current_fx_name, self._trainer._results
        result, size = results and results.get(f"{hook}.{name}"), options.pop("batch_size", None)
        is_repeat = self._connector._first_loop_iter is False and result is not None
        if not (
            is_repeat
            and self._accepted.get((hook, name)) == options
            and not (value.ndim or results.dataloader_idx is not None or result.meta.enable_graph)
            and result.is_tensor
            and result.value.device == value.device
        ):
            self._log(name, value, batch_size=size, **options)
            self._accepted[hook, name] = options
            return None
        value, meta = value.detach().clone(), result.meta
        if meta.on_epoch or meta.sync.should or value.dtype is not torch.float32:
            result.update(value, results._extract_batch_size(result, size, meta))
        else:
            result.value = result._forward_cache = value
        result.has_reset, self._connector._current_fx = False, hook
        return None
