"""One `fit` of a Lightning job: its events, its saves, and its resume in mid-epoch."""

import contextlib
import functools
import inspect
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainbus import ResumeWarning, Stop
from trainbus._common.trees import map_tensors
from trainbus._plugins import run as runs
from trainbus._plugins.background import Writer, copy_on_host
from trainbus._plugins.passes import LoadsEarly, Passes, start_workers
from trainbus._plugins.patching import overrides, wrapped
from trainbus._plugins.run import JobMonitor, Paused, Run, Start, plain_name
from trainbus.engine.data.loader_state import is_savable
from trainbus.engine.data.loaders import is_indexed, keeps_its_place
from trainbus.lightning import files
from trainbus.lightning.internals import Loop, Point
from trainbus.lightning.packages import part_of

MARK = "trainbus"
"""The key in a `.ckpt` file for all that the plug-in adds."""


class _Abandoned(BaseException):
    """Unwinds a validation."""


class Job:
    """Lightning's loop, made to resume exactly. It writes no file and sends no event."""

    def __init__(self, trainer: Any, prefetch: bool) -> None:
        self.trainer, self.loop, self._prefetch = trainer, Loop(trainer), prefetch
        self.device, self.module = trainer.strategy.root_device, trainer.lightning_module
        self.passes = Passes(self.device, [trainer, self.module, trainer.datamodule])
        self.point: Point | None = None
        """Where the loop stands. None inside a step, since no resume from there can be exact."""
        self.loaded: Mapping[str, Any] = {}
        self._at_validation: dict[str, Any] = {}
        self._last_step: tuple[Any, ...] = ()
        self._outputs: object = None
        self._step_before_the_batch: int | None = None
        self._seed, self._to_resume = torch.initial_seed(), False
        self.has_begun = False
        """False during the sanity check, and during a tuner's trials."""

    def plug_in(self, stack: contextlib.ExitStack) -> None:
        loop, self._stack = self.loop, stack
        stack.enter_context(loop.watching_the_data(self._on_open, self.passes.read))
        stack.enter_context(wrapped(loop.fit, run=self._run, on_advance_start=self._start_epoch))
        stack.enter_context(wrapped(loop.fit, on_advance_end=self._end_epoch))
        stack.enter_context(wrapped(loop.epoch, on_advance_end=self._after_batch))
        stack.enter_context(wrapped(loop.validation, run=self._validate))
        if self._prefetch:
            stack.enter_context(wrapped(self.trainer.strategy, process_dataloader=self._load_early))

    def _load_early(self, process: Callable[[Any], Any], loader: Any) -> Any:
        if not (is_indexed(loader := process(loader)) and loader.num_workers):
            return loader
        epoch = (lambda: self.trainer.current_epoch) if self.trainer.training else None
        made = LoadsEarly(loader, lambda: self._seed + self.trainer.global_rank, epoch)
        self._stack.callback(made.close)
        return made

    def _on_open(self, loaders: list[Any]) -> None:
        self._follow_the_loaders()
        self.passes.open()

    def _follow_the_loaders(self) -> None:
        """Track the loaders' state, except where Lightning saves a loader's own `state_dict`."""
        loaders = [getattr(x, "loader", x) for x in self.loop.loaders + self.loop.val_loaders]
        self.passes.follow([each for each in loaders if not keeps_its_place(each)])

    def _run(self, run: Callable[[], None]) -> None:
        if not any(getattr(each, "job", None) is self for each in self.trainer.callbacks):
            return run()  # A tuner's trial, which takes the callbacks away.
        self.has_begun = True
        self._as_built = self._switches()
        self.prepare()
        self.train(run)

    def _switches(self) -> dict[str, bool]:
        """Which modules are in training mode, and which parameters are trained."""
        modes = {f"{name} trains": each.training for name, each in self.module.named_modules()}
        return modes | {name: each.requires_grad for name, each in self.module.named_parameters()}

    def prepare(self) -> None:
        if point := self.loaded.get("point"):
            self._seed, self._to_resume = self.loaded.get("seed", self._seed), True
            self._own_states, self.point = self.loop.own_states(), point
            self.loop.set_up_as_saved(self._own["loop"])
        self.loop.fit.setup_data()

    def train(self, run: Callable[[], None]) -> None:
        if self._to_resume:
            self._load_all_but_the_data()
        run()

    @property
    def _own(self) -> Mapping[str, Any]:
        ranks = self.loaded["ranks"]
        own: Mapping[str, Any] = ranks[self.trainer.global_rank % len(ranks)]
        return own

    def _load_all_but_the_data(self) -> None:
        trainer, loaded = self.trainer, self.loaded
        state = map_tensors(self._own["loop"], lambda each: each.to(self.device))
        self.loop.load_state_dict(state | {"saved_steps": loaded.get("saved_steps", {})})
        if loaded.get("stopped_by") == self._stoppers():
            trainer.should_stop = True
        if len(loaded["ranks"]) != trainer.world_size:
            warnings.warn(
                f"This resume is not exact: the run had {len(loaded['ranks'])} ranks.",
                ResumeWarning,
                stacklevel=1,
            )
        if self.point == "epoch end":
            self.loop.end_the_epoch_without_hooks()

    def _stoppers(self) -> list[str]:
        """The callbacks that may stop early. A saved stop holds while these stay the same."""
        return sorted(x.state_key for x in self.trainer.callbacks if hasattr(x, "monitor"))

    def _start_epoch(self, start: Callable[[], None]) -> None:
        point, resumes, self._to_resume = self.point, self._to_resume, False
        if resumes:
            self.loop.set_up_averaging(in_mid_epoch=point != "between epochs")
            self._find_the_place(in_mid_epoch=point != "between epochs")
        for each in self.loop.val_loaders:
            if isinstance(each, LoadsEarly):
                each.prepare()
        if resumes and point and point != "between epochs":
            self.loop.enter_in_mid_epoch(point, self._last_step, self._stack)
        else:
            self.point = None
            start()
        self.on_epoch_start()

    def _find_the_place(self, in_mid_epoch: bool) -> None:
        loop, trainer, own = self.loop, self.trainer, self._own
        data, goes_on = own["data"], in_mid_epoch and not loop.has_no_batch_left
        needs_the_batch = self.point == "batch end" and "outputs" in own
        self._follow_the_loaders()
        for loader in loop.loaders:
            for holder in (loader, getattr(loader, "batch_sampler", None)):
                tell = getattr(getattr(holder, "sampler", None), "set_epoch", int)
                tell(trainer.current_epoch - (not in_mid_epoch))
        if self._own_states and len(self._own_states) == len(loop.loaders):
            loop.load_the_loaders_own_states(self._own_states)
            batches = loop.reopen()
            if goes_on:
                loop.count_as_fetched(loop.batches_done)
            else:
                next(batches, None)  # A loader that stood at its end first finishes that pass.
        elif data["opening"] and (goes_on or needs_the_batch or self._can_check_the_last_pass()):
            with self.passes.reading_again(data):
                batches = loop.reopen()
                for _ in range(loop.batches_done if goes_on or needs_the_batch else 1):
                    fetched = next(batches)
                    self.on_progress()
                if needs_the_batch:
                    outputs = map_tensors(own["outputs"], lambda each: each.to(self.device))
                    self._last_step = outputs, loop.as_for_the_step(fetched), loop.batches_done - 1
        if own.get("has_val_workers"):
            start_workers(loop.val_loaders)
        self._put_back_the_module(own, in_mid_epoch)
        self.passes.go_to_the_save(data)

    def _can_check_the_last_pass(self) -> bool:
        base = part_of(self.trainer)
        has_hook = overrides(self.module, base.LightningModule, "on_train_epoch_start")
        is_rebuilt = self.trainer.reload_dataloaders_every_n_epochs or self._prefetch
        return self.passes.can_be_read_again and not (has_hook or is_rebuilt)

    def _put_back_the_module(self, own: Mapping[str, Any], in_mid_epoch: bool) -> None:
        """Restore the modes and flags that hooks had set, and an unfinished update's gradients."""
        switched = own.get("switched", {})
        self._as_built |= {name: not value for name, value in switched.items()}
        if in_mid_epoch and "accumulate" in own:
            self.trainer.accumulate_grad_batches = own["accumulate"]
        for name, module in self.module.named_modules():
            module.training = switched.get(f"{name} trains", module.training)
        for name, parameter in self.module.named_parameters():
            if name in switched:
                parameter.requires_grad = switched[name]
            if name in own.get("gradients", ()):
                parameter.grad = own["gradients"][name].to(parameter.device)
                self._step_before_the_batch = self.trainer.global_step

    def _after_batch(self, finish: Callable[..., None], *arguments: object) -> None:
        if self.point != "after validation":
            self.point = "before validation"
        finish(*arguments)
        self.point = "between batches"
        if not self.loop.is_in_an_update:
            self.between_steps()
        self.point = "between batches" if self.trainer.should_stop or self._is_at_an_end() else None

    def _is_at_an_end(self) -> bool:
        return self.loop.has_no_batch_left or self.trainer.global_step == self.trainer.max_steps

    def _validate(self, validate: Callable[[], Any]) -> Any:
        if self.has_begun:
            self._at_validation, self.point = self._own_state(), None
        return validate()

    def _end_epoch(self, end: Callable[[], None]) -> None:
        end()
        self.point = "between epochs"
        self.on_epoch_end()

    def _own_state(self) -> dict[str, Any]:
        self._follow_the_loaders()
        module, val_loaders = self.module, self.loop.val_loaders
        # With manual optimization, only a batch without a step shows that gradients accumulate.
        accumulates = self._step_before_the_batch == self.trainer.global_step
        unfinished = module.named_parameters() if self.loop.is_in_an_update or accumulates else ()
        return {
            "loop": self.loop.state_dict(),
            "data": self.passes.state_dict(),
            "accumulate": self.trainer.accumulate_grad_batches,
            "switched": {
                k: v for k, v in self._switches().items() if v != self._as_built.get(k, v)
            },
            "gradients": {k: v.grad for k, v in unfinished if type(v.grad) is torch.Tensor},
            "has_val_workers": any(getattr(x, "_iterator", None) for x in val_loaders),
        }

    def state_dict(self, path: object, abandoned: bool) -> dict[str, Any]:
        """What the plug-in adds to a checkpoint. All ranks must call this."""
        reads_by_itself = (
            "dataloader_iter" in inspect.signature(self.module.training_step).parameters
        )
        if self.point is None or self._to_resume or reads_by_itself:
            return {k: v for k, v in self.loaded.items() if self._to_resume}
        own = dict(self._at_validation) if abandoned else self._own_state()
        if self.point == "after validation":
            own["switched"] = self._at_validation["switched"]
            own["loop"]["logging"] = self._at_validation["loop"]["logging"]
        has_hook = overrides(
            self.module, part_of(self.trainer).LightningModule, "on_train_batch_end"
        )
        if self.point == "batch end" and has_hook and is_savable(self._outputs):
            own["outputs"] = map_tensors(self._outputs, torch.Tensor.detach)
        ranks = [map_tensors(own, torch.Tensor.cpu)] * self.trainer.world_size
        if len(ranks) > 1:
            dist.all_gather_object(ranks, ranks[0])
        timers = [x for x in self.trainer.callbacks if hasattr(x, "time_remaining")]
        is_out_of_time = any((each.time_remaining() or 1) <= 0 for each in timers)
        return {
            "point": self.point,
            "seed": self._seed,
            "stopped_by": self._stoppers()
            if self.trainer.should_stop and not is_out_of_time
            else None,
            "saved_steps": self.loop.saved_steps(path),
            "ranks": ranks,
        }

    def on_batch_start(self) -> None:
        self.point, self._outputs, self._last_step = None, None, ()
        self._step_before_the_batch = self.trainer.global_step

    def on_batch_end(self, outputs: object) -> None:
        self.point, self._outputs = "batch end", outputs

    def on_validation_batch(self, batch: int) -> None:
        pass

    def on_validation_end(self) -> None:
        self.point = "after validation"

    def on_progress(self) -> None:
        pass

    def on_epoch_start(self) -> None:
        pass

    def between_steps(self) -> None:
        pass

    def on_epoch_end(self) -> None:
        pass

    def choose_checkpoint(self, found: Any) -> Any:
        return found


