"""The subscribers of trainbus: stopping, schedules, logs, checkpoints and reports.

Everything public is named here. They use nothing of `engine` that your own subscriber could not.
"""

from sinks import shadowing  # noqa: F401  (first, since it explains why the next imports fail)

# isort: split
from sinks.checkpoints.checkpoint import Checkpoint, DamagedCheckpoint
from sinks.checkpoints.saver import Checkpoints
from sinks.logs.csv_log import CsvLog
from sinks.logs.jsonl import JsonlLog
from sinks.logs.progress import Progress
from sinks.logs.replaying import replay
from sinks.logs.tensorboard import TensorBoardLog
from sinks.logs.windows import MetricLog
from sinks.mirror import Mirror
from sinks.monitor import Monitor
from sinks.reports.predictions import Predictions
from sinks.reports.results_table import ResultsTable
from sinks.run_folder import RunFolder
from sinks.schedules import Plateau, TorchScheduler, WarmupCosine
from sinks.stopping import EarlyStopping, StopOnNonFinite, StopOnSignal, TimeLimit

__all__ = [
    "Checkpoint",
    "Checkpoints",
    "CsvLog",
    "DamagedCheckpoint",
    "EarlyStopping",
    "JsonlLog",
    "MetricLog",
    "Mirror",
    "Monitor",
    "Plateau",
    "Predictions",
    "Progress",
    "ResultsTable",
    "RunFolder",
    "StopOnNonFinite",
    "StopOnSignal",
    "TensorBoardLog",
    "TimeLimit",
    "TorchScheduler",
    "WarmupCosine",
    "replay",
]
