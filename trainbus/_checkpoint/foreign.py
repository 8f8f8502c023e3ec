"""Recognises the checkpoints of other tools, and says how to start a run from their weights.

A file that is not safe to load is never unpickled. Only the text in its pickle is read.
"""

import pickle
import pickletools
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from trainbus._checkpoint import archive
from trainbus._common.trees import tensors_in

_OLD_TORCH_FILE = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_WEIGHTS = ("state_dict", "model_state_dict", "model", "model_state", "net", "weights")
_COUNTERS = ("global_step", "step", "steps", "iteration", "iter", "iter_num", "epoch", "epochs")


def is_ours(contents: object) -> bool:
    """Whether trainbus wrote these contents. Other tools use the key "format" too."""
    if not isinstance(contents, Mapping) or not isinstance(contents.get("format"), int):
        return False
    return "state" in contents or not tensors_in(contents)


def advice_for_contents(contents: object, name: str, source: str) -> str:
    """The message for contents that are not ours. `source` is the code that loads them."""
    found: Mapping[Any, Any] = contents if isinstance(contents, Mapping) else {}
    if found and all(isinstance(each, Tensor) for each in found.values()):
        kind = "a Hugging Face model's weights" if "pytorch_model" in name else "a bare state dict"
        return _advice(name, kind, source)
    kind = "a dict from another training loop" if found else f"a {type(contents).__name__}"
    if "pytorch-lightning_version" in found:
        kind = "a Lightning checkpoint"
    weights = next((f"{source}[{key!r}]" for key in _WEIGHTS if key in found), "its_weights")
    return _advice(name, kind, weights, " and ".join(repr(k) for k in _COUNTERS if k in found))


def advice_for_path(path: Path) -> str | None:
    """The message for another tool's intact file or folder. Anything else gives None."""
    if path.is_dir():
        names = {each.name for each in path.iterdir()}
        marks = names & {"config.json", "adapter_config.json", "trainer_state.json"}
        if not marks or not any(each.endswith((".safetensors", ".bin")) for each in names):
            return None
        counters = "trainer_state.json" if "trainer_state.json" in marks else ""
        weights = "type(model).from_pretrained(path).state_dict()"
        if "adapter_config.json" in marks:
            weights = "peft.PeftModel.from_pretrained(base_model, path).state_dict()"
        return _advice(str(path), "a Hugging Face folder", weights, counters)
    with path.open("rb") as file:
        head = file.read(len(_OLD_TORCH_FILE))
        if head[8:9] == b"{" and int.from_bytes(head[:8], "little") < path.stat().st_size:
            return _advice(str(path), "a safetensors file", "safetensors.torch.load_file(path)")
        if head != _OLD_TORCH_FILE:
            archive.check(path)
            with zipfile.ZipFile(path) as members:
                inside = {name.partition("/")[2]: name for name in members.namelist()}
                pickled = members.read(inside["data.pkl"])
            if "constants.pkl" in inside:
                return _advice(
                    str(path), "a TorchScript model", "torch.jit.load(path).state_dict()"
                )
        try:
            contents = archive.peek(path)
        except pickle.UnpicklingError:
            if head != _OLD_TORCH_FILE:
                return _advice_for_pickle(pickled, path)
            file.seek(0)
            for _ in range(3):  # Three short pickles describe the format.
                list(pickletools.genops(file))
            return _advice_for_pickle(file, path)
    if is_ours(contents):
        return None
    return advice_for_contents(contents, str(path), "torch.load(path)")


def _advice_for_pickle(pickled: Any, path: Path) -> str | None:
    parts = [(code.name, argument) for code, argument, _ in pickletools.genops(pickled)]
    texts = dict.fromkeys(argument for _, argument in parts if isinstance(argument, str))
    if texts.keys() >= {"format", "step", "epoch", "metrics"}:
        return None
    source = "torch.load(path, weights_only=False)"
    is_dict = parts[1] in (("EMPTY_DICT", None), ("GLOBAL", "collections OrderedDict"))
    if "training" in texts and not is_dict:
        words = _advice(str(path), "a pickled model", f"{source}.state_dict()")
    else:
        words = advice_for_contents(texts, str(path), source)
    return f"{words} The file is not safe to load unless you trust it, since it can run code."


def _advice(name: str, kind: str, weights: str, counters: str = "") -> str:
    more = f" To count on from its {counters}, pass fit(start_at=(steps, epochs))."
    return (
        f"{name} is {kind}, not a trainbus checkpoint. To start from its weights, call "
        f"model.load_state_dict({weights}), and then fit without resume.{more if counters else ''}"
    )
