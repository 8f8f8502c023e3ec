"""What is harmless on the CPU, and crashes or tears a save on CUDA."""

import gc

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from tests.simulated_gpu import HOST, SIM, Stream, seen
from tests.support import assert_same
from trainbus import Backprop, Checkpoints, Engine, EpochEnd, EpochStart, Every, Mean
from trainbus.engine.runtime.device import open_device


def trainer_of(model):
    optimizer = torch.optim.Adam(model.to(SIM).parameters(), fused=True)
    return Engine(Backprop(model, optimizer, lambda x: model(x).square().mean())), optimizer


class Collecting(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        gc.collect()
        return torch.ones(8)


def test_a_forked_worker_frees_no_batch_that_the_script_has_left_in_a_cycle():
    garbage = [open_device(torch.device(SIM)).upload(torch.ones(2))]
    garbage.append(garbage)
    gc.disable()
    try:
        del garbage
        trainer, _ = trainer_of(torch.nn.Linear(8, 1))
        assert trainer.fit(DataLoader(Collecting(), num_workers=1), epochs=1).step == 2
    finally:
        gc.enable()


@pytest.mark.parametrize("where", [EpochStart, EpochEnd, "pre-hook"])
def test_the_script_may_reset_the_moments_between_a_save_and_the_update(
    where, tmp_path, monkeypatch
):
    monkeypatch.setattr(HOST, "orders_kernels", False)
    trainer, optimizer = trainer_of(torch.nn.Linear(8, 8))

    def reset(event, *_):
        for state in optimizer.state.values():
            state["exp_avg"].zero_()

    (optimizer.register_step_pre_hook if where == "pre-hook" else trainer.on(where))(reset)

    class Unsized:
        def __iter__(self):
            return iter(torch.randn(3, 4, 8))

    every = Every(epochs=1) if where is EpochStart else Every(steps=1)
    trainer.attach(Checkpoints(tmp_path, every=every)).fit(Unsized(), epochs=3)
    assert not seen("race", thread=None)


def test_a_count_may_live_in_memory_that_the_next_batch_reuses():
    def weights(count_of):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1).to(SIM)

        def loss(x):
            return Mean(model(x).square().mean(), count_of(len(x)))

        step = Backprop(model, torch.optim.SGD(model.parameters(), 0.1), loss, accumulate=2)
        Engine(step).fit([torch.ones(1, 2), torch.full((3, 2), 2.0)], epochs=1)
        return model.weight.detach().cpu()

    reused = torch.zeros((), device=SIM)
    assert_same(weights(reused.fill_), weights(lambda n: reused.clone().fill_(n)))


def test_empty_tensors_of_two_dtypes_are_saved(tmp_path):
    model, saver = torch.nn.Linear(8, 1), Checkpoints(tmp_path)
    model.register_buffer("features", torch.empty(0))
    model.register_buffer("labels", torch.empty(0, dtype=torch.long))
    trainer_of(model)[0].attach(saver).fit(list(torch.randn(3, 4, 8)), epochs=1)
    assert saver.latest().load()["state"]["model"]["labels"].dtype is torch.long


class Mask(torch.Tensor):
    """It keeps its type through few calls, as torchvision's tensors do."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return result.as_subclass(cls) if function is torch.Tensor.to else result


def test_an_upload_keeps_a_subclass():
    moved = open_device(torch.device(SIM)).upload({"mask": torch.ones(2).as_subclass(Mask)})
    assert (type(moved["mask"]), moved["mask"].device.type) == (Mask, "sim")


def test_many_runs_never_share_a_stream_with_other_code():
    devices = [open_device(torch.device(SIM)) for _ in range(40)]
    ours = {stream.id for device in devices for stream in (device._up, device._down)}
    assert len(ours) == 2
    assert not ours & {Stream().id for _ in range(40)}
