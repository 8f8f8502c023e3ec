"""What Lightning keeps besides the weights and the optimizers, as a part of a run's checkpoint."""

import contextlib
import io
import operator
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainbus._adapting.patching import patched
from trainbus.lightning.packages import part_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

WEIGHT, PICKLED = "trainbus weight", "trainbus pickled"
"""The only key of a dict that stands for one of the model's tensors, or for any other object."""
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
_SETTINGS = (
    "fx name prog_bar logger on_step on_epoch enable_graph add_dataloader_idx metric_attribute"
)
_VALUES = "value", "cumulated_batch_size", "_forward_cache"


def dump(trainer: "Trainer") -> dict[str, Any]:
    """Lightning's checkpoint, through its hooks, without what the engine saves itself."""
    loop, connector = trainer.fit_loop, trainer._logger_connector
    with patched(loop, on_save_checkpoint=dict):  # Asking a loader for its state may start it.
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    for key in [k for k in checkpoint if "hyper_parameters" in k or k == "optimizer_states"]:
        del checkpoint[key]
    weights = trainer.lightning_module.state_dict().items()
    names = {_place_of(each): name for name, each in weights if type(each) is Tensor}
    val_loop = loop.epoch_loop.val_loop
    return {
        "checkpoint": _stored(checkpoint, names),
        "results": [_result_state(x) for x in loop.epoch_loop._results.values() if _is_kept(x)],
        "metrics": [
            _stored(dict(each), {}) for each in (trainer.callback_metrics, trainer.logged_metrics)
        ],
        "logging": [connector._first_loop_iter, connector._current_fx],
        "validation": [val_loop._has_run, dict(val_loop._seen_batches_per_dataloader)],
        "reloaded": [loop._last_train_dl_reload_epoch, val_loop._last_val_dl_reload_epoch],
    }


def as_checkpoint(
    trainer: "Trainer",
    state: Mapping[str, Any],
    weights: Mapping[str, Any],
    weights_only: bool | None,
) -> dict[str, Any]:
    """The checkpoint as Lightning's hooks know it. `weights_only` is as `fit` was given it."""

    def restore(value: Mapping[str, Any]) -> object:
        if PICKLED in value:
            file = io.BytesIO(value[PICKLED])
            return torch.load(file, "cpu", weights_only=weights_only is not False)
        name = value[WEIGHT]
        return weights[name if name in weights else name.replace("_orig_mod.", "")]

    checkpoint: dict[str, Any] = _restored(state["checkpoint"], restore)
    checkpoint["optimizer_states"] = [each.state_dict() for each in trainer.optimizers]
    for holder in filter(None, (trainer.datamodule,)), (trainer.lightning_module,):
        checkpoint |= {x.CHECKPOINT_HYPER_PARAMS_KEY: dict(x.hparams) for x in holder if x.hparams}
    return checkpoint


def load(trainer: "Trainer", state: Mapping[str, Any], weights_only: bool | None) -> None:
    """The weights are in the model already."""
    module, loop, restorer = (
        trainer.lightning_module,
        trainer.fit_loop,
        trainer._checkpoint_connector,
    )
    checkpoint = as_checkpoint(trainer, state, module.state_dict(), weights_only)
    with patched(restorer, _loaded_checkpoint=checkpoint), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The dirpath has changed")  # It has been said.
        module.on_load_checkpoint(checkpoint)
        restorer.restore_datamodule()
        restorer.restore_callbacks()
        restorer.restore_precision_plugin_state()
        restorer.restore_loops()
        restorer.restore_lr_schedulers()
    end_restart(trainer)
    connector, val_loop = trainer._logger_connector, loop.epoch_loop.val_loop
    connector._callback_metrics, connector._logged_metrics = map(dict, state["metrics"])
    connector._first_loop_iter, connector._current_fx = state["logging"]
    val_loop._has_run, seen = state["validation"]
    val_loop._seen_batches_per_dataloader.clear()
    val_loop._seen_batches_per_dataloader.update(seen)
    loop._last_train_dl_reload_epoch, val_loop._last_val_dl_reload_epoch = state["reloaded"]
    loop.epoch_loop._results.clear()
    for each in state["results"]:
        with contextlib.suppress(AttributeError):  # The script has dropped that metric object.
            _add_result(trainer, each)


