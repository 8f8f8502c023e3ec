"""The things named in `Engine(state=...)`: their device, their mode, saving and loading them."""

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.optim.backprop import Backprop
from engine.protocols import is_stateful
from engine.runtime import parallel
from engine.runtime.batches import map_tensors
from engine.schema import EXTRA_PARAMETERS
from engine.state.param_changes import ExtraParameters


class State:
    """For the training thread."""

    def __init__(
        self, step: object, given: Mapping[str, Any] | None, device: torch.device | None
    ) -> None:
        if given is not None and not isinstance(given, Mapping):
            raise TypeError("state is a mapping, like {'model': model, 'optimizer': optimizer}")
        given = dict(given or {})
        steps = {f"{name}_": each for name, each in given.items() if isinstance(each, Backprop)}
        if isinstance(step, Backprop):
            steps = {"": step, **{key: each for key, each in steps.items() if each is not step}}
        self.backprops = list(steps.values())
        self.parts = {name: each for name, each in given.items() if not isinstance(each, Backprop)}
        for name, part in self.parts.items():
            if not isinstance(name, str) or not is_stateful(part):
                raise TypeError(
                    f"state[{name!r}] is a {type(part).__name__}. Each entry needs a text key, and "
                    "state_dict and load_state_dict methods. Keep a lone tensor in an nn.Module."
                )
        lengths = {each.accumulate for each in self.backprops} or {1}
        if len(lengths) > 1:
            raise ValueError(f"One step is one update, so accumulate must be equal; got {lengths}")
        (self.accumulate,) = lengths

        for prefix, backprop in steps.items():
            if device is not None:
                backprop.model.to(device)
            for name, part in backprop.parts_to_save().items():
                named_already = prefix and any(part is known for known in self.parts.values())
                if not named_already and self.parts.setdefault(prefix + name, part) is not part:
                    raise ValueError(f"state[{prefix + name!r}] is Backprop's. Use another name.")
        self.modules = {k: v for k, v in self.parts.items() if isinstance(v, nn.Module)}
        self.optimizers = {k: v for k, v in self.parts.items() if hasattr(v, "param_groups")}
        held = {id(each) for module in self.modules.values() for each in module.parameters()}
        extra = [each for each in self._trained() if id(each) not in held]
        if extra:
            self.parts[EXTRA_PARAMETERS] = ExtraParameters(extra)
        self.settings = {name: _settings(each) for name, each in self.optimizers.items()}
        """Each optimizer's settings as it was built. A run may go on to change them."""
        self._device = device
        if device is not None:
            for parameter in extra:
                parameter.data = parameter.data.to(device)
            for module in self.modules.values():
                module.to(device)
            for optimizer in self.optimizers.values():
                if optimizer.state:  # Loading moves the moments to their parameters.
                    optimizer.load_state_dict(optimizer.state_dict())

    def _trained(self) -> list[Tensor]:
        groups = [group for each in self.optimizers.values() for group in each.param_groups]
        return [parameter for group in groups for parameter in group["params"]]

    def device(self) -> torch.device:
        tensors = (t for m in self.modules.values() for t in (*m.parameters(), *m.buffers()))
        first = next(itertools.chain(self._trained(), tensors), None)
        return self._device or (torch.device("cpu") if first is None else first.device)

    def start_training(self) -> None:
        """Put in train mode each trained model that is in eval mode, as pretrained ones are.

        A model that is in train mode is left alone, so submodules frozen in eval mode stay so.
        """
        trained = set(map(id, self._trained()))
        for module in self.modules.values():
            parameters = list(module.parameters())
            learns = any(p.requires_grad and (id(p) in trained or not trained) for p in parameters)
            if not _unwrapped(module).training and (learns or not parameters):
                module.train()

    @contextlib.contextmanager
    def keeping_modes(self) -> Iterator[None]:
        modes = [(each, each.training) for m in self.modules.values() for each in m.modules()]
        try:
            yield
        finally:
            for module, training in modes:  # Parents come first, so their children have the say.
                if module.training != training:
                    module.train(training)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        wrapped = [
            part for module in self.modules.values() for part in parallel.parallel_modules(module)
        ]
        with self.keeping_modes(), torch.no_grad(), parallel.evaluating(wrapped):
            for module in self.modules.values():
                module.eval()
            yield

    def state_dict(self) -> dict[str, Any]:
        """Each part's state, which still aliases the live tensors. No key names a wrapper."""
        return {
            name: _plain_state(part) if name in self.modules else part.state_dict()
            for name, part in self.parts.items()
        }

    def differences(
        self, saved: Mapping[str, Any], added: Mapping[str, list[list[Tensor]]]
    ) -> list[str]:
        """Why the saved state cannot be loaded, once the optimizers have the `added` groups."""
        found = [f"it has no state for {name!r}" for name in self.parts if name not in saved]
        for name in self.modules.keys() & saved.keys():
            live, old = _plain_state(self.modules[name]), saved[name]
            found += [f"it lacks {name}.{key}" for key in live if key not in old]
            found += [f"the model has no {name}.{key}" for key in old if key not in live]
            found += [
                f"{name}.{key} is {tuple(old[key].shape)} there and {tuple(tensor.shape)} here"
                for key, tensor in live.items()
                if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
                if key in old and old[key].shape != tensor.shape
                if not _resizes_on_load(self.modules[name], key)
            ]
        for name in self.optimizers.keys() & saved.keys():
            here, there = self.optimizers[name].param_groups, saved[name]["param_groups"]
            sizes = [[len(group["params"]) for group in groups] for groups in (there, here)]
            sizes[1] += map(len, added[name])
            if sizes[0] != sizes[1]:
                found.append(f"{name} has groups of {sizes[0]} tensors there and {sizes[1]} here")
            elif missing := self.optimizers[name].defaults.keys() - there[0].keys() - _NEWER_FLAGS:
                found.append(f"{name} was another kind of optimizer, without {sorted(missing)}")
        return found

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, part in self.parts.items():
            if name in self.modules:
                _load_module(part, saved[name])
            elif name in self.optimizers:
                _load_optimizer(part, saved[name])
            else:
                part.load_state_dict(owned(saved[name]))


