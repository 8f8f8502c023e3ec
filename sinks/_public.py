"""Where each name in `sinks.__all__` comes from."""

from sinks.checkpoints.checkpoint import Checkpoint as Checkpoint
from sinks.checkpoints.checkpoint import DamagedCheckpoint as DamagedCheckpoint
from sinks.checkpoints.saver import Checkpoints as Checkpoints
from sinks.control.monitor import Monitor as Monitor
from sinks.control.schedules import Plateau as Plateau
from sinks.control.schedules import Schedule as Schedule
from sinks.control.schedules import TorchScheduler as TorchScheduler
from sinks.control.schedules import WarmupCosine as WarmupCosine
from sinks.control.spikes import RollBackOnSpike as RollBackOnSpike
from sinks.control.stopping import EarlyStopping as EarlyStopping
from sinks.control.stopping import StopOnNonFinite as StopOnNonFinite
from sinks.control.stopping import StopOnSignal as StopOnSignal
from sinks.control.stopping import TimeLimit as TimeLimit
from sinks.logs.csv_log import CsvLog as CsvLog
from sinks.logs.jsonl import JsonlLog as JsonlLog
from sinks.logs.metric_log import MetricLog as MetricLog
from sinks.logs.progress import Progress as Progress
from sinks.logs.tensorboard import TensorBoardLog as TensorBoardLog
from sinks.logs.throughput import Throughput as Throughput
from sinks.mirror import Mirror as Mirror
from sinks.replaying import replay as replay
from sinks.reports.predictions import Predictions as Predictions
from sinks.reports.results_table import ResultsTable as ResultsTable
from sinks.run_folder import RunFolder as RunFolder
from sinks.trackers.mlflow_log import MlflowLog as MlflowLog
from sinks.trackers.wandb_log import WandbLog as WandbLog
