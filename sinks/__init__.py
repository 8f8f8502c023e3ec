"""The subscribers of trainbus: stopping, schedules, logs, checkpoints and reports.

Everything public is named here. They use nothing of `engine` that your own subscriber could not.
"""

from sinks.support import shadowing  # noqa: F401  (first, since it explains why the next imports fail)

# isort: split
from sinks.checkpoints.checkpoint import Checkpoint, DamagedCheckpoint
from sinks.checkpoints.saver import Checkpoints
from sinks.control.monitor import Monitor
from sinks.control.schedules import Plateau, Schedule, TorchScheduler, WarmupCosine
from sinks.control.spikes import RollBackOnSpike
from sinks.control.stopping import EarlyStopping, StopOnNonFinite, StopOnSignal, TimeLimit
from sinks.logs.csv_log import CsvLog
from sinks.logs.jsonl import JsonlLog
from sinks.logs.metric_log import MetricLog
from sinks.logs.progress import Progress
from sinks.logs.tensorboard import TensorBoardLog
from sinks.logs.throughput import Throughput
from sinks.mirror import Mirror
from sinks.replaying import replay
from sinks.reports.predictions import Predictions
from sinks.reports.results_table import ResultsTable
from sinks.run_folder import RunFolder
from sinks.trackers.mlflow_log import MlflowLog
from sinks.trackers.wandb_log import WandbLog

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
    "Schedule",
    "StopOnNonFinite",
    "StopOnSignal",
    "TensorBoardLog",
    "Throughput",
    "TimeLimit",
    "TorchScheduler",
    "WandbLog",
    "WarmupCosine",
    "replay",
]
