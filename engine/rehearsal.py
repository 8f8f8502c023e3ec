"""The dry run: a whole job in miniature, after which everything is as it was."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from engine import lifecycle, randomness
from engine.cadence import Every
from engine.job import Job, Plan, Setup
from engine.lifecycle import Result
from engine.surprises import NAME_THEM

DRY_STEPS = 2
DRY_EVAL_BATCHES = 2


def dry_run(setup: Setup, plan: Plan) -> Result:
    sources = [plan.data, *(each.data for each in plan.evals.values())]
    if any(isinstance(data, Iterator) for data in sources):
        raise ValueError("A dry run would use up part of a generator. Pass a DataLoader or a list.")
    if not setup.state.optimizers:
        raise ValueError(f"A dry run can undo only what the engine knows of. Use {NAME_THEM}.")
    # The plan keeps its limits, so that the schedules see the horizon of the real run.
    job = Job(setup, replace(plan, eval_every=Every(epochs=1)), writes=False)
    job.last_epoch = 1
    job.feed.limit = DRY_STEPS * setup.state.accumulate
    for feed in job.evaluator.feeds.values():
        feed.limit = DRY_EVAL_BATCHES
    before = job.contents()
    flags = [(p, p.requires_grad) for m in setup.state.modules.values() for p in m.parameters()]
    groups = [(each, len(each.param_groups)) for each in setup.state.optimizers.values()]
    gradients = [
        (p, p.grad) for module in setup.state.modules.values() for p in module.parameters()
    ]
    try:
        with setup.state.keeping_modes():
            for parameter, _ in gradients:
                parameter.grad = None
            result = lifecycle.run(job, None)
            Job(setup, plan, writes=False).load(through_a_file(job.contents()))
    finally:
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
        for each, count in groups:
            del each.param_groups[count:]
        undo = Job(setup, plan, writes=False)
        undo.load(before)
        own = before["loop"]["ranks"][undo.ranks.rank]
        undo.feed.rewind(own["feed"])
        randomness.restore(own["streams"], undo.device.where)
        for parameter, gradient in gradients:
            parameter.grad = gradient
    return replace(result, reason="dry run")


def through_a_file(contents: Mapping[str, Any]) -> Any:
    file = io.BytesIO()
    torch.save(contents, file)
    file.seek(0)
    return torch.load(file, weights_only=True)
