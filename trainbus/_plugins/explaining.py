"""`explain` for a plugged-in job, once its own loop has been brought to the step before."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainbus import Backprop, Engine, Explanation
from trainbus._common.files import RECORD
from trainbus._plugins.run import files_of
from trainbus.engine.data.indices import listed
from trainbus.engine.debug.diagnosis import OTHER_BATCHES
from trainbus.engine.debug.explain import NOT_VERIFIED
from trainbus.sinks.checkpoints.journal import JournalFile

BATCHES_TO_COMPARE = OTHER_BATCHES


class Explained(BaseException):
    """Unwinds the other engine's loop."""


@dataclass
class Question:
    step: int
    folder: Path | None
    answer: Explanation | None = None

    def checkpoint(self, steps_trained: int) -> Path | None:
        """The job's newest checkpoint before the step, or None to start from the model as built."""
        if self.folder is None or not (self.folder / RECORD).exists():
            raise ValueError(f"explain needs the run's folder, as run=...; got {self.folder}")
        earlier = [path for path, step in files_of(self.folder).items() if step < self.step]
        if not earlier and steps_trained:
            raise ValueError(
                f"No checkpoint is from before step {self.step}, and this model has trained. Build "
                "the job again, and call explain in place of training."
            )
        return earlier[-1] if earlier else None

    def factor_after(self, step: int) -> float:
        """The factor on the rates that the run had been given by that step."""
        return self._factors.get(max((x for x in self._factors if x <= step), default=0), 1)

    @functools.cached_property
    def _factors(self) -> dict[int, float]:
        assert self.folder
        journal = JournalFile(self.folder, self.folder).whole_journal()
        return {each.step: each.details["factor"] for each in journal if each.kind == "lr"}

    def examine(
        self,
        model: nn.Module,
        optimizer: Any,
        loss: Callable[[Any], Tensor],
        batches: Sequence[Any],
        own: int,
        epochs_done: int,
        indices: list[list[int]] | None = None,
    ) -> None:
        """Explain the step, and raise `Explained`. The first `own` batches are the step's own."""
        engine = Engine(Backprop(model, optimizer, loss, accumulate=own))
        found = engine.explain(self.step, list(batches), start_at=(self.step - 1, epochs_done))
        lines = [each for each in found.findings if each != NOT_VERIFIED]
        if indices:
            samples = [index for batch in indices for index in batch]
            found = replace(found, indices=indices, culprits=[samples[x] for x in found.culprits])
            blame = f"To blame, by dataset index: {listed(found.culprits)}."
            lines = [each for each in lines if not each.startswith("These have a high loss")]
            lines = [blame if each.startswith("To blame") else each for each in lines]
        self.answer = replace(found, findings=tuple(lines))
        raise Explained
