"""Saving and loading one module, under names that no wrapper has changed."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from trainbus._checkpoint.loading import describes_quantisation, load_module
from trainbus._checkpoint.wrappers import form_of
from trainbus._common import torch_private
from trainbus._common.modules import plain_key, submodules, unwrapped
from trainbus._common.tensors import is_shard, share_of
from trainbus.engine.ranks import parallel
from trainbus.engine.state.unlisted import UnlistedState


class SavedModule:
    """A module's state. A run may give its tensors other shapes, and add buffers."""

    def __init__(self, module: nn.Module) -> None:
        self._module = unwrapped(module)
        self._built, self._first_buffers = self._shapes(self.buffers()), set(self.buffers())
        self.unlisted = UnlistedState(self._module)
        self.reshaped: set[str] = set()
        """The keys that an earlier attempt at the run is known to have reshaped or added."""

    def _shapes(
        self, buffers: dict[str, Tensor]
    ) -> dict[str, tuple[torch.Size, torch.dtype] | None]:
        named = {plain_key(self._module, key): x for key, x in self._module.named_parameters()}
        return {k: None if is_lazy(x) else (x.shape, x.dtype) for k, x in (named | buffers).items()}

    def reshaped_keys(self, buffers: dict[str, Tensor] | None = None) -> set[str]:
        """The keys that the run itself has reshaped. Any other misfit means a different model."""
        buffers = self.buffers() if buffers is None else buffers
        built, now = self._built, self._shapes(buffers)
        changed = {key for key in built.keys() & now.keys() if built[key] not in (None, now[key])}
        return self.reshaped | changed | (self._first_buffers ^ buffers.keys())

    def buffers(self) -> dict[str, Tensor]:
        named = self._module.named_buffers(remove_duplicate=False)
        return {plain_key(self._module, key): each for key, each in named}

    def state_dict(self) -> Any:
        """The state dict, which aliases the live tensors. It omits uninitialized lazy tensors."""
        state = self._module.state_dict()
        for key in [key for key, value in state.items() if is_lazy(value)]:
            del state[key]
        names = self._plain_names(state)
        return _renamed(state, names) if names else state

    def _plain_names(self, state: Any) -> dict[str, str]:
        keys = (*state, *(torch_private.module_versions(state) or ()))
        return {key: plain for key in keys if (plain := plain_key(self._module, key)) != key}

    def misfits(self, name: str, saved: Mapping[str, Any], reshaped: Iterable[str]) -> list[str]:
        """Why `saved` cannot be loaded."""
        live, owners = self.state_dict(), submodules(self._module)
        free = self.reshaped_keys().union(reshaped)
        lazy = {key for key, shape in self._shapes(self.buffers()).items() if shape is None}
        found = [f"it lacks {name}.{key}" for key in live if key not in saved and key not in free]
        for key, old in saved.items():
            owner, new = owners.get(key.rpartition(".")[0]), live.get(key)
            if key in lazy or (key in free and owner is not None):
                continue
            if key not in live:
                found.append(f"the model has no {name}.{key}")
            elif torch_private.loads_in_its_own_way(owner) or describes_quantisation(key):
                continue
            elif isinstance(new, Tensor) and form_of(old) != form_of(new):
                shapes = f"{form_of(old)} there and {form_of(new)} here"
                found.append(f"{name}.{key} is {shapes}")
        return found

    def load_state_dict(self, saved: Any, reshaped: Iterable[str]) -> None:
        self.reshaped = self.reshaped_keys().union(reshaped)
        self._reshape(saved)
        live = self._module.state_dict()
        saved = _renamed(saved, {plain: key for key, plain in self._plain_names(live).items()})
        for key, tensor in live.items():
            if is_shard(tensor):
                saved[key] = share_of(saved[key], tensor)
            elif is_lazy(tensor):
                saved.setdefault(key, tensor)
        load_module(self._module, parallel.in_memory(saved))

    def _reshape(self, saved: Mapping[str, Any]) -> None:
        owners = submodules(self._module) if self.reshaped else {}
        for key in self.reshaped:
            path, _, name = key.rpartition(".")
            if (owner := owners.get(path)) is None:
                continue
            live, old = getattr(owner, name, None), saved.get(key)
            if old is None:
                if torch_private.saves_buffer(owner, name):
                    setattr(owner, name, None)
            elif live is None:
                device = next(self._module.parameters(), old).device
                vars(owner).pop(name, None)
                owner.register_buffer(name, torch.empty_like(old, device=device))
            elif not is_lazy(live) and (live.shape, live.dtype) != (old.shape, old.dtype):
                live.data = torch.empty_like(old, device=live.device)


def _renamed(state: Any, names: Mapping[str, str]) -> Any:
    renamed: Any = OrderedDict((names.get(key, key), value) for key, value in state.items())
    if versions := torch_private.module_versions(state):
        versions = {names.get(key, key): value for key, value in versions.items()}
    torch_private.set_module_versions(renamed, versions)
    return renamed


def undo_of_lazy(modules: Iterable[nn.Module]) -> Callable[[], None]:
    """Return a function that makes the modules that are lazy now uninitialized again."""
    lazy = [m for module in modules for m in module.modules() if isinstance(m, LazyModuleMixin)]
    # Their hooks' handles refer to the very dicts that hold the hooks, so those are refilled.
    dicts = [d for m in lazy for d in (vars(m), *vars(m).values()) if isinstance(d, dict)]
    contents = [dict(each) for each in dicts]
    tensors = [t for m in lazy for t in (*m.parameters(), *m.buffers()) if is_lazy(t)]
    data = [each.data for each in tensors]
    classes = [(each, type(each)) for each in (*lazy, *tensors)]

    def undo() -> None:
        for each, content in zip(dicts, contents, strict=True):
            each.clear()
            each.update(content)
        for tensor, empty in zip(tensors, data, strict=True):
            tensor.grad, tensor.data = None, empty
        for thing, kind in classes:
            thing.__class__ = kind

    return undo
