"""Warnings for jobs that would run, but not as their authors expect. For the training thread."""

import logging
import os
import warnings
from collections.abc import Collection

import torch
from torch import nn

from trainbus.engine.bus.subscribers import Subscriber
from trainbus.engine.data.feed import NO_GOING_BACK
from trainbus.engine.data.loaders import is_one_shot
from trainbus.engine.data.repeat import is_endless
from trainbus.engine.errors import warn_inexact
from trainbus.engine.events import RunStart
from trainbus.engine.protocols import is_stepper
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.run.config import FitConfig
from trainbus.engine.run.position import Position
from trainbus.engine.state.registry import State

NAME_THEM = "Engine(step, state={'model': model, 'optimizer': optimizer})"


def warn_of_plan(
    start: RunStart, fit: FitConfig, state: State, saves: bool, ranks: Collectives
) -> None:
    found, cadences = [], list(filter(None, fit.cadences.values()))
    if is_endless(fit.data) and fit.epochs:
        found.append(
            f"This data is one endless epoch, so epochs={fit.epochs} never ends the run. Use "
            "steps=... alone, or pass Draws(fn, count=...) or the loader without Repeat."
        )
    for average in state.averages.values() if (start.total_steps or 0) >= 50 else ():
        if (share := average.decay ** (steps := start.total_steps or 0)) > 0.25 and not ranks.rank:
            logging.getLogger("trainbus").warning(
                "With ema=%g, validation scores an average that will still be %.0f%% the starting "
                "weights after all %d steps. For a run of this length, try ema=%.3g.",
                *(average.decay, 100 * share, steps, 1 - 10 / steps),
            )
    if any(every.epochs for every in cadences) and not (
        start.steps_per_epoch or start.total_epochs
    ):
        found.append(
            "Validation is by epoch, and this data has no length. If it never ends, pass "
            "eval_every=Every(steps=...)."
        )
    if saves and not state.parts:
        found.append(f"Checkpoints will hold no weights. Name them: {NAME_THEM}.")
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["WORLD_SIZE"] != str(ranks.world):
        found.append(
            "Each torchrun process is training alone. Use distribute(model) and split(loader)."
        )
    for message in found:
        warnings.warn(message, stacklevel=3)


def check_guards(subscribers: Collection[Subscriber], data: object) -> None:
    """Raise now if a subscriber may ask for a roll-back that cannot be made."""
    guard = next((each.label for each in subscribers if each.offers.rollback_reach), None)
    if guard and not any(each.offers.traits.store for each in subscribers):
        raise ValueError(f"{guard} goes back to a checkpoint. Attach a RunFolder or Checkpoints.")
    if guard and is_one_shot(data):
        raise ValueError(NO_GOING_BACK)


def warn_of_rnn_dropout(state: State) -> None:
    """Warn on a resume if an RNN has dropout on a GPU, since cuDNN's state cannot be saved."""
    for name, module in state.modules.items() if torch.backends.cudnn.enabled else ():
        for path, part in module.named_modules(prefix=name):
            drops = isinstance(part, nn.RNNBase) and part.dropout and part.num_layers > 1
            if drops and not all(each.is_cpu for each in part.parameters()):
                warn_inexact(
                    f"{path} has dropout between its layers, whose random state on a GPU cannot be "
                    "saved. Stack RNNs of one layer each, with nn.Dropout between them."
                )
                return


def explain_first_failure(error: Exception, step: object, data: object) -> None:
    """Add the likely cause to an error that came before the first step was done."""
    if type(data).__name__.endswith("Dataset"):
        error.add_note("If this dataset gives single samples, put it into a DataLoader.")
    if isinstance(step.user_function() if is_stepper(step) else step, nn.Module):
        error.add_note(
            "A module was called with the whole batch. Pass a function that takes the batch apart, "
            "as in Engine(Backprop(model, optimizer, lambda batch: model(**batch).loss))."
        )


def tell_of_unscored_weights(position: Position) -> None:
    """Warn if a handler has ended the run between two validations."""
    if 0 <= position.validated_step < position.step:
        logging.getLogger("trainbus").warning(
            "The final weights, of step %d, were never scored, so they cannot be the best. The "
            "last validation was at step %d. To score them, call trainer.evaluate.",
            *(position.step, position.validated_step),
        )