class Fit(Job):
    """A `Job` with a run folder."""

    def __init__(
        self,
        trainer: Any,
        prefetch: bool,
        folder: Path | None,
        subscribers: Sequence[object],
        wants_last: bool,
    ) -> None:
        super().__init__(trainer, prefetch)
        given = runs.own_folder(subscribers)
        self._home, self._own_folder = files.home_of(trainer), given.path if given else folder
        self._subscribers, self._wants_last = subscribers, wants_last
        self._has_folder = bool(folder)
        self._writer, self._batches = Writer(), list[dict[str, Any]]()
        self._file: Path | None = None
        self._abandons = self._is_paused = self._is_last = False
        self.run: Run | None = None
        self.has_left_between_steps = False
        """Whether the loop was left between steps, so that a save in `on_exception` is exact."""

    def plug_in(self, stack: contextlib.ExitStack) -> None:
        super().plug_in(stack)
        strategy = self.trainer.strategy
        stack.enter_context(
            wrapped(strategy, save_checkpoint=self._save, remove_checkpoint=self._remove)
        )

    def choose_checkpoint(self, found: Any) -> Any:
        trainer, file = self.trainer, files.local(found)
        is_torn = (
            file and file.name.startswith("last") and file.exists() and not files.is_whole(file)
        )
        if self._wants_last or self._has_folder or is_torn:
            own = self._own_folder if self._has_folder else None
            newest = (
                files.newest(trainer, self._home, own, found) if trainer.is_global_zero else None
            )
            if not newest and self._own_folder and not own and trainer.is_global_zero:
                newest = files.newest(trainer, self._home, self._own_folder, None)
            newest = trainer.strategy.broadcast(newest)
            found = str(newest) if newest else None if is_torn else found
            self._is_last = bool(newest)
        if self._wants_last and not found:
            warnings.warn(
                'ckpt_path="last" found no checkpoint, so the run starts afresh.', stacklevel=1
            )
        self._file = files.local(found)
        return found

    def _start(self) -> Start:
        """Choose the run folder and the snapshot to resume from. Only rank 0 calls this."""
        own, mark, snapshot = self._own_folder, self.loaded, None
        if self._file and "run_id" in mark:
            snapshot = runs.find_snapshot(self._file, {**mark, "is_last": self._is_last}, own)
        if own and not snapshot and (self._file or self._wants_last or self._has_folder):
            runs.make_room(own)
        folder = snapshot.path.parents[1] if snapshot else own or runs.new_folder_in(self._home)
        return Start(folder, self.loop.step, self.trainer.current_epoch, snapshot)

    def train(self, run: Callable[[], None]) -> None:
        trainer, loop = self.trainer, self.loop
        if not trainer.num_training_batches:
            return run()
        start = trainer.strategy.broadcast(self._start() if trainer.is_global_zero else None)
        call = f"trainer.explain(STEP, model, ..., run={str(start.folder)!r})"
        saves = bool(files.savers_of(trainer))
        self.run = Run(start, self._subscribers, call, self._save_by_ourselves, saves)
        self.run.files.job = type(self.module).__name__
        automatic, batches = self.module.automatic_optimization, trainer.num_training_batches
        per_epoch = (
            None if batches == math.inf else math.ceil(batches / trainer.accumulate_grad_batches)
        )
        limits = (
            max(trainer.max_epochs or 0, 0) or None,
            max(trainer.max_steps, 0) * automatic or None,
        )
        to_go_on = (
            "run the same command again" if self._has_folder else 'call fit(..., ckpt_path="last")'
        )
        loop.give_back_sigterm()
        for saver in files.savers_of(trainer) if start.snapshot else ():
            # The file was written before `last.ckpt`, which would now count as another run's.
            if getattr(saver, "save_last", False) and not saver.last_model_path:
                saver.last_model_path = saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST)
        running = self.run.running(
            "val", limits, per_epoch, self._monitors(), self._config(), to_go_on
        )
        with running, self._writer.running():
            self._is_paused = True
            super().train(run)
            self._is_paused = False
            if trainer.should_stop:
                self.run.host.end(Stop("early stop: a callback has asked for it"))
        trainer.strategy.barrier()  # The first rank's files are whole.
        if self._is_paused:
            loop.fit.on_run_end()

    def _config(self) -> dict[str, object]:
        trainer = self.trainer
        holders = filter(None, (trainer.datamodule, self.module))
        settings = {k: v for each in holders for k, v in dict(each.hparams).items()}
        return settings | {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}

    def _watched(self) -> dict[str, str]:
        pairs = (
            (getattr(x, "monitor", None), getattr(x, "mode", None)) for x in self.trainer.callbacks
        )
        return {k: v for k, v in pairs if isinstance(k, str) and v in ("min", "max")}

    def _monitors(self) -> list[JobMonitor]:
        found = {}
        for name, mode in self._watched().items():
            split = (
                "train" if name.startswith("train") or not self.trainer.enable_validation else "val"
            )
            found[f"{split}/{plain_name(name.removesuffix('_epoch'), split)}"] = mode
        return [JobMonitor(name, mode) for name, mode in found.items()]  # type: ignore[arg-type]

    def on_progress(self) -> None:
        if self.run:
            self.run.host.beat()

    def on_epoch_start(self) -> None:
        if self.run:
            self.run.host.start_epoch()
            self.run.host.use(list(self.trainer.optimizers))

    def on_batch_start(self) -> None:
        super().on_batch_start()
        if self.run:
            self.run.host.use(list(self.trainer.optimizers))
            self.run.host.start_batch()

    def on_batch_end(self, outputs: object) -> None:
        super().on_batch_end(outputs)
        if not self.run:
            return
        metrics = {plain_name(k, "train"): v for k, v in self.loop.step_metrics().items()}
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1 and "loss" not in metrics:
            metrics["loss"] = loss.detach() * self.trainer.accumulate_grad_batches
        self._batches.append(metrics)
        self.run.host.end_batch()
        if not self.loop.is_in_an_update:
            batches, self._batches = self._batches, []
            self.run.host.end_step(self.loop.step, batches)

    def between_steps(self, all_meet: bool = False) -> None:
        self._writer.check()
        try:
            if self.run and self.run.boundary(all_meet):
                self.trainer.should_stop = True
        except Paused:
            self.has_left_between_steps = True
            raise

    def on_epoch_end(self) -> None:
        if self.run:
            self.run.host.end_epoch()
            self.between_steps(all_meet=True)

    def _validate(self, validate: Callable[[], Any]) -> Any:
        self._weights = self._some_weights()
        try:
            return super()._validate(validate)
        except _Abandoned:
            self.loop.leave_the_validation()
        self.point, self._abandons = "before validation", True
        self.between_steps(all_meet=True)
        raise Paused

    def _some_weights(self) -> list[torch.Tensor]:
        trained = [each for each in self.module.parameters() if each.requires_grad]
        plain = (getattr(each, "_local_tensor", each) for each in trained[:2] + trained[-2:])
        return [
            x.detach().flatten()[:64].clone() for x in plain if not torch.nn.parameter.is_lazy(x)
        ]

    def on_validation_batch(self, batch: int) -> None:
        if not self.run or self.run.host.goes_on_validating("val", batch + 1, None):
            return
        # A callback may have put averaged weights in place, and those must not be saved.
        are_trainings = all(map(torch.equal, self._weights, self._some_weights()))
        may_save = are_trainings and not self.loop.is_in_an_update
        if self.trainer.strategy.reduce_boolean_decision(may_save):
            raise _Abandoned

    def on_validation_end(self) -> None:
        super().on_validation_end()
        if self.run:
            also = [name for name in self._watched() if not name.startswith("train")]
            found = self.loop.validation_metrics(also).items()
            scores = {plain_name(k, "val"): float(v) for k, v in found if v.numel() == 1}
            self.run.host.end_validation("val", scores)

    def _save_by_ourselves(self) -> None:
        assert self.run
        savers = files.savers_of(self.trainer)
        folder = savers[0].dirpath if savers else self.run.start.folder
        self.trainer.save_checkpoint(os.path.join(folder, files.INTERIM), weights_only=False)

    def _save(
        self, save: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, **options: Any
    ) -> None:
        file, run = files.local(filepath), self.run
        if run and "optimizer_states" in checkpoint:
            own = self.state_dict(filepath, self._abandons)
            checkpoint[MARK] = own | run.note_save(file)
        if not (file and self._writes_in_the_background() and not any(options.values())):
            save(checkpoint, filepath, **options)
        elif self.trainer.is_global_zero:
            try:
                copied, size = copy_on_host(checkpoint)
            except Exception:  # It holds something that can be pickled, and not copied.
                self._writer.finish()
                save(checkpoint, filepath, **options)
            else:
                self._writer.submit(file, functools.partial(self._write, copied, file), size)
        if file and MARK in checkpoint and file.name != files.INTERIM:
            self._remove_the_interim_file(file.with_name(files.INTERIM))

    def _write(self, checkpoint: dict[str, Any], file: Path) -> None:
        """Write beside the file and rename, since Lightning's own move may be a slow copy."""
        part = file.with_name(f".{file.name}.part")
        self.trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, str(part))
        os.replace(part, file)

    def _remove_the_interim_file(self, interim: Path) -> None:
        if not self._writes_in_the_background():
            if interim.exists():
                self.trainer.strategy.remove_checkpoint(interim)
        elif self.trainer.is_global_zero:
            self._writer.submit(interim, functools.partial(interim.unlink, missing_ok=True))

    def _writes_in_the_background(self) -> bool:
        strategy = self.trainer.strategy
        base = part_of(self.trainer, "strategies").Strategy
        is_plain = type(strategy).save_checkpoint is base.save_checkpoint
        is_torchs = type(strategy.checkpoint_io).__name__ == "TorchCheckpointIO"
        return bool(self.run and self.run.is_running and is_plain and is_torchs)

    def _remove(self, remove: Callable[[Any], None], filepath: Any) -> None:
        if (file := files.local(filepath)) and self._writes_in_the_background():
            self._writer.submit(file, functools.partial(remove, filepath))
        else:
            remove(filepath)
