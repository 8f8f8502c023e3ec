"""A simulated GPU in pure Python, on which the engine runs as it would on CUDA.

After `install()`, tensors on `SIM` are plain tensors of torch's PrivateUse1 backend over host
memory. Each kernel runs at once, but is stamped with its stream's clock, so a missing wait is found
whatever the timing. A download that does not block reads as garbage until the host has waited.

`LOG` collects these kinds of entry, and `seen` counts them:

    race                  two streams touch one block of memory, and neither waited for the other
    reuse                 a block is freed while a stream other than its own may still use it
    sync                  the host waits for all of the device's work, which leaves the device idle
    wait for older work   the host waits, but the device has newer work to go on with
    pin                   pinned memory is allocated

Streams come from pools, and a forked process dies if it frees a tensor that a side stream used.
It has no allocator, CUDA graphs, NCCL, cuDNN, autocast casts, second device or timing.

torch cannot unregister a backend, so the tests in this folder run in a process of their own: see
conftest.py. Importing this package registers nothing.
"""

from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.simulated_gpu import kernels, memory
from tests.simulated_gpu.log import LOG, seen
from tests.simulated_gpu.memory import SIM, pinned_bytes
from tests.simulated_gpu.streams import COMPUTE, HOST, Api, Event, Stream

__all__ = [
    "COMPUTE",
    "HOST",
    "LOG",
    "SIM",
    "Api",
    "Event",
    "Stream",
    "install",
    "pinned_bytes",
    "seen",
]


def install():
    _setup_privateuseone_for_python_backend("sim", Api())
    kernels.register()
    memory.offer_pinning()
