"""The Lightning callback."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainbus import RunFolder
from trainbus._plugins.explaining import Question
from trainbus._plugins.patching import wrapped
from trainbus._plugins.run import check_subscribers, own_folder, plain_name
from trainbus.lightning.fit import MARK, Fit, Job
from trainbus.lightning.packages import callback_classes, package_of, require_supported
from trainbus.lightning.replay import Replay

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _Callback = type("Callback", callback_classes(), {"__module__": __name__})


class TrainbusCallback(_Callback):  # type: ignore[misc]
    """Gives a job under Lightning's own `Trainer` an exact resume and a run folder.

    Args:
        folder: The run folder. The same command then starts or resumes the job. Without one, the
            run folder is in the trainer's `log_dir`, and the job resumes when `ckpt_path` says so.
        subscribers: They get the loop's events. A `RunFolder` among them replaces the usual one.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, *, subscribers: Iterable[Any] = ()
    ) -> None:
        self._folder = Path(folder).resolve() if folder else None
        self._subscribers = tuple(subscribers)
        check_subscribers(self._subscribers, "Lightning")
        self.run_folder: Path | None = None
        """The run folder of the latest `fit`."""
        self.prefetch = self.wants_last = False
        self.question: Question | None = None
        self.job: Job | None = None
        self._stack: contextlib.ExitStack | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"job": None, "_stack": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        require_supported(str(package_of(trainer)))
        is_a_trial = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
        if stage != "fit" or self.job or is_a_trial or trainer.fast_dev_run or trainer.barebones:
            return
        job: Job
        if self.question:
            job = Replay(trainer, self.prefetch, self.question)
        else:
            job = Fit(trainer, self.prefetch, self._folder, self._subscribers, self.wants_last)
        self.job, self._stack = job, contextlib.ExitStack()
        job.plug_in(self._stack)
        self._stack.enter_context(job.loop.choosing_the_checkpoint(job.choose_checkpoint))

    def _unplug(self, trainer: Any) -> None:
        job, stack, self.job, self._stack = self.job, self._stack, None, None
        if isinstance(job, Fit) and job.run:
            self.run_folder = trainer.run_folder = job.run.start.folder
        if stack:
            stack.close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._unplug(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        def unplug_first(original: Callable[..., None], *given: object) -> None:
            self._unplug(trainer)
            original(*given)

        if isinstance(self.job, Fit) and self.job.has_left_between_steps and self._stack:
            # Lightning tells the strategy after all callbacks, some of which save now.
            self._stack.enter_context(wrapped(trainer.strategy, on_exception=unplug_first))
        else:
            self._unplug(trainer)

    def on_load_checkpoint(
        self, trainer: Any, pl_module: Any, checkpoint: Mapping[str, Any]
    ) -> None:
        if self.job and not self.job.has_begun and MARK in checkpoint:
            self.job.loaded = checkpoint[MARK]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if isinstance(self.job, Fit) and self.job.run:
            self.run_folder = trainer.run_folder = self.job.run.start.folder

    def on_train_batch_start(self, *_: Any) -> None:
        if self.job and self.job.has_begun:
            self.job.on_batch_start()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        if self.job and self.job.has_begun:
            self.job.on_batch_end(outputs)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.job and self.job.has_begun:
            self.job.on_validation_batch(batch_idx)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self.job and self.job.has_begun:
            self.job.on_validation_end()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self.job and self.job.has_begun:
            self.job.point = "epoch end"

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        folder = self.run_folder or self._folder
        if folder and (folder / "run.json").exists() and trainer.is_global_zero:
            found = trainer.callback_metrics.items()
            scores = {f"test/{plain_name(k, 'test')}": float(v) for k, v in found if v.numel() == 1}
            (own_folder(self._subscribers) or RunFolder(folder)).add_scores(scores)
