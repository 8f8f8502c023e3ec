"""Train and eval mode: of modules, and of optimizers that have them. For the training thread.

Switching can change weights. A schedule-free optimizer puts its average into the model, and some
LoRA layers merge their update. So modes are set before weights are loaded, and a switch that a
plain loop would not have made is undone bit for bit.
"""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from trainbus._common import torch_private
from trainbus._common.modules import parameters_of, plain_key, set_modes, submodules, unwrapped
from trainbus.engine.optim.ema import WeightAverage
from trainbus.engine.ranks import parallel

KEPT_BUFFER_BYTES = 2**22
"""A buffer up to this size is copied before each split, in case the split's step changes it."""

InEval = Mapping[str, Collection[str]]
"""For each module of `state`, the names of its submodules that are in eval mode."""


class Modes:
    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        optimizers: Mapping[str, Any],
        averages: Collection[WeightAverage],
    ) -> None:
        self._modules, self._optimizers, self._averages = modules, optimizers, averages
        self._two_mode = [each for each in optimizers.values() if _has_modes(each)]
        self.last_scored: dict[str, dict[str, Tensor]] = {}
        """The value of `scored_weights` in the latest validation."""
        self._left_as: dict[object, list[tuple[int, int]]] = {}
        """For each average and two-mode optimizer, its `_versions` at the end of the last run."""
        self._stale: list[object] = []
        self._teachers: dict[str, nn.Module] = {}
        self._is_evaluating = False
        self.trained: list[nn.Module] = []
        """The models that learn, which no handler may leave in eval mode."""
        self._remembered: dict[nn.Module, list[tuple[nn.Module, bool]]] = {}

    def remember(self) -> None:
        """Note the mode of each part of the models that learn, for `put_back`."""
        self.trained = [unwrapped(each) for each in self._modules.values() if self._learns(each)]
        for model in (each for each in self.trained if each.training):
            self._remembered[model] = [(part, part.training) for part in model.modules()]

    def put_back(self, model: nn.Module) -> None:
        """Undo a handler's `model.eval()`, unless the handler has frozen that model too."""
        if self._learns(model):
            set_modes(self._remembered.get(model) or ((part, True) for part in model.modules()))

    @contextlib.contextmanager
    def staying_in_train_mode(self) -> Iterator[None]:
        """Undo a `model.eval()` by the handlers inside. Submodules may stay in eval mode."""
        self.remember()
        in_training = [each for each in self.trained if each.training]
        yield
        for model in in_training:
            if not model.training:
                self.put_back(model)
        self.remember()

    @contextlib.contextmanager
    def undoing_train_mode(self) -> Iterator[Callable[[], None]]:
        """Undo a `model.train()` by a split's step. Yields a function to call after each batch.

        A detector, for example, needs train mode for its losses. The modes are restored afterwards,
        and so are the buffers, such as a norm layer's statistics.
        """
        models = list(self._modules.values())
        in_eval = [unwrapped(each) for each in models if not unwrapped(each).training]
        buffers = [
            each for model in models for each in model.buffers() if _is_small_and_plain(each)
        ]
        kept = [each.clone() for each in buffers]
        parts = (part for model in models for part in model.modules())
        norms = (getattr(x, "num_batches_tracked", None) for x in parts if not x.training)
        counters = [(x, torch_private.write_count(x)) for x in norms if _is_small_and_plain(x)]
        switched: list[nn.Module] = []

        def after_batch() -> None:
            switched.extend(each for each in in_eval if each.training and not switched)

        try:
            with self.kept():
                yield after_batch
        finally:
            if switched or any(torch_private.write_count(x) != count for x, count in counters):
                for buffer, before in zip(buffers, kept, strict=True):
                    if buffer.shape == before.shape:
                        buffer.copy_(before)

    def forget_validation(self) -> None:
        """Drop the last validation's weights, since other weights are about to be loaded."""
        self.last_scored = {}

    def in_eval(self) -> dict[str, list[str]]:
        return {
            name: [key for key, each in submodules(module).items() if not each.training]
            for name, module in self._modules.items()
        }

    def set(self, in_eval: InEval) -> None:
        for name in in_eval.keys() & self._modules.keys():
            module, keys = self._modules[name], set(in_eval[name])
            named = module.named_modules()
            set_modes((each, plain_key(module, key) not in keys) for key, each in named)

    def edited(self, first: InEval, saved: InEval) -> dict[str, tuple[nn.Module, bool]]:
        """Find the submodules that the script now builds in a new mode.

        That is a mode which they had neither at the start of the run nor when it was saved. A model
        that is wholly in eval mode is ignored.
        """
        found = {}
        for name, module in self._modules.items():
            if name not in saved or not module.training or "" in first.get(name, [""]):
                continue
            at_first, when_saved = set(first[name]), set(saved[name])
            for key, part in submodules(module).items():
                if part.training == (key in at_first) == (key in when_saved):
                    found[f"{name}.{key}"] = part, part.training
        return found

    def start_training(self) -> None:
        """Put in train mode each trained model that is in eval mode, as pretrained ones are.

        A model that is in train mode is left alone, so submodules frozen in eval mode stay so.
        """
        for module in self._modules.values():
            learns = self._learns(module) or next(module.parameters(), None) is None
            if not unwrapped(module).training and learns:
                module.train()
        for optimizer in self._two_mode:
            optimizer.train()

    def _learns(self, module: nn.Module) -> bool:
        trained = set(map(id, parameters_of(self._optimizers.values())))
        wanted = (each for each in module.parameters() if each.requires_grad)
        return any(id(each) in trained or not trained for each in wanted)

    def note_teachers(self) -> None:
        """Before a fresh run, find the networks in eval mode that no optimizer trains."""
        held = set(map(id, parameters_of(self._optimizers.values())))
        self._teachers = {
            path: network
            for name, module in self._modules.items()
            for path, network in _networks(unwrapped(module), name)
            if (own := set(map(id, network.parameters()))) and held and held.isdisjoint(own)
            if not network.training and len(list(network.modules())) > 2
        }

    def warn_of_modes(self) -> None:
        """After the first step, warn of frozen networks in train mode, and of the reverse."""
        teachers, self._teachers = self._teachers, {}
        for path, network in teachers.items():
            if any(part.training and _reads_its_mode(part) for part in network.modules()):
                warnings.warn(
                    f"{path} is frozen, and has been switched to train mode with the model around "
                    "it. So its dropout is on and its batch statistics change. To keep it in eval "
                    f"mode, call model.train() and then {path}.eval() before fit, and never "
                    "model.train() after that.",
                    stacklevel=1,
                )
                break
        if self._optimizers:
            self._warn_of_eval_mode()

    def _warn_of_eval_mode(self) -> None:
        """Warn about trainable modules in eval mode, except norm layers."""
        for name, module in self._modules.items():
            for key, part in _outermost_in_eval(unwrapped(module), ""):
                if (
                    not isinstance(part, torch_private.NormLayer)
                    and _mode_matters(part)
                    and self._learns(part)
                ):
                    path = f"{name}.{plain_key(unwrapped(module), key)}".rstrip(".")
                    warnings.warn(
                        f"{path} is being trained in eval mode, so its dropout is off and its "
                        "batch statistics are fixed. from_pretrained returns a model in eval mode. "
                        "Unless you mean that, call model.train() before fit.",
                        stacklevel=1,
                    )
                    break

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        modes = [(each, each.training) for m in self._modules.values() for each in m.modules()]
        try:
            yield
        finally:
            set_modes(modes)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[Callable[[], None]]:
        """Switch the modules and optimizers to eval mode, and back again even after an error.

        Yields a function to call if the validation is abandoned. The validation will be repeated,
        so that function undoes any rounding errors of the switch.
        """
        modules = self._modules.values()
        if self._is_evaluating:
            with torch.no_grad():
                yield lambda: None
            return
        wrapped = [part for module in modules for part in parallel.parallel_modules(module)]
        switching = [m for module in modules for m in module.modules() if _has_own_switch(m)]
        own = [each for module in switching for each in module.parameters(recurse=False)]
        undo = _backup(self._two_mode, own)
        if_abandoned = contextlib.ExitStack()

        def abandon() -> None:
            if_abandoned.callback(undo)

        # The averages go in first and come out last, since a switch of modes may merge weights.
        with if_abandoned, self._averages_in_the_models(), self.kept(), self._averaged():
            self.last_scored = self._averaged_weights()
            with torch.no_grad(), parallel.evaluating(wrapped):
                for module in modules:
                    module.eval()
                self._is_evaluating = True
                try:
                    yield abandon
                finally:
                    self._is_evaluating = False

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Wrap `fit`, and note at its end which weights each average belongs to."""
        try:
            yield
        finally:
            self._left_as = self._versions()

    @contextlib.contextmanager
    def between_runs(self) -> Iterator[None]:
        """Outside `fit`, ignore the averages of weights that have changed, as by `load_into`."""
        now = self._versions()
        self._stale = [each for each in now if self._left_as.get(each, now[each]) != now[each]]
        try:
            yield
        finally:
            for each, versions in self._versions().items():
                if each not in self._stale:
                    self._left_as[each] = versions
            self._stale = []

    def _versions(self) -> dict[object, list[tuple[int, int]]]:
        """The id and version counter of each averaged weight. In-place writes raise the counter."""
        covered: dict[object, list[Tensor]] = {
            **{each: [weight for weight, _ in each.pairs()] for each in self._averages},
            **{each: parameters_of([each]) for each in self._two_mode},
        }
        return {
            each: [(id(p), torch_private.write_count(p)) for p in own]
            for each, own in covered.items()
        }

    @contextlib.contextmanager
    def _averages_in_the_models(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for average in self._averages:
                if average not in self._stale:
                    stack.enter_context(average.in_the_model())
            yield

    @contextlib.contextmanager
    def _averaged(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in filter(_is_training, self._two_mode):
                if optimizer not in self._stale:
                    optimizer.eval()
                    stack.callback(optimizer.train)
            yield

    def _averaged_weights(self) -> dict[str, dict[str, Tensor]]:
        moved = set(map(id, parameters_of(self._two_mode)))
        pairs = [pair for average in self._averages for pair in average.pairs()]
        copies = {id(parameter): average.to(parameter.dtype) for parameter, average in pairs}
        moved |= copies.keys()
        found: dict[str, dict[str, Tensor]] = {}
        for name, module in self._modules.items() if moved else ():
            for key, each in module.named_parameters(remove_duplicate=False):
                if id(each) in moved and not nn.parameter.is_lazy(each):
                    if id(each) not in copies:
                        copies[id(each)] = each.detach().clone()
                    found.setdefault(name, {})[plain_key(module, key)] = copies[id(each)]
        return found

    def scored_weights(self) -> dict[str, dict[str, Tensor]]:
        """The weights that a validation would see in place of training's."""
        undo = _backup(self._two_mode)
        try:
            with self._averaged():
                return self._averaged_weights()
        finally:
            undo()


