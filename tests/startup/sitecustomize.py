"""Python runs this first in each process that the tests start."""

import gc
import multiprocessing

gc.set_threshold(100_000)  # This halves the time that importing torch takes.
# The tests' datasets are closures, which Python 3.14's default could not send to a worker.
multiprocessing.set_start_method("fork", force=True)
