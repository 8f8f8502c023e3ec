"""A checkpoint's weights as a safetensors file."""

from pathlib import Path

import torch

from sinks.checkpoints.checkpoint import Checkpoint
from sinks.support import checks
from sinks.support.files import atomic_path


def export_weights(checkpoint: Checkpoint, module: str | None, path: Path) -> None:
    """Write one module's state dict. Tied weights are written under each of their names, since
    the format cannot share storage and a strict load needs every key."""
    safetensors = checks.optional("safetensors.torch", "export")
    contents = checkpoint.load()
    names = contents["modules"]
    module = module or ("model" if len(names) != 1 else names[0])
    if module not in names:
        raise ValueError(f"The checkpoint has no module {module!r}. Pass --module, one of {names}.")
    tensors, seen = {}, set()
    for key, value in contents["state"][module].items():
        if not isinstance(value, torch.Tensor):
            raise ValueError(f"{module}.{key} is no tensor, and safetensors holds nothing else")
        storage = value.untyped_storage().data_ptr()
        tensors[key] = (value.clone() if storage in seen else value).contiguous()
        seen.add(storage)
    notes = {"format": "pt", "step": str(checkpoint.step), "epoch": str(checkpoint.epoch)}
    with atomic_path(path) as partial:
        safetensors.save_file(tensors, partial, metadata=notes)
