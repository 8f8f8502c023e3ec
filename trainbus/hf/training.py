"""One `train` of a Trainer's job: its events, its saves, and its resume in mid-epoch."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from trainbus import Stop
from trainbus._plugins.background import Writer
from trainbus._plugins.explaining import BATCHES_TO_COMPARE, Question
from trainbus._plugins.passes import Passes, start_workers
from trainbus._plugins.patching import patched, wrapped
from trainbus._plugins.run import JobMonitor, Paused, Run, Start, plain_name
from trainbus.engine.errors import warn_inexact
from trainbus.engine.rates.learning_rates import Steering
from trainbus.hf.internals import Loop, library, read_added

NO_SETTINGS = "resume_from_checkpoint", "output_dir", "local_rank", "hub_token", "logging_dir"
_EVENTS = (
    "train_begin epoch_begin step_begin substep_end step_end epoch_end prediction_step evaluate"
)


class _Abandoned(BaseException):
    """Unwinds an evaluation."""


class Job:
    """The Trainer's loop, made to resume exactly. It writes no file and sends no event."""

    def __init__(self, trainer: Any, folder: Path | None) -> None:
        self.trainer, self.loop, self._folder, args = trainer, Loop(trainer), folder, trainer.args
        self.passes = Passes(args.device, [trainer, trainer.model])
        self.saved = read_added(folder, args.process_index, args.world_size) if folder else {}
        self._to_resume = "data" in self.saved
        self.epoch, self.batches, self.in_epoch = self.saved.get("place", (-1, 0, False))
        """`epoch` counts from 0, and `batches` counts the batches fetched in that epoch."""
        self._is_opened = False

    def train(self) -> Any:
        trainer, handler = self.trainer, self.trainer.callback_handler
        methods = {f"on_{name}": self._on(name) for name in _EVENTS.split()}
        callback = type("TrainbusCallback", (library().TrainerCallback,), methods)()
        with contextlib.ExitStack() as self.stack:
            handler.callbacks.insert(0, callback)
            self.stack.callback(trainer.remove_callback, callback)
            self.stack.enter_context(wrapped(trainer, get_batch_samples=self._fetch))
            self.stack.enter_context(self.loop.around_acts(self.act))
            if self._to_resume:
                epoch, done = (self.epoch, self.batches) if self.in_epoch else (self.epoch + 1, 0)
                limits = [trainer.args.max_steps, trainer.args.num_train_epochs]
                is_over = self.saved["stopped_at"] == limits and not self.saved["control"]
                self.stack.enter_context(self.loop.starting_at(epoch, done, is_over))
            self.plug_in()
            return trainer.train(resume_from_checkpoint=self._folder and str(self._folder))

    def plug_in(self) -> None:
        pass

    def _on(self, name: str) -> Callable[..., None]:
        method = getattr(self, f"on_{name}", lambda **_: None)
        return lambda _, args, state, control, **given: method(**given)

    def on_train_begin(self, train_dataloader: Any, **_: object) -> None:
        trainer, self._loader = self.trainer, train_dataloader
        self.passes.follow([train_dataloader])
        if self._to_resume:
            self.loop.load_state_dict(self.saved["loop"])
            for each in self._stateful_callbacks():
                vars(each).update(self.saved["callbacks"].get(type(each).__name__, {}))
            has_scored = any(
                x.startswith("eval_") for row in trainer.state.log_history for x in row
            )
            if has_scored and trainer.args.dataloader_persistent_workers:
                names = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]
                start_workers(trainer.get_eval_dataloader(name) for name in names)
        else:
            self.epoch = math.floor(trainer.state.epoch or 0) - 1

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self.trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, library().ExportableState)]

    def on_epoch_begin(self, **_: object) -> None:
        self._is_opened = False
        has_length = library().has_length(self._loader)
        is_past_it = (
            has_length and not self.loop.can_start_anywhere and self.batches >= len(self._loader)
        )
        if self._to_resume and self.in_epoch and is_past_it:
            self.loop.end_the_last_epoch(self.epoch)
        if self._to_resume and self.in_epoch:
            if self.epoch and not (self.loop.can_start_anywhere or has_length):
                warn_inexact(
                    "before transformers 5, a stream resumes exactly only in its first pass."
                )
            return
        if self._to_resume:
            self._check_the_last_epoch()
            self._go_on()
        self.epoch, self.batches, self.in_epoch = self.epoch + 1, 0, True

    def _check_the_last_epoch(self) -> None:
        loader, data = self._loader, self.saved["data"]
        if data["opening"] and self.passes.can_be_read_again:
            getattr(loader, "set_epoch", int)(self.epoch)
            with self.passes.reading_again(data):
                self.passes.open()
                self.passes.read(iter(loader).__next__)
            getattr(loader, "end", int)()  # Accelerate notes which loader is in use.
            getattr(loader, "set_epoch", int)(self.epoch + 1)

    def _go_on(self) -> None:
        """Restore the random streams, and finish any evaluation that a signal interrupted."""
        self._to_resume, control = False, self.trainer.control
        self.passes.go_to_the_save(self.saved["data"])
        if self.saved["control"]:
            vars(control).update(self.saved["control"], should_log=False)  # It has been logged.
            self.loop.act_again(self.epoch)

    def _fetch(
        self, original: Callable[..., Any], batches: Iterator[Any], count: int, *more: Any
    ) -> Any:
        if self._to_resume:
            with self.passes.reading_again(self.saved["data"]):
                self.passes.open()
                for _ in range(self.batches):
                    self.passes.read(batches.__next__)
                    self.on_progress()
            self._go_on()
        elif not self._is_opened:
            self.passes.follow([self._loader])
            self.passes.open()
        self._is_opened = True
        reading = iter(functools.partial(self.passes.read, batches.__next__), object())
        self.before_fetch(reading, count)
        found = original(reading, 0 if self.trainer.control.should_training_stop else count, *more)
        self.batches += len(found[0])
        return found

    def on_epoch_end(self, **_: object) -> None:
        if self._to_resume:  # The save came after the epoch's last step.
            self._check_the_last_epoch()
            self._go_on()
        self.in_epoch = False

    def state_dict(self) -> dict[str, Any]:
        args, control = self.trainer.args, self.trainer.control
        return {
            "place": (self.epoch, self.batches, self.in_epoch),
            "data": self.passes.state_dict(),
            "loop": self.loop.state_dict(),
            "callbacks": {
                type(x).__name__: x.state()["attributes"] for x in self._stateful_callbacks()
            },
            "stopped_at": [args.max_steps, args.num_train_epochs]
            if control.should_training_stop
            else None,
            "control": {},
        }

    def act(self, act: Callable[[], None]) -> None:
        act()

    def before_fetch(self, batches: Iterator[Any], count: int) -> None:
        pass

    def on_progress(self) -> None:
        pass


