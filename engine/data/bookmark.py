"""The random streams as they were before a fetch, which may fail after it has drawn from them."""

import random
from collections.abc import Sequence

import numpy as np
import torch

from engine.runtime import rng


class Streams:
    """One is made for each update, so unlike `rng.capture` it converts nothing."""

    def __init__(self, device: torch.device, generators: Sequence[rng.Generator]) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state(legacy=False)
        self._torch, self._device = torch.get_rng_state(), device
        self._on_device = None
        if device.type not in ("cpu", "meta"):
            self._on_device = torch.get_device_module(device).get_rng_state(device)
        self._generators, self._states = generators, [rng.state_of(each) for each in generators]

    def restore(self) -> None:
        rng.set_states(self._generators, self._states)
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)
