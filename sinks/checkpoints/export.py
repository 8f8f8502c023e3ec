"""A checkpoint's weights as a safetensors file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from trainbus._checkpoint import wrappers
from trainbus._checkpoint.checkpoint import Checkpoint
from trainbus._checkpoint.weights import named_weights, without_averaging
from trainbus._common.files import atomic_path
from trainbus._common.platform import is_utf8
from trainbus.sinks.support import packages


def export_weights(checkpoint: Checkpoint, module: str | None, path: Path) -> None:
    """Write the weights that `load_into` loads.

    Tied weights are written under each name, since safetensors cannot share storage. A wrapper
    tensor is written as the tensors inside it, under names such as `weight.scale`.
    """
    safetensors = packages.optional("safetensors.torch", "export")
    contents = checkpoint.load()
    names, found = contents["modules"], named_weights(contents)
    module = module or ("model" if len(names) != 1 else names[0])
    if module not in found:
        raise ValueError(
            f"The checkpoint has no module {module!r}. Pass --module, one of {list(found)}."
        )
    weights = found[module] if module in names else without_averaging(found[module])
    tensors, seen = {}, set()
    for key, value in _unwrapped(wrappers.encode(dict(weights))):
        if not isinstance(value, torch.Tensor):
            raise ValueError(f"{module}.{key} is not a tensor, so safetensors cannot hold it")
        storage = value.untyped_storage().data_ptr()
        tensors[key] = (value.clone() if storage in seen else value).contiguous()
        seen.add(storage)
    notes = {"format": "pt", "step": str(checkpoint.step), "epoch": str(checkpoint.epoch)}
    with atomic_path(path) as partial:
        # safetensors makes a file that only its owner can read. A new file shows the umask's mode.
        partial.unlink(missing_ok=True)
        partial.touch()
        mode = partial.stat().st_mode
        if is_utf8(partial):
            safetensors.save_file(tensors, partial, metadata=notes)
        else:
            partial.write_bytes(safetensors.save(tensors, metadata=notes))
        if partial.stat().st_mode != mode:
            partial.chmod(mode)


def _unwrapped(weights: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in weights.items():
        if wrappers.is_stored(value) and "inner" in value:
            yield from _unwrapped(value["inner"], f"{prefix}{key}.")
        else:
            yield prefix + key, value
