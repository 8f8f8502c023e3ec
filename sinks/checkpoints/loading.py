"""Loading saved weights into a model, whatever wraps it.

A checkpoint uses plain names: those without the parts that `torch.compile`, DDP and `DataParallel`
put into a key.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sinks.checkpoints.weights import StateDict, without_averaging
from sinks.support.text import printable

COMPILED = "_orig_mod"


def load_weights(
    model: nn.Module, weights: StateDict, in_eval: Collection[str] | None, source: str
) -> None:
    """Load strictly, or raise before anything is changed.

    Some layers change their weights in `train()` and `eval()`. So the model loads in the modes in
    which it was saved, with the submodules named `in_eval` in eval mode. Then it gets its own back.
    """
    live = model.state_dict()
    keys = {_plain_name(model, key): key for key in live}
    versions = getattr(weights, "_metadata", None)
    if "n_averaged" not in keys and (inner := without_averaging(weights)) is not weights:
        weights, versions, in_eval = inner, None, None
    # The engine saves modules under plain names, but a subscriber saves its copy as it is.
    weights = {key.replace(f"{COMPILED}.", ""): value for key, value in weights.items()}

    problems = [f"it lacks {key}" for key in keys if key not in weights]
    problems += [f"the model has no {key}" for key in weights if key not in keys]
    problems += [
        f"{plain} is {_shape(weights[plain])} there and {_shape(live[key])} here"
        for plain, key in keys.items()
        if plain in weights and not _fits(model, key, live[key], weights[plain])
    ]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(
            f"{source} does not fit this model: {printable('; '.join(problems[:5]))}{more}. "
            "Nothing was changed. Build the model as it was trained, or name other weights."
        )

    state: Any = OrderedDict((key, _like(weights[plain], live[key])) for plain, key in keys.items())
    state._metadata = getattr(live, "_metadata", {})
    if versions is not None:
        state._metadata = {
            name: versions.get(_plain_name(model, name), own)
            for name, own in state._metadata.items()
        }
    own_modes = [(module, module.training) for module in model.modules()]
    try:
        if in_eval is not None:
            modules = model.named_modules()
            _set_modes((each, _plain_name(model, name) not in in_eval) for name, each in modules)
        model.load_state_dict(state)
    finally:
        _set_modes(own_modes)


def _set_modes(modes: Iterable[tuple[nn.Module, bool]]) -> None:
    for module, training in modes:  # Parents come first, so a child's own mode is set last.
        if module.training != training:
            module.train(training)


def _walk(model: nn.Module, name: str) -> Iterable[tuple[nn.Module, str]]:
    """Each part of a dotted name, with the module in which it is looked up."""
    for part in name.split("."):
        yield model, part
        if (child := model._modules.get(part)) is not None:
            model = child


def _plain_name(model: nn.Module, name: str) -> str:
    wrappers = (DistributedDataParallel, nn.DataParallel)
    return ".".join(
        part
        for owner, part in _walk(model, name)
        if part != COMPILED and not (part == "module" and isinstance(owner, wrappers))
    )


def _shape(value: object) -> object:
    return tuple(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _fits(model: nn.Module, key: str, live: object, saved: object) -> bool:
    if not isinstance(live, Tensor) or nn.parameter.is_lazy(live) or _shape(live) == _shape(saved):
        return True
    *_, (owner, last) = _walk(model, key)
    # A module that loads in its own way may resize its tensors, as quantization observers do.
    own_way = not type(owner)._load_from_state_dict.__module__.startswith("torch.nn.")
    return own_way or last == "_extra_state"


def _like(saved: Any, live: Any) -> Any:
    """For a tensor that FSDP2 has sharded, this rank's share. No rank waits for another."""
    if type(live).__name__ != "DTensor":
        return saved
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(saved, live.device_mesh, live.placements, src_data_rank=None)