_NEWER_FLAGS = {"decoupled_weight_decay", "fused", "foreach", "capturable", "differentiable"}


def _settings(optimizer: Any) -> list[dict[str, str]]:
    """Each group's momentum, weight decay and the like, as text. The rate is left out."""
    keys = getattr(optimizer, "defaults", {}).keys() - _NEWER_FLAGS - {"lr"}
    return [
        {k: repr(v) for k, v in group.items() if k in keys and isinstance(v, int | float | tuple)}
        for group in optimizer.param_groups
    ]


def _resizes_on_load(module: nn.Module, key: str) -> bool:
    """Whether a key's module loads in a way of its own, as quantization observers do."""
    owner = dict(_unwrapped(module).named_modules()).get(key.rpartition(".")[0], module)
    return not type(owner)._load_from_state_dict.__module__.startswith("torch.nn.")


def owned(saved: Any) -> Any:
    """A copy of loaded state that is safe to keep.

    Optimizers alias what they load. Loaded storage may be a mapped file, and torch cannot make it
    copy-on-write, so every later snapshot would have to copy it at once.
    """
    return map_tensors(saved, torch.clone)


def _unwrapped(module: nn.Module) -> nn.Module:
    while (inner := _wrapped_name(module)) is not None:
        module = module.get_submodule(inner)
    return module


def _wrapped_name(module: nn.Module) -> str | None:
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def _plain_key(module: nn.Module, key: str) -> str:
    """A state key without the parts that torch.compile and DDP put into it."""
    kept, current = [], module
    for part in key.split("."):
        if part != _wrapped_name(current):
            kept.append(part)
        if (child := current._modules.get(part)) is not None:
            current = child
    return ".".join(kept)


def _renamed(state: Any, names: Mapping[str, str]) -> Any:
    renamed: Any = OrderedDict((names.get(key, key), value) for key, value in state.items())
    if hasattr(state, "_metadata"):
        renamed._metadata = {names.get(key, key): value for key, value in state._metadata.items()}
    return renamed


def _plain_names(module: nn.Module, state: Any) -> dict[str, str]:
    keys = (*state, *getattr(state, "_metadata", ()))
    return {key: _plain_key(module, key) for key in keys if "_orig_mod" in key or "module" in key}


def _plain_state(module: nn.Module) -> Any:
    module = _unwrapped(module)
    state = module.state_dict()
    names = _plain_names(module, state)
    return _renamed(state, names) if names else state


def _load_module(module: nn.Module, saved: Any) -> None:
    module = _unwrapped(module)
    live = module.state_dict()
    saved = _renamed(saved, {plain: key for key, plain in _plain_names(module, live).items()})
    for key, tensor in live.items():
        if parallel.is_shard(tensor):
            saved[key] = parallel.like(saved[key], tensor)
    module.load_state_dict(saved)


def _load_optimizer(optimizer: Any, saved: Any) -> None:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]

    def place(value: Any, parameter: Any) -> Any:
        sharded = parallel.is_shard(parameter) and getattr(value, "shape", None) == parameter.shape
        return parallel.like(value, parameter) if sharded else owned(value)

    state = {
        key: {name: place(value, parameters[key]) for name, value in entry.items()}
        if isinstance(key, int)
        else owned(entry)
        for key, entry in saved["state"].items()
    }
    rest = owned({key: value for key, value in saved.items() if key != "state"})
    rates = [group.get("lr") for group in optimizer.param_groups]
    optimizer.load_state_dict({**rest, "state": state})
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if isinstance(rate, Tensor):  # A compiled step or a CUDA graph holds this very tensor.
            group["lr"] = rate.fill_(float(group["lr"]))
