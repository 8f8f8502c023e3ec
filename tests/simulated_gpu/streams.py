"""Streams and events, ordered by vector clocks, and the device module that offers them."""

import collections
import contextlib
import itertools
import threading

import torch

from tests.simulated_gpu.log import note

LOCK = threading.RLock()
GENERATOR = torch.Generator()
_ids, _thread = itertools.count(), threading.local()


class Clock(dict):
    """For each stream's id, how many of its kernels are sure to have run."""

    def advance_to(self, other):
        with LOCK:
            for stream, tick in other.items():
                self[stream] = max(self.get(stream, 0), tick)

    def covers(self, other):
        with LOCK:
            return all(tick <= self.get(stream, 0) for stream, tick in other.items())


class Host:
    """What the host has waited for, and the downloads that it has not."""

    def __init__(self):
        self.clock, self.downloads = Clock(), []
        self.orders_kernels = True
        """Whether a kernel counts as later than all that any thread has waited for. That is so on
        a real device, but it lets a quick background thread hide a missing stream wait."""

    def wait(self, clock, kind):
        with LOCK:
            if not self.clock.covers(clock):
                note(kind)
            self.clock.advance_to(clock)
            downloads, self.downloads = self.downloads, []
            for due, target, values in downloads:
                if self.clock.covers(due):
                    target.copy_(values)
                else:
                    self.downloads.append((due, target, values))


_POOLS = collections.defaultdict(
    lambda: itertools.cycle([(next(_ids), Clock()) for _ in range(32)])
)


class Stream:
    """As on CUDA, each priority has a pool of 32 that are handed out in turn."""

    def __init__(self, device=None, priority=0):
        self.id, self.clock = next(_POOLS[priority])

    def wait_stream(self, other):
        self.clock.advance_to(other.clock)

    def wait_event(self, event):
        self.clock.advance_to(event.clock)

    def synchronize(self):
        HOST.wait(self.clock, "sync")

    def tick(self):
        """Count one more kernel."""
        if HOST.orders_kernels:
            self.clock.advance_to(HOST.clock)
        self.clock[self.id] = self.clock.get(self.id, 0) + 1


class Event:
    def __init__(self, blocking=False):
        self.clock = Clock()

    def record(self, stream):
        with LOCK:
            self.clock = Clock(stream.clock)

    def query(self):
        return HOST.clock.covers(self.clock)

    def synchronize(self):
        newest = self.clock.get(COMPUTE.id) == COMPUTE.clock.get(COMPUTE.id)
        HOST.wait(self.clock, "sync" if newest else "wait for older work")


HOST, COMPUTE = Host(), Stream(priority="default")


class Api:
    """`torch.sim`, the counterpart of `torch.cuda`."""

    Stream, Event = Stream, Event

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        GENERATOR.manual_seed(seed)

    manual_seed = manual_seed_all

    def get_rng_state(self, device=None):
        return GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        GENERATOR.set_state(state)

    def synchronize(self, device=None):
        COMPUTE.synchronize()

    @staticmethod
    def current_stream(device=None):
        return getattr(_thread, "stream", COMPUTE)

    @contextlib.contextmanager
    def stream(self, stream):
        before, _thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            _thread.stream = before
