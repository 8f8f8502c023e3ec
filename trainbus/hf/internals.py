"""All use of the Trainer's private names: its tallies, its place in the loop, and its saving."""

import contextlib
import functools
import importlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from trainbus._plugins.background import Writer, copy_on_host
from trainbus._plugins.patching import overrides, patched, wrapped

MARK, STATE_FILE = "trainbus", "trainer_state.json"
"""`MARK` is the key, in each rank's file of random states, for all that the plug-in adds."""
_TALLIES = """current_flos _total_loss_scalar _globalstep_last_logged _initial_global_step
_total_train_tokens"""
_SAVING = "save_model", "_save", "_save_optimizer_and_scheduler"


def library() -> Any:
    return importlib.import_module("transformers.trainer")


def streams_file(folder: Path, rank: int, world: int) -> Path:
    return folder / ("rng_state.pth" if world <= 1 else f"rng_state_{rank}.pth")


def read_added(folder: Path, rank: int, world: int) -> dict[str, Any]:
    if not (file := streams_file(folder, rank, world)).exists():
        return {}
    with library().safe_globals():
        return dict(torch.load(file, "cpu", weights_only=True).get(MARK, {}))


class Loop:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._last_act: tuple[tuple[Any, ...], dict[str, Any]] | None = None
        self._loss_to_add: torch.Tensor | None = None
        self.interim: Path | None = None
        """The checkpoint that trainbus saved by itself. The next save replaces it."""
        self._is_unasked = False

    def around_acts(self, wrapper: Callable[[Callable[[], None]], None]) -> Any:
        """Wrap each act: the Trainer's logging, evaluating and saving after a step or epoch."""

        def act(original: Callable[..., None], *given: Any, **named: Any) -> None:
            self._last_act = given, named
            if self._loss_to_add is not None:
                given[0].add_(self._loss_to_add.to(given[0].device))
                self._loss_to_add = None
            wrapper(functools.partial(original, *given, **named))

        return wrapped(self._trainer, _maybe_log_save_evaluate=act)

    def act_again(self, epoch: int) -> None:
        """Log, evaluate and save as the control flags say."""
        trainer = self._trainer
        loss = getattr(trainer, "_tr_loss", torch.zeros((), device=trainer.args.device))
        trainer._maybe_log_save_evaluate(loss, None, trainer.model_wrapped, None, epoch, None, None)
        if not hasattr(trainer, "_tr_loss"):
            self._loss_to_add = loss  # Whatever has not been logged.

    def end_the_last_epoch(self, epoch: int) -> None:
        """End an epoch. Before transformers 5, a resume after its last step leaves that out."""
        trainer = self._trainer
        trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
        self.act_again(epoch)

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {
            name: getattr(trainer, name) for name in _TALLIES.split() if hasattr(trainer, name)
        }
        by_mode = getattr(trainer, "_metrics", None)  # TRL's.
        metrics = {k: dict(v) for k, v in by_mode.items()} if isinstance(by_mode, dict) else {}
        loss = self._last_act[0][0].detach().cpu().clone() if self._last_act else None
        return {"tallies": state, "trl": metrics, "loss": loss}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer).update(state["tallies"])
        for mode, values in state["trl"].items():
            trainer._metrics[mode].update(values)
        if hasattr(trainer, "_tr_loss") and state["loss"] is not None:
            trainer._tr_loss.copy_(state["loss"])
        else:  # Before transformers 5, the running loss is a local variable.
            self._loss_to_add = state["loss"]

    @property
    def can_start_anywhere(self) -> bool:
        return hasattr(self._trainer, "_init_training_state")

    @contextlib.contextmanager
    def starting_at(self, epoch: int, batches: int, is_over: bool) -> Iterator[None]:
        """Make the Trainer start there. The caller restores the data and the random streams."""
        trainer = self._trainer

        def start(original: Callable[..., Any], *given: Any, **named: Any) -> tuple[int, int]:
            original(*given, **named)
            return epoch, batches

        def plan(original: Callable[..., Any], *given: Any, **named: Any) -> Any:
            epochs, *rest = original(*given, **named)
            return 0 if is_over else epochs, *rest

        with contextlib.ExitStack() as stack:
            stack.enter_context(
                patched(library(), skip_first_batches=lambda loader, *_, **__: loader)
            )
            stack.enter_context(patched(trainer, _load_rng_state=lambda folder: None))
            stack.enter_context(patched(trainer.args, eval_on_start=False, ignore_data_skip=False))
            stack.enter_context(wrapped(trainer, set_initial_training_values=plan))
            if self.can_start_anywhere:
                stack.enter_context(wrapped(trainer, _init_training_state=start))
            yield

    def save(self) -> None:
        with patched(self._trainer.args, save_only_model=False), patched(self, _is_unasked=True):
            self._trainer._save_checkpoint(self._trainer.model_wrapped, None)

    def not_saving(self) -> Any:
        return patched(self._trainer, _save_checkpoint=lambda *_, **__: None)

    def loss_of(self, batch: Any) -> Any:
        trainer = self._trainer
        with trainer.compute_loss_context_manager():
            return trainer.compute_loss(trainer.model, trainer._prepare_inputs(batch))

    @contextlib.contextmanager
    def saving(self, writer: Writer, added: Callable[[Path], dict[str, Any]]) -> Iterator[None]:
        """Each checkpoint also holds what `added` returns for its folder."""
        trainer, args = self._trainer, self._trainer.args
        package = trainer._save_checkpoint.__module__.partition(".")[0]
        has_own_way = package not in ("transformers", "trl")

        def save_streams(original: Callable[[str], None], folder: str) -> None:
            original(folder)
            file = streams_file(Path(folder), args.process_index, args.world_size)
            streams = torch.load(file, weights_only=False)
            torch.save(streams | {MARK: added(Path(folder).resolve())}, file)

        def save(original: Callable[..., None], *given: Any, **named: Any) -> None:
            writer.finish()  # The Trainer looks at the earlier folders.
            with self._replacing_the_interim():
                if has_own_way or not self._may_write_later():
                    return original(*given, **named)
                return self._write_later(writer, functools.partial(original, *given, **named))

        with wrapped(trainer, _save_rng_state=save_streams, _save_checkpoint=save):
            yield

    def _around_rotation(self, wrapper: Callable[..., None]) -> Any:
        if hasattr(self._trainer, "_rotate_checkpoints"):  # As before transformers 5.
            return wrapped(self._trainer, _rotate_checkpoints=wrapper)
        return wrapped(library(), rotate_checkpoints=wrapper)

    def _replacing_the_interim(self) -> Any:
        """Make one save replace the interim checkpoint, which `save_total_limit` does not count."""
        state, earlier = self._trainer.state, self.interim
        folder = Path(self._trainer.args.output_dir, f"checkpoint-{state.global_step}").resolve()
        is_interim = self._is_unasked and (folder == earlier or not (folder / STATE_FILE).exists())
        self.interim = folder if is_interim else None

        def rotate(original: Callable[..., None], *given: Any, **named: Any) -> None:
            best = Path(state.best_model_checkpoint or "").resolve()
            if earlier and earlier not in (folder, best):
                shutil.rmtree(earlier, ignore_errors=True)
            if not is_interim:
                original(*given, **named)

        return self._around_rotation(rotate)

    def _may_write_later(self) -> bool:
        """Whether to write in the background. Not if C code or another rank may read the files."""
        trainer, names = self._trainer, library()
        model, args, callbacks = trainer.model, trainer.args, trainer.callback_handler.callbacks
        has_own_way = isinstance(model, names.PreTrainedModel) and overrides(
            model, names.PreTrainedModel, "save_pretrained"
        )
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        return (
            args.should_save
            and not (args.push_to_hub or args.save_on_each_node or is_sharded)
            and not (args.world_size > 1 and args.load_best_model_at_end)
            and not (has_own_way or hasattr(model, "peft_config"))
            and not overrides(trainer, names.Trainer, *_SAVING)
            and not any(overrides(each, names.TrainerCallback, "on_save") for each in callbacks)
        )

    def _write_later(self, writer: Writer, save: Callable[[], None]) -> None:
        """Queue the writes: the weights, the optimizer, the Trainer's state, then the rotation."""
        trainer, names, jobs = self._trainer, library(), list[Callable[[], object]]()
        folders = []

        def model(original: Callable[..., None], folder: str, **_: object) -> None:
            os.makedirs(folder, exist_ok=True)
            Path(folder, STATE_FILE).unlink(missing_ok=True)
            weights, _size = copy_on_host(trainer.model.state_dict())
            folders.append(folder)
            jobs.append(lambda: original(folder, dict(weights)))

        def optimizer(folder: str) -> None:
            parts = {
                names.OPTIMIZER_NAME: trainer.optimizer,
                names.SCHEDULER_NAME: trainer.lr_scheduler,
            }
            for name, part in parts.items():
                jobs.append(
                    functools.partial(
                        torch.save, copy_on_host(part.state_dict())[0], Path(folder, name)
                    )
                )

        def state(original: Callable[[str], None], path: str) -> None:
            original(f"{path}.part")
            jobs.append(functools.partial(os.replace, f"{path}.part", path))

        def later(original: Callable[..., None], *given: Any, **named: Any) -> None:
            jobs.append(functools.partial(original, *given, **named))

        with (
            wrapped(trainer, _save=model),
            patched(trainer, _save_optimizer_and_scheduler=optimizer),
            wrapped(trainer.state, save_to_json=state),
            self._around_rotation(later),
        ):
            save()
        for job in jobs:
            writer.submit(folders[0], job)
