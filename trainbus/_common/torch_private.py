"""Every use of torch's private API, so that a new torch needs only one file checked.

Nothing here is looked up in a way that could fail the import. If torch renames a member, its user
falls back on a slower public way, or raises an error that names the feature and the remedy.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import dataloader

F = TypeVar("F", bound=Callable[..., Any])

IS_TESTED = (2, 11) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 14)


def _unsupported(feature: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"{feature} relies on torch's private {name}, which is not as expected in torch "
        f"{torch.__version__}. Install a torch from 2.11 to 2.14, or a newer trainbus."
    )


def _member(owner: object, path: str, feature: str | None = None) -> Any:
    """A dotted attribute. If it is missing: None, or with a `feature` an error that names that."""
    try:
        return functools.reduce(getattr, path.split("."), owner)
    except AttributeError:
        if feature:
            raise _unsupported(feature, path) from None
        return None


def _uses(function: Any, *names: str) -> bool:
    """Whether a function of torch's still refers to all of these attributes."""
    return set(names) <= set(_member(inspect.unwrap(function), "__code__.co_names") or ())


def is_profiling() -> bool:
    """Whether one of torch's profilers is recording. A second one would end its recording."""
    return bool(_member(torch, "autograd.profiler._is_profiler_enabled"))


# Tensors


def lazy_clone(tensor: Tensor) -> Tensor | None:
    """A copy-on-write clone, or None. A faulty clone corrupts a save, so torch must be tested."""
    with contextlib.suppress(RuntimeError, AttributeError):  # Shared or pinned memory, or gone.
        return tensor._lazy_clone() if IS_TESTED else None
    return None


def write_count(tensor: Tensor) -> int:
    """How often a tensor has been changed in place."""
    return int(_member(tensor, "_version", "Noticing changed weights and batches"))


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse tensor, which need not be coalesced."""
    feature = "A sparse tensor"
    return _member(tensor, "_indices", feature)(), _member(tensor, "_values", feature)()


def lerp_all(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    if together := _member(torch, "_foreach_lerp_"):
        together(tensors, ends, weight)
    else:
        for tensor, end in zip(tensors, ends, strict=True):
            tensor.lerp_(end, weight)


def joined(tensors: list[Tensor]) -> Tensor:
    """The elements of them all, in one flat tensor."""
    if join := _member(torch, "_utils._flatten_dense_tensors"):
        flat: Tensor = join(tensors)
        return flat
    return torch.cat([each.flatten() for each in tensors])


def shard_offsets(shard: Tensor) -> list[int]:
    """The index of the first element that this rank holds of a DTensor."""
    chunks = _member(shard, "__create_chunk_list__", 'frozen="once" with a sharded model')
    return list(chunks()[0].offsets)


def can_be_taken_apart(tensor: Tensor) -> bool:
    return hasattr(type(tensor), "__tensor_flatten__")


def wrapper_parts(wrapper: Any) -> tuple[dict[str, Tensor], Any]:
    """The tensors inside a wrapper subclass, by name, and the settings that rebuild it."""
    names, settings = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in names}, settings


def wrapper_from(kind: Any, inner: Mapping[str, Tensor], settings: Any, *layout: Any) -> Tensor:
    """The reverse of `wrapper_parts`. The `layout` is the wrapper's shape and stride."""
    wrapper: Tensor = kind.__tensor_unflatten__(inner, settings, *layout)
    return wrapper


NO_TORCH_FUNCTION = _member(torch, "_C._disabled_torch_function_impl")


def tensor_without_storage(kind: type, shape: object, dtype: torch.dtype) -> Tensor | None:
    """An instance of a subclass that answers for its values in `__torch_dispatch__`, or None."""
    make = NO_TORCH_FUNCTION and _member(Tensor, "_make_wrapper_subclass")
    return make(kind, shape, dtype=dtype, device=torch.device("cpu")) if make else None


SHARD_INDEX_CLASSES = {
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
}
"""What torch pickles in the index of a sharded checkpoint. Any other name is refused by name."""


def may_use_cuda_graphs() -> bool:
    """torch imports one module when `torch.compile` first uses CUDA graphs."""
    return ("torch._inductor.cudagraph_trees" if IS_TESTED else "torch._inductor") in sys.modules


# Files

REBUILD_TENSOR = _member(torch, "_utils._rebuild_tensor_v2")


