"""Trials: steps that write nothing, and after which everything is as it was."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from trainbus._checkpoint.schema import Contents
from trainbus.engine.data.loaders import is_one_shot
from trainbus.engine.run.build import Miniature, build_attempt
from trainbus.engine.run.config import EngineConfig, FitConfig
from trainbus.engine.run.diagnostics import NAME_THEM
from trainbus.engine.run.result import Result

DRY_STEPS = 2
DRY_EVAL_BATCHES = 2


@dataclass
class Trial:
    """Makes steps with the `def` handlers but no writers. A roll-back ends the steps."""

    config: EngineConfig
    fit: FitConfig

    def run(
        self,
        saved: Contents | None = None,
        source: Path | None = None,
        small: Miniature | None = None,
    ) -> tuple[Result, Contents]:
        """Make the steps, and return a checkpoint of their end too.

        If `saved` comes from a file, `source`, the steps obey the journal of that file's run.
        """
        attempt = build_attempt(self.config, self.fit, trial=True, small=small)
        return attempt.execute(saved, source), attempt.run_state.capture()

    def load(self, saved: Contents) -> None:
        build_attempt(self.config, self.fit, trial=True).run_state.restore(saved)

    def put_back(self, captured: Contents) -> None:
        """Restore the job from what `capture` returned outside a run."""
        run_state = build_attempt(self.config, self.fit, trial=True).run_state
        run_state.restore(captured, quiet=True)
        run_state.finish_restore()


@contextlib.contextmanager
def trial_of(config: EngineConfig, fit: FitConfig) -> Iterator[Trial]:
    """Run a trial. On exit, restore all that a checkpoint holds, and the gradients."""
    state = config.state
    with state.modes.between_runs():
        run_state = build_attempt(config, fit, trial=True).run_state
        before, position = run_state.capture(), config.position
        parameters = [each for module in state.modules.values() for each in module.parameters()]
        gradients = [each.grad for each in parameters]
        try:
            for parameter in parameters:
                parameter.grad = None
            yield Trial(config, fit)
        finally:
            run_state.restore(before, quiet=True)
            run_state.finish_restore()
            config.position = position
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient


def run_dry(config: EngineConfig, fit: FitConfig) -> Result:
    """Run the whole job in miniature, with a save and a load."""
    state, sources = config.state, [fit.data, *(split.data for split in fit.evals.values())]
    if any(is_one_shot(data) for data in sources):
        raise ValueError("A dry run would use up part of a generator. Pass a DataLoader or a list.")
    if not state.optimizers:
        raise ValueError(f"A dry run can undo only what the engine knows of. Use {NAME_THEM}.")
    with trial_of(config, fit) as trial:
        result, saved = trial.run(
            small=Miniature(DRY_STEPS * state.batches_per_update(), DRY_EVAL_BATCHES)
        )
        trial.load(through_a_file(saved))
    return replace(result, reason="dry run")


def through_a_file(contents: Contents) -> Contents:
    file = io.BytesIO()
    torch.save(contents, file)
    file.seek(0)
    loaded: Contents = torch.load(file, weights_only=True)
    return loaded