def end_restart(trainer: "Trainer") -> None:
    """Lightning's loops would try to find their place, which is the engine's business."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (trainer.fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()


def carry_over(trainer: "Trainer") -> None:
    """After a checkpoint that Lightning wrote. Its callbacks save in the middle of things."""
    loop = trainer.fit_loop
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    was_closed = epochs.current.processed == epochs.current.started and trainer.max_steps == -1
    is_over = batches.is_last_batch or batches.current.processed >= loop.max_batches or was_closed
    done = max(epochs.current.started - (not is_over), 0)
    counts = (epochs.total, done), (epochs.current, done), (batches.total, batches.total.processed)
    for tracker, count in (*counts, (batches.current, 0 if is_over else batches.current.processed)):
        tracker.ready = tracker.started = tracker.processed = tracker.completed = count
    automatic = trainer.lightning_module.automatic_optimization
    loop.epoch_loop._batches_that_stepped = (
        trainer.global_step if automatic else batches.total.ready
    )


def _is_kept(result: Any) -> bool:
    return not result.has_reset and result.meta.sync.group is None


def _result_state(result: Any) -> dict[str, Any]:
    """One name's running value in the epoch. The engine saves a metric object with the model."""
    meta = result.meta
    names = [name for name in _VALUES if isinstance(getattr(result, name, None), Tensor)]
    return {
        "settings": {name: getattr(meta, name) for name in _SETTINGS.split()},
        "reduce": meta.reduce_fx.__name__,
        "sync": [meta.sync.should, meta.sync.rank_zero_only],
        "values": {name: getattr(result, name) for name in names},
    }


def _add_result(trainer: "Trainer", state: Mapping[str, Any]) -> None:
    kinds = part_of(trainer, "trainer.connectors.logger_connector.result")
    meta = kinds._Metadata(**state["settings"], reduce_fx=state["reduce"])
    meta.sync = kinds._Sync(trainer.strategy.reduce, *state["sync"])
    result = kinds._ResultMetric(meta, is_tensor="value" in state["values"])
    if not result.is_tensor:
        result.value = operator.attrgetter(meta.metric_attribute)(trainer.lightning_module)
    for name, value in state["values"].items():
        setattr(result, name, value.to(trainer.strategy.root_device))
    result._update_count = 1
    trainer.fit_loop.epoch_loop._results[f"{meta.fx}.{meta.name}"] = result


def _place_of(tensor: Tensor) -> tuple[object, ...]:
    if tensor.layout is not torch.strided:
        return (id(tensor),)
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()


def _stored(value: Any, names: Mapping[tuple[object, ...], str]) -> Any:
    if isinstance(value, Tensor):
        is_lazy = torch.nn.parameter.is_lazy(value)
        name = None if is_lazy else names.get(_place_of(value))
        return {WEIGHT: name} if name else None if is_lazy else value
    if type(value) in (dict, OrderedDict, Counter):
        return type(value)({key: _stored(each, names) for key, each in value.items()})
    if type(value) in (list, tuple):
        return type(value)(_stored(each, names) for each in value)
    if type(value) in _PLAIN:
        return value
    torch.save(value, file := io.BytesIO())
    return {PICKLED: file.getvalue()}


def _restored(value: Any, restore: Callable[[Mapping[str, Any]], object]) -> Any:
    if type(value) is dict and value.keys() & {WEIGHT, PICKLED}:
        return restore(value)
    if isinstance(value, dict):
        return type(value)({key: _restored(each, restore) for key, each in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(_restored(each, restore) for each in value)
    return value
