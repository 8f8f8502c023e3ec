"""Python runs this first in each process that the tests start. It halves torch's import time."""

import gc

gc.set_threshold(100_000)
