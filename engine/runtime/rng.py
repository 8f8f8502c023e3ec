"""The random streams: saving them, putting them back, and keeping other work off them."""

import array
import contextlib
import ctypes
import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState
_CPU = torch.device("cpu")


def capture(device: torch.device = _CPU) -> dict[str, Any]:
    """The global streams of Python, NumPy, torch and the device. This needs no device sync."""
    state = {
        "python": _pack(random.getstate()),
        "numpy": _numpy_state(),
        "torch": torch.get_rng_state(),
    }
    if device.type not in ("cpu", "meta"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device = _CPU) -> None:
    random.setstate(_unpack(state["python"]))
    np.random.set_state(_arrays(state["numpy"]))
    torch.set_rng_state(state["torch"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def host_states() -> dict[str, Any]:
    """The global streams of the host, in a form that is quick to make and to compare."""
    python, numpy = _pack(random.getstate()), _numpy_state()
    return {"python": python, "numpy": numpy, "torch": torch.get_rng_state().numpy().tobytes()}


def set_host_states(states: dict[str, Any]) -> None:
    """Set those streams that are given, as from `host_states`."""
    if "python" in states:
        random.setstate(_unpack(states["python"]))
    if "numpy" in states:
        np.random.set_state(_arrays(states["numpy"]))
    if "torch" in states:
        torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed(number: int, device: torch.device | None = None) -> None:
    """Seed the host and one device. `torch.manual_seed` seeds every device, which is slow."""
    seed_host(number)
    if device and device.type not in ("cpu", "meta"):
        torch.get_device_module(device).manual_seed(number)


def mix(*numbers: int) -> int:
    """One seed from several numbers. Neighbouring inputs give unrelated seeds."""
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0]) >> 1


def state_of(generator: Generator) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return _pack(generator.getstate())
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    return _plain(generator.get_state(legacy=False))


def reseed(generator: Generator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed if isinstance(generator, random.Random) else seed % 2**32)


def set_states(generators: Sequence[Generator], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        if isinstance(generator, torch.Generator):
            generator.set_state(state)
        elif isinstance(generator, random.Random):
            generator.setstate(_unpack(state))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = _arrays(state)
        else:
            generator.set_state(_arrays(state))


@contextlib.contextmanager
def forked(device: torch.device = _CPU, generators: Sequence[Generator] = ()) -> Iterator[None]:
    """Restore the random streams on exit, whatever was drawn inside."""
    streams, states = capture(device), [state_of(generator) for generator in generators]
    try:
        yield
    finally:
        set_states(generators, states)
        if device.type != "cpu" and device.type in streams:
            now = torch.get_device_module(device).get_rng_state(device)
            if torch.equal(now, streams[device.type]):
                del streams[device.type]  # Setting it would make cuDNN reseed an RNN's dropout.
        restore(streams, device)


@contextlib.contextmanager
def all_forked() -> Iterator[None]:
    """`forked`, for the host and every device: all that `torch.manual_seed` touches."""
    found = torch.accelerator.current_accelerator(check_available=True)
    with forked(), contextlib.ExitStack() as stack:
        if found is not None:
            for index in range(torch.accelerator.device_count()):
                stack.enter_context(forked(torch.device(found.type, index)))
        yield


# States are stored as bytes and plain values, which `weights_only=True` accepts and which are
# quick to copy.


@functools.lru_cache(maxsize=1)  # Most steps leave Python's stream where it was.
def _pack(state: tuple[Any, ...]) -> tuple[Any, ...]:
    return state[0], array.array("I", state[1]).tobytes(), state[2]


def _unpack(state: Sequence[Any]) -> tuple[Any, ...]:
    return state[0], tuple(np.frombuffer(state[1], dtype="<u4").tolist()), state[2]


def _plain(state: Any) -> Any:
    if isinstance(state, np.ndarray):
        return state.dtype.str, state.tobytes()
    return {key: _plain(each) for key, each in state.items()} if isinstance(state, dict) else state


def _arrays(state: Any) -> Any:
    if isinstance(state, tuple):
        return np.frombuffer(state[1], dtype=state[0]).copy()
    return {key: _arrays(each) for key, each in state.items()} if isinstance(state, dict) else state


_MT19937_BYTES = 625 * 4
"""Its 624 words, and the position among them."""


class Streams:
    """A quick copy of the random streams, for each update. Unlike `capture`, it is not packed."""

    def __init__(self, device: torch.device, generators: Sequence[Generator]) -> None:
        self._python, self._numpy = random.getstate(), _numpy_state()
        self._torch, self._device = torch.get_rng_state(), device
        self._on_device = None
        if device.type not in ("cpu", "meta"):
            self._on_device = torch.get_device_module(device).get_rng_state(device)
        self._generators, self._states = generators, [state_of(each) for each in generators]

    def restore(self) -> None:
        set_states(self._generators, self._states)
        random.setstate(self._python)
        np.random.set_state(_arrays(self._numpy))
        torch.set_rng_state(self._torch)
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)


def _numpy_state() -> Any:
    """NumPy's global state, cached, since `get_state` takes ten times as long as the check."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937:
        state = _numpy_state_at(ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES))
        if not state["has_gauss"]:  # A spare normal value can be used up without a move.
            return state
    return _plain(np.random.get_state(legacy=False))


@functools.lru_cache(maxsize=1)
def _numpy_state_at(words: bytes) -> Any:
    return _plain(np.random.get_state(legacy=False))
