"""Loads a state dict into a module strictly, also where the module cannot load all that it saves.

A wrapper tensor may lack `copy_`, and an expanded tensor refuses it. The layers of bitsandbytes
save their scales under keys that they then reject.
"""

import copy
from typing import Any

from torch import Tensor, nn

from trainbus._common.tensors import fill, is_expanded, is_wrapper
from trainbus._common.trees import differences


def describes_quantisation(key: str) -> bool:
    """Whether this entry is the text in which bitsandbytes describes a weight. Its size varies."""
    return ".quant_state.bitsandbytes__" in key


def load_module(module: nn.Module, state: dict[str, Any]) -> None:
    own: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    own |= module.named_buffers(remove_duplicate=False)
    unusual = [k for k, x in own.items() if k in state and (is_wrapper(x) or is_expanded(x))]
    refusal = None
    if not unusual:
        try:
            module.load_state_dict(state)
            return
        except RuntimeError as error:
            refusal = error
    live = module.state_dict()
    beside = [key for key in state if key not in own and isinstance(live.get(key), Tensor)]
    beside = [key for key in beside if not key.endswith("_extra_state")]
    if refusal and not beside:
        raise refusal
    rest = copy.copy(state)
    for key in unusual:
        fill(own[key], rest.pop(key))
    for key in beside if refusal else ():
        if describes_quantisation(key):
            _load_quantisation(own, state, key.partition(".quant_state.")[0])
        elif (saved := rest[key]).shape == live[key].shape:
            fill(live[key], saved)  # A state dict shares the module's memory.
        del rest[key]
    missing, unexpected = module.load_state_dict(rest, strict=False)
    live = module.state_dict()
    wrong = [key for key in missing if key not in state] + unexpected
    wrong += [key for key in beside if refusal and any(differences(live[key], state[key]))]
    if wrong:
        raise RuntimeError(
            f"{type(module).__name__} cannot load {', '.join(wrong[:3])}. Build the model as it "
            "was when it was saved, from the same pretrained weights."
        ) from refusal


def _load_quantisation(own: dict[str, Any], state: dict[str, Any], name: str) -> None:
    weight, prefix = own[name], f"{name}."
    saved = {k.removeprefix(prefix): v.clone() for k, v in state.items() if k.startswith(prefix)}
    vars(weight.quant_state).update(vars(weight.quant_state.from_dict(saved, weight.device)))