class Training(Job):
    """A `Job` with a run folder."""

    def __init__(
        self, trainer: Any, folder: Path | None, start: Start, subscribers: Sequence[object]
    ) -> None:
        super().__init__(trainer, folder)
        saves = trainer.args.save_strategy != "no"
        call = "trainbus.hf.explain(trainer, STEP)"
        self._run = Run(start, subscribers, call, self.loop.save, saves)
        self._writer, self._losses = Writer(), list[Any]()
        self._at_evaluation: dict[str, Any] | None = None
        self._abandons, self._eval_batches = False, 0
        if folder and trainer.args.save_only_model and not self.saved:
            warn_inexact(f"with save_only_model, {folder} holds no optimizer and no schedule.")
        is_here = folder and folder.parent == Path(trainer.args.output_dir).resolve()
        if is_here and start.snapshot and self.saved.get("is_interim"):
            self.loop.interim = folder

    def train(self) -> Any:
        output, trainer = super().train(), self.trainer
        if output is None:  # It was paused.
            trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
            trainer.is_in_train = False
            return library().TrainOutput(trainer.state.global_step, math.nan, {})
        return output

    def plug_in(self) -> None:
        self.stack.enter_context(self.loop.saving(self._writer, self._add_to_checkpoint))
        self.stack.enter_context(wrapped(self.trainer, training_step=self._step))

    def on_train_begin(self, train_dataloader: Any, **_: object) -> None:
        super().on_train_begin(train_dataloader)
        args, state, run = self.trainer.args, self.trainer.state, self._run
        if run.is_running:  # With auto_find_batch_size, the Trainer begins again.
            return
        run.start = replace(
            run.start, step=state.global_step, epochs_done=self.epoch + 1 - self.in_epoch
        )
        length = len(train_dataloader) if library().has_length(train_dataloader) else None
        per_epoch = length and math.ceil(length / args.gradient_accumulation_steps)
        name, mode = args.metric_for_best_model, "max" if args.greater_is_better else "min"
        best = [JobMonitor(f"eval/{plain_name(name, 'eval')}", mode)] if name else []  # type: ignore[arg-type]
        config = {k: v for k, v in args.to_dict().items() if k not in NO_SETTINGS}
        limits = state.num_train_epochs if length else None, state.max_steps
        to_go_on = "call train(trainer, resume_from_checkpoint=True)"
        self.stack.enter_context(run.running("eval", limits, per_epoch, best, config, to_go_on))
        self.stack.enter_context(self._writer.running())
        optimizer = self.trainer.optimizer
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        run.host.use([optimizer] if hasattr(optimizer, "param_groups") else [])

    def on_progress(self) -> None:
        self._run.host.beat()

    def on_epoch_begin(self, **_: object) -> None:
        super().on_epoch_begin()
        self._run.host.start_epoch()

    def _step(self, step: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self._run.host.start_batch()
        loss = step(*given, **named)
        self._run.host.end_batch()
        self._losses.append(loss.detach())
        return loss

    def on_step_end(self, **_: object) -> None:
        losses, self._losses = self._losses, []
        metrics = {"loss": sum(losses)} if losses else {}  # Each loss is already scaled.
        self._run.host.end_step(self.trainer.state.global_step, [metrics])

    def act(self, act: Callable[[], None]) -> None:
        control = self.trainer.control
        if control.should_evaluate:
            self._at_evaluation, self._eval_batches = self.state_dict(), 0
            self._at_evaluation["control"] = dict(vars(control))
        try:
            act()
        except _Abandoned:
            self._abandons = True
            self._run.boundary(all_meet=True)
            raise Paused from None
        finally:
            self._at_evaluation = None
        if not self.in_epoch:
            self._run.host.end_epoch()
        self._writer.check()
        control = self.trainer.control
        if control.should_training_stop:
            self._writer.finish()
            if self.trainer.state.global_step < self.trainer.state.max_steps:
                self._run.host.end(Stop("early stop: a callback has asked for it"))
        elif self._run.boundary(all_meet=not self.in_epoch):
            control.should_training_stop = True

    def on_prediction_step(self, **_: object) -> None:
        if self._run.is_running:
            self._eval_batches += 1
            goes_on = self._run.host.goes_on_validating("eval", self._eval_batches, None)
            if self._at_evaluation and not goes_on:
                raise _Abandoned

    def on_evaluate(self, metrics: Mapping[str, object], **_: object) -> None:
        numbers = {k: v for k, v in metrics.items() if isinstance(v, Real) and k != "epoch"}
        scores = {
            plain_name(name, "eval"): float(value)
            for name, value in numbers.items()
            if not name.endswith(("time", "_per_second"))
        }
        self._run.host.end_validation("eval", scores)

    def _add_to_checkpoint(self, folder: Path) -> dict[str, Any]:
        state = self.state_dict()
        if self._abandons and self._at_evaluation:  # The step has been logged since.
            state = self._at_evaluation | {"loop": state["loop"]}
        return state | {"is_interim": folder == self.loop.interim} | self._run.note_save(folder)


class Replay(Job):
    """For `explain`: the Trainer's own loop makes the earlier steps again, and writes nothing."""

    def __init__(self, trainer: Any, question: Question) -> None:
        super().__init__(trainer, question.checkpoint(trainer.state.global_step))
        self._question = question

    def plug_in(self) -> None:
        handler = self.trainer.callback_handler
        reporters = "transformers.integrations"
        silent = [x for x in handler.callbacks if not type(x).__module__.startswith(reporters)]
        self.stack.enter_context(patched(handler, callbacks=silent))
        self.stack.enter_context(self.loop.not_saving())

    def on_train_begin(self, train_dataloader: Any, **_: object) -> None:
        super().on_train_begin(train_dataloader)
        self._optimizer = getattr(self.trainer.optimizer, "optimizer", self.trainer.optimizer)
        self._steering = Steering([self._optimizer])
        self.stack.callback(self._steering.set, 1.0)

    def before_fetch(self, batches: Iterator[Any], count: int) -> None:
        step = self.trainer.state.global_step
        self._steering.set(self._question.factor_after(step))
        if step + 1 < self._question.step:
            return
        if taken := [x for _, x in zip(range(count + BATCHES_TO_COMPARE), batches, strict=False)]:
            given = self.trainer.model, self._optimizer, self.loop.loss_of, list(map(dict, taken))
            self._question.examine(*given, min(count, len(taken)), self.epoch)
