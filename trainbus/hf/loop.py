"""The Trainer's loop, as the engine's step and handlers.

The Trainer builds all parts, computes each batch's gradient, and logs, evaluates and saves when its
callbacks say so. An update's batches are fetched together, since the loss needs their token count.
"""

import contextlib
import copy
import importlib
import time
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainbus import (
    Checkpoint,
    EpochEnd,
    EpochStart,
    IterEnd,
    Log,
    Mean,
    RunFolder,
    Save,
    Stop,
    Validate,
)
from trainbus._adapting import folders
from trainbus._adapting.job import STATE, Job, OptionalMonitor, Question, plain_name, save_cadence
from trainbus._adapting.passes import Passes, start_workers
from trainbus._adapting.patching import patched
from trainbus.hf.saving import Saving

if TYPE_CHECKING:
    from transformers import Trainer
    from transformers.trainer_utils import TrainOutput

PROGRESS = """epoch global_step num_input_tokens_seen total_flos log_history best_metric
best_global_step best_model_checkpoint"""
"""The fields of a `TrainerState` that come from the run, and not from the arguments."""
TALLIES = "current_flos _total_loss_scalar _globalstep_last_logged _initial_global_step"
TRL_TALLIES = "_metrics", "_total_train_tokens"
NO_SETTINGS = "resume_from_checkpoint", "output_dir", "local_rank", "hub_token"
ACT, END_EPOCH = "log, evaluate and save", "end the epoch"


