"""`trainbus export`."""

import argparse

from trainbus._checkpoint.checkpoint import Checkpoint, ranking_of
from trainbus._common import aio
from trainbus._common.files import CHECKPOINTS, resolve
from trainbus._common.text import brief, printable
from trainbus.sinks.checkpoints.export import export_weights
from trainbus.sinks.checkpoints.store import Store
from trainbus.sinks.support.console import say


def export(options: argparse.Namespace) -> None:
    source = resolve(options.run)
    checkpoint: Checkpoint | None
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist. Name a run folder or a checkpoint.")
    if source.is_file():
        checkpoint = Checkpoint.read(source)
    else:
        store = Store(source / CHECKPOINTS if (source / CHECKPOINTS).is_dir() else source)
        checkpoint = store.latest()
        if checkpoint and not options.latest and (options.best or ranking_of(checkpoint)):
            checkpoint = store.best(options.best or next(iter(ranking_of(checkpoint))))
    if checkpoint is None:
        raise FileNotFoundError(f"{source} has no such checkpoint yet")
    folder = source.parent if source.is_file() else source
    target = resolve(options.output or folder / "model.safetensors")
    if target.suffix != ".safetensors":
        raise ValueError(f"The output's name must end in .safetensors; got {target.name}")
    aio.retry(export_weights, checkpoint, options.module, target)
    say(f"Wrote step {checkpoint.step:,} to {printable(target)}  {brief(checkpoint.metrics)}")
