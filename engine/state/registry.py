"""The things named in `Engine(state=...)`: what each is, its device, and saving and loading it."""

import contextlib
import copy
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from trainbus._checkpoint import schema, wrappers
from trainbus._checkpoint.schema import Layout, Unlisted
from trainbus._common import torch_private
from trainbus._common.modules import parameters_of, plain_key
from trainbus._common.trees import tensors_by_path
from trainbus.engine.optim.ema import WeightAverage
from trainbus.engine.protocols import is_stateful, is_stepper
from trainbus.engine.state import aliases, optimizers
from trainbus.engine.state.modes import Modes
from trainbus.engine.state.modules import SavedModule
from trainbus.engine.state.optimizers import ExtraParameters
from trainbus.engine.state.values import KINDS, Value


class State:
    """The entries of the engine's `state`, sorted by kind. For the training thread."""

    def __init__(
        self, step: object, given: Mapping[str, Any] | None, device: torch.device | None
    ) -> None:
        if given is not None and not isinstance(given, Mapping):
            raise TypeError("state is a mapping, like {'model': model, 'optimizer': optimizer}")
        given = dict(given or {})
        steps = {f"{name}_": each for name, each in given.items() if is_stepper(each)}
        if is_stepper(step):
            steps = {"": step, **{key: each for key, each in steps.items() if each is not step}}
        self.steppers = list(steps.values())
        self.step = step if is_stepper(step) else None
        """The engine's step, or None for a custom step, which may do anything."""
        self.prefixes = {stepper: prefix for prefix, stepper in steps.items()}
        """For each `Backprop`, the prefix of the names of its parts."""
        self.parts = {
            name: _as_part(name, each) for name, each in given.items() if not is_stepper(each)
        }
        self.batches_per_update()
        self.global_batches()

        for prefix, stepper in steps.items():
            if device is not None:
                stepper.model.to(device)
            for name, part in stepper.parts_to_save().items():
                named_already = prefix and any(part is known for known in self.parts.values())
                if not named_already and self.parts.setdefault(prefix + name, part) is not part:
                    raise ValueError(f"state[{prefix + name!r}] is Backprop's own. Rename yours.")
        self.modules = {k: v for k, v in self.parts.items() if isinstance(v, nn.Module)}
        self.optimizers = {k: v for k, v in self.parts.items() if hasattr(v, "param_groups")}
        self.values = {k: v for k, v in self.parts.items() if isinstance(v, Value)}
        self._scalers = {k: v for k, v in self.parts.items() if type(v) is torch.amp.GradScaler}
        self.averages = {k: v for k, v in self.parts.items() if isinstance(v, WeightAverage)}
        self.modes = Modes(self.modules, self.optimizers, list(self.averages.values()))
        self.settings = {k: optimizers.settings_of(each) for k, each in self.optimizers.items()}
        """Each optimizer's settings as the script gave them. A run may go on to change them."""
        self._left_as = copy.deepcopy(self.settings)
        self._device = device
        self._find_loose_parameters()
        if device is not None:
            self._move(device)
        self._saved_modules = {name: SavedModule(each) for name, each in self.modules.items()}

    def other_names(self) -> set[str]:
        """The names of the parts that are not modules, optimizers or weight averages."""
        return self.parts.keys() - {*self.modules, *self.optimizers, *self.averages}

    def batches_per_update(self) -> int:
        lengths = {each.accumulate for each in self.steppers} or {1}
        if len(lengths) > 1:
            raise ValueError(f"One step is one update, so accumulate must be equal; got {lengths}")
        return lengths.pop()

    def global_batches(self) -> int | None:
        found = [getattr(each, "global_batches", None) for each in self.steppers]
        if any(found) and len(found) > 1:
            raise ValueError(
                "global_batches takes one Backprop. With several, one would update its weights "
                "while the other has batches left, and how many depends on the number of ranks."
            )
        return next(iter(found), None)

    def set_batches_per_update(self, batches: int) -> None:
        for stepper in self.steppers if batches != self.batches_per_update() else ():
            stepper.accumulate = batches

    @contextlib.contextmanager
    def in_a_run(self) -> Iterator[None]:
        """Wrap `fit`. A setting that changed since the last `fit` counts as the script's edit."""
        for name, optimizer in self.optimizers.items():
            live = optimizers.settings_of(optimizer)
            for given, left, now in zip(
                self.settings[name], self._left_as[name], live, strict=False
            ):
                cycled = ("betas", "momentum") if "max_momentum" in now else ()
                given |= {k: v for k, v in now.items() if v != left.get(k) and k not in cycled}
        try:
            yield
        finally:
            self._left_as = {k: optimizers.settings_of(v) for k, v in self.optimizers.items()}

    def take_names_from(self, saved: Collection[str]) -> None:
        """Rename a lone `Backprop`'s parts to the names that they have in a checkpoint.

        Wrapping a `Backprop` in a custom step, or unwrapping it, changes only those names.
        """
        if len(self.steppers) != 1:
            return
        (stepper,), unknown = self.steppers, [name for name in saved if name not in self.parts]
        old = self.prefixes[stepper]
        new = [name.removesuffix("model") for name in unknown if f"_{name}".endswith("_model")]
        if old + "model" in saved or len(new) != 1:
            return
        names = {old + name: new[0] + name for name in stepper.parts_to_save()}
        tables: list[dict[str, Any]] = [self.parts, self.modules, self.optimizers, self.averages]
        for table in (*tables, self.settings, self._scalers, self._saved_modules):
            renamed = {names.get(name, name): part for name, part in table.items()}
            table.clear()
            table.update(renamed)
        self.prefixes[stepper] = new[0]

    def _move(self, device: torch.device) -> None:
        lone = [each.value for each in self.values.values() if isinstance(each.value, Tensor)]
        for tensor in (*self._loose, *lone):
            tensor.data = tensor.data.to(device)
        for module in self.modules.values():
            module.to(device)
        for optimizer in self.optimizers.values():
            if getattr(optimizer, "state", None):  # Loading moves the moments to their parameters.
                optimizers.load(optimizer, optimizer.state_dict(), keep_dtypes=True)

    def trained_parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizers.values())

    def named_tensors(self, without: Collection[str] = ()) -> dict[str, Tensor]:
        """The modules' parameters, and then the tensors in the plain values."""
        found: dict[str, Tensor] = {}
        for name in sorted(self.modules.keys() - without):
            module = self.modules[name]
            found |= {f"{name}.{plain_key(module, k)}": p for k, p in module.named_parameters()}
        for name in sorted(self.values.keys() - without):
            found |= tensors_by_path(self.values[name].value, name)
        return found

    def _find_loose_parameters(self) -> None:
        """Find the parameters that only an optimizer holds. A new group may add more."""
        self._named = self.named_tensors()
        held = set(map(id, self._named.values()))
        self._loose = [each for each in self.trained_parameters() if id(each) not in held]
        self.parts.pop(schema.EXTRA_PARAMETERS, None)
        if self._loose:
            self.parts[schema.EXTRA_PARAMETERS] = ExtraParameters(self._loose)

    def parameter_names(
        self, added: Mapping[str, list[list[Tensor]]] = {}
    ) -> dict[str, optimizers.Names]:
        """The names in each optimizer's groups, and in the groups that are to be `added` to it."""
        names = {id(p): f"{schema.EXTRA_PARAMETERS}.{i}" for i, p in enumerate(self._loose)}
        names |= {id(each): name for name, each in reversed(self._named.items())}
        return {
            name: [
                [names[id(each)] for each in group]
                for group in (*(g["params"] for g in optimizer.param_groups), *added.get(name, ()))
            ]
            for name, optimizer in self.optimizers.items()
        }

    def device(self) -> torch.device:
        tensors = (t for m in self.modules.values() for t in (*m.parameters(), *m.buffers()))
        first = next(itertools.chain(self.trained_parameters(), tensors), None)
        return self._device or (torch.device("cpu") if first is None else first.device)

    def state_dict(self, only: Collection[str] | None = None) -> dict[str, Any]:
        """Each part's state, which still aliases the live tensors. No key names a wrapper."""
        self._find_loose_parameters()
        parts = {k: v for k, v in self.parts.items() if only is None or k in only}
        for name, part in parts.items():
            if not is_stateful(part):
                raise TypeError(
                    f"Cannot save {name}: {type(part).__name__} needs the methods state_dict and "
                    "load_state_dict."
                )
        return {k: self._saved_modules.get(k, part).state_dict() for k, part in parts.items()}

    def state_dict_without_sync(self) -> dict[str, Any]:
        """As `state_dict`, but a `GradScaler`'s numbers stay tensors until `settle_scalers`."""
        found = self.state_dict({*self.parts, schema.EXTRA_PARAMETERS} - self._scalers.keys())
        found |= {k: torch_private.scaler_state_without_sync(v) for k, v in self._scalers.items()}
        return {name: found[name] for name in self.parts}

    def unlisted_state(self, shared_by_ranks: bool = False) -> dict[str, Unlisted]:
        """What the run has changed in each module, and that module's state dict leaves out."""
        found = {k: v.unlisted.state_dict(shared_by_ranks) for k, v in self._saved_modules.items()}
        return {name: state for name, state in found.items() if state}

    def compare_unlisted_state(self) -> None:
        """Find changed non-persistent buffers. This syncs the device, if any are on it."""
        for module in self._saved_modules.values():
            module.unlisted.compare_values()

    def load_unlisted_state(self, saved: Mapping[str, Unlisted]) -> None:
        for name, module in self._saved_modules.items():
            module.unlisted.load_state_dict(saved.get(name, {}))

    def settle_scalers(self, on_host: dict[str, Any]) -> None:
        for name in self._scalers:
            entries = on_host[name].items()
            on_host[name] = {k: v.item() if isinstance(v, Tensor) else v for k, v in entries}

    def trained_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The parts that training produces, out of what `state_dict` returned."""
        names = {*self.modules, *self.optimizers, *self.averages, schema.EXTRA_PARAMETERS}
        for name, value in self.values.items():
            if any(each.requires_grad and each.is_leaf for each in value.built_tensors()):
                names.add(name)
        return {name: part for name, part in state.items() if name in names}

    def layout(self) -> Layout:
        self._find_loose_parameters()
        replaced = {name: value.replaced() for name, value in self.values.items()}
        modules, buffers = self._saved_modules.items(), self._buffers()
        layout = {
            "parameters": self.parameter_names(),
            "reshaped": {k: sorted(v.reshaped_keys(buffers[k])) for k, v in modules},
            "replaced": replaced,
            "aliases": aliases.describe(*self._all_tensors(buffers, replaced)),
        }
        return cast(Layout, layout)

    def _buffers(self) -> dict[str, dict[str, Tensor]]:
        return {name: module.buffers() for name, module in self._saved_modules.items()}

    def _all_tensors(
        self,
        buffers: Mapping[str, aliases.Named],
        replaced: Mapping[str, Collection[str]],
        before_loading: Collection[str] | None = None,
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The tensors of the modules and plain values, and then the `replaced` ones among them.

        With `before_loading`, it gives the tensors that a load of those entries will write to.
        """
        names = self.parts.keys() if before_loading is None else before_loading
        found: dict[str, Tensor] = {}
        new: dict[str, Tensor] = {}
        seen = set()
        prefixes = tuple(f"{name}." for name in self.modules if name in names)
        for name, each in self._named.items():
            if name.startswith(prefixes) and id(each) not in seen:
                seen.add(id(each))
                found[name] = each
        if schema.EXTRA_PARAMETERS in names:
            found |= {f"{schema.EXTRA_PARAMETERS}.{n}": x for n, x in enumerate(self._loose)}
        for name in sorted(self.modules.keys() & names):
            found |= {f"{name}.{k}": v for k, v in buffers[name].items()}
        for name in sorted(self.values.keys() & names):
            for path, each in self.values[name].tensors(before_loading is not None).items():
                (new if path in replaced.get(name, ()) else found)[name + path] = each
        return (found | new if before_loading is None else found), new

    def misfits(
        self,
        saved: Mapping[str, Any],
        layout: Layout,
        added: Mapping[str, list[list[Tensor]]],
    ) -> list[str]:
        """Why the saved state cannot be loaded, once the optimizers have the `added` groups."""
        self._find_loose_parameters()
        found: list[str] = []
        saved = wrappers.decode(saved)
        names = self.parameter_names(added)
        for name in (name for name in self.parts if name in saved):
            if name in self.modules:
                reshaped = layout["reshaped"].get(name, ())
                found += self._saved_modules[name].misfits(name, saved[name], reshaped)
            elif name in self.optimizers:
                there = layout["parameters"].get(name)
                found += optimizers.misfits(name, self.parts[name], saved[name], names[name], there)
            elif name in self.values:
                found += self.values[name].misfits(name, saved[name])
        return found

    def group_orders(
        self, layout: Layout, added: Mapping[str, list[list[Tensor]]] = {}
    ) -> dict[str, list[int] | None]:
        """The script's index of each saved group, or None for an optimizer grouped differently."""
        here, there = self.parameter_names(added), layout["parameters"]
        return {k: optimizers.order_of_groups(here[k], there[k]) for k in here if k in there}

    def settings_in(
        self, orders: Mapping[str, list[int] | None]
    ) -> dict[str, list[dict[str, str]]]:
        """`settings`, with the groups in these orders."""
        return {
            name: [built[n] for n in orders.get(name) or range(len(built)) if n < len(built)]
            for name, built in self.settings.items()
        }

    def arrange(self, layout: Layout) -> None:
        """Put the optimizers' groups and parameters in their saved places."""
        names, orders = self.parameter_names(), self.group_orders(layout)
        for name in orders:
            optimizers.arrange(self.parts[name], names[name], layout["parameters"][name])
        self.settings = self.settings_in(orders)

    def load_state_dict(self, saved: Mapping[str, Any], layout: Layout) -> None:
        """Load the parts that `saved` has, with their tensors sharing memory as they did."""
        saved, replaced = wrappers.decode(saved), layout["replaced"]
        shared = cast(aliases.Aliases | None, layout.get("aliases"))
        if shared is None:
            return self._load_parts(saved, layout)
        known = saved.keys() & {*replaced, *layout["reshaped"], schema.EXTRA_PARAMETERS}
        aliases.separate(self._all_tensors(self._buffers(), replaced, known)[0], shared)
        self._load_parts(saved, layout)
        new = aliases.restore(*self._all_tensors(self._buffers(), replaced), shared)
        for name in self.values.keys() & known:
            if replaced[name]:
                value = self.values[name]
                ready = {path: new.get(name + path, x) for path, x in value.tensors().items()}
                value.load_state_dict(saved[name], replaced[name], ready=ready)

    def _load_parts(self, saved: Mapping[str, Any], layout: Layout) -> None:
        """Load each part. Modules come first, since loading may reshape a parameter."""
        same_dtypes = True
        for name in self.modules.keys() & saved.keys():
            module, old = self._saved_modules[name], tensors_by_path(saved[name])
            module.load_state_dict(saved[name], layout["reshaped"].get(name, ()))
            new = tensors_by_path(module.state_dict())
            same_dtypes &= all(new[key].dtype == old[key].dtype for key in new.keys() & old.keys())
        for name, part in self.parts.items():
            if name in self.modules or name not in saved:
                continue
            if name in self.optimizers:
                optimizers.load(part, saved[name], keep_dtypes=same_dtypes)
            elif name in self.values:
                part.load_state_dict(saved[name], layout["replaced"].get(name, {}), self.device())
            elif name in self.averages:
                part.load_state_dict(saved[name])
            else:
                part.load_state_dict(optimizers.owned(saved[name]))


def _as_part(name: object, given: object) -> Any:
    if isinstance(name, str) and is_stateful(given):
        return given
    if isinstance(name, str) and isinstance(given, KINDS):
        return Value(given)
    raise TypeError(
        f"state[{name!r}] is a {type(given).__name__}. Each entry needs a text key, and is a "
        "tensor, an array, a dict, a list, or an object with state_dict and load_state_dict "
        "methods. Keep a lone number in a dict."
    )