def _is_small_and_plain(buffer: object) -> TypeGuard[Tensor]:
    if type(buffer) is not Tensor or buffer.layout is not torch.strided:
        return False
    return (
        buffer.nbytes <= KEPT_BUFFER_BYTES and not buffer.is_inference() and buffer.is_contiguous()
    )


def _backup(optimizers: Collection[Any], others: Iterable[Tensor] = ()) -> Callable[[], None]:
    """Return a function that restores these optimizers' parameters and groups, and `others`."""
    tensors = [*parameters_of(optimizers), *others]
    groups = [(group, dict(group)) for each in optimizers for group in each.param_groups]
    pairs = [(each, each.detach().clone()) for each in tensors if not nn.parameter.is_lazy(each)]

    def undo() -> None:
        for tensor, kept in pairs:
            tensor.detach().copy_(kept)
        for group, settings in groups:  # A group added since the last switch has its own mode.
            group.update(settings)

    return undo


def _has_modes(optimizer: object) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def _is_training(optimizer: Any) -> bool:
    """Whether an optimizer is in train mode. There is no standard flag, so the default is True."""
    for place in (vars(optimizer), optimizer.param_groups[0]):
        for name in ("train_mode", "training"):
            if name in place:
                return bool(place[name])
    return True


def _has_own_switch(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train


def _outermost_in_eval(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if not module.training:
        yield path, module
        return
    for name, child in module.named_children():
        yield from _outermost_in_eval(child, f"{path}.{name}".lstrip("."))


def _networks(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """A model and its parts. The layers of a `Sequential` or a list are one network."""
    yield path, module
    for name, child in () if isinstance(module, nn.Sequential) else module.named_children():
        if isinstance(child, nn.ModuleDict):
            yield from _networks(child, f"{path}.{name}")
        else:
            yield f"{path}.{name}", child


def _mode_matters(network: nn.Module) -> bool:
    """Whether eval mode may change a network. False only for torch layers that ignore the mode."""
    return any(
        not type(part).__module__.startswith("torch.nn.") or _reads_its_mode(part)
        for part in network.modules()
        if not part.training
    )


def _reads_its_mode(part: nn.Module) -> bool:
    rates = (vars(part).get(key) for key in ("p", "dropout"))
    drops = any(isinstance(rate, float) and rate for rate in rates)
    return drops or isinstance(part, torch_private.NormLayer | nn.RReLU)
