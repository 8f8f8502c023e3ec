"""All use of Lightning's private names: watching its loop, and putting it back in mid-epoch.

Lightning's own restart logic guesses where a checkpoint was saved. Here the checkpoint says so. The
loop is told that it is not restarting, and the parts that had already run are skipped.
"""

import contextlib
import functools
import operator
import signal
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from trainbus._plugins.patching import patched
from trainbus.lightning.packages import part_of

Point = Literal[
    "batch end",
    "before validation",
    "after validation",
    "between batches",
    "epoch end",
    "between epochs",
]
_SETTINGS = (
    "fx name prog_bar logger on_step on_epoch enable_graph add_dataloader_idx metric_attribute"
)
_VALUES = "value", "cumulated_batch_size", "_forward_cache"
_NOT_RESTARTING = "_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint"


class Loop:
    """A trainer's fit loop."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.fit, self.epoch = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.validation, self._logging = self.epoch.val_loop, trainer._logger_connector

    def choosing_the_checkpoint(self, choose: Callable[[Any], Any]) -> Any:
        """Inside, `choose` gets the checkpoint path that `fit` has found, and may replace it."""
        connector = self._trainer._checkpoint_connector
        load = connector.resume_start

        def load_chosen(checkpoint_path: Any = None, *more: Any, **options: Any) -> None:
            connector.resume_start = load  # A tuner loads checkpoints of its own later.
            load(choose(checkpoint_path), *more, **options)

        return patched(connector, resume_start=load_chosen)

    @contextlib.contextmanager
    def watching_the_data(
        self, on_open: Callable[[list[Any]], None], read: Callable[[Callable[[], Any]], Any]
    ) -> Iterator[None]:
        """Inside, call `on_open` as each training pass begins, and fetch batches by `read`."""
        load_states = self.fit._load_combined_loader_states
        with contextlib.ExitStack() as stack:

            def watch() -> None:  # Lightning calls this just before a new loader's first pass.
                load_states()
                combined = self.fit._combined_loader
                if not getattr(base := type(combined), "is_watched", False):

                    def start(own: Any) -> Any:
                        on_open(own.flattened)
                        return base.__iter__(own)

                    members = {"__iter__": start, "is_watched": True}
                    members["__next__"] = lambda own: read(functools.partial(base.__next__, own))
                    combined.__class__ = type(base.__name__, (base,), members)
                    stack.callback(setattr, combined, "__class__", base)

            if self.fit._combined_loader is not None:  # From an earlier `fit`.
                watch()
            stack.enter_context(patched(self.fit, _load_combined_loader_states=watch))
            yield

    @property
    def loaders(self) -> list[Any]:
        return list(getattr(self.fit._combined_loader, "flattened", ()))

    @property
    def val_loaders(self) -> list[Any]:
        return list(getattr(self.validation._combined_loader, "flattened", ()))

    @property
    def is_in_an_update(self) -> bool:
        automatic = self._trainer.lightning_module.automatic_optimization
        return bool(automatic and self.fit._should_accumulate())

    @property
    def batches_done(self) -> int:
        return int(self.epoch.batch_progress.current.ready)

    @property
    def has_no_batch_left(self) -> bool:
        return bool(self.epoch._num_ready_batches_reached())

    @property
    def step(self) -> int:
        """The number of steps made. With manual optimization, each batch is one step."""
        automatic = self._trainer.lightning_module.automatic_optimization
        return int(
            self._trainer.global_step if automatic else self.epoch.batch_progress.total.ready
        )

    def reopen(self) -> Any:
        return iter(self.fit._data_fetcher)

    def as_for_the_step(self, fetched: Any) -> Any:
        trainer, batch = self._trainer, fetched[0]
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def next_batch(self) -> Any:
        return self.as_for_the_step(next(self.fit._data_fetcher))

    def load_the_loaders_own_states(self, states: list[Any]) -> None:
        self.fit._combined_loader._load_state_dicts(states)

    def own_states(self) -> list[Any]:
        """The states that the checkpoint holds for loaders with a `state_dict`."""
        return list(self.fit._combined_loader_states_to_load)

    def step_metrics(self) -> dict[str, Tensor]:
        found = (x for x in self.epoch._results.values() if x.meta.on_step and not x.has_reset)
        return {
            x.meta.name: x._forward_cache for x in found if isinstance(x._forward_cache, Tensor)
        }

    def validation_metrics(self, also: list[str]) -> dict[str, Tensor]:
        names = {each.meta.name for each in self.validation._results.values()} | set(also)
        found = self._logging._callback_metrics.items()
        return {k: v for k, v in found if k.partition("/dataloader_idx_")[0] in names}

    def give_back_sigterm(self) -> None:
        """Restore the earlier SIGTERM handler, since Lightning's exits without a save."""
        environment = self._trainer.strategy.__dict__.get("cluster_environment")
        earlier = self._trainer._signal_connector._original_handlers.get(signal.SIGTERM)
        if earlier is not None and getattr(environment, "requeue_signal", None) != signal.SIGTERM:
            with contextlib.suppress(ValueError):  # This is not the main thread.
                signal.signal(signal.SIGTERM, earlier)

    def leave_the_validation(self) -> None:
        self.validation._on_evaluation_model_train()
        self._trainer.training = True

    def state_dict(self) -> dict[str, Any]:
        """What Lightning's own checkpoint leaves out."""
        kept = [x for x in self.epoch._results.values() if not (x.has_reset or x.meta.sync.group)]
        logging, validation = self._logging, self.validation
        about_to_reset = {id(x.value) for x in validation._results.values() if not x.has_reset}
        return {
            "results": list(map(_state_of_result, kept)),
            "metrics": [dict(logging._callback_metrics), dict(logging._logged_metrics)],
            "logging": [logging._first_loop_iter, logging._current_fx],
            "validation": [validation._has_run, dict(validation._seen_batches_per_dataloader)],
            "reloaded": [
                self.fit._last_train_dl_reload_epoch,
                validation._last_val_dl_reload_epoch,
            ],
            "objects": {
                name: [each._update_count, {k: _listed(getattr(each, k)) for k in each._defaults}]
                for name, each in self._metric_objects().items()
                if id(each) not in about_to_reset
            },
        }

    def _metric_objects(self) -> dict[str, Any]:
        modules = self._trainer.lightning_module.named_modules()
        return {k: v for k, v in modules if hasattr(v, "_defaults") and hasattr(v, "_update_count")}

    def set_up_as_saved(self, state: Mapping[str, Any]) -> None:
        """Clear Lightning's restart flags, and build each loader as in the epoch it was built."""
        for loop in (self.fit, self.epoch, self.validation):
            vars(loop).update(dict.fromkeys(_NOT_RESTARTING, False))
        trainer, counts = self._trainer, self.fit.epoch_progress.current
        for loop, epoch in zip((self.fit, self.validation), state["reloaded"], strict=True):
            if trainer.reload_dataloaders_every_n_epochs:
                loop._combined_loader = None
            if epoch >= 0:
                stage = type(trainer.state.stage)("train" if loop is self.fit else "validate")
                with (
                    patched(counts, processed=epoch, completed=epoch),
                    patched(trainer.state, stage=stage),
                ):
                    loop.setup_data()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer, logging, validation = self._trainer, self._logging, self.validation
        logging._callback_metrics, logging._logged_metrics = map(dict, state["metrics"])
        logging._first_loop_iter, logging._current_fx = state["logging"]
        validation._has_run, seen = state["validation"]
        validation._seen_batches_per_dataloader.update(seen)
        for name, each in self._metric_objects().items():
            if name in state["objects"]:
                each._update_count, values = state["objects"][name]
                vars(each).update(values, _computed=None)
        for each in state["results"]:
            with contextlib.suppress(AttributeError):  # The script has dropped that metric object.
                self._add_result(each)
        for saver in trainer.checkpoint_callbacks:
            if state.get("saved_steps", {}).get(saver.state_key) is not None:
                saver._last_global_step_saved = state["saved_steps"][saver.state_key]

    def saved_steps(self, path: object) -> dict[str, int]:
        """When each `ModelCheckpoint` last saved, counting the file that is being written."""
        found = {}
        for saver in self._trainer.checkpoint_callbacks:
            is_its = path in (
                getattr(saver, "last_model_path", 0),
                *getattr(saver, "best_k_models", ()),
            )
            is_its |= path == getattr(saver, "best_model_path", 0)
            last = getattr(saver, "_last_global_step_saved", 0)
            found[saver.state_key] = self._trainer.global_step if is_its else last
        return found

    def _add_result(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        kinds = part_of(trainer, "trainer.connectors.logger_connector.result")
        meta = kinds._Metadata(**state["settings"], reduce_fx=state["reduce"])
        meta.sync = kinds._Sync(trainer.strategy.reduce, *state["sync"])
        result = kinds._ResultMetric(meta, is_tensor="value" in state["values"])
        if not result.is_tensor:
            result.value = operator.attrgetter(meta.metric_attribute)(trainer.lightning_module)
        for name, value in state["values"].items():
            setattr(result, name, value)
        result._update_count = 1
        self.epoch._results[f"{meta.fx}.{meta.name}"] = result

    def end_the_epoch_without_hooks(self) -> None:
        """Finish an epoch saved in `on_train_epoch_end`: step plateau schedules, and log."""
        for counts in (self.fit.epoch_progress.total, self.fit.epoch_progress.current):
            counts.processed -= 1
        module = self._trainer.lightning_module
        with patched(self._trainer, callbacks=[]), patched(module, on_train_epoch_end=lambda: None):
            self.fit.on_advance_end()

    def enter_in_mid_epoch(
        self, point: Point, last_step: tuple[Any, ...], stack: contextlib.ExitStack
    ) -> None:
        """Make the epoch's loop begin with what was left to do at that point.

        A callback saves before the module's own hook of the same name is called. `last_step` has
        the arguments for `on_train_batch_end`, if they are known.
        """
        call_hook = functools.partial(
            part_of(self._trainer, "trainer.call")._call_lightning_module_hook, self._trainer
        )

        def once(loop: Any, name: str, instead: Callable[..., object] = lambda *_: None) -> None:
            inner = stack.enter_context(contextlib.ExitStack())

            def call(*arguments: object) -> None:
                inner.close()
                instead(*arguments)

            inner.enter_context(patched(loop, **{name: call}))

        def finish_the_batch(fetcher: Any) -> None:
            if point == "after validation":
                call_hook("on_validation_end")
            if point == "batch end":
                if last_step:
                    call_hook("on_train_batch_end", *last_step)
                self._logging.on_batch_end()
                self.epoch.batch_progress.increment_completed()
                self._logging.update_train_step_metrics()
            if point != "between batches":
                with contextlib.ExitStack() as skips:
                    if point == "after validation":
                        skips.enter_context(patched(self.validation, run=lambda: None))
                    self.epoch.on_advance_end(fetcher)

        once(self.epoch, "reset")
        once(self.epoch, "on_run_start", finish_the_batch)

    def set_up_averaging(self, in_mid_epoch: bool) -> None:
        """Set `StochasticWeightAveraging` up again, which it only does as an epoch starts."""
        trainer, module = self._trainer, self._trainer.lightning_module
        kind = part_of(trainer, "callbacks").StochasticWeightAveraging
        for each in (x for x in trainer.callbacks if isinstance(x, kind)):
            if in_mid_epoch or each.swa_start < trainer.current_epoch <= each.swa_end:
                rates = [(group, group["lr"]) for group in trainer.optimizers[0].param_groups]
                buffers = {name: value.clone() for name, value in module.named_buffers()}
                each.on_train_epoch_start(trainer, module)  # It resets the rates and buffers.
                for group, rate in rates:
                    group["lr"] = rate
                for name, value in module.named_buffers():
                    value.copy_(buffers[name])

    def count_as_fetched(self, batches: int) -> None:
        fetcher = self.fit._data_fetcher
        fetcher.fetched += batches


def _listed(value: Any) -> Any:
    """Copy a metric's state, since updates change its tensors in place or add to its lists."""
    return list(value) if isinstance(value, list) else value.clone()


def _state_of_result(result: Any) -> dict[str, Any]:
    """One logged name's running value in the epoch."""
    meta = result.meta
    names = [name for name in _VALUES if isinstance(getattr(result, name, None), torch.Tensor)]
    return {
        "settings": {name: getattr(meta, name) for name in _SETTINGS.split()},
        "reduce": meta.reduce_fx.__name__,
        "sync": [meta.sync.should, meta.sync.rank_zero_only],
        "values": {name: getattr(result, name).detach() for name in names},
    }