def writes_archives_as_known() -> bool:
    """Whether `torch.save` would write the format that `torch_archive` does."""
    alignment = _member(torch, "serialization._get_storage_alignment")
    writer = _member(torch, "serialization._open_zipfile_writer")
    return bool(IS_TESTED and REBUILD_TENSOR and writer and alignment and alignment() == 64)


@contextlib.contextmanager
def archive_writer(path: Path) -> Iterator[Callable[[str, object, int], None]]:
    """Yields a function that takes a member's name, its contents and their size."""
    with _member(torch, "serialization._open_zipfile_writer", "Saving")(str(path)) as archive:
        yield archive.write_record


# Modules

COMPILED_MODULE = "_orig_mod"
"""The child in which `torch.compile` keeps a module. Under another name it would stay in keys."""

NormLayer: type[nn.Module] = next(
    k for k in nn.BatchNorm1d.__mro__ if k in nn.InstanceNorm1d.__mro__
)
"""The base of the layers that keep running statistics."""


def child_modules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    found = _member(module, "_modules")
    return dict(module.named_children()) if found is None else found


def unsaved_buffers(module: nn.Module) -> Collection[str]:
    """The names of a module's own buffers that are not persistent."""
    return getattr(module, "_non_persistent_buffers_set", ())


def saves_buffer(module: nn.Module, name: str) -> bool:
    """Whether a module has a buffer of this name in its state dict."""
    own = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    return name in own and name not in unsaved_buffers(module)


def loads_in_its_own_way(module: nn.Module | None) -> bool:
    """Whether a module has its own loading code, which may resize tensors, as observers do."""
    load = _member(type(module), "_load_from_state_dict")
    return load is not None and not load.__module__.startswith("torch.nn.")


def module_versions(state: object) -> Mapping[str, Any] | None:
    """The version of each module, which a state dict carries as an attribute."""
    return getattr(state, "_metadata", None)


def set_module_versions(state: Any, versions: Mapping[str, Any] | None) -> None:
    if versions is not None:
        state._metadata = versions


# Optimizers and schedulers


def runs_hooks(optimizer: Any) -> bool:
    """Whether an optimizer runs its own hooks. A wrapper may lack them, or pass them on."""

    def hook(*_: object) -> None:
        """Does nothing. Only the table that it lands in matters."""

    with contextlib.suppress(AttributeError), optimizer.register_step_pre_hook(hook):
        tables = [each for each in vars(optimizer).values() if isinstance(each, dict)]
        return any(entry is hook for table in tables for entry in table.values())
    return False


def skips_on_the_device(optimizer: object) -> bool:
    """Whether it takes `found_inf`, as the fused ones do. If not, the host decides on a skip."""
    return bool(_member(optimizer, "_step_supports_amp_scaling"))


def scaler_state_without_sync(scaler: torch.amp.GradScaler) -> dict[str, Any]:
    """Its state dict, in which the two numbers may be tensors on the device."""
    scale, growth = _member(scaler, "_scale"), _member(scaler, "_growth_tracker")
    if scale is None or growth is None:
        return scaler.state_dict()
    return {
        "scale": scale,
        "growth_factor": scaler.get_growth_factor(),
        "backoff_factor": scaler.get_backoff_factor(),
        "growth_interval": scaler.get_growth_interval(),
        "_growth_tracker": growth,
    }


_EDITING = "apply_changes=True with this scheduler"


def inner_schedulers(scheduler: object) -> list[lr_scheduler.LRScheduler]:
    if isinstance(scheduler, lr_scheduler.SequentialLR | lr_scheduler.ChainedScheduler):
        return list(_member(scheduler, "_schedulers", _EDITING))
    return list(_member(scheduler, "_schedulers") or ())


def milestones(scheduler: lr_scheduler.SequentialLR) -> list[int]:
    return list(_member(scheduler, "_milestones", _EDITING))


def closed_form_rates(scheduler: object) -> list[float]:
    return list(map(float, _member(scheduler, "_get_closed_form_lr", _EDITING)()))


def rates_outside_a_step(scheduler: lr_scheduler.LRScheduler) -> list[float]:
    """`get_lr()`. Without the private switch, torch adds a warning."""
    with (_member(lr_scheduler, "_enable_get_lr_call") or contextlib.nullcontext)(scheduler):
        return list(map(float, scheduler.get_lr()))


# Loaders


