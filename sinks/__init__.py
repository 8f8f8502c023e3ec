"""The subscribers of trainbus: stopping, schedules, logs, checkpoints and reports.

Everything public is named here. They use only the public names of `engine`, as your own would.
They are imported together when the first is asked for, so `trainbus stop` need not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Checkpoint",
    "Checkpoints",
    "CsvLog",
    "DamagedCheckpoint",
    "EarlyStopping",
    "JsonlLog",
    "MetricLog",
    "Mirror",
    "MlflowLog",
    "Monitor",
    "Plateau",
    "Predictions",
    "Progress",
    "ResultsTable",
    "RollBackOnSpike",
    "RunFolder",
    "Saved",
    "Schedule",
    "StopOnNonFinite",
    "StopOnSignal",
    "TensorBoardLog",
    "Throughput",
    "TimeLimit",
    "TorchScheduler",
    "WandbLog",
    "WarmupCosine",
    "Watchdog",
    "replay",
]

if TYPE_CHECKING:
    from trainbus.sinks._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'trainbus.sinks' has no attribute {name!r}")
        return getattr(importlib.import_module("trainbus.sinks._public"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
