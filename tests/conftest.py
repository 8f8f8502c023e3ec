import importlib.util
import os
import signal
import threading

import pytest
import torch

from tests.startup import sitecustomize  # noqa: F401

if importlib.util.find_spec("hypothesis"):  # `python -m benchmarks.gpu` does without it.
    from hypothesis import settings

    settings.register_profile(
        "quick", derandomize=True, deadline=None, max_examples=25, database=None
    )
    settings.load_profile("quick")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false"
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def leaves_no_thread():
    yield
    assert not [t.name for t in threading.enumerate() if t.name.startswith("trainbus")]
