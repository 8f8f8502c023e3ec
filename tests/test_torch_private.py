"""A torch in which a private name is gone gives the same bits, or an error that says why not."""

import inspect
import types

import pytest
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, dataloader

from tests.support import ROOT, StopAt, assert_same, job, python
from trainbus import Checkpoint, Checkpoints, Every, TorchScheduler, distribute
from trainbus._common import torch_private
from trainbus.engine.ranks import parallel

ITERATORS = dataloader._BaseDataLoaderIter, dataloader._MultiProcessingDataLoaderIter


def rename(monkeypatch, name, *owners):
    """Give a member another name in these classes and in their methods, so that torch works on."""

    def renamed(code):
        names = tuple(f"{each}_renamed" if each == name else each for each in code.co_names)
        inner = (renamed(x) if isinstance(x, types.CodeType) else x for x in code.co_consts)
        return code.replace(co_names=names, co_consts=tuple(inner))

    used = False
    for owner in owners:
        for key, member in list(vars(owner).items()):
            if inspect.isfunction(member):
                function = inspect.unwrap(member)
                used |= name in function.__code__.co_names
                monkeypatch.setattr(function, "__code__", renamed(function.__code__))
            if key == name:
                monkeypatch.setattr(owner, f"{name}_renamed", member, raising=False)
                monkeypatch.delattr(owner, name)
    assert used, f"torch has no {name} any more"


class Gone:
    """Hides a member that a class has from a base which cannot be changed."""

    def __get__(self, instance, owner):
        raise AttributeError


def hide(monkeypatch, name):
    monkeypatch.setattr(Tensor, name, Gone(), raising=False)


def stopped_and_resumed(folder, prefetch=False, **options):
    for stop in (4, None):
        run, saver = job(**options), Checkpoints(folder, every=Every(steps=3))
        run.trainer.attach(saver, StopAt(stop))
        run.trainer.fit(run.data, steps=8, resume=saver.latest(), prefetch=prefetch)
    return saver.latest().load()["state"]


PREFETCH = {"prefetch": True, "loader": {"num_workers": 1}}
PERSISTENT = {"loader": {"num_workers": 1, "persistent_workers": True}}
FP16 = {"precision": "fp16", "fused": True}
CHANGES = {
    "_data_queue": (PREFETCH, rename, *ITERATORS),
    "_tasks_outstanding": (PREFETCH, rename, *ITERATORS),
    "_try_put_index": (PREFETCH, rename, *ITERATORS),
    "_shutdown_workers": (PREFETCH, rename, *ITERATORS),
    "_iterator": (PERSISTENT, rename, DataLoader),
    "_lazy_clone": ({}, hide),
    "_foreach_lerp_": ({"ema": 0.75}, lambda patch, name: patch.delattr(torch, name)),
    "_scale": (FP16, rename, torch.amp.GradScaler),
    "_growth_tracker": (FP16, rename, torch.amp.GradScaler),
    "_step_supports_amp_scaling": (FP16, rename, torch.optim.Adam),
}
SLOW = "_tasks_outstanding", "_try_put_index", "_shutdown_workers"


@pytest.mark.filterwarnings("ignore:.*persistent_workers:trainbus.ResumeWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in CHANGES]
)
def test_a_fallback_gives_the_same_bits(name, tmp_path, monkeypatch):
    options, change, *owners = CHANGES[name]
    usual = stopped_and_resumed(tmp_path / "usual", **options)
    change(monkeypatch, name, *owners)
    assert_same(stopped_and_resumed(tmp_path / "changed", **options), usual)


def test_shards_are_read_at_once_where_they_cannot_be_read_lazily(monkeypatch):
    checkpoint = Checkpoint.read(ROOT / "tests/fixtures/release-0.2/sharded/step-00000001.pt")
    lazy = checkpoint.load_lazily()["state"]["model"]
    assert any(hasattr(each, "on_disk") for each in lazy.values())
    usual = {name: each.clone() for name, each in lazy.items()}
    hide(monkeypatch, "_make_wrapper_subclass")
    eager = checkpoint.load_lazily()["state"]["model"]
    assert not any(hasattr(each, "on_disk") for each in eager.values())
    assert_same(dict(eager), usual)


def test_distribute_refuses_a_ddp_that_would_let_the_replicas_drift(monkeypatch):
    monkeypatch.setattr(parallel, "join", lambda timeout: True)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: "gloo")
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: "cpu:gloo")
    rename(monkeypatch, "_post_forward", DistributedDataParallel)
    with pytest.raises(RuntimeError, match=r"distribute\(\) relies on torch's private .*Install"):
        distribute(nn.Linear(1, 1), cpu=True)


def test_an_edit_of_a_scheduler_whose_formula_is_gone_is_refused(tmp_path, monkeypatch):
    def fit(steps):
        run, saver = job(), Checkpoints(tmp_path)
        cosine = TorchScheduler(
            lr_scheduler.CosineAnnealingLR(run.optimizer, steps), Every(steps=1)
        )
        run.trainer.attach(saver, cosine)
        run.trainer.fit(run.data, steps=steps, resume=saver.latest(), apply_changes=True)

    monkeypatch.delattr(lr_scheduler.CosineAnnealingLR, "_get_closed_form_lr")
    fit(2)
    with pytest.raises(RuntimeError, match="apply_changes=True with this scheduler relies on"):
        fit(4)


def test_an_untested_torch_gets_no_lazy_clone(monkeypatch):
    monkeypatch.setattr(torch_private, "IS_TESTED", False)
    assert torch_private.lazy_clone(torch.ones(2)) is None


WITHOUT_PRIVATE_NAMES = """
import torch, torch._dynamo, torch.distributed.checkpoint
from torch.nn.parallel import distributed
from torch.utils.data import _utils, dataloader

del torch._disable_dynamo, torch._foreach_lerp_, torch._C._disabled_torch_function_impl
del torch.nn.modules.batchnorm._NormBase, torch.optim.lr_scheduler._enable_get_lr_call
del distributed._find_tensors, distributed.DistributedDataParallel._post_forward
del dataloader._BaseDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
del _utils.signal_handling

from trainbus import *

print(Engine(float).fit([1, 2], epochs=1).step)
"""


@pytest.mark.slow
def test_the_import_needs_no_private_name():
    assert python("-c", WITHOUT_PRIVATE_NAMES).stdout.split() == ["2"]


@pytest.mark.parametrize(("backend", "where"), [("undefined", "cuda"), ("gloo", "cpu")])
def test_distribute_takes_the_gpu_if_the_script_named_no_backend(monkeypatch, backend, where):
    monkeypatch.setattr(parallel, "join", lambda timeout: True)
    monkeypatch.setattr(parallel, "accelerator", lambda: ("cuda", "nccl"))
    monkeypatch.setattr(parallel, "spread_over_devices", lambda: None)
    monkeypatch.setattr(parallel, "Replicated", lambda model, **options: model)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: backend)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: "cpu:gloo")
    monkeypatch.setattr(nn.Linear, "to", lambda self, device: device)
    assert distribute(nn.Linear(1, 1)) == where
