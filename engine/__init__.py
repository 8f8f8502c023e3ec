"""The training loop of trainbus. Events go out, commands come back, only the loop changes the run.

Everything public is named here. The modules are private, and `run/loop.py` is the one to read
first.
"""

from trainbus.engine.bus.workers import heartbeat, pause, publish
from trainbus.engine.cadence import Every
from trainbus.engine.commands import Change, Log, Rollback, Save, ScaleLR, Stop, Validate
from trainbus.engine.data.draws import Draws
from trainbus.engine.data.repeat import Repeat
from trainbus.engine.data.splitting import split
from trainbus.engine.debug.explanation import Explanation
from trainbus.engine.debug.range_test import RangeTest
from trainbus.engine.errors import Abort, ResumeWarning, SinkError
from trainbus.engine.events import (
    Changed,
    Closed,
    EpochEnd,
    EpochStart,
    Event,
    IterEnd,
    Logged,
    RunEnd,
    RunStart,
    Snapshot,
    SplitEnd,
    SplitStart,
    ValBatch,
    ValEnd,
    Waiting,
)
from trainbus.engine.media import Image
from trainbus.engine.metrics.values import Mean
from trainbus.engine.optim.backprop import Backprop
from trainbus.engine.protocols import Traits
from trainbus.engine.ranks.parallel import distribute
from trainbus.engine.run.evaluation import Eval
from trainbus.engine.run.result import Result
from trainbus.engine.trainer import Engine
from trainbus.engine.verify import verify_resume

__all__ = [
    "Abort",
    "Backprop",
    "Change",
    "Changed",
    "Closed",
    "Draws",
    "Engine",
    "EpochEnd",
    "EpochStart",
    "Eval",
    "Event",
    "Every",
    "Explanation",
    "Image",
    "IterEnd",
    "Log",
    "Logged",
    "Mean",
    "RangeTest",
    "Repeat",
    "Result",
    "ResumeWarning",
    "Rollback",
    "RunEnd",
    "RunStart",
    "Save",
    "ScaleLR",
    "SinkError",
    "Snapshot",
    "SplitEnd",
    "SplitStart",
    "Stop",
    "Traits",
    "ValBatch",
    "ValEnd",
    "Validate",
    "Waiting",
    "distribute",
    "heartbeat",
    "pause",
    "publish",
    "split",
    "verify_resume",
]
