"""Batches are pinned and uploaded off the training thread, and arrive as they would without."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.simulated_gpu import LOG, SIM, seen
from tests.support import Noisy, assert_same, seed
from trainbus import Engine
from trainbus.engine.data.ahead import AHEAD
from trainbus.engine.runtime import rng


def pins():
    """How many there were on the training thread, and on the batches' own."""
    return seen("pin").total(), seen("pin", thread="trainbus-batches").total()


def batches_on(device, data, then=lambda done: None, **options):
    seed(0)
    taken = []

    def step(batch):
        assert batch[0].device.type == torch.device(device).type
        taken.append(batch[0] + float(torch.rand(())))
        then(len(taken))

    Engine(step, device=device).fit(data, epochs=2, **options)
    return [each.cpu() for each in taken], rng.capture()


@pytest.mark.parametrize("way", ["workers", "persistent", "prefetch"])
def test_batches_from_workers_are_pinned_on_another_thread_and_change_no_number(way):
    def run(device):
        options = {"num_workers": 2, "persistent_workers": way == "persistent"}
        loader = DataLoader(Noisy(), 4, True, generator=torch.Generator(), **options)
        return batches_on(device, loader, prefetch=way == "prefetch")

    assert_same(run(SIM), run("cpu"))
    assert pins() == (0, 2 * 12)
    assert not {"race", "reuse"} & {entry.kind for entry in LOG}


def test_a_list_is_uploaded_a_few_batches_ahead():
    def check(done):
        assert sum(pins()) <= done + AHEAD

    data = [(torch.randn(3),) for _ in range(8)]
    assert_same(batches_on(SIM, data, check), batches_on("cpu", data))
    assert pins() == (2, 14)


@pytest.mark.parametrize("how", ["in place", "replaced", "through numpy"])
def test_a_lists_batch_that_changes_before_its_turn_arrives_changed(how):
    def run(device):
        data = [[torch.zeros(3)] for _ in range(4)]

        def change(done):
            coming = data[done % 4]
            if how == "in place":
                coming[0].fill_(done)
            elif how == "replaced":
                coming[0] = torch.full((3,), float(done))
            else:
                coming[0].numpy()[:] = done

        return batches_on(device, data, change)

    assert_same(run(SIM), run("cpu"))
