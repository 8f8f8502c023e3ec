"""`explain` for a Lightning job: its own loop makes the earlier steps again, and writes nothing."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trainbus._plugins.explaining import BATCHES_TO_COMPARE, Question
from trainbus._plugins.patching import patched, wrapped
from trainbus.engine.data.indices import as_indices
from trainbus.engine.data.loaders import copy_loader, is_indexed, sampler_of
from trainbus.engine.rates.learning_rates import Steering
from trainbus.lightning.fit import Job


class _Noting:
    """A sampler that remembers the indices of its latest pass."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.given = inner, list[object]()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner"), name)

    def __len__(self) -> int:
        return len(self.inner)

    def __iter__(self) -> Iterator[object]:
        self.given = given = list[object]()
        return (given.append(each) or each for each in self.inner)  # type: ignore[func-returns-value]


class Replay(Job):
    def __init__(self, trainer: Any, prefetch: bool, question: Question) -> None:
        super().__init__(trainer, prefetch)
        self._question = question
        self._steering = Steering([])

    def plug_in(self, stack: contextlib.ExitStack) -> None:
        super().plug_in(stack)
        strategy, nothing = self.trainer.strategy, lambda *_, **__: None
        stack.enter_context(patched(strategy, save_checkpoint=nothing, remove_checkpoint=nothing))
        for saver in self.trainer.checkpoint_callbacks:
            stack.enter_context(patched(saver, _link_checkpoint=nothing))
        stack.enter_context(wrapped(self.loop.epoch, advance=self._advance))
        if not self._prefetch:
            stack.enter_context(wrapped(strategy, process_dataloader=self._note_indices))
        stack.callback(lambda: self._steering.set(1.0))

    def _note_indices(self, process: Callable[[Any], Any], loader: Any) -> Any:
        if self.trainer.training and is_indexed(loader := process(loader)):
            return copy_loader(loader, _Noting(sampler_of(loader)))
        return loader if self.trainer.training else process(loader)

    def choose_checkpoint(self, found: Any) -> Any:
        path = self._question.checkpoint(self.trainer.global_step)
        return path and str(path)

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        step = self.loop.step
        if step + 1 >= self._question.step and not (
            self.loop.batches_done and self.loop.is_in_an_update
        ):
            self._examine()
        self._steering.set(1.0)
        self._steering = Steering(self.trainer.optimizers)
        self._steering.set(self._question.factor_after(step))
        advance(fetcher)

    def _examine(self) -> None:
        trainer, module, first, batches = self.trainer, self.module, self.loop.batches_done, []
        with contextlib.suppress(StopIteration):
            for _ in range(trainer.accumulate_grad_batches + BATCHES_TO_COMPARE):
                batches.append(self.loop.next_batch())
        if not batches:
            raise StopIteration  # A stream has ended, so the step is the next epoch's first.
        own = min(trainer.accumulate_grad_batches, len(batches))
        loaders, indices = self.loop.loaders, None
        if len(loaders) == 1 and is_indexed(loaders[0]) and trainer.world_size == 1:
            indices = [
                as_indices(x) or [] for x in sampler_of(loaders[0]).given[first : first + own]
            ]
        takes_index = len(inspect.signature(module.training_step).parameters) > 1

        def loss(batch: Any) -> Any:
            with trainer.precision_plugin.train_step_context():
                found = module.training_step(batch, *[first] * takes_index)
            return found["loss"] if isinstance(found, Mapping) else found

        if not module.automatic_optimization:
            raise NotImplementedError(
                "explain needs automatic optimization, and a step that returns its loss."
            )
        with patched(module, log=lambda *_, **__: None):
            given = module, trainer.optimizers[0], loss, batches, own
            self._question.examine(*given, trainer.current_epoch, indices)
