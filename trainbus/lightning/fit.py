"""Lightning's fit loop, as the engine's step and handlers.

Lightning keeps its counters, its logged values and its validation loop, so that modules and
callbacks find all that they know. The engine fetches the batches, and says when an epoch ends.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from trainbus import EpochEnd, EpochStart, IterEnd, Log, RunFolder, Save, Stop, Validate
from trainbus._adapting import folders
from trainbus._adapting.job import STATE, Job, OptionalMonitor, plain_name, save_cadence
from trainbus._adapting.passes import start_workers
from trainbus._adapting.patching import overrides, patched
from trainbus.lightning import resuming, state
from trainbus.lightning.batch import TRANSFER_HOOKS, Batches, QuickLog, has_data_hooks
from trainbus.lightning.data import LoadsAhead, OnHost, TrainingData
from trainbus.lightning.packages import part_of
from trainbus.lightning.writing import Writing, model_checkpoints

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class Fit(Job):
    """One call of `fit`."""

    name, split = "Lightning's hooks", "val"
    resume_call = 'fit(..., ckpt_path="last")'
    model: "LightningModule"

    def __init__(
        self, trainer: "Trainer", request: resuming.Request, weights_only: bool | None
    ) -> None:
        super().__init__(request.question, None)
        self._trainer, self._request, self._weights_only = trainer, request, weights_only
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._progress, self._data = self._epoch_loop.batch_progress, TrainingData(trainer)
        self._in_epoch = self._validation_due = self._is_carried_over = self._is_accumulating = (
            False
        )
        self._unfinished: tuple[object, object, int] | None = None
        """The output, the batch and its index, from an update's last batch until `IterEnd`."""

    @property
    def accumulate(self) -> int:
        return int(self._trainer.accumulate_grad_batches)

    @accumulate.setter
    def accumulate(self, batches: int) -> None:
        self._trainer.accumulate_grad_batches = batches

    def optimizers(self) -> Sequence[object]:
        return list(self._trainer.optimizers)

    @contextlib.contextmanager
    def in_place_of_the_loop(self) -> Iterator[None]:
        restorer = self._trainer._checkpoint_connector
        self._read_ckpt, self._restore_training = (
            restorer.resume_start,
            restorer.restore_training_state,
        )
        with (
            patched(restorer, resume_start=self._find_place, restore_training_state=self._restore),
            patched(self._loop, run=self._run, setup_data=self._data.set_up),
        ):
            yield

    def _find_place(self, *args: Any, **kwargs: Any) -> None:
        """A checkpoint of the run folder goes through Lightning's hooks as a `.ckpt` would."""
        trainer, restorer = self._trainer, self._trainer._checkpoint_connector
        self._read_ckpt(*args, **kwargs)
        self._is_carried_over = bool(given := restorer._loaded_checkpoint)
        if (trainer.fast_dev_run or trainer.barebones) and not folders.own_folder(
            trainer.subscribers
        ):
            return
        if resuming.last_needs_the_version(trainer, home := resuming.home_of(trainer)):
            self.resume_call += f", and give the logger version={home.name.partition('_')[2]}"
        found = trainer, self._request, home, given, self._weights_only
        folder = resuming.locate(*found) if trainer.is_global_zero else None
        trainer.run_folder, place = trainer.strategy.broadcast(folder)
        if place:
            self.resume, self._is_carried_over = place.checkpoint, False
            saved = self.resume.load()["state"]
            self._saved = saved[STATE]
            restorer._loaded_checkpoint = state.as_checkpoint(
                trainer, saved[STATE], saved["model"], self._weights_only
            )

    def _restore(self) -> None:
        """The engine loads the optimizers itself, and so can tell what the script has edited."""
        if self.resume:
            self._trainer._checkpoint_connector.restore_loops()
        else:
            self._restore_training()

    def _run(self) -> None:
        trainer, loop, data = self._trainer, self._loop, self._data
        self.model = module = trainer.lightning_module
        loop.setup_data()
        if self._is_carried_over:
            state.carry_over(trainer)
        if loop._combined_loader is None or not loop.max_batches or (not self.resume and loop.skip):
            return
        self._note_start()
        state.end_restart(trainer)
        loop.on_run_start()
        on_a_gpu = trainer.strategy.root_device.type != "cpu"
        data.keeps_on_host = on_a_gpu and has_data_hooks(trainer, *TRANSFER_HOOKS[:2])
        self.data, self._writing = data.choose(), Writing(trainer, self)
        self._plan_epoch()
        val_loop = self._epoch_loop.val_loop
        self._evaluation_step = val_loop._evaluation_step
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._writing.in_the_background())
            stack.enter_context(patched(val_loop, _evaluation_step=self._validate_batch))
            if not overrides(module, part_of(trainer).LightningModule, "log"):
                stack.enter_context(patched(module, log=QuickLog(trainer)))
            self._train()
            if self.question:
                return
            if self._in_epoch and not self.was_paused:
                self._end_epoch()  # Outside the saved state, so that a longer run can go on.
            loop.on_run_end()

    def _note_start(self) -> None:
        data, automatic = self._data, self.model.automatic_optimization
        if self.resume:
            self.start_at, data.done_before = self._saved["start_at"], self._saved["done_before"]
        else:
            steps = self._trainer.global_step if automatic else self._progress.total.completed
            self.start_at = steps, self._loop.epoch_progress.current.processed
            data.done_before = self._progress.current.completed * self._is_carried_over
        data.first_epoch = self.start_at[1]

    def _train(self) -> None:
        trainer, loop = self._trainer, self._loop
        self._ready_validation_workers()
        counts_updates = trainer.max_steps > 0 and self.model.automatic_optimization
        result = self.run_on_the_engine(
            [*self._usual_folder(), *trainer.subscribers],
            trainer.strategy.model,
            f"trainer.explain(STEP, model, ..., run={str(trainer.run_folder)!r})",
            epochs=trainer.max_epochs if trainer.max_epochs > 0 else None,
            steps=trainer.max_steps if counts_updates else None,
            validates=trainer.enable_validation,
            prefetch=trainer.prefetch,
        )
        epochs_left = trainer.max_epochs != loop.epoch_progress.current.processed
        if result and result.reason == "finished" and epochs_left and not self.stop_reason():
            warnings.warn(
                f"The run has ended at step {trainer.global_step}, before Lightning's loop would. "
                "It keeps to the max_epochs and max_steps that it began with, and counts an update "
                "that a hook has called off.",
                stacklevel=1,
            )

    def _ready_validation_workers(self) -> None:
        trainer, val_loop = self._trainer, self._epoch_loop.val_loop
        had_run = self.resume and (self._saved["validation"][0] or trainer.num_sanity_val_steps)
        if not (trainer.enable_validation and (had_run or trainer.prefetch)):
            return
        with patched(trainer.state, stage=type(trainer.state.stage).VALIDATING):
            val_loop.setup_data()
        combined = val_loop._combined_loader
        if trainer.prefetch:
            combined.flattened = list(map(LoadsAhead.in_place_of, combined.flattened))
        start_workers(combined.flattened)

    def _usual_folder(self) -> list[RunFolder]:
        trainer = self._trainer
        if trainer.run_folder is None or folders.own_folder(trainer.subscribers):
            return []
        watched = [each for each in model_checkpoints(trainer) if each.monitor][:1]
        best = [OptionalMonitor(f"val/{plain_name(x.monitor, 'val')}", x.mode) for x in watched]
        settings = {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}
        settings |= {**getattr(trainer.datamodule, "hparams", {}), **self.model.hparams}
        cadence = save_cadence(self._loop.max_batches != float("inf"))
        return [
            RunFolder(
                trainer.run_folder,
                best=best,
                config=settings,
                save_every=cadence if trainer.checkpoint_callbacks else None,
                progress=trainer._shows_progress,
            )
        ]

    def _plan_epoch(self) -> None:
        self._batches = Batches(self._trainer)
        self._may_validate = self._epoch_loop._should_check_val_epoch()

    def on_epoch_start(self, event: EpochStart) -> list[Save | Stop]:
        is_first, progress = self.begin_epoch(event), self._progress
        self._loop.on_advance_start()
        self._epoch_loop.reset()
        if is_first:
            progress.current.increment_by(self._data.done_before)
            self._data.before_first_pass()
        self._in_epoch, self._data.epoch_is_over = True, False
        self._plan_epoch()
        return self.commands()

    def __call__(self, batch: object) -> Mapping[str, object]:
        data, batches, progress = self._data, self._batches, self._progress
        self.loaded = None
        if data.epoch_is_over:  # Workers had loaded it already, or the update had begun.
            return {}
        if data.catches_up_in_step:
            data.catch_up(data.first_epoch)
        index = progress.current.ready
        progress.is_last_batch = data.is_last(index)
        batch, ends_epoch = batches.begin(batch.batch if type(batch) is OnHost else batch, index)
        if ends_epoch:
            progress.is_last_batch = data.epoch_is_over = True
            batches.schedule(updates=True)
            return {}
        updates = progress.is_last_batch or not (index + 1) % self._trainer.accumulate_grad_batches
        output = None if batch is None else batches.train(batch, index, updates)
        batches.schedule(updates)
        metrics, self._is_accumulating = batches.metrics(output), not updates
        if updates:
            self._unfinished = output, batch, index
        else:
            self._end_batch(output, batch, index)
            self.validate()
            data.epoch_is_over = self.stop_reason() is not None
        return metrics

    def finish_window(self) -> dict[str, Any]:
        """`explain` tries batches one by one, and wants an update from each."""
        if self.question and self._is_accumulating:
            self._trainer.optimizers[0].step()
        return {}

    def _end_batch(self, output: object, batch: object, index: int) -> None:
        self._batches.end(output, batch, index)
        self._validation_due = self._may_validate and self._epoch_loop._should_check_val_fx(None)
        if not self._validation_due:
            self._batches.after_validation(not self._is_accumulating)

    def on_iter_end(self, event: IterEnd) -> Sequence[Save | Stop | Validate] | None:
        unfinished, self._unfinished = self._unfinished, None
        if unfinished:
            self._end_batch(*unfinished)
        if self._validation_due or self.scores:
            return [self.ask_for_validation(), *self.commands()]
        return self.commands() or None

    def validate(self) -> None:
        if not self._validation_due:
            return
        trainer, connector = self._trainer, self._trainer._logger_connector
        connector.on_batch_end()
        with patched(connector, _first_loop_iter=connector._first_loop_iter):
            trainer.validating = True
            try:
                if not self._is_accumulating:
                    self.model.on_validation_model_zero_grad()
                found = self._epoch_loop.val_loop.run()
            finally:
                trainer.training = True
        self.scores = _numbers({name: value for each in found for name, value in each.items()})
        self._validation_due = False
        for loader in (
            self._epoch_loop.val_loop._combined_loader.flattened if trainer.prefetch else ()
        ):
            if isinstance(loader, LoadsAhead):
                loader.begin_next_pass()
        self._batches.after_validation(not self._is_accumulating)

    def _validate_batch(self, *arguments: Any) -> None:
        val_loop = self._epoch_loop.val_loop
        total = sum(val_loop.max_batches)
        batches = None if total == float("inf") else total
        self.tell_of_val_batch(val_loop.batch_progress.current.ready + 1, batches)
        self._evaluation_step(*arguments)

    def on_epoch_end(self, event: EpochEnd) -> list[Save | Stop | Log]:
        self.loaded = None
        return [Log(self._end_epoch()), *self.commands()]

    def _end_epoch(self) -> dict[str, Any]:
        """Returns what the module has logged for the epoch alone."""
        connector, found = self._trainer._logger_connector, dict[str, Any]()
        if connector._first_loop_iter is not None:
            connector.on_batch_end()
        write = connector.update_train_epoch_metrics

        def keep_and_write() -> None:
            results = self._epoch_loop._results.values()
            alone = {each.meta.name for each in results if not each.meta.on_step}
            found.update((k, v) for k, v in connector.metrics["log"].items() if k in alone)
            write()

        with patched(connector, update_train_epoch_metrics=keep_and_write):
            self._loop.on_advance_end()
        self._in_epoch = False
        return {f"train/{plain_name(k, 'train')}": v for k, v in _numbers(found).items()}

    def stop_reason(self) -> str | None:
        trainer = self._trainer
        if 0 <= self._epoch_loop.max_steps <= self._epoch_loop.global_step:
            return "finished"
        if not (trainer.should_stop and self._loop._can_stop_early):
            return None
        words = (getattr(each, "stopping_reason_message", None) for each in trainer.callbacks)
        return f"early stop: {next(filter(None, words), 'trainer.should_stop was set')}"

    def dump(self) -> dict[str, Any]:
        data = self._data
        return state.dump(self._trainer) | {
            "identity": resuming.identity(self._trainer),
            "files": self._writing.state_dict(),
            "place": [self._in_epoch, self._validation_due, data.epoch_is_over, data.after_hooks],
            "done_before": data.done_before,
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        data = self._data
        state.load(self._trainer, saved, self._weights_only)
        self._writing.load_state_dict(saved["files"])
        self._in_epoch, self._validation_due, data.epoch_is_over, data.after_hooks = saved["place"]
        self._unfinished, self._is_accumulating, self._trainer.should_stop = None, False, False
        self._plan_epoch()


def _numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if not isinstance(v, Tensor) or v.numel() == 1}
