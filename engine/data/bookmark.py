"""The random streams as they were before a fetch, which may fail after it has drawn from them."""

import ctypes
import functools
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from engine.runtime import rng

_MT19937_BYTES = 625 * 4
"""Its 624 words, and the position among them."""


class Streams:
    """One is made for each update, so unlike `rng.capture` it converts nothing."""

    def __init__(self, device: torch.device, generators: Sequence[rng.Generator]) -> None:
        self._python, self._numpy = random.getstate(), _numpy_state()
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


def _numpy_state() -> Any:
    """`get_state` takes ten times as long as seeing that the stream has not moved."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937:
        state = _numpy_state_at(ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES))
        if not state["has_gauss"]:  # A spare normal value can be used up without a move.
            return state
    return np.random.get_state(legacy=False)


@functools.lru_cache(maxsize=1)
def _numpy_state_at(words: bytes) -> Any:
    return np.random.get_state(legacy=False)