def is_loader_iterator(kind: type) -> bool:
    bases = kind.__mro__ if hasattr(kind, "__next__") else ()
    return any(
        each.__module__ == dataloader.__name__ and "__next__" in vars(each) for each in bases
    )


def kept_iterators(loader: object) -> dict[str, object]:
    """The attribute in which a `DataLoader` keeps its persistent workers, if it has any."""
    return {name: each for name, each in vars(loader).items() if is_loader_iterator(type(each))}


def end_workers(iterator: object) -> None:
    """End a loader iterator's workers now, and not when the iterator is collected."""
    if shut_down := _member(iterator, "_shutdown_workers"):
        shut_down()


class WorkerQueues:
    """The inside of a `DataLoader`'s iterator over workers."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    @staticmethod
    def are_known() -> bool:
        """Whether torch's iterator is as expected. If not, trainbus loads nothing early."""
        kind = _member(dataloader, "_MultiProcessingDataLoaderIter")
        return _uses(_member(kind, "_try_get_data"), "_data_queue") and _uses(
            _member(kind, "_try_put_index"), "_tasks_outstanding"
        )

    def swap_results(self, new: object) -> Any:
        """Replace the queue from which the iterator takes results, and return the old one."""
        old, self._iterator._data_queue = self._iterator._data_queue, new
        return old

    def results_owed(self) -> int:
        return int(self._iterator._tasks_outstanding)

    def next_result(self) -> Any:
        """`next(iterator)`, without the profiler's range, which takes longer than all the rest."""
        return (_member(self._iterator, "_next_data") or self._iterator.__next__)()

    def hand_out_a_task(self) -> None:
        self._iterator._try_put_index()


@contextlib.contextmanager
def wrapping_worker_check(wrap: Callable[[Callable[[], None]], None]) -> Iterator[None]:
    """Call `wrap(check)` in place of the check for dead workers that torch makes on SIGCHLD."""
    name, module = "_error_if_any_worker_fails", _member(torch, "utils.data._utils.signal_handling")
    with contextlib.ExitStack() as stack:
        if check := _member(module, name):
            setattr(module, name, functools.partial(wrap, check))
            stack.callback(setattr, module, name, check)
        yield


# Several ranks


def timeout_of_default_group() -> timedelta | None:
    with contextlib.suppress(AttributeError, RuntimeError):
        world = dist.distributed_c10d._get_default_group()
        timeout: timedelta = world._get_backend(world._device_types[0]).options._timeout
        return timeout
    return None


def parameters_of_ddp(wrapper: DistributedDataParallel) -> list[Tensor]:
    """The module's parameters when DDP was built, except those that DDP was told to ignore."""
    if (known := _member(wrapper, "_module_parameters")) is not None:
        return list(known)
    named = wrapper.module.named_parameters()
    return [each for name, each in named if name not in wrapper.parameters_to_ignore]


def count_reduced_by(wrapper: DistributedDataParallel) -> int | None:
    """How many parameters DDP averages. With None, the caller averages all of them again."""
    describe = _member(wrapper, "_get_ddp_logging_data")
    return describe().get("num_parameter_tensors") if describe else None


def has_regrouped(wrapper: DistributedDataParallel) -> bool:
    return bool(_member(wrapper, "_has_rebuilt_buckets"))


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have `callback` called at its end."""
    _member(torch.autograd, "Variable._execution_engine.queue_callback", "distribute()")(callback)


def _not_compiled(function: F) -> F:
    """Keep a function out of `torch.compile`. The public way takes seconds to import."""
    disable: Callable[[F], F] = _member(torch, "_disable_dynamo") or torch.compiler.disable
    return disable(function)


class InterceptedDDP(DistributedDataParallel):
    """DDP whose subclass stands between the forward pass and DDP's preparations for backward."""

    def __init__(self, module: nn.Module, **options: Any) -> None:
        # If torch no longer called the method below, the replicas would drift apart unnoticed.
        base = DistributedDataParallel
        if not (hasattr(base, "_post_forward") and _uses(base.forward, "_post_forward")):
            raise _unsupported("distribute()", "DistributedDataParallel._post_forward")
        super().__init__(module, **options)

    def after_forward(self, output: Any, finish: Callable[[Any], Any]) -> Any:
        """Returns `finish(output)`, which prepares DDP for the backward pass."""
        raise NotImplementedError

    @_not_compiled
    def _post_forward(self, output: Any) -> Any:
        return self.after_forward(output, super()._post_forward)