class Training(Job):
    """One call of `train`."""

    name, split = "the Trainer's callbacks", "eval"
    resume_call = "train(trainer, resume_from_checkpoint=True)"

    def __init__(
        self,
        trainer: "Trainer",
        folder: Path,
        resume: Checkpoint | None,
        subscribers: Sequence[object],
        question: Question | None,
    ) -> None:
        super().__init__(question, resume)
        self._trainer, self._folder, self._subscribers = trainer, folder, subscribers
        self._library = importlib.import_module("transformers.trainer")
        self.accumulate = trainer.args.gradient_accumulation_steps
        self._epoch = self._batches_done = self._done_in_window = self._skipped_at_first = 0
        self._in_epoch = self._epoch_is_over = False
        self._window: tuple[int, Tensor | int | None] | None = None
        """The number of batches in the update that has been fetched, and that of its tokens."""
        self._grad_norm: Tensor | float | None = None
        self._rate: float | None = None
        self._to_do: list[str] = []
        """What is left of the Trainer's loop at this step."""

    def optimizers(self) -> Sequence[object]:
        optimizer = self._trainer.optimizer
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        return [optimizer]

    def parts_to_save(self) -> dict[str, Any]:
        scaler = self._trainer.accelerator.scaler
        return super().parts_to_save() | ({} if scaler is None else {"scaler": scaler})

    def run(
        self,
        *_: object,
        resume_from_checkpoint: str | None,
        ignore_keys_for_eval: list[str] | None,
        **__: object,
    ) -> "TrainOutput | None":
        """In place of the Trainer's `_inner_training_loop`."""
        trainer, args = self._trainer, self._trainer.args
        self._theirs, self._ignored_keys = resume_from_checkpoint, ignore_keys_for_eval
        samples = self._prepare()
        self._evaluate = trainer._evaluate
        saving = Saving(trainer, self, self._folder)
        with patched(trainer, _evaluate=self._keep_scores, _save_checkpoint=saving):
            self._tell("on_train_begin")
            if args.eval_on_start and not self.resume:
                self._evaluate(None, ignore_keys_for_eval, skip_scheduler=True)
            if self.resume and args.dataloader_persistent_workers:
                self._start_eval_workers()
            self._train()
            if self.question:
                return None
            if self._in_epoch and not self.was_paused:
                self._to_do = [END_EPOCH, ACT]  # Outside the saved state, for a longer run's sake.
                self.validate()
        return trainer._finalize_training(None, samples, self._began)

    def _prepare(self) -> int:
        """Returns the number of samples that the run is to train on."""
        trainer, args = self._trainer, self._trainer.args
        trainer.accelerator.free_memory()
        loader = trainer.get_train_dataloader()
        plan = trainer.set_initial_training_values(args, loader)
        self._epochs, self._steps_in_epoch, _, samples, _, self._batches_in_epoch, steps = plan
        first_epoch, self._skipped_at_first = trainer._init_training_state(
            steps, self._steps_in_epoch, self._epochs, self._theirs, None
        )
        self._wrapped, self._loader = trainer._prepare_for_training(steps, loader, self._theirs)
        self.model, self.start_at = trainer.model, (trainer.state.global_step, first_epoch)
        self._began = time.time()
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        trainer._initial_global_step = trainer._globalstep_last_logged = trainer.state.global_step
        trainer._tr_loss, trainer._total_loss_scalar = torch.tensor(0.0, device=args.device), 0.0
        if self.resume:  # So that callbacks find the step at `on_train_begin`.
            saved = self.resume.load()["state"][STATE]
            vars(trainer.state).update(saved["progress"])
            self.start_at = saved["start_at"]
        self._wrapped.zero_grad()
        sampler = getattr(loader, "get_sampler", object)()
        if type(sampler).__name__ == "SeedableRandomSampler":  # Or it makes one in its first pass.
            vars(sampler)["generator"] = vars(sampler)["generator"] or torch.Generator()
        self._length = len(loader) if self._library.has_length(loader) else None
        self.data = Passes([self._loader], self._fetches, self._length, self.start_at[1])
        return int(samples)

    def _start_eval_workers(self) -> None:
        trainer = self._trainer
        if any(name.startswith("eval_") for row in trainer.state.log_history for name in row):
            names = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]
            start_workers(trainer.get_eval_dataloader(name) for name in names)

    def _train(self) -> None:
        trainer = self._trainer
        ticker = type("Ticker", (self._library.TrainerCallback,), {})()
        ticker.on_prediction_step, self._val_batches = self._on_prediction_step, 0
        trainer.add_callback(ticker)
        try:
            self.run_on_the_engine(
                [*self._usual_folder(), *self._subscribers],
                self._wrapped,
                "trainbus.hf.explain(trainer, STEP)",
                epochs=self._epochs if self._length else None,
                steps=trainer.state.max_steps,
                validates=trainer.eval_dataset is not None,
            )
        finally:
            trainer.remove_callback(ticker)

    def _on_prediction_step(self, *_: object, **__: object) -> None:
        self._val_batches += 1
        self.tell_of_val_batch(self._val_batches, None)

    def _usual_folder(self) -> list[RunFolder]:
        args = self._trainer.args
        if folders.own_folder(self._subscribers):
            return []
        name, mode = args.metric_for_best_model, "max" if args.greater_is_better else "min"
        best = [OptionalMonitor(f"eval/{plain_name(name, 'eval')}", mode)] if name else []  # type: ignore[arg-type]
        settings = {k: v for k, v in args.to_dict().items() if k not in NO_SETTINGS}
        return [
            RunFolder(
                self._folder,
                best=best,
                config=settings,
                save_every=None if args.save_strategy == "no" else save_cadence(bool(self._length)),
                best_weights_only=True,
                progress=False,
                frozen="once" if hasattr(self.model, "peft_config") else "each",
            )
        ]

    def _tell(self, event: str) -> None:
        trainer = self._trainer
        send = getattr(trainer.callback_handler, event)
        trainer.control = send(trainer.args, trainer.state, trainer.control)

    def _fetches(self, epoch: int) -> Iterator[Sequence[object]]:
        trainer, loader, is_first = self._trainer, self._loader, epoch == self.start_at[1]
        skipped = self._skipped_at_first * is_first
        if skipped:
            loader = trainer.get_resumed_dataloader(loader, skipped)
        inner = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        for each in (loader, inner):
            getattr(each, "set_epoch", int)(epoch)
        return self._windows(iter(loader), skipped)

    def _windows(self, batches: Iterator[object], done: int) -> Iterator[Sequence[object]]:
        trainer, loads_streams = self._trainer, bool(done)
        while (wanted := min(self.accumulate, self._batches_in_epoch - done)) > 0:
            window, tokens = trainer.get_batch_samples(batches, wanted, trainer.args.device)
            if loads_streams and self._theirs:
                trainer._load_rng_state(self._theirs)
            if not window:
                return
            self._window, done, loads_streams = (len(window), tokens), done + len(window), False
            yield window
            if self._epoch_is_over:
                return

    def on_epoch_start(self, event: EpochStart) -> None:
        is_first = self.begin_epoch(event)
        self._epoch, self._batches_done = event.epoch - 1, self._skipped_at_first * is_first
        self._in_epoch, self._epoch_is_over = True, False
        self._tell("on_epoch_begin")
        if is_first and self._theirs and not self._batches_done:
            self._trainer._load_rng_state(self._theirs)

    def __call__(self, batch: Any) -> Mapping[str, object]:
        trainer, self.loaded = self._trainer, None
        if self._epoch_is_over:  # A callback has called the update off.
            return {}
        # `explain` tries batches one by one, and none of those has been fetched.
        size, tokens = self._window or (
            1,
            trainer._get_num_items_in_batch([batch], trainer.args.device),
        )
        is_first, updates = not self._done_in_window, self._done_in_window + 1 >= size
        self._batches_done += 1
        self._done_in_window = 0 if updates else self._done_in_window + 1
        trainer.current_gradient_accumulation_steps = size
        gradients = trainer.accelerator.gradient_state
        gradients._set_sync_gradients(updates)
        if is_first:
            self._tell("on_step_begin")
        syncs = updates or gradients.plugin_kwargs.get("sync_each_batch")
        with contextlib.nullcontext() if syncs else trainer.accelerator.no_sync(self._wrapped):
            loss = trainer.training_step(self._wrapped, batch, tokens)
        self._count(loss, batch)
        metrics: dict[str, object] = {"loss": Mean(loss * size, 1)}
        if updates:
            self._update()
            metrics |= {} if self._grad_norm is None else {"grad_norm": Mean(self._grad_norm, 1)}
        else:
            self._tell("on_substep_end")
            self._epoch_is_over = self._is_called_off()
        return metrics

    def _count(self, loss: Tensor, batch: object) -> None:
        trainer = self._trainer
        if trainer.args.logging_nan_inf_filter:
            steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
            loss = torch.where(loss.isfinite(), loss, trainer._tr_loss / steps)
        trainer._tr_loss += loss
        trainer.current_flos += float(trainer.floating_point_ops(batch))
        trainer._track_num_input_tokens(batch)

    def _update(self) -> None:
        trainer, model = self._trainer, self._wrapped
        norm = trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None
        self._grad_norm = trainer._get_grad_norm(model, grad_norm=norm)
        self._tell("on_pre_optimizer_step")
        trainer.optimizer.step()
        self._tell("on_optimizer_step")
        self._rate = trainer._get_learning_rate()
        by_score = isinstance(trainer.lr_scheduler, ReduceLROnPlateau | self._library.GreedyLR)
        if not (by_score or trainer.accelerator.optimizer_step_was_skipped):
            trainer.lr_scheduler.step()
        model.zero_grad()
        trainer.state.global_step += 1
        trainer.state.epoch = self._epoch + self._batches_done / self._batches_in_epoch

    def _is_called_off(self) -> bool:
        control = self._trainer.control
        return bool(control.should_epoch_stop or control.should_training_stop)

    def on_iter_end(self, event: IterEnd) -> Sequence[Save | Stop | Validate]:
        if not self._epoch_is_over:
            self._tell("on_step_end")
            self._to_do = [ACT] + [END_EPOCH, ACT] * (self._batches_done == self._batches_in_epoch)
        self._done_in_window = 0
        self._go_on(may_evaluate=False)
        wanted = [self.ask_for_validation()] if self._to_do or self.scores else []
        return [*wanted, *self.commands()]

    def validate(self) -> None:
        self._go_on(may_evaluate=True)

    def _go_on(self, may_evaluate: bool) -> None:
        trainer = self._trainer
        while self._to_do:
            if self._to_do[0] == END_EPOCH:
                self._tell("on_epoch_end")
                self._in_epoch = False
            elif (
                trainer.control.should_evaluate
                and trainer.eval_dataset is not None
                and not may_evaluate
            ):
                return
            else:
                given = trainer._tr_loss, self._grad_norm, self._wrapped, None, self._epoch
                trainer._maybe_log_save_evaluate(
                    *given, self._ignored_keys, self._began, learning_rate=self._rate
                )
            del self._to_do[0]
        self._epoch_is_over = self._epoch_is_over or trainer.control.should_epoch_stop

    def _keep_scores(self, *args: object, **kwargs: object) -> Mapping[str, object]:
        self._val_batches = 0
        found: Mapping[str, object] = self._evaluate(*args, **kwargs)
        scores = ((k, v) for k, v in found.items() if isinstance(v, Real) and k != "epoch")
        self.scores = {k: v for k, v in scores if not k.endswith(("time", "_per_second"))}
        return found

    def on_epoch_end(self, event: EpochEnd) -> list[Save | Stop | Log]:
        """A stream's end, or an epoch that a callback has cut short, is known only now."""
        self.loaded = None
        if self._in_epoch:
            self._to_do = [END_EPOCH, ACT]
            self.validate()
        scores, self.scores = self.scores, {}
        named = {f"eval/{plain_name(name, 'eval')}": value for name, value in scores.items()}
        return [Log(named), *self.commands()]

    def stop_reason(self) -> str | None:
        trainer = self._trainer
        if not trainer.control.should_training_stop:
            return None
        is_done = trainer.state.global_step >= trainer.state.max_steps
        return "finished" if is_done else "early stop: a callback has asked for it"

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, self._library.ExportableState)]

    def dump(self) -> dict[str, Any]:
        trainer = self._trainer
        of_trl = {name: getattr(trainer, name) for name in TRL_TALLIES if hasattr(trainer, name)}
        if isinstance(by_mode := of_trl.get("_metrics"), dict):
            of_trl["_metrics"] = {mode: dict(values) for mode, values in by_mode.items()}
        return {
            "progress": {name: getattr(trainer.state, name) for name in PROGRESS.split()},
            "tallies": {name: getattr(trainer, name) for name in TALLIES.split()},
            "trl": of_trl,
            "loss": trainer._tr_loss,
            "scheduler": trainer.lr_scheduler.state_dict(),
            "control": dict(vars(trainer.control)),
            "callbacks": {
                type(x).__name__: x.state()["attributes"] for x in self._stateful_callbacks()
            },
            "place": [self._epoch, self._batches_done, self._in_epoch, self._epoch_is_over],
            "last update": [self._grad_norm, self._rate, self._to_do],
            "skipped": self._skipped_at_first,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        trainer, state = self._trainer, copy.deepcopy(dict(state))
        vars(trainer.state).update(state["progress"])
        for mode, values in state["trl"].pop("_metrics", {}).items():
            trainer._metrics[mode].clear()
            trainer._metrics[mode].update(values)
        vars(trainer).update(state["tallies"] | state["trl"])
        trainer._tr_loss.copy_(state["loss"])
        trainer.lr_scheduler.load_state_dict(state["scheduler"])
        vars(trainer.control).update(state["control"], should_training_stop=False)
        for each in self._stateful_callbacks():
            vars(each).update(state["callbacks"].get(type(each).__name__, {}))
        self._epoch, self._batches_done, self._in_epoch, self._epoch_is_over = state["place"]
        self._grad_norm, self._rate, self._to_do = state["last update"]
        self._skipped_at_first, self._window, self._done_in_window = state["skipped"], None, 0
