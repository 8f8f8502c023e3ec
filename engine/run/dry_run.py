"""The dry run: a whole job in miniature, after which everything is as it was."""

import io
from collections.abc import Iterator
from dataclasses import replace

import torch

from engine.run.build import Miniature, build_run
from engine.run.config import EngineConfig, FitConfig
from engine.run.diagnostics import NAME_THEM
from engine.run.result import Result
from engine.schema import Contents

DRY_STEPS = 2
DRY_EVAL_BATCHES = 2


def run_dry(config: EngineConfig, fit: FitConfig) -> Result:
    state, sources = config.state, [fit.data, *(split.data for split in fit.evals.values())]
    if any(isinstance(data, Iterator) for data in sources):
        raise ValueError("A dry run would use up part of a generator. Pass a DataLoader or a list.")
    if not state.optimizers:
        raise ValueError(f"A dry run can undo only what the engine knows of. Use {NAME_THEM}.")
    small = Miniature(DRY_STEPS * state.accumulate, DRY_EVAL_BATCHES)
    run = build_run(config, fit, writes=False, small=small)
    before = run.checkpointer.capture()
    parameters = [p for module in state.modules.values() for p in module.parameters()]
    kept = [(parameter, parameter.requires_grad, parameter.grad) for parameter in parameters]
    groups = [(optimizer, len(optimizer.param_groups)) for optimizer in state.optimizers.values()]
    try:
        with state.modes.kept():
            for parameter in parameters:
                parameter.grad = None
            result = run.execute(None)
            saved = through_a_file(run.checkpointer.capture())
            build_run(config, fit, writes=False).checkpointer.restore(saved)
    finally:
        run.checkpointer.undo_lazy()
        for parameter, requires_grad, gradient in kept:
            parameter.requires_grad, parameter.grad = requires_grad, gradient
        for optimizer, count in groups:
            del optimizer.param_groups[count:]
        build_run(config, fit, writes=False).checkpointer.rewind(before)
    return replace(result, reason="dry run")


def through_a_file(contents: Contents) -> Contents:
    file = io.BytesIO()
    torch.save(contents, file)
    file.seek(0)
    loaded: Contents = torch.load(file, weights_only=True)
    return loaded
